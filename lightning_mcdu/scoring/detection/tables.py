"""Conversion of one image's detections and targets to the tables of ``tasks.detection``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
lazy from torchvision.ops import box_convert

from lightning_mcdu.data.batches import describe_batch
from lightning_mcdu.data.detections import RELATIVE_LABELS_KEY, find_box_records, find_set_prediction
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.tasks.detection import CROWD, OBJECT

DETECTIONS_HINT = (
    "Pass `forward_fn=lambda model, batch: ...`, which returns a dict of `boxes` (x1, y1, x2, y2), `scores` and "
    "`labels` for each image"
)
_MAX_BOX_COUNT = 1024  # of one image in one pass; those with the highest scores are kept
_MIN_QUERY_SCORE = 0.05  # torchvision's detectors apply the same threshold themselves


def find_label_count(model: nn.Module) -> int | None:
    """Return the number of labels, without background, that the outermost configuration in ``model`` declares."""
    counts = (getattr(vars(module).get("config"), "num_labels", None) for module in model.modules())
    return next((count for count in counts if isinstance(count, int)), None)


def tabulate_output(output: Any, image: Tensor, label_count: int | None) -> Tensor:
    """Return a detector's ``output`` for one ``image`` as a table ``[rows, 6]`` whose size is the same in each pass.

    Raises:
        MCDropoutError: If ``output`` has no detections, or has those of several images.
    """
    if records := find_box_records(output, has_scores=True):
        if len(records) != 1:
            raise MCDropoutError(f"The detector returned {len(records)} sets of detections for one image.")
        (record,) = records
        table = _join_columns(_read_boxes(record, image), record["scores"], _read_labels(record))
        if len(table) > _MAX_BOX_COUNT:
            table = table[table[:, 4].topk(_MAX_BOX_COUNT).indices]
        return pad(table, (0, 0, 0, _MAX_BOX_COUNT - len(table)))
    if prediction := find_set_prediction(output):
        logits, boxes = prediction
        scores, labels = _compute_query_probs(logits[0].float(), label_count).max(1)
        scores = scores.masked_fill(scores < _MIN_QUERY_SCORE, 0)
        return _join_columns(_convert_relative_boxes(boxes[0].float(), image), scores, labels)
    raise MCDropoutError(
        f"Expected detections for a batch with boxes, but the output is {describe_batch(output)}. {DETECTIONS_HINT}; "
        "or name another `task`."
    )


def _compute_query_probs(logits: Tensor, label_count: int | None) -> Tensor:
    """A detector with one logit more than labels was trained with a softmax whose last class is background."""
    if logits.shape[1] == label_count:
        return logits.sigmoid()
    if logits.shape[1] - 1 == label_count:
        return logits.softmax(1)[:, :-1]
    raise MCDropoutError(
        f"The model returns `pred_boxes` with {logits.shape[1]} logits each, and no `config.num_labels` tells whether "
        f"one of them is background. {DETECTIONS_HINT}."
    )


def tabulate_target(record: Mapping[str, Any], image: Tensor) -> Tensor:
    """Return the target of one ``image`` as a table ``[boxes, 6]``."""
    labels = _read_labels(record)
    is_crowd = torch.as_tensor(record.get("iscrowd", 0), device=labels.device).bool()
    if is_crowd.numel() != len(labels):  # transforms drop boxes, but leave this field as it is
        is_crowd = labels.new_zeros(len(labels), dtype=torch.bool)
    return _join_columns(_read_boxes(record, image), torch.where(is_crowd, CROWD, OBJECT), labels)


def _read_labels(record: Mapping[str, Any]) -> Tensor:
    labels = record[RELATIVE_LABELS_KEY] if RELATIVE_LABELS_KEY in record else record["labels"]
    return torch.as_tensor(labels, device=record["boxes"].device).flatten()


def _read_boxes(record: Mapping[str, Any], image: Tensor) -> Tensor:
    boxes: Tensor = record["boxes"].as_subclass(Tensor).float().reshape(-1, 4)
    if RELATIVE_LABELS_KEY in record:
        return _convert_relative_boxes(boxes, image)
    if box_format := getattr(record["boxes"], "format", None):  # of torchvision's `BoundingBoxes`
        boxes = box_convert(boxes, box_format.value.lower(), "xyxy")
    return boxes


def _convert_relative_boxes(boxes: Tensor, image: Tensor) -> Tensor:
    height, width = image.shape[-2:]
    corners: Tensor = box_convert(boxes, "cxcywh", "xyxy")
    return corners * torch.tensor([width, height, width, height], device=boxes.device)


def _join_columns(boxes: Tensor, *columns: Tensor) -> Tensor:
    if any(column.numel() != len(boxes) for column in columns):
        counts = [column.numel() for column in columns]
        raise MCDropoutError(f"An image has {len(boxes)} `boxes`, but {counts} values in its other fields.")
    return torch.cat([boxes, *(column.as_subclass(Tensor).float().reshape(-1, 1) for column in columns)], 1)
