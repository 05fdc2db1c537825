"""Where a step compares decisions with labels, as an accuracy does. No gradient passes through those."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.trainer.step.criteria import Criterion, find_summed_elements
from lightning_mcdu.trainer.step.graph import StepGraph, Value, find_descendants
from lightning_mcdu.trainer.step.operators import EQUALITIES, ROUNDINGS
from lightning_mcdu.trainer.step.parts import Part
from lightning_mcdu.trainer.step.subgraph import Subgraph, draw_uniform, is_mask, reject_on_error, replace_length
from lightning_mcdu.trainer.step.terms import Term


class Decision(NamedTuple):
    """The classes that a step, or a metric that it calls, reads from scores."""

    scores: Value
    class_axis: int | None  # None for a threshold
    value: Value | None = None  # None if the metric decides


class Comparison(NamedTuple):
    """An equality, a call of a metric or a function of the true class's rank, between a prediction and a label."""

    result: Value
    compared: Value
    label: Value
    decision: Decision | None  # if `compared` holds its classes or its scores, unchanged
    ignore_index: int | None

    @property
    def is_ranking(self) -> bool:
        """Whether only the true class's rank is known to matter. That does not tell if high or low scores are best."""
        return not (self.result.is_metric or (self.decision and self.decision.value))

    def make_criterion(self, part: Part) -> Criterion | None:
        """Return the labels of ``part``, if there is one for each of its elements or for a known selection of them."""
        decided = self.decision and self.decision.value
        if not (decided or self.compared.is_float):  # classes that the step has mapped to others
            return None
        if (decided or self.label).shape.numel() != part.label_shape.numel():
            return None
        if decided and self.compared.shape.numel() != self.label.shape.numel():
            return None
        reductions = () if self.result.is_metric else _find_masked_reductions(self.result, self.label)
        return Criterion(
            Term(self.result, self.result),
            self.compared,
            self.label,
            coding="dense" if part.class_axis is None else "index",
            is_unmasked=not reductions,
            ignore_index=self.ignore_index,
            origin=None if decided is self.compared else decided,
            reductions=reductions,
        )


def _find_masked_reductions(equality: Value, label: Value) -> tuple[Value, ...]:
    """Return the sums of ``equality``, if they apply a mask from the batch to the positions of the samples."""
    graph = equality.graph
    # An accuracy of some whole samples is that of a group. A count of one predicted class belongs to an F1 score.
    class_tests = (value for value in graph.values if value.func in EQUALITIES and len(value.inputs) == 1)
    if equality.shape.numel() <= graph.size or any(value.is_predicted for value in class_tests):
        return ()
    elementwise, reductions = {equality}, []
    for value in graph.values[equality.index + 1 :]:
        if not elementwise.isdisjoint(value.parents):
            reductions.append(value)
            elementwise.update([value] if value.shape else [])
    consumed = {parent for value in reductions for parent in value.parents if parent.shape}
    masks = {
        reduction: reject_on_error(find_summed_elements)(equality, reduction)
        for reduction in reductions
        if reduction not in consumed
    }
    counted = {reduction: mask for reduction, mask in masks.items() if mask is not None and mask.any()}
    if not counted or equality.shape.numel() != label.shape.numel():
        return ()
    for reduction, mask in counted.items():
        selectors = [each for each in Subgraph(reduction, [equality]).constants if each.sources and each.shape]
        if (mask.all() and not selectors) or any(each.is_predicted for each in selectors):
            return ()
    labels = label.tensor.reshape(equality.shape)
    is_recall = len(labels[torch.stack([*counted.values()]).any(0)].unique()) == 1 < len(labels.unique())
    return () if is_recall else tuple(counted)


def find_decisions(graph: StepGraph) -> list[Decision]:
    """Return each tensor that is the argmax or top k of predicted scores, their threshold, or their rounding."""
    values = (value for value in graph.values if value.is_predicted and not value.is_float)
    rounded = (value for value in graph.values if value.is_predicted and value.func in ROUNDINGS)
    roundings = [Decision(each.parents[0], None, each) for each in rounded if is_mask(each.data)]
    return [*filter(None, map(_test_decision, values)), *roundings]


@reject_on_error
def _test_decision(value: Value) -> Decision | None:
    parents = value.predicted_parents
    if len(parents) != 1 or not parents[0].is_float or value.inner or value.is_model_output:
        return None
    function = Subgraph(value, parents)
    scores = 4 * draw_uniform(parents[0].shape) - 2
    decided = function(scores)
    if decided.dtype == torch.bool:
        is_threshold = function(0 * scores + 9).all() and not function(0 * scores - 9).any()
        return Decision(parents[0], None, value) if is_threshold and decided.shape == scores.shape else None

    def starts_with_argmax(axis: int) -> bool:
        first = decided.narrow(axis, 0, 1) if decided.ndim == scores.ndim else decided  # of the top k
        return scores.shape[axis] > 1 and scores.argmax(axis).flatten().equal(first.flatten())

    axis = next(filter(starts_with_argmax, range(scores.ndim)), None)
    return None if axis is None else Decision(parents[0], axis, value)


def find_comparisons(graph: StepGraph) -> list[Comparison]:
    """Return the comparisons of the step, in its order."""
    decisions = find_decisions(graph)
    comparisons = []
    for result in (each for each in graph.values if each.is_metric or each.func in EQUALITIES):
        if len(result.inputs) < 2:
            continue
        compared, label = sorted(result.inputs[:2], key=lambda value: not value.is_predicted)
        if not compared.is_predicted or label.has_weights or not label.sources or not isinstance(label.data, Tensor):
            continue
        region = set(compared.find_region())
        decision = next(
            (each for each in decisions if each.value in region and holds_elements(compared, each.value)), None
        )
        if result.is_metric:
            decision = decision or _find_metric_decision(result, compared, label)
            ignore_index = getattr(result.func.metric, "ignore_index", None)
            comparisons.append(Comparison(result, compared, label, decision, ignore_index))
        elif decision:
            comparisons.append(Comparison(result, compared, label, decision, None))
    skipped = find_descendants((each.result for each in comparisons if not _is_top_k(each.decision)), graph.values)
    skipped |= {parent for value in graph.values for parent in value.parents} - set(graph.logged)
    results = (value for value in graph.values if value.is_predicted and value not in skipped)
    return [*comparisons, *filter(None, (next(_find_rankings(result), None) for result in results))]


def _is_top_k(decision: Decision | None) -> bool:
    if not (decision and decision.value) or decision.class_axis is None:
        return False
    return decision.value.shape.numel() > replace_length(decision.scores.shape, decision.class_axis).numel()


def _find_rankings(result: Value) -> Iterator[Comparison]:
    """Yield the scores ``[samples, classes]`` and the labels whose rank decides ``result``, as in a top-k accuracy."""
    size, region = result.graph.size, result.find_region()[::-1]
    ranked = dict.fromkeys(parent for each in region if not each.is_float for parent in each.predicted_parents)
    scores = [each for each in ranked if each.is_float and each.shape == (size, *each.find_roots()[-1].shape[-1:])]
    labels = (each for each in region if each.sources and not (each.has_weights or each.is_float))
    for compared, label in product(scores, (each for each in labels if scores and each.shape.numel() == size)):
        if _depends_on_rank(result, compared, label):
            yield Comparison(result, compared, label, Decision(compared, 1), None)


@reject_on_error
def _depends_on_rank(result: Value, scores: Value, label: Value) -> bool:
    """Whether ``result`` tells if each label has the highest or the lowest score, for any labels and other scores."""
    function = Subgraph(result, [scores, label])
    has_mask = any(not each.is_predicted and each.data.dtype == torch.bool for each in function.values)
    if has_mask or any(each.sources for each in function.constants):
        return False
    sample_count, class_count = scores.shape

    def evaluate(sign: int, direction: int) -> Tensor:
        classes = (torch.arange(sample_count) + direction) % class_count
        distances = direction * (torch.arange(class_count) - classes[:, None]) % class_count
        return function(sign * distances / class_count, classes.view(label.shape).to(label.data.dtype))

    right, wrong = evaluate(-1, 1), evaluate(1, 1)
    return right.equal(evaluate(-1, -1)) and wrong.equal(evaluate(1, -1)) and not right.equal(wrong)


@reject_on_error
def holds_elements(value: Value, ancestor: Value) -> bool:
    """Return whether ``value`` is ``ancestor``, or a selection of its elements."""
    positions = torch.arange(ancestor.shape.numel()).view(ancestor.shape)
    positions = Subgraph(value, [ancestor], skips_casts=True)(positions).flatten().long()
    is_equal = ancestor.tensor.flatten().cpu()[positions] == value.tensor.flatten().cpu()
    return len(positions.unique()) == len(positions) and bool(is_equal.all())


def _find_metric_decision(result: Value, scores: Value, label: Value) -> Decision | None:
    shape, label_count = scores.shape, label.shape.numel()
    axes = (axis for axis in dict.fromkeys((1, len(shape) - 1)) if 0 < axis < len(shape) and shape[axis] > 1)
    decisions = [Decision(scores, axis) for axis in axes if shape[axis] * label_count == shape.numel()]
    if shape.numel() == label_count and not label.is_float:
        decisions.append(Decision(scores, None))
    return next((each for each in decisions if scores.is_float and _tells_right_from_wrong(result, each, label)), None)


@reject_on_error
def _tells_right_from_wrong(result: Value, decision: Decision, label: Value) -> bool:
    """Whether a metric differs between scores of the right and of the wrong classes. One of embeddings does not."""
    scores, axis, _ = decision
    class_count = 2 if axis is None else scores.shape[axis]
    classes = torch.arange(label.shape.numel()).view(label.shape) % class_count

    def evaluate(predicted: Tensor) -> Tensor:
        certain = predicted if axis is None else functional.one_hot(predicted, class_count).movedim(-1, axis)
        return Subgraph(result, [scores, label])(
            0.1 + 0.7 * certain.reshape(scores.shape), classes.to(label.data.dtype)
        )

    return not torch.isclose(evaluate(classes), evaluate((classes + 1) % class_count), equal_nan=True)
