"""Datasets that are views of another dataset: ``Subset``, and the views of a pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset, get_worker_info

from lightning_mcdu.data.loading import fetch_samples

Positions = NDArray[np.int64]  # of samples in a dataset, shaped [samples]


class Pool(ABC):
    """The interface of ``ActivePool`` that loading and scoring use."""

    labelled: PoolView
    labelled_for_scoring: PoolView
    unlabelled: PoolView
    ids: Sequence[str] | None = None  # the id of each sample, if the pool stores its labels by id
    task: str | None = None  # the task of those labels

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that identifies this pool's data."""


class PoolView(Dataset[Any]):
    """The labelled or unlabelled samples of an ``ActivePool``, which updates the view as samples are labelled.

    ``view[i]`` is ``view.dataset[view.indices[i]]``.
    """

    def __init__(self, pool: Pool, dataset: Dataset[Any]) -> None:
        self.pool = pool
        self.dataset = dataset
        self.indices: list[int] = []
        # A loader's worker has a copy of the view, which is stale if its version differs from the shared one.
        self._version = 0
        self._shared_version = share_with_workers(torch.zeros((), dtype=torch.long, device="cpu"))

    def set_indices(self, indices: list[int]) -> None:
        """Replace ``indices``. Only the pool calls this."""
        if indices != self.indices:
            self.indices = indices
            self._version = hash(tuple(indices))
            self._shared_version.numpy()[()] = self._version  # torch forbids writing to an inference tensor

    def _get_dataset_indices(self, positions: list[int]) -> list[int]:
        # The labelled view only grows, so a stale copy is correct for the positions that it has.
        may_be_stale = self is self.pool.unlabelled or max(positions, default=0) >= len(self.indices)
        if may_be_stale and get_worker_info() is not None and int(self._shared_version) != self._version:
            raise RuntimeError(
                "Samples were labelled after this DataLoader's workers started. Pass `persistent_workers=False`, or "
                "build a new loader after each `pool.label`."
            )
        return [self.indices[position] for position in positions]

    def __getitem__(self, position: int) -> Any:
        return self.dataset[self._get_dataset_indices([position])[0]]

    def __getitems__(self, positions: list[int]) -> Any:
        return fetch_samples(self.dataset, self._get_dataset_indices(positions))

    def __len__(self) -> int:
        return len(self.indices)


def share_with_workers(tensor: Tensor) -> Tensor:
    """Move ``tensor`` to shared memory, so that a loader's workers see later writes, and return it."""
    with suppress(RuntimeError):  # without shared memory there are no workers either
        tensor.share_memory_()
    return tensor


def map_to_parent(view: Subset[Any] | PoolView, positions: Positions) -> Positions:
    """Map ``positions`` in ``view`` to positions in ``view.dataset``."""
    indices = view.indices
    if isinstance(indices, Tensor | np.ndarray):
        mapped = np.asarray(indices)[positions].astype(np.int64)
    else:
        mapped = np.array([indices[position] for position in positions.tolist()], dtype=np.int64)
    return mapped % len(view.dataset) if (mapped < 0).any() else mapped  # type: ignore[arg-type]


def map_to_root(data: Any, positions: Positions) -> Positions:
    """Map ``positions`` in ``data`` to positions in the dataset under all views."""
    while _has_view_method(data, "__getitem__"):
        positions = map_to_parent(data, positions)
        data = data.dataset
    return positions


def get_root_dataset(data: Any) -> Any:
    """Return the dataset under all views that return its samples unchanged."""
    while _has_view_method(data, "__getitem__") and _has_view_method(data, "__getitems__"):
        data = data.dataset
    return data


def _has_view_method(data: Any, method: str) -> bool:
    return getattr(type(data), method, None) in (getattr(Subset, method), getattr(PoolView, method))
