"""Encode named tensors as ``.npz`` files, and strings as tensors. Nothing is pickled."""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


def encode_npz(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a file that ``numpy.load`` reads."""
    arrays: dict[str, Any] = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def decode_npz(file: IO[bytes], names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Read all arrays of ``file``, or only those of ``names`` that it has."""
    with np.load(file, allow_pickle=False) as arrays:
        selected_names = arrays.files if names is None else [name for name in names if name in arrays.files]
        return {name: torch.from_numpy(arrays[name]) for name in selected_names}


def encode_texts(name: str, texts: Sequence[str]) -> dict[str, Tensor]:
    """Return the concatenated UTF-8 and the lengths. NumPy's strings drop trailing NULs, and pad to the longest."""
    utf8 = np.frombuffer(bytearray("".join(texts), "utf-8", "surrogatepass"), np.uint8)
    lengths = np.fromiter(map(len, texts), np.int64)
    return {f"{name}_text": torch.from_numpy(utf8), f"{name}_lengths": torch.from_numpy(lengths)}


def pop_texts(name: str, tensors: dict[str, Tensor]) -> tuple[str, ...]:
    """Remove the tensors of ``encode_texts`` from ``tensors``, and decode them."""
    text = tensors.pop(f"{name}_text").numpy().tobytes().decode("utf-8", "surrogatepass")
    ends = accumulate(tensors.pop(f"{name}_lengths").tolist(), initial=0)
    return tuple(text[start:end] for start, end in pairwise(ends))
