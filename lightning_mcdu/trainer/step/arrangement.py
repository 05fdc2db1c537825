"""Bringing an output's prediction and target to ``[samples, ...]``, the layout in which tasks read them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.data.batches import FORWARD_FN_HINT
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.trainer.step.graph import Value
from lightning_mcdu.trainer.step.layout import RowOrder, make_samples, trace_samples
from lightning_mcdu.trainer.step.margin import remove_margin
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.parts import Part, find_join_axis
from lightning_mcdu.trainer.step.variance import compute_variance


@dataclass(frozen=True)
class _Arrangement:
    """Joins the parts of a prediction or a target, and puts the samples first."""

    axes: tuple[tuple[int, int, int | None], ...]  # for each part: its number of axes, its sample axis and class axis
    order: RowOrder | None  # of the joined rows; None if `rows` tells
    ndim: int | None  # of the result in earlier batches
    join_axis: int  # 0, or that of `find_join_axis`

    def __call__(self, tensors: list[Tensor], row_shape: tuple[int, ...], rows: Tensor | None) -> Tensor:
        moved = []
        for tensor, (ndim, sample_axis, class_axis) in zip(tensors, self.axes, strict=True):
            while tensor.ndim < ndim:  # `squeeze()` drops the axis of a single sample
                tensor = tensor.unsqueeze(0)
            if class_axis is None:
                moved.append(tensor.movedim(sample_axis, 0))
            else:
                moved.append(tensor.movedim((sample_axis, class_axis), (0, -1)))
        joined = moved[0] if len(moved) == 1 else torch.cat(moved, self.join_axis)
        if rows is not None:
            joined = joined[rows]
        elif self.order == "grouped":
            joined = joined.unflatten(0, (-1, *row_shape))
        elif self.order == "interleaved":
            joined = joined.unflatten(0, (*row_shape, -1)).movedim(len(row_shape), 0)
        if joined.ndim + 1 == self.ndim:  # a sequence of one position
            joined = joined.unsqueeze(1)
        return joined.movedim(-1, 1) if self.axes[0][2] is not None and joined.ndim > 3 else joined


class ArrangedOutput(NamedTuple):
    """One output of one batch."""

    values: tuple[Value, ...]  # the prediction `[samples, ...]` and, for a regression, any variance
    target: Tensor | None
    is_present: Tensor | None  # `[samples, positions]`, if the samples have unequal numbers of rows


def arrange_output(output: Output, ignore_index: int | None = None, ndim: int | None = None) -> ArrangedOutput:
    """Append the arranged prediction to its graph.

    Args:
        ignore_index: The target of an element without a label. ``None`` if no target is to be read.
        ndim: The number of axes that the prediction had in earlier batches.
    """
    graph, parts = output.root.graph, output.parts
    values = [part.prediction for part in parts]
    if output.link:
        function, *arguments = output.link
        values = [graph.apply(function, value, *arguments) for value in values]
    join_axis = find_join_axis(parts)
    order, row_shape, rows, is_present = ("single", (), None, None) if join_axis else _find_rows(output)
    axes = tuple((len(part.shape), _get_row_axis(part), part.class_axis) for part in parts)
    arrange = _Arrangement(axes, order, ndim, join_axis or 0)
    target = None
    if ignore_index is not None and all(part.criteria for part in parts):
        target = arrange([part.read_target(ignore_index) for part in parts], row_shape, rows)
        if is_present is not None:
            is_kept = is_present.view(*is_present.shape, *[1] * (target.ndim - 2))
            target = target.where(is_kept, torch.nan if target.is_floating_point() else ignore_index)
        if parts[0].class_axis is not None:
            target = target.squeeze(1 if target.ndim > 3 else -1)
    tensors = [[remove_margin(values[0], output.margin_label)] if output.margin_label else values]
    if output.variance:
        data, convert, factor = output.variance
        tensors.append([graph.apply(compute_variance, data, values[0], convert, factor)])
    rows_value = None if rows is None else graph.add_value(rows, sources=values[0].sources)
    has_sizes = bool(row_shape) or rows is not None
    arranged = (graph.apply(arrange, each, row_shape, rows_value, has_sizes=has_sizes) for each in tensors)
    return ArrangedOutput(tuple(arranged), target, is_present)


def _get_row_axis(part: Part) -> int:
    return int(part.class_axis == 0) if part.sample_axis is None else part.sample_axis


def _find_rows(output: Output) -> tuple[RowOrder | None, tuple[int, ...], Tensor | None, Tensor | None]:
    """Return the order of the joined rows and the shape of one sample's; or else their index and its mask."""
    first, *others = parts = output.parts
    size = output.root.graph.size
    if all(part.sample_axis is None for part in parts) or (first.order == "single" and not others):
        return "single", (), None, None
    if all(part.order == "single" for part in parts):
        return "interleaved", (len(parts),), None, None
    samples = torch.cat([_find_samples(part, size) for part in parts])
    if first.order and not others:
        return first.order, _get_row_shape(output, size, len(samples) // size), None, None
    rows = (samples >= 0).nonzero()[:, 0]
    rows = rows[samples[rows].argsort(stable=True)]
    counts = samples[rows].bincount(minlength=size)
    if not counts.all():
        raise MCDropoutError(
            f"The step predicts only some samples of its batch, so the others cannot be scored. {FORWARD_FN_HINT}."
        )
    is_present = torch.arange(int(counts.max())) < counts[:, None]
    rows = torch.zeros(is_present.shape, dtype=torch.long).masked_scatter(is_present, rows)
    rows = rows.to(first.prediction.data.device)
    return (None, (), rows[:, 0], None) if rows.shape[1] == 1 else (None, (), rows, is_present.to(rows.device))


def _find_samples(part: Part, size: int) -> Tensor:
    if part.order and part.sample_axis is not None:
        return make_samples(part.order, size, part.label_shape[part.sample_axis])
    layout = trace_samples(part.prediction)
    if layout is None:
        raise MCDropoutError(f"Cannot tell which sample each row of the prediction belongs to. {FORWARD_FN_HINT}.")
    return layout.samples


def _get_row_shape(output: Output, size: int, row_count: int) -> tuple[int, ...]:
    """Return the shape of one sample's labels if its ``row_count`` rows are those flattened, as pixels are."""
    leaves = output.root.graph.leaves
    shapes = (
        leaves[path].shape for path in output.label_paths if path in leaves and output.parts[0].order == "grouped"
    )
    return next((each[1:] for each in shapes if each[:1] == (size,) and each[1:].numel() == row_count), (row_count,))
