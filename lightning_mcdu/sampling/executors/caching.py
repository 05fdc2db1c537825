"""The executor for models that neither map nor stack, but spend most of their time before or beside the noise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath, clone_batch, walk_tree
from lightning_mcdu.patching import wrap_forwards
from lightning_mcdu.sampling.discovery.tracing import find_held_tensors
from lightning_mcdu.sampling.executors.protocol import CallBudget, CallEstimate, Executor, ModelProfile, PassRequest
from lightning_mcdu.sampling.internals import disable_function_modes, get_version
from lightning_mcdu.sampling.noise.masks import Slots
from lightning_mcdu.sampling.outputs import Leaves, concatenate_leaves

type _Arguments = list[tuple[KeyPath, Any, int | None]]  # the path of each leaf, the leaf, and a tensor's version

_SCALAR_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class CachingExecutor(Executor):
    """Loops over the passes, and skips each module call that drew nothing in the first and has the same arguments."""

    name = "cached loop"
    shares_prefix = True

    @classmethod
    @override
    def propose(cls, profile: ModelProfile) -> Iterable[Executor]:
        return [cls()] if profile.adapter.caches_module_calls else []

    @override
    def run(self, request: PassRequest) -> Leaves:
        cache = _CallCache(request.runner.adapter.modules)
        passes: list[Leaves] = []
        for position in request.positions:
            interceptor = request.make_interceptor(Slots(request.keys, request.group, position))
            context = cache.replay() if passes else cache.record(interceptor.draws)
            passes.append([leaf[None] for leaf in request.call_model(interceptor, context=context)])
        return concatenate_leaves(passes, 0)

    @override
    def estimate_call(self, budget: CallBudget) -> CallEstimate:
        """Take all passes, since they run one after another."""
        return CallEstimate(budget.num_passes, max(budget.prefix_bytes, budget.suffix_bytes), 0)


class _CachedCall(NamedTuple):
    name: str
    arguments: _Arguments
    output: Any


class _CallCache:
    """The outermost module calls of one pass that drew no random numbers and left their arguments unchanged."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._calls: defaultdict[str, list[_CachedCall]] = defaultdict(list)

    @contextmanager
    def record(self, draws: Sized) -> Iterator[None]:
        """Record a pass that appends to ``draws``. Nothing is kept if it stores a tensor in a module."""
        calls: list[_CachedCall] = []

        def record_call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            draw_count = len(draws)
            first_inner_call = len(calls)
            arguments = _list_arguments(args, kwargs)
            output = forward(*args, **kwargs)
            if len(draws) == draw_count and _are_arguments_equal(arguments, _list_arguments(args, kwargs)):
                with disable_function_modes():  # later layers may overwrite the output
                    calls[first_inner_call:] = [_CachedCall(name, arguments, clone_batch(output))]
            return output

        held_tensors = find_held_tensors(self._modules)
        with wrap_forwards(self._modules, record_call):
            yield
        if _get_identities(held_tensors) == _get_identities(find_held_tensors(self._modules)):
            for call in calls:
                self._calls[call.name].append(call)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Skip the recorded calls in one pass."""
        with wrap_forwards({name: self._modules[name] for name in self._calls}, self._replay_call):
            yield

    def _replay_call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = _list_arguments(args, kwargs)
        for call in self._calls[name]:
            if _are_arguments_equal(call.arguments, arguments):
                with disable_function_modes():
                    return clone_batch(call.output)
        return forward(*args, **kwargs)


def _get_identities[K](tensors: Mapping[K, list[Tensor]]) -> dict[K, list[int]]:
    return {key: list(map(id, values)) for key, values in tensors.items()}


def _list_arguments(args: Any, kwargs: Any) -> _Arguments:
    with disable_function_modes():
        leaves = [(path, leaf) for path, leaf, is_leaf in walk_tree((args, kwargs)) if is_leaf]
        return [(path, leaf, _read_version(leaf)) for path, leaf in leaves]


def _read_version(leaf: Any) -> int | None:
    return get_version(leaf) if isinstance(leaf, Tensor) and not leaf.is_inference() else None


def _are_arguments_equal(recorded: _Arguments, current: _Arguments) -> bool:
    """Return whether ``current`` has the values that ``recorded`` had, and still has, when it was listed."""
    if len(recorded) != len(current):
        return False
    with disable_function_modes():
        return all(
            path == current_path and version == _read_version(leaf) and _are_leaves_equal(leaf, current_leaf)
            for (path, leaf, version), (current_path, current_leaf, _) in zip(recorded, current, strict=True)
        )


def _are_leaves_equal(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left is right or (left.dtype == right.dtype and left.device == right.device and left.equal(right))
    return type(left) is type(right) and isinstance(left, _SCALAR_TYPES) and left == right
