"""Observing a step does not change it, and running it again leaves no mark."""

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from tiny_runs import (
    Classifier,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    validate,
)
from torch import nn
from torch.nn import functional as F

from lightning_mcdu.trainer.step.recorder import StepRecorder

X, Y = make_dataset().tensors


def assert_nothing_installed(model):
    assert not any(value for name, value in vars(nn.modules.module).items() if name.startswith("_global_forward"))
    assert nn.Module._call_impl.__module__ == nn.Module.__module__
    assert not torch.overrides.has_torch_function((torch.zeros(1),))
    assert not vars(model).keys() & {"validation_step", "training_step", "forward", "log", "optimizers"}


@pytest.mark.parametrize("instances", [1, 2])
def test_what_precedes_the_loss_is_not_done_again(instances):
    class Busy(Classifier):
        def __init__(self):
            super().__init__()
            self.rows, self.loose, self.outputs = torchmetrics.SumMetric(), [torchmetrics.SumMetric()], []
            self.both = torchmetrics.MetricCollection([torchmetrics.MaxMetric(), torchmetrics.MinMetric()])

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0] / 2)
            self.outputs.append(logits)
            for metric in (self.rows, self.loose[0].update, self.both.update):
                metric(logits.sum(1))
            self.log_dict({"total": logits.sum()}, reduce_fx="sum")
            self.logger.log_metrics({"direct": 1.0})
            if batch_idx == 0:
                figures.append(self.current_epoch)
            F.cross_entropy(logits, batch[1])

    class Recording(L.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            direct.extend(key for key in metrics if key == "direct")

    marks = []
    for count in (0, instances):
        figures, direct, model = [], [], Busy()
        callbacks = [make_callback(pool=X, name=f"n{number}") for number in range(count)]
        run = call_seeded(lambda: fit(model, *callbacks, logger=Recording(), max_epochs=2))  # noqa: B023
        metrics = model.rows.compute(), model.loose[0].compute(), model.both.compute()
        marks.append((run.callback_metrics["total"], metrics, len(model.outputs), figures, len(direct)))
        assert_nothing_installed(model)
    torch.testing.assert_close(*marks, rtol=0, atol=0)
    assert all(len(callback.results["pool"]) == 21 for callback in callbacks)


def test_decorated_steps_get_only_the_arguments_that_they_declare():
    class Decorated(Classifier):
        @torch.enable_grad()
        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        @torch.no_grad()
        def validation_step(self, batch):
            self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    callback = make_callback()
    make_trainer(callback).fit(Decorated(), make_loader(), make_loader())
    assert len(callback.results["val"]) == len(X)


def test_a_pool_adds_nothing_to_the_lists_of_the_datamodule():
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.sizes = []

        def val_dataloader(self):
            return make_loader()

    def step(m, b):
        m.trainer.datamodule.sizes.append(len(b[0]))
        return F.cross_entropy(m(b[0].view(len(b[0]), -1)), b[1])

    callback, data = make_callback(pool=X), Data()
    make_trainer(callback).validate(Classifier(step=step), datamodule=data, verbose=False)
    assert data.sizes == [8, 8, 5]
    assert len(callback.results["pool"]) == 21


@pytest.mark.parametrize("sanity_step_count", [0, 2])
def test_the_steps_write_the_same_files_as_without_the_callback(tmp_path, sanity_step_count):
    class Writing(Classifier):
        def write_files(self, stage, batch_idx, values):
            with (self.directory / "log.txt").open("a") as file:
                print(stage, batch_idx, file=file)
            print(stage, batch_idx, file=self.open_file)
            torch.save(values, self.directory / f"{stage}_{batch_idx}.pt")
            np.savez(self.directory / f"{stage}_{batch_idx}.npz", values.numpy())

        def training_step(self, batch, batch_idx):
            self.write_files("train", batch_idx, batch[1])
            return super().training_step(batch)

        def validation_step(self, batch, batch_idx):
            self.write_files("val", batch_idx, batch[1])
            self.log("accuracy", (self(batch[0].view(len(batch[0]), -1)).argmax(1) == batch[1]).float().mean())

    def read_files(*callbacks):
        model = Writing()
        model.directory = tmp_path / str(len(callbacks))
        model.directory.mkdir()
        with (model.directory / "open.txt").open("w") as model.open_file:
            fit(model, *callbacks, num_sanity_val_steps=sanity_step_count)
        return {path.name: path.suffix == ".txt" and path.read_text() for path in model.directory.iterdir()}

    assert read_files(callback := make_callback(pool=X)) == read_files()
    assert len(callback.results["pool"]) == 21


@pytest.mark.parametrize("renames", [False, True])
def test_a_step_may_read_the_file_that_it_has_just_written(tmp_path, renames):
    def step(m, b):
        np.save(path := tmp_path / "inputs.npy", b[0].numpy())
        path = path.replace(tmp_path / "renamed.npy") if renames else path
        return F.cross_entropy(m(torch.from_numpy(np.load(path))), b[1])

    assert_results_close(validate(Classifier(step=step), pool=X)["pool"], validate(Classifier(), pool=X)["pool"])


def test_a_file_that_a_replayed_step_leaves_open_gets_the_trainer_s_lines(tmp_path):
    class Logging(Classifier):
        def training_step(self, batch):
            files[:] = files or [(tmp_path / "log.txt").open("a")]
            print("step", file=files[0])
            return super().training_step(batch)

    files = []
    fit(Logging(step=lambda m, b: m(b[0]).argmax(1).sum().float()), make_callback())
    files[0].close()
    assert (tmp_path / "log.txt").read_text().split() == ["step"] * 3


def test_a_replayed_training_step_changes_no_learning_rate():
    class Decaying(Classifier):
        def training_step(self, batch):
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
            return super().training_step(batch)

    trainer = fit(Decaying(step=lambda m, b: m(b[0]).argmax(1).sum().float()), make_callback())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.05 / 8


def test_a_replayed_training_step_steps_no_optimizer():
    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch):
            optimizer = self.optimizers()
            optimizer.step()  # with the last batch's gradients
            optimizer.zero_grad()
            self.manual_backward(F.cross_entropy(self(batch[0] / 2), batch[1]))

    plain, scored = (Manual(step=lambda m, b: None) for _ in range(2))
    call_seeded(lambda: fit(plain, val=(), max_epochs=2))
    call_seeded(lambda: fit(scored, callback := make_callback(pool=X), val=(), max_epochs=2) and callback).results[
        "pool"
    ]
    torch.testing.assert_close(scored.state_dict(), plain.state_dict(), rtol=0, atol=0)


class Encoder(nn.Module):
    """Pools over the padding too, which the fused kernel alone sets to zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

    def forward(self, x):
        padding = (torch.arange(4) > 2).expand(len(x), -1)
        return self.head(self.encoder(self.embed(x[..., None]), src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("instances", [1, 2])
def test_fused_kernels_stay_on(instances):
    plain, watched = Classifier(call_seeded(Encoder)), Classifier(call_seeded(Encoder))
    callbacks = [make_callback(name=f"n{number}") for number in range(instances)]
    make_trainer().validate(plain, make_loader(), verbose=False)
    make_trainer(*callbacks).validate(watched, make_loader(), verbose=False)
    assert watched.losses == plain.losses
    assert all(len(callback.results["val"]) == 21 for callback in callbacks)


def test_a_compiled_loss_is_left_alone():
    loss = torch.compile(lambda output, target: F.cross_entropy(output, target), backend="eager", fullgraph=True)
    assert_results_close(validate(Classifier(step=lambda m, b: loss(m(b[0]), b[1])))["val"], estimate(make_mlp()))


def test_a_step_may_edit_its_batch_and_its_output():
    def step(m, b):
        loss = F.cross_entropy(logits := m(b[0]), b[1])
        return loss + b[0].zero_().sum() + b[1].fill_(7).sum() + logits.zero_().sum()

    assert_results_close(validate(Classifier(step=step))["val"], estimate(make_mlp()))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["step", "hook"])
def test_nothing_stays_installed_after_an_exception(place, error):
    def fail(*_):
        raise error

    others = [L.pytorch.callbacks.LambdaCallback(on_validation_batch_start=fail)] if place == "hook" else []
    with pytest.raises((RuntimeError, SystemExit)):
        make_trainer(make_callback(), *others).validate(
            model := Classifier(step=lambda m, b: fail(m(b[0]))), make_loader()
        )
    assert_nothing_installed(model)


def test_a_fault_in_observing_does_not_reach_the_step(monkeypatch):
    class Breaking(Classifier):
        def on_train_epoch_start(self):
            monkeypatch.setattr(StepRecorder, "_add_operation", lambda *_: 1 / 0)

    with pytest.warns(UserWarning, match="skipped the set 'val'.*ZeroDivisionError"):
        fit(model := Breaking(), make_callback())
    assert len(model.losses) == 5


def test_what_forward_logs_in_a_pass_is_dropped():
    class Logging(Classifier):
        def forward(self, x):
            self.log("calls", 1.0, reduce_fx="sum", batch_size=1, on_step=False, on_epoch=True)
            return self.net(x)

    assert make_trainer(make_callback()).validate(Logging(), make_loader(), verbose=False)[0]["calls"] == 3


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0}, {"val": ()}])
@pytest.mark.parametrize("returns", [False, True])
def test_a_hook_that_observes_sees_only_the_trainer_s_rows(options, returns):
    def rows_seen(*callbacks):
        rows, model = [], Classifier()
        model.net[2].register_forward_hook(lambda _, args, out: rows.append(out.tolist()) or (out if returns else None))
        model.net[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        call_seeded(lambda: fit(model, *callbacks, **options))
        return rows

    assert rows_seen(callback := make_callback(pool=X)) == rows_seen()
    assert len(callback.results["pool"]) == 21


def test_a_hook_that_keeps_an_activation_in_the_module_sees_only_the_trainer_s_rows():
    def keep_activation(_, args, output):
        model.activations["hidden"] = output.detach()
        row_counts.append(len(output))

    row_counts, model = [], Classifier()
    model.activations = {}
    model.net[0].register_forward_hook(keep_activation)
    assert len(validate(model, pool=X)["pool"]) == 21
    assert row_counts == [8, 8, 5]


@pytest.mark.parametrize("hook", [lambda _, args, out: -out, lambda _, args, out: out.neg_() is None or None])
def test_a_hook_that_changes_a_value_is_part_of_the_model(hook):
    model = Classifier()
    model.net[0].register_forward_hook(hook)
    assert_results_close(validate(model)["val"], estimate(model))


def test_a_hook_whose_store_the_step_reads_is_part_of_the_model():
    store = {}
    model = Classifier(
        make_mlp(3, nn.Linear(3, 2)), lambda m, b: F.cross_entropy((m(b[0]), store["logits"])[1] * 1, b[1])
    )
    model.net[2].register_forward_hook(lambda _, args, out: store.update(logits=out))
    assert_results_close(validate(model)["val"], estimate(make_mlp()))
