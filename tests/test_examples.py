"""The examples run, and their results support their descriptions."""

import csv
import json
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from detectors import build_detr
from PIL import Image

import lightning_mcdu
from lightning_mcdu import load_result

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _isolate_directory_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # seed_everything leaves its seed there
        yield


def load_example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def load_last_result(name):
    directories = Path("lightning_logs/version_0/mcdu", name).iterdir()
    return load_result(max(directories, key=lambda directory: int(directory.name.rpartition("=")[2])))


def is_png(name):
    return Path(name).read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def score_only_final_weights(monkeypatch):
    """For tests that read only the last result. Scoring does not change training, so that result is the same."""
    callback_type = lightning_mcdu.MCDropoutUncertaintyCallback

    def make_callback(*args, **settings):
        return callback_type(*args, **settings | {"every_n_epochs": 1000})

    monkeypatch.setattr(lightning_mcdu, "MCDropoutUncertaintyCallback", make_callback)


@pytest.mark.usefixtures("score_only_final_weights")
def test_digits_prints_the_findings_and_the_tensorboard_command(capsys):
    load_example("digits").main()
    printed, val, pool = capsys.readouterr().out, load_last_result("val"), load_last_result("pool")
    assert printed.startswith(val.findings())
    assert val.report().startswith(f"{val.findings()}\n\nAdvice")
    assert printed.rstrip().endswith("tensorboard --logdir lightning_logs")
    assert list(Path("lightning_logs/version_0").glob("events.out.tfevents.*"))
    assert val.summary["accuracy"] > 0.9
    assert val.summary["entropy_incorrect"] > 2 * val.summary["entropy_correct"]
    noise = load_last_result("noise")
    assert noise.summary["ood_auroc"] > 0.8
    assert 1 - noise.summary["novelty_auroc"] < (1 - noise.summary["dropout_off_ood_auroc"]) / 4
    assert val.summary["error_prob_auroc"] > val.summary["dropout_off_error_auroc"]
    assert len(pool.picks) == 10
    assert pool.bald[pool.rows(pool.picks)].mean() > 2 * pool.bald.mean()


def test_entropy_rises_in_every_scenario_and_bald_only_where_passes_flip(capsys):
    load_example("entropy_vs_bald").main()
    entropies, balds = zip(*re.findall(r"entropy up to (\S+), BALD up to (\S+)", capsys.readouterr().out), strict=True)
    assert list(map(float, entropies)) == pytest.approx([0.6931] * 3, abs=1e-3)
    assert list(map(float, balds)) == pytest.approx([0, 0, 0.6931], abs=0.01)
    assert is_png("entropy_vs_bald.png")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_three_clusters_has_high_uncertainty_on_the_band_and_on_errors(seed):
    results = load_example("three_clusters").train_and_score(seed)
    cores, band, val = (results[name].summary for name in ("cores", "band", "val"))
    assert band["bald"] > 4 * cores["bald"]
    assert val["entropy_incorrect"] > 5 * val["entropy_correct"]


def test_three_clusters_prints_three_reports(capsys):
    load_example("three_clusters").main()
    printed = capsys.readouterr().out
    for name, size in {"cores": 36, "band": 24, "val": 96}.items():
        result = load_last_result(name)
        assert (len(result), result.info.num_passes) == (size, 40)
        assert result.report() in printed


def test_active_learning_beats_random_picks_and_never_picks_twice(capsys):
    load_example("active_learning").main(seeds=1, rounds=6)
    default, random = (list(map(float, re.findall(r"(\S+)%", row))) for row in capsys.readouterr().out.split("\n")[1:3])
    assert default[0] == random[0]
    assert sum(default[-3:]) > sum(random[-3:])
    assert is_png("active_learning.png")

    picked = []
    for directory in Path("mcdu/pool").iterdir():
        if load_result(directory).info.acquisition != "random":
            picked += [int(row["index"]) for row in csv.DictReader((directory / "picks.csv").read_text().splitlines())]
    assert len(set(picked) - set(range(20))) == len(picked) == 6 * 20


@pytest.mark.usefixtures("score_only_final_weights")
def test_segmentation_is_uncertain_on_errors_and_on_intermediate_shapes():
    load_example("segmentation").main(samples=256, epochs=8)
    val, rounded = load_last_result("val"), load_last_result("rounded")
    assert val.summary["accuracy"] > 0.95
    assert val.summary["entropy_incorrect"] > 5 * val.summary["entropy_correct"]
    assert rounded.summary["bald"] > val.summary["bald"]
    on_shape, epistemic = rounded.gallery["pred"] > 0, rounded.gallery["epistemic"].float()
    assert epistemic[on_shape].mean() > 10 * epistemic[~on_shape].mean()
    assert is_png("segmentation.png")


@pytest.mark.usefixtures("score_only_final_weights")
def test_the_epistemic_band_widens_on_both_sides_of_the_data():
    regression = load_example("regression")
    regression.main(epochs=30)
    x, grid = regression.GRID, load_last_result("grid")
    epistemic_std, inside = grid.epistemic_variance.sqrt(), x.abs() <= regression.DATA_LIMIT
    assert epistemic_std[x < -4].mean() > 2.5 * epistemic_std[inside].mean()
    assert epistemic_std[x > 4].mean() > 2.5 * epistemic_std[inside].mean()
    torch.testing.assert_close(grid.aleatoric_variance.sqrt()[inside], 0.2 + 0.075 * x[inside], atol=0.1, rtol=0)
    assert load_last_result("val").summary["coverage_95"] == pytest.approx(0.95, abs=0.05)
    assert is_png("regression.png")


def test_detection_writes_the_boxes_of_a_detr(tmp_path, capsys):
    """With a small untrained DETR, saved where the model's name is read as a local path."""
    script = load_example("detection")
    build_detr(dropout=0.1).save_pretrained(tmp_path / script.MODEL)
    transformers.DetrImageProcessor().save_pretrained(tmp_path / script.MODEL)
    for width in (40, 48):
        Image.effect_noise((width, 32), 64).save(f"{width}.png")

    script.main(["40.png", "48.png"])
    images = json.loads(Path("detection_export/picks.coco.json").read_text())["images"]
    assert {image["file_name"]: image["width"] for image in images} == {"40.png": 40, "48.png": 48}
    assert "BALD" in capsys.readouterr().out
    assert is_png("detection.png")


def test_a_hugging_face_classifier_needs_no_adapter(tmp_path, capsys):
    """With a small untrained DistilBERT, saved where the model's name is read as a local path."""
    script = load_example("huggingface")
    words = sorted({word for text, _ in script.REVIEWS for word in re.findall(r"\w+|\S", text.lower())})
    directory = tmp_path / script.MODEL
    config = transformers.DistilBertConfig(vocab_size=5 + len(words), dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))

    script.main()
    result = load_last_result("val")
    assert result.target.tolist() == [label for _, label in script.REVIEWS]
    assert len(result.info.sites) == 4  # embeddings, attention, feed-forward and head
    assert capsys.readouterr().out.rstrip().endswith(script.REVIEWS[result.queue[-1]][0])
