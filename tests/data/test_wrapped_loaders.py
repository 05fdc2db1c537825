"""A wrapper around a loader keeps the dataset's indices only if it yields the loader's batches unchanged."""

import random
from itertools import cycle, islice

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import ActivePool, estimate_uncertainty
from lightning_mcdu.data.opening import open_source

DATASET = TensorDataset(torch.arange(24.0).view(12, 2), torch.arange(12) % 2)


class Wrapper:
    def __init__(self, loader, transform):
        self.loader = loader
        self.transform = transform

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.transform(self.loader))


@pytest.mark.parametrize("shuffle", [False, True])
def test_fabric_loader_gives_the_indices_of_the_pool(shuffle):
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2))
    pool = ActivePool(DATASET, labelled=range(5))
    loader = L.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(pool.unlabelled, 3, shuffle=shuffle))
    result = estimate_uncertainty(model, loader, acquisition="margin", num_picks=2)
    expected = estimate_uncertainty(model, pool.unlabelled, acquisition="margin", num_picks=2)
    assert result.index.tolist() == list(range(5, 12))
    pool.label(result)
    assert pool.labelled.indices[5:] == expected.picks.tolist()


def test_any_transparent_wrapper_is_unwrapped():
    source = open_source(Wrapper(DataLoader(DATASET, 2, sampler=[7, 3, 5]), iter), None, 0)
    assert [batch.tolist() for batch in source.batches] == [[7, 3], [5]]


TRANSFORMS = {
    "scales inputs": lambda loader: ([2 * x, y] for x, y in loader),
    "scales in place": lambda loader: ([x.mul_(2), y] for x, y in loader),
    "changes labels": lambda loader: ([x, 1 - y] for x, y in loader),
    "changes dtype": lambda loader: ([x.double(), y] for x, y in loader),
    "changes structure": lambda loader: ({"x": x, "y": y} for x, y in loader),
    "augments at random": lambda loader: ([x.flip(1) if random.random() < 0.3 else x, y] for x, y in loader),
    "reverses": lambda loader: reversed(list(loader)),
    "truncates": lambda loader: islice(loader, 2),
    "repeats": cycle,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_wrapper_that_changes_batches_is_a_stream(transform):
    wrapper = Wrapper(DataLoader(DATASET, 4), TRANSFORMS[transform])
    source = open_source(wrapper, None, 0)
    assert source.batches is None
    assert source.data is wrapper


def test_iterator_of_a_wrapper_is_not_consumed():
    wrapper = Wrapper(DataLoader(DATASET, 4), lambda _: wrapper.iterator)
    wrapper.iterator = iter(wrapper.loader)
    assert len(list(open_source(wrapper, None, 0).load())) == 3
