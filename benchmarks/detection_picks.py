"""Labelled images needed for the same mAP as random picks, on Fashion-MNIST items that are pasted on canvases.

A canvas has 0 to 4 items, whose class frequencies fall as 1 / rank. The detector is a dense head with dropout on
frozen ResNet-18 features. Each round trains it anew, scores a random part of the pool, and labels the picks.

    python -m benchmarks.detection_picks --select    # compares the rules, on seeds 0 to 2
    python -m benchmarks.detection_picks             # measures the default rule, on seeds 10 to 17

It needs timm, pycocotools and Debian's dataset-fashion-mnist, and downloads timm/resnet18.a1_in1k.
"""

import argparse
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.image_sets import load_fashion_mnist
from benchmarks.timing import print_table
from lightning_mcdu import estimate_uncertainty
from lightning_mcdu.functional.boxes import match_boxes

SIDE = 96
GRID = 6
CLASS_COUNT = 10
POOL_SIZE = 2000
TEST_SIZE = 600
CANDIDATE_COUNT = 300  # images of the pool that a round scores
LABEL_COUNTS = list(range(40, 201, 40))
NUM_PASSES = 10
CACHE_PATH = Path(gettempdir()) / "lightning_mcdu_detection_features.pt"


def paste_items(split, count, seed):
    """Return canvases and their targets. Each item has a quadrant of its own."""
    items, labels = load_fashion_mnist(split)
    generator = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, CLASS_COUNT + 1)
    weights = frequencies[labels] / frequencies[labels].sum()
    rows = iter(generator.choice(len(items), 4 * count, p=weights))
    canvases = torch.zeros(count, 1, SIDE, SIDE)
    targets = []
    for canvas in canvases:
        boxes = []
        classes = []
        for quadrant in generator.permutation(4)[: generator.integers(5)]:
            row = next(rows)
            size = int(generator.integers(28, 45))
            top, left = (SIDE // 2 * half + int(generator.integers(SIDE // 2 - size)) for half in divmod(quadrant, 2))
            canvas[:, top : top + size, left : left + size] = F.interpolate(items[row][None], size, mode="bilinear")[0]
            boxes.append([left, top, left + size, top + size])
            classes.append(labels[row])
        targets.append({"boxes": torch.tensor(boxes).float().view(-1, 4), "labels": torch.tensor(classes).long()})
    return canvases, targets


@torch.no_grad()
def load_features():
    """Return the features ``[images, 256, GRID, GRID]`` and the targets of the pool, and those of the test set."""
    if not CACHE_PATH.exists():
        import timm

        backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[3]).eval()
        sets = []
        for split, count, seed in (("train", POOL_SIZE, 0), ("test", TEST_SIZE, 1)):
            canvases, targets = paste_items(split, count, seed)
            parts = [backbone((part.expand(-1, 3, -1, -1) - 0.45) / 0.225)[0] for part in canvases.split(50)]
            sets.append((torch.cat(parts), targets))
        std, mean = torch.std_mean(sets[0][0], (0, 2, 3), keepdim=True)
        torch.save([((features - mean) / (std + 1e-3), targets) for features, targets in sets], CACHE_PATH)
    return torch.load(CACHE_PATH)


class DenseDetector(nn.Module):
    """Predicts a class or background, and a square box, for each cell. A box must outscore those of its neighbours."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(256, 96), nn.ReLU(), nn.Dropout(0.3))
        self.classes = nn.Linear(96, CLASS_COUNT + 1)
        self.geometry = nn.Linear(96, 3)  # the centre's offset in its cell, and the size, in cells

    def predict_cells(self, features):
        hidden = self.hidden(features.flatten(2).transpose(1, 2))
        return self.classes(hidden), self.geometry(hidden)

    def forward(self, features):
        logits, geometry = self.predict_cells(features)
        scores, labels = logits.softmax(2)[..., :-1].max(2)
        peaks = F.max_pool2d(scores.view(-1, 1, GRID, GRID), 3, 1, 1).flatten(1)
        scores = scores * (scores == peaks) * (scores > 0.05)
        centres = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)).flip(1) + 0.5 + geometry[..., :2]
        half_sizes = (geometry[..., 2:] + 2.25) / 2
        boxes = torch.cat([centres - half_sizes, centres + half_sizes], 2) * (SIDE / GRID)
        return [{"boxes": boxes[row], "scores": scores[row], "labels": labels[row]} for row in range(len(boxes))]


def encode_targets(targets):
    """Return the class ``[images, cells]`` and the geometry ``[images, cells, 3]`` for ``predict_cells``."""
    classes = torch.full((len(targets), GRID * GRID), CLASS_COUNT)
    geometry = torch.zeros(len(targets), GRID * GRID, 3)
    for row, target in enumerate(targets):
        boxes = target["boxes"] * (GRID / SIDE)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        cells = centres[:, 1].long() * GRID + centres[:, 0].long()
        classes[row, cells] = target["labels"]
        geometry[row, cells] = torch.column_stack([centres.frac() - 0.5, boxes[:, 2] - boxes[:, 0] - 2.25])
    return classes, geometry


def train_detector(features, classes, geometry, seed, step_count=150):
    torch.manual_seed(seed)
    model = DenseDetector()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)
    for rows in torch.randint(len(features), (step_count, 16)):
        logits, predicted = model.predict_cells(features[rows])
        is_object = classes[rows] < CLASS_COUNT
        box_loss = (predicted - geometry[rows]).square()[is_object].sum() / is_object.numel()
        optimizer.zero_grad()
        (F.cross_entropy(logits.transpose(1, 2), classes[rows]) + box_loss).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def detect_objects(model, features):
    outputs = model.eval()(features)
    orders = (each["scores"].argsort(descending=True)[: each["scores"].count_nonzero()] for each in outputs)
    return [{key: values[order] for key, values in each.items()} for each, order in zip(outputs, orders, strict=True)]


def compute_map(detections, targets):
    """Return COCO's mAP at an IoU of 0.5. ``check_map`` compares it with torchmetrics', which is much slower."""
    pairs = zip(detections, targets, strict=True)
    is_true = torch.cat([match_boxes(d["boxes"], d["labels"], t["boxes"], t["labels"]) >= 0 for d, t in pairs])
    order = torch.cat([each["scores"] for each in detections]).argsort(descending=True, stable=True)
    labels = torch.cat([each["labels"] for each in detections])[order]
    precisions = []
    for label, target_count in enumerate(torch.cat([each["labels"] for each in targets]).bincount().tolist()):
        hits = is_true[order][labels == label].numpy().cumsum()
        envelope = np.maximum.accumulate(np.append(hits / np.arange(1, len(hits) + 1), 0)[::-1])[::-1]
        precisions.append(envelope[np.searchsorted(hits / target_count, np.linspace(0, 1, 101))].mean())
    return float(np.mean(precisions))


def check_map(detections, targets):
    from torchmetrics.detection import MeanAveragePrecision

    expected = float(MeanAveragePrecision(iou_thresholds=[0.5])(detections, targets)["map"])
    assert abs(compute_map(detections, targets) - expected) < 1e-3


RULES = {  # the keywords of `estimate_uncertainty`
    "bald": {"acquisition": "bald"},
    "bald, summed": {"acquisition": "bald", "reduction": "sum"},
    "entropy": {"acquisition": "entropy"},
    "total_entropy": {"acquisition": "total_entropy"},
    "coverage": {"acquisition": "coverage"},
}


def pick_images(rule, model, features, labelled, candidates, count):
    """Return ``count`` of ``candidates``, which are in random order."""
    if rule == "random":
        return candidates[:count]
    if rule == "least confidence":  # of an image's least certain box, among those that the detector reports
        scores = [each["scores"] for each in detect_objects(model, features[candidates])]
        confidence = torch.stack([torch.cat([each[each >= 0.5], torch.ones(1)]).min() for each in scores])
        return candidates[confidence.argsort(stable=True)[:count]]
    keywords = {"labelled": features[labelled], "num_picks": count, "top_k": 0, "progress": False, **RULES[rule]}
    return candidates[estimate_uncertainty(model, features[candidates], NUM_PASSES, **keywords).picks]


def run_rounds(rule, seed, pool, test):
    """Return the mAP, and the number of labelled boxes, at each of ``LABEL_COUNTS``."""
    features, classes, geometry = pool
    generator = torch.Generator().manual_seed(seed)
    labelled = torch.randperm(POOL_SIZE, generator=generator)[: LABEL_COUNTS[0]]
    curve = []
    for label_count, next_count in zip(LABEL_COUNTS, [*LABEL_COUNTS[1:], None], strict=True):
        model = train_detector(features[labelled], classes[labelled], geometry[labelled], seed)
        curve.append([compute_map(detect_objects(model, test[0]), test[1]), (classes[labelled] < CLASS_COUNT).sum()])
        if next_count:
            order = torch.randperm(POOL_SIZE, generator=generator)
            candidates = order[~torch.isin(order, labelled)][:CANDIDATE_COUNT]
            picks = pick_images(rule, model, features, labelled, candidates, next_count - label_count)
            labelled = torch.cat([labelled, picks])
    return np.array(curve)


def find_label_counts(curve, level):
    """Return the numbers of images and of boxes at which ``curve`` first reaches the mAP ``level``."""
    reached = np.flatnonzero(curve[:, 0] >= level)[0]
    rows = slice(max(reached - 1, 0), reached + 1)
    return np.array([np.interp(level, curve[rows, 0], counts[rows]) for counts in (LABEL_COUNTS, curve[:, 1])])


def format_ratios(curve, baseline):
    """Return the images and the boxes that ``curve`` needs for the final mAP of ``baseline``, over its own."""
    level = baseline[-1, 0]
    if curve[:, 0].max() < level:
        return "over 1", "-"
    return [f"{ratio:.2f}" for ratio in find_label_counts(curve, level) / find_label_counts(baseline, level)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--select", action="store_true")
    is_selection = parser.parse_args().select
    torch.set_num_threads(1)
    (features, targets), test = load_features()
    pool = features, *encode_targets(targets)
    check_map(detect_objects(train_detector(*pool, seed=0), test[0]), test[1])
    rules = ["random", *RULES] if is_selection else ["random", "least confidence", "total_entropy"]
    seeds = range(3) if is_selection else range(10, 18)
    curves = {}
    rows = []
    for rule in rules:
        runs = np.stack([run_rounds(rule, seed, pool, test) for seed in seeds])
        curve = curves[rule] = runs.mean(0)
        mean_maps = runs[:, 1:, 0].mean(1)
        mean_map = f"{mean_maps.mean():.3f} ± {mean_maps.std(ddof=1) / len(seeds) ** 0.5:.3f}"
        rows.append([rule, mean_map, f"{curve[-1, 0]:.3f}", *format_ratios(curve, curves["random"])])
        print(rows[-1], curve[:, 0].round(3), flush=True)
    print_table(
        ["Rule", "Mean mAP over the rounds", "Final mAP", "Images, over random's", "Boxes, over random's"], rows
    )
    if not is_selection:
        print("Images and boxes, over those of least confidence:", *format_ratios(curve, curves["least confidence"]))


if __name__ == "__main__":
    main()
