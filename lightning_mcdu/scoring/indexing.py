"""Assignment of an index and an id to each sample that one rank evaluates."""

from dataclasses import dataclass
from itertools import count, filterfalse, islice

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.data.sources import Source
from lightning_mcdu.data.views import Positions
from lightning_mcdu.errors import MCDropoutError

RANK_STRIDE = 2**40  # between the provisional indices of different ranks, if their samples have no common index


class MissingRowsError(MCDropoutError):
    """A prediction has fewer rows than its batch has samples."""


@dataclass(frozen=True)
class SampleMetadata:
    """The identity of a batch's samples. ``selected_rows`` is a CPU mask of those to score, or ``None`` for all."""

    index: Positions
    ids: Tensor | list[str] | None = None
    previews: list[str] | None = None
    selected_rows: Tensor | None = None


class SampleIndexer:
    """Indexes samples by dataset position or, for a stream and for rows that are not samples, by order of arrival.

    A sample that is left out keeps its position, so it does not shift the indices of later samples.

    Args:
        is_private: Whether each rank holds a different dataset.
        max_samples: The number of samples after which a stream is cut off.

    Attributes:
        sample_count: The number of samples that were selected for scoring.
        unreadable: The cause of each sample that could not be loaded, by its index.
    """

    def __init__(self, source: Source, rank: int, is_private: bool, max_samples: int | None) -> None:
        self.sample_count = 0
        self.unreadable: dict[int, str] = {}
        self._source = source
        self._offset = rank * RANK_STRIDE
        self._next_arrival_index = self._offset
        self._is_private = is_private
        self._uses_arrival_order = source.batches is None
        self._stream_limit = max_samples if source.batches is None else None

    @property
    def is_provisional(self) -> bool:
        """Whether the indices give only an order, so that the result must renumber them."""
        return self._uses_arrival_order or self._is_private

    @property
    def is_full(self) -> bool:
        """Whether a stream has reached ``max_samples``."""
        return self._stream_limit is not None and self.sample_count >= self._stream_limit

    @property
    def stream_length(self) -> int:
        """The number of scored and unreadable samples, up to ``max_samples``. It is equal for copies of a stream."""
        length = self.sample_count + len(self.unreadable)
        return min(length, self._stream_limit or length)

    @property
    def has_local_positions(self) -> bool:
        """Whether a position denotes a different sample on each rank, so that ``unreadable`` is provisional too."""
        return self._source.batches is None or self._is_private

    def record_unreadable(self, position: int, cause: str) -> None:
        """Record a sample that could not be loaded. For a stream, call this before its batch is identified."""
        self.unreadable[position + self._offset if self.has_local_positions else position] = cause

    def use_arrival_order(self) -> None:
        """Ignore dataset positions from now on, because the rows are not samples, as with the nodes of graphs."""
        self._uses_arrival_order = True

    def identify_samples(self, size: int, positions: Positions | None, evaluated_rows: Tensor | None) -> SampleMetadata:
        """Return the metadata of the next batch, which has ``size`` rows and was loaded from ``positions``."""
        if positions is None or self._uses_arrival_order:
            return SampleMetadata(
                self._take_arrival_indices(size), selected_rows=self._select_rows(size, evaluated_rows)
            )
        if size != len(positions):
            raise MissingRowsError(f"The prediction has {size} rows for {len(positions)} samples.")
        source = self._source
        index = source.get_index(positions)
        names = source.pool.ids if source.pool else None
        ids = [names[each] for each in index.tolist()] if names else torch.from_numpy(source.get_ids(positions).copy())
        return SampleMetadata(index + self._offset if self._is_private else index, ids)

    def get_dataset_index(self, index: Positions) -> Positions:
        """Convert values of ``SampleMetadata.index`` to those of ``Source.get_index``. Other ranks' match no sample."""
        if self._uses_arrival_order:
            raise MCDropoutError("Samples that are numbered in order of arrival cannot be loaded again.")
        return index - self._offset if self._is_private else index

    def _take_arrival_indices(self, size: int) -> Positions:
        index = np.arange(size) + self._next_arrival_index
        if self.unreadable and self._source.batches is None:
            readable = filterfalse(self.unreadable.__contains__, count(self._next_arrival_index))
            index = np.fromiter(islice(readable, size), np.int64)
        if size:
            self._next_arrival_index = int(index[-1]) + 1
        return index

    def _select_rows(self, size: int, evaluated_rows: Tensor | None) -> Tensor | None:
        selected = None if evaluated_rows is None else evaluated_rows.cpu()
        if self._stream_limit is None or self.sample_count + size <= self._stream_limit:
            return selected
        if selected is None:
            selected = torch.ones(size, dtype=torch.bool)
        return selected & (selected.cumsum(0) <= self._stream_limit - self.sample_count)

    def count_batch(self, metadata: SampleMetadata) -> None:
        """Count a batch that was accepted for scoring."""
        selected = metadata.selected_rows
        self.sample_count += len(metadata.index) if selected is None else int(selected.sum())
