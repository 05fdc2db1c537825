"""Matching of one image's boxes: across stochastic passes, and against targets.

Boxes are ``(x1, y1, x2, y2)``. A table of detections has the rows ``(x1, y1, x2, y2, score, label)``, and a row whose
score is 0 is padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor
lazy from torchvision.ops import batched_nms, box_area, box_iou

from lightning_mcdu.functional.decomposition import compute_mutual_information, entropy

IOU_THRESHOLD = 0.5
_CHUNK_SIZE = 256  # rows of one IoU matrix, so that it fits in the processor's cache


class MergedBoxes(NamedTuple):
    """One image's boxes, merged over the passes and in descending order of score. Fields are ``[boxes, ...]``."""

    boxes: Tensor  # the mean over the passes that have the box
    scores: Tensor  # the mean over all passes; one that lacks the box counts as 0
    labels: Tensor
    box_std: Tensor  # the standard deviation of each coordinate, over the passes that have the box
    entropy: Tensor  # of the mean score, as the probability of the label against background
    bald: Tensor


def merge_boxes(passes: Tensor) -> MergedBoxes:
    """Match one image's detections across the passes, and average each group.

    Args:
        passes: ``[passes, rows, 6]``, a table of detections for each pass.

    Example:
        >>> found, missed = [[0, 0, 8, 8, 1.0, 3]], [[0, 0, 0, 0, 0.0, 0]]
        >>> merged = merge_boxes(torch.tensor([found, missed]))
        >>> merged.scores, merged.labels, merged.bald
        (tensor([0.5000]), tensor([3]), tensor([0.6931]))
    """
    pass_index, rows = (passes[..., 4] > 0).nonzero(as_tuple=True)
    detections = passes[pass_index, rows]
    groups, seeds = _group_boxes(detections, pass_index, len(passes))
    aligned = passes.new_zeros(len(passes), len(seeds), 5, dtype=torch.float64)
    aligned[pass_index, groups] = detections[:, :5].double()
    coordinates, scores = aligned[..., :4], aligned[..., 4]

    weights = (scores > 0).double()[..., None]
    weights /= weights.sum(0)
    boxes = (coordinates * weights).sum(0)
    box_std = ((coordinates - boxes).square() * weights).sum(0).sqrt()
    probs = torch.stack([scores, 1 - scores])
    total, bald = compute_mutual_information(probs.mean(1), entropy(probs, 0).mean(0), 0)
    mean_scores = scores.mean(0).float()
    merged = boxes.float(), mean_scores, detections[seeds, 5].long(), box_std.float(), total.float(), bald.float()
    order = mean_scores.argsort(descending=True, stable=True)
    return MergedBoxes(*(field[order] for field in merged))


def _group_boxes(detections: Tensor, pass_index: Tensor, pass_count: int) -> tuple[Tensor, Tensor]:
    """Return the group of each detection, and the row of each group's seed.

    The seeds are the boxes that survive non-maximum suppression. Each box is a candidate for the seed of its label
    that it overlaps most, and a seed takes its best candidate from each pass. This repeats on the remaining boxes.
    """
    groups = torch.empty_like(pass_index)
    all_seeds = pass_index[:0]
    pending = detections[:, 4].argsort(descending=True, stable=True)
    while len(pending):
        boxes, labels = detections[pending, :4], detections[pending, 5]
        ranks = torch.arange(len(pending), device=pending.device)
        # `batched_nms` separates the labels by offsets, which needs non-negative coordinates and costs precision.
        seeds = batched_nms(boxes.double() - boxes.min(), -ranks.double(), labels, IOU_THRESHOLD)
        overlap, nearest = _find_nearest(boxes, labels, boxes[seeds], labels[seeds])
        overlap[seeds] = 2  # also if a seed has no area
        nearest[seeds] = ranks[: len(seeds)]

        order = overlap.argsort(descending=True, stable=True)
        slots = (nearest * pass_count + pass_index[pending])[order]
        first_ranks = ranks.new_empty(len(seeds) * pass_count).scatter_reduce_(
            0, slots, ranks, "amin", include_self=False
        )
        is_taken = torch.empty_like(ranks, dtype=torch.bool).scatter_(0, order, first_ranks[slots] == ranks)
        groups[pending[is_taken]] = nearest[is_taken] + len(all_seeds)
        all_seeds = torch.cat([all_seeds, pending[seeds]])
        pending = pending[~is_taken]
    return groups, all_seeds


def _find_nearest(boxes: Tensor, labels: Tensor, others: Tensor, other_labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU with one of ``others`` that has its label, and the row of that one."""
    overlap = torch.empty_like(labels)
    nearest = torch.empty_like(labels, dtype=torch.long)
    for rows in labels.argsort().split(_CHUNK_SIZE):  # a chunk has few labels, and so few of `others` to compare with
        own_labels = labels[rows]
        other_rows = ((own_labels[0] <= other_labels) & (other_labels <= own_labels[-1])).nonzero()[:, 0]
        maxima = _compute_iou(boxes[rows], own_labels, others[other_rows], other_labels[other_rows]).max(1)
        overlap[rows] = maxima.values
        nearest[rows] = other_rows[maxima.indices]
    return overlap, nearest


def _compute_iou(boxes: Tensor, labels: Tensor, others: Tensor, other_labels: Tensor) -> Tensor:
    """Return ``[boxes, others]``, which is 0 where the labels differ or neither box has an area."""
    iou: Tensor = box_iou(boxes, others)
    return iou.nan_to_num_(0).mul_(labels[:, None] == other_labels)


def match_boxes(boxes: Tensor, labels: Tensor, others: Tensor, other_labels: Tensor) -> Tensor:
    """Give each box in turn the unmatched one of ``others`` with its label and the highest IoU, as COCO does.

    Args:
        boxes: ``[boxes, 4]``, in descending order of score.
        labels: ``[boxes]``.
        others: ``[others, 4]``.
        other_labels: ``[others]``.

    Returns:
        ``[boxes]``, the row in ``others``, or -1 if none has an IoU of at least ``IOU_THRESHOLD``.
    """
    iou = _compute_iou(boxes, labels, others, other_labels)
    is_close = iou >= IOU_THRESHOLD
    pairs = zip(is_close.nonzero().tolist(), iou[is_close].tolist(), strict=True)
    matches = [-1] * len(boxes)
    taken = set()
    for (row, other_row), _ in sorted(pairs, key=lambda pair: (pair[0][0], -pair[1])):
        if matches[row] < 0 and other_row not in taken:
            matches[row] = other_row
            taken.add(other_row)
    return torch.tensor(matches, dtype=torch.long, device=boxes.device)


def find_covered_boxes(boxes: Tensor, labels: Tensor, regions: Tensor, region_labels: Tensor) -> Tensor:
    """Return ``[boxes]``: whether ``IOU_THRESHOLD`` of a box's area lies in one of ``regions`` that has its label."""
    sides = boxes[:, None, 2:].minimum(regions[:, 2:]) - boxes[:, None, :2].maximum(regions[:, :2])
    fraction: Tensor = sides.clamp_min(0).prod(-1) / box_area(boxes)[:, None]
    return ((fraction >= IOU_THRESHOLD) & (labels[:, None] == region_labels)).any(1)


def compute_relative_spread(boxes: Tensor, box_std: Tensor) -> Tensor:
    """Return ``[boxes]``: the mean of ``box_std``, ``[boxes, 4]``, in units of each box's width and height."""
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return (box_std / sides).nan_to_num(0, 0, 0).mean(1)
