"""Score one batch in blocks, so that working memory depends on neither the batch size nor the sample size.

A sample has one or more elements: labels, pixels, tokens or output values. A block holds several whole samples, or
some of the elements of one large sample.

Tensors that outlive a block are preallocated. Otherwise they would be interleaved with the blocks' temporaries, and
fragment the heap.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError

Reduction = Literal["mean", "max", "sum"]
Columns = dict[str, Tensor]
# An error message, and a scalar tensor that is true if it applies. Deferring the check avoids a device synchronisation.
Faults = dict[str, Tensor]

_CPU_BLOCK_SIZE = 2**21  # output values in a block, so that it fits in the processor's cache
_DEVICE_BLOCK_SIZE = 2**24
_MIN_PASSES, _MAX_PASSES = 8, 32  # bounds on the number of passes that a block is sized for


@dataclass(frozen=True)
class ScorerInputs:
    """The tensors that accompany the passes of a batch, on the same device, and the options for scoring them."""

    target: Tensor | None
    padding_mask: Tensor | None  # 0 at padded tokens
    dropout_off: Tensor | None  # the prediction without dropout, shaped like one pass
    tally_indices: Tensor | None  # [samples]: the tally that counts each sample; None: the first
    num_tallies: int
    strict_mask: bool  # whether a padding mask of another shape raises, or is ignored
    keep_probs: bool
    keep_maps: bool  # return the scores of each pixel or token
    keep_image_maps: bool  # return those of each pixel, for the gallery


class BatchScores(NamedTuple):
    """The scores of one batch."""

    num_outputs: int  # classes or labels; for regression 1, or 2 with a variance
    columns: Columns  # [samples] each; `probs` is [samples, classes]
    faults: Faults
    label_faults: Faults  # for invalid labels, which were scored as missing
    maps: Columns  # `pred`, `aleatoric` and `epistemic`, [samples, ...] each, or empty
    tally: Tensor | None  # [tallies, entries], int64, over labelled elements
    boxes: Sequence[Columns] = ()  # for detection, the merged boxes of each sample


class Block(NamedTuple):
    """A slice of a batch's ``[samples, elements]``."""

    samples: slice
    elements: slice

    @property
    def shape(self) -> tuple[int, int]:
        """The number of samples and the number of elements."""
        return self.samples.stop - self.samples.start, self.elements.stop - self.elements.start

    def select(self, values: Tensor) -> Tensor:
        """Return this block's view of ``values``, ``[..., samples, elements]``."""
        return values if values.shape[-2:] == self.shape else values[..., self.samples, self.elements]


class BlockScorer(ABC):
    """Accumulates a batch's passes chunk by chunk, and computes each sample's scores.

    Args:
        outputs: The first chunk, ``[passes, samples, ...]``. It is not retained, and must still be passed to ``add``.
        pass_shape: The shape of one pass after ``arrange_outputs``: ``[values, samples, elements]``.
        num_outputs: See ``BatchScores``.
        reductions: The reduction of each score over a sample's elements. Other columns are summed.
    """

    def __init__(
        self, outputs: Tensor, pass_shape: tuple[int, ...], num_outputs: int, reductions: dict[str, Reduction]
    ) -> None:
        num_values, self.num_samples, self.num_elements = pass_shape
        self.num_outputs = num_outputs
        self.num_passes = 0
        self.faults: Faults = {}
        self._reductions = reductions
        self._output_shape = outputs.shape[1:]
        capacity = (_CPU_BLOCK_SIZE if outputs.is_cpu else _DEVICE_BLOCK_SIZE) // num_values
        planned_passes = min(max(len(outputs), _MIN_PASSES), _MAX_PASSES)
        self.blocks = _plan_blocks(self.num_samples, self.num_elements, max(1, capacity // planned_passes))
        block_samples, block_elements = self.blocks[0].shape
        self._passes_per_step = max(1, capacity // (block_samples * block_elements))
        self._blocks_per_sample = -(-self.num_elements // block_elements)
        self._columns: Columns = {}
        self._partial_columns: Columns = {}  # a row for each block of one large sample
        self._num_scored_blocks = 0

    @abstractmethod
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        """View ``[passes, samples, ...]`` as ``[passes, values of an element, samples, elements]``."""

    @abstractmethod
    def allocate_sums(self, block_index: int, outputs: Tensor) -> None:
        """Preallocate the running sums of a block, given its arranged passes."""

    @abstractmethod
    def accumulate_passes(self, block_index: int, outputs: Tensor, compact: bool) -> None:
        """Add arranged passes to the running sums of a block. With ``compact``, retain nothing but those sums."""

    @abstractmethod
    def score_block(self, block_index: int) -> Columns:
        """Free a block's running sums, and return the columns of its samples."""

    def add(self, outputs: Tensor, is_last: bool = False) -> None:
        """Add a chunk ``[passes, samples, ...]``. With ``is_last``, each block is scored and freed before the next."""
        if outputs.shape[1:] != self._output_shape:
            raise MCDropoutError(
                f"All passes over a batch must have one shape; got {list(self._output_shape)} and "
                f"{list(outputs.shape[1:])}."
            )
        arranged = self.arrange_outputs(outputs)
        compact = not is_last and len(self.blocks) > 1
        if compact and not self.num_passes:
            for block_index, block in enumerate(self.blocks):
                self.allocate_sums(block_index, block.select(arranged))
        self.num_passes += len(outputs)
        for block_index, block in enumerate(self.blocks):
            values = block.select(arranged)
            for passes in values.split(self._passes_per_step) if len(values) > self._passes_per_step else [values]:
                self.accumulate_passes(block_index, passes, compact)
            if is_last:
                self._score_next_block()

    def finish(self) -> BatchScores:
        """Score the remaining blocks, and return the scores. Call this once."""
        while self._num_scored_blocks < len(self.blocks):
            self._score_next_block()
        return BatchScores(self.num_outputs, self._columns, self.faults, label_faults={}, maps={}, tally=None)

    def _score_next_block(self) -> None:
        block_index = self._num_scored_blocks
        columns = self.score_block(block_index)
        self._num_scored_blocks += 1
        if self._blocks_per_sample > 1:
            row = block_index % self._blocks_per_sample
            _write_rows(self._partial_columns, self._blocks_per_sample, slice(row, row + 1), columns)
            if row + 1 < self._blocks_per_sample:
                return
            columns = self.merge_blocks(dict(self._partial_columns), self.blocks[block_index - row : block_index + 1])
        _write_rows(self._columns, self.num_samples, self.blocks[block_index].samples, columns)

    def reduce_elements(self, scores: Columns, mask: Tensor | None, block: Block) -> Columns:
        """Reduce a block's non-negative ``scores`` over each sample's elements in ``mask`` (``None``: all)."""
        num_samples, num_elements = block.shape
        if num_elements == self.num_elements == 1 and mask is None:
            return scores
        stacked = torch.stack(list(scores.values())).view(len(scores), num_samples, num_elements)
        if mask is None:
            counts = stacked.new_full((num_samples,), num_elements)
        else:
            stacked = stacked.where(mask, 0)
            counts = mask.sum(-1)
        sums = stacked.sum(-1)
        reduced = {"sum": sums.unbind(), "mean": (sums / counts.clamp_min(1)).unbind()}
        if "max" in self._reductions.values():
            reduced["max"] = stacked.amax(-1).unbind()
        return {name: reduced[self._reductions[name]][row] for row, name in enumerate(scores)} | {"num_scored": counts}

    def merge_blocks(self, partial_columns: Columns, blocks: list[Block]) -> Columns:
        """Return one sample's columns, from ``partial_columns`` with a row for each of its ``blocks``."""
        weights = partial_columns.pop("num_scored")
        if "num_labelled" in partial_columns:  # a block without labels counts only if the whole sample has none
            weights = weights * compute_score_mask(partial_columns["num_labelled"] > 0, None)
        columns = {}
        for name, values in partial_columns.items():
            reduction = self._reductions.get(name)
            if reduction is not None:
                values = values.where(weights > 0, 0)
            if reduction == "mean":
                values = values * weights / weights.sum().clamp_min(1)
            columns[name] = values.amax(0, keepdim=True) if reduction == "max" else values.sum(0, keepdim=True)
        return columns


def compute_score_mask(is_labelled: Tensor, is_present: Tensor | None) -> Tensor:
    """Return the elements that count in a sample's score: its labelled ones or, if it has none, all but padding."""
    has_no_label = ~is_labelled.any(-1, keepdim=True)
    return is_labelled | (has_no_label if is_present is None else has_no_label & is_present)


def merge_faults(faults: Faults, new_faults: Faults) -> None:
    """Merge ``new_faults`` into ``faults``, without a device synchronisation."""
    for message, applies in new_faults.items():
        faults[message] = applies | faults[message] if message in faults else applies


def _plan_blocks(num_samples: int, num_elements: int, max_elements: int) -> list[Block]:
    num_rows = max(1, max_elements // num_elements)
    return [
        Block(slice(row, min(row + num_rows, num_samples)), slice(start, min(start + max_elements, num_elements)))
        for row in range(0, num_samples, num_rows)
        for start in range(0, num_elements, max_elements)
    ]


def _write_rows(table: Columns, num_rows: int, rows: slice, columns: Columns) -> None:
    """Write ``columns`` into ``rows`` of ``table``. A column is allocated with ``num_rows`` rows on its first write."""
    if rows.stop - rows.start == num_rows:
        table.update(columns)
        return
    for name, values in columns.items():
        if name not in table:
            table[name] = values.new_empty(num_rows, *values.shape[1:])
        table[name][rows] = values
