"""The merged boxes of a dataset, from its batches to the result that all ranks share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_mcdu.functional.boxes import merge_boxes
from lightning_mcdu.record import BOX_TABLE_PREFIX
from lightning_mcdu.reporting.detection import summarise_boxes
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.consumers import MergeContext, SampleBlock
from lightning_mcdu.tasks.base import Columns

_ABSENT_VALUES = {"outcomes": -1, "dropout_off_scores": np.nan}  # for an image without a target


class _ScoredImage(NamedTuple):
    pass_count: int
    size: tuple[int, ...]
    boxes: dict[str, NDArray[np.generic]]  # arrays are much faster to pickle than tensors


class BoxCollector:
    """Keeps each image's boxes on the CPU. Like the metric, it keeps the first scoring with the most passes."""

    def __init__(self) -> None:
        self._images: dict[int, _ScoredImage] = {}  # by index

    def add(self, block: SampleBlock, pass_count: int, boxes: Sequence[Columns]) -> None:
        """Store the ``boxes`` of each image of ``block``."""
        size = (0, 0) if block.images is None else tuple(block.images.shape[-2:])
        for index, fields in zip(block.index.tolist(), boxes, strict=True):
            if index not in self._images or self._images[index].pass_count < pass_count:
                arrays = {name: values.numpy() for name, values in fields.items()}
                self._images[index] = _ScoredImage(pass_count, size, arrays)

    def add_to_result(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        """Return ``result`` with the tables of the boxes, and their summary. All ranks must call this."""
        images: dict[int, _ScoredImage] = {}
        for rank_images in context.ranks.gather({} if context.is_duplicate else self._images)[::-1]:
            index = context.renumber(torch.tensor(list(rank_images), dtype=torch.long, device="cpu"))
            images.update(zip(index.tolist(), rank_images.values(), strict=True))
        sizes = [images[index].size for index in result.index.tolist()]
        boxes = [images[index].boxes for index in result.index.tolist()]
        counts = torch.tensor([len(each["scores"]) for each in boxes], dtype=torch.long, device="cpu")
        fields = {"index": result.index.repeat_interleave(counts), **_concatenate_fields(boxes)}
        tables = {f"{BOX_TABLE_PREFIX}{name}": values for name, values in fields.items()}
        tables["image_size"] = torch.tensor(sizes, dtype=torch.long, device="cpu").view(-1, 2)
        result = replace(result, tables={**result.tables, **tables})
        return replace(result, summary={**result.summary, **summarise_boxes(result)})


def _concatenate_fields(images: Sequence[dict[str, NDArray[np.generic]]]) -> Columns:
    fields = merge_boxes(torch.zeros(1, 0, 6, device="cpu"))._asdict()  # for a dataset without images
    for name, dtype in {name: values.dtype for image in images for name, values in image.items()}.items():
        parts = [
            image[name] if name in image else np.full(len(image["scores"]), _ABSENT_VALUES[name], dtype)
            for image in images
        ]
        fields[name] = torch.from_numpy(np.concatenate(parts))
    return fields
