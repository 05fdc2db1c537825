"""The example labels a directory of images in two rounds. A small backbone replaces the pretrained one."""

import csv
import runpy
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "label_a_folder.py"


def create_small_backbone(*_, **__):
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone.num_features = 3
    return backbone


def test_the_second_round_suggests_the_classes_labelled_in_the_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", create_small_backbone)
    rng = np.random.default_rng(0)
    for colour in ("red", "blue"):
        Path("images", colour).mkdir(parents=True)
        for number in range(30):
            pixel = np.array([200, 0, 0] if colour == "red" else [0, 0, 200]) + rng.integers(50, size=3)
            Image.new("RGB", (8, 8), tuple(pixel.tolist())).save(f"images/{colour}/{number}.png")
    main = runpy.run_path(str(EXAMPLE))["main"]

    def run_round(sheet):
        main("images", "labels", "red", "blue")
        with open(sheet, encoding="utf-8-sig") as file:
            rows = [(row["id"], row["id"].split("/")[0], row["suggestion"]) for row in csv.DictReader(file)]
        Path(sheet).write_text("id,label,suggestion\n" + "\n".join(map(",".join, rows)))
        return rows

    assert len(run_round("labels/round-001.csv")) == 50
    assert [label == suggestion for _, label, suggestion in run_round("labels/round-002.csv")] == [True] * 10
    assert "50 labelled, 0 skipped, 10 unlabelled" in capsys.readouterr().out
