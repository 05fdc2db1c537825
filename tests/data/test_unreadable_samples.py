"""A sample whose loading raises is skipped, and the other samples are unaffected."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info

from lightning_mcdu.active.pool import ActivePool
from lightning_mcdu.data.opening import open_loader, open_source


class FileDataset(Dataset):
    def __init__(self, *unreadable):
        self.unreadable, self.opened = unreadable, False

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError(f"file {index} is truncated")
        return torch.tensor([index + 100.0 * self.opened])


class BatchedFileDataset(FileDataset):
    """Reads a whole batch at once."""

    def __getitems__(self, indices):
        return torch.stack([self[index] for index in indices])


def return_batch(batch):
    return batch


def collate_custom(samples):
    return default_collate(samples)


def collate_sorted(samples):
    return default_collate(sorted(samples, reverse=True))


def load_batches(source):
    causes = {}
    batches = [(positions.tolist(), batch.flatten().tolist()) for positions, batch in source.load(causes.__setitem__)]
    return batches, causes


@pytest.mark.parametrize(
    ("dataset_type", "options"),
    [
        (FileDataset, {}),
        (FileDataset, {"num_workers": 2}),
        (FileDataset, {"collate_fn": collate_custom}),
        (BatchedFileDataset, {"collate_fn": return_batch}),
    ],
)
def test_readable_samples_stay_in_their_batches(dataset_type, options):
    batches, causes = load_batches(open_loader(DataLoader(dataset_type(0, 4, 5, 6, 7, 9), 4, **options), 0))
    assert batches == [([1, 2, 3], [1, 2, 3]), ([8, 10, 11], [8, 10, 11])]
    assert causes == {index: f"OSError: file {index} is truncated" for index in (0, 4, 5, 6, 7, 9)}


def test_an_unreadable_sample_raises_without_a_handler():
    with pytest.raises(OSError, match="file 5"):
        list(open_source(FileDataset(5), 4, 0).load())


def test_a_collate_error_is_not_attributed_to_a_sample():
    with pytest.raises(RuntimeError, match="equal size"):
        load_batches(open_loader(DataLoader([torch.ones(1), torch.ones(2)], 2), 0))


@pytest.mark.parametrize("readable", [range(1, 12), [2, 5]])
def test_a_sorting_collate_is_detected_despite_unreadable_samples(readable):
    files = FileDataset(*set(range(12)) - set(readable))
    batches, _ = load_batches(open_loader(DataLoader(files, 6, collate_fn=collate_sorted), 0))
    assert batches == [([index], [index]) for index in readable]


def test_the_handler_gets_the_index_that_results_use():
    pool = ActivePool(FileDataset(0, 7), labelled=[1, 2])
    assert list(load_batches(open_source(pool, 4, 0))[1]) == [0, 7]
    assert list(load_batches(open_source(Subset(FileDataset(7), [9, 7]), 4, 0))[1]) == [1]


def test_a_pool_has_a_fingerprint_and_a_state():
    pool = ActivePool(FileDataset(0), labelled=[3])
    restored = ActivePool(FileDataset(0))
    restored.load_state_dict(pool.state_dict())
    assert restored.labelled.indices == [3]


def test_a_list_is_compared_with_the_first_readable_validation_sample():
    validation = open_loader(DataLoader(FileDataset(0), 4), 0)
    assert open_source(list(torch.ones(6, 1)), None, 0, validation).num_batches == 2


def open_files(worker_id):
    get_worker_info().dataset.opened = True


def test_worker_init_fn_finds_the_users_dataset():
    batches, _ = load_batches(open_loader(DataLoader(FileDataset(0), 12, num_workers=1, worker_init_fn=open_files), 0))
    assert batches[0][1] == list(range(101, 112))
