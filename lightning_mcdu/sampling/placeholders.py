"""Placeholders for the prefix activations that are not cached, which detect on any device that they are read.

A placeholder supports the floating-point operations that connect one skipped module to the next, and each result is a
placeholder too. Any other use raises ``PlaceholderReadError``. The checks use types only, so they never synchronise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, get_tensors, is_plain_tensor, map_leaves, select_rows
from lightning_mcdu.sampling.discovery.graph import reads_values
from lightning_mcdu.sampling.internals import disable_function_modes
from lightning_mcdu.sampling.state.weights import is_in_place_name

_METADATA_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_nested", "requires_grad")
_METADATA_METHODS = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "element_size", "__len__")
_METADATA_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in _METADATA_PROPERTIES]
    + [getattr(Tensor, name) for name in _METADATA_METHODS]
)


class PlaceholderReadError(RuntimeError):
    """The model used an activation that the traced call did not use, and that therefore was not cached."""

    def __init__(self) -> None:
        super().__init__("The model reads an activation that was not cached, in a branch that the trials did not take.")


@dataclass
class PlaceholderScope:
    """The lifetime of the placeholders of one call of the model."""

    pending_call_count: int  # the module calls that remain to be skipped; placeholders expire at 0

    def create_placeholder(self, values: Tensor) -> Tensor:
        """Return a placeholder with the metadata of ``values``."""
        placeholder = values.as_subclass(_Placeholder)
        vars(placeholder)["scope"] = self
        return placeholder

    def replace_inputs(self, inputs: Any, size: int, rows: Sequence[int] | None) -> Any:
        """Return ``select_rows(inputs, size, rows)``, with placeholders for the samples' floating-point tensors."""
        row_count = size if rows is None else len(rows)

        def replace_leaf(_: KeyPath, leaf: Any) -> Any:
            if not (is_plain_tensor(leaf) and leaf.is_floating_point() and leaf.shape[:1] == (size,)):
                return select_rows(leaf, size, rows)
            return self.create_placeholder(leaf.new_full((), math.nan).expand(row_count, *leaf.shape[1:]))

        return map_leaves(inputs, replace_leaf)


class _Placeholder(Tensor):
    scope: PlaceholderScope

    @classmethod
    @override
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        with disable_function_modes():
            if func in _METADATA_FUNCTIONS or not reads_values(name):
                return func(*args, **kwargs)
            scope = next(tensor.scope for tensor in get_tensors((args, kwargs)) if isinstance(tensor, cls))
            if not scope.pending_call_count or is_in_place_name(name) or "out" in kwargs:
                raise PlaceholderReadError
            output = func(*args, **kwargs)
            results = output if type(output) in (tuple, list) else [output]
            if not all(isinstance(result, Tensor) and result.is_floating_point() for result in results):
                raise PlaceholderReadError
            placeholders = [scope.create_placeholder(result) for result in results]
        return type(output)(placeholders) if results is output else placeholders[0]


def reject_placeholders(output: Any) -> None:
    """Raise ``PlaceholderReadError`` if the model's ``output`` contains a placeholder."""
    if any(type(tensor) is _Placeholder for tensor in get_tensors(output)):
        raise PlaceholderReadError
