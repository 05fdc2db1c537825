"""Static hints about what a module's code can do in branches that no trial took.

The hints come from the torch attributes and functions that the code refers to, never from the names of its own
functions or classes. They select what is tried or guarded, so a false positive only costs time.
"""

import dis
import gc
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Flag, auto
from functools import lru_cache
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any, TypeGuard

import torch
from torch import nn

from lightning_mcdu.object_graph import (
    find_named_globals,
    get_code_names,
    get_global_names,
    get_package,
    is_library_module,
)
from lightning_mcdu.sampling.internals import get_forward_hooks
from lightning_mcdu.sampling.noise.dropout import DROPOUT_HANDLERS

_FRAMEWORK_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_ENTRY_POINTS = ("forward", "validation_step", "test_step", "predict_step")
_DROPOUT_FUNCTION_IDS = frozenset(map(id, DROPOUT_HANDLERS))


class _Usage(Flag):
    MODE_FLAG = auto()
    DROPOUT = auto()
    CUSTOM_MODE_FLAG = auto()  # in code outside torch
    CUSTOM_WEIGHT_ACCESS = auto()


def reads_mode_flag(module: nn.Module) -> bool:
    """Return whether the code of ``module`` reads an attribute ``training``."""
    return _Usage.MODE_FLAG in _find_module_usage(module)


def has_custom_train_mode(module: nn.Module) -> bool:
    """Return whether ``module`` reads ``training`` in code outside torch, where it may control more than noise."""
    return _Usage.CUSTOM_MODE_FLAG in _find_module_usage(module)


def calls_dropout(module: nn.Module) -> bool:
    """Return whether the methods of ``module`` refer to one of torch's dropout functions."""
    module_type: type = type(module)
    return _Usage.DROPOUT in _find_class_usage(module_type)


def find_conditional_dropout_owners(
    modules: Sequence[nn.Module], entry_points: Iterable[str], called: Collection[nn.Module], function_call_count: int
) -> list[nn.Module]:
    """Return those of ``modules`` with a method that branches on ``training``, and with dropout that was not called.

    Args:
        entry_points: Only these methods count, and those that the code of an earlier module names.
        called: The modules that were called in eval mode.
        function_call_count: The number of calls that these methods made of dropout functions then.
    """
    names = set(entry_points)
    owners = []
    for module in (each for each in dict.fromkeys(modules) if not is_torch_layer(each)):
        module_type: type = type(module)
        functions = dict(_walk_functions(_find_methods(module_type, names), module_type))
        own_names = {name for function in functions for name in get_code_names(function)}
        names |= own_names
        layers = (child for name, child in module.named_children() if name in own_names and child not in called)
        has_layer = any(map(calls_dropout, layers))
        call_site_count = sum(_count_dropout_references(*each) for each in functions.items())
        if (has_layer or call_site_count > function_call_count) and any(map(_branches_on_mode_flag, functions)):
            owners.append(module)
    return owners


def _count_dropout_references(function: FunctionType, references: list[object]) -> int:
    """Return how often the code of ``function`` names those of ``references`` that are dropout functions."""
    names = {getattr(each, "__name__", None) for each in references if id(each) in _DROPOUT_FUNCTION_IDS}
    count = sum(
        each.opname.startswith("LOAD") and each.argrepr.partition(" ")[0] in names
        for each in dis.get_instructions(function)
    )
    return max(count, min(1, len(names)))  # an import may have renamed it


def _branches_on_mode_flag(function: FunctionType) -> bool:
    """Whether ``function`` tests or stores an attribute ``training``, and does not only pass it to a call."""
    return any(
        first.argval == "training" and second.opname.startswith(("TO_BOOL", "POP_JUMP", "COPY", "STORE"))
        for first, second in pairwise(dis.get_instructions(function))
    )


def may_write_weights(module: nn.Module) -> bool:
    """Return whether ``module`` uses ``.data`` or ``no_grad``, which a write to a parameter needs in training."""
    return not is_torch_layer(module) and _Usage.CUSTOM_WEIGHT_ACCESS in _find_module_usage(module)


def is_torch_layer(module: nn.Module) -> bool:
    """Return whether torch defines the class of ``module``."""
    return type(module).__module__.startswith("torch.")


def _find_module_usage(module: nn.Module) -> _Usage:
    """Inspect the methods of ``module``, its hooks, and the functions in its attributes."""
    module_type: type = type(module)
    values = *vars(module).values(), *get_forward_hooks(module).values()
    functions = [value for value in values if _is_user_function(value)]
    return _find_class_usage(module_type) | _find_usage(functions, module_type)


@lru_cache(1024)
def _find_class_usage(module_type: type) -> _Usage:
    return _find_usage(_find_methods(module_type, _ENTRY_POINTS), module_type)


@lru_cache(1024)
def find_global_names(module_type: type) -> list[tuple[dict[str, Any], list[str]]]:
    """Return each namespace of the user code that ``forward`` leads to, with the global names that this code uses."""
    names_by_namespace: dict[int, tuple[dict[str, Any], list[str]]] = {}
    for function, _ in _walk_functions(_find_methods(module_type, ["forward"]), module_type):
        namespace = function.__globals__
        if not is_library_module(namespace.get("__name__")):
            names_by_namespace.setdefault(id(namespace), (namespace, []))[1].extend(get_global_names(function))
    return list(names_by_namespace.values())


@lru_cache(1024)
def find_forward_names(module_type: type) -> frozenset[str]:
    """Return the attribute and global names in the code that ``forward`` leads to."""
    functions = _walk_functions(_find_methods(module_type, ["forward"]), module_type)
    return frozenset(name for function, _ in functions for name in get_code_names(function))


def _walk_functions(functions: list[FunctionType], module_type: type) -> Iterator[tuple[FunctionType, list[object]]]:
    """Yield ``functions`` and the user functions and methods that they lead to, with the objects that each names."""
    for function in functions:
        references = find_named_globals(
            function, lambda name: get_package(name) == "torch" or not is_library_module(name)
        )
        references += _get_closure_values(function)
        yield function, references
        methods = _find_methods(module_type, get_code_names(function))
        callees = [*filter(_is_user_function, references), *methods, inspect.unwrap(function)]
        functions.extend({callee for callee in callees if type(callee) is FunctionType}.difference(functions))


def _find_usage(functions: list[FunctionType], module_type: type) -> _Usage:
    usage = _Usage(0)
    for function, references in _walk_functions(functions, module_type):
        names = get_code_names(function)
        is_custom = get_package(function.__module__) != "torch"  # a decorator copies it from the decorated function
        # A library's decorator reads the flag for other purposes than noise, such as gradient checkpointing.
        is_library_decorator = hasattr(function, "__wrapped__") and is_library_module(
            function.__globals__.get("__name__")
        )
        if "training" in names and not is_library_decorator:
            usage |= _Usage.MODE_FLAG | _Usage.CUSTOM_MODE_FLAG if is_custom else _Usage.MODE_FLAG
        if not _DROPOUT_FUNCTION_IDS.isdisjoint(map(id, references)):
            usage |= _Usage.DROPOUT
        if is_custom and ("data" in names or any(map(_is_no_grad, references))):
            usage |= _Usage.CUSTOM_WEIGHT_ACCESS
    return usage


def _find_methods(module_type: type, names: Iterable[str]) -> list[FunctionType]:
    """Return each definition of the methods ``names``, except those of ``nn.Module`` and Lightning."""
    bases = [
        base
        for base in module_type.__mro__
        if base is not nn.Module and get_package(base.__module__) not in _FRAMEWORK_PACKAGES
    ]
    members = [vars(base).get(name) for name in names for base in bases]
    members = [member.fget if isinstance(member, property) else member for member in members]
    functions = [member.__func__ if isinstance(member, staticmethod | classmethod) else member for member in members]
    return [function for function in functions if type(function) is FunctionType]


def _get_closure_values(function: FunctionType) -> list[object]:
    return [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]  # a cell may be empty


def _is_user_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and not is_library_module(value.__module__)


def _is_no_grad(value: object) -> bool:
    """Return whether ``value`` is ``torch.no_grad``, or the bound method that its decorator form stores."""
    return value is torch.no_grad or (type(value) is MethodType and isinstance(value.__self__, torch.no_grad))
