"""The interface of the per-rank state of rules that need more than the per-sample columns."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lightning_mcdu.functional.ranking import find_first_occurrences


class Collector(Protocol):
    """Accumulates the values that a rule needs from each batch, while the pool is scored."""

    def add(self, index: Tensor, probs: Tensor | None, embeddings: Tensor | None = None) -> None:
        """Add ``probs`` ``[passes, samples, classes]`` or ``embeddings`` ``[samples, features]``. NaN is allowed."""

    def add_labelled(self, embeddings: Tensor, index: Tensor) -> None:
        """Add the ``embeddings`` ``[samples, features]`` of labelled samples of this rank's shard."""
        return None

    def renumber(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each ``index`` that was passed to ``add`` with ``function(index)``."""

    def finalize(self) -> Collector:
        """Finalize this collector on the CPU, and return it ready to be pickled for other ranks."""


def find_first_rows(collected: Tensor, queried: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first row of ``collected`` that equals each of ``queried``, and a mask of those that exist."""
    first_rows = find_first_occurrences(collected)
    rows = first_rows[torch.searchsorted(collected[first_rows], queried).clamp_max(len(first_rows) - 1)]
    return rows, collected[rows] == queried
