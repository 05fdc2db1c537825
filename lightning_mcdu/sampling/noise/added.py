"""Dropout before a layer that was built without it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn
from torch.nn import functional

from lightning_mcdu.patching import patch_attributes, wrap_method

_RATE_ATTRIBUTE = "_added_dropout_rate"
_ENABLED_ATTRIBUTE = "_is_added_dropout_enabled"


@contextmanager
def add_input_dropout(layer: nn.Module, rate: float) -> Iterator[None]:
    """Add dropout on the first argument of ``layer``. It ignores the mode flags; see ``enable_added_dropout``."""
    with (
        patch_attributes(layer, **{_RATE_ATTRIBUTE: rate, _ENABLED_ATTRIBUTE: False}),
        wrap_method(layer, "forward", MethodType(_forward_with_dropout, layer)),
    ):
        yield


def _forward_with_dropout(self: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``forward`` after the dropout. The interceptor attributes the draw to the module in ``self``."""
    rate = vars(self)[_RATE_ATTRIBUTE]
    is_enabled = vars(self)[_ENABLED_ATTRIBUTE]
    if args:
        return forward(functional.dropout(args[0], rate, is_enabled), *args[1:], **kwargs)
    name = next(iter(kwargs))
    return forward(**kwargs | {name: functional.dropout(kwargs[name], rate, is_enabled)})


def find_added_dropout(modules: Mapping[str, nn.Module]) -> dict[str, float]:
    """Return the rate of each of ``modules`` that has added dropout, by name."""
    return {name: rate for name, module in modules.items() if (rate := vars(module).get(_RATE_ATTRIBUTE))}


def enable_added_dropout(layer: nn.Module) -> None:
    """Enable the added dropout. Call it inside ``preserve_module_state``, which disables it again."""
    vars(layer)[_ENABLED_ATTRIBUTE] = True
