"""Finding the near-zero parameters that can hide an executor's errors from a trial.

A scale of zero, as at the end of a residual branch, removes everything before it from the output. An offset of zero
removes nothing, so the two are distinguished by their effect on the operations that read them.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, override

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_tensors, map_leaves
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.internals import TorchDispatchMode, get_written_arguments
from lightning_mcdu.sampling.sharded.scope import gather_weight, is_gathered_on_demand
from lightning_mcdu.sampling.state.weights import get_storage_address

_MAX_SMALL_MAGNITUDE = 1e-2


def measure_magnitudes(adapter: ModelAdapter, names: Collection[str]) -> dict[str, float]:
    """Return the largest absolute value in each named parameter, synchronising with the device once."""
    if not names:
        return {}
    weights = dict(adapter.model.named_parameters())
    bounds = [bound for name in names for bound in gather_weight(weights.get(name, torch.ones(1))).detach().aminmax()]
    stacked_bounds = torch.stack([bound.to(adapter.device, torch.float32) for bound in bounds])
    return dict(zip(names, stacked_bounds.abs().view(-1, 2).amax(1).tolist(), strict=True))


@contextmanager
def find_small_weights(adapter: ModelAdapter) -> Iterator[dict[str, float]]:
    """Yield the magnitudes of the near-zero parameters. On exit, remove those that the enclosed calls only added."""
    weights = {
        name: weight
        for name, weight in adapter.model.named_parameters()
        if (get_storage_address(weight) or is_gathered_on_demand(weight))
        and weight.numel()
        and weight.is_floating_point()
    }
    magnitudes = measure_magnitudes(adapter, weights)
    small_weights = {name: magnitude for name, magnitude in magnitudes.items() if magnitude < _MAX_SMALL_MAGNITUDE}
    stored_weights = {name: weights[name] for name in small_weights if get_storage_address(weights[name])}
    vectors = {name: weight for name, weight in stored_weights.items() if weight.ndim <= 1}
    detector = _OffsetDetector(vectors)
    with detector if vectors else nullcontext():
        yield small_weights
    for name in detector.offsets - detector.non_offsets:
        del small_weights[name]


class _OffsetDetector(TorchDispatchMode):
    """Repeats each operation that reads one of ``parameters`` with 1 added to it. An offset adds 1 to the result."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.offsets: set[str] = set()
        self.non_offsets: set[str] = set()
        # By storage address. The tensor is held so that its address is not reused.
        self._sources = {get_storage_address(tensor): (name, tensor) for name, tensor in parameters.items()}

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = get_tensors(args)
        sources = [self._sources[address] for address in map(get_storage_address, tensors) if address in self._sources]
        if len(tensors) > 1:
            for name, source in sources:
                names = self.offsets if _is_offset(source, func, args, kwargs) else self.non_offsets
                names.add(name)
        result = func(*args, **kwargs)
        if sources and len(tensors) == 1 and get_storage_address(result):  # a cast or another unary operation
            self._sources[get_storage_address(result)] = sources[0][0], result
        return result


def _is_offset(source: Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether adding 1 to the argument that shares memory with ``source`` adds 1 to the result of ``func``."""
    if get_tensors(kwargs):  # such as `out`, which must not be written to again
        return False
    written_ids = set(map(id, get_tensors(get_written_arguments(func, args, kwargs))))

    def call_with_shift(shift: int) -> list[Tensor]:
        def shift_argument(_: object, argument: Any) -> Any:
            if get_storage_address(argument) == get_storage_address(source):
                return argument + shift
            return argument.clone() if id(argument) in written_ids else argument

        return get_tensors(func(*map_leaves(args, shift_argument), **kwargs))

    shifted_results, results = call_with_shift(1), call_with_shift(0)
    if not results or not get_storage_address(results[0]) or not results[0].is_floating_point():
        return False
    return bool((shifted_results[0] - results[0] - 1).abs().mean() < 0.05)
