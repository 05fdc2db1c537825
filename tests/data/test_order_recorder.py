"""The recorder reports the samples of the Trainer's batches, and has no effect on the run."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset, default_collate

from lightning_mcdu.data.opening import open_loader
from lightning_mcdu.data.order import OrderRecorder
from lightning_mcdu.errors import MCDropoutError

pytestmark = pytest.mark.filterwarnings("ignore")

NUMBERS = TensorDataset(torch.arange(10))


class BatchLoggingModule(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        return self.weight * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append(batch[0].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class RecordingCallback(L.Callback):
    """Checks each recorded batch, and stores for each validation which loaders were recorded."""

    def __init__(self):
        self.recorded = []

    def on_validation_start(self, trainer, module):
        self.recorders = [OrderRecorder.attach(loader) for loader in trainer.val_dataloaders]
        self.recorded.append([recorder.can_record_loop() for recorder in self.recorders])

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        assert len(open_loader(trainer.val_dataloaders[dataloader_idx], 0).batches) > batch_idx
        if self.recorded[-1][dataloader_idx]:
            assert self.recorders[dataloader_idx].get_positions(batch_idx).tolist() == batch[0].tolist()


def run_fit(make_loaders, *callbacks):
    """Return the validation batches of three epochs, and the next random number."""
    torch.manual_seed(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", callbacks=list(callbacks), num_sanity_val_steps=0, **quiet)
    trainer.fit(module := BatchLoggingModule(), DataLoader(NUMBERS, 10), make_loaders())
    return module.batches, torch.rand(()).item()


def make_shuffled_loader(**options):
    return DataLoader(NUMBERS, 4, shuffle=True, **options)


class RotatingSampler(RandomSampler):
    """Each call of ``set_epoch`` changes its order."""

    shift = 0

    def set_epoch(self, epoch):
        self.shift += 1

    def __iter__(self):
        return iter(torch.arange(10).roll(self.shift))


LOADERS = {
    "shuffled": lambda: [make_shuffled_loader()],
    "own generator": lambda: [make_shuffled_loader(generator=torch.Generator().manual_seed(1), drop_last=True)],
    "distributed": lambda: [DataLoader(NUMBERS, 4, sampler=DistributedSampler(NUMBERS, 2, 1))],
    "set_epoch": lambda: [DataLoader(NUMBERS, 4, sampler=RotatingSampler(NUMBERS))],
    "in sequence": lambda: [make_shuffled_loader(), *[make_shuffled_loader()] * 2],
    "workers": lambda: [make_shuffled_loader(num_workers=1)],
    "persistent workers": lambda: [make_shuffled_loader(num_workers=1, persistent_workers=True) for _ in range(2)],
}


@pytest.mark.parametrize("name", LOADERS)
def test_two_callbacks_get_each_batch_and_the_run_is_unchanged(name):
    callbacks = RecordingCallback(), RecordingCallback()
    assert run_fit(LOADERS[name], *callbacks) == run_fit(LOADERS[name])
    for callback in callbacks:
        assert list(map(all, callback.recorded)) == ["workers" not in name, True, True]


@pytest.mark.parametrize("workers", [0, 1])
def test_iterations_by_other_callbacks_are_not_recorded(workers):
    class IteratingCallback(L.Callback):
        def on_validation_start(self, trainer, module):
            list(trainer.val_dataloaders[0])

        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                next(iter(trainer.val_dataloaders[0]))

    run_fit(lambda: [make_shuffled_loader(num_workers=workers)], IteratingCallback(), callback := RecordingCallback())
    assert callback.recorded[-1] == [True]


def test_a_run_that_began_unrecorded_never_gives_positions():
    recorder = OrderRecorder.attach(make_shuffled_loader())
    assert not recorder.can_record_loop(prefetched=True)
    with pytest.raises(MCDropoutError, match="batch 0"):
        recorder.get_positions(0)


def test_the_sampler_proxy_is_transparent_and_removable():
    loader = DataLoader(NUMBERS, 4, sampler=(sampler := DistributedSampler(NUMBERS, 2, 0, shuffle=False)))
    recorder = OrderRecorder.attach(loader)
    loader.sampler.seed = 5
    assert (len(loader), isinstance(loader.sampler, DistributedSampler), sampler.seed) == (2, True, 5)
    assert open_loader(loader, 0).is_predictable
    for duplicate in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert type(duplicate.sampler) is DistributedSampler
        assert duplicate.sampler is duplicate.batch_sampler.sampler is not sampler
    recorder.remove()
    assert loader.sampler is loader.batch_sampler.sampler is sampler
    assert not recorder.can_record_loop()


class ReversingLoader(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    "loader",
    [
        [torch.ones(2)],
        ReversingLoader(NUMBERS, 4),
        make_shuffled_loader(num_workers=1, in_order=False),
        make_shuffled_loader(collate_fn=lambda samples: default_collate(sorted(samples))),
        DataLoader(NUMBERS, batch_sampler=[[0, 1], [2]]),
        DataLoader({"a": 0, "b": 1}, 2, sampler=["b", "a"]),
    ],
)
def test_no_recorder_if_the_sampler_does_not_determine_the_rows(loader):
    assert OrderRecorder.attach(loader) is None
