"""All private names of torch that sampling uses. tests/sampling/test_paths.py fails if one of them changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

COMPILED_MODULE_SUFFIX = "._orig_mod"  # `torch.compile` appends it to the name of the module that it wraps

NormBase = _NormBase
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
is_mapped = _functorch.is_batchedtensor
suspend_vmap = temporarily_pop_interpreter_stack  # vmap forbids random operations, even on unwrapped tensors
disable_function_modes = torch._C.DisableTorchFunction
disable_dispatch_modes = _disable_current_modes

# These run for each module in each batch, and `attrgetter` adds no Python frame.
get_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
get_state_dicts: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter(
    "__dict__", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
)
get_version: Callable[[Tensor], int] = attrgetter("_version")  # each in-place write increments it


def get_forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the forward hooks and forward pre-hooks of ``module``, by the ids of their handles."""
    return {**module._forward_hooks, **module._forward_pre_hooks}


def has_running_statistics(module: nn.Module) -> bool:
    """Return whether ``module`` is a norm layer that would use and store the batch's statistics in train mode."""
    return "running_mean" in module._buffers


def is_compiled_function(function: object) -> bool:
    """Return whether ``function`` is the result of ``torch.compile``."""
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_compiled(module: nn.Module) -> bool:
    """Return whether ``torch.compile`` was applied to ``module``, in any of the ways that torch and Lightning offer."""
    attributes = vars(module)
    has_compiled_forward = is_compiled_function(getattr(module, "forward", None))
    return has_compiled_forward or bool(attributes.get("_compiled_call_impl") or attributes.get("_compiler_ctx"))


def unwrap_mapped(tensor: Tensor) -> tuple[Tensor, int | None]:
    """Under vmap, return the tensor of all passes and its pass axis, which is ``None`` if all passes share it."""
    return _functorch._unwrap_batched(tensor, _functorch.current_level())


def wrap_mapped(tensor: Tensor, axis: int) -> Tensor:
    """Under vmap, return ``tensor`` mapped over ``axis``. This is the inverse of ``unwrap_mapped``."""
    return _functorch._add_batch_dim(tensor, axis, _functorch.current_level())


def get_mapped_version(tensor: Tensor) -> int:
    """Under vmap, return the version counter of ``tensor``."""
    return get_version(unwrap_mapped(tensor)[0])


def get_written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the dispatcher operator ``func`` writes to."""
    if not func._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


@contextmanager
def silence_vmap_fallbacks() -> Iterator[None]:
    """Suppress the warning that vmap emits when it loops over an operation that has no batching rule."""
    set_warning_enabled = _functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    set_warning_enabled(False)
    try:
        yield
    finally:
        set_warning_enabled(True)


def has_storage(tensor: Tensor) -> bool:
    """Return ``False`` for sparse tensors, for mapped tensors, and for subclasses that only wrap other tensors."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(tensor)


def is_inside_vmap() -> bool:
    """Return whether the caller runs under vmap or another transform of ``torch.func``."""
    return _functorch.peek_interpreter_stack() is not None
