"""Detect whether a ``collate_fn`` reorders its samples, and whether it puts the time axis first."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, clone_batch, walk_tree
from lightning_mcdu.data.sources import Source
from lightning_mcdu.data.views import Positions

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 8, 32  # in a trial; the sort keys of most samples may be equal

_log = logging.getLogger(__name__)


class Collation(NamedTuple):
    """The observed behaviour of a ``collate_fn``."""

    sorts: bool = False  # for example by length; then only batches of size 1 have a known order
    time_steps: int | None = None  # the length of axis 0, if the samples are on axis 1
    stacks: bool = False  # every tensor has a row for each sample


def detect_collation(source: Source) -> Collation:
    """Observe the ``collate_fn`` of ``source`` on a few samples."""
    if not source.has_own_collate or not source.batches:
        return Collation()
    largest_batch = max(source.batches, key=len)
    try:  # evenly spaced samples, since the sort keys of adjacent ones may be equal
        sample_count = min(max(_MIN_SAMPLE_COUNT, len(largest_batch)), _MAX_SAMPLE_COUNT)
        positions = np.linspace(0, len(source.data) - 1, sample_count if len(largest_batch) > 1 else 1)
        return _run_trial(source, np.unique(positions.astype(np.int64)))
    except Exception as error:  # they are incompatible with each other; any other error recurs below
        _log.debug("Evenly spaced samples cannot be collated: %r", error)
        return _run_trial(source, largest_batch[:_MAX_SAMPLE_COUNT]) if len(largest_batch) > 1 else Collation()


def _run_trial(source: Source, positions: Positions) -> Collation:
    options = {**source.options, "collate_fn": partial(_observe_collate_fn, source.options["collate_fn"])}
    loaded = replace(source, options=options).load_trial([positions])
    readable_positions, collation = loaded[0] if loaded else ((), Collation())
    if len(readable_positions) < 2:  # inconclusive, and batches of size 1 are correct in either case
        return collation._replace(sorts=len(positions) > 1)
    return collation


def _observe_collate_fn(collate_fn: Callable[[list[Any]], Any], samples: Any) -> Collation:
    """Collate ``samples`` in several orders and batch sizes. They are loaded once, since loading may be random."""
    if not isinstance(samples, list):  # `__getitems__` returned a batch
        return Collation()

    def collate_tensors(selection: list[Any]) -> dict[KeyPath, Tensor]:
        batch = collate_fn(list(map(clone_batch, selection)))
        tensors = ((path, _to_tensor(value)) for path, value, _ in walk_tree(batch) if _is_numeric(value))
        return {path: value for path, value in tensors if value.layout == torch.strided and value.numel()}

    size = len(samples)
    other_size = 3 if size == 2 else 2
    forward = collate_tensors(samples)
    backward = collate_tensors(samples[::-1])
    repeated = collate_tensors(samples[:1] * size)
    try:
        resized = collate_tensors(samples[:1] * other_size)
    except Exception as error:
        _log.debug("`collate_fn` does not accept %d samples: %r", other_size, error)
        resized = {}
    sorts = False
    time_steps = None
    for path in (path for path in forward if path in backward):
        shapes = [batch[path].shape[1:2] for batch in (forward, resized) if path in batch]
        axis = 1 if shapes == [(size,), (other_size,)] else 0
        if axis:
            time_steps = time_steps or len(forward[path])
        if any(batch[path].shape[axis : axis + 1] != (size,) for batch in (forward, backward)):
            continue
        # Values such as the offsets of graphs depend on the row number, whichever sample is in that row.
        if path in repeated and len(_sum_by_sample(repeated[path], axis).unique()) > 1:
            continue
        sums = _sum_by_sample(forward[path], axis)
        reversed_sums = _sum_by_sample(backward[path], axis).flip(0)
        sorts |= not sums.equal(reversed_sums) and sums.sort().values.equal(reversed_sums.sort().values)
    lengths = [{tensor.shape[:1] for tensor in batch.values()} for batch in (repeated, resized)]
    return Collation(sorts, time_steps, lengths == [{(size,)}, {(other_size,)}])


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _to_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(value.astype(np.float64))


def _sum_by_sample(tensor: Tensor, sample_axis: int) -> Tensor:
    rows = tensor.as_subclass(Tensor).movedim(sample_axis, 0)
    return rows.reshape(len(rows), -1).double().nan_to_num().sum(1)
