"""The outputs of a step: its criteria, grouped by the prediction that they evaluate."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from lightning_mcdu.batch_tree import KeyPath
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.trainer.step.criteria import Criterion, Family
from lightning_mcdu.trainer.step.graph import Signatures, StepGraph, Value, get_batch_paths
from lightning_mcdu.trainer.step.margin import find_margin_label
from lightning_mcdu.trainer.step.matching import find_criteria
from lightning_mcdu.trainer.step.operators import has_predicted_index
from lightning_mcdu.trainer.step.parts import Part, find_join_axis, find_part, locate_samples
from lightning_mcdu.trainer.step.probes import Probe
from lightning_mcdu.trainer.step.subgraph import find_view, is_whole, reject_on_error, take_sample
from lightning_mcdu.trainer.step.terms import Term
from lightning_mcdu.trainer.step.variance import Variance, find_variance


@dataclass(frozen=True)
class Output:
    """One prediction of a step, and how to find its target."""

    family: Family
    head: Head | None  # None if only the operation that made the prediction can tell
    parts: tuple[Part, ...]
    root: Value  # the latest output of a module, or the latest parameter, that the prediction is computed from
    description: str
    coefficient: float = 1.0  # of its term in the loss
    ignore_index: int | None = None
    variance: Variance | None = None
    margin_label: Value | None = None
    reference_label_paths: frozenset[KeyPath] = frozenset()  # of the other step that verified the prediction
    link: tuple[Any, ...] = ()  # a function that the loss applies to the prediction, and its further arguments
    tiles_root: bool = False  # its parts are slices of `root`, such as columns, and hold all its elements

    @property
    def label_paths(self) -> frozenset[KeyPath]:
        """The leaves of the batch that the target is computed from."""
        return get_batch_paths(part.criteria[0].label for part in self.parts if part.criteria)

    def list_values(self, with_labels: bool) -> list[Value]:
        """Return the values that the prediction and, if ``with_labels``, the target are read from."""
        values = [part.prediction for part in self.parts]
        values += filter(None, (self.variance and self.variance.value, self.margin_label))
        return values + [value for part in self.parts if with_labels for value in part.list_label_values()]


def map_values(tree: Any, get_value: Callable[[Value], Value]) -> Any:
    """Return a copy of an ``Output``, or of one of its fields, with ``get_value(value)`` in place of each value."""
    kind = type(tree)
    if kind is Value:
        return get_value(tree)
    items = tree if isinstance(tree, tuple) else vars(tree).values()
    items = [map_values(item, get_value) if type(item) in _HOLDERS else item for item in items]
    return tuple(items) if kind is tuple else kind(*items)


_HOLDERS = {Value, tuple, Output, Part, Criterion, Term, Variance}


def find_outputs(graph: StepGraph, step_name: str) -> list[Output]:
    """Return each prediction that a loss or metric of the step was verified to evaluate."""
    signatures = Signatures()
    criteria = sorted(find_criteria(graph), key=_rank_criterion)
    if any(not criterion.label.is_predicted for criterion in criteria):  # a teacher's targets come last
        criteria = [each for each in criteria if not each.label.is_predicted or each.family == "regression"]
    parts: dict[int, Part] = {}
    for part in map(find_part, criteria):
        is_scalar = not part.shape  # a sum over some elements, or a statistic of the batch
        if is_scalar or any(_is_tempered(part, known) for known in parts.values()):
            continue
        signature = signatures.get(part.prediction)
        parts[signature] = _add_criterion(parts[signature], part) if signature in parts else part
    groups: defaultdict[object, list[Part]] = defaultdict(list)
    for part in (each for each in parts.values() if step_name == "training_step" or not _is_error_analysis(each)):
        root = part.root
        groups[root.head or root, root.path, get_batch_paths([part.criteria[0].label])].append(part)
    joined = (_complete_columns(group) or _join_parts(signatures, group) for group in groups.values())
    return [_make_output(each, step_name) for each in chain.from_iterable(joined)]


def _rank_criterion(criterion: Criterion) -> tuple[bool, ...]:
    """The lowest is best. A squared error beside a loss of hard labels is a Brier score, and makes no regression."""
    is_regression = criterion.family == "regression"
    has_classes = not is_regression and is_whole(criterion.label.tensor)
    is_one_hot = has_classes and criterion.family == "softmax" and criterion.coding != "index"
    is_metric = criterion.term.value.is_metric
    is_masked = not criterion.is_unmasked
    return (
        criterion.is_thresholded,
        not has_classes,
        criterion.is_quantile,
        is_metric,
        is_one_hot,
        is_masked,
        is_regression,
    )


def _is_error_analysis(part: Part) -> bool:
    """Whether its losses leave samples out, and may do so because of their predictions."""
    region = [value for each in part.criteria for value in each.prediction.find_region()]
    # Scores under a mask that is derived from them have no fixed order, as in the bins of a calibration error.
    is_binned = part.order is None and any(value.is_predicted and not value.is_float for value in region)
    indices = {repr(value.node.arguments[0][1]) for value in region if value.node and has_predicted_index(value)}
    return not part.criteria[0].is_direct and (is_binned or 0 < len(indices) < part.prediction.graph.size)


def _is_tempered(part: Part, known: Part) -> bool:
    """Whether ``part`` has soft labels for other logits from the same output as ``known``, as in distillation."""
    criterion, roots = part.criteria[0], part.prediction.find_roots()
    if criterion.family == "regression" or criterion.family != known.criteria[0].family:
        return False
    is_same_output = roots == known.prediction.find_roots() and part.shape == known.shape == roots[-1].shape
    return is_same_output and is_whole(known.criteria[0].label.tensor) and not is_whole(criterion.label.tensor)


def _add_criterion(known: Part, part: Part) -> Part:
    """Return ``known`` with the criterion of ``part`` too, if that reads the same labels in the same way."""
    first, other = known.criteria[0], part.criteria[0]
    is_alike = first.family == other.family and first.coding == other.coding
    if is_alike and part.prediction is known.prediction and get_batch_paths([first.label]) & other.label.sources:
        return replace(known, criteria=(*known.criteria, other))
    return known


def _complete_columns(parts: list[Part]) -> list[tuple[Part, ...]]:
    """Return the whole output, if a loop over its columns has skipped those that have no label in this batch."""
    root, first = parts[0].root, parts[0].criteria[0]
    label_shapes = [leaf.shape for leaf in root.graph.get_leaves(first.label.sources)]
    if len(root.shape) != 2 or root.shape not in label_shapes or len(parts) >= root.shape[1]:
        return []
    for part in parts:
        criterion = part.criteria[0]
        is_column = part.shape.numel() == root.shape[0] and find_view(part.prediction, root) is not None
        if not (is_column and criterion.origin and criterion.family == first.family):
            return []
    region = (value for part in parts for value in part.criteria[0].term.value.find_region())
    if not any(value.node and value.node.needs_step for value in region):  # no Python code can have skipped one
        return []
    criteria = tuple(replace(each, origin=root) for part in parts for each in part.criteria)
    return [(locate_samples(Part(root, root.shape, None, criteria)),)]


def _join_parts(signatures: Signatures, parts: list[Part]) -> list[tuple[Part, ...]]:
    """Group the predictions of one head for one leaf of labels.

    Those with the same labels are alternatives, as two views are. Those with other labels are chunks or time steps.
    """
    by_labels: dict[int, Part] = {}
    are_channels = _are_channels(parts)
    for part in parts:
        origin = part.criteria[0].label if are_channels else find_label_origin(part.criteria[0].label)
        if origin in origin.graph.leaves.values():
            return [(each,) for each in _find_disjoint_parts(parts) or [_find_last_stage(part, parts)]]
        by_labels.setdefault(signatures.get(origin), part)
    groups: defaultdict[object, list[Part]] = defaultdict(list)
    for part in sorted(by_labels.values(), key=_get_part_order):
        root_shape, axis = part.root.shape, part.class_axis
        is_class_group = axis is not None and len(root_shape) == 2 and root_shape[1] > part.shape[axis]
        class_count = None if axis is None else part.shape[axis]
        reading = part.criteria[0].family, part.criteria[0].is_log_mean
        groups[reading, class_count, is_class_group and part.prediction].append(part)
    return [each for group in groups.values() for each in _split_by_shape(group)]


@reject_on_error
def _find_disjoint_parts(parts: list[Part]) -> list[Part] | None:
    """Return ``parts`` if each label counts for at most one, as with a column for each treatment or command."""
    if len(parts) == 1 or any(part.criteria[0].is_direct for part in parts):
        return None
    return parts if torch.stack([part.find_labelled() for part in parts]).sum(0).max() == 1 else None


def _find_last_stage(first: Part, parts: list[Part]) -> Part:
    """Of the stages that a module stacks in one tensor and that have the same loss, return the last."""

    def get_loss_key(part: Part) -> object:
        criterion = part.criteria[0]
        return part.prediction.find_roots(), part.shape, criterion.term.coefficient, _rank_criterion(criterion)

    root = first.root
    if len(root.shape) <= len(first.shape) or first.criteria[0].is_quantile:
        return first
    loss_key = get_loss_key(first)
    stages = (part for part in parts if get_loss_key(part) == loss_key and find_view(part.prediction, root) is not None)
    return max(stages, key=_get_part_order, default=first)


def _are_channels(parts: list[Part]) -> bool:
    """Whether ``parts`` are separate slices of each sample's output, with one family of losses and derived labels."""
    root = parts[0].root
    kinds = {(part.shape, part.criteria[0].family, part.root) for part in parts}
    if (
        len(kinds) > 1
        or parts[0].shape[:1] != root.shape[:1]
        or len(parts) * parts[0].shape.numel() > root.shape.numel()
    ):
        return False
    views = (
        find_view(part.prediction, root) for part in parts if part.class_axis is None and part.criteria[0].label.node
    )
    return len({view.storage_offset() for view in views if view is not None}) == len(parts) > 1


def _get_part_order(part: Part) -> tuple[int, int, int]:
    """Order slices of one output as they lie in it."""
    root = part.root
    view = find_view(part.prediction, root)
    return root.index, 0 if view is None else int(view.storage_offset()), part.prediction.index


def _split_by_shape(parts: list[Part]) -> list[tuple[Part, ...]]:
    """Keep together ``parts`` that are disjoint chunks without a variance, and otherwise those of equal shapes."""
    roots = {part.root for part in parts}
    fits_in_roots = sum(part.shape.numel() for part in parts) <= sum(root.shape.numel() for root in roots)
    # Columns of one output that have different losses are separate tasks.
    losses = {(part.criteria[0].term.value.func, part.criteria[0].term.coefficient) for part in parts}
    are_chunks = len(roots) == len(parts) or (fits_in_roots and (len(parts[0].shape) > 2 or len(losses) == 1))
    if are_chunks and find_join_axis(parts) and not any(map(_find_part_variance, parts)):
        return [tuple(parts)]
    groups: defaultdict[object, list[Part]] = defaultdict(list)
    for part in parts:
        groups[*(length for axis, length in enumerate(part.shape) if axis != (part.sample_axis or 0))].append(part)
    return list(map(tuple, groups.values()))


def find_label_origin(label: Value) -> Value:
    """Return the earliest ancestor of ``label`` that has no further elements of the batch."""
    parent = next((each for each in label.parents if each.sources and not each.is_predicted), None)
    return find_label_origin(parent) if parent and parent.shape.numel() <= label.shape.numel() else label


def _make_output(parts: tuple[Part, ...], step_name: str) -> Output:
    criterion = parts[0].criteria[0]
    is_single = len(parts) == 1
    prefix = "the exponential of " if criterion.is_log_mean else "the median in " if criterion.median else ""
    if criterion.label.is_predicted and criterion.family != "regression":
        parts = tuple(replace(part, criteria=()) for part in parts)
    return Output(
        family=criterion.family,
        head=_find_head(parts[0], criterion.head),
        parts=parts,
        root=parts[0].root,
        description=f"{prefix}the input of {_name_criterion(criterion)} in `{step_name}`",
        coefficient=abs(criterion.term.coefficient),
        ignore_index=criterion.ignore_index if criterion.is_direct else None,
        variance=_find_part_variance(parts[0]) if is_single else None,
        margin_label=find_margin_label(parts[0]) if is_single else None,
        link=_find_link(criterion),
        tiles_root=not (is_single or criterion.is_log_mean) and _are_tiles_of_root(parts),
    )


def _are_tiles_of_root(parts: tuple[Part, ...]) -> bool:
    root = parts[0].root
    if parts[0].class_axis is not None or sum(part.shape.numel() for part in parts) != root.shape.numel():
        return False
    return all(find_view(part.prediction, root) is not None for part in parts)


def _find_part_variance(part: Part) -> Variance | None:
    if not part.criteria or (criterion := part.criteria[0]).family != "regression":
        return None
    return None if criterion.is_log_mean or criterion.median else find_variance(part)


def _find_link(criterion: Criterion) -> tuple[Any, ...]:
    if criterion.is_log_mean:
        return (torch.exp,)
    if criterion.median:
        return (torch.narrow, *criterion.median, 1)
    scale = Probe(criterion).measure_scale() if criterion.family == "softmax" and criterion.head == "logits" else None
    return (torch.mul, scale) if scale and abs(scale - 1) > 0.02 else ()


def _find_head(part: Part, expected_head: Head) -> Head | None:
    """Return ``expected_head``, or ``None`` if the values contradict it: a loss takes log-probabilities as logits."""
    if part.class_axis is None or expected_head == "probs":
        return expected_head
    rows = take_sample(part.prediction.tensor.reshape(part.shape), part.class_axis)
    is_normalised = bool((rows.float().logsumexp(part.class_axis).abs() < 0.02).all())
    return expected_head if is_normalised == (expected_head == "log_probs") else None


def _name_criterion(criterion: Criterion) -> str:
    term = criterion.term.value
    if term.is_metric:
        return f"`{type(term.func.metric).__name__}`"
    for value in term.graph.values[criterion.prediction.index : term.index + 1]:
        is_function = value is term or getattr(value.func, "__module__", None) == "torch.nn.functional"
        if is_function and not value.inner and criterion.label in value.inputs and len(value.inputs) > 1:
            return f"`{getattr(value.func, '__name__', '')}`"
    call = next((value.func for value in term.graph.values if value.inner and value.inner.index >= term.index), None)
    return f"`{type(call.module).__name__}`" if call and not call.has_parameters else "a hand-written loss"
