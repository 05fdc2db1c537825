"""Views of a project's samples, in which one sample is added or removed in constant time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, override

import numpy as np
from torch.utils.data import Dataset

from lightning_mcdu.data.views import Pool, PoolView


class MaskedView(PoolView):
    """A view whose ``indices`` are computed when they are next read.

    Args:
        order: A list of indices that the pool extends, or ``None`` for the dataset's order.
    """

    def __init__(self, pool: Pool, dataset: Dataset[Any], size: int, order: list[int] | None) -> None:
        super().__init__(pool, dataset)
        self._order = order
        self._mask = np.zeros(size, dtype=bool)
        self._length = 0
        del self.indices

    @cached_property
    def indices(self) -> list[int]:  # type: ignore[override]
        """The index in ``dataset`` of each sample."""
        order = np.arange(len(self._mask)) if self._order is None else np.array(self._order, dtype=np.int64)
        return order[self._mask[order]].tolist()

    def set_membership(self, indices: Sequence[int], is_member: Sequence[bool] | bool) -> list[int]:
        """Add or remove the samples with these distinct ``indices``, and return those for which that is a change."""
        positions = np.asarray(indices, dtype=np.int64)
        toggled = positions[self._mask[positions] != is_member]
        if len(toggled):
            self._mask[toggled] ^= True
            self._length += 2 * int(self._mask[toggled].sum()) - len(toggled)
            vars(self).pop("indices", None)
            self._version += 1
            self._shared_version.numpy()[()] = self._version
        return toggled.tolist()  # type: ignore[no-any-return]

    @override
    def __len__(self) -> int:
        return self._length
