"""From a tensor that reaches a loss, which may be flattened, masked or a chunk, back to the whole prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.graph import Value
from lightning_mcdu.trainer.step.layout import RowLayout, RowOrder, comes_from_samples, decode_samples, trace_samples
from lightning_mcdu.trainer.step.operators import CONTIGUOUS_VIEW_FUNCTIONS, RESHAPES, classify_operator
from lightning_mcdu.trainer.step.subgraph import (
    Subgraph,
    compute_gradient,
    find_view,
    is_mask,
    is_reshape,
    place_on_axis,
    read_constant,
    reject_on_error,
    replace_length,
)

_MARKERS = (-1280.0, 0.3125, 1536.0)  # exact in half precision, and changed by arithmetic, clamping and rounding


@dataclass(frozen=True)
class Part:
    """A tensor that is all of an output's prediction, or one chunk or time step of it."""

    prediction: Value
    shape: torch.Size  # in the batch that was analysed
    class_axis: int | None
    criteria: tuple[Criterion, ...] = ()  # they give the labels; of several for one element, the first counts
    sample_axis: int | None = None  # None if its rows are not the batch's samples, as with the nodes of a graph
    order: RowOrder | None = None  # None if the samples must be traced for each batch
    whole: Part | None = None  # what the criteria label, if `prediction` is a selection of its elements

    @property
    def root(self) -> Value:
        """The latest output of a module, or the latest parameter, that ``prediction`` is computed from."""
        return self.prediction.find_roots()[-1]

    @property
    def label_shape(self) -> torch.Size:
        """The shape of the prediction, with a class axis of length 1."""
        shape = self.prediction.shape  # `squeeze()` drops the axis of a single sample
        return replace_length([*[1] * (len(self.shape) - len(shape)), *shape], self.class_axis)

    def list_label_values(self) -> list[Value]:
        """Return the values that ``read_target`` needs, with their ancestors."""
        if self.criteria and self.criteria[0].is_direct:
            return [self.criteria[0].label]
        return [value for each in self.criteria for value in (each.term.value, each.label, *each.reductions)]

    def read_target(self, ignore_index: int) -> Tensor:
        """Return the target in the layout of the prediction, with NaN or ``ignore_index`` where there is no label.

        Class numbers have a class axis of length 1.
        """
        is_index = self.criteria[0].coding == "index"
        if self.whole:
            target = move_codes(self.prediction, self.whole.prediction, self.whole.read_target(ignore_index))
            return target[tuple(map(slice, self.label_shape))] if is_index else target
        shape = self.label_shape if is_index else replace_length(self.label_shape, self.class_axis, -1)
        shape = self.criteria[0].label_shape if self.criteria[0].median else shape
        if self.criteria[0].is_direct:
            labels = self.criteria[0].read_labels().reshape(shape)
            if is_index or self.class_axis is None:
                return labels
            return labels.where(labels.any(self.class_axis, keepdim=True), torch.nan)  # zeros are no label
        target = torch.tensor(ignore_index if is_index else torch.nan)
        for criterion in reversed(self.criteria):
            labels, is_counted = criterion.read_masked_labels()
            if criterion.origin:
                labels, is_counted = self._move_labels(criterion, criterion.origin, labels, is_counted)
            is_counted = is_counted.expand_as(labels).reshape(shape)
            target = labels.to(target.dtype).reshape(shape).where(is_counted, target)
        return target

    def find_labelled(self) -> Tensor:
        """Return which elements of the target are labels."""
        target = self.read_target(-1)
        return ~target.isnan() if target.is_floating_point() else target >= 0

    def _move_labels(self, criterion: Criterion, origin: Value, labels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Like ``pull_back``, but class numbers keep a class axis of length 1."""
        labels, mask = pull_back(criterion.prediction, origin, labels, mask & labels.isfinite())
        if criterion.coding == "index" and criterion.class_axis is not None:
            axis = self.class_axis - len(self.shape) if self.class_axis else 0
            return labels.narrow(axis, 0, 1).round(), mask.narrow(axis, 0, 1)
        return labels, mask


def pull_back(value: Value, ancestor: Value, labels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Move ``labels`` and their ``mask`` from the layout of ``value`` to that of ``ancestor``."""
    function = Subgraph(value, [ancestor], on_cpu=False, skips_casts=True)
    zeros = torch.zeros(ancestor.shape, device=labels.device)
    counts = compute_gradient(function, zeros, mask)
    sums = compute_gradient(function, zeros, labels if mask is None else labels.float().where(mask, 0))
    is_reached = counts != 0
    return sums.div_(counts.masked_fill_(~is_reached, 1)), is_reached


def find_part(criterion: Criterion) -> Part:
    """Return the ancestor of the criterion's prediction that has the same elements in the best layout."""
    size = criterion.prediction.graph.size
    chain = [Part(criterion.prediction, criterion.prediction.shape, criterion.class_axis)]
    child = criterion.prediction
    while not criterion.median and (parent := _get_moved_parent(child, criterion)):
        part = _trace_classes(criterion, parent)
        if part and _selects_rows(child, parent):
            chain.clear()
        elif child.shape.numel() != parent.shape.numel():
            break
        chain += filter(None, [part])
        child = parent

    has_one_label = all(len(leaf.shape) == 1 for leaf in child.graph.get_leaves(criterion.label.sources))

    def get_rank(part: Part) -> tuple[int, ...]:
        layout, shape = trace_samples(part.prediction), part.shape
        is_single = layout.get_order(size) == "single" if layout else shape[:1] == (size,)
        if criterion.class_axis is None:
            return is_single, len(shape) - shape.count(1)
        unit_axis_count = shape[1:].count(1) if has_one_label else shape[-1] == 1  # others may be short sequences
        return is_single, len(shape) - unit_axis_count, -unit_axis_count

    part = max(reversed(chain), key=get_rank)  # of equal ones, the earliest needs the fewest operations
    origin = None if _is_aligned(criterion, part) else part.prediction
    while not origin and (uncensored := _find_uncensored(part.prediction, criterion.label)):
        part = replace(part, prediction=uncensored)
    return locate_samples(replace(part, criteria=(replace(criterion, origin=origin),)))


def _find_uncensored(prediction: Value, label: Value) -> Value | None:
    """Return what ``prediction`` copies, if it holds the label instead where that meets a bound."""
    scores = [each for each in prediction.predicted_parents if each.is_float]
    if label not in prediction.parents or len(scores) != 1 or len(prediction.predicted_parents) == 1:
        return None
    if not scores[0].shape == prediction.shape == label.shape:
        return None
    is_copied = (prediction.tensor == scores[0].tensor) | (prediction.tensor == label.tensor)
    return scores[0] if is_copied.all() else None


def _selects_rows(child: Value, parent: Value) -> bool:
    """Whether ``child`` is ``parent`` under a mask, or some of its rows, and not one position or column of each."""
    selectors = [each for each in child.parents if each is not parent and each.sources]
    if any(each.is_float or each.data.dtype == torch.bool for each in selectors):
        return True
    if child.shape.numel() == parent.shape.numel():
        return False
    if selectors and child.shape[1:] == parent.shape[1:]:
        return True
    count, parent_count = (len(each.samples.unique()) if each else 0 for each in map(trace_samples, (child, parent)))
    return count < parent_count and child.graph.size > 1


@reject_on_error
def _get_moved_parent(value: Value, criterion: Criterion) -> Value | None:
    """Return the parent whose elements ``value`` holds, some of which a mask from the batch may have replaced."""
    if value.inner:
        return None if value.inner in value.inputs else value.inner  # such as dropout in eval mode
    parents = value.predicted_parents
    if not value.node or len(parents) != 1 or not parents[0].is_float or value.node.calls_module:
        return None
    parent = parents[0]
    others = [each for each in value.inputs if each is not parent]
    if value.func in RESHAPES:
        return parent
    if classify_operator(value.func) == "dropout" or any(each.is_float and not each.sources for each in others):
        return None
    if find_view(value, parent) is not None:
        return parent
    markers, shape = torch.tensor(_MARKERS), parent.shape
    probes = {parent: markers.repeat(shape.numel() // len(markers) + 1)[: shape.numel()].view(shape)}
    for other in (each for each in others if each.is_float):  # a mask of ones must show that it is one
        data = read_constant(other)
        probes[other] = (torch.arange(data.numel()) % 2).view(data.shape).to(data.dtype) if is_mask(data) else data
    output = Subgraph(value, list(probes))(*probes.values()).float()
    is_moved = torch.isin(output, markers)
    if any(each.sources for each in others) and output.numel() == shape.numel() and criterion.class_axis is None:
        is_moved |= (output == 0) | (output == read_constant(value))
    return parent if is_moved.all() else None


def _trace_classes(criterion: Criterion, ancestor: Value) -> Part | None:
    """Return ``ancestor`` as a part, unless none of its axes holds the criterion's classes."""
    axis, shape = criterion.class_axis, criterion.prediction.shape
    if not shape.numel():
        return None
    if axis is None:
        return Part(ancestor, ancestor.shape, None)
    classes = torch.arange(shape[axis], dtype=torch.float32, device=ancestor.data.device)
    expected = place_on_axis(classes, axis, len(shape)).expand(shape)
    for candidate in (each for each, length in enumerate(ancestor.shape) if length == len(classes)):
        codes = place_on_axis(classes, candidate, len(ancestor.shape))
        if move_codes(criterion.prediction, ancestor, codes).equal(expected):
            return Part(ancestor, ancestor.shape, candidate)
    return None


def move_codes(value: Value, ancestor: Value, codes: Tensor) -> Tensor:
    """Return ``value`` for an ``ancestor`` that holds ``codes``, which are broadcast without a copy if possible."""
    function = Subgraph(value, [ancestor], on_cpu=False, skips_casts=True)
    codes = codes.expand(ancestor.shape)
    return function(
        codes.contiguous() if any(node.func in CONTIGUOUS_VIEW_FUNCTIONS for node in function.nodes) else codes
    )


def _is_aligned(criterion: Criterion, part: Part) -> bool:
    """Whether, for any batch, the criterion's labels need only a reshape to fit ``part``."""
    if part.prediction is criterion.prediction or is_reshape(criterion.prediction, part.prediction):
        return True
    if any(each.sources for each in Subgraph(criterion.prediction, [part.prediction]).constants):
        return False
    shape = part.label_shape if criterion.coding == "index" else part.shape
    positions = (torch.arange(shape.numel(), device=part.prediction.data.device) % 2**20).float()
    moved = move_codes(criterion.prediction, part.prediction, positions.view(shape))
    return moved[tuple(map(slice, criterion.label_shape))].flatten().equal(positions)


def locate_samples(part: Part) -> Part:
    """Return ``part`` with its ``sample_axis`` and ``order``."""
    graph = part.prediction.graph
    layout = trace_samples(part.prediction)
    if layout and layout.axis == part.class_axis:
        layout = None
    if not (layout and layout.depends_on_data):  # the loss shows whose each row is, also where a module moves them
        layout = _trace_labels(part) or layout
    if layout:
        return replace(part, sample_axis=layout.axis, order=layout.get_order(graph.size))
    if part.shape[:1] == (graph.size,) and part.class_axis != 0:
        return replace(part, sample_axis=0, order="single")
    if graph.size == 1 and comes_from_samples(part.prediction):
        class_axis = None if part.class_axis is None else part.class_axis + 1
        return replace(part, shape=torch.Size([1, *part.shape]), class_axis=class_axis, sample_axis=0, order="single")
    return part


def _trace_labels(part: Part) -> RowLayout | None:
    size = part.prediction.graph.size
    if not part.criteria or part.criteria[0].origin or part.criteria[0].median or size == 1:
        return None
    criterion = part.criteria[0]
    layout = trace_samples(criterion.label)
    if layout is None or layout.depends_on_data:
        return None
    codes = layout.encode(criterion.label.shape)
    moved = decode_samples(codes.reshape(part.label_shape if criterion.coding == "index" else part.shape), size)
    return moved if moved and moved.get_order(size) else None


def find_join_axis(parts: Sequence[Part]) -> int | None:
    """Return the axis along which ``parts`` are chunks of the same samples, with those first and any classes last."""
    if len(parts) == 1 or any(part.order != "single" for part in parts):
        return None
    shapes = [
        [length for axis, length in enumerate(part.shape) if axis not in (part.sample_axis, part.class_axis)]
        for part in parts
    ]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=True), 1) if len(set(lengths)) > 1]
    if axes:
        return axes[0] if len(axes) == 1 else None
    root, *other_roots = {part.root for part in parts}
    if not other_roots and parts[0].class_axis is None and parts[0].sample_axis == 0:  # slices of one output
        if len(parts[0].shape) != len(root.shape):
            return None
        lengths = enumerate(zip(parts[0].prediction.shape, root.shape, strict=False))
        if sliced_axes := [axis for axis, (length, root_length) in lengths if axis and length != root_length]:
            return sliced_axes[-1]
    if parts[0].class_axis is None:
        return 2 if len(shapes[0]) > 2 else None  # tiles of images keep their channels
    return 1 if shapes[0] else None
