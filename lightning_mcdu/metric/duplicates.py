"""Count a duplicated ``index`` once.

Rows of scores are deduplicated at the end. But tasks with many elements sum their tables over samples, and a sample
cannot be removed from a sum. So each rank skips the samples that it has already counted, and keeps a separate tally for
each of its latest few samples, since a distributed sampler appends its padding there.

``State.tallies`` holds pairs of tensors: ``[tallies]``, the number of samples in each, and ``[tallies, entries]``. In
order, they cover the samples whose ``in_tally`` is set.
"""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.functional.ranking import find_first_occurrences
from lightning_mcdu.metric.state import SampleMetadata, State, concat_on_cpu

_NUM_SEPARATE_TALLIES = 8


class Duplicates:
    """The duplicates in a batch, and the assignment of its samples to tallies.

    Args:
        is_first: ``[samples]``, False for a duplicate within the batch.
        previous_passes: ``[samples]``, the maximum number of passes in earlier batches; 0 for a new sample.
        num_separate: The number of latest samples that get a tally each.

    Attributes:
        is_new: ``[samples]``, True for the samples that the state's tallies do not include yet.
        num_new_tallies: The number of tallies for those: one that is shared, then the separate ones.
        tally_indices: ``[samples]``. The tallies for new samples are followed by one for samples of earlier batches,
            and one for duplicates within the batch.
    """

    def __init__(self, is_first: NDArray[np.bool_], previous_passes: NDArray[np.int64], num_separate: int) -> None:
        self.is_first = is_first
        self.previous_passes = previous_passes
        self.num_separate = num_separate
        self.is_new = is_first & (previous_passes == 0)
        num_new = int(self.is_new.sum())
        self.num_new_tallies = min(num_new, num_separate + 1)
        new_indices = np.maximum(self.is_new.cumsum() - max(1, num_new - num_separate), 0)
        self.tally_indices = np.where(self.is_new, new_indices, self.num_new_tallies + ~is_first)


class DuplicateFinder:
    """A cache of the number of passes of each ``index`` in a state. It is updated on demand."""

    def __init__(self) -> None:
        self._passes: dict[int, int] = {}
        self._num_samples = 0
        self._first_chunk: Tensor | None = None  # identifies the state that the cache was built from

    def find_duplicates(self, state: State, metadata: SampleMetadata, is_synced: bool) -> Duplicates:
        """Compare a batch's ``metadata`` with ``state``. With ``is_synced``, other ranks may have its samples too."""
        is_first = np.ones(len(metadata), np.bool_)
        if not metadata["has_index"].all():
            return Duplicates(is_first, np.zeros(len(metadata), np.int64), 0)
        self._update_cache(state)
        indices = metadata["index"].tolist()
        if len(set(indices)) < len(indices):
            is_first[:] = False
            is_first[find_first_occurrences(torch.tensor(indices, device="cpu")).numpy()] = True
        previous_passes = np.array([self._passes.get(index, 0) for index in indices], np.int64)
        return Duplicates(is_first, previous_passes, _NUM_SEPARATE_TALLIES if is_synced else 0)

    def _update_cache(self, state: State) -> None:
        first_chunk = state.samples[0] if state.samples else None
        if first_chunk is not self._first_chunk:  # the state was reset, loaded or merged
            self._passes = {}
            self._num_samples = 0
            self._first_chunk = first_chunk
        if not (num_missing := state.num_samples - self._num_samples):
            return
        latest = State(samples=state.samples[-1:])
        metadata = (latest if latest.num_samples >= num_missing else state).read_metadata()[-num_missing:]
        for index, passes in zip(metadata["index"].tolist(), metadata["passes"].tolist(), strict=True):
            self._passes[index] = max(passes, self._passes.get(index, 0))
        self._num_samples += num_missing


def add_tallies(tallies: list[Tensor], counts: Tensor, duplicates: Duplicates) -> list[Tensor]:
    """Return ``State.tallies`` with a batch's ``counts`` of new samples, and all but the latest tallies summed."""
    sizes = torch.from_numpy(np.bincount(duplicates.tally_indices[duplicates.is_new]))
    pair = [sizes, counts[: duplicates.num_new_tallies]]
    if tallies:
        pair = [torch.cat([old.to(new.device), new]) for old, new in zip(tallies[-2:], pair, strict=True)]
    if (num_summed := len(pair[0]) - duplicates.num_separate) > 1:
        pair = [torch.cat([values[:num_summed].sum(0, keepdim=True), values[num_summed:]]) for values in pair]
    return [*tallies[:-2], *pair]


def select_distinct_rows(state: State, metadata: SampleMetadata) -> tuple[NDArray[np.int64] | None, Tensor | None]:
    """Return one row for each ``index``, in its order (``None``: all rows, unchanged), and the tally of those rows.

    The row with the most passes has priority, then one that shares a tally with other rows, then the first.
    """
    index = metadata["index"]
    counts = concat_on_cpu(state.tallies[1::2]) if state.tallies else None
    if not metadata["has_index"].all() or (index[1:] > index[:-1]).all():
        return None, None if counts is None else counts.sum(0)
    if counts is None:
        return _deduplicate_rows(index, np.argsort(-metadata["passes"], kind="stable")), None

    sizes = concat_on_cpu(state.tallies[::2]).numpy()
    tallied_rows = metadata["in_tally"].nonzero()[0]
    tally_indices = np.repeat(np.arange(len(sizes)), sizes)
    shared_sizes = np.zeros(len(metadata), np.int64)  # the size of each row's tally, if that includes other rows
    shared_sizes[tallied_rows] = np.where(sizes > 1, sizes, 0)[tally_indices]
    rows = _deduplicate_rows(index, np.lexsort((-shared_sizes, -metadata["passes"])))
    counted_rows = _deduplicate_rows(index[tallied_rows], np.argsort(-shared_sizes[tallied_rows], kind="stable"))
    num_counted = np.bincount(tally_indices[counted_rows], minlength=len(sizes))
    if ((num_counted > 0) & (num_counted < sizes)).any():
        warnings.warn(
            "The binned `error_auroc`, `aurc`, `ece` and tables are omitted: ranks or merged metrics share samples "
            f"other than their last {_NUM_SEPARATE_TALLIES}, and these would count twice. Give each its own samples.",
            stacklevel=2,
        )
        return rows, None
    return rows, counts[torch.from_numpy(num_counted > 0)].sum(0)


def _deduplicate_rows(index: NDArray[np.int64], priority_order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each distinct ``index``, its first row in ``priority_order``."""
    rows: NDArray[np.int64] = priority_order[find_first_occurrences(torch.from_numpy(index[priority_order])).numpy()]
    return rows
