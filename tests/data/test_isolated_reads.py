"""Fingerprints and trials read samples without changing the user's objects."""

import gc
import os
import threading
import weakref
from functools import cached_property

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from lightning_mcdu import ActivePool, MCDropoutUncertaintyCallback
from lightning_mcdu.data.fingerprint import compute_fingerprint, compute_sample_fingerprints
from lightning_mcdu.data.opening import open_loader, open_source
from lightning_mcdu.data.sharding import Ranks, gather_shards


class Handle:
    def __init__(self):
        self.pid = os.getpid()


class Reader:
    """Opens its handles lazily, and counts reads in each common type of attribute."""

    def __init__(self):
        self.count = 0
        self.handles = {}
        self.is_read = np.zeros(12, dtype=bool)
        self.tensor_count = torch.tensor(0)
        self.lock = threading.Lock()

    @cached_property
    def handle(self):
        return Handle()

    def read(self, index):
        assert self.handle.pid == os.getpid()
        self.handles.setdefault("file", self.handle)
        self.count += 1
        self.tensor_count += 1
        self.is_read[index] = True
        return torch.full((2,), float(index))

    def is_unused(self):
        return not (self.count or self.handles or self.tensor_count or self.is_read.any() or "handle" in vars(self))


class LazyDataset(Dataset):
    def __init__(self, reader):
        self.read = reader.read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index), index % 2


class CountingCollator:
    count = 0

    def __call__(self, samples):
        self.count += 1
        return default_collate(samples)


class MirroredRanks(Ranks):
    def gather(self, value):
        return [value] * self.size


TRIAL_READS = {
    "pool fingerprint": lambda dataset: ActivePool(dataset).state_dict(),
    "first batch": lambda dataset: list(open_loader(DataLoader(dataset, 4), 0, limit=1).load()),
    "sample fingerprints": compute_sample_fingerprints,
    "collation": lambda dataset: open_loader(DataLoader(dataset, 4, collate_fn=CountingCollator()), 0),
    "reference sample": lambda dataset: open_source([torch.ones(2)], None, 0, open_source(dataset, 4, 0)),
    "rank comparison": lambda dataset: gather_shards(open_source(dataset, 4, 0), MirroredRanks(0, 2)),
}
VIEWS = {
    "dataset": lambda dataset: dataset,
    "nested": lambda dataset: Subset(ConcatDataset([Subset(dataset, range(12))]), range(10)),
    "pool view": lambda dataset: ActivePool(dataset, [0]).unlabelled,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("trial", TRIAL_READS)
def test_trial_reads_a_copy_of_the_dataset(trial, view, monkeypatch):
    read_indices = []
    read = Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, index: read_indices.append(index) or read(self, index))
    reader = Reader()
    TRIAL_READS[trial](VIEWS[view](LazyDataset(reader)))
    assert read_indices
    assert reader.is_unused()


def test_collation_trial_does_not_advance_the_collator():
    collator = CountingCollator()
    open_loader(DataLoader(LazyDataset(Reader()), 4, collate_fn=collator), 0)
    assert collator.count == 0


def test_fingerprint_equals_that_of_direct_reads():
    dataset = LazyDataset(Reader())
    samples = [dataset[index] for index in (0, 2, 3, 5, 6, 8, 9, 11)]
    assert ActivePool(LazyDataset(Reader())).fingerprint == compute_fingerprint([12, *samples])


def test_copy_releases_its_own_handle_and_leaves_a_shared_one_open(tmp_path):
    path = tmp_path / "samples.bin"
    path.write_bytes(bytes(range(4)))
    handles = weakref.WeakSet()

    class FileDataset(Dataset):
        file = None

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.file = self.file or path.open("rb")
            handles.add(self.file)
            self.file.seek(index)
            return self.file.read(1)

        def __del__(self):
            if self.file:
                self.file.close()

    dataset = FileDataset()
    expected = compute_sample_fingerprints(dataset)
    assert not handles
    assert dataset[0] == b"\0"
    assert compute_sample_fingerprints(dataset) == expected
    gc.collect()
    assert dataset[1] == b"\1"


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(), nn.Linear(2, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_forked_workers_do_not_inherit_a_handle_from_the_pool(tmp_path):
    reader = Reader()
    pool = ActivePool(LazyDataset(reader), range(4))
    loader = DataLoader(pool.labelled, 4, num_workers=1, multiprocessing_context="fork")
    callback = MCDropoutUncertaintyCallback(num_passes=2, pool=pool)
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", callbacks=[callback], logger=False, default_root_dir=tmp_path)
    trainer.fit(Classifier(), loader, loader)
    assert callback.results["pool"].index.tolist() == list(range(4, 12))
    assert reader.is_unused()


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist])
def test_drawing_batches_does_not_shuffle_the_users_sampler(convert):
    class BucketSampler:
        def __init__(self):
            self.buckets = convert(np.arange(900).reshape(300, 3))

        def __iter__(self):
            for bucket in self.buckets:
                bucket[:] = bucket[::-1]
                yield bucket

    sampler = BucketSampler()
    source = open_loader(DataLoader(torch.arange(900), batch_sampler=sampler), 0)
    assert source.batches[0].tolist() == [2, 1, 0]
    assert np.array_equal(sampler.buckets, BucketSampler().buckets)


def test_check_before_training_does_not_advance_a_read_counter(tmp_path):
    reader = Reader()
    loader = DataLoader(LazyDataset(reader), 4)
    callback = MCDropoutUncertaintyCallback(num_passes=2)
    options = {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path}
    L.Trainer(max_epochs=1, num_sanity_val_steps=0, callbacks=[callback], **options).fit(Classifier(), loader, loader)
    assert len(callback.results["val"]) == 12
    assert reader.count == 2 * 12  # one training epoch and one validation
