"""Handlers for the functions that a dispatch mode cannot trace: higher-order operators, and conversions to Python."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_tensors
from lightning_mcdu.sampling.internals import disable_dispatch_modes
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor


def _handle_cond(
    mode: Interceptor,
    func: Any,
    /,
    predicate: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    """Run ``torch.cond`` as a Python branch, so that dropout inside it is intercepted."""
    branch = if_true if predicate else if_false
    with mode:
        return branch(*operands)


def _handle_host_read(mode: Interceptor, func: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if mode.observer:
        mode.observer.record_operation("host read", [tensor], [])
    return func(tensor, *args, **kwargs)


def call_as_one_operation(name: str, mode: Interceptor, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``func``, which must not draw. A trace records it as the single operation ``name``."""
    if mode.observer is None:
        return func(*args, **kwargs)
    with disable_dispatch_modes():
        result = func(*args, **kwargs)
    mode.observer.record_operation(name, get_tensors(args), get_tensors(result))
    return result


HANDLERS: dict[Any, Handler] = {
    torch.ops.higher_order.cond: _handle_cond,
    torch.ops.higher_order.flex_attention: partial(call_as_one_operation, "flex_attention"),
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), _handle_host_read),
}
