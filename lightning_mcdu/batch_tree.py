"""Walking, cloning, slicing and joining batches, whatever their structure.

A batch is a tree of mappings, sequences, dataclasses and other objects with attributes, such as graphs. Its leaves are
tensors, arrays, lists of strings and scalars.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

KeyPath = tuple[Any, ...]  # the keys, indices and attribute names that lead from a batch to one of its nodes

_MAX_DEPTH = 8  # an object's attributes may form a cycle
_SCALARS = frozenset((type(None), bool, int, float, str, slice, torch.dtype, torch.device))
_PLAIN_LEAVES = _SCALARS | {Tensor, nn.Parameter}


def is_text_list(value: Any) -> bool:
    """Return whether ``value`` is a non-empty list or tuple of strings, one for each sample."""
    starts_with_text = type(value) in (list, tuple) and len(value) > 0 and isinstance(value[0], str)
    return starts_with_text and all(isinstance(item, str) for item in value)


def is_plain_tensor(value: Any) -> bool:
    """Return whether ``value`` is a dense tensor that is neither nested nor of a subclass."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def get_children(node: Any) -> Mapping[Any, Any] | None:
    """Return the children of a container by key, index or attribute name, or ``None`` for a leaf."""
    if type(node) in _PLAIN_LEAVES:  # the most common types come first, since `isinstance` is slow for them
        return None
    if type(node) is dict:
        return node
    if type(node) in (tuple, list):
        return None if is_text_list(node) else dict(enumerate(node))
    if isinstance(node, (Tensor, np.ndarray, type, ModuleType, Enum)):
        return None
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    if is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in fields(node)}
    return None if callable(node) and not hasattr(node, "keys") else getattr(node, "__dict__", None)


def walk_tree(batch: Any, path: KeyPath = ()) -> list[tuple[KeyPath, Any, bool]]:
    """Return each container and leaf in pre-order, as ``(path, value, is_leaf)``."""
    children = get_children(batch) if len(path) < _MAX_DEPTH else None
    if children is None:
        return [(path, batch, True)]
    nodes = [(path, batch, False)]
    for key, child in children.items():
        nodes += [((*path, key), child, True)] if type(child) in _PLAIN_LEAVES else walk_tree(child, (*path, key))
    return nodes


def get_leaves(batch: Any, max_depth: int = _MAX_DEPTH) -> list[Any]:
    """Return the leaves of ``batch``, faster than ``walk_tree``. A list of strings is one leaf."""
    children = get_children(batch) if max_depth else None
    if children is None:
        return [batch]
    leaves = []
    for child in children.values():
        leaves += [child] if type(child) in _PLAIN_LEAVES else get_leaves(child, max_depth - 1)
    return leaves


def get_tensors(batch: Any) -> list[Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for leaf in get_leaves(batch) if type(leaf) not in _SCALARS and isinstance(leaf, Tensor)]


def get_by_path(batch: Any, path: KeyPath) -> Any:
    """Return the node of ``batch`` at ``path``. Raise ``KeyError`` if there is none."""
    for key in path:
        batch = (get_children(batch) or {})[key]
    return batch


def map_leaves(batch: Any, function: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return a batch of the same structure whose leaves are ``function(path, leaf)``."""
    children = get_children(batch)
    if children is None:
        return function(path, batch)
    if type(batch) is not dict and not (isinstance(batch, (tuple, list, Mapping)) or is_dataclass(batch)):
        # An arbitrary object may hold several references to one tensor. `deepcopy` takes the new leaves from its memo.
        tensors = [(leaf_path, leaf) for leaf_path, leaf, _ in walk_tree(batch, path) if isinstance(leaf, Tensor)]
        return copy.deepcopy(batch, {id(leaf): function(leaf_path, leaf) for leaf_path, leaf in tensors})
    mapped = {key: map_leaves(child, function, (*path, key)) for key, child in children.items()}
    if type(batch) is dict:
        return mapped
    if isinstance(batch, (tuple, list)):
        # `_make` skips the checks of a named tuple's constructor, which placeholder leaves may not pass.
        return getattr(type(batch), "_make", type(batch))(mapped.values())
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, child in mapped.items():
            mapping[key] = child
        return mapping
    instance = copy.copy(batch)
    for name, child in mapped.items():
        object.__setattr__(instance, name, child)
    return instance


def count_elements(batch: Any) -> int:
    """Return the number of tensor elements, at least 1. A model's working memory is assumed proportional to it."""
    return max(1, sum(leaf.numel() for leaf in get_tensors(batch)))


def count_samples(batch: Any) -> int | None:
    """Return the length of the first leaf that has one, or ``None``."""
    for leaf in get_leaves(batch):
        if is_text_list(leaf) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim):
            return len(leaf)
    return None


def clone_batch(batch: Any) -> Any:
    """Return a copy that a model may overwrite."""
    return map_leaves(batch, lambda _, leaf: _clone_leaf(leaf))


def _clone_leaf(leaf: Any) -> Any:
    if type(leaf) in _SCALARS:
        return leaf
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def select_rows(batch: Any, size: int, rows: Sequence[int] | None) -> Any:
    """Return a copy in which each leaf of length ``size`` has only ``rows``, in that order, or all for ``None``."""
    if rows is None:
        return clone_batch(batch)
    indices = list(rows)
    is_consecutive = indices == list(range(indices[0], indices[0] + len(indices)))

    def select_leaf(_: KeyPath, leaf: Any) -> Any:
        if is_text_list(leaf) and len(leaf) == size:
            return type(leaf)(leaf[row] for row in indices)
        if not isinstance(leaf, Tensor | np.ndarray) or leaf.shape[:1] != (size,):
            return _clone_leaf(leaf)
        if is_consecutive:
            return _clone_leaf(leaf[indices[0] : indices[-1] + 1])
        if isinstance(leaf, Tensor):
            return leaf[to_device(torch.tensor(indices, device="cpu"), leaf.device)]
        return leaf[indices]

    return map_leaves(batch, select_leaf)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy ``tensor`` from the host, asynchronously on CUDA only: on MPS such a copy may read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def get_join_key(batch: Any, size: int) -> object:
    """Return a key that is equal for joinable batches, or ``None`` unless each leaf has ``size`` rows."""
    key: list[object] = []
    for path, value, is_leaf in walk_tree(batch):
        if not is_leaf and type(value) in (dict, list, tuple):
            continue
        if is_plain_tensor(value) and value.shape[:1] == (size,):
            key.append((path, value.shape[1:], value.dtype))
        elif value is None or (is_text_list(value) and len(value) == size):
            key.append((path, type(value)))
        else:
            return None
    return key


def join_batches(batches: Sequence[Any]) -> Any:
    """Concatenate batches that have the same ``get_join_key``."""

    def join_leaf(path: KeyPath, first: Any) -> Any:
        parts = [get_by_path(batch, path) for batch in batches]
        if isinstance(first, Tensor):
            return torch.cat(parts)
        return first and type(first)(chain(*parts))

    return map_leaves(batches[0], join_leaf)
