"""The ranks agree on the assignment of samples, whatever fails on one of them."""

import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from lightning_mcdu.data.opening import open_loader, open_source
from lightning_mcdu.data.sharding import Ranks, Shards, gather_shards


class NumberDataset(torch.utils.data.Dataset):
    def __init__(self, start=0, unreadable=()):
        self.start, self.unreadable = start, unreadable

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError("truncated")
        return torch.tensor([self.start + index])


def open_dataset(dataset):
    return open_source(dataset, 2, 0)


def raise_in_collate(samples):
    raise TypeError("cannot collate")


# For each case: the source on a rank, and the samples that the ranks score in all, or None if they skip the set.
CASES = {
    "the same data": (lambda rank: open_dataset(NumberDataset()), 9),
    "padded shards": (
        lambda rank: open_dataset(DataLoader(NumberDataset(), 2, sampler=DistributedSampler(NumberDataset(), 2, rank))),
        9,
    ),
    "other data": (lambda rank: open_dataset(NumberDataset(100 * rank)), 18),
    "one cannot open it": (lambda rank: None if rank else open_dataset(NumberDataset()), None),
    "one cannot read the first sample": (lambda rank: open_dataset(NumberDataset(unreadable=[0] * rank)), 9),
    "one can read nothing": (lambda rank: open_dataset(NumberDataset(unreadable=range(9 * rank))), 9),
    "other data without its first sample": (lambda rank: open_dataset(NumberDataset(100 * rank, [0])), 18),
    "one cannot collate": (
        lambda rank: open_dataset(DataLoader(NumberDataset(), collate_fn=raise_in_collate if rank else None)),
        9,
    ),
    "one has a stream": (lambda rank: open_dataset(iter([]) if rank else NumberDataset()), 9),
}


def check_cases(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), world_size=2, rank=rank)
    ranks = Ranks(rank, 2)
    for name, (make_source, expected) in CASES.items():
        shards = gather_shards(make_source(rank), ranks)
        count = shards and sum(map(len, shards.select_rank_subset(None, 0, merge=True).batches or []))
        counts = ranks.gather(count)
        assert counts == [None, None] if expected is None else sum(counts) == expected, name
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
def test_two_ranks_score_each_sample_once_or_both_skip(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(check_cases, (tmp_path / "store",), nprocs=2, start_method="fork")


def test_local_shards_contain_each_sample_once():
    shards = Shards.from_source(open_loader(DataLoader(NumberDataset(), 2, sampler=[5, 1, 5, 3, 1]), 0))
    assert shards.members.tolist() == [1, 3, 5]
    assert np.concatenate(shards.select_rank_subset(None, 0, merge=True).batches).tolist() == [5, 1, 3]
