"""Assign each sample to exactly one rank, even if the samplers repeat samples."""

import logging
from collections.abc import Sized
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed

from lightning_mcdu.data.fingerprint import compute_fingerprint
from lightning_mcdu.data.sources import Source, split_positions
from lightning_mcdu.data.views import Positions
from lightning_mcdu.errors import describe_error
from lightning_mcdu.functional.ranking import find_first_occurrences
from lightning_mcdu.rng import hash_counters

_COMPARED_SAMPLE_COUNT = 4  # to detect whether the ranks have the same dataset

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ranks:
    """This process's rank, and the world size."""

    rank: int = 0
    size: int = 1

    def gather[T](self, value: T) -> list[T]:
        """Return the ``value`` of every rank. All ranks must call this."""
        values = [value] * self.size
        if self.size > 1:
            with torch.inference_mode(False):  # gloo cannot write to inference tensors
                torch.distributed.all_gather_object(values, value)
        return values


@dataclass(frozen=True)
class Shards:
    """The batches of one dataset that the loader of each rank yields."""

    source: Source
    rank: int  # this rank's index in `batches`
    batches: list[list[Positions]]  # for each rank; only this rank's if `private`
    members: Positions  # the sorted unique positions in `batches`
    private: bool  # the ranks have different datasets, so a position refers to a different sample on each

    @classmethod
    def from_source(cls, source: Source, private: bool = False) -> Shards:
        """Return the shards of this process alone, without communication."""
        batches = source.batches or []
        return cls(source, 0, [batches], _get_unique_positions(batches), private)

    def select_rank_subset(self, max_samples: int | None, key: int, merge: bool) -> Source:
        """Return this rank's part of ``select_members``. With ``merge``, partial batches are joined.

        Batches that several ranks have are assigned to them in round-robin order.
        """
        world_size = len(self.batches)
        selected = self.select_members(max_samples, key)
        if self.source.batches is None or (world_size == 1 and len(selected) == sum(map(len, self.source.batches))):
            return self.source
        keys = [(rank, index) for rank in range(world_size) for index in range(len(self.batches[rank]))]
        keys.sort(key=lambda pair: (pair[0] - pair[1]) % world_size)
        batches = [self.batches[rank][index] for rank, index in keys]
        positions = np.concatenate(batches or [selected])
        is_first = np.zeros(len(positions), dtype=bool)
        is_first[find_first_occurrences(torch.from_numpy(positions)).numpy()] = True
        masks = np.split(is_first & np.isin(positions, selected), np.cumsum(list(map(len, batches))))
        masks_by_key = dict(zip(keys, masks, strict=False))
        local_batches = [batch[masks_by_key[self.rank, index]] for index, batch in enumerate(self.source.batches)]
        return self.source.rebatch(local_batches, merge)

    def select_index(self, index: Positions) -> Source:
        """Return the samples with these values of ``index``, from the batches of all ranks."""
        return replace(self.source, batches=[batch for shard in self.batches for batch in shard]).select_index(index)

    def select_members(self, max_samples: int | None, key: int) -> Positions:
        """Return a random subset of at most ``max_samples`` members, determined by ``key`` and the members."""
        if max_samples is None or max_samples >= len(self.members):
            return self.members
        priority = hash_counters(self.members.astype(np.uint64), key)
        return np.sort(self.members[np.argpartition(priority, max_samples)[:max_samples]])


def gather_shards(source: Source | None, ranks: Ranks) -> Shards | None:
    """Exchange the batches of all ranks. Each must call this, with ``None`` if it could not open the dataset.

    Returns:
        The shards, or ``None`` on all ranks if any rank passed ``None``.
    """
    gathered = ranks.gather(None if source is None else (_get_dataset_length(source), source.batches))
    opened = [entry for entry in gathered if entry is not None]
    if source is None or len(opened) < ranks.size:
        return None
    shards = [batches for _, batches in opened if batches is not None]
    if ranks.size == 1 or not shards:
        return Shards.from_source(source)
    is_private = len(shards) < ranks.size or len({length for length, _ in opened}) > 1
    is_unsharded = len({b"".join(batch.tobytes() for batch in shard) for shard in shards}) == 1
    if is_private or (is_unsharded and _have_different_samples(ranks.gather(_fingerprint_samples(source)))):
        return Shards.from_source(source, private=True)
    members = _get_unique_positions([batch for shard in shards for batch in shard])
    return Shards(source, ranks.rank, shards, members, private=False)


def _get_unique_positions(batches: list[Positions]) -> Positions:
    positions = np.concatenate(batches or [np.zeros(0, np.int64)])
    unique: Positions = torch.from_numpy(positions).unique().numpy()  # `np.unique` hashes, which is far slower
    return unique


def _get_dataset_length(source: Source) -> int | None:
    """Return the length of an indexed dataset. This never raises, since the other ranks are waiting."""
    try:
        return len(source.data) if source.batches is not None and isinstance(source.data, Sized) else None
    except Exception as error:
        _log.debug("The dataset has no length (%s).", describe_error(error))
        return None


def _fingerprint_samples(source: Source) -> dict[int, str]:
    """Hash a few readable samples, by position. This never raises, since the other ranks are waiting."""
    try:
        members = _get_unique_positions(source.batches or [])
        batches = split_positions(members[:: len(members) // _COMPARED_SAMPLE_COUNT + 1], 1)
        return {int(positions[0]): compute_fingerprint([batch]) for positions, batch in source.load_trial(batches)}
    except Exception as error:  # scoring raises the same error, and reports it
        _log.debug("The samples of the ranks were not compared (%s).", describe_error(error))
        return {}


def _have_different_samples(fingerprints_by_rank: list[dict[int, str]]) -> bool:
    pairs = {pair for fingerprints in fingerprints_by_rank for pair in fingerprints.items()}
    return len(pairs) > len(dict(pairs))
