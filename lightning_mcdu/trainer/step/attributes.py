"""The attributes and buffers that change during an evaluation, so that a later pass sees what the step's call saw."""

import copy
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_mcdu.batch_tree import is_plain_tensor
from lightning_mcdu.object_graph import is_library_module
from lightning_mcdu.sampling.internals import get_buffers, get_version
from lightning_mcdu.sampling.source_code import find_forward_names
from lightning_mcdu.sampling.state.modules import BASE_ATTRIBUTES
from lightning_mcdu.sampling.state.snapshots import list_items

type Key = tuple[_Namespace, str]

_MISSING = sentinel("_MISSING")
_SCALAR_TYPES = frozenset((bool, int, float, str))
_CONTAINER_TYPES = frozenset((list, dict))
# Of a longer container and a larger tensor, only the identity is compared.
_MAX_ITEM_COUNT = 64
_MAX_ELEMENT_COUNT = 2**16


class _Namespace:
    """The attributes or the buffers of one module, and what they were at the last comparison.

    Args:
        names: Those that count, if not all do.

    Attributes:
        tensor_containers: The names of those whose last change was in place, which a call of any module may make.
    """

    def __init__(self, values: dict[str, Any], names: frozenset[str] | None) -> None:
        self.values = values
        self.tensor_containers: set[str] = set()
        self._names = names
        self._previous = values.copy()
        self._copies: dict[str, tuple[object, object]] = {}  # of the mutable values, each after its marker
        for name in self._select_names(values.keys()):
            if type(values[name]) is Tensor or type(values[name]) in _CONTAINER_TYPES:
                self._copy_if_small(name)

    def get_saved(self, name: str) -> object:
        """Return the value of ``name`` at the last comparison."""
        return self._copies[name][1] if name in self._copies else self._previous.get(name, _MISSING)

    def find_changes(self) -> dict[str, object]:
        """Return the previous value of each name that has changed."""
        values, previous = self.values, self._previous
        markers = self._copies.items()
        names = {name for name, (marker, _) in markers if _compute_marker(values.get(name)) not in (marker, None)}
        if len(values) != len(previous) or not all(map(operator.is_, values.values(), previous.values(), strict=True)):
            names.update(filter(self._is_replaced, self._select_names(values.keys() | previous.keys())))
        elif not names:
            return {}
        changes = {name: self.get_saved(name) for name in names}
        self._previous = values.copy()
        for name in names:
            if values.get(name) is not previous.get(name):
                self.tensor_containers.discard(name)
            elif _is_tensor_container(changes[name], values.get(name)):
                self.tensor_containers.add(name)
            self._copies.pop(name, None)
            self._copy_if_small(name)
        return changes

    def assign_value(self, name: str, value: object) -> None:
        """Set or, for ``_MISSING``, delete ``name``."""
        self.values[name] = value
        if value is _MISSING:
            del self.values[name]

    def _select_names(self, names: Any) -> set[str]:
        selected: set[str] = (names if self._names is None else names & self._names) - BASE_ATTRIBUTES
        return selected

    def _is_replaced(self, name: str) -> bool:
        old, new = self._previous.get(name, _MISSING), self.values.get(name, _MISSING)
        return not (_are_values_equal(old, new) or callable(old) or callable(new))

    def _copy_if_small(self, name: str) -> None:
        value = self.values.get(name)
        if (marker := _compute_marker(value)) is not None:
            self._copies[name] = marker, _copy_value(value)


def _are_values_equal(old: Any, new: Any) -> bool:
    """Return whether two values of an attribute are one object, equal scalars, or aliases as ``detach`` makes them."""
    if type(old) is not type(new) or old is new:
        return old is new
    if type(old) is Tensor:
        return is_plain_tensor(old) and is_plain_tensor(new) and bool(old.is_set_to(new))
    return type(old) in _SCALAR_TYPES and bool(old == new)


def _compute_marker(value: Any) -> object:
    """Return what changes if a small tensor or container is changed in place, or else ``None``."""
    if type(value) is Tensor:
        return get_version(value) if value.numel() <= _MAX_ELEMENT_COUNT and not value.is_inference() else None
    if type(value) not in _CONTAINER_TYPES or len(value) > _MAX_ITEM_COUNT:
        return None
    return [item if type(item) in _SCALAR_TYPES else id(item) for item in list_items(value)]


def _is_tensor_container(old: Any, new: Any) -> bool:
    return type(new) in _CONTAINER_TYPES and not _SCALAR_TYPES.issuperset(map(type, list_items(old) + list_items(new)))


def _copy_value(value: Any) -> Any:
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if type(value) in _CONTAINER_TYPES else value


@dataclass(frozen=True)
class CallAttributes:
    """What one call of ``root`` saw of the attributes that change."""

    tracker: AttributeTracker
    root: nn.Module
    values: dict[Key, object]  # of those that had changed before the call
    known_count: int  # of the tracker's `initial_values` at the call; the later ones still had those values

    def get_values(self, with_state: bool = False) -> dict[Key, object]:
        """Return the values to set. Those that only calls assign are state, which mostly no call reads."""
        tracker, subtree = self.tracker, self.tracker.get_subtree(self.root)
        items = (*islice(tracker.initial_values.items(), self.known_count, None), *self.values.items())
        with_state |= self.root in tracker.stateful_modules
        return {
            key: value
            for key, value in items
            if key[0] in subtree and (with_state or key in tracker.externally_set_keys)
        }

    @contextmanager
    def apply(self, inputs: Mapping[Key, Tensor]) -> Iterator[None]:
        """Set copies of the values, and ``inputs``. What the call may have changed stays, for the next call."""
        patches = []
        for (namespace, name), saved in {**self.get_values(), **inputs}.items():
            previous = namespace.values.get(name, _MISSING)
            if saved is not previous:
                value = _copy_value(saved)
                patches.append((namespace, name, previous, value, _compute_marker(value)))
                namespace.assign_value(name, value)
        try:
            yield
        finally:
            for namespace, name, previous, value, marker in patches:
                is_unchanged = type(value) not in _CONTAINER_TYPES and _compute_marker(value) == marker
                if is_unchanged and namespace.values.get(name, _MISSING) is value:
                    namespace.assign_value(name, previous)


class AttributeTracker:
    """Finds the attributes and buffers of the modules of ``model`` that change.

    Args:
        stateful_modules: Those whose calls are known to read what their earlier calls have assigned.

    Attributes:
        initial_values: Of each attribute that has changed, the value before that.
        externally_set_keys: The attributes that a step or a hook has changed.
    """

    def __init__(self, model: nn.Module, stateful_modules: set[nn.Module]) -> None:
        self.stateful_modules = stateful_modules
        self.initial_values: dict[Key, object] = {}
        self.externally_set_keys: set[Key] = set()
        self._namespaces: dict[nn.Module, list[_Namespace]] = {}
        self._subtrees: dict[nn.Module, dict[_Namespace, None]] = {}
        model_type: type = type(model)
        for module in (each for each in model.modules() if not isinstance(each, Metric)):
            # The other attributes of the outermost module are mostly the steps' counters and outputs.
            names = find_forward_names(model_type) if module is model else None
            has_buffers = get_buffers(module) and not is_library_module(type(module).__module__)
            namespaces = (vars(module), get_buffers(module)) if has_buffers else (vars(module),)
            self._namespaces[module] = [_Namespace(values, names) for values in namespaces]

    def find_changes(self, root: nn.Module, is_external: bool) -> dict[Key, object]:
        """Return the previous values of what has changed in ``root`` and its submodules since the last comparison."""
        subtree = self.get_subtree(root)
        changes = {(each, name): value for each in subtree for name, value in each.find_changes().items()}
        for key, value in changes.items():
            self.initial_values.setdefault(key, value)
        self.externally_set_keys.update(
            key for key in changes if is_external and key[1] not in key[0].tensor_containers
        )
        return changes

    def describe_call(self, root: nn.Module, excluded: set[Key]) -> CallAttributes:
        """Return what a call of ``root`` sees after ``find_changes``, without the ``excluded`` attributes."""
        keys = (key for key in self.initial_values if key[0] in self.get_subtree(root) and key not in excluded)
        return CallAttributes(self, root, {key: key[0].get_saved(key[1]) for key in keys}, len(self.initial_values))

    def drop_constant_layers(self) -> None:
        """Stop comparing the modules of known libraries that have not changed, which are most."""
        changing = {namespace for namespace, _ in self.initial_values}
        for module, namespaces in list(self._namespaces.items()):
            if is_library_module(type(module).__module__) and changing.isdisjoint(namespaces):
                del self._namespaces[module]
        self._subtrees.clear()

    def get_subtree(self, root: nn.Module) -> dict[_Namespace, None]:
        """Return the namespaces of ``root`` and its submodules that are compared."""
        if root not in self._subtrees:
            namespaces = (each for module in root.modules() for each in self._namespaces.get(module, ()))
            self._subtrees[root] = dict.fromkeys(namespaces)
        return self._subtrees[root]


class StepAttributes:
    """Tells what one call of a step sets from what its calls of modules set, which the passes set again.

    Args:
        scope: The module to compare around each call, if hooks may change more than the called one.
    """

    def __init__(self, tracker: AttributeTracker, scope: nn.Module | None) -> None:
        self.tracker = tracker
        self._scope = scope
        self._start_values: dict[Key, object] = {}  # of what has changed in this step
        self._set_by_calls: set[Key] = set()

    def begin_call(self, module: nn.Module, is_nested: bool) -> tuple[CallAttributes, dict[Key, Any]]:
        """Return what the call sees, and those of its attributes that differ from the start of the step."""
        changes = self._find_changes(module, not is_nested)
        self._set_by_calls = self._set_by_calls | changes if is_nested else self._set_by_calls - changes
        attributes = self.tracker.describe_call(module, self._set_by_calls)
        keys = attributes.values.keys() & self._start_values.keys() & self.tracker.externally_set_keys
        present = {key: key[0].values.get(key[1], _MISSING) for key in attributes.values if key in keys}
        return attributes, {
            key: value for key, value in present.items() if not _are_values_equal(self._start_values[key], value)
        }

    def finish_call(self, module: nn.Module) -> None:
        """Note what the call has set."""
        self._set_by_calls |= self._find_changes(module, False)

    def _find_changes(self, module: nn.Module, is_external: bool) -> set[Key]:
        changes = self.tracker.find_changes(module if self._scope is None else self._scope, is_external)
        self._start_values = changes | self._start_values
        return set(changes)
