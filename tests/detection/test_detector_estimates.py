"""`estimate_uncertainty` on torchvision's detectors and on DETR."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from detectors import (
    ARCHITECTURES,
    HEAD_LAYERS,
    assert_equals_naive,
    build_detr,
    build_torchvision_detector,
    collate_lists,
    collate_padded,
    make_loader,
    make_samples,
)
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.models.detection import MaskRCNN
from torchvision.ops import MultiScaleRoIAlign, box_convert

from lightning_mcdu import MCDropoutError, MCDropoutUncertainty, estimate_uncertainty
from lightning_mcdu.sampling.executors import registry
from lightning_mcdu.sampling.executors.loop import LoopExecutor

pytestmark = pytest.mark.filterwarnings("ignore:MC dropout found no stochastic layers")


def build_case(architecture, **options):
    if architecture == "DETR":
        return build_detr(**options), make_loader(collate_padded, count=3)
    return build_torchvision_detector(architecture, **options), make_loader(count=3)


def list_rows(record):
    return torch.column_stack([record["boxes"], record["scores"], record["labels"]]).tolist()


def decode_detr(output, height, width):
    processor = transformers.DetrImageProcessor()
    return processor.post_process_object_detection(output, 0.05, [(height, width)])[0]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "DETR"])
def test_boxes_equal_the_naive_merge_of_a_plain_loop(architecture, monkeypatch):
    model, loader = build_case(architecture)
    calls = []
    backbone = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    backbone.register_forward_hook(lambda *_: calls.append(None))
    result = estimate_uncertainty(model, loader, 6, add_dropout=0.2)
    assert {site.module for site in result.info.sites} == HEAD_LAYERS[architecture]
    assert result.info.task == "detection"
    call_counts = []
    for num_passes in (2, 12):
        calls.clear()
        estimate_uncertainty(model, loader, num_passes, add_dropout=0.2)
        call_counts.append(len(calls))
    assert call_counts[0] == call_counts[1]

    monkeypatch.setattr(registry, "EXECUTORS", [LoopExecutor])
    model, loader = build_case(architecture)
    outputs = []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    assert estimate_uncertainty(model, loader, 6, add_dropout=0.2).info.path == "loop"
    passes = [decode_detr(each, 32, 48) if architecture == "DETR" else each[0] for each in outputs[-6:]]
    assert_equals_naive(result.detections[2], list(map(list_rows, passes)))
    assert result.detections[2]["box_std"].max() > 0
    assert result.bald[2] == pytest.approx(result.detections[2]["bald"].mean())


@pytest.mark.parametrize("architecture", ["FCOS", "DETR"])
def test_a_detector_that_finds_nothing_misses_all_targets(architecture):
    model, loader = build_case(architecture, finds_nothing=True)
    result = estimate_uncertainty(model, loader, 3, add_dropout=0.2)
    assert {site.module for site in result.info.sites} == HEAD_LAYERS[architecture]
    assert result.detections[0]["boxes"].shape == (0, 4)
    assert (result.summary["num_missed"], result.summary["recall"]) == (3, 0)
    assert result.error.tolist() == [1, 0, 1]
    assert "accuracy" not in result.report().lower()


def test_boxes_of_a_padded_image_are_in_its_own_pixels():
    model, loader = build_case("DETR")
    batch = next(iter(loader))
    del batch["labels"]
    result = estimate_uncertainty(model, [batch], 2)
    expected = decode_detr(model.eval()(**{key: value[:1] for key, value in batch.items()}), 32, 32)
    assert_equals_naive(result.detections[0], [list_rows(expected)])
    assert result.tables["image_size"].tolist() == [[32, 32], [32, 40], [32, 48]]


def test_dropout_in_a_mask_rcnn_precedes_the_heads_of_the_boxes():
    parts = build_torchvision_detector("FasterRCNN")
    model = MaskRCNN(
        parts.backbone,
        3,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=parts.rpn.anchor_generator,
        box_roi_pool=parts.roi_heads.box_roi_pool,
        box_detections_per_img=3,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        mask_head=nn.Conv2d(32, 256, 1),
    )
    result = estimate_uncertainty(model, make_loader(count=1), 2, add_dropout=0.2)
    assert {site.module for site in result.info.sites} == HEAD_LAYERS["FasterRCNN"]


@pytest.fixture(scope="module")
def model():
    return build_torchvision_detector("RetinaNet", dropout=0.2)


@pytest.fixture(scope="module")
def expected(model):
    return estimate_uncertainty(model, make_loader(), 4)


def collate_columns(samples):
    images, targets = collate_lists(samples)
    return {"image": list(images)} | {key: [target[key] for target in targets] for key in ("boxes", "labels")}


def collate_xywh(samples):
    images, targets = collate_lists(samples)
    boxes = [box_convert(target["boxes"], "xyxy", "xywh") for target in targets]
    wrapped = [tv_tensors.BoundingBoxes(each, format="XYWH", canvas_size=(32, 48)) for each in boxes]
    return images, [target | {"boxes": each} for target, each in zip(targets, wrapped, strict=True)]


@pytest.mark.parametrize(
    "data",
    [
        make_loader(batch_size=1),
        make_loader(batch_size=2),
        make_loader(list, 2),
        make_loader(collate_columns),
        make_loader(collate_xywh),
        DataLoader(make_samples()),
        make_samples(),
    ],
    ids=["size 1", "size 2", "uncollated", "columns", "xywh", "default collation", "list of samples"],
)
def test_the_layout_of_the_batches_does_not_matter(model, expected, data):
    result = estimate_uncertainty(model, data, 4)
    torch.testing.assert_close(result.tables, expected.tables)
    torch.testing.assert_close(result.columns, expected.columns)


def test_images_without_targets_are_recognised(model, expected):
    result = estimate_uncertainty(model, DataLoader([image for image, _ in make_samples()], 2, collate_fn=list), 4)
    torch.testing.assert_close(result.bald, expected.bald)
    assert "num_missed" not in result.summary


@pytest.mark.parametrize(("reduction", "reduce"), [("max", torch.amax), ("sum", torch.sum)])
def test_an_image_score_follows_the_reduction(model, expected, reduction, reduce):
    result = estimate_uncertainty(model, make_loader(), 4, reduction=reduction)
    for column, field in (("bald", "bald"), ("predictive_entropy", "entropy")):
        values = torch.stack([reduce(boxes[field]) for boxes in expected.detections.values()])
        torch.testing.assert_close(result.columns[column], values)


class StoringDetector(nn.Module):
    """Passes its features through an attribute, and overwrites a module's output."""

    def __init__(self, stores):
        super().__init__()
        self.backbone = nn.Conv2d(3, 4, 32, 32)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        self.wrapper = nn.Sequential(self.backbone)
        self.stored = {}
        if stores:
            self.backbone.register_forward_hook(lambda _, __, output: self.stored.update(features=output))

    def forward(self, images):
        output = self.wrapper(images[0][None]).mul_(2)
        scores = self.head(self.stored.get("features", output).flatten(1))[:, 0].sigmoid()
        return [{"boxes": torch.tensor([[0.0, 0, 8, 8]]), "scores": scores[scores > 0], "labels": torch.ones(1)}]


@pytest.mark.parametrize("stores", [False, True])
def test_cached_calls_survive_side_effects(stores, monkeypatch):
    results = []
    for executors in (registry.EXECUTORS, [LoopExecutor]):
        monkeypatch.setattr(registry, "EXECUTORS", executors)
        torch.manual_seed(0)
        model = StoringDetector(stores)
        model(make_samples()[0][:1])
        results.append(estimate_uncertainty(model, make_loader(), 8))
    assert [result.info.path for result in results] == ["cached loop", "loop"]
    torch.testing.assert_close(results[0].tables, results[1].tables)


def make_output(scores):
    return [{"boxes": torch.tensor([[0.0, 0, 8, 8]]), "scores": scores.view(1), "labels": torch.ones(1)}]


def test_an_image_with_a_nan_score_is_left_out():
    def detect(_, batch):
        return make_output(torch.tensor(torch.nan if batch[0][0].shape[2] == 40 else 0.5))

    with pytest.warns(UserWarning, match="non-finite"):
        result = estimate_uncertainty(nn.Identity(), make_loader(), 2, forward_fn=detect)
    assert list(result.detections) == result.index.tolist() == [0, 2, 3]
    assert 1 not in result.detections


def test_a_model_with_a_logit_for_each_label_has_sigmoid_scores():
    model = nn.Identity()
    model.config = SimpleNamespace(num_labels=2)
    output = {"logits": torch.tensor([[[-1.0, 2.0]]]), "pred_boxes": torch.full((1, 1, 4), 0.5)}
    boxes = estimate_uncertainty(model, make_loader(count=1), 2, forward_fn=lambda *_: output).detections[0]
    assert list_rows(boxes) == [pytest.approx([8, 8, 24, 24, 0.880797, 1])]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"forward_fn": lambda *_: torch.rand(1, 6, 4)}, "Expected detections"),
        ({"forward_fn": lambda *_: make_output(torch.tensor(3.0))}, "must be probabilities"),
        ({"forward_fn": lambda *_: make_output(torch.tensor(0.5)) * 2}, "2 sets of detections"),
        ({"forward_fn": lambda *_: dict.fromkeys(["logits", "pred_boxes"], torch.rand(1, 6, 4))}, "background"),
        ({"target_fn": lambda batch: torch.ones(3)}, "`target_fn` must return"),
        ({"temperature": 2.0}, "do not apply"),
        ({"task": "detection", "acquisition": "batch_bald"}, "does not fit task='detection'"),
    ],
)
def test_invalid_input_is_refused(model, keywords, message):
    with pytest.raises(MCDropoutError, match=message):
        estimate_uncertainty(model, make_loader(), 2, **keywords)


def test_the_metric_names_the_interfaces_for_detection():
    with pytest.raises(MCDropoutError, match="estimate_uncertainty"):
        MCDropoutUncertainty("detection").update([make_output(torch.tensor(0.5))])
