"""The one bounded walk over Python objects, and the inspection of types and functions that it needs."""

import dis
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, np.random.BitGenerator, random.Random)
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torch_geometric", "lightning", "pytorch_lightning", "lightning_mcdu"),
    *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "PIL", "matplotlib", "datasets", "transformers", "timm"),
}


def walk_objects(
    roots: Iterable[tuple[str, object]],
    visit: Callable[[str, Any], Iterable[object]],
    max_object_count: int,
    excluded: Mapping[int, object] = frozendict(),
) -> list[Any]:
    """Visit each object that ``roots`` lead to once, breadth first, and collect the random generators among them.

    Args:
        roots: The first objects, each with a name that all objects found through it inherit.
        visit: Takes the name and an object that is not a generator. Returns the objects to visit next.
        max_object_count: The number of objects to visit besides the roots. The most distant ones are left out.
        excluded: Objects that are not visited, by their ``id``.

    Returns:
        The generators of torch, NumPy and Python that were found.
    """
    seen = dict(excluded)  # it keeps the objects alive, so that no id is reused
    queue: deque[tuple[str, object]] = deque()
    for name, value in roots:
        if id(value) not in seen:
            seen[id(value)] = value
            queue.append((name, value))
    max_seen_count = len(seen) + max_object_count
    generators = []
    while queue:
        name, value = queue.popleft()
        if is_generator(value):
            generators.append(value)
            continue
        for reference in visit(name, value):
            if id(reference) not in seen and len(seen) < max_seen_count:
                seen[id(reference)] = reference
                queue.append((name, reference))
    return generators


def is_generator(value: object) -> bool:
    """Return whether ``value`` is a random generator of torch, NumPy or Python."""
    return issubclass(type(value), _GENERATOR_TYPES)


@lru_cache(4096)
def is_subclass_of_imported(value_type: type, qualified_names: tuple[str, ...]) -> bool:
    """Return whether ``value_type`` derives from one of the classes ``"module.Class"``, without importing any."""
    for qualified_name in qualified_names:
        module_name, _, class_name = qualified_name.rpartition(".")
        base = getattr(sys.modules.get(module_name), class_name, None)
        if isinstance(base, type) and issubclass(value_type, base):
            return True
    return False


def get_package(module_name: object) -> str:
    """Return the top-level package of the module ``module_name``."""
    return str(module_name).partition(".")[0]


def is_library_module(module_name: object) -> bool:
    """Return whether ``module_name`` is in a known library, whose functions hold none of the user's generators."""
    return get_package(module_name) in _LIBRARIES


def get_code_names(function: FunctionType) -> list[str]:
    """Return the attribute and global names in the code of ``function`` and of the functions nested in it."""
    return list(dict.fromkeys(name for code in _get_code_objects(function) for name in code.co_names))


def get_global_names(function: FunctionType) -> list[str]:
    """Return those of ``get_code_names(function)`` that are read or assigned as global variables."""
    return [name for code in _get_code_objects(function) for name in _find_global_names(code)]


@lru_cache(4096)
def _find_global_names(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]


def _get_code_objects(function: FunctionType) -> list[CodeType]:
    codes = [function.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return codes


def find_named_globals(function: FunctionType, should_search: Callable[[object], bool]) -> list[Any]:
    """Return the global variables that the code of ``function`` names.

    Args:
        function: The function to inspect.
        should_search: Takes the name of a module. Returns whether to resolve names in it, as for ``config.GENERATOR``.
    """
    names = get_code_names(function)
    namespaces = function.__globals__, sys.modules  # a module that the function imports is not among its globals
    values: list[Any] = [namespace[name] for namespace in namespaces for name in names if name in namespace]
    searched_ids = set()
    for value in values:
        if issubclass(type(value), ModuleType) and id(value) not in searched_ids:
            searched_ids.add(id(value))
            variables = object.__getattribute__(value, "__dict__")  # does not load a lazy module
            if should_search(variables.get("__name__")):
                values.extend(variables[name] for name in names if name in variables)
    return values
