"""The metric's state: lists of tensors, such that concatenating the lists of two ranks merges their states.

Scores are stored as the bits of integers, so that casting a module to half precision cannot round them.
"""

import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.tasks import get_task_type
from lightning_mcdu.tasks.base import Columns, Task
from lightning_mcdu.tasks.classification import AutoTask

# Per-sample metadata, which stays on the CPU. The flags say which other lists have an entry for the sample.
_FLAGS = ("has_index", "has_dropout_off", "has_number_id", "has_text_id", "has_preview", "in_tally")
SAMPLE_DTYPE = np.dtype([("index", np.int64), ("passes", np.int32), *((name, np.bool_) for name in _FLAGS)])
SampleMetadata = NDArray[np.void]

_MAX_CHUNKS = 64  # a tensor's overhead far exceeds one row, so many small chunks are concatenated
_TEXT_TERMINATOR = b"\xff"  # this byte is not valid in UTF-8


@dataclass
class State:
    """The scores of some samples, in order of arrival. The field names are checkpoint keys."""

    layout: list[Tensor] = field(default_factory=list)  # the task and the number of outputs, as JSON
    samples: list[Tensor] = field(default_factory=list)  # the bytes of a `SAMPLE_DTYPE` for each sample
    rows: list[Tensor] = field(default_factory=list)  # [samples, the task's columns], int32
    probs: list[Tensor] = field(default_factory=list)  # [samples, classes], the bits of float32
    number_ids: list[Tensor] = field(default_factory=list)
    text_ids: list[Tensor] = field(default_factory=list)
    preview_texts: list[Tensor] = field(default_factory=list)
    tallies: list[Tensor] = field(default_factory=list)  # see `duplicates.py`
    thumbnails: list[Tensor] = field(default_factory=list)  # see `thumbnails.py`

    def append(self, batch: State) -> None:
        """Append the per-sample entries of ``batch``."""
        for name in ("samples", "rows", "probs", "number_ids", "text_ids", "preview_texts"):
            for chunk in getattr(batch, name):
                _append_chunk(getattr(self, name), chunk)

    @property
    def num_samples(self) -> int:
        """The number of samples, including duplicates."""
        return sum(chunk.shape[0] for chunk in self.samples) // SAMPLE_DTYPE.itemsize

    def read_metadata(self) -> SampleMetadata:
        """Return a ``SAMPLE_DTYPE`` for each sample."""
        return np.frombuffer(_concat_bytes(self.samples), SAMPLE_DTYPE)

    def read_layout(self, default_task: Task) -> tuple[Task, int]:
        """Return the task that produced the scores, which a rank without batches lacks, and the number of outputs."""
        if not self.layout:
            return default_task, 0
        layout, *others = (json.loads(_concat_bytes([chunk])) for chunk in self.layout)
        if mismatches := [other for other in others if other != layout]:
            raise MCDropoutError(f"Scores of different models cannot be merged: got {layout} and {mismatches[0]}.")
        name, num_outputs = layout.pop("task"), layout.pop("num_outputs")
        if name == default_task.name and all(getattr(default_task, key) == value for key, value in layout.items()):
            return default_task, num_outputs
        task_type = AutoTask if name == AutoTask.name else get_task_type(name)
        return task_type(**vars(replace(default_task, **layout))), num_outputs

    def read_columns(self, task: Task) -> Columns:
        """Return the columns of ``task``, and ``probs`` if it was stored, on the CPU."""
        names = (*task.int_columns, *task.float_columns)
        table = concat_on_cpu(self.rows) if self.rows else torch.zeros(0, len(names), dtype=torch.int32, device="cpu")
        integers, float_bits = table.T.contiguous().tensor_split([len(task.int_columns)])
        columns = dict(zip(names, (*integers, *float_bits.view(torch.float32)), strict=True))
        return columns | ({"probs": concat_on_cpu(self.probs).view(torch.float32)} if self.probs else {})


STATE_NAMES = tuple(state_field.name for state_field in fields(State))


def pack_layout(task: Task, num_outputs: int) -> Tensor:
    """Return an entry of ``State.layout``."""
    layout = {"task": task.name, "head": task.head, "ignore_index": task.ignore_index, "num_outputs": num_outputs}
    return pack_bytes(json.dumps(layout).encode())


def pack_rows(task: Task, columns: Columns) -> Tensor:
    """Return an entry of ``State.rows``. A column that is missing from ``columns`` is 0."""
    zeros = torch.zeros_like(columns[task.finite_column])
    floats = torch.stack([columns.get(name, zeros) for name in task.float_columns]).float()
    zeros = zeros.long()
    integers = torch.stack([columns.get(name, zeros) for name in task.int_columns]).int()
    return torch.cat([integers, floats.view(torch.int32)]).T


def pack_texts(texts: Iterable[str]) -> Tensor:
    """Return an entry of ``State.text_ids`` or ``State.preview_texts``."""
    return pack_bytes(b"".join(text.encode(errors="surrogatepass") + _TEXT_TERMINATOR for text in texts))


def unpack_texts(chunks: list[Tensor], has_text: NDArray[np.bool_], rows: NDArray[np.int64]) -> list[str | None]:
    """Return the texts of the samples at ``rows``. ``has_text`` is a mask over all samples."""
    texts = _concat_bytes(chunks).split(_TEXT_TERMINATOR)
    selected = zip((has_text.cumsum() - 1)[rows].tolist(), has_text[rows].tolist(), strict=True)
    return [texts[index].decode(errors="surrogatepass") if exists else None for index, exists in selected]


def pack_bytes(data: bytes) -> Tensor:
    """Return ``data`` as a uint8 tensor on the CPU."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def concat_on_cpu(chunks: list[Tensor]) -> Tensor:
    """Concatenate ``chunks``, which may be on different devices."""
    return torch.cat([chunk.cpu() for chunk in chunks])


def merge_states(states: Sequence[State]) -> State:
    """Return a new state with the samples of all ``states``, in order."""
    return State(**{name: [chunk for state in states for chunk in getattr(state, name)] for name in STATE_NAMES})


def gather_states(state: State, all_gather: Callable[[Tensor], list[Tensor]]) -> State:
    """Merge the states of all ranks. Each is serialised to one tensor, so they may differ in shape, or be empty."""
    buffer = io.BytesIO()
    torch.save(vars(state), buffer)
    received = (io.BytesIO(_concat_bytes([data])) for data in all_gather(pack_bytes(buffer.getvalue())))
    return merge_states([State(**torch.load(data, map_location="cpu", weights_only=True)) for data in received])


def _concat_bytes(chunks: list[Tensor]) -> bytes:
    return b"".join(chunk.cpu().numpy().tobytes() for chunk in chunks)


def _append_chunk(chunks: list[Tensor], new_chunk: Tensor) -> None:
    """Append ``new_chunk``, and concatenate the newest chunks if there are more than ``_MAX_CHUNKS``."""
    chunks.append(new_chunk)
    if len(chunks) > _MAX_CHUNKS:
        # Skip each chunk that is larger than all later ones together, so that a row is copied O(log n) times.
        start = 0
        remaining_rows = sum(map(len, chunks))
        while start < len(chunks) - 2 and 2 * len(chunks[start]) > remaining_rows:
            remaining_rows -= len(chunks[start])
            start += 1
        chunks[start:] = [torch.cat([chunk.to(new_chunk.device) for chunk in chunks[start:]])]
