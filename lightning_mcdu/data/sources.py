"""Data to be scored, with the position of each sample in its dataset."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, TensorDataset, default_collate

from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.data.internals import is_standard_loader
from lightning_mcdu.data.isolation import copy_state
from lightning_mcdu.data.loading import (
    UnreadableHandler,
    collate_parts,
    load_readable_batches,
    load_readable_stream,
    log_unreadable,
)
from lightning_mcdu.data.views import Pool, PoolView, Positions, get_root_dataset, map_to_parent, map_to_root
from lightning_mcdu.rng import preserve_rng


@dataclass(frozen=True)
class Source:
    """A dataset and the batches to load from it, or a stream of batches, whose samples have no positions."""

    data: Any
    batches: list[Positions] | None = None  # None for a stream
    batch_size: int | None = None  # None if a custom batch sampler composed the batches, which must not be merged
    options: Mapping[str, Any] = field(default_factory=dict)  # keywords of `DataLoader`
    is_predictable: bool = False  # the user's loader yields exactly `batches`, in this order
    limit: int | None = None  # the maximum number of batches of a stream
    time_first: bool = False  # `collate_fn` was observed to put the samples on axis 1
    is_stacked: bool = False  # a custom `collate_fn` was observed to give every tensor a row for each sample
    is_isolated: bool = False  # the main process reads a copy of the dataset and of `collate_fn`
    may_split: bool = False  # no loader of the user composed the batches, so samples of unequal shapes may be split

    @property
    def has_own_collate(self) -> bool:
        """Whether ``collate_fn`` is not ``default_collate``."""
        return self.options.get("collate_fn", default_collate) is not default_collate

    @property
    def pool(self) -> Pool | None:
        """The ``ActivePool`` of which ``data`` is a view."""
        return self.data.pool if isinstance(self.data, PoolView) else None

    @property
    def rng_owners(self) -> object:
        """The objects that may own a random generator which loading advances, for ``preserve_rng``."""
        return self.data, dict(self.options)

    @property
    def num_batches(self) -> int | None:
        """The number of batches, or ``None`` for a stream of unknown length."""
        batches = self.data if self.batches is None else self.batches
        return len(batches[: self.limit]) if isinstance(batches, list | tuple) else self.limit

    def get_index(self, positions: Positions) -> Positions:
        """Map ``positions`` to a result's ``index``, which for a view of a pool refers to the pool's dataset."""
        return map_to_parent(self.data, positions) if self.pool else positions

    def get_ids(self, positions: Positions) -> Positions:
        """Map ``positions`` to the dataset under every ``Subset``."""
        return map_to_root(self.data, positions)

    def has_dropped_samples(self, batch: Any, positions: Positions) -> bool:
        """Return whether ``collate_fn`` has left some of the samples at ``positions`` out of ``batch``."""
        if not self.is_stacked:
            return False
        lengths = {len(tensor) for tensor in get_tensors(batch) if tensor.ndim and not tensor.is_nested}
        return batch is None or (len(lengths) == 1 and lengths.pop() < len(positions))

    def take_batches(self, count: float) -> Source:
        """Return a source of the first ``count`` batches. It is isolated, since such a prefix is read in trials."""
        if count == math.inf:
            return self
        if self.batches is None:
            return replace(self, limit=int(count))
        return replace(self, batches=self.batches[: int(count)], is_isolated=True)

    def rebatch(self, batches: list[Positions], merge: bool = True) -> Source:
        """Return a source of the non-empty ``batches``. With ``merge``, they are split anew by ``batch_size``."""
        batches = [batch for batch in batches if len(batch)]
        if merge and self.batch_size and batches:
            batches = split_positions(np.concatenate(batches), self.batch_size)
        return replace(self, batches=batches, is_predictable=False)

    def select_index(self, index: Positions) -> Source:
        """Return a source of the samples with these values of ``index``, each from the first batch that has it."""
        remaining = set(index.tolist())
        batches = []
        for batch in self.batches or ():
            batch_index = self.get_index(batch).tolist()
            batches.append(batch[[value in remaining for value in batch_index]])
            remaining.difference_update(batch_index)
        return self.rebatch(batches)

    def load(self, on_unreadable: UnreadableHandler | None = None) -> Iterator[tuple[Positions | None, Any]]:
        """Yield ``(positions, batch)``. Iterate within ``preserve_rng``.

        Args:
            on_unreadable: Receives the ``index`` and the cause of each sample whose loading raises, which is then
                skipped. For a stream, the index is the position among all of its samples. The error is raised if there
                is no handler, if a stream cannot continue, or if a stream yields batches and not samples.
        """
        if self.batches is None:
            return ((None, batch) for batch in islice(self._get_stream(on_unreadable), self.limit))
        root = get_root_dataset(self.data)
        if (isinstance(root, Tensor) or type(root) is TensorDataset) and not self.has_own_collate:
            return ((batch, _select_rows(root, self.get_ids(batch))) for batch in self.batches)  # faster than a loader
        if not self.batches:
            return iter(())
        if self.is_isolated and not self.options.get("num_workers"):
            data, options = copy_state(self.rng_owners, {id(self.pool): self.pool})
            return replace(self, data=data, options=options, is_isolated=False).load(on_unreadable)
        if on_unreadable:
            return self._load_readable(self.batches, on_unreadable)
        options = {
            **self.options,
            "collate_fn": partial(collate_parts, self.may_split, self.options.get("collate_fn", default_collate)),
        }
        loader = DataLoader(self.data, batch_sampler=[batch.tolist() for batch in self.batches], **options)
        return chain.from_iterable(map(_pair_with_positions, self.batches, loader, strict=True))

    def load_trial(self, batches: list[Positions]) -> list[tuple[Any, Any]]:
        """Return ``(positions, batch)`` for a few ``batches``, without changing the user's objects or generators."""
        with preserve_rng(self.rng_owners, 0):
            return list(replace(self, batches=batches).isolate().load(log_unreadable))

    def isolate(self) -> Source:
        """Return a source for trial reads: by one worker if the user's loader has workers, or else from a copy."""
        worker_count = min(1, self.options.get("num_workers", 0))  # a dataset with workers may not work without any
        return replace(self, options={**self.options, "num_workers": worker_count}, is_isolated=True)

    def _get_stream(self, on_unreadable: UnreadableHandler | None) -> Iterable[Any]:
        stream = self.data
        has_batching = is_standard_loader(stream) and stream.batch_size is not None
        dataset = stream.dataset if has_batching else None
        # `DataLoader` shards and seeds an `IterDataPipe` only if it is not wrapped.
        if on_unreadable and isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe):
            return load_readable_stream(stream, on_unreadable)
        return stream  # type: ignore[no-any-return]

    def _load_readable(
        self, batches: list[Positions], on_unreadable: UnreadableHandler
    ) -> Iterator[tuple[Positions, Any]]:
        loaded = load_readable_batches(self.data, [batch.tolist() for batch in batches], self.options, self.may_split)
        for positions, (parts, causes) in zip(batches, loaded, strict=True):
            for position, cause in causes.items():
                on_unreadable(int(self.get_index(np.array([position]))[0]), cause)
            readable = positions[~np.isin(positions, list(causes))] if causes else positions
            if parts:
                yield from _pair_with_positions(readable, parts)


def _pair_with_positions(positions: Positions, parts: list[Any]) -> Iterator[tuple[Positions, Any]]:
    return zip(np.split(positions, len(parts)), parts, strict=True)


def split_positions(positions: Positions, batch_size: int) -> list[Positions]:
    """Split ``positions`` into batches. The last one may be shorter."""
    return [positions[start : start + batch_size] for start in range(0, len(positions), batch_size)]


def _select_rows(root: Tensor | TensorDataset, positions: Positions) -> Any:
    if isinstance(root, Tensor):
        return root.detach().index_select(0, torch.from_numpy(positions.copy()).to(root.device))
    return [_select_rows(tensor, positions) for tensor in root.tensors]
