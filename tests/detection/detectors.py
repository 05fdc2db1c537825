"""Tiny detectors with random weights, their data, and a naive implementation of the merged boxes."""

import math
import statistics

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from lightning_mcdu import MCDropoutUncertaintyCallback

ARCHITECTURES = ["FasterRCNN", "RetinaNet", "FCOS"]
HEAD_LAYERS = {
    "FasterRCNN": {"roi_heads.box_predictor.cls_score", "roi_heads.box_predictor.bbox_pred"},
    "RetinaNet": {"head.classification_head.cls_logits", "head.regression_head.bbox_reg"},
    "FCOS": {
        "head.classification_head.cls_logits",
        "head.regression_head.bbox_reg",
        "head.regression_head.bbox_ctrness",
    },
    "DETR": {"class_labels_classifier", "bbox_predictor.layers.2"},
}


def build_torchvision_detector(architecture, dropout=0.0, finds_nothing=False):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
    if dropout:
        backbone.append(nn.Dropout(dropout))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    threshold = 1.0 if finds_nothing else 0.05
    sizes = {"min_size": 32, "max_size": 48}
    if architecture == "FasterRCNN":
        return detection.FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(128, 16),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
            box_score_thresh=threshold,
            box_batch_size_per_image=4,
            **sizes,
        )
    model = getattr(detection, architecture)(backbone, 3, anchor_generator=anchors, score_thresh=threshold, **sizes)
    for head in model.head.children():
        head.conv = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(inplace=True))
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.3)
    nn.init.constant_(model.head.classification_head.cls_logits.bias, -1)
    nn.init.constant_(model.head.regression_head.bbox_reg.bias, 0.5 if architecture == "FCOS" else 0)
    return model


def build_detr(dropout=0.0, finds_nothing=False):
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    layers = {f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in _DETR_SIZES.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=6, num_labels=3, dropout=dropout, init_std=0.5, **layers
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():
        model.class_labels_classifier.bias[-1] = 100 if finds_nothing else -1
    return model


_DETR_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def make_samples(count=5):
    """Return images of several sizes, with 0, 1 or 2 boxes."""
    generator = torch.Generator().manual_seed(1)
    boxes = torch.tensor([[0.0, 0.0, 16.0, 16.0], [8.0, 8.0, 24.0, 24.0]])
    return [
        (
            torch.rand(3, 32, 32 + 8 * (index % 3), generator=generator),
            {"boxes": boxes[: (index + 2) % 3], "labels": torch.tensor([1, 2])[: (index + 2) % 3]},
        )
        for index in range(count)
    ]


def collate_lists(samples):
    return tuple(zip(*samples, strict=True))


def collate_padded(samples):
    """Collate as Hugging Face's image processor does."""
    width = max(image.shape[2] for image, _ in samples)
    batch = {"pixel_values": [], "pixel_mask": [], "labels": []}
    for image, target in samples:
        padding = 0, width - image.shape[2]
        batch["pixel_values"].append(nn.functional.pad(image, padding))
        batch["pixel_mask"].append(nn.functional.pad(torch.ones(image.shape[1:], dtype=torch.long), padding))
        corners = target["boxes"].view(-1, 2, 2) / torch.tensor([image.shape[2], image.shape[1]])
        boxes = torch.cat([corners.mean(1), corners[:, 1] - corners[:, 0]], 1)
        batch["labels"].append({"class_labels": target["labels"], "boxes": boxes})
    return batch | {key: torch.stack(batch[key]) for key in ("pixel_values", "pixel_mask")}


def make_loader(collate_fn=collate_lists, batch_size=3, count=5):
    return DataLoader(make_samples(count), batch_size, collate_fn=collate_fn)


class DetectorModule(LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        if isinstance(batch, dict):
            return self.net(**batch).loss
        return sum(self.net(*batch).values())

    def validation_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def make_trainer(directory, *callbacks, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0, "max_epochs": 1}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(default_root_dir=directory, callbacks=list(callbacks), **defaults | quiet | options)


def validate(module, loader, directory, **keywords):
    callback = MCDropoutUncertaintyCallback(**{"num_passes": 4} | keywords)
    make_trainer(directory, callback).validate(module, loader, verbose=False)
    return callback.results


def compute_naive_iou(first, second):
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


def merge_naively(passes):
    """Merge lists of ``(x1, y1, x2, y2, score, label)``, one for each pass, in plain Python."""

    def compute_overlap(first, second):
        return compute_naive_iou(first, second) if first[5] == second[5] else 0.0

    def compute_entropy(probability):
        return -sum(p * math.log(p) for p in (probability, 1 - probability) if p > 0)

    pending = [(*row, number) for number, rows in enumerate(passes) for row in rows if row[4] > 0]
    pending.sort(key=lambda box: -box[4])
    groups = []
    while pending:
        seeds = []
        for box in pending:
            if all(compute_overlap(box, seed) <= 0.5 for seed in seeds):
                seeds.append(box)
        members = [{seed[6]: seed} for seed in seeds]
        for box in (box for box in pending if not any(box is seed for seed in seeds)):
            seed, group = max(zip(seeds, members, strict=True), key=lambda pair: compute_overlap(box, pair[0]))
            rival = group.get(box[6])
            if rival is None or (rival is not seed and compute_overlap(box, seed) > compute_overlap(rival, seed)):
                group[box[6]] = box
        groups += members
        taken = {id(box) for group in members for box in group.values()}
        pending = [box for box in pending if id(box) not in taken]

    merged = []
    for group in groups:
        scores = [group[number][4] if number in group else 0.0 for number in range(len(passes))]
        coordinates = list(zip(*group.values(), strict=True))
        merged.append(
            {
                "boxes": [statistics.fmean(values) for values in coordinates[:4]],
                "box_std": [statistics.pstdev(values) for values in coordinates[:4]],
                "scores": statistics.fmean(scores),
                "labels": coordinates[5][0],
                "bald": compute_entropy(statistics.fmean(scores)) - statistics.fmean(map(compute_entropy, scores)),
            }
        )
    return sorted(merged, key=lambda box: -box["scores"])


def assert_equals_naive(boxes, passes):
    expected = merge_naively(passes)
    assert len(boxes["scores"]) == len(expected)
    for name in ("boxes", "box_std", "scores", "labels", "bald"):
        values = torch.tensor([box[name] for box in expected]).reshape(boxes[name].shape)
        torch.testing.assert_close(boxes[name].float(), values.float(), atol=1e-4, rtol=1e-4, msg=name)
