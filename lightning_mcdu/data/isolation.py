"""Copies of datasets, samplers and loaders, for reads that must not change the user's objects.

Reading a dataset may open a file handle or advance a counter, and iterating a sampler may shuffle its lists. A copy
takes those changes instead. Unlike ``copy.deepcopy``, it shares the samples and needs no picklable attributes.
"""

import copy
import logging
import sys
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from lightning_mcdu.object_graph import get_package

_MAX_DEPTH = 4  # references followed from the nearest dataset or sampler
_MAX_ITEM_COUNT = 128  # the items of a longer container are samples, unless they are datasets
_MAX_VECTOR_LENGTH = 2**22

_log = logging.getLogger(__name__)


def copy_state(value: Any, memo: dict[int, Any], is_sampler: bool = False, depth: int = _MAX_DEPTH) -> Any:
    """Return a copy of the objects and containers in ``value``. Samples, handles and functions are shared.

    Args:
        value: The object to copy.
        memo: Replacements by the ``id`` of the original. It receives the copies.
        is_sampler: Whether large arrays and nested containers are indices, which are copied, and not samples.
        depth: How many references to follow.
    """
    if id(value) in memo:
        return memo[id(value)]
    if issubclass(type(value), Dataset | Sampler):
        is_sampler = not issubclass(type(value), Dataset)
        depth = _MAX_DEPTH
    if depth < 0:
        return value
    copy_child = partial(copy_state, memo=memo, is_sampler=is_sampler, depth=depth - 1)
    if type(value) is MethodType:
        return MethodType(value.__func__, copy_child(value.__self__))
    if type(value) is partial:
        return partial(copy_child(value.func), *copy_child(value.args), **copy_child(value.keywords))
    if type(value) is tuple and len(value) <= _MAX_ITEM_COUNT:
        return tuple(map(copy_child, value))
    try:
        copied = memo[id(value)] = _copy_shallowly(value, is_sampler)
    except Exception as error:
        _log.debug("A %s cannot be copied, so it is shared: %r", type(value).__name__, error)
        return value
    if copied is not value:
        for container in (copied, getattr(copied, "__dict__", None)):
            for key, child in _get_stateful_items(container, is_sampler):
                container[key] = copy_child(child)  # type: ignore[index]
    return copied


def _copy_shallowly(value: Any, is_sampler: bool) -> Any:
    """Return a shallow copy of ``value``, or ``value`` if it is to be shared."""
    value_type: Any = type(value)
    # Integer and boolean vectors may be counters, flags or permutations. Other arrays are samples.
    if value_type is Tensor and value.ndim <= 1 and not value.is_floating_point():
        return value.clone() if value.numel() <= _MAX_VECTOR_LENGTH else value
    if value_type is np.ndarray and (is_sampler or (value.ndim <= 1 and value.dtype.kind in "biu")):
        return value.copy() if is_sampler or value.size <= _MAX_VECTOR_LENGTH else value
    if issubclass(value_type, list | dict | set | deque | SimpleNamespace):
        return copy.copy(value)
    # Copies of the standard library's files, locks and queues would not work.
    is_standard_library = get_package(value_type.__module__) in sys.stdlib_module_names
    if is_standard_library or issubclass(value_type, type | Enum | tuple | Tensor | np.ndarray):
        return value
    if hasattr(value_type, "__copy__"):
        return copy.copy(value)
    copied = object.__new__(_disable_finalizer(value_type) if hasattr(value_type, "__del__") else value_type)
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(copied).update(attributes)
    for name, slot_value in slots.items():
        object.__setattr__(copied, name, slot_value)
    return copied


@cache
def _disable_finalizer(base: type) -> type:
    """Return a subclass without a ``__del__``, which would close the handles that a copy shares with the original."""
    return type(base.__name__, (base,), {"__slots__": (), "__del__": lambda self: None})


def _get_stateful_items(container: Any, is_sampler: bool) -> list[tuple[Any, Any]]:
    """Return the keys and values of a list or dict whose values are to be copied too."""
    if type(container) not in (list, dict, defaultdict, OrderedDict):
        return []
    keys = range(len(container)) if type(container) is list else container
    stateful_types = (Dataset, Sampler, list, dict, np.ndarray) if is_sampler else Dataset
    if len(container) > _MAX_ITEM_COUNT and not isinstance(container[next(iter(keys))], stateful_types):
        return []
    return [(key, container[key]) for key in keys]
