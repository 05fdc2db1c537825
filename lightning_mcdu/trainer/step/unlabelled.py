"""Giving a pool's or probe's batch the layout that the step reads, with placeholders for the labels."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import (
    KeyPath,
    clone_batch,
    get_by_path,
    get_tensors,
    is_text_list,
    map_leaves,
    walk_tree,
)
from lightning_mcdu.data.batches import FORWARD_FN_HINT, describe_batch
from lightning_mcdu.errors import MCDropoutError

type _Lengths = dict[tuple[int, int], int]  # the new length for each axis, from the front or back, and old length


@dataclass
class BatchTemplate:
    """A batch that the step can read.

    Attributes:
        inputs: The leaves that the predictions depend on, other than labels.
        labels: The leaves that the targets come from.
        size: The number of samples in ``batch``.
    """

    batch: Any
    inputs: Collection[KeyPath]
    labels: Collection[KeyPath]
    size: int

    @cached_property
    def _list_paths(self) -> set[KeyPath]:
        """The lists with an item for each sample, which a ``collate_fn`` makes of tensors of unequal length."""
        nodes = {path: node for path, node, is_leaf in walk_tree(self.batch) if not is_leaf}
        if any(type(node) not in (list, tuple, dict) for node in nodes.values()):
            return set()
        lists = (path for path, node in nodes.items() if path and type(node) is not dict and len(node) == self.size)
        return {path for path in lists if self._has_single_samples(get_tensors(nodes[path]))}

    def _has_single_samples(self, tensors: list[Tensor]) -> bool:
        are_alike = len({(tensor.ndim, tensor.dtype) for tensor in tensors}) == 1
        return are_alike and any(tensor.shape[:1] != (self.size,) for tensor in tensors)

    def _find_sample_index(self, path: KeyPath) -> int | None:
        """Return the index of the leaf at ``path`` in a list of ``_list_paths``."""
        return next((key for depth, key in enumerate(path) if path[:depth] in self._list_paths), None)

    def _resize_lists(self, batch: Any) -> BatchTemplate:
        """Return a template with as many samples as the lists of ``_list_paths`` have in ``batch``."""
        nodes = (node for path, node, is_leaf in walk_tree(batch) if path in self._list_paths and not is_leaf)
        size = next(map(len, nodes), self.size)
        if size == self.size:
            return self
        origins: dict[KeyPath, KeyPath] = {}

        def resize_node(node: Any, path: KeyPath, origin: KeyPath) -> Any:
            origins[path] = origin
            if type(node) is dict:
                return {key: resize_node(child, (*path, key), (*origin, key)) for key, child in node.items()}
            if type(node) not in (list, tuple) or is_text_list(node):
                return node if self._find_sample_index(path) is not None else _resize_leaf(node, {(0, self.size): size})
            keys = ((key, key % len(node)) for key in range(size if path in self._list_paths else len(node)))
            return type(node)(resize_node(node[old], (*path, key), (*origin, old)) for key, old in keys)

        resized = resize_node(self.batch, (), ())
        inputs, labels = ({path for path in origins if origins[path] in paths} for paths in (self.inputs, self.labels))
        return BatchTemplate(resized, inputs, labels, size)

    @cached_property
    def _input_paths(self) -> list[KeyPath]:
        """The inputs in the order of the batch. A step that makes its tensors from texts shows no others."""
        leaves = _get_leaves(self.batch)
        texts = [path for path, leaf in leaves.items() if is_text_list(leaf)]
        others = [path for path, leaf in leaves.items() if isinstance(leaf, Tensor) and path not in self.labels]
        return [path for path in leaves if path in self.inputs] or (texts + others)[:1]

    def has_labels(self, batch: Any) -> bool:
        """Return whether ``batch`` holds data wherever the step reads its inputs, and tensors for its labels."""
        leaves, template = _get_leaves(batch), self._resize_lists(batch)
        has_inputs = all(path in leaves for path in template._input_paths)
        return has_inputs and all(isinstance(leaves.get(path), Tensor) for path in template.labels)

    def find_missing_inputs(self, batch: Any) -> frozenset[KeyPath]:
        """Return the inputs that a mapping lacks, if it has some of them."""
        missing = frozenset(self._resize_lists(batch)._input_paths).difference(_get_leaves(batch))
        return missing if isinstance(batch, Mapping) and missing < set(self.inputs) else frozenset()

    def treat_as_labels(self, paths: Collection[KeyPath]) -> BatchTemplate:
        """Return a template whose ``fill`` makes placeholders for these inputs too."""
        return replace(self, inputs={*self.inputs} - {*paths}, labels={*self.labels, *paths})

    def fill(self, batch: Any, label_value: int | None = None) -> Any:
        """Return ``batch`` in this layout. Its labels become copies of the template's, or else ``label_value``."""
        if (template := self._resize_lists(batch)) is not self:
            return template.fill(batch, label_value)
        own_leaves = _get_leaves(self.batch)
        leaves = self._assign_inputs(batch)
        lengths_by_sample: defaultdict[int | None, _Lengths] = defaultdict(dict)
        for path in reversed(self._input_paths):
            old_shape, lengths = _get_shape(own_leaves[path]), lengths_by_sample[self._find_sample_index(path)]
            for axis, (old, new) in enumerate(zip(old_shape, _get_shape(leaves[path]), strict=False)):
                lengths[axis, old] = lengths[axis - len(old_shape), old] = new

        def choose_leaf(path: KeyPath, own_leaf: Any) -> Any:
            if path in leaves and path not in self.labels:
                return leaves[path]
            placeholder = _resize_leaf(own_leaf, lengths_by_sample[self._find_sample_index(path)])
            return placeholder if label_value is None or path not in self.labels else placeholder.fill_(label_value)

        if type(batch) is not type(self.batch) or isinstance(batch, Mapping | tuple | list) or is_dataclass(batch):
            return map_leaves(self.batch, choose_leaf)
        filled = clone_batch(batch)  # an object such as a graph, whose other attributes must stay its own
        for path in self.labels:
            holder = get_by_path(filled, path[:-1])
            if hasattr(holder, "keys"):
                holder[path[-1]] = choose_leaf(path, own_leaves[path])
            else:
                setattr(holder, path[-1], choose_leaf(path, own_leaves[path]))
        return filled

    def _assign_inputs(self, batch: Any) -> dict[KeyPath, Any]:
        """Return the leaves of ``batch`` under the paths that the step reads them at."""
        leaves = _get_leaves(batch)
        if all(isinstance(leaves.get(path), Tensor) or is_text_list(leaves.get(path)) for path in self._input_paths):
            return leaves
        data = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor)] or list(
            filter(is_text_list, leaves.values())
        )
        has_other_names = isinstance(batch, Mapping) and isinstance(self.batch, Mapping) and len(data) > 1
        if has_other_names or len(data) < len(self._input_paths):
            raise MCDropoutError(
                f"The step reads {describe_batch(self.batch)}, and takes its inputs from "
                f"{[list(path) for path in self._input_paths]}; this batch is {describe_batch(batch)}. Give it the "
                f"layout of the validation batches, with or without labels. Or: {FORWARD_FN_HINT}."
            )
        return dict(zip(self._input_paths, data, strict=False))


def guess_labelled_batches(batch: Any, output: Tensor) -> Iterator[Any]:
    """For a batch that may lack labels, yield it with each kind of label that a loss of ``output`` may take."""
    items = list(batch) if type(batch) in (tuple, list) and not is_text_list(batch) else [batch]
    if len(items) > 1:
        yield batch
    class_shapes = (output.shape[:1], output.shape[:1] + output.shape[2:], output.shape[:-1])
    guesses = [output.new_zeros(shape, dtype=torch.long) for shape in dict.fromkeys(class_shapes)]
    for labels in (*guesses, output.new_zeros(output.shape), output.new_zeros(output.shape[:1])):
        yield defaultdict(labels.clone, batch) if isinstance(batch, Mapping) else [items[0], labels]


def _get_leaves(batch: Any) -> dict[KeyPath, Any]:
    return {path: value for path, value, is_leaf in walk_tree(batch) if is_leaf}


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, Tensor) else (len(leaf),)


def _resize_leaf(leaf: Any, lengths: _Lengths) -> Any:
    """Return a copy that repeats its values along each axis that it shares with an input, to that input's length."""
    if is_text_list(leaf):
        return type(leaf)(leaf[at % len(leaf)] for at in range(lengths.get((0, len(leaf)), len(leaf))))
    if not isinstance(leaf, Tensor):
        return copy.copy(leaf)
    for axis, old in enumerate(leaf.shape):
        from_back = lengths.get((axis - leaf.ndim, old)) if axis and leaf.ndim > 2 else None
        if old and (new := from_back or lengths.get((axis, old), old)) != old:
            leaf = leaf.index_select(axis, torch.arange(new, device=leaf.device) % old)
    return leaf.clone()
