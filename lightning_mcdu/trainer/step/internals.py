"""The private names of torch that recording a step needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from lightning_mcdu.patching import wrap_method
from lightning_mcdu.rng import LOCK
from lightning_mcdu.sampling.internals import disable_function_modes as disable_function_modes
from lightning_mcdu.sampling.internals import has_storage
from lightning_mcdu.sampling.internals import is_compiled as is_compiled

_CALL_IMPLEMENTATION: Callable[..., Any] = nn.Module._call_impl
_interceptors: list[Callable[..., Any]] = []

get_innermost_function_mode: Callable[[], object] = torch.overrides._get_current_function_mode


def _call_with_interceptors(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not _interceptors:
        return _CALL_IMPLEMENTATION(module, *args, **kwargs)
    method: Callable[..., Any] = partial(_CALL_IMPLEMENTATION, module)
    for interceptor in _interceptors:
        method = partial(interceptor, module, method)
    return method(*args, **kwargs)


def allow_interception() -> AbstractContextManager[None]:
    """Return a context in which ``intercept_module_calls`` is cheap. Changing ``nn.Module`` resets all subclasses."""
    return _set_call_implementation(_call_with_interceptors)


def suspend_interception() -> AbstractContextManager[None]:
    """Return a context without any interception, so that compiled code does not trace it."""
    return _set_call_implementation(_CALL_IMPLEMENTATION)


@contextmanager
def _set_call_implementation(function: Any) -> Iterator[None]:
    previous = nn.Module._call_impl
    if previous is function:
        yield
        return
    nn.Module._call_impl = function  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module._call_impl = previous  # type: ignore[method-assign]


@contextmanager
def intercept_module_calls(interceptor: Callable[..., Any], compiled_modules: Iterable[nn.Module]) -> Iterator[None]:
    """Send every call of a module, with its hooks, through ``interceptor(module, method, *args, **kwargs)``."""
    with allow_interception(), ExitStack() as stack:
        for module in (each for each in compiled_modules if each._compiled_call_impl):
            stack.enter_context(wrap_method(module, "_compiled_call_impl", partial(interceptor, module)))
        _interceptors.append(interceptor)
        stack.callback(_interceptors.remove, interceptor)
        yield


def get_forward_hook_stores(modules: Iterable[nn.Module], includes_global: bool) -> list[dict[int, Any]]:
    """Return the stores of forward hooks and forward pre-hooks of ``modules``, empty ones too."""
    stores = [store for module in modules for store in (module._forward_pre_hooks, module._forward_hooks)]
    global_stores = [module_globals._global_forward_pre_hooks, module_globals._global_forward_hooks]
    return global_stores + stores if includes_global else stores


def get_scoring_depth() -> int:
    """Return a number that is higher while this thread is inside one more of this package's own calls of a model."""
    return int(LOCK._recursion_count())  # type: ignore[attr-defined]


def takes_generator(overload: Any) -> bool:
    """Return whether an overload of a dispatcher operator has a parameter for a random generator."""
    return any(argument.name == "generator" for argument in overload._schema.arguments)


def get_storage_address(data: object) -> int:
    """Return the address of the memory of a dense tensor, also of a subclass, and 0 for anything else."""
    is_dense = isinstance(data, Tensor) and data.layout == torch.strided and not data.is_nested and has_storage(data)
    return data.untyped_storage().data_ptr() if is_dense else 0  # type: ignore[attr-defined]
