"""All support for TorchScript. Function modes do not see inside a scripted module, whose state is stored in C++."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from lightning_mcdu.record import Site
from lightning_mcdu.sampling.internals import get_buffers

SCRIPTED_TYPES: tuple[type, ...] = (torch.jit.ScriptModule, torch.ScriptModule)  # the first wraps the second
_RECURRENT_ATTRIBUTES = ("mode", "num_layers", "dropout", "bidirectional")  # the constants of `nn.RNNBase`

exclude_from_scripting = torch.jit.unused


def is_scripted(module: object) -> bool:
    """Return whether ``module`` is a TorchScript module."""
    return isinstance(module, torch.jit.ScriptModule)


def is_scripted_from(module: nn.Module, module_type: type) -> bool:
    """Return whether ``module`` was scripted from a ``module_type``, of which TorchScript records only the name."""
    return isinstance(module, torch.jit.ScriptModule) and module.original_name == module_type.__name__


def set_mode_flag(module: nn.Module, training: bool) -> None:
    """Set ``module.training`` without calling ``train()`` or an overridden ``__setattr__``."""
    if is_scripted(module):
        module.training = training
    else:
        vars(module)["training"] = training


def describe_scripted_site(name: str, module: nn.Module) -> Site:
    """Return the site of the scripted module ``name``, with its dropout rate if it has one."""
    rates = [rate for attribute in ("p", "dropout") if isinstance(rate := getattr(module, attribute, None), float)]
    return Site(name, f"scripted {module.original_name}", rates[0] if rates else None)


def preserve_scripted_state(module: nn.Module, stack: ExitStack) -> None:
    """Put a scripted module in eval mode. Its flag and its buffer objects are restored when ``stack`` closes."""
    if hasattr(module, "training"):  # a frozen module has no flag
        stack.callback(setattr, module, "training", module.training)
        module.training = False
    buffers = get_buffers(module)
    for name, buffer in buffers.items():
        if buffer is not None:
            stack.callback(buffers.__setitem__, name, buffer)


def find_scripted_recurrent_layers(modules: Mapping[str, nn.Module]) -> frozenset[str]:
    """Return the names of the scripted recurrent layers. In train mode, they must run inside ``disable_cudnn``."""
    return frozenset(
        name
        for name, module in modules.items()
        if is_scripted(module) and all(hasattr(module, attribute) for attribute in _RECURRENT_ATTRIBUTES)
    )


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Disable cuDNN, whose recurrent dropout has a state that training shares and that no generator restores."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
