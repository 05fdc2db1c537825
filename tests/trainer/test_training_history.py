"""A folder that several calls of the Trainer exported to gives the history of the latest training."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_runs import Classifier, estimate, fit, make_callback, make_dataset, make_loader
from torch.utils.data import TensorDataset

from lightning_mcdu import load_history

X, Y = make_dataset().tensors


def train(epochs, labels=Y, **options):
    callback, saver = make_callback(export_dir="exports"), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    val = make_loader(TensorDataset(X, labels))
    return fit(
        Classifier(), callback, saver, val=val, max_epochs=epochs, enable_checkpointing=True, **options
    ), callback


def test_a_new_training_replaces_a_longer_one():
    train(4, (Y + 1) % 3)
    train(2)
    with pytest.warns(UserWarning, match="leaves out the exports of an earlier training"):
        history = load_history("exports/val")
    assert history.steps.tolist() == [3, 6]
    assert history.target.equal(Y.expand(2, -1))
    assert history.id[history.rows(history.suspects(3))].equal(history.suspects(3))


def test_a_resumed_training_keeps_what_led_to_its_checkpoint():
    train(5, (Y + 1) % 3)
    train(3, ckpt_path="saved/epoch=1.ckpt")
    history = load_history("exports/val")
    assert history.steps.tolist() == [3, 6, 9]
    assert (history.target == Y).all(1).tolist() == [False, False, True]


def test_a_validation_after_training_is_filed_under_its_checkpoint_and_stays_out_of_the_history():
    trainer, callback = train(3)
    before = load_history("exports/val").bald
    trainer.validate(trainer.lightning_module, make_loader(make_dataset(seed=1)), verbose=False)
    trainer.validate(trainer.lightning_module, make_loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert (callback.results["val"].info.epoch, callback.results["val"].info.step) == (0, 3)
    torch.testing.assert_close(callback.results["val"].bald, before[0])
    assert load_history("exports/val").bald.equal(before)


def test_bare_inputs_cause_no_warning_about_targets():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "accuracy" not in estimate(Classifier(), X).summary
