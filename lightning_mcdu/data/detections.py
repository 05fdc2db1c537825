"""The images and boxes in a detector's batches and outputs, recognised by their structure."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, get_by_path, get_children, get_tensors, map_leaves, walk_tree

type BoxRecords = Sequence[Mapping[str, Any]]  # torchmetrics' format: for each image, `boxes`, `labels` and `scores`

RELATIVE_LABELS_KEY = "class_labels"  # marks Hugging Face's targets: (cx, cy, w, h), as fractions of the image
_LABEL_KEYS = ("labels", RELATIVE_LABELS_KEY)


def find_image_paths(batch: Any) -> list[KeyPath]:
    """Return the path of one ``[images, channels, height, width]``, or that of each ``[channels, height, width]``."""
    for path, node, _ in walk_tree(batch):
        if _is_image_batch(node):
            return [path] if isinstance(node, Tensor) else [(*path, row) for row in range(len(node))]
    paths = []
    for row, sample in enumerate(batch if isinstance(batch, list | tuple) else ()):  # samples that were not collated
        paths.append(next(((row, *path) for path, leaf, _ in walk_tree(sample) if _is_image(leaf)), ()))
    return paths if all(paths) else []


def list_images(batch: Any) -> list[Tensor]:
    """Return each image of ``batch`` as ``[channels, height, width]``."""
    tensors = [get_by_path(batch, path) for path in find_image_paths(batch)]
    return list(tensors[0]) if tensors and tensors[0].ndim == 4 else tensors


def _is_image(node: Any) -> bool:
    return isinstance(node, Tensor) and node.ndim == 3


def _is_image_batch(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return all(map(_is_image, node)) and len({len(image) for image in node}) == 1
    return isinstance(node, Tensor) and node.ndim == 4


def select_images(batch: Any, size: int, rows: Sequence[int]) -> Any:
    """Return ``rows`` of a batch of ``size`` images. A tensor or a list may hold its samples. Tensors are shared."""
    if isinstance(batch, Tensor):
        if batch.shape[:1] != (size,):
            return batch
        return batch[rows[0] : rows[0] + 1] if len(rows) == 1 else batch[list(rows)]
    if isinstance(batch, Mapping):
        selected = {key: select_images(value, size, rows) for key, value in batch.items()}
        return selected if type(batch) is dict else _replace_values(batch, selected)
    if not isinstance(batch, list | tuple):
        return batch
    make_sequence = getattr(type(batch), "_make", type(batch))
    has_columns = any(_is_image_batch(node) for item in batch for _, node, _ in walk_tree(item))
    if len(batch) == size and not has_columns:
        return make_sequence(batch[row] for row in rows)
    return make_sequence(select_images(item, size, rows) for item in batch)


def _replace_values(mapping: Mapping[Any, Any], values: Mapping[Any, Any]) -> Any:
    """Return a mapping of the same type if that is mutable, and otherwise a dict."""
    copy = map_leaves(mapping, lambda _, leaf: leaf)
    for key, value in values.items():
        copy[key] = value
    return copy


def crop_padding(image: Tensor, inputs: Any) -> Tensor:
    """Remove the padding of ``image``, if the single sample ``inputs`` has a mask whose ones fill a top left corner."""
    for mask in get_tensors(inputs):
        if mask.shape == (1, *image.shape[1:]) and not mask.is_floating_point():
            height, width = int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
            if height * width == mask.count_nonzero() > 0 and bool((mask[0, :height, :width] == 1).all()):
                return image[:, :height, :width]
    return image


def find_box_records(tree: Any, has_scores: bool) -> BoxRecords | None:
    """Return the first detections in ``tree`` or, if not ``has_scores``, the first targets.

    They are a mapping for each image, in a list or in uncollated samples, or one mapping with a row for each image.
    """
    nodes = walk_tree(tree)
    for _, node, _ in nodes:
        if isinstance(node, list | tuple) and node and all(_is_record(item, has_scores) for item in node):
            return node
        if records := _split_columns(node, has_scores):
            return records
    return [node for _, node, _ in nodes if _is_record(node, has_scores)] or None


def _is_record(node: Any, has_scores: bool) -> bool:
    if not isinstance(node, Mapping) or not isinstance(boxes := node.get("boxes"), Tensor):
        return False
    has_box_shape = boxes.shape[1:] == (4,) or boxes.shape == (0,)
    return has_box_shape and ("scores" in node) == has_scores and any(key in node for key in _LABEL_KEYS)


def _split_columns(node: Any, has_scores: bool) -> BoxRecords | None:
    if not isinstance(node, Mapping) or not isinstance(boxes := node.get("boxes"), list | tuple | Tensor):
        return None
    if isinstance(boxes, Tensor) and boxes.ndim != 3:
        return None
    keys = [key for key in ("boxes", "scores", "iscrowd", *_LABEL_KEYS) if key in node]
    if any(not hasattr(node[key], "__len__") or len(node[key]) != len(boxes) for key in keys):
        return None
    records = [{key: node[key][row] for key in keys} for row in range(len(boxes))]
    has_label_per_box = all(getattr(record[key], "ndim", 0) for record in records for key in keys)
    return records if has_label_per_box and all(_is_record(record, has_scores) for record in records) else None


def find_set_prediction(output: Any) -> tuple[Tensor, Tensor] | None:
    """Return the logits ``[images, queries, classes]`` and boxes ``[images, queries, 4]`` of a model like DETR."""
    fields = get_children(output) or {}
    boxes = fields.get("pred_boxes")
    logits = fields.get("logits", fields.get("pred_logits"))
    if isinstance(boxes, Tensor) and isinstance(logits, Tensor) and boxes.shape == (*logits.shape[:2], 4):
        return logits, boxes
    return None


def has_detections(output: Any) -> bool:
    """Return whether ``output`` is that of a detector, even if it found nothing."""
    return find_set_prediction(output) is not None or find_box_records(output, has_scores=True) is not None
