"""The passes of a detector, one image at a time.

An image's boxes and masks then depend on neither the other images of its batch nor their padding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.last_layer import find_head_layers
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.sampler import SamplingOptions
from lightning_mcdu.scoring.consumers import BatchConsumer, Requirements
from lightning_mcdu.scoring.indexing import SampleMetadata
from lightning_mcdu.scoring.passes import PassRunner
from lightning_mcdu.scoring.prediction import OutputSpec, PreparedBatch


class DetectionRunner(PassRunner):
    """A ``PassRunner`` for the batches of a ``DetectionPrediction``."""

    def __init__(
        self,
        first_batch: PreparedBatch,
        outputs: Mapping[str, OutputSpec],
        options: SamplingOptions,
        added_dropout: float | None,
        requirements: Requirements,
        embedder: LayerEmbedder | None = None,
    ) -> None:
        if embedder:
            embedder.error = "they are not defined for a detector"
        super().__init__(_select_image(first_batch, 0), outputs, options, added_dropout, requirements)

    @override
    def _find_last_layers(self, batch: PreparedBatch, output_name: str) -> list[str]:
        return find_head_layers(batch.adapter, batch.inputs)

    @override
    def describe(self, info: RunInfo) -> RunInfo:
        info = super().describe(info)
        return replace(info, masks="per sample") if info.masks == "per batch" else info

    @override
    def embed_samples(self, batch: PreparedBatch) -> Tensor | None:
        parts = [self.predict_without_noise(_select_image(batch, row))[1] for row in range(batch.size)]
        embeddings = [part for part in parts if part is not None]
        return torch.cat(embeddings) if len(embeddings) == batch.size else None

    @override
    def run_passes(
        self,
        batch: PreparedBatch,
        metadata: SampleMetadata,
        num_passes: int,
        consumers: Sequence[BatchConsumer],
        on_chunk: Callable[[], object],
    ) -> None:
        for row in range(batch.size):
            if metadata.selected_rows is None or metadata.selected_rows[row]:
                rows = slice(row, row + 1)
                ids = None if metadata.ids is None else metadata.ids[rows]
                previews = None if metadata.previews is None else metadata.previews[rows]
                image_metadata = SampleMetadata(metadata.index[rows], ids, previews)
                super().run_passes(_select_image(batch, row), image_metadata, num_passes, consumers, on_chunk)


def _select_image(batch: PreparedBatch, row: int) -> PreparedBatch:
    targets = {name: target[row : row + 1] for name, target in batch.targets.items()}
    return PreparedBatch(batch.adapter, batch.inputs[row], 1, targets)
