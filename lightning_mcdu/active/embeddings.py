"""Store one embedding for each sample of a large pool in bounded memory."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.rng import hash_counters

_MAX_WIDTH = 1024
_MIN_WIDTH = 128  # embeddings of this width are not halved: at most 512 bytes a sample in the largest pools
_MAX_VALUES = 2**25  # 128 MB: 32,768 samples at the greatest width
_BLOCK_VALUES = 2**20  # per transfer from the device


@cache
def _make_random_signs(width: int, device: torch.device) -> Tensor:
    bits = hash_counters(np.arange(width, dtype=np.uint64)) % np.uint64(2)
    return torch.from_numpy(1 - 2 * bits.astype(np.float32)).to(device)


def _reduce_width(values: Tensor, width: int) -> Tensor:
    """Add the second half of the features to the first, until at most ``width`` remain."""
    while values.shape[1] > width:
        first, second = values.chunk(2, 1)
        values = first + (second if second.shape == first.shape else torch.nn.functional.pad(second, (0, 1)))
    return values


def _compute_width(width: int, sample_count: int) -> int:
    while width > _MAX_WIDTH or (width > _MIN_WIDTH and sample_count * width > _MAX_VALUES):
        width = (width + 1) // 2
    return width


class EmbeddingStore:
    """Embeddings by sample index, on the CPU, with a width that decreases as their number grows.

    Features get fixed random signs and are then summed in groups. This is a count sketch, which preserves inner
    products in expectation. The order of summation is fixed, so a sample's stored vector does not depend on when or
    on which rank it was added.
    """

    def __init__(self) -> None:
        self._feature_count = 0  # of the inputs
        self.width = 0  # the number of features that are stored
        self._sample_count = 0
        self._index: list[Tensor] = []
        self._blocks: list[Tensor] = []  # [samples, width] each
        self._pending: list[tuple[Tensor, Tensor]] = []  # still on the device
        self._pending_numel = 0

    def add(self, index: Tensor, embeddings: Tensor) -> None:
        """Add ``embeddings`` ``[samples, features]`` under ``index`` ``[samples]``."""
        self.check_feature_count(embeddings.shape[1])
        self._sample_count += len(index)
        if (width := _compute_width(self.width, self._sample_count)) < self.width:
            self.flush()
            self.width = width
            for block_index, block in enumerate(self._blocks):
                self._blocks[block_index] = _reduce_width(block, width)
        values = _reduce_width(
            embeddings.detach().float() * _make_random_signs(self._feature_count, embeddings.device), self.width
        )
        self._pending.append((index.to(torch.long, copy=True), values))
        self._pending_numel += values.numel()
        if self._pending_numel >= _BLOCK_VALUES:
            self.flush()

    def flush(self) -> None:
        """Move the pending embeddings from the device to the CPU."""
        if self._pending:
            index, values = zip(*self._pending, strict=True)
            self._index.append(torch.cat(index).cpu())
            self._blocks.append(torch.cat(values).cpu())
            self._pending = []
            self._pending_numel = 0

    def renumber(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace ``index`` with ``function(index)``."""
        self._index = [function(self.index)]

    @property
    def index(self) -> Tensor:
        """The index of each row, ``[rows]``."""
        self.flush()
        return torch.cat([torch.zeros(0, dtype=torch.long), *self._index])

    def select(self, rows: Tensor, width: int) -> Tensor:
        """Return ``rows`` as ``[rows, width]``. The blocks are not concatenated, which would double the memory."""
        selected = torch.empty(len(rows), width, dtype=torch.float32)
        sorted_rows, order = rows.sort()
        starts = torch.tensor([0, *map(len, self._blocks)]).cumsum(0)
        bounds = torch.searchsorted(sorted_rows, starts).tolist()
        for block, start, first, last in zip(self._blocks, starts, bounds, bounds[1:], strict=False):
            selected[order[first:last]] = _reduce_width(block[sorted_rows[first:last] - start], width)
        return selected

    @classmethod
    def merge(cls, stores: Sequence[EmbeddingStore]) -> EmbeddingStore:
        """Return a read-only store with the rows of all ``stores``, at the width that one rank would reach."""
        merged = cls()
        stores = [store for store in stores if store._sample_count]
        for store in stores:
            merged.check_feature_count(store._feature_count)
            merged._index.append(store.index)
            merged._blocks += store._blocks
            merged._sample_count += store._sample_count
        merged.width = _compute_width(merged.width, merged._sample_count)
        return merged

    def check_feature_count(self, feature_count: int) -> None:
        """Raise unless all previous embeddings had ``feature_count`` features."""
        if not self._feature_count:
            self._feature_count = self.width = feature_count
        elif feature_count != self._feature_count:
            raise MCDropoutError(
                "acquisition='coverage' needs embeddings of one width, but the input of the model's last layer had "
                f"{self._feature_count} features and then {feature_count}. Use acquisition='margin_bald' or "
                "'power_bald'."
            )
