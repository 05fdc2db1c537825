"""Monitors see this validation's value. Checkpoints, the CLI, the Tuner and pickling carry the callback."""

import importlib
import pickle
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from tiny_runs import (
    QUIET,
    Classifier,
    SampleDataset,
    assert_results_close,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_mcdu import ActivePool, load_result


class Scheduled(Classifier):
    key = "mcdu/val/bald"

    def configure_optimizers(self):
        optimizer, self.stepped = super().configure_optimizers(), []
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": ReduceLROnPlateau(optimizer), "monitor": self.key},
        }

    def lr_scheduler_step(self, scheduler, metric):
        self.stepped.append(float(metric))


@pytest.mark.parametrize("name", ["val", "pool"])
def test_monitors_see_each_epoch_s_value(name):
    model = Scheduled()
    model.key = key = f"mcdu/{name}/bald"
    checkpoint, stopping = ModelCheckpoint("models", monitor=key, save_top_k=-1), EarlyStopping(key, patience=9)
    val = None if name == "val" else ()
    fit(
        model,
        checkpoint,
        stopping,
        make_callback(pool=make_dataset()),
        val=val,
        max_epochs=3,
        enable_checkpointing=True,
    )
    values = [load_result(directory).summary["bald"] for directory in sorted(Path("mcdu", name).iterdir())]
    assert len(set(values)) == 3
    assert model.stepped == pytest.approx(values)
    assert [float(value) for value in checkpoint.best_k_models.values()] == pytest.approx(values)
    assert float(stopping.best_score) == pytest.approx(min(values))


@pytest.mark.parametrize("monitor", [EarlyStopping, ModelCheckpoint, None])
def test_a_monitor_refuses_every_n_epochs(monitor):
    model, others = (Classifier(), [monitor(monitor=Scheduled.key)]) if monitor else (Scheduled(), [])
    with pytest.raises(ValueError, match="check_val_every_n_epoch"):
        fit(model, make_callback(every_n_epochs=2), *others, enable_checkpointing=True)


def test_a_value_that_is_no_longer_defined_is_not_stale():
    data, key = make_dataset(), "mcdu/val/accuracy"
    unlabel = LambdaCallback(on_train_epoch_end=lambda *_: data.tensors[1].fill_(-100))
    checkpoint = ModelCheckpoint("models", monitor=key, mode="max")
    run = fit(
        Classifier(),
        make_callback(),
        checkpoint,
        unlabel,
        val=make_loader(data),
        max_epochs=2,
        enable_checkpointing=True,
    )
    assert run.callback_metrics[key].isnan()
    assert "mcdu/val/nll" not in run.callback_metrics
    assert "epoch=0" in checkpoint.best_model_path


def test_a_checkpoint_resumes_and_holds_nothing_of_this_package():
    fit(Classifier(), make_callback(pool=ActivePool(make_dataset(), [1]))).save_checkpoint("last.ckpt")
    with zipfile.ZipFile("last.ckpt") as archive:
        assert not any(b"lightning_mcdu" in archive.read(name) for name in archive.namelist())
    state = torch.load("last.ckpt", weights_only=True)
    assert fit(Classifier(), ckpt_path="last.ckpt", max_epochs=2).global_step == 6
    fit(model := Classifier(), callback := make_callback(), ckpt_path="last.ckpt", max_epochs=2)
    assert callback.results["val"].info.step == 6
    assert_results_close(callback.results["val"], estimate(model))
    with pytest.raises(ValueError, match="newer"):
        callback.load_state_dict(state["callbacks"][callback.state_key] | {"format_version": 99})


def make_file_dataset(*unreadable, shift=0):
    def read(x, y, position):
        if position in unreadable:
            raise OSError("truncated")
        return x + shift, y

    return SampleDataset(shape=read)


@pytest.mark.parametrize(("then", "now"), [((), (0,)), ((0,), ()), ((0,), (20,))])
def test_labels_are_restored_though_a_sample_has_become_unreadable_or_readable(then, now):
    fit(Classifier(), make_callback(pool=ActivePool(make_file_dataset(*then), [7, 2]))).save_checkpoint("last.ckpt")
    fit(
        Classifier(),
        make_callback(pool=(pool := ActivePool(make_file_dataset(*now), [5]))),
        ckpt_path="last.ckpt",
        max_epochs=2,
    )
    assert pool.labelled.indices == [7, 2, 5]
    with pytest.warns(UserWarning, match="of other data"):
        fit(
            Classifier(),
            make_callback(pool=(other := ActivePool(make_file_dataset(*now, shift=1)))),
            ckpt_path="last.ckpt",
        )
    assert other.labelled.indices == []


def test_a_checkpoint_with_only_the_joint_fingerprint_keeps_its_labels_where_that_cannot_be_checked():
    state = make_callback().state_dict() | {"pool": ActivePool(make_file_dataset(), [7, 2]).state_dict()}
    (callback := make_callback(pool=(pool := ActivePool(make_file_dataset(0))))).load_state_dict(state)
    with pytest.warns(UserWarning, match="restored unchecked"):
        make_trainer(callback).validate(Classifier(), make_loader(), verbose=False)
    assert pool.labelled.indices == [7, 2]


def test_the_callback_pickles_before_and_after_a_run():
    callback = pickle.loads(
        pickle.dumps(make_callback(pool=ActivePool(make_dataset()), probes={"probe": make_dataset()}))
    )
    fit(Classifier(), callback)
    copy = pickle.loads(pickle.dumps(callback))
    assert copy.results == callback.results
    fit(Classifier(), copy, max_epochs=2)
    assert copy.results["pool"].info.epoch == 1


def test_the_tuner_s_trials_are_not_scored():
    class Tunable(Classifier):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return make_loader(batch_size=self.batch_size)

        val_dataloader = train_dataloader

    run, model = make_trainer(callback := make_callback(pool=ActivePool(make_dataset(), [3]))), Tunable()
    Tuner(run).lr_find(model, num_training=3, update_attr=False)
    Tuner(run).scale_batch_size(model, max_trials=1, steps_per_trial=1)
    assert not callback.results
    run.fit(model)
    assert len(callback.results["pool"]) == 20
    assert_results_close(callback.results["val"], estimate(model))


CONFIG = """
trainer:
  callbacks:
    class_path: lightning_mcdu.MCDropoutUncertaintyCallback
    init_args:
      num_passes: 6
      temperature: 2
      task: multiclass
      acquisition: bald
      layers: ["net.*"]
      class_names: [a, b, c]
      export_dir: out
      pool: tiny_runs.make_dataset
      probes: {again: tiny_runs.make_loader}
      target_fn: test_monitors_and_checkpoints.get_second_item
"""


def get_second_item(batch):
    return batch[1]


@pytest.mark.skipif(not version("jsonargparse").startswith("4."), reason="LightningCLI needs jsonargparse before 5")
@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_the_cli_of_either_namespace(namespace, monkeypatch):
    pl, cli = importlib.import_module(namespace), importlib.import_module(f"{namespace}.cli")

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.step, self.losses = make_mlp(), None, []

        forward, validation_step = Classifier.forward, Classifier.validation_step
        training_step, configure_optimizers = Classifier.training_step, Classifier.configure_optimizers

    Path("config.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "argv", ["train"])
    defaults = QUIET | {"max_epochs": 1, "accelerator": "cpu"}
    options = {"seed_everything_default": False, "save_config_callback": None, "trainer_defaults": defaults}
    built = cli.LightningCLI(Model, args=["--config=config.yaml"], run=False, **options)
    built.trainer.fit(built.model, make_loader(), make_loader())
    for name in ("val", "again"):
        assert_results_close(load_result(f"out/{name}/epoch=0-step=3"), estimate(built.model, temperature=2))
    assert load_result("out/pool/epoch=0-step=3").info.acquisition == "bald"
