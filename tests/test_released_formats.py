"""Every released format loads completely in all later versions. The fixtures are never rewritten."""

import csv
import json
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import ActivePool, MCDropoutUncertainty, MCDropoutUncertaintyCallback, load_history, load_result
from lightning_mcdu.record import Site

V1 = Path(__file__).parent / "fixtures" / "v1"
V2 = Path(__file__).parent / "fixtures" / "v2"
V3 = Path(__file__).parent / "fixtures" / "v3"
DATA = TensorDataset((torch.arange(12 * 16.0) * 7 % 11).view(12, 1, 4, 4), torch.arange(12) % 3)
TRAINER_OPTIONS = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Module(L.LightningModule):
    """The fixtures' model, whose backbone was in eval mode in training."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.Dropout(0.2))
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3))

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_v1_export_loads_completely(tmp_path):
    result = load_result(V1 / "export")
    assert (result.info.name, result.info.class_names) == ("val", ("cat", "=dog", "bird"))
    assert result.info.sites == (Site("head.0", "dropout", 0.5),)
    assert result.target.equal(DATA.tensors[1])
    assert result.summary["bald"] == pytest.approx(float(result.bald.mean()))
    assert result.gallery["image"].shape == (3, 3, 4, 4)
    assert sorted(result.tables) == ["by_class", "reliability", "risk_coverage"]
    with open(V1 / "export" / "picks.csv", encoding="utf-8-sig") as file:
        picks = list(csv.DictReader(file))
    assert [int(row["index"]) for row in picks] == result.picks.tolist()
    assert [row["id"] for row in picks] == [result.id[row] for row in result.rows(result.picks)]
    assert [float(row["bald"]) for row in picks] == pytest.approx(result.bald[result.rows(result.picks)], rel=1e-4)
    assert load_result(result.save(tmp_path / "again")) == result
    assert "=dog" in result.report()
    assert "Step check    `validation_step` ran the same layers" in result.report()


def test_v2_export_loads_completely(tmp_path):
    result = load_result(V2 / "export")
    assert result.info.watched == "the input of `cross_entropy` in `validation_step`"
    assert result.id == tuple(f"img_{index}.png" for index in range(12))
    assert result.previews == {index: f"=note {index}: 猫" for index in result.queue.tolist()}
    assert result.probs.argmax(1).equal(result.pred)
    torch.testing.assert_close(result.probs[range(12), DATA.tensors[1]], result.target_prob)
    assert result.dropout_off_confidence.shape == result.dropout_off_entropy.shape == (12,)
    assert result.summary["dropout_off_accuracy"] == pytest.approx(2 / 12)
    assert load_result(result.save(tmp_path / "again")) == result


def test_v2_maps_load_completely(tmp_path):
    result = load_result(V2 / "export_with_maps")
    assert list(result.maps) == result.index.tolist() == [0, 1, 2, 3]
    for index, maps in result.maps.items():
        wrong = maps["pred"] != DATA.tensors[0][index, 0] % 3
        means = [maps["aleatoric"].mean(), maps["epistemic"].mean(), wrong.float().mean()]
        torch.testing.assert_close(means, [result.expected_entropy[index], result.bald[index], result.error[index]])
    assert load_result(result.save(tmp_path / "again")) == result


def test_v3_export_loads_completely(tmp_path):
    result = load_result(V3 / "export")
    assert result.info.absent_scores == ()
    assert result.novelty.shape == result.error_prob.shape == (12,)
    assert result.summary["error_prob_auroc"] == pytest.approx(roc_auc_score(result.error, result.error_prob))
    directory = Path(result.save(tmp_path / "again"))
    assert load_result(directory) == result
    assert json.loads((directory / "meta.json").read_text())["format_version"] == 3


def test_an_older_export_is_saved_again_in_version_2(tmp_path):
    meta = json.loads(Path(load_result(V2 / "export").save(tmp_path / "again"), "meta.json").read_text())
    assert meta["format_version"] == 2
    assert "absent_scores" not in meta["settings"]


def test_a_history_mixes_all_versions(tmp_path):
    results = [load_result(version / "export") for version in (V1, V2, V3)]
    for step, version in enumerate((V1, V2, V3), 1):
        shutil.copytree(version / "export", tmp_path / f"epoch=0-step={step}")
    history = load_history(tmp_path)
    assert history.bald.equal(torch.stack([result.bald for result in results]))
    assert history.novelty[:2].isnan().all()
    assert history.error_prob[2].equal(results[2].error_prob)


def test_a_checkpoint_of_version_2_gives_the_released_scores(tmp_path):
    """The export is of ``DATA``, the second validation set of the run that wrote the checkpoint."""
    callback = MCDropoutUncertaintyCallback(export_dir=tmp_path)
    trainer = L.Trainer(callbacks=[callback], **TRAINER_OPTIONS)
    trainer.predict(Module(), DataLoader(DATA.tensors[0], 4), ckpt_path=V3 / "model.ckpt")
    expected = load_result(V3 / "export")
    for name in ("novelty", "error_prob"):
        torch.testing.assert_close(callback.results["predict"].columns[name], expected.columns[name], atol=1e-3, rtol=0)


def test_a_checkpoint_of_version_1_has_no_reference(tmp_path):
    callback = MCDropoutUncertaintyCallback(export_dir=tmp_path)
    trainer = L.Trainer(callbacks=[callback], **TRAINER_OPTIONS)
    trainer.predict(Module(), DataLoader(DATA.tensors[0], 4), ckpt_path=V1 / "model.ckpt")
    assert "no validation set has been scored" in callback.results["predict"].info.absent_scores[0]
    assert len(callback.results["predict"].bald) == 12


def test_a_checkpoint_of_version_1_restores_the_pool_and_the_frozen_layers(tmp_path):
    pool = ActivePool(DATA)
    callback = MCDropoutUncertaintyCallback(pool=pool.unlabelled, export_dir=tmp_path)
    trainer = L.Trainer(callbacks=[callback], **TRAINER_OPTIONS)
    trainer.validate(Module(), DataLoader(DATA, 4), ckpt_path=V1 / "model.ckpt", verbose=False)
    assert pool.labelled.indices == [7, 2, 5]
    assert len(callback.results["pool"]) == 9
    assert callback.results["val"].info.sites == (Site("head.0", "dropout", 0.5),)


def test_a_module_with_a_persistent_metric_of_version_0_1_loads():
    model = nn.ModuleDict({"metric": MCDropoutUncertainty()})
    saved = {"settings": torch.arange(8), "rows": [], "tallies": [], "width": torch.tensor(0)}
    model.load_state_dict({f"metric.{name}": value for name, value in saved.items()})
    model["metric"].update(torch.eye(2)[:, None])
    assert model["metric"].compute()["num_samples"] == 1
