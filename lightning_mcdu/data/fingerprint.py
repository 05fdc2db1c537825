"""Content hashes of data that are equal in every process. Checkpoints and exports store them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.data.loading import read_isolated_samples

_SAMPLE_COUNT = 8
_TARGET_KEYS = ("labels", "label", "target", "y", "mask")


def compute_fingerprint(samples: Iterable[Any]) -> str:
    """Hash the inputs of samples or batches. Targets are excluded, since labelling changes them."""
    digest = hashlib.blake2b(digest_size=8)
    for sample in samples:
        for chunk in _serialize_inputs(sample[:1] if isinstance(sample, tuple | list) else sample):
            digest.update(chunk)
    return digest.hexdigest()


def compute_dataset_fingerprint(dataset: Any) -> str:
    """Hash the length of ``dataset`` and a few evenly spaced samples."""
    return compute_fingerprint([len(dataset), *_read_spaced_samples(dataset)])


def compute_sample_fingerprints(dataset: Any) -> list[str | None]:
    """Hash each sample of ``compute_dataset_fingerprint`` separately. An unreadable sample gives ``None``."""
    samples = _read_spaced_samples(dataset)
    return [None if sample is None else compute_fingerprint([len(dataset), sample]) for sample in samples]


def _read_spaced_samples(dataset: Any) -> list[Any]:
    positions = np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLE_COUNT)).round()
    return read_isolated_samples(dataset, map(int, positions))


def _serialize_inputs(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield bytes(value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy())
    elif isinstance(value, Mapping):
        yield from _serialize_inputs([value[key] for key in sorted(value, key=str) if key not in _TARGET_KEYS])
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value:
            yield from _serialize_inputs(item)
    elif is_dataclass(value):
        yield from _serialize_inputs({name: getattr(value, name) for name in value.__dataclass_fields__})
    elif hasattr(value, "tobytes"):  # arrays and PIL images
        yield value.tobytes()
    elif isinstance(value, str | bytes | Number | PurePath):
        yield str(value).encode(errors="backslashreplace")
    elif hasattr(value, "to_dict"):  # graphs and table rows
        yield from _serialize_inputs(value.to_dict())
    else:  # its repr may contain a memory address, which differs between processes
        yield type(value).__name__.encode()
