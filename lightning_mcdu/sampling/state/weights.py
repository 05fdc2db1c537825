"""Undoing a call's writes to the weights, such as those of a max-norm constraint or a moving codebook."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.sampling.internals import has_storage

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow")
)


class WeightGuard:
    """Copies each of the named ``weights`` just before the first write to it, so that it can be restored."""

    def __init__(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.written: set[str] = set()  # the names of the written weights, after `restore_on_exit` has exited
        self._weights = [(name, weight, weight.data) for name, weight in weights if get_storage_address(weight)]
        self._indices_by_address: dict[int, list[int]] = {}  # a recurrent layer's weights may share a storage
        for index, (_, weight, _) in enumerate(self._weights):
            self._indices_by_address.setdefault(get_storage_address(weight), []).append(index)
        self._copies: dict[int, Tensor] = {}

    def before_write(self, targets: Iterable[Tensor]) -> None:
        """Copy the weights that share a storage with ``targets``, which an operation is about to write to."""
        for target in targets:
            for index in self._indices_by_address.pop(get_storage_address(target), ()):
                self._copies[index] = self._weights[index][2].clone()

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        """On exit, restore the values of the weights, and the tensors that ``weight.data = ...`` replaced."""
        try:
            yield
        finally:
            for index, (name, weight, data) in enumerate(self._weights):
                if index in self._copies:
                    data.copy_(self._copies.pop(index))
                elif get_storage_address(weight) == get_storage_address(data):
                    continue
                weight.data = data
                self.written.add(name)


class InPlaceWatcher(TorchFunctionMode):
    """Reports the in-place calls of the passes, which are not traced, to ``guard``."""

    def __init__(self, guard: WeightGuard) -> None:
        super().__init__()
        self.guard = guard

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if "out" in kwargs:
            self.guard.before_write(get_tensors(kwargs["out"]))
        elif is_in_place_name(name):
            self.guard.before_write(get_tensors((*args, *kwargs.values())[:1]))
        return func(*args, **kwargs)


def is_in_place_name(name: str) -> bool:
    """Return whether the torch function ``name`` always writes to its first argument."""
    return name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")


def get_storage_address(tensor: object) -> int:
    """Return the address of the storage of a dense tensor or parameter, and 0 for any other value."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return 0
    assert isinstance(tensor, Tensor)
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and has_storage(tensor) else 0
