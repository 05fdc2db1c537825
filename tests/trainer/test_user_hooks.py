"""What the user's hooks prepare holds for the callback's own batches, and those batches leave no mark in the hooks."""

import queue
import threading

import lightning as L
import numpy as np
import pytest
import torch
from tiny_runs import (
    Classifier,
    SampleDataset,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_trainer,
)
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from lightning_mcdu import MCDropoutError

X, Y = make_dataset().tensors
STEP_COUNT = {"max_epochs": None, "max_steps": 5}  # one validation, and two further steps


def compute_nll(logits):
    return pytest.approx(F.cross_entropy(logits, Y).item(), rel=1e-5)


class StatefulData(L.LightningDataModule):
    train_dataloader = val_dataloader = staticmethod(make_loader)

    def setup(self, stage):
        self.generator, self.mean, self.call_count = np.random.default_rng(0), torch.zeros(4), 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.call_count += 1
        self.mean.data.lerp_(batch[0].mean(0), 0.1)
        return [batch[0] - self.mean + self.generator.normal(), *batch[1:]]


@pytest.mark.parametrize("sanity_step_count", [0, 2])
def test_a_transfer_hook_of_the_datamodule_keeps_its_state(sanity_step_count):
    def fit_module(*callbacks):
        trainer = make_trainer(*callbacks, num_sanity_val_steps=sanity_step_count, **STEP_COUNT)
        trainer.fit(module := Classifier(), datamodule=(data := StatefulData()))
        return module.state_dict(), data.call_count, data.mean

    callback = make_callback(pool=TensorDataset(X))
    torch.testing.assert_close(call_seeded(lambda: fit_module(callback)), call_seeded(fit_module), rtol=0, atol=0)
    assert len(callback.results["pool"]) == len(X)


def test_the_picks_do_not_read_the_training_dataset_itself():
    fit(Classifier(), make_callback(pool=X), train=make_loader(dataset := SampleDataset()))
    assert dataset.loads == list(range(21))


class Scaling(L.Callback):
    def __init__(self):
        self.call_count = 0

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.call_count += 1
        batch[0], batch[1] = batch[0] / 10, batch[1].long()


@pytest.mark.parametrize("is_first", [False, True])
def test_a_hook_that_edits_the_batch_edits_the_pool_and_the_final_batches(is_first):
    callbacks = [callback := make_callback(pool=10 * X), scaling := Scaling()]
    loader = make_loader(TensorDataset(10 * X, Y))
    fit(module := Classifier(), *callbacks[:: -1 if is_first else 1], val=loader, num_sanity_val_steps=0, **STEP_COUNT)
    assert scaling.call_count == 3
    assert_results_close(callback.results["val"], expected := estimate(module))
    torch.testing.assert_close(callback.results["pool"].bald, expected.bald)


def test_a_hook_gets_a_batch_that_cannot_be_copied():
    def collate_with_lock(samples):
        return [*default_collate(samples), threading.Lock()]

    indices = []
    observer = L.pytorch.callbacks.LambdaCallback(on_validation_batch_start=lambda *args: indices.append(args[3]))
    with pytest.warns(UserWarning, match="skipped the set 'val'"):
        fit(
            Classifier(),
            make_callback(),
            observer,
            val=make_loader(collate_fn=collate_with_lock),
            num_sanity_val_steps=0,
        )
    assert indices == [0, 1, 2]


def test_another_callback_s_call_of_the_step_is_not_scored():
    def call_step(trainer, module, *_):
        module.validation_step([X[:8] + 1, Y[:8]])

    caller = L.pytorch.callbacks.LambdaCallback(on_validation_batch_start=call_step)
    fit(module := Classifier(), callback := make_callback(), caller)
    assert_results_close(callback.results["val"], estimate(module))


class Prototypes(Classifier):
    """Validates with an offset that a hook computes from the weights, and with a list that a hook deletes."""

    def on_validation_epoch_start(self):
        self.offset, self.outputs = 10 * self.net[2].bias.detach(), []

    def validation_step(self, batch):
        self.outputs.append(F.cross_entropy(self(batch[0]) + self.offset, batch[1]))

    def on_validation_epoch_end(self):
        del self.outputs


def test_the_final_scoring_sees_attributes_for_the_final_weights():
    plain, module, callback = Prototypes(), Prototypes(), make_callback()
    call_seeded(lambda: fit(plain, **STEP_COUNT))
    call_seeded(lambda: fit(module, callback, **STEP_COUNT))
    assert vars(module).keys() == vars(plain).keys()
    assert module.offset.equal(plain.offset)
    assert callback.results["val"].summary["dropout_off_nll"] == compute_nll(module.eval()(X) + 10 * module.net[2].bias)


def test_a_hook_that_computes_nothing_from_the_weights_is_not_repeated():
    class Collecting(Classifier):
        def on_validation_epoch_start(self):
            self.outputs, self.counts = [], torch.zeros(3)
            starts.put(self.global_step)

        def validation_step(self, batch):
            self.outputs.append(F.cross_entropy(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.outputs = None

    starts = queue.SimpleQueue()
    fit(module := Collecting(), callback := make_callback(), **STEP_COUNT)
    assert (starts.qsize(), module.outputs) == (2, None)
    assert_results_close(callback.results["val"], estimate(module))


def test_the_final_scoring_sees_the_dataset_as_a_hook_sets_it():
    class Switching(Classifier):
        def on_validation_start(self):
            dataset.shape = None

        def on_validation_end(self):
            dataset.shape = augment

    def augment(x, y, _):
        return -x, y

    dataset = SampleDataset(shape=augment)
    fit(module := Switching(), callback := make_callback(), val=make_loader(dataset), **STEP_COUNT)
    assert dataset.shape is augment
    assert_results_close(callback.results["val"], estimate(module))


def test_the_final_scoring_sees_the_weights_that_eval_swaps_in():
    class Halving(Classifier):
        def train(self, mode=True):
            if mode != self.training:
                self.net[2].weight.data.mul_(2 if mode else 0.5)
            return super().train(mode)

        def on_validation_model_train(self):
            self.train()

    fit(module := Halving(), callback := make_callback(), **STEP_COUNT)
    assert all(each.training for each in module.modules())
    assert callback.results["val"].summary["dropout_off_nll"] == compute_nll(module.eval()(X))


class Embedding(Classifier):
    """Only collects embeddings for the dataloaders in `embedded_indices`."""

    def __init__(self, embedded_indices):
        super().__init__()
        self.embedded_indices = embedded_indices

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx not in self.embedded_indices:
            return F.cross_entropy(self(batch[0]), batch[1])
        return self.net[0](batch[0])


@pytest.mark.parametrize("embedded_index", [0, 1])
def test_a_dataloader_without_a_prediction_is_skipped_beside_one_that_has_one(embedded_index):
    module, callback = Embedding({embedded_index}), make_callback(pool=X)
    with pytest.warns(UserWarning, match=f"skipped the set 'val_{embedded_index}'"):
        fit(module, callback, val=[make_loader(), make_loader()])
    assert callback.results.keys() == {f"val_{1 - embedded_index}", "pool"}
    torch.testing.assert_close(callback.results["pool"].bald, estimate(module).bald)


def test_dataloaders_that_all_lack_a_prediction_are_refused_before_training():
    trainer = make_trainer(make_callback())
    with pytest.raises(MCDropoutError, match=r"In the set 'val_0'.*no loss"):
        trainer.fit(Embedding({0, 1}), make_loader(), [make_loader(), make_loader()])
    assert trainer.global_step == 0
