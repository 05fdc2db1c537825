"""Joining small batches, whose passes per-call overhead would dominate, and splitting those with large outputs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_mcdu.batch_tree import clone_batch, count_elements, get_join_key, join_batches, select_rows
from lightning_mcdu.sampling.sampler import Sampler
from lightning_mcdu.scoring.indexing import SampleMetadata
from lightning_mcdu.scoring.prediction import PreparedBatch

_JOINED_FIELDS = ("inputs", "targets", "padding_masks", "dropout_off", "prefix_cache", "layer_embeddings")

type IdentifiedBatch = tuple[PreparedBatch, SampleMetadata]


class BatchJoiner:
    """Buffers batches for as long as the sampler gains from a larger one."""

    def __init__(self) -> None:
        self._buffer: list[IdentifiedBatch] = []
        self._join_key: object = None
        self._element_count = 0

    def add(
        self, batch: PreparedBatch, metadata: SampleMetadata, sampler: Sampler, num_passes: int
    ) -> list[IdentifiedBatch]:
        """Add a batch, and return the batches that are ready to be scored."""
        join_key = None
        if sampler.adapter is batch.adapter and metadata.selected_rows is None:
            join_key = get_join_key((_get_joined_fields(batch), metadata.ids, metadata.previews), batch.size)
        ready = [] if join_key == self._join_key else self.flush()
        if join_key is None:
            return [*ready, (batch, metadata)]
        self._join_key = join_key
        self._element_count += count_elements(batch.inputs)
        should_wait = sampler.should_join_batches(self._element_count, num_passes, bool(batch.prefix_cache))
        if should_wait:  # the dataloader may reuse its memory
            inputs = batch.inputs if batch.owns_inputs else clone_batch(batch.inputs)
            batch = replace(batch, inputs=inputs, targets=clone_batch(batch.targets))
        self._buffer.append((batch, metadata))
        return ready if should_wait else ready + self.flush()

    def flush(self) -> list[IdentifiedBatch]:
        """Empty the buffer, and return its content as at most one batch."""
        buffered, self._buffer = self._buffer, []
        self._element_count = 0
        if len(buffered) < 2:
            return buffered
        batches, metadata = zip(*buffered, strict=True)
        index = np.concatenate([each.index for each in metadata])
        ids, previews = join_batches([(each.ids, each.previews) for each in metadata])
        fields = join_batches([_get_joined_fields(batch) for batch in batches])
        return [(replace(batches[0], size=len(index), **fields), SampleMetadata(index, ids, previews))]


def split_batch(batch: PreparedBatch, metadata: SampleMetadata, parts: list[range]) -> Iterator[IdentifiedBatch]:
    """Free the ``dropout_off`` of ``batch``, and yield a copy of the rows of each of ``parts``."""
    batch.dropout_off.clear()
    for rows in parts:
        fields, part_metadata = select_rows((_get_joined_fields(batch), metadata), batch.size, rows)
        yield replace(batch, size=len(rows), dropout_off={}, **fields), part_metadata


def _get_joined_fields(batch: PreparedBatch) -> dict[str, Any]:
    """Return the per-sample fields that are not empty."""
    fields = {name: getattr(batch, name) for name in _JOINED_FIELDS}
    return {name: value for name, value in fields.items() if name == "inputs" or value}
