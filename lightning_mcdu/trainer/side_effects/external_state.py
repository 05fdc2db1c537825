"""The objects that a step or a hook can change, found by following the attribute and global names in its code."""

import gc
import io
import itertools
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ProxyType

import numpy as np
from torch import Tensor, nn

from lightning_mcdu.batch_tree import is_plain_tensor
from lightning_mcdu.object_graph import get_code_names, get_global_names, is_library_module, walk_objects
from lightning_mcdu.patching import WrappedMethod
from lightning_mcdu.sampling.internals import is_compiled_function
from lightning_mcdu.sampling.state.modules import EXTERNAL_NAME, preserve_module_state, should_copy
from lightning_mcdu.sampling.state.snapshots import GlobalVariables, holds_resource, list_items
from lightning_mcdu.sampling.torchscript import SCRIPTED_TYPES
from lightning_mcdu.trainer.namespaces import LightningModule
from lightning_mcdu.trainer.side_effects.stubs import is_replaceable, make_stub

type _Variable = tuple[dict[Any, Any], Any]  # a namespace and a key

_CONTAINER_TYPES = (list, dict, set, deque)
_FUNCTION_WRAPPER_TYPES = (MethodType, WrappedMethod, partial, staticmethod, classmethod, property)
_SCALAR_TYPES = frozenset((bool, int, float, str, type(None), nn.Parameter))
_MAX_OBJECT_COUNT = 3000
_MAX_ARRAY_BYTES = 2**21  # in total, since each call copies them; the larger ones ignore writes
_MAX_SHORT_LENGTH = 16  # a longer container holds samples or outputs, and only the containers in it are searched


class ExternalState:
    """Searches from the methods ``method_names`` of ``module``, its datamodule and ``owners``, without running them.

    Attributes:
        objects: Containers, namespaces, classes, variables, arrays, tensors and random generators.
        compiled_functions: The results of ``torch.compile`` that the code names.
    """

    def __init__(self, module: LightningModule, method_names: Iterable[str], owners: Iterable[object] = ()) -> None:
        trainer = module.trainer
        datamodule = getattr(trainer, "datamodule", None)
        containers = [each for each in _get_attributes(datamodule).values() if isinstance(each, _CONTAINER_TYPES)]
        # The step reaches these through properties.
        roots = [module, trainer, datamodule, trainer.train_dataloader, trainer.val_dataloaders, *owners]
        roots += [each.param_groups for each in trainer.optimizers]
        roots += [*containers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        self._module_ids = set(map(id, module.modules()))
        self._names = {*method_names, "__call__"}
        name_count = 0
        while name_count < len(self._names):  # a function may name attributes of objects that were searched before it
            name_count = len(self._names)
            self.objects: list[Any] = []
            self.compiled_functions: list[FunctionType] = []
            self._iterators: list[_Variable] = []
            self._write_targets: list[_Variable] = []
            generators = walk_objects((("", root) for root in roots), self._visit_object, _MAX_OBJECT_COUNT)
        arrays = sorted((each for each in self.objects if type(each) is np.ndarray), key=attrgetter("nbytes"))
        array_count = bisect(list(itertools.accumulate(each.nbytes for each in arrays)), _MAX_ARRAY_BYTES)
        self._copied_array_ids = set(map(id, arrays[:array_count]))
        self.objects = (
            [each for each in self.objects if type(each) is not np.ndarray] + arrays[:array_count] + generators
        )

    @property
    def has_iterators(self) -> bool:
        """Whether the step may take items from an iterator, which cannot be put back."""
        return bool(self._iterators)

    def preserve_objects(self, other_objects: Iterable[object] = ()) -> AbstractContextManager[object]:
        """Return a context that restores ``objects``, other than large tensors, and ``other_objects`` on exit."""
        objects = (each for each in self.objects if not issubclass(type(each), Tensor) or _is_restorable(each))
        return preserve_module_state(nn.Module(), written=[EXTERNAL_NAME], external=[*objects, *other_objects])

    def replace_iterators(self, item: object) -> AbstractContextManager[None]:
        """Return a context in which the iterators yield ``item``."""
        return _replace_variables(self._iterators, lambda _: itertools.repeat(item))

    @contextmanager
    def discard_writes(self) -> Iterator[None]:
        """Replace the open files, the writers and the arrays that are not among ``objects`` in this context."""

        def replace_value(value: object) -> object:
            return value if id(value) in self._copied_array_ids else make_stub(value, stack)

        with ExitStack() as stack, _replace_variables(self._write_targets, replace_value):
            yield

    def _visit_object(self, _: str, value: Any) -> list[object]:
        return [each for each in self._list_references(value) if type(each) not in _SCALAR_TYPES]

    def _list_references(self, value: Any) -> Iterable[object]:
        value_type: Any = type(value)
        if value_type is FunctionType:
            return self._search_function(value)
        if issubclass(value_type, _FUNCTION_WRAPPER_TYPES):
            return gc.get_referents(value)
        if issubclass(value_type, type):
            if is_library_module(value.__module__):
                return ()
            self.objects.append(value)
            return [*value.__bases__, *(each for name, each in vars(value).items() if name in self._names)]
        if issubclass(value_type, ModuleType):
            namespace = _get_attributes(value)
            is_library = is_library_module(namespace.get("__name__"))
            return () if is_library else self._search_globals(namespace, [*self._names & namespace.keys()])
        self.objects.append(value)
        if value_type is CellType:
            return gc.get_referents(value)
        if issubclass(value_type, (*_CONTAINER_TYPES, tuple)):
            return self._search_container(value)
        attributes = _get_attributes(value)
        if not attributes and is_library_module(value_type.__module__):
            return ()
        non_files = {name: each for name, each in attributes.items() if not issubclass(type(each), io.IOBase)}
        if issubclass(value_type, Tensor) or (holds_resource(non_files) and not issubclass(value_type, nn.Module)):
            return ()
        self.objects.append(attributes)
        if issubclass(value_type, nn.Module) and id(value) not in self._module_ids:  # such as an average of the weights
            self.objects += [*value.parameters(), *value.buffers()]
        is_eager_module = issubclass(value_type, nn.Module) and not issubclass(value_type, SCRIPTED_TYPES)
        submodules = attributes.get("_modules", {}) if is_eager_module else {}
        return [value_type, *self._read_names(attributes, self._names), *self._read_names(submodules, self._names)]

    def _search_function(self, function: FunctionType) -> Iterable[object]:
        if is_compiled_function(function):
            self.compiled_functions.append(function)
        if is_library_module(function.__globals__.get("__name__")):
            return [vars(function).get("__wrapped__")]
        self._names.update(get_code_names(function))
        return [*(function.__closure__ or ()), *self._search_globals(function.__globals__, get_global_names(function))]

    def _search_globals(self, namespace: dict[str, Any], names: list[str]) -> list[object]:
        self.objects.append(GlobalVariables(namespace, names))
        return self._read_names(namespace, set(names))

    def _search_container(self, container: Any) -> list[object]:
        items = list_items(container)
        if len(container) > _MAX_SHORT_LENGTH:
            return [item for item in items if type(item) in _CONTAINER_TYPES]
        return self._read_names(container, set(container)) if type(container) is dict else items

    def _read_names(self, namespace: dict[Any, Any], names: set[Any]) -> list[object]:
        """Return the values of ``names``, and note those that a call can replace."""
        values = {name: namespace[name] for name in names.intersection(namespace)}
        for name, value in values.items():
            if is_replaceable(value):
                self._write_targets.append((namespace, name))
            elif hasattr(type(value), "__next__") and not callable(value) and type(value) is not ProxyType:
                self._iterators.append((namespace, name))
        return list(values.values())


@contextmanager
def _replace_variables(variables: list[_Variable], replace: Callable[[object], object]) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace, key in variables:
            if (value := namespace.get(key)) is not None:
                stack.callback(namespace.__setitem__, key, value)
                namespace[key] = replace(value)
        yield


def _is_restorable(tensor: Tensor) -> bool:
    return is_plain_tensor(tensor) and should_copy(tensor) and not tensor.is_inference()


def _get_attributes(value: object) -> dict[str, Any]:
    """Return ``vars(value)`` or an empty dict. Unlike ``vars``, it does not load a lazy module or proxy."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
    return attributes
