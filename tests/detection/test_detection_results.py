"""A detector's reports, pictures, exports, history and picks."""

import json
from pathlib import Path

import pytest
import torch
from detectors import DetectorModule, build_torchvision_detector, make_loader, make_trainer
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.patches import Rectangle
from pycocotools.coco import COCO
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_mcdu import MCDropoutError, MCDropoutUncertaintyCallback, estimate_uncertainty, load_history, load_result


class GridDetector(nn.Module):
    """Reports 40 separate boxes. Each has a logit, and a scale for the dropout noise that is added to it."""

    def __init__(self, logits, noise_scales):
        super().__init__()
        corners = 10.0 * torch.cartesian_prod(torch.arange(8), torch.arange(5))
        self.boxes = torch.cat([corners, corners + 8], 1)
        self.logits = nn.Parameter(logits)
        self.noise_scales = noise_scales
        self.dropout = nn.Dropout()

    def forward(self, images):
        noise = self.dropout(torch.ones(1, 40))[0] - 1
        scores = (self.logits + self.noise_scales * noise).sigmoid()
        return [{"boxes": self.boxes, "scores": scores, "labels": torch.ones(40, dtype=torch.long)}]


IS_FALSE = torch.arange(40) >= 20
UNRELATED = 1 + (torch.arange(40) % 20) / 10


def score_grid(logits, noise_scales, **keywords):
    """The first 20 boxes are targets, and there is one more target."""
    model = GridDetector(logits, noise_scales)
    target = {"boxes": torch.cat([model.boxes[:20], torch.tensor([[0.0, 50, 80, 60]])]), "labels": torch.ones(21)}
    return estimate_uncertainty(model, [([torch.rand(3, 60, 80)], [target])], 8, **keywords)


@pytest.mark.parametrize(
    ("logits", "noise_scales", "verdict"),
    [
        (UNRELATED, 0.1 + 2 * IS_FALSE, "finds false positives BETTER"),
        (UNRELATED - 0.9 * IS_FALSE, torch.full((40,), 0.01), "is not shown to find false positives better"),
        (5 - 2.5 * IS_FALSE, 4.0 * (UNRELATED < 2) * ~IS_FALSE + 0.01 * (UNRELATED > 1.5), "positives WORSE"),
    ],
)
def test_the_verdict_compares_with_the_score_without_dropout(logits, noise_scales, verdict):
    result = score_grid(logits, noise_scales)
    summary = result.summary
    assert verdict in " ".join(result.report().split())
    assert (summary["num_true_positives"], summary["num_false_positives"], summary["num_missed"]) == (20, 20, 1)
    assert (summary["precision"], summary["recall"]) == (0.5, 20 / 21)
    assert result.error.item() == pytest.approx(21 / 41)
    boxes = result.detections[0]
    is_false = boxes["boxes"][:, 0] >= 40
    assert summary["false_positive_auroc"] == pytest.approx(roc_auc_score(is_false, boxes["bald"]))
    assert summary["dropout_off_false_positive_auroc"] == pytest.approx(roc_auc_score(IS_FALSE, -logits))
    assert summary["bald_false_positive"] == pytest.approx(boxes["bald"][is_false].mean())


def test_the_gallery_outlines_each_box_in_the_colour_of_its_bald():
    logits = torch.full((40,), -9.0).index_fill(0, torch.tensor([0, 39]), 3)
    figure = score_grid(logits, 2.5 * (torch.arange(40) == 39)).plot()
    axes = figure.axes[-1]
    certain, uncertain = (each for each in axes.get_children() if type(each) is Rectangle and not each.get_fill())
    pixels_per_unit = certain.get_width() / 8
    assert uncertain.get_x() - certain.get_x() == pytest.approx(70 * pixels_per_unit, rel=1e-3)
    assert uncertain.get_y() - certain.get_y() == pytest.approx(40 * pixels_per_unit, rel=1e-2)
    assert uncertain.get_edgecolor()[0] > certain.get_edgecolor()[0] + 0.3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    callback = MCDropoutUncertaintyCallback(
        4,
        add_dropout=0.2,
        pool=make_loader(count=6),
        probes={"other": make_loader(count=2)},
        num_picks=3,
        class_names=["background", "cat", 'a "dog"'],
        id_fn=lambda batch: [f"{float(image.sum()):.0f}.png" for image in batch[0]],
    )
    trainer = make_trainer(directory, callback, max_epochs=2, logger=TensorBoardLogger(directory))
    trainer.fit(DetectorModule(build_torchvision_detector("RetinaNet")), make_loader(), make_loader())
    return callback.results, Path(trainer.log_dir)


def test_exports_load_whole(run):
    results, directory = run
    for name, result in results.items():
        loaded = load_result(directory / f"mcdu/{name}/epoch=1-step=4")
        assert loaded == result
        assert len(loaded.detections[1]["scores"])
        torch.testing.assert_close(dict(loaded.detections), dict(result.detections), rtol=0, atol=0)
        assert loaded.report() == result.report()


def test_the_default_picks_have_the_highest_total_entropy(run):
    pool = run[0]["pool"]
    totals = torch.stack([boxes["entropy"].sum() for boxes in pool.detections.values()])
    assert pool.picks.tolist() == totals.argsort(descending=True)[:3].tolist()
    assert (pool.info.acquisition, pool.info.gallery_ranking) == ("total_entropy", "picks")


def test_pycocotools_reads_the_picks(run):
    pool = run[0]["pool"]
    path = run[1] / "mcdu/pool/epoch=1-step=4/picks.coco.json"
    coco = COCO(path)
    assert [image["id"] for image in json.loads(path.read_text())["images"]] == pool.picks.tolist()
    assert [category["name"] for category in coco.loadCats([1, 2])] == ["cat", 'a "dog"']
    assert len(coco.anns) == pool.num_boxes[pool.picks].sum() > 0
    for index in pool.picks.tolist():
        assert coco.imgs[index] == {"id": index, "file_name": pool.id[index], "height": 32, "width": 32 + index % 3 * 8}
        boxes = pool.detections[index]
        for row, annotation in enumerate(coco.imgToAnns[index]):
            left, top, width, height = annotation["bbox"]
            assert [left, top, left + width, top + height] == pytest.approx(boxes["boxes"][row].tolist(), abs=1e-3)
            assert annotation["category_id"] == boxes["labels"][row]


def test_the_history_and_tensorboard_have_each_validation(run):
    results, directory = run
    history = load_history(directory / "mcdu/val")
    assert history.bald.shape == (2, 5)
    torch.testing.assert_close(history.num_missed[1], results["val"].num_missed, check_dtype=False)
    assert history.suspects(1).item() == history.error.mean(0).argmax()
    events = EventAccumulator(str(directory), {"histograms": 0}).Reload()
    assert [each.value for each in events.Scalars("mcdu/val/num_missed")][1] == results["val"].summary["num_missed"]
    assert len([tag for tag in events.Tags()["histograms"] if tag.startswith("mcdu/val")]) == 4
    assert any("gallery" in tag for tag in events.Tags()["images"])


@pytest.mark.parametrize(
    "keywords",
    [
        {"acquisition": "coverage", "labelled": make_loader(count=2)},
        {"acquisition": "total_entropy", "adaptive": True, "num_passes": 30, "top_k": 0, "num_picks": 1},
    ],
    ids=["coverage", "adaptive"],
)
def test_other_ways_to_pick_keep_boxes_and_scores_consistent(keywords):
    model = build_torchvision_detector("FasterRCNN")
    result = estimate_uncertainty(model, make_loader(count=14), add_dropout=0.2, **{"num_passes": 2} | keywords)
    assert result.info.adaptive == ("adaptive" in keywords)
    assert result.info.acquisition == keywords["acquisition"]
    assert len(result.picks)
    torch.testing.assert_close(result.bald, torch.stack([boxes["bald"].mean() for boxes in result.detections.values()]))


def test_the_rule_for_detectors_refuses_a_classifier():
    with pytest.raises(MCDropoutError, match="does not fit"):
        estimate_uncertainty(nn.Linear(4, 3), torch.rand(5, 4), acquisition="total_entropy")
