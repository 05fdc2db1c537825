"""The callback's own calls of a step neither write, rename nor remove the user's files."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import Classifier, fit, make_callback, make_dataset, make_loader
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from lightning_mcdu.trainer.side_effects.file_writes import discard_file_writes

X, Y = make_dataset().tensors


class Repeated(Classifier):
    """Validation has no loss, so the callback calls `training_step`."""

    def __init__(self, act):
        super().__init__(step=lambda module, batch: (module(batch[0]).argmax(1) == batch[1]).float().mean())
        self.act = act

    def training_step(self, batch, batch_idx):
        self.act(self, batch_idx)
        return super().training_step(batch)


def save_checkpoint(module, _):
    module.trainer.save_checkpoint("latest")


def save_atomically(module, _):
    descriptor, path = tempfile.mkstemp(dir=".")
    os.close(descriptor)
    torch.save({"global_step": module.global_step}, path)
    os.replace(path, "latest")


def save_after_removing(module, _):
    Path("latest").unlink(missing_ok=True)
    torch.save({"global_step": module.global_step}, "latest")


@pytest.mark.parametrize("save", [save_checkpoint, save_atomically, save_after_removing])
def test_the_last_saved_file_survives(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = fit(module := Repeated(save), callback := make_callback(export_dir=tmp_path / "exports"))
    trainer.validate(module, make_loader(), verbose=False)
    assert len(callback.results["val"]) == len(X)
    assert sorted(os.listdir()) == ["exports", "latest"]
    assert torch.load("latest", weights_only=False)["global_step"] == 2


def test_a_loop_that_removes_the_oldest_files_ends_and_removes_none_early(tmp_path):
    def rotate_files(_, batch_idx):
        while len(paths := sorted(tmp_path.iterdir())) >= 2:
            paths[0].unlink()
        (tmp_path / str(batch_idx)).write_text("")

    trainer = fit(module := Repeated(rotate_files), make_callback(export_dir="memory://rotation"))
    trainer.validate(module, make_loader(), verbose=False)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_the_files_of_another_thread_are_written(tmp_path):
    with discard_file_writes(), ThreadPoolExecutor() as executor:
        (tmp_path / "own").write_text("")
        executor.submit((tmp_path / "other").write_text, "").result()
    assert os.listdir(tmp_path) == ["other"]


def test_no_further_line_or_point_is_written(tmp_path, capsys):
    def report(module, batch_idx):
        module.writer.add_scalar("index", batch_idx)
        print("batch", batch_idx)

    with SummaryWriter(tmp_path / "events") as writer:
        module = Repeated(report)
        module.writer = writer
        fit(module, make_callback())
    assert capsys.readouterr().out.splitlines() == ["batch 0", "batch 1", "batch 2"]
    assert [each.value for each in EventAccumulator(str(tmp_path / "events")).Reload().Scalars("index")] == [0, 1, 2]


def test_a_step_may_read_the_directory_of_its_logger_and_look_up_its_batch(tmp_path):
    class Saving(Classifier):
        def validation_step(self, batch, batch_idx):
            Path(self.logger.log_dir, self.trainer.log_dir, ["a", "b", "c"][batch_idx]).mkdir(
                parents=True, exist_ok=True
            )
            return F.cross_entropy(self(batch[0].view(len(batch[0]), -1)), batch[1])

    fit(Saving(), callback := make_callback(pool=X), logger=CSVLogger(tmp_path))
    torch.testing.assert_close(callback.results["pool"].bald, callback.results["val"].bald)
