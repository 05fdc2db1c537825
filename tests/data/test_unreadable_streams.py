"""A stream continues after an unreadable sample if it can, and otherwise raises the error."""

from itertools import chain, count

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_mcdu.data.opening import open_source


class Stream(IterableDataset):
    def __init__(self, make_iterator, unreadable):
        self.make_iterator = make_iterator
        self.unreadable = unreadable

    def read(self, index):
        if index in self.unreadable:
            raise OSError(f"sample {index} is truncated")
        return torch.tensor(index)

    def __iter__(self):
        return self.make_iterator(self.read)


class SizedStream(Stream):
    def __len__(self):
        return 10


def map_samples(read):
    return map(read, range(10))


def load_stream(data):
    causes = {}
    batches = [batch.tolist() for _, batch in open_source(data, 3, 0).load(causes.__setitem__)]
    return batches, causes


@pytest.mark.parametrize("options", [None, {}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_only_the_unreadable_samples_are_skipped(options):
    unreadable = (0, 3, 4, 5, 7)
    stream = Stream(map_samples, unreadable)
    batches, causes = load_stream(stream if options is None else DataLoader(stream, 3, **options))
    assert batches == [[1, 2], [6, 8], [9]]
    assert causes == {index: f"OSError: sample {index} is truncated" for index in unreadable}


def test_workers_shard_the_stream_and_see_the_users_dataset():
    def map_shard(read):
        worker = get_worker_info()
        assert type(worker.dataset) is Stream
        return map(read, range(worker.id, 10, worker.num_workers))

    batches, causes = load_stream(
        DataLoader(Stream(map_shard, [2, 3]), 3, num_workers=2, multiprocessing_context="fork")
    )
    assert sorted(chain(*batches)) == [0, 1, *range(4, 10)]
    assert len(causes) == 2


def test_declared_length_confirms_an_unreadable_last_sample():
    batches, causes = load_stream(SizedStream(map_samples, [9]))
    assert list(chain(*batches)) == list(range(9))
    assert list(causes) == [9]


def generate_samples(read):
    for index in range(10):
        yield read(index)


def stop_after_error(read):
    indices = list(range(10))

    def read_next():
        try:
            return read(indices.pop(0)) if indices else None
        except OSError:
            indices.clear()
            raise

    return iter(read_next, None)


BROKEN_STREAMS = {
    "generator": generate_samples,
    "map over a generator": lambda read: map(torch.clone, generate_samples(read)),
    "chain of generators": lambda read: chain(generate_samples(read), map(read, range(3))),
    "iterator that stops": stop_after_error,
    "permanent failure": lambda read: map(read, count()),
}


@pytest.mark.parametrize("stream_type", [Stream, SizedStream])
@pytest.mark.parametrize("name", BROKEN_STREAMS)
def test_stream_that_cannot_continue_raises(name, stream_type):
    with pytest.raises(OSError, match="is truncated"):
        load_stream(stream_type(BROKEN_STREAMS[name], range(4, 10**9)))


def test_stream_raises_without_a_handler():
    with pytest.raises(OSError, match="sample 4"):
        list(open_source(Stream(map_samples, [4]), 3, 0).load())
