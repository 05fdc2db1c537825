"""Preparing a scoring outside the Trainer's loop as the user's hooks prepare a validation."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_mcdu.batch_tree import get_leaves, is_plain_tensor
from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.data.views import get_root_dataset
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.sampling.internals import get_buffers
from lightning_mcdu.sampling.sharded.checks import get_stored_parameters
from lightning_mcdu.sampling.sharded.internals import get_local_tensor
from lightning_mcdu.sampling.state.snapshots import DictSnapshot
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.side_effects.external_state import ExternalState
from lightning_mcdu.trainer.side_effects.file_writes import discard_file_writes
from lightning_mcdu.trainer.user_hooks import HookCall, HookKey, list_user_hooks
from lightning_mcdu.trainer.weights import are_checksums_equal, compute_weight_checksum

_START_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_END_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_validation_model_train")
_MAX_DEPTH = 2  # of the search for arrays in an attribute

type _AttributeKey = tuple[int, str]  # the id of a namespace, and a name in it
type _Guard = Callable[[], AbstractContextManager[None]]


class LoopHooks:
    """Records what the hooks around a validation prepare for it, for a scoring outside the loop.

    A hook is repeated only if its result depends on the weights. Other values that it assigns are assigned again.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._calls: dict[HookKey, HookCall] = {}
        self._swaps: set[HookKey] = set()  # they change the weights
        self._computations: set[HookKey] = set()  # start hooks that assign computed tensors, such as prototypes
        self._start_values: dict[_AttributeKey, object] = {}  # that start hooks assign, and that hold no arrays
        self._reverted_keys: set[_AttributeKey] = set()  # that end hooks assign or delete

    def install(self, cleanup: ExitStack) -> None:
        """Observe the hooks until ``cleanup`` closes."""
        for key, owner, name in list_user_hooks(self._trainer, (*_START_HOOKS, *_END_HOOKS)):
            cleanup.enter_context(wrap_method(owner, name, partial(self._observe_hook, key, owner, name)))

    def _observe_hook(self, key: HookKey, owner: object, name: str, hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        checksum = compute_weight_checksum(module)
        namespaces = [(namespace, namespace.copy()) for namespace in self._list_namespaces()]
        returned = hook(*args, **kwargs)
        self._calls[key] = HookCall(owner, name, partial(hook, *args, **kwargs))
        if not are_checksums_equal(checksum, compute_weight_checksum(module)):
            self._swaps.add(key)
        changes = {
            (id(namespace), attribute): namespace.get(attribute)
            for namespace, previous in namespaces
            for attribute in _find_changed_names(namespace, previous) - {"training"}
        }
        if name in _END_HOOKS:
            self._reverted_keys.update(changes)
            return returned
        for attribute_key, value in changes.items():
            arrays = [leaf for leaf in get_leaves(value, _MAX_DEPTH) if isinstance(leaf, Tensor | np.ndarray)]
            if any(map(_is_computed, arrays)):
                self._computations.add(key)
            elif not arrays:
                self._start_values[attribute_key] = _copy_container(value)
        return returned

    def _list_namespaces(self) -> list[dict[str, Any]]:
        """Return the attributes and buffers of the modules, and the attributes of the validation data."""
        trainer = self._trainer
        modules = [each for each in trainer.lightning_module.modules() if not isinstance(each, Metric)]
        loaders = (loader for loader, _ in internals.get_loaders_by_name(trainer, "val").values())
        datasets = [get_root_dataset(getattr(loader, "dataset", None)) for loader in loaders]
        owners = (*modules, *datasets, getattr(trainer, "datamodule", None))
        namespaces = (*(getattr(owner, "__dict__", None) for owner in owners), *map(get_buffers, modules))
        return [each for each in namespaces if each and isinstance(each, dict)]

    @contextmanager
    def prepare_validation(self, guard: _Guard, swaps_weights: bool) -> Iterator[None]:
        """Prepare as the start hooks do. On exit, call the end hooks that swap weights back, and restore all state.

        All ranks must call this.

        Args:
            guard: Returns the context of each call of a hook.
            swaps_weights: Whether to repeat the hooks that change the weights.
        """
        gathered = self._ranks.gather((self._swaps, self._computations))
        swaps, computations = (set[HookKey]().union(*each) for each in zip(*gathered, strict=True))
        keys = computations | swaps if swaps_weights else computations - swaps
        hooks = [self._calls[key] for key in sorted(keys & self._calls.keys())]
        with ExitStack() as stack:
            for namespace in self._list_namespaces():
                for namespace_id, attribute in self._reverted_keys & self._start_values.keys():
                    if namespace_id == id(namespace):
                        stack.callback(DictSnapshot(namespace).restore)
                        namespace[attribute] = _copy_container(self._start_values[namespace_id, attribute])
            if any(hook.name in _START_HOOKS for hook in hooks):
                self._repeat_hooks(hooks, bool(keys & swaps), guard, stack)
            yield

    def _repeat_hooks(self, hooks: list[HookCall], has_swaps: bool, guard: _Guard, stack: ExitStack) -> None:
        def call_hooks(names: tuple[str, ...]) -> None:
            for hook in (each for each in hooks if each.name in names):
                with guard(), discard_file_writes(), state.discard_writes():
                    hook.call()

        module = self._trainer.lightning_module
        weights = (*module.parameters(), *get_stored_parameters(module)) if has_swaps else ()
        for tensor in map(get_local_tensor, {*weights, *module.buffers()}):
            stack.callback(_restore_tensor, tensor, tensor.data, tensor.detach().to("cpu", copy=True))
        state = ExternalState(module, ["train", *(hook.name for hook in hooks)], [hook.owner for hook in hooks])
        stack.enter_context(state.preserve_objects(self._list_namespaces()))
        stack.callback(call_hooks, _END_HOOKS)
        call_hooks(_START_HOOKS)


def _find_changed_names(namespace: dict[str, Any], previous: dict[str, Any]) -> set[str]:
    replaced = {name for name, value in previous.items() if namespace.get(name, value) is not value}
    return replaced | (namespace.keys() ^ previous.keys())


def _is_computed(array: Any) -> bool:
    """Whether it is a tensor of various real values, unlike one that is allocated for results."""
    is_real = is_plain_tensor(array) and array.is_floating_point() and array.numel() > 1 and not array.is_meta
    return is_real and bool(array.min() < array.max())


def _copy_container(value: Any) -> object:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _restore_tensor(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    tensor.data = storage.copy_(values)
