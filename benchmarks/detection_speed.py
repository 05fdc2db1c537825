"""Time detection with ``add_dropout`` against a plain loop, and the share of the time that matching takes.

The detectors have ResNet-50 backbones and random weights, and report 100 boxes in each pass. The loop calls the model
once for each pass, with dropout before the same layers, and does not match the boxes. Its time is that of one pass,
multiplied by the number of passes. The package also makes a call with dropout off. The trials of
its first call are not timed.

    python -m benchmarks.detection_speed [name ...]

It needs torchvision and transformers.
"""

import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torchvision.models import detection

from benchmarks.timing import DEVICE, measure_seconds, print_table, read_clock
from lightning_mcdu import estimate_uncertainty
from lightning_mcdu.tasks.detection import _DetectionScorer

NUM_PASSES = 30
SIDE = 256
CLASS_COUNT = 20
RATE = 0.2
TRIAL_SIDE = 64
TARGET = {"boxes": torch.tensor([[8.0, 8.0, 56.0, 56.0]]), "labels": torch.tensor([1])}


def build_torchvision_detector(build, **options):
    model = build(weights_backbone=None, num_classes=CLASS_COUNT, min_size=SIDE, max_size=SIDE, **options)
    return model, [torch.rand(3, SIDE, SIDE, device=DEVICE)]


def build_detr():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=CLASS_COUNT, dropout=0.0, init_std=0.1)
    return transformers.DetrForObjectDetection(config), torch.rand(1, 3, SIDE, SIDE, device=DEVICE)


DENSE_OPTIONS = {"score_thresh": 0.0, "detections_per_img": 100, "topk_candidates": 200}
CASES = {
    "faster_rcnn": partial(
        build_torchvision_detector, detection.fasterrcnn_resnet50_fpn, box_score_thresh=0, rpn_post_nms_top_n_test=100
    ),
    "retinanet": partial(build_torchvision_detector, detection.retinanet_resnet50_fpn, **DENSE_OPTIONS),
    "fcos": partial(build_torchvision_detector, detection.fcos_resnet50_fpn, **DENSE_OPTIONS),
    "detr": build_detr,
}


@torch.no_grad()
def calibrate_batch_norms(model, images):
    """Give the backbone's activations the scale that they have in a trained model."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(images)
    model.eval()


def find_sites(score, model, images):
    """Run the trials of the first call, on a small image to save time."""
    transform = getattr(model, "transform", SimpleNamespace())
    transform.min_size = (TRIAL_SIDE,)
    small = torch.rand(1, 3, TRIAL_SIDE, TRIAL_SIDE, device=DEVICE)
    sites = score([(list(small) if isinstance(images, list) else small, [TARGET])], 2).info.sites
    transform.min_size = (SIDE,)
    return sites


def measure_case(name):
    torch.manual_seed(0)
    model, images = CASES[name]()
    calibrate_batch_norms(model.to(DEVICE), images)
    score = partial(estimate_uncertainty, model, add_dropout=RATE, progress=False)
    sites = find_sites(score, model, images)
    matchings = []

    def time_matching(scorer, row, passes):
        start = read_clock()
        columns = score_image(scorer, row, passes)
        matchings.append((read_clock() - start, (passes[..., 4] > 0).sum() / len(passes)))
        return columns

    score_image = _DetectionScorer._score_image
    with mock.patch.object(_DetectionScorer, "_score_image", time_matching):
        start = read_clock()
        result = score([(images, [TARGET])], NUM_PASSES)
        seconds = read_clock() - start
    ((matching_seconds, box_count),) = matchings
    for layer_name in {site.module for site in sites}:
        model.get_submodule(layer_name).register_forward_pre_hook(lambda _, args: F.dropout(args[0], RATE))
    with torch.no_grad():
        loop_seconds = NUM_PASSES * min(measure_seconds(partial(model, images)) for _ in range(3))
    times = f"{loop_seconds:.2f}", f"{seconds:.2f}", f"{loop_seconds / seconds:.1f}"
    box_counts = f"{box_count:.0f}, {len(result.detections[0]['scores'])}"
    return name, *times, box_counts, f"{matching_seconds / seconds:.1%}"


if __name__ == "__main__":
    headings = ["Detector", "Loop, s", "lightning_mcdu, s", "Speed-up", "Boxes a pass, merged", "Matching"]
    print_table(headings, map(measure_case, sys.argv[1:] or CASES))
