"""Restoring the state of a model after a call: mode flags, buffers, attributes, and the objects that it holds."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.object_graph import is_generator, is_library_module, walk_objects
from lightning_mcdu.rng import LOCK, preserve_generator
from lightning_mcdu.sampling.internals import NormBase, get_buffers, get_state_dicts, get_version, has_storage
from lightning_mcdu.sampling.source_code import find_global_names
from lightning_mcdu.sampling.state.snapshots import (
    MAX_ITEM_COUNT,
    ClassSnapshot,
    DictSnapshot,
    EmptinessSnapshot,
    GlobalsSnapshot,
    GlobalVariables,
    Snapshot,
    get_class_data,
    take_snapshot,
)
from lightning_mcdu.sampling.torchscript import SCRIPTED_TYPES, preserve_scripted_state

BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
EXTERNAL_NAME = "<external>"  # of each tensor outside the model
_LEAF_TYPES = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device, nn.Parameter))
_MAX_COPIED_NUMEL = 2**20  # a larger tensor that is not a buffer is copied only if a trial saw a write to it
_MAX_COPIED_LIST_LENGTH = 8  # the tensors in a longer list are assumed to be stored outputs
_MAX_OBJECT_COUNT = 2000
_MAX_EXTERNAL_LENGTH = 2**16


class TensorCopies:
    """A cache of copies of a model's tensors. A copy is reused until it or its original is written to."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Tensor, Tensor, object]] = {}  # the original, the copy, and their versions
        self._previous_entries = self._entries

    def evict_unused(self) -> None:
        """Evict the copies that were not requested since the last call of this method."""
        self._previous_entries = self._entries
        self._entries = {}

    def get_copy(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the values of ``tensor`` and separate memory."""
        if tensor.is_inference() or type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor.clone()  # no version counter shows writes to it
        _, copy, versions = self._previous_entries.get(id(tensor), (None, None, None))
        if copy is None or versions != _get_versions(tensor, copy):
            copy = tensor.clone()
        self._entries[id(tensor)] = tensor, copy, _get_versions(tensor, copy)
        return copy


def _get_versions(*tensors: Tensor) -> object:
    return [(get_version(tensor), tensor.data_ptr()) for tensor in tensors]


def should_copy(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is small and has memory. FSDP2 frees that of a view of a weight, and reads crash."""
    is_freed = has_storage(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes()
    return tensor.numel() <= _MAX_COPIED_NUMEL and not is_freed


def _find_user_classes(modules: Iterable[nn.Module]) -> list[type]:
    """Return the classes and base classes of ``modules`` that are not those of a known library."""
    module_types = dict.fromkeys(map(type, modules))
    classes = dict.fromkeys(base for module_type in module_types for base in module_type.__mro__)
    return [owner for owner in classes if not is_library_module(owner.__module__)]


class ModuleState:
    """Saves the state of a model, puts it in eval mode, and replaces its tensors by copies that it may write to.

    It never calls ``train()`` or ``eval()``, whose overrides may have side effects such as merging LoRA weights.

    Args:
        model: The model.
        stack: Restores the model when it closes.
        copy_cache: Pass it only if the model is not known to write to any tensor. The buffers of torch's norm layers
            are then not copied.

    Attributes:
        generators: The random generators that the model holds.
        uncopied_tensors: The tensors that are too large to copy or in an immutable container, with their names.
    """

    def __init__(self, model: nn.Module, stack: ExitStack, copy_cache: TensorCopies | None) -> None:
        self.uncopied_tensors: list[tuple[str, Tensor]] = []
        self._copy_cache = copy_cache
        self._module_dicts: list[dict[str, Any]] = []  # the attributes, parameters, buffers, children and hooks
        self._saved_dicts: list[dict[str, Any]] = []  # a copy of each
        self._empty_dicts: list[dict[str, Any]] = []
        self._snapshots: list[Snapshot] = []
        self._copies: dict[int, tuple[str, Tensor, Tensor]] = {}  # the name, the original and the copy
        stack.callback(self._restore)
        modules = {}
        held_objects: list[tuple[str, object]] = []
        for name, module in model.named_modules():
            modules[id(module)] = module
            prefix = f"{name}." if name else ""
            if issubclass(type(module), SCRIPTED_TYPES):
                preserve_scripted_state(module, stack)
                self._copy_buffers(prefix, module)
            else:
                held_objects += self._save_module(prefix, module)
        for owner in _find_user_classes(modules.values()):
            held_objects += self._save_class(owner)
        self.generators = walk_objects(held_objects, self._save_object, _MAX_OBJECT_COUNT, excluded=modules)

    def save_external(self, value: Any) -> None:
        """Also save ``value``, without the objects in it. A tensor is not copied."""
        if is_generator(value):
            self.generators.append(value)
        elif type(value) in (Tensor, nn.Parameter):
            self.uncopied_tensors.append((EXTERNAL_NAME, value))
        elif issubclass(type(value), type):
            self._snapshots.append(ClassSnapshot(value))
        elif snapshot := take_snapshot(value, _MAX_EXTERNAL_LENGTH)[0]:
            self._snapshots.append(snapshot)

    def take_snapshots(self) -> list[Snapshot]:
        """Return new snapshots of all saved containers, which show whether a later call changes any."""
        snapshots = [type(snapshot)(snapshot.container) for snapshot in self._snapshots]
        return [*snapshots, *map(DictSnapshot, self._module_dicts), EmptinessSnapshot(self._empty_dicts)]

    def find_written_tensors(self) -> set[str]:
        """Return the names of the tensors whose copies differ from their originals."""
        return {name for name, original, copy in self._copies.values() if not are_tensors_equal(original, copy)}

    def _save_module(self, prefix: str, module: nn.Module) -> list[tuple[str, object]]:
        """Save the attributes of ``module``, and return those that may hold further state, with their names."""
        attributes = vars(module)
        for module_dict in get_state_dicts(module):
            if module_dict:
                self._module_dicts.append(module_dict)
                self._saved_dicts.append(module_dict.copy())
            else:  # most are, and their copies would trigger the garbage collector
                self._empty_dicts.append(module_dict)
        attributes["training"] = False
        if get_buffers(module) and not (self._copy_cache and isinstance(module, NormBase)):
            self._copy_buffers(prefix, module)
        held_objects = []
        for key in attributes.keys() - BASE_ATTRIBUTES:
            value = attributes[key]
            if type(value) in _LEAF_TYPES or (type(value) is tuple and _LEAF_TYPES.issuperset(map(type, value))):
                continue
            if type(value) is not Tensor:
                held_objects.append((prefix + key, value))
            elif should_copy(value):
                attributes[key] = self._copy_tensor(prefix + key, value)
            else:
                self.uncopied_tensors.append((prefix + key, value))
        return held_objects

    def _save_class(self, owner: type) -> list[tuple[str, object]]:
        """Save the attributes of ``owner`` and the globals of its ``forward``. Return those that may hold state."""
        self._snapshots.append(ClassSnapshot(owner))
        variables = [(f"{owner.__qualname__}.{key}", value) for key, value in get_class_data(owner).items()]
        for namespace, names in find_global_names(owner):
            self._snapshots.append(GlobalsSnapshot(GlobalVariables(namespace, names)))
            defined = ((name, namespace[name]) for name in names if name in namespace)
            variables += [(name, value) for name, value in defined if not callable(value)]
        held_objects = []
        for name, value in variables:
            if type(value) is Tensor:
                self.uncopied_tensors.append((name, value))
            elif type(value) not in _LEAF_TYPES:
                held_objects.append((name, value))
        return held_objects

    def _save_object(self, name: str, value: object) -> list[object]:
        """Save the contents of ``value``, and return the objects in it that may hold further state."""
        snapshot, items = take_snapshot(value)
        items = [item for item in items if type(item) not in _LEAF_TYPES]
        if snapshot:
            self._snapshots.append(snapshot)
        if tensors := [item for item in items if type(item) is Tensor]:
            copied_ids = self._copy_items(name, value)
            self.uncopied_tensors += [(name, tensor) for tensor in tensors if id(tensor) not in copied_ids]
        return [item for item in items if type(item) is not Tensor]

    def _copy_buffers(self, prefix: str, module: nn.Module) -> None:
        buffers = get_buffers(module)
        for key, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                buffers[key] = self._copy_tensor(prefix + key, buffer)

    def _copy_items(self, name: str, container: Any) -> set[int]:
        """Replace the small tensors in a dict or a short list by copies, and return the ids of the originals."""
        base: Any = dict if isinstance(container, dict) else list  # no method of a subclass is called
        max_length = MAX_ITEM_COUNT if base is dict else _MAX_COPIED_LIST_LENGTH
        if not isinstance(container, base) or len(container) > max_length:
            return set()
        items = dict.items(container) if base is dict else enumerate(container)
        tensors = {key: value for key, value in items if type(value) is Tensor and should_copy(value)}
        for key, tensor in tensors.items():
            base.__setitem__(container, key, self._copy_tensor(name, tensor))
        return set(map(id, tensors.values()))

    def _copy_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Return the one copy of ``tensor``, so that modules which share a tensor also share its copy."""
        if id(tensor) not in self._copies:
            copy = self._copy_cache.get_copy(tensor) if self._copy_cache else tensor.clone()
            self._copies[id(tensor)] = name, tensor, copy
        return self._copies[id(tensor)][2]

    def _restore(self) -> None:
        for snapshot in reversed(self._snapshots):
            snapshot.restore()
        EmptinessSnapshot(self._empty_dicts).restore()
        for module_dict, saved_items in zip(self._module_dicts, self._saved_dicts, strict=True):
            if module_dict.keys() != saved_items.keys():
                module_dict.clear()
            module_dict.update(saved_items)


@contextmanager
def preserve_module_state(
    model: nn.Module,
    rewind: bool = True,
    written: Collection[str] = (),
    copies: TensorCopies | None = None,
    external: Iterable[object] = (),
) -> Iterator[ModuleState]:
    """Put ``model`` in eval mode without gradients, and undo all changes to its state on exit.

    Args:
        model: The model.
        rewind: Whether the random generators that the model holds are restored too.
        written: The names of the parameters and uncopied tensors that the model overwrites, which get new memory.
        copies: The ``copy_cache`` of ``ModuleState``.
        external: Further objects to restore.
    """
    with LOCK, ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        # Autocast caches its casts of the weights. Those made here have no gradients, so training must not use them.
        stack.callback(torch.clear_autocast_cache)
        if copies:
            copies.evict_unused()
        state = ModuleState(model, stack, copies)
        for value in external:
            state.save_external(value)
        if written:
            for name, tensor in (*model.named_parameters(), *state.uncopied_tensors):
                if name in written:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.clone()
        if rewind:
            for generator in state.generators:
                preserve_generator(generator, stack)
        yield state


def are_tensors_equal(left: Tensor, right: Tensor) -> bool:
    """Return whether the values are equal, NaN included. Sparse, nested and meta tensors always count as equal."""
    if left.layout != torch.strided or left.is_nested or left.is_meta or torch.equal(left, right):
        return True
    return left.shape == right.shape and torch.equal(left.isnan() & right.isnan(), left != right)
