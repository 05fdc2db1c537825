"""Track which samples of a dataset are labelled."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_mcdu.data.fingerprint import compute_dataset_fingerprint
from lightning_mcdu.data.opening import reject_table
from lightning_mcdu.data.views import Pool, PoolView
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import Record


class ActivePool(Pool):
    """Labelled and unlabelled views of one dataset. Every index, here and in a result, refers to ``dataset``.

    Args:
        dataset: All samples, with or without labels.
        labelled: The indices of the samples that are already labelled.
        scoring_dataset: The same samples in the same order, without augmentation.

    Attributes:
        labelled: The labelled samples of ``dataset``, in the order of labelling.
        unlabelled: The other samples, read from ``scoring_dataset``.
        labelled_for_scoring: The labelled samples, read from ``scoring_dataset``.

    Raises:
        TypeError: If a dataset has no length or no indices, or if ``labelled`` does not contain integers.
        IndexError: If an index in ``labelled`` is out of range.
        MCDropoutError: If a dataset is a data frame or a sparse matrix, or if the two lengths differ.

    Example:
        >>> import torch
        >>> pool = ActivePool(torch.utils.data.TensorDataset(torch.arange(5.0)), labelled=[3])
        >>> pool.label([0])
        >>> pool.labelled.indices, pool.unlabelled.indices
        ([3, 0], [1, 2, 4])
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        labelled: Iterable[int] | Tensor = (),
        *,
        scoring_dataset: Dataset[Any] | None = None,
    ) -> None:
        self.dataset = dataset
        self.scoring_dataset = dataset if scoring_dataset is None else scoring_dataset
        self._size = _get_length("dataset", dataset)
        if (size := _get_length("scoring_dataset", self.scoring_dataset)) != self._size:
            raise MCDropoutError(f"`scoring_dataset` must hold the {self._size} samples of `dataset`; it has {size}.")
        self.labelled = PoolView(self, self.dataset)
        self.labelled_for_scoring = PoolView(self, self.scoring_dataset)
        self.unlabelled = PoolView(self, self.scoring_dataset)
        self._set_labelled(self._validate_indices(labelled))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the length and of a few inputs of ``scoring_dataset``, equal in every process."""
        return compute_dataset_fingerprint(self.scoring_dataset)

    def label(self, picks: Record | Iterable[int] | Tensor) -> None:
        """Mark samples as labelled. Those that are already labelled are unaffected.

        Args:
            picks: A result of scoring this pool, whose picks are marked, or indices in ``dataset``.

        Raises:
            MCDropoutError: If the result was computed from other data.
            TypeError: If an index is not an integer.
            IndexError: If an index is out of range.

        Example:
            >>> pool = ActivePool(["a", "b", "c"])
            >>> pool.label([2, 0])
            >>> list(pool.labelled), list(pool.unlabelled)
            (['c', 'a'], ['b'])
        """
        if isinstance(picks, Record):
            if picks.info.source != self.fingerprint:
                raise MCDropoutError(
                    "This result was computed from other data than this pool's, so its indices may refer to other "
                    "samples. Score `pool.unlabelled` or, if they do refer to this dataset, pass `result.picks`."
                )
            picks = picks.picks
        self._set_labelled(self.labelled.indices + self._validate_indices(picks))

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint.

        Returns:
            The ``labelled`` indices and the ``fingerprint``, as built-in types.

        Example:
            >>> ActivePool(["a", "b", "c"], labelled=[1]).state_dict()["labelled"]
            [1]
        """
        return {"labelled": list(self.labelled.indices), "fingerprint": self.fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the labelled indices with those in ``state``.

        Args:
            state: The ``state_dict`` of a pool of the same data.

        Raises:
            MCDropoutError: If ``state`` was saved from other data.

        Example:
            >>> pool = ActivePool(["a", "b", "c"])
            >>> pool.load_state_dict(ActivePool(["a", "b", "c"], labelled=[1]).state_dict())
            >>> pool
            ActivePool(1 labelled, 2 unlabelled)
        """
        if state["fingerprint"] != self.fingerprint:
            raise MCDropoutError(
                "This state was saved from other data than this pool's. If its indices do refer to this dataset, "
                "use `ActivePool(dataset, labelled=state['labelled'])`."
            )
        self._set_labelled(self._validate_indices(state["labelled"]))

    def _validate_indices(self, indices: Iterable[int] | Tensor) -> list[int]:
        items = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
        if not isinstance(items, Iterable) or isinstance(items, str | Mapping):
            raise TypeError(f"Expected a result or a sequence of indices; got a {type(items).__name__}.")
        values: list[Any] = [item.tolist() if isinstance(item, Tensor) else item for item in items]
        for value in values:
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise TypeError(f"Indices must be integers, not a mask or names; got {value!r}.")
            if not 0 <= int(value) < self._size:
                raise IndexError(f"Index {value} is out of range for a dataset of {self._size} samples.")
        return list(map(int, values))

    def _set_labelled(self, indices: list[int]) -> None:
        is_unlabelled = np.ones(self._size, dtype=bool)
        is_unlabelled[indices] = False
        self.labelled.set_indices(list(dict.fromkeys(indices)))
        self.labelled_for_scoring.set_indices(self.labelled.indices)
        self.unlabelled.set_indices(np.flatnonzero(is_unlabelled).tolist())

    def __repr__(self) -> str:
        return f"ActivePool({len(self.labelled)} labelled, {len(self.unlabelled)} unlabelled)"


def add_validation_scores[R: Record](result: R, validation: Record) -> R:
    """Add the accuracy or RMSE of ``validation`` to the result of an ``ActivePool``, for a project's ``status``."""
    if result.info.source is None:
        return result
    scores = {f"validation_{key}": validation.summary[key] for key in ("accuracy", "rmse") if key in validation.summary}
    return replace(result, summary={**result.summary, **scores})


def _get_length(name: str, dataset: object) -> int:
    reject_table(dataset)
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise TypeError(f"`{name}` must be a dataset with a length and indices; got a {type(dataset).__name__}.")
    return len(dataset)
