"""The scores that a step without a loss combines from several results of a head, as of augmented views or windows."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_mcdu.trainer.step.comparisons import Decision
from lightning_mcdu.trainer.step.graph import Value, find_descendants
from lightning_mcdu.trainer.step.layout import trace_samples
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.parts import Part
from lightning_mcdu.trainer.step.subgraph import Subgraph, compute_gradient, draw_uniform, reject_on_error


def find_combined_scores(output: Output, calls: list[Value], decisions: list[Decision]) -> Value | None:
    """Return the combination of ``calls`` that the step decides on, logs or returns, or else their mean."""
    if not calls:
        return None
    used = (*(decision.scores for decision in decisions), *calls[0].graph.logged)
    combined = _filter_combined(used, output.parts[0], calls)
    if combined or len(calls) == 1:
        return next(iter(combined), None)
    return _find_mean(output, calls)


def find_mean_of_views(output: Output, calls: list[Value]) -> Value | None:
    """Return the mean of each sample's rows, if the step's only call has several where ``output`` has one."""
    (call,) = calls
    layout = trace_samples(call) if output.parts[0].order == "single" else None
    has_views = layout and layout.get_order(call.graph.size) in ("grouped", "interleaved")
    mean = _find_mean(output, calls) if has_views else None
    if mean is None:
        return None
    gradient = compute_gradient(Subgraph(mean, calls), draw_uniform(call.shape), draw_uniform(mean.shape, seed=1))
    return mean if gradient.reshape(len(gradient), -1).any(1).all() else None


def _filter_combined(values: Iterable[Value], part: Part, calls: list[Value]) -> list[Value]:
    """Return those of ``values`` that depend on all ``calls``, and have the layout of ``part``."""
    graph, axis = calls[0].graph, 1 if part.class_axis is None else part.class_axis
    combined = set.intersection(*(find_descendants([call], graph.values) for call in calls))
    candidates = (each for each in values if each in combined and each.is_float and len(each.shape) == len(part.shape))
    lengths = (graph.size,), part.shape[axis : axis + 1]
    return [each for each in candidates if (each.shape[:1], each.shape[axis : axis + 1]) == lengths]


def _find_mean(output: Output, calls: list[Value]) -> Value | None:
    part = output.parts[0]
    if part.prediction is not output.root or output.link:
        return None
    candidates = _filter_combined(reversed(calls[0].graph.values), part, calls)
    return next((each for each in candidates if is_mean(each, calls, part.class_axis)), None)


@reject_on_error
def is_mean(value: Value, calls: list[Value], class_axis: int | None) -> bool:
    """Whether equal results of all ``calls`` give that result, or its probabilities."""

    def make_scores(shape: torch.Size) -> Tensor:
        scores = torch.full(shape, 0.9)
        return scores if class_axis is None else scores.index_fill(class_axis, torch.tensor(0), 0.1)

    if not set(calls) <= set(value.find_region()):
        return False
    scores = make_scores(value.shape)
    result = Subgraph(value, calls)(*(make_scores(call.shape) for call in calls)).float()
    probabilities = scores.sigmoid() if class_axis is None else scores.softmax(class_axis)
    return result.allclose(scores, 0.01) or result.allclose(probabilities, 0.01)
