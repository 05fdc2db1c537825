"""Each supported type of data is opened as the expected batches."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_mcdu.active.pool import ActivePool
from lightning_mcdu.data.opening import open_loader, open_source
from lightning_mcdu.errors import MCDropoutError

NUMBERS = TensorDataset(torch.arange(10))


def load_values(source):
    return [value for _, (batch,) in source.load() for value in batch.tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stateful_loader_has_positions_and_keeps_its_state(shuffle):
    def run_epochs(is_opened):
        torch.manual_seed(0)
        loader, observed = StatefulDataLoader(NUMBERS, 4, shuffle=shuffle), []
        for _ in range(2):
            for (batch,) in loader:
                observed.append((batch.tolist(), loader.state_dict()["_num_yielded"]))
                if is_opened:
                    source = open_loader(loader, 0)
                    assert np.concatenate(source.batches).tolist() == load_values(source)
                    assert sorted(load_values(source)) == list(range(10))
        return observed

    assert run_epochs(is_opened=True) == run_epochs(is_opened=False)


def test_a_loader_with_its_own_iterator_is_a_stream():
    class DoublingLoader(DataLoader):
        def _get_iterator(self):
            return ([2 * batch] for (batch,) in super()._get_iterator())

    source = open_loader(DoublingLoader(NUMBERS, 4), 0)
    assert (source.batches, load_values(source)) == (None, list(range(0, 20, 2)))


def test_an_overridden_getitems_of_a_subset_is_called():
    class NegatedSubset(Subset):
        def __getitems__(self, indices):
            return [(-value,) for (value,) in super().__getitems__(indices)]

    source = open_source(Subset(NegatedSubset(NUMBERS, [7, 5, 3]), [2, 0]), 4, 0)
    assert load_values(source) == [-3, -7]
    assert source.get_ids(source.batches[0]).tolist() == [3, 7]


class Countdown(IterableDataset):
    """A stream that is its own iterator, and does not shard itself."""

    def __iter__(self):
        self.remaining = 5
        return self

    def __next__(self):
        self.remaining -= 1
        if self.remaining < 0:
            raise StopIteration
        return (self.remaining + 100 * (get_worker_info() is not None),)


@pytest.mark.parametrize(("workers", "offset"), [(0, 0), (2, 100)])
def test_a_stream_is_read_once_and_in_a_worker_if_validation_has_any(workers, offset):
    validation = open_loader(DataLoader(NUMBERS, 4, num_workers=workers), 0)
    source = open_source(Countdown(), None, 0, validation)
    assert load_values(source) == load_values(source) == [offset + remaining for remaining in (4, 3, 2, 1, 0)]


@pytest.mark.parametrize("table", [pd.DataFrame, lambda x: pd.Series(x[0]), scipy.sparse.csr_matrix])
@pytest.mark.parametrize("use", [lambda data: open_source(data, None, 0), ActivePool])
def test_a_table_is_rejected_with_a_valid_suggestion(table, use):
    data = table(np.eye(3))
    with pytest.raises(MCDropoutError, match="Dataset") as raised:
        use(data)
    remedy = str(raised.value).split("`")[1]
    assert open_source(eval(remedy, {"torch": torch, "data": data}), None, 0).batches[0].tolist() == [0, 1, 2]


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    offsets: torch.Tensor


def join_graphs(graphs):
    sizes = torch.tensor([len(graph.nodes) for graph in graphs])
    return Graphs(torch.cat([graph.nodes for graph in graphs]), sizes.cumsum(0) - sizes)


def test_a_list_of_objects_holds_samples_if_validation_has_samples_of_that_class():
    graphs = [Graph(torch.full((3, 2), number)) for number in range(8)]
    validation = open_loader(DataLoader(graphs, 4, collate_fn=join_graphs), 0)
    assert list(map(len, open_source(graphs[:6], None, 0, validation).batches)) == [4, 2]
    assert open_source([join_graphs(graphs)], None, 0, validation).batches is None


def test_a_column_of_row_numbers_is_not_detected_as_sorting():
    def collate_with_row_numbers(samples):
        return *default_collate(samples), torch.arange(len(samples))

    assert open_loader(DataLoader(NUMBERS, 5, collate_fn=collate_with_row_numbers), 0).is_predictable


@pytest.mark.parametrize("with_validation", [False, True])
def test_pytorch_geometric_graphs_are_batched(with_validation):
    geometric = pytest.importorskip("torch_geometric")
    edges = torch.tensor([[0], [1]])
    graphs = [geometric.data.Data(torch.full((2, 1), number), edges) for number in range(10)]
    loader = geometric.loader.DataLoader(graphs, 4)
    validation = open_loader(loader, 0) if with_validation else None
    for data in (graphs, ActivePool(graphs), loader):
        loaded = list(open_source(data, 4, 0, validation).load())
        assert [batch.x[::2, 0].tolist() for _, batch in loaded] == [positions.tolist() for positions, _ in loaded]
        assert len(loaded) == 3
    assert open_source(list(loader), 4, 0, validation).batches is None


def test_hugging_face_datasets_are_batched():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": list(range(10))}).with_format("torch")
    source = open_source(ActivePool(rows, [0, 5]), 4, 0)
    assert [batch["x"].tolist() for _, batch in source.load()] == [[1, 2, 3, 4], [6, 7, 8, 9]]
    stream = open_source(rows.to_iterable_dataset().with_format("torch"), 5, 0)
    assert [batch["x"].tolist() for _, batch in stream.load()] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def stack_pairs(samples):
    return torch.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("collate_fn", [stack_pairs, lambda samples: tuple(zip(*samples, strict=True))])
def test_bare_inputs_do_not_inherit_a_collate_fn_that_unpacks_them(collate_fn, channel_count):
    images = torch.rand(4, channel_count, 5, 5)
    validation = open_loader(DataLoader([(image, 0) for image in images], 4, collate_fn=collate_fn), 0)
    [(_, batch)] = open_source(list(images), None, 0, validation).load()
    assert batch.equal(images)


def test_bare_inputs_inherit_a_collate_fn_that_accepts_them():
    def flatten_images(samples):
        return torch.stack([sample[0] if isinstance(sample, tuple) else sample for sample in samples]).flatten(1)

    images = torch.rand(4, 3, 5, 5)
    validation = open_loader(DataLoader([(image, 0) for image in images], 4, collate_fn=flatten_images), 0)
    [(_, batch)] = open_source(list(images), None, 0, validation).load()
    assert batch.equal(images.flatten(1))
