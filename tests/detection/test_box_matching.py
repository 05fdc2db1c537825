"""The merged boxes equal those of a naive implementation, and the outcomes equal pycocotools'."""

import math

import pytest
import torch
from detectors import assert_equals_naive
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

from lightning_mcdu import estimate_uncertainty
from lightning_mcdu.functional import boxes as box_functions
from lightning_mcdu.functional.boxes import merge_boxes


def draw_passes(seed, pass_count, box_count):
    """Jitter overlapping boxes, some with negative coordinates, and drop or relabel some in each pass."""
    torch.manual_seed(seed)
    corners = 60 * torch.rand(box_count, 2) - 20 + 2 * torch.randn(pass_count, box_count, 2)
    sides = 15 + 10 * torch.rand(box_count, 2) + 2 * torch.rand(pass_count, box_count, 2)
    scores = torch.rand(pass_count, box_count) * (torch.rand(pass_count, box_count) < 0.8)
    labels = torch.randint(2, (box_count,)) + (torch.rand(pass_count, box_count) < 0.1)
    return torch.cat([corners, corners + sides, scores[..., None], labels[..., None]], 2)


@pytest.mark.parametrize("seed", range(12))
def test_merged_boxes_equal_the_naive_ones(seed, monkeypatch):
    monkeypatch.setattr(box_functions, "_CHUNK_SIZE", 50)
    passes = draw_passes(seed, pass_count=1 + seed, box_count=3 * seed)
    assert_equals_naive(merge_boxes(passes)._asdict(), passes.tolist())


def test_order_of_passes_and_boxes_does_not_matter():
    passes = draw_passes(0, 8, 20)
    torch.testing.assert_close(merge_boxes(passes.flip(0, 1)), merge_boxes(passes))


def test_a_pass_that_misses_a_box_counts_as_background():
    passes = torch.tensor([[[0, 0, 10, 10, 1.0, 7]], [[2, 0, 10, 10, 1.0, 7]], [[0.0] * 6], [[0.0] * 6]])
    merged = merge_boxes(passes)
    assert merged.boxes.tolist() == [[1, 0, 10, 10]]
    assert merged.box_std.tolist() == [[1, 0, 0, 0]]
    assert (merged.scores.item(), merged.labels.item()) == (0.5, 7)
    assert merged.bald.item() == pytest.approx(math.log(2))


def test_identical_passes_keep_their_overlapping_boxes_apart():
    table = torch.tensor([[0, 0, 10, 10, 0.9, 1], [1, 0, 10, 10, 0.8, 1], [0, 0, 10, 10, 0.7, 2]])
    merged = merge_boxes(table.expand(5, -1, -1))
    torch.testing.assert_close(merged.boxes, table[:, :4])
    torch.testing.assert_close(merged.scores, table[:, 4])
    assert merged.bald.max() < 1e-12


def test_boxes_without_area_give_finite_values():
    merged = merge_boxes(torch.tensor([[3, 3, 3, 3, 0.9, 1]]).expand(3, -1, -1))
    assert all(field.isfinite().all() for field in merged)
    assert merged.scores.sum() == pytest.approx(0.9)


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


@pytest.mark.filterwarnings("ignore:MC dropout found no stochastic layers")
@pytest.mark.parametrize("seed", range(3))
def test_outcomes_equal_those_of_pycocotools(seed):
    predicted, truth = draw_passes(seed, 2, 40)
    predicted = predicted[predicted[:, 4] > 0]
    is_crowd = torch.arange(40) % 7 == 0
    target = {"boxes": truth[:, :4], "labels": truth[:, 5].long(), "iscrowd": is_crowd}
    output = [{"boxes": predicted[:, :4], "scores": predicted[:, 4], "labels": predicted[:, 5].long()}]
    batch = [torch.rand(3, 8, 8)], [target]
    result = estimate_uncertainty(nn.Identity(), [batch], 2, forward_fn=lambda *_: output)

    coco = COCO()
    annotations = [
        {"id": row + 1, "image_id": 0, "bbox": convert_to_xywh(box), "category_id": int(box[5]), "area": 1}
        | {"iscrowd": int(is_crowd[row])}
        for row, box in enumerate(truth.tolist())
    ]
    coco.dataset = {"images": [{"id": 0}], "annotations": annotations, "categories": [{"id": n} for n in range(3)]}
    coco.createIndex()
    results = [
        {"image_id": 0, "bbox": convert_to_xywh(box), "score": box[4], "category_id": int(box[5])}
        for box in predicted.tolist()
    ]
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.evaluate()
    expected = sorted(
        (score, -1 if is_ignored else int(match > 0))
        for each in filter(None, evaluation.evalImgs)
        for score, match, is_ignored in zip(each["dtScores"], each["dtMatches"][0], each["dtIgnore"][0], strict=True)
    )
    assert result.detections[0]["outcomes"].tolist() == [outcome for _, outcome in expected[::-1]]
    counted = [outcome for score, outcome in expected if score >= 0.5]
    assert result.summary["num_true_positives"] == counted.count(1) > 0
    assert result.summary["num_false_positives"] == counted.count(0)
    assert result.summary["num_missed"] == int((~is_crowd).sum()) - counted.count(1)
