"""The merged boxes of the picks as a COCO dataset, which annotation tools import as pre-annotations."""

import json
from typing import Any

from lightning_mcdu.record import SCORE_THRESHOLD, Record

COCO_FILE_NAME = "picks.coco.json"
_DECIMALS = 4


def render_coco(record: Record) -> bytes:
    """Return the JSON of the picks, in their order, with the boxes whose mean score is at least ``SCORE_THRESHOLD``.

    An image's ``id`` is its ``index``, and its ``file_name`` is its id in the result. A category's ``id`` is its label.
    """
    images = []
    annotations: list[dict[str, Any]] = []
    for index, row in zip(record.picks.tolist(), record.rows(record.picks).tolist(), strict=True):
        height, width = record.tables["image_size"][row].tolist()
        sample_id = record.id[row]
        file_name = sample_id if isinstance(sample_id, str) else str(int(sample_id))
        images.append({"id": index, "file_name": file_name, "width": width, "height": height})
        boxes = record.detections[index]
        for values in zip(*(field.tolist() for field in boxes.values()), strict=True):
            box = dict(zip(boxes, values, strict=True))
            if box["scores"] >= SCORE_THRESHOLD:
                annotations.append({"id": len(annotations) + 1, "image_id": index, **_describe_box(box)})
    names = dict(enumerate(record.info.class_names or ()))
    labels = sorted({*names, *record.detections.fields["labels"].unique().tolist()})
    dataset = {
        "info": {"description": "MC-dropout picks, with the boxes that the model predicts"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": label, "name": names.get(label, str(label))} for label in labels],
    }
    return f"{json.dumps(dataset, allow_nan=False)}\n".encode()


def _describe_box(box: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = box["boxes"]
    return {
        "category_id": box["labels"],
        "bbox": [round(value, _DECIMALS) for value in (left, top, right - left, bottom - top)],
        "area": round((right - left) * (bottom - top), _DECIMALS),
        "iscrowd": 0,
        "segmentation": [],
        "score": round(box["scores"], _DECIMALS),
        "bald": round(box["bald"], _DECIMALS),
        "box_std": [round(value, _DECIMALS) for value in box["box_std"]],
    }
