"""Detect objects that yield the batches of a ``DataLoader`` unchanged, such as the loaders of Lightning Fabric."""

import logging
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_mcdu.batch_tree import clone_batch, get_leaves
from lightning_mcdu.data.isolation import copy_state
from lightning_mcdu.data.sources import Source
from lightning_mcdu.rng import preserve_rng

_REPEAT_COUNT = 8  # of the trial batches, since a wrapper may change batches at random

_log = logging.getLogger(__name__)


def find_wrapped_loader(wrapper: object) -> DataLoader[Any] | None:
    """Return the only ``DataLoader`` among the attributes of ``wrapper``, if there is exactly one."""
    attributes = getattr(wrapper, "__dict__", {}).values()
    if not isinstance(wrapper, Sized) or any(isinstance(value, Iterator) for value in (wrapper, *attributes)):
        return None  # a trial would consume the iterator
    loaders = {value for value in attributes if isinstance(value, DataLoader)}
    return loaders.pop() if len(loaders) == 1 else None


def is_transparent_wrapper(wrapper: Any, loader: DataLoader[Any], source: Source) -> bool:
    """Return whether ``wrapper`` yields the batches of ``loader``, opened as ``source``, changing only their device.

    A copy of ``wrapper`` is iterated, in which a few trial batches replace ``loader``.
    """
    try:
        if not source.batches or len(wrapper) != len(loader):
            return False
        expected = [batch for _, batch in source.load_trial(source.batches[:2])] * _REPEAT_COUNT
        trial_loader: DataLoader[Any] = DataLoader(expected, batch_size=None, collate_fn=clone_batch)  # type: ignore[arg-type]
        with preserve_rng(wrapper, 0):
            actual = islice(copy_state(wrapper, {id(loader): trial_loader}), len(expected) + 1)
            return bool(expected) and all(map(_have_equal_leaves, actual, expected, strict=True))
    except Exception as error:
        _log.debug("A %s is read as a stream, since its trial failed: %r", type(wrapper).__name__, error)
        return False


def _have_equal_leaves(actual_batch: Any, expected_batch: Any) -> bool:
    leaves = zip(get_leaves(actual_batch), get_leaves(expected_batch), strict=True)
    return type(actual_batch) is type(expected_batch) and all(_is_equal_leaf(*pair) for pair in leaves)


def _is_equal_leaf(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return np.array_equal(actual, expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(actual.to(expected.device).isclose(expected, rtol=0, atol=0, equal_nan=True).all())
