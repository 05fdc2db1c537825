"""The publisher on a real Trainer, with results that the tests choose."""

import math
import pickle
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from launching import TIMEOUT, find_free_port, launch_ranks, set_up_rank
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from scored_sets import make_result, replace_info
from tiny_runs import Classifier, fit, make_loader, make_trainer

from lightning_mcdu import load_result
from lightning_mcdu.reporting.dashboards.tensorboard import TensorBoardDashboard
from lightning_mcdu.trainer import publishing

RESULT = make_result("segmentation", 4)


class Tracker(Logger):
    """One `save_dir` for all runs, as the hosted trackers have."""

    name = "project"

    def __init__(self, run="run", save_dir="store"):
        super().__init__()
        self.run, self.folder, self.rows = run, save_dir, []

    version = property(lambda self: self.run)
    save_dir = property(lambda self: self.folder)

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def steps(self, key):
        return [step for step, metrics in self.rows if key in metrics]


class PublishingCallback(L.Callback):
    """Publishes `RESULT` as "val", but for the epochs in `failing`. Each rank writes its share of the maps."""

    def __init__(self, failing=(), maps=False):
        self.failing, self.maps = failing, maps

    def setup(self, trainer, pl_module, stage):
        self.publisher = publishing.Publisher(trainer, "mcdu", None)

    def publish(self, trainer, name, in_hook=True):
        result = replace_info(RESULT, name=name, epoch=trainer.current_epoch, step=trainer.global_step)
        failed = trainer.current_epoch in self.failing
        if self.maps:
            store = self.publisher.open_maps(name, trainer.current_epoch, trainer.global_step)
            rank_rows = slice(trainer.global_rank, None, trainer.world_size)
            store.write(result.index[rank_rows], {"epistemic": result.bald[rank_rows, None, None].expand(-1, 5, 6)})
            trainer.strategy.barrier()
            result = replace(result, maps=store)
            if failed:
                store.discard()
        self.result = result
        self.publisher.publish([] if failed else [result], [name] if failed else [], in_hook)

    def on_validation_epoch_end(self, trainer, pl_module):
        self.publish(trainer, "val")

    def on_validation_end(self, trainer, pl_module):
        self.publisher.write()

    def on_train_end(self, trainer, pl_module):
        self.publisher.write_pictures()


@pytest.fixture(autouse=True)
def drawn_steps(monkeypatch):
    steps = []
    monkeypatch.setattr(publishing, "render_images", lambda result: steps.append(result.info.step) or {})
    return steps


def test_scalars_reach_the_trainer_s_dictionaries_and_every_logger_in_the_row_of_the_user_s():
    loggers = [Tracker(), Tracker()]
    run = make_trainer(PublishingCallback(), logger=loggers)
    returned = run.validate(Classifier(), [make_loader(), make_loader()], verbose=False)
    (_, first), (_, second) = (logger.rows[-1] for logger in loggers)
    assert "val_loss/dataloader_idx_0" in first
    for metrics in (*returned, first, second, run.callback_metrics, run.logged_metrics):
        assert {key: float(metrics[f"mcdu/val/{key}"]) for key in RESULT.summary} == pytest.approx(RESULT.summary)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_skipped_set_is_nan_where_it_is_monitored_and_absent_elsewhere(failing):
    stopping = EarlyStopping("mcdu/val/bald", check_finite=False)
    run = fit(Classifier(), PublishingCallback([failing]), stopping, logger=Tracker(), max_epochs=failing + 1)
    for metrics in (run.callback_metrics, run.logged_metrics):
        assert [key for key in metrics if key.startswith("mcdu/")] == ["mcdu/val/bald"]
        assert math.isnan(metrics["mcdu/val/bald"])


def test_outside_a_hook_all_is_written_at_once(drawn_steps):
    class Late(PublishingCallback):
        def on_train_end(self, trainer, pl_module):
            self.publish(trainer, "pool", in_hook=False)

        def on_predict_end(self, trainer, pl_module):
            self.publish(trainer, "predict", in_hook=False)

    run = fit(model := Classifier(), Late(), logger=[logger := Tracker(), TensorBoardLogger("logs")])
    assert logger.steps("mcdu/pool/bald") == logger.steps("val_loss") == [2]
    assert float(run.callback_metrics["mcdu/pool/bald"]) == pytest.approx(RESULT.summary["bald"])
    run.predict(model, [torch.zeros(2, 4)])
    assert logger.steps("mcdu/predict/bald") == [3]
    assert len(drawn_steps) == 3
    assert sorted(path.name for path in Path("store/project/run/mcdu").iterdir()) == ["pool", "predict", "val"]


@pytest.mark.parametrize(("version", "save_dir"), [("a1b2", "store"), (3, None)])
def test_exports_lie_beside_the_run_s_checkpoints(version, save_dir):
    callback, checkpoint = PublishingCallback(), ModelCheckpoint()
    fit(Classifier(), callback, checkpoint, logger=Tracker(version, save_dir), enable_checkpointing=True)
    assert load_result(Path(checkpoint.dirpath).parent / "mcdu/val/epoch=0-step=3") == callback.result


def fit_with_maps(**options):
    fit(Classifier(), PublishingCallback(failing=[0], maps=True), max_epochs=2, **options)


def fit_with_maps_on_rank(rank, port, directory):
    set_up_rank(port, directory, LOCAL_RANK=rank)
    fit_with_maps(devices=2, strategy=DDPStrategy(timeout=TIMEOUT))


@pytest.mark.parametrize("rank_count", [1, 2])
def test_maps_go_straight_into_the_export_unless_their_set_fails(rank_count, tmp_path):
    if rank_count == 1:
        fit_with_maps()
    else:
        launch_ranks(fit_with_maps_on_rank, find_free_port(), tmp_path, count=rank_count)
    (export,) = Path("mcdu/val").iterdir()
    assert export.name.startswith("epoch=1-")
    loaded = load_result(export)
    assert [float(maps["epistemic"][0, 0]) for maps in loaded.maps.values()] == RESULT.bald.tolist()


def test_exported_maps_can_be_pickled():
    fit(Classifier(), callback := PublishingCallback(maps=True))
    assert pickle.loads(pickle.dumps(callback.result)) == callback.result == load_result("mcdu/val/epoch=0-step=3")


def test_a_task_without_maps_gets_the_directory_that_was_reserved_for_them():
    class WithoutMaps(PublishingCallback):
        def on_validation_epoch_start(self, trainer, pl_module):
            self.publisher.open_maps("val", trainer.current_epoch, trainer.global_step)

    fit(Classifier(), callback := WithoutMaps())
    assert [load_result(export) for export in Path("mcdu/val").iterdir()] == [callback.result]


def test_maps_that_went_to_another_machine_s_disk_are_warned_of():
    run = make_trainer()
    publisher = publishing.Publisher(run, "mcdu", "exports")
    maps = publisher.open_maps("val", 0, 0)
    maps.write(RESULT.index[:2], {"epistemic": torch.zeros(2, 5, 6)})
    with pytest.warns(UserWarning, match="lacks the maps of some samples"):
        publisher.publish([replace(replace_info(RESULT, name="val"), maps=maps)])


def test_maps_that_cannot_be_written_do_not_affect_the_scores(monkeypatch):
    def fail_on_maps(fs, path, content, write=LocalFileSystem.pipe_file):
        if "/maps/" in path:
            raise OSError("No space left on device")
        write(fs, path, content)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", fail_on_maps)
    with pytest.warns(UserWarning, match="could not write the maps: OSError: No space"):
        fit(Classifier(), callback := PublishingCallback(maps=True))
    assert load_result("mcdu/val/epoch=0-step=3") == replace(callback.result, maps={})


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (publishing, "get_run_directory"),
        (publishing, "reserve_directory"),
        (publishing, "render_report"),
        (publishing, "complete_export"),
        (publishing, "render_images"),
        (TensorBoardDashboard, "write"),
        (TensorBoardDashboard, "write_pictures"),
    ],
)
def test_any_failure_is_one_warning(owner, name, monkeypatch, recwarn):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    run = fit(Classifier(), PublishingCallback(maps=True), logger=TensorBoardLogger("logs"), max_epochs=2)
    assert sum("ZeroDivisionError" in str(warning.message) for warning in recwarn) == 1
    assert (run.global_step, "mcdu/val/bald" in run.callback_metrics) == (6, True)


def test_each_warning_is_given_once(recwarn):
    publisher = publishing.Publisher(make_trainer(), "mcdu", None)
    recwarn.clear()
    for message in ("first", "second", "first"):
        publisher.warn(message)
    assert [str(warning.message) for warning in recwarn] == ["first", "second"]


def test_a_short_run_draws_only_its_first_and_last_pictures(monkeypatch, drawn_steps):
    monkeypatch.setattr(publishing, "perf_counter", lambda: len(drawn_steps))  # only drawing takes time
    fit(Classifier(), PublishingCallback(), logger=TensorBoardLogger("logs"), max_epochs=4)
    assert drawn_steps == [3, 12]
