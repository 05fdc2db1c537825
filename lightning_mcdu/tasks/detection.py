"""Object detection. A sample is an image, and its elements are the boxes that are merged over the passes.

A pass is a table of detections ``[rows, 6]``, as in ``functional.boxes``. A target is a table with the rows
``(x1, y1, x2, y2, kind, label)``, whose ``kind`` is ``OBJECT``, ``CROWD`` or 0 for padding.
"""

from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.boxes import (
    MergedBoxes,
    compute_relative_spread,
    find_covered_boxes,
    match_boxes,
    merge_boxes,
)
from lightning_mcdu.record import SCORE_THRESHOLD
from lightning_mcdu.tasks.base import Columns, Summary, Task, compute_means
from lightning_mcdu.tasks.scorer import BatchScores, BlockScorer, ScorerInputs

OBJECT, CROWD = 1, 2

_ROW_LENGTH = 6
_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {"mean": torch.mean, "max": torch.amax, "sum": torch.sum}
_SCORES = ("predictive_entropy", "expected_entropy", "bald", "box_spread")
_OUTCOMES = ("num_true_positives", "num_false_positives", "num_missed")


class Detection(Task):
    """Any number of labelled boxes in each image."""

    name = "detection"
    float_columns = (*_SCORES, "total_entropy")
    int_columns = ("num_boxes", "num_labelled", *_OUTCOMES)
    epistemic_columns = ("bald", "box_spread")
    finite_column = "bald"

    @override
    def extract_prediction(self, output: Any) -> Tensor:
        raise MCDropoutError(
            "task='detection' is scored by the callback and by `estimate_uncertainty`, as a model's only output."
        )

    @override
    def create_scorer(self, outputs: Tensor, inputs: ScorerInputs) -> BlockScorer:
        return _DetectionScorer(self, outputs, inputs)

    @override
    def summarise(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary, Columns]:
        columns = {name: stored[name] for name in self.float_columns} | {"num_boxes": stored["num_boxes"].long()}
        summary = compute_means({name: stored[name] for name in _SCORES})
        summary["num_boxes"] = float(stored["num_boxes"].sum())
        if not stored["num_labelled"].any():
            return columns, summary, {}
        columns |= {name: stored[name].long() for name in _OUTCOMES}
        error_count = stored["num_false_positives"] + stored["num_missed"]
        error = error_count / (error_count + stored["num_true_positives"]).clamp_min(1)
        columns["error"] = error.where(stored["num_labelled"].bool(), torch.nan)
        summary |= {name: float(stored[name].sum()) for name in _OUTCOMES}
        for name, errors in (("precision", "num_false_positives"), ("recall", "num_missed")):
            if total := summary["num_true_positives"] + summary[errors]:
                summary[name] = summary["num_true_positives"] / total
        return columns, summary, {}

    @override
    def summarise_dropout_off(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary]:
        return {}, {}

    @override
    def get_info_fields(self, num_outputs: int) -> dict[str, Any]:
        names = None if self.class_names is None else tuple(map(str, self.class_names))
        return super().get_info_fields(num_outputs) | {"class_names": names}


class _DetectionScorer(BlockScorer):
    """Collects all passes of an image on the CPU, and merges its boxes."""

    def __init__(self, task: Detection, outputs: Tensor, inputs: ScorerInputs) -> None:
        super().__init__(outputs, (outputs[0, 0].numel(), outputs.shape[1], 1), num_outputs=1, reductions={})
        self._task = task
        self._inputs = inputs
        self._chunks: list[list[Tensor]] = [[] for _ in self.blocks]
        self._boxes: list[Columns] = []

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.flatten(2).transpose(1, 2)[..., None]

    @override
    def allocate_sums(self, block_index: int, outputs: Tensor) -> None:
        """Do nothing: matching needs the passes themselves."""

    @override
    def accumulate_passes(self, block_index: int, outputs: Tensor, compact: bool) -> None:
        tables = outputs[..., 0].permute(2, 0, 1).unflatten(2, (-1, _ROW_LENGTH))
        self._chunks[block_index].append(tables.to("cpu", copy=True))

    @override
    def score_block(self, block_index: int) -> Columns:
        passes = torch.cat(self._chunks[block_index], 1)
        self._chunks[block_index].clear()
        first_row = self.blocks[block_index].samples.start
        images = [self._score_image(row, each) for row, each in enumerate(passes, first_row)]
        return {name: torch.tensor([image[name] for image in images], device="cpu") for name in images[0]}

    def _score_image(self, row: int, passes: Tensor) -> Summary:
        """Append the image's boxes to ``_boxes``, and return its columns."""
        is_finite = bool(passes.sum(dtype=torch.float64).isfinite())
        if is_finite and not 0 <= passes[..., 4].min() <= passes[..., 4].max() <= 1:
            raise MCDropoutError("A detector's `scores` must be probabilities, but some are outside [0, 1].")
        merged = merge_boxes(passes if is_finite else passes[:, :0])
        boxes = merged._asdict()
        scores = [merged.entropy, merged.entropy - merged.bald, merged.bald]
        scores.append(compute_relative_spread(merged.boxes, merged.box_std))
        reduce = _REDUCTIONS[self._task.reduction]
        reduced = reduce(torch.stack(scores), 1).tolist() if len(merged.scores) else [0.0] * len(scores)
        columns = dict(zip(_SCORES, reduced if is_finite else [torch.nan] * len(scores), strict=True))
        columns["total_entropy"] = float(merged.entropy.sum())
        is_counted = merged.scores >= SCORE_THRESHOLD
        columns["num_boxes"] = int(is_counted.sum())
        if self._inputs.dropout_off is not None:
            boxes["dropout_off_scores"] = _match_scores(merged, self._inputs.dropout_off[row].cpu())
        columns |= dict.fromkeys(("num_labelled", *_OUTCOMES), 0)
        if self._inputs.target is not None:
            target = self._inputs.target[row].cpu()
            outcomes = boxes["outcomes"] = _match_targets(merged, target)
            columns["num_labelled"] = 1
            columns["num_true_positives"] = int((outcomes[is_counted] == 1).sum())
            columns["num_false_positives"] = int((outcomes[is_counted] == 0).sum())
            columns["num_missed"] = int((target[:, 4] == OBJECT).sum()) - columns["num_true_positives"]
        self._boxes.append(boxes)
        return columns

    @override
    def finish(self) -> BatchScores:
        return super().finish()._replace(boxes=self._boxes)


def _match_scores(merged: MergedBoxes, detections: Tensor) -> Tensor:
    """Return the score that each merged box has in the table ``detections``, or 0 if that lacks it."""
    detections = detections[detections[:, 4] > 0]
    matches = match_boxes(merged.boxes, merged.labels, detections[:, :4], detections[:, 5])
    return torch.cat([detections[:, 4], detections.new_zeros(1)])[matches]


def _match_targets(merged: MergedBoxes, target: Tensor) -> Tensor:
    """Return 1 for each true positive, 0 for a false positive, and -1 for an unmatched box inside a crowd."""
    objects, crowds = (target[target[:, 4] == kind] for kind in (OBJECT, CROWD))
    is_matched = match_boxes(merged.boxes, merged.labels, objects[:, :4], objects[:, 5]) >= 0
    is_ignored = ~is_matched & find_covered_boxes(merged.boxes, merged.labels, crowds[:, :4], crowds[:, 5])
    return is_matched.to(torch.int8) - is_ignored.to(torch.int8)
