"""Storage of each sample's projected embeddings until the reference exists, in bounded memory."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.functional.distances import project_embeddings

_MAX_MEMORY_BYTES = 2**26  # beyond this, the features move to a temporary file
_MAX_PENDING_VALUES = 2**20  # per transfer from the device
_CHUNK_SIZE = 1024  # samples; their distances to a reference's neighbours then fit the processor's cache


class FeatureChunk(NamedTuple):
    """Some samples, on the CPU."""

    sample_index: Tensor  # [samples]
    features: Tensor  # [samples, layers, width], from `project_embeddings`
    confidences: Tensor  # [samples, outputs], with dropout off


class FeatureStore:
    """An append-only sequence of samples. Add all of them before reading any."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[Tensor] = []
        self._feature_shape = torch.Size()
        self._row_width = 0
        self._pending: list[list[Tensor]] = []  # still on the device
        self._pending_value_count = 0

    def add(self, index: Tensor, embeddings: Sequence[Tensor], confidences: Tensor) -> None:
        """Add ``[samples, features]`` of each layer, which the caller must not modify, and ``[samples, outputs]``."""
        self._index.append(index)
        self._pending.append([*embeddings, confidences])
        self._pending_value_count += sum(map(Tensor.numel, embeddings))
        if self._pending_value_count >= _MAX_PENDING_VALUES:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        *embeddings, confidences = map(torch.cat, zip(*self._pending, strict=True))
        self._pending = []
        self._pending_value_count = 0
        features = project_embeddings(embeddings)
        rows = torch.cat([features.flatten(1), confidences.float()], 1).cpu()
        self._feature_shape = features.shape[1:]
        self._row_width = rows.shape[1]
        self._file.write(rows.numpy().data)

    def iterate_chunks(self) -> Iterator[FeatureChunk]:
        """Yield the samples in the order in which they were added."""
        self._flush()
        self._file.seek(0)
        feature_count = self._feature_shape.numel()
        for index in torch.cat(self._index).split(_CHUNK_SIZE) if self._index else ():
            rows = torch.empty(len(index), self._row_width, dtype=torch.float32)
            self._file.readinto(rows.numpy().data)
            yield FeatureChunk(
                index, rows[:, :feature_count].unflatten(1, self._feature_shape), rows[:, feature_count:]
            )
