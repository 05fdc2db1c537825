"""Hashes that are equal in every process, and seeded contexts that leave the user's generators unchanged."""

import gc
import hashlib
import os
import random
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from lightning_mcdu.object_graph import (
    LIGHTNING_PACKAGES,
    find_named_globals,
    is_library_module,
    is_subclass_of_imported,
    walk_objects,
)

Keys = NDArray[np.uint64]

LOCK = threading.RLock()  # `seed_rngs` holds it, since all threads share the global generators

_CPU = torch.device("cpu")
_LEAF_TYPES = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, ModuleType, FrameType)
# Instances of these classes refer to the whole program.
_EXCLUDED_TYPES = ("logging.Logger", *(f"{package}.Trainer" for package in LIGHTNING_PACKAGES))
_MAX_OBJECT_COUNT = 20_000
_MAX_ITEM_COUNT = 128  # in one container


def _reset_lock_after_fork() -> None:
    """Reset ``LOCK`` in a forked process if it is held by a thread that exists only in the parent."""
    if LOCK.acquire(blocking=False):
        LOCK.release()
    else:
        LOCK._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)


def hash_counters(values: Keys, key: int = 0) -> Keys:
    """Return the SplitMix64 hash of each of ``values``. It uses NumPy, since torch cannot shift a ``uint64``."""
    bits = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def compute_hash(*parts: object) -> int:
    """Return a non-negative 63-bit hash of ``parts`` that is equal in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@contextmanager
def seed_rngs(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global generators of Python, NumPy, the CPU and ``device``, and restore their states afterwards."""
    with LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, _get_numpy_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every device
        if device.type != "cpu":
            _seed_device(seed, device, stack)
        yield


def _get_numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # `set_state` reads the key item by item, which is far faster from a list
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _seed_device(seed: int, device: torch.device, stack: ExitStack) -> None:
    backend = torch.get_device_module(device)
    seeded_generator = torch.Generator(device).manual_seed(seed)
    if device.type == "cuda":  # `set_rng_state` would make cuDNN reseed the dropout of recurrent layers in training
        backend.init()
        generator = backend.default_generators[backend.current_device() if device.index is None else device.index]
        stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(seeded_generator)
    else:
        stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        backend.set_rng_state(seeded_generator.get_state(), device)


@contextmanager
def preserve_rng(data: object, seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Apply ``seed_rngs``, and also restore the generators that ``data``, a loader or a dataset, refers to."""
    with seed_rngs(seed, device), ExitStack() as stack:
        for generator in walk_objects([("", data)], _find_searchable_references, _MAX_OBJECT_COUNT):
            preserve_generator(generator, stack)
        yield


def preserve_generator(generator: Any, stack: ExitStack) -> None:
    """Restore the current state of a torch, NumPy or Python ``generator`` when ``stack`` closes."""
    if isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state(legacy=False))
    elif isinstance(generator, np.random.Generator):
        preserve_generator(generator.bit_generator, stack)
    elif isinstance(generator, np.random.BitGenerator):
        stack.callback(setattr, generator, "state", generator.state)
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())


def _find_searchable_references(_: str, value: object) -> list[object]:
    return [reference for reference in _get_references(value) if not issubclass(type(reference), _LEAF_TYPES)]


def _get_references(value: Any) -> Iterable[object]:
    """Return the attributes, items, closure, class and named globals of ``value``, without running user code."""
    value_type: Any = type(value)
    if issubclass(value_type, type):
        return () if is_library_module(value.__module__) else (*vars(value).values(), *value.__bases__)
    if is_subclass_of_imported(value_type, _EXCLUDED_TYPES):
        return ()
    if value_type is FunctionType:
        references = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if not is_library_module(value.__globals__.get("__name__")):
            references += find_named_globals(value, lambda module_name: not is_library_module(module_name))
        return references
    if value_type in (list, tuple, dict, set, frozenset, deque) and len(value) > _MAX_ITEM_COUNT:
        items = value.values() if value_type is dict else value
        # A long container holds either samples of one kind, or the parts of a `ConcatDataset`.
        return items if issubclass(type(next(iter(items))), Dataset) else islice(items, _MAX_ITEM_COUNT)
    return gc.get_referents(value)
