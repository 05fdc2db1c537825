"""``ActivePool`` keeps its views, its state and its fingerprint consistent."""

import dataclasses
import io
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_mcdu.active import ActivePool
from lightning_mcdu.metric import MCDropoutUncertainty


def make_dataset(size=10, start=0):
    return TensorDataset(torch.arange(size) + float(start), torch.zeros(size, dtype=torch.long))


def read_inputs(view_or_loader):
    return [int(value) for batch in view_or_loader for value in batch[0].flatten()]


def make_result(picks, source):
    result = MCDropoutUncertainty().result()
    return dataclasses.replace(result, picks=torch.tensor(picks), info=dataclasses.replace(result.info, source=source))


class AugmentedDataset(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(2) + np.random.rand() + random.random() + index, 0


@dataclasses.dataclass
class Sample:
    x: float
    label: int


def test_views_update_after_labelling():
    pool = ActivePool(make_dataset(6), [4, 1])
    labelled, unlabelled = DataLoader(pool.labelled, 2), DataLoader(pool.unlabelled, 2)
    assert (read_inputs(labelled), read_inputs(unlabelled)) == ([4, 1], [0, 2, 3, 5])
    pool.label([5, 1, 0, 5])
    assert (read_inputs(labelled), read_inputs(unlabelled)) == ([4, 1, 5, 0], [2, 3])
    pool.label(range(6))
    assert (read_inputs(pool.labelled), read_inputs(unlabelled)) == ([4, 1, 5, 0, 2, 3], [])


def test_only_the_views_for_scoring_read_the_scoring_dataset():
    pool = ActivePool(make_dataset(3), [1], scoring_dataset=make_dataset(3, start=100))
    assert (read_inputs(pool.labelled), read_inputs(pool.unlabelled)) == ([1], [100, 102])
    pool.label([0])
    assert read_inputs(pool.labelled_for_scoring) == [101, 100]
    with pytest.raises(ValueError, match="scoring_dataset"):
        ActivePool(make_dataset(3), scoring_dataset=make_dataset(4))


@pytest.mark.parametrize("data", [DataLoader(make_dataset()), iter([1])])
def test_data_without_indices_is_rejected(data):
    with pytest.raises(TypeError, match="length and indices"):
        ActivePool(data)


@pytest.mark.parametrize("convert", [list, iter, np.array, torch.tensor, lambda values: list(torch.tensor(values))])
def test_indices_of_any_type_are_converted_to_int(convert):
    pool = ActivePool(make_dataset(), convert([3]))
    pool.label(convert([7, 2]))
    assert pool.labelled.indices == [3, 7, 2]
    assert {type(index) for index in pool.labelled.indices + pool.unlabelled.indices} == {int}


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([2, 10], IndexError),
        ([2, -1], IndexError),
        ([2, 3.0], TypeError),
        (["2"], TypeError),
        (torch.ones(10, dtype=torch.bool), TypeError),
        (torch.tensor([[2]]), TypeError),
        (2, TypeError),
    ],
)
def test_invalid_indices_leave_the_pool_unchanged(indices, error):
    pool = ActivePool(make_dataset(), [0])
    with pytest.raises(error):
        pool.label(indices)
    assert (pool.labelled.indices, len(pool.unlabelled)) == ([0], 9)


def test_a_result_of_other_data_is_rejected():
    pool = ActivePool(make_dataset(), [0, 1])
    for source in (None, ActivePool(make_dataset(start=1)).fingerprint, ActivePool(make_dataset(11)).fingerprint):
        with pytest.raises(ValueError, match="other data"):
            pool.label(make_result([5], source))
    pool.label(make_result([9, 2], ActivePool(make_dataset()).fingerprint))
    assert pool.labelled.indices == [0, 1, 9, 2]


def test_state_loads_from_a_weights_only_checkpoint():
    file = io.BytesIO()
    torch.save(ActivePool(make_dataset(), np.array([7, 2])).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pool = ActivePool(make_dataset(), [5])
    view = pool.labelled
    pool.load_state_dict(state)
    assert view.indices == [7, 2]
    assert 5 in pool.unlabelled.indices
    with pytest.raises(ValueError, match="other data"):
        ActivePool(make_dataset(start=1)).load_state_dict(state)


@pytest.mark.parametrize(
    "sample",
    [
        lambda x, y: (torch.tensor(x, dtype=torch.bfloat16), y),
        lambda x, y: [np.full(3, x), y],
        lambda x, y: (Image.new("L", (2, 2), x), y),
        lambda x, y: {"text": f"sample {x}", "extra": object(), "labels": y},
        lambda x, y: {"image": torch.full((2, 3), x).T, "mask": torch.full((2,), y)},
        lambda x, y: ({"input_ids": [1, x]}, y),
        Sample,
    ],
)
def test_the_fingerprint_reads_inputs_and_not_labels(sample):
    def compute_pool_fingerprint(start, label):
        return ActivePool([sample(start + index, label) for index in range(20)]).fingerprint

    assert compute_pool_fingerprint(0, -100) == compute_pool_fingerprint(0, 3) != compute_pool_fingerprint(1, 3)


def test_the_fingerprint_neither_reads_nor_advances_the_rng_state():
    def run_seeded(seed, action):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        return action(), AugmentedDataset()[0][0].tolist()

    first, second = (run_seeded(seed, lambda: ActivePool(AugmentedDataset()).fingerprint) for seed in (1, 2))
    assert first[0] == second[0]
    assert first[1] == run_seeded(1, lambda: None)[1]


def test_the_fingerprint_is_stable_across_processes_and_releases():
    """Exports and checkpoints store it, so pools would reject them after a change."""
    samples = [{"name": str(index), "x": torch.tensor([index]), "other": object()} for index in range(9)]
    assert ActivePool(samples).fingerprint == "49419397b3667793"


def test_an_empty_dataset_is_valid():
    pool = ActivePool(make_dataset(0))
    pool.label([])
    pool.load_state_dict(pool.state_dict())
    assert len(pool.labelled) == len(pool.unlabelled) == 0


def test_an_unpickled_view_tracks_the_unpickled_pool():
    pool = ActivePool(make_dataset(3))
    view = pickle.loads(pickle.dumps(pool.unlabelled))
    view.pool.label([1])
    assert (read_inputs(view), read_inputs(pool.unlabelled)) == ([0, 2], [0, 1, 2])


@pytest.mark.parametrize("view_name", ["labelled", "unlabelled"])
def test_workers_never_read_a_stale_view(view_name):
    pool = ActivePool(make_dataset(4), [3])
    view = getattr(pool, view_name)
    fresh, persistent = (
        DataLoader(view, 4, num_workers=1, persistent_workers=is_persistent) for is_persistent in (False, True)
    )
    assert read_inputs(fresh) == read_inputs(persistent) == view.indices
    pool.label([0])
    assert read_inputs(fresh) == view.indices
    with pytest.raises(RuntimeError, match="persistent_workers=False"):
        read_inputs(persistent)
