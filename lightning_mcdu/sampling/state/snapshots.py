"""Shallow snapshots of the contents of a container, the slots of an object, class attributes, or global variables."""

import gc
import operator
import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lightning_mcdu.object_graph import LIGHTNING_PACKAGES, get_package, is_subclass_of_imported
from lightning_mcdu.patching import WrappedMethod
from lightning_mcdu.sampling.torchscript import SCRIPTED_TYPES

MAX_ITEM_COUNT = 256  # the number of items of one container that are searched for further state

_UNSET = sentinel("_UNSET")
_MAX_COPIED_LENGTH = 2**12  # of a longer container, only the length is restored
_ARRAY_SIZE_FACTOR = 16  # times the maximum length; a larger array is assumed to be read-only data

_LIGHTNING_TYPES = (
    *("Trainer", "Callback", "LightningDataModule", "strategies.Strategy", "loggers.Logger"),
    "utilities.combined_loader.CombinedLoader",
)
_FABRIC_TYPES = ("Fabric", "strategies.Strategy", "loggers.Logger")
# Instances of these classes are the environment of a model, not its state.
_EXCLUDED_TYPES = (
    *(f"{package}.{name}" for package in LIGHTNING_PACKAGES for name in _LIGHTNING_TYPES),
    *(f"{package}.{name}" for package in ("lightning.fabric", "lightning_fabric") for name in _FABRIC_TYPES),
    *("torch.Tensor", "torch.utils.data.Dataset", "torch.utils.data.DataLoader", "torch.optim.Optimizer"),
    *("torch.optim.lr_scheduler.LRScheduler", "torch.utils.tensorboard.SummaryWriter"),
    "torch.distributed._composable_state._State",  # that of FSDP2 holds tensors whose memory is freed
    *("torch.distributed.DeviceMesh", "torch.distributed.ProcessGroup"),
    *("builtins.type", "types.ModuleType", "enum.Enum", "logging.Logger", "matplotlib.artist.Artist"),
    *("datasets.Dataset", "datasets.IterableDataset", "pandas.DataFrame", "pandas.Series", "tqdm.tqdm"),
    *("transformers.tokenization_utils_base.PreTrainedTokenizerBase", "wandb.sdk.wandb_run.Run"),
)
# An object that holds one of these is shared with other threads, or represents something outside the process.
_RESOURCE_TYPES = (
    *("_thread.LockType", "_thread.RLock", "threading.Condition", "threading.Event", "threading.Thread"),
    *("queue.Queue", "socket.socket", "io.IOBase", "asyncio.Condition", "asyncio.Event", "asyncio.Queue"),
    *(f"multiprocessing.synchronize.{name}" for name in ("SemLock", "Condition", "Event")),
    "multiprocessing.queues.Queue",
)


class Snapshot:
    """The contents of a list, deque or set at one time. Subclasses read and write other containers."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.contents = self._read()

    def has_changed(self) -> bool:
        """Return whether the container now holds other objects."""
        contents = self._read()
        return len(contents) != len(self.contents) or not all(map(operator.is_, contents, self.contents, strict=True))

    def restore(self) -> None:
        """Restore the contents in place, since other objects may refer to the container."""
        if self.has_changed():
            self._write()

    def _read(self) -> Any:
        return list(self.container)

    def _write(self) -> None:
        self.container.clear()
        if isinstance(self.container, set):
            self.container.update(self.contents)
        else:
            self.container.extend(self.contents)


class DictSnapshot(Snapshot):
    """The keys of a dict, followed by its values. It calls no method of a subclass."""

    def _read(self) -> list[Any]:
        base: Any = OrderedDict if isinstance(self.container, OrderedDict) else dict
        return [*base.keys(self.container), *base.values(self.container)]

    def _write(self) -> None:
        base: Any = OrderedDict if isinstance(self.container, OrderedDict) else dict
        base.clear(self.container)
        for key, value in zip(self.contents, self.contents[len(self.contents) // 2 :], strict=False):
            base.__setitem__(self.container, key, value)


class EmptinessSnapshot(Snapshot):
    """A list of containers that were all empty."""

    def has_changed(self) -> bool:
        """Return whether any of them has an item."""
        return any(self.container)

    def _read(self) -> None:
        pass

    def _write(self) -> None:
        for each in self.container:
            each.clear()


class ClassSnapshot(Snapshot):
    """The names of a class's data attributes, followed by their values."""

    def _read(self) -> list[Any]:
        attributes = get_class_data(self.container)
        return [*attributes, *attributes.values()]

    def _write(self) -> None:
        count = len(self.contents) // 2
        saved_attributes = dict(zip(self.contents[:count], self.contents[count:], strict=True))
        for name in get_class_data(self.container).keys() - saved_attributes.keys():
            delattr(self.container, name)
        for name, value in saved_attributes.items():
            setattr(self.container, name, value)


class GlobalVariables(NamedTuple):
    """Some names in the namespace of a Python module."""

    namespace: dict[str, Any]
    names: list[str]


class GlobalsSnapshot(Snapshot):
    """The values of some ``GlobalVariables``."""

    def _read(self) -> list[Any]:
        namespace, names = self.container
        return [namespace.get(name, _UNSET) for name in names]

    def _write(self) -> None:
        namespace, names = self.container
        for name, value in zip(names, self.contents, strict=True):
            namespace[name] = value
            if value is _UNSET:
                del namespace[name]


class _CellSnapshot(Snapshot):
    """The value of a variable in a closure. A cell that was empty keeps what it is given."""

    def _read(self) -> list[Any]:
        return gc.get_referents(self.container)

    def _write(self) -> None:
        for value in self.contents:
            self.container.cell_contents = value


class _LengthSnapshot(Snapshot):
    """The length of a container that is too long to copy for each batch, such as a vocabulary or a growing log."""

    def has_changed(self) -> bool:
        return bool(len(self.container) != self.contents)

    def _read(self) -> int:
        return len(self.container)

    def _write(self) -> None:
        remove_last = self.container.popitem if isinstance(self.container, dict) else self.container.pop
        while len(self.container) > self.contents:
            remove_last()


class _ArraySnapshot(Snapshot):
    def has_changed(self) -> bool:
        return bool(self.container.tobytes() != self.contents.tobytes())

    def _read(self) -> Any:
        return self.container.copy()

    def _write(self) -> None:
        np.copyto(self.container, self.contents)


class _SlotsSnapshot(Snapshot):
    def _read(self) -> list[Any]:
        container_type: type = type(self.container)
        self._names = _get_slot_names(container_type)
        return [getattr(self.container, name, _UNSET) for name in self._names]

    def _write(self) -> None:
        for name, value in zip(self._names, self.contents, strict=True):
            object.__setattr__(self.container, name, value)
            if value is _UNSET:
                object.__delattr__(self.container, name)


def get_class_data(owner: type) -> dict[str, Any]:
    """Return the attributes that ``owner`` itself defines, other than callables, descriptors and special names."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__"))
    }


def list_items(container: Any) -> list[Any]:
    """Return the first values of a dict, or the first items of another container."""
    return list(islice(dict.values(container) if isinstance(container, dict) else container, MAX_ITEM_COUNT))


def holds_resource(attributes: dict[str, Any]) -> bool:
    """Return whether an object with these ``attributes`` is shared with other threads or processes."""
    return any(map(_is_resource, map(type, attributes.values())))


def take_snapshot(value: Any, max_length: int = _MAX_COPIED_LENGTH) -> tuple[Snapshot | None, Iterable[Any]]:
    """Return a snapshot of ``value`` if it is mutable state, and its items or its ``__dict__`` to search next."""
    value_type: Any = type(value)
    if value_type in (GlobalVariables, CellType):
        return _CellSnapshot(value) if value_type is CellType else GlobalsSnapshot(value), ()
    if issubclass(value_type, dict | list | deque | set) and len(value) > max_length:
        if issubclass(value_type, deque) and value.maxlen:  # it keeps its length by dropping its oldest items
            return Snapshot(value), ()
        return None if issubclass(value_type, set) else _LengthSnapshot(value), ()
    if issubclass(value_type, dict):
        attribute_dicts = [vars(value)] if _can_hold_state(value_type) and value_type.__dictoffset__ else []
        return DictSnapshot(value), [*attribute_dicts, *list_items(value)]
    if issubclass(value_type, list | deque | set):
        return Snapshot(value), list_items(value)
    if issubclass(value_type, tuple | frozenset):
        return None, list_items(value)
    if issubclass(value_type, frozendict):
        return None, islice(frozendict.values(value), MAX_ITEM_COUNT)
    if value_type is np.ndarray and value.size <= _ARRAY_SIZE_FACTOR * max_length and value.flags.writeable:
        return _ArraySnapshot(value), ()
    if not _can_hold_state(value_type):
        return None, ()
    attributes = object.__getattribute__(value, "__dict__") if value_type.__dictoffset__ else {}
    if holds_resource(attributes):
        return None, ()
    if not _get_slot_names(value_type):
        return None, (attributes,)
    snapshot = _SlotsSnapshot(value)
    return snapshot, (attributes, *snapshot.contents)


@lru_cache(1024)
def _can_hold_state(value_type: Any) -> bool:
    if value_type in (SimpleNamespace, Namespace):
        return True
    if value_type is np.ndarray or get_package(value_type.__module__) in sys.stdlib_module_names:
        return False
    return not (
        issubclass(value_type, (partial, WrappedMethod, *SCRIPTED_TYPES))
        or is_subclass_of_imported(value_type, _EXCLUDED_TYPES)
    )


@lru_cache(1024)
def _is_resource(value_type: type) -> bool:
    return is_subclass_of_imported(value_type, _RESOURCE_TYPES)


@lru_cache(1024)
def _get_slot_names(value_type: type) -> tuple[str, ...]:
    members = (item for base in value_type.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))
