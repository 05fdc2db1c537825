"""The arguments of a request, and whether they have the types and shapes for which a graph was traced."""

import inspect
from annotationlib import Format
from collections.abc import Mapping, Sequence
from keyword import iskeyword
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath, walk_tree
from lightning_mcdu.data.internals import get_uncompiled_module

type Arguments = Mapping[int | str, Any]  # positional arguments by index and keywords by name, for `call_module`


class TensorSpec(NamedTuple):
    """The type of one input tensor. ``shape`` omits the batch axis if there is one."""

    has_batch_axis: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def accepts(self, value: Any) -> bool:
        """Return whether ``value`` is such a tensor, with any batch size."""
        if not isinstance(value, Tensor) or value.ndim != len(self.shape) + self.has_batch_axis:
            return False
        shape = value.shape[1:] if self.has_batch_axis else value.shape
        return tuple(shape) == self.shape and value.dtype == self.dtype and value.device == self.device


def get_forward_signature(model: nn.Module) -> inspect.Signature:
    """Return the signature of ``model.forward``, or ``(*args, **kwargs)`` for TorchScript, which has none."""
    forward = get_uncompiled_module(model).forward
    if hasattr(forward, "schema"):
        return inspect.signature(lambda *args, **kwargs: None)
    return inspect.signature(forward, annotation_format=Format.STRING)


def declare_keywords(signature: inspect.Signature, example: Arguments) -> inspect.Signature:
    """Give each keyword of ``example`` that ``signature`` collects in ``**kwargs`` a parameter of its own.

    The shape checks of an exported program raise a ``NameError`` if they compare two tensors in ``**kwargs``.
    """
    parameters = list(signature.parameters.values())
    for name in example:
        if isinstance(name, str) and name not in signature.parameters and name.isidentifier() and not iskeyword(name):
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


class InputSpec:
    """The structure of ``example``, a batch of ``size`` samples for ``model``.

    Attributes:
        tensors: The type of each tensor by its path, in the order of ``get_tensors(example)``.
    """

    def __init__(self, model: nn.Module, example: Arguments, size: int) -> None:
        parameters = get_forward_signature(model).parameters.values()
        self._names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.tensors: dict[KeyPath, TensorSpec] = {}
        self._constants: dict[KeyPath, Any] = {}
        for path, leaf in self._get_leaves(example).items():
            if isinstance(leaf, Tensor):
                has_batch_axis = leaf.shape[:1] == (size,)
                shape = leaf.shape[1:] if has_batch_axis else leaf.shape
                self.tensors[path] = TensorSpec(has_batch_axis, tuple(shape), leaf.dtype, leaf.device)
            else:
                self._constants[path] = leaf
        self.has_batch_axis: Sequence[bool] = [spec.has_batch_axis for spec in self.tensors.values()]

    def match_tensors(self, arguments: Arguments) -> list[Tensor] | None:
        """Return the tensors of ``arguments``, or ``None`` if more than the batch size differs from the example."""
        leaves = self._get_leaves(arguments)
        if len(leaves) != len(self.tensors) + len(self._constants):
            return None
        for path, constant in self._constants.items():
            if path not in leaves or type(leaves[path]) is not type(constant) or leaves[path] != constant:
                return None
        if not all(spec.accepts(leaves.get(path)) for path, spec in self.tensors.items()):
            return None
        return [leaves[path] for path in self.tensors]

    def describe(self) -> str:
        """Return the names, shapes and values of the arguments, for an error message."""
        descriptions = {path: repr(constant) for path, constant in self._constants.items()}
        for path, spec in self.tensors.items():
            shape = ("batch", *spec.shape) if spec.has_batch_axis else spec.shape
            descriptions[path] = f"{spec.dtype} [{', '.join(map(str, shape))}] on {spec.device}"
        return "; ".join(f"{'.'.join(map(str, path))}: {text}" for path, text in descriptions.items())

    def _get_leaves(self, arguments: Arguments) -> dict[KeyPath, Any]:
        """Return the leaves by path. An argument has the same path whether it is positional or a keyword."""
        leaves = {}
        for key, value in arguments.items():
            name = self._names[key] if isinstance(key, int) and key < len(self._names) else key
            for path, node, is_leaf in walk_tree(value, (name,)):
                if is_leaf:
                    leaves[path] = node
        return leaves
