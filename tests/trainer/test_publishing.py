"""What reaches the loggers, the files and the terminal."""

import csv
import errno
import re
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning_utilities.core.imports import RequirementCache
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tiny_runs import Classifier, estimate, fit, make_callback, make_dataset, make_loader, make_mlp, make_trainer

from lightning_mcdu import load_result
from lightning_mcdu.scoring import progress
from lightning_mcdu.trainer import publishing


def load_events(logger):
    """Each tag's values by step."""
    found = {}
    for file in sorted(Path(logger.log_dir).glob("events.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag.removesuffix("/text_summary"), {})[event.step] = value
    return found


def test_tensorboard_and_files_hold_the_results():
    logger, callback = TensorBoardLogger("logs"), make_callback(pool=make_dataset(9, 1))
    fit(Classifier(), callback, logger=logger, max_epochs=2)
    written, result = load_events(logger), callback.results["val"]
    for key, value in result.summary.items():
        assert written[f"mcdu/val/{key}"][5].simple_value == pytest.approx(value)
    assert written["mcdu/val/histogram/bald"][5].histo.sum == pytest.approx(float(result.bald.sum()))
    assert result.report().splitlines()[0] in written["mcdu/val/report"][5].tensor.string_val[0].decode()
    assert {"mcdu/val/queue", "mcdu/pool/picks"} <= written.keys()
    pictures = [steps for tag, steps in written.items() if tag.startswith("mcdu/val/picture/")]
    assert pictures
    assert all(steps.keys() == {2, 5} for steps in pictures)
    for name, result in callback.results.items():
        directories = sorted(Path(logger.log_dir, "mcdu", name).iterdir())
        assert [directory.name for directory in directories] == ["epoch=0-step=3", "epoch=1-step=6"]
        assert load_result(directories[-1]) == result


def test_custom_scalars_keep_the_chart_of_each_callback_and_stage_under_the_logger_s_prefix(monkeypatch):
    monkeypatch.setattr(publishing, "render_images", lambda result: {})
    logger, model = TensorBoardLogger("logs", prefix="fold0"), Classifier()
    fit(model, make_callback(), make_callback(name="other"), logger=logger).test(model, make_loader(), verbose=False)
    written = load_events(logger)
    category, baselines = Layout.FromString(written.pop("custom_scalars__config__")[0].tensor.string_val[0]).category
    charted = {tag for chart in category.chart for tag in written if re.match(chart.multiline.tag[-1], tag)}
    assert charted == {f"fold0-{name}/{stage}/bald" for name in ("mcdu", "other") for stage in ("val", "test")}
    compared = {tag for chart in baselines.chart for tag in written if re.match(chart.multiline.tag[-1], tag)}
    assert {tag.replace("bald", "dropout_off_nll") for tag in charted} <= compared
    assert all(tag.startswith("fold0-") for tag in written.keys() - {"hp_metric"} if not tag.startswith("_hparams_"))


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 2)]


class OwnStep(Classifier):
    def on_validation_epoch_end(self):
        self.log("step", 100.0 + self.current_epoch)

    def on_train_epoch_end(self):
        self.log("step", 200.0 + self.current_epoch)


class StepForEachLoader(Classifier):
    def on_validation_batch_end(self, *_, **__):
        self.log("step", 100.0, batch_size=1)


@pytest.mark.parametrize(
    ("make_model", "options", "steps"),
    [
        (TwoOptimizers, {}, {2, 5}),
        (Classifier, {"accumulate_grad_batches": 2}, {1, 3}),
        (Classifier, {"val_check_interval": 2}, {1, 4}),
        (OwnStep, {}, {100, 101}),
        (StepForEachLoader, {"val": [make_loader(), make_loader()]}, {2, 5}),
        (Classifier, {"val": ()}, {2, 5}),
        (OwnStep, {"val": ()}, {200, 201}),
    ],
)
def test_everything_is_logged_at_the_step_of_the_scalars(make_model, options, steps, monkeypatch):
    monkeypatch.setattr(publishing, "render_images", lambda result: {})
    fit(
        make_model(),
        make_callback(pool=make_dataset(9)),
        logger=(logger := TensorBoardLogger("logs")),
        max_epochs=2,
        **options,
    )
    written = load_events(logger)
    assert "mcdu/pool/report" in written
    final = {5} if "val_check_interval" in options else set()  # the final weights, which no validation saw
    assert all(index.keys() == steps | final for tag, index in written.items() if tag.startswith("mcdu/"))
    assert all(index.keys() == steps for tag, index in written.items() if tag.startswith("val_loss"))


def test_a_csv_logger_gets_scalars_and_files():
    fit(Classifier(), callback := make_callback(), logger=CSVLogger("logs", name=""))
    [row] = csv.DictReader(Path("logs/version_0/metrics.csv").read_text().splitlines())
    assert float(row["mcdu/val/bald"]) == pytest.approx(callback.results["val"].summary["bald"])
    assert load_result("logs/version_0/mcdu/val/epoch=0-step=3") == callback.results["val"]


@pytest.mark.parametrize("barebones", [False, True])
def test_without_a_logger_files_go_to_the_root(barebones):
    fit(Classifier(), callback := make_callback(), barebones=barebones)
    assert load_result("mcdu/val/epoch=0-step=3") == callback.results["val"]


def test_fast_dev_run_scores_one_batch_and_writes_nothing(tmp_path):
    fit(Classifier(), callback := make_callback(pool=make_dataset()), logger=True, fast_dev_run=True)
    assert [len(result) for result in callback.results.values()] == [8, 8]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", ["export_dir", "log_dir"])
def test_exports_go_to_any_fsspec_location(where):
    url = f"memory://{uuid.uuid4().hex}"
    callback = make_callback(export_dir=f"{url}/mcdu" if where == "export_dir" else None)
    fit(Classifier(), callback, default_root_dir=url if where == "log_dir" else None)
    assert load_result(f"{url}/mcdu/val/epoch=0-step=3") == callback.results["val"]
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("cause", ["no directory", "full disk"])
def test_a_failed_export_warns_once_and_training_goes_on(cause, monkeypatch):
    def raise_disk_full(self, path, content):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    if cause == "full disk":
        monkeypatch.setattr(LocalFileSystem, "pipe_file", raise_disk_full)
    else:
        Path("out").touch()
    with pytest.warns(UserWarning, match="could not export") as caught:
        run = fit(Classifier(), make_callback(export_dir=Path("out"), pool=make_dataset()), max_epochs=2)
    assert sum("could not export" in str(each.message) for each in caught) == 1
    assert run.global_step == 6
    assert "mcdu/val/bald" in run.callback_metrics
    assert not list(Path().glob("out/*/*"))


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar, None])
def test_the_progress_bar_follows_the_trainer_s(bar, monkeypatch, capsys):
    if bar is RichProgressBar and not (RequirementCache("rich") and RequirementCache("lightning>=2.5.3")):
        pytest.skip("needs Rich, and a Lightning whose own bar works with it")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    bars = [bar(console_kwargs={"force_terminal": True}) if bar is RichProgressBar else bar()] if bar else []
    run = make_trainer(make_callback(pool=make_dataset()), *bars, enable_progress_bar=bool(bar))
    run.validate(Classifier(), make_loader(), verbose=False)
    assert ("MC dropout pool" in "".join(capsys.readouterr())) == bool(bar)


@pytest.mark.parametrize(("is_enabled", "terminal"), [(True, True), (False, True), (True, False)])
def test_the_progress_bar_of_estimate_uncertainty(is_enabled, terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    estimate(make_mlp(), progress=is_enabled)
    assert ("MC dropout" in capsys.readouterr().err) == (is_enabled and terminal)


@pytest.mark.parametrize(("container_type", "total"), [(list, 3), (iter, None)])
def test_the_progress_bar_has_a_total_and_refreshes_within_a_batch(container_type, total, monkeypatch):
    totals, steps = [], []
    bar = lambda title, total: totals.append(total) or nullcontext(steps.append)  # noqa: E731
    monkeypatch.setattr("lightning_mcdu.scoring.progress.open_null_bar", bar)
    estimate(make_mlp(), container_type(list(make_loader())), progress=False)
    assert (totals, min(steps), sum(steps)) == ([total], 0, 3)
