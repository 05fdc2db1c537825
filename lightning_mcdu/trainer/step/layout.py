"""Which sample each row of a tensor belongs to, after a step has flattened, sorted, split or transposed its batch."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, count_samples, get_by_path
from lightning_mcdu.trainer.step.graph import StepGraph, Value, find_ancestors
from lightning_mcdu.trainer.step.operators import CONTIGUOUS_VIEW_FUNCTIONS, classify_operator
from lightning_mcdu.trainer.step.subgraph import is_reshape, place_on_axis, read_constant, reject_on_error

# One row for each sample; consecutive rows for each; or one row for each at a time, as in a flattened time-first batch.
type RowOrder = Literal["single", "grouped", "interleaved"]

_CODE_STEP = 1_000_003  # sample `i` has the code `(2 * i + 1) * _CODE_STEP`, which arithmetic does not preserve


class RowLayout(NamedTuple):
    """The samples along one axis of a tensor."""

    axis: int
    samples: Tensor  # for each position, the sample's row in the batch; -1 for none
    depends_on_data: bool = False  # another batch of the same size may give another order

    def get_order(self, size: int) -> RowOrder | None:
        """Return the pattern of ``samples`` if it is the same for all batches."""
        orders: tuple[RowOrder, ...] = ("single", "grouped", "interleaved")
        if self.depends_on_data or len(self.samples) % size:
            return None
        return next((each for each in orders if make_samples(each, size, len(self.samples)).equal(self.samples)), None)

    def encode(self, shape: torch.Size) -> Tensor:
        """Return a tensor of ``shape`` that holds the code of each element's sample, or 0."""
        return place_on_axis(((2 * self.samples + 1) * _CODE_STEP).clamp_min(0), self.axis, len(shape)).expand(shape)


def decode_samples(codes: Tensor, size: int) -> RowLayout | None:
    """The inverse of ``RowLayout.encode``. ``None`` if there are other values, or no axis separates the samples."""
    shape = codes.shape
    codes = codes[tuple(slice(None if stride else 1) for stride in codes.stride())]  # without the repeats of `expand`
    for axis in sorted(range(codes.ndim), key=lambda axis: size == 1 and shape[axis] > 1):
        rows = codes.movedim(axis, 0).reshape(codes.shape[axis], -1)
        highest = rows.amax(1)
        is_code = torch.isin(highest, (2 * torch.arange(size) + 1) * _CODE_STEP)
        if (is_code | (highest == 0)).all() and is_code.any() and ((rows == highest[:, None]) | (rows == 0)).all():
            return RowLayout(axis, torch.where(is_code, highest // (2 * _CODE_STEP), -1).expand(shape[axis]))
    return None


def make_samples(order: RowOrder, size: int, row_count: int) -> Tensor:
    """Return the sample of each of ``row_count`` rows in this order."""
    samples = torch.arange(size)
    if order == "single":
        return samples
    return samples.repeat_interleave(row_count // size) if order == "grouped" else samples.repeat(row_count // size)


def assign_samples(graph: StepGraph, size: int | None, time_first_paths: frozenset[KeyPath]) -> None:
    """Set these attributes of ``graph``. An unknown ``size`` is that of the first leaf that meets a parameter."""
    if size is None:
        sources = graph.get_model_sources()
        leaves = (leaf for leaf in graph.get_leaves(sources) if leaf.shape)
        size = next((leaf.shape[leaf.path in time_first_paths] for leaf in leaves), None)
    graph.size = size or count_samples(graph.batch) or 1
    graph.time_first_paths = time_first_paths


def trace_samples(value: Value) -> RowLayout | None:
    """Return the layout of ``value``, or ``None`` if none of its axes is known to hold the samples."""
    layouts: dict[Value, RowLayout | None] = value.graph.layouts
    for each in find_ancestors([value], lambda each: each not in layouts):
        if each not in layouts:
            layouts[each] = _find_layout(each, layouts) if each.sources else None
    return layouts[value]


def comes_from_samples(value: Value) -> bool:
    """Return whether ``value`` depends on a leaf of the batch that has a row for each sample."""
    return any(trace_samples(leaf) for leaf in value.graph.get_leaves(value.sources))


def _find_layout(value: Value, layouts: Mapping[Value, RowLayout | None]) -> RowLayout | None:
    shape = value.shape
    if value.inner:
        return layouts[value.inner]
    if value.node is None:
        axis = int(value.path in value.graph.time_first_paths)
        return RowLayout(axis, torch.arange(shape[axis])) if shape[axis : axis + 1] == (value.graph.size,) else None
    parents = {parent: layout for parent in value.parents if (layout := layouts[parent])}
    is_plain = not (
        value.node.calls_module or value.is_metric or classify_operator(value.func) in ("random", "dropout")
    )
    if parents and is_plain and (moved := _move_samples(value, parents)):
        return moved
    # Any other operation is taken to keep the order of the samples.
    for parent, layout in parents.items():
        axes = [axis for axis, length in enumerate(shape) if length == len(layout.samples)]
        if layout.axis in axes and len(shape) >= len(parent.shape):
            return layout
        if axes and axes[0] <= 1:
            return layout._replace(axis=axes[0])
    return None


def _move_samples(value: Value, parents: Mapping[Value, RowLayout]) -> RowLayout | None:
    """Run the operation on codes of the samples. If it only moves elements, the result consists of those codes."""
    operands = {each: read_constant(each) for each in value.inputs}
    moved = [each for each in value.inputs if each.is_float] or value.inputs[:1]
    layouts = [parents[each] for each in moved if each in parents]
    if not layouts:
        return None
    if value.graph.size > 1 and layouts[0].axis == 0 and value.shape and is_reshape(value, moved[0]):
        repeat_count, remainder = divmod(value.shape[0], len(layouts[0].samples))
        if repeat_count and not remainder:
            return layouts[0]._replace(samples=layouts[0].samples.repeat_interleave(repeat_count))
    selectors = [each for each in operands if each not in moved and each.sources and isinstance(each.data, Tensor)]
    for each in moved:
        codes = parents[each].encode(each.shape) if each in parents else torch.zeros(each.shape, dtype=torch.long)
        operands[each] = codes.contiguous() if value.func in CONTIGUOUS_VIEW_FUNCTIONS else codes
    has_gaps = len(layouts) < len(moved) or any((each.samples < 0).any() for each in layouts)
    layout = _run_on_codes(value, operands, has_gaps)
    depends_on_data = any(each.depends_on_data for each in layouts)
    if layout and selectors and not depends_on_data:  # a mask or an index may select rows, or elements within each row
        for each in selectors:
            data = operands[each]
            operands[each] = ~data if data.dtype == torch.bool else data.flip(list(range(data.ndim)))
        other_layout = _run_on_codes(value, operands, has_gaps)
        depends_on_data = other_layout is None or not other_layout.samples.equal(layout.samples)
    return layout and layout._replace(depends_on_data=depends_on_data)


@reject_on_error
def _run_on_codes(value: Value, operands: Mapping[Value, Any], has_gaps: bool) -> RowLayout | None:
    assert value.node
    codes = get_by_path(value.node.run(operands.__getitem__, keeps_state=False), value.path)
    has_codes = codes.dtype == torch.long and codes.numel() and (has_gaps or codes.all())
    return decode_samples(codes.cpu(), value.graph.size) if has_codes else None
