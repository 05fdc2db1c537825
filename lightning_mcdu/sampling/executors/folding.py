"""Running an operation once under vmap, with the passes folded into its batch axis.

This is for operations whose batching rule is missing or slow, or loses the memory format or autocast.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.sampling.internals import is_mapped
from lightning_mcdu.sampling.noise.folding import fold_passes_into_batch
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor

_ROWWISE_FUNCTIONS = (
    *(functional.linear, functional.batch_norm, functional.group_norm, functional.interpolate, functional.max_pool2d),
    *(getattr(torch, f"{kind}{ndim}d") for kind in ("conv", "conv_transpose") for ndim in (1, 2, 3)),
)


def add_folding_handlers(handlers: Mapping[Any, Handler]) -> dict[Any, Handler]:
    """Return ``handlers`` with the additions that vmap needs."""
    folding_handlers = {func: partial(_call_folded, handlers.get(func)) for func in _ROWWISE_FUNCTIONS}
    update_handlers = {Tensor.add_: partial(_update, torch.add), Tensor.mul_: partial(_update, torch.mul)}
    return {**handlers, **folding_handlers, **update_handlers}


def _call_folded(
    handler: Handler | None, mode: Interceptor, func: Any, /, input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    def call(rows: Tensor) -> Any:
        return handler(mode, func, rows, *args, **kwargs) if handler else func(rows, *args, **kwargs)

    if not is_mapped(input) or input.ndim < 2 or kwargs.get("training"):
        return call(input)
    has_mapped_argument = any(isinstance(value, Tensor) and is_mapped(value) for value in (*args, *kwargs.values()))
    return call(input) if has_mapped_argument else fold_passes_into_batch(call, [input], [0])


def _update(out_of_place: Any, mode: Interceptor, func: Any, /, input: Tensor, other: Any, **kwargs: Any) -> Any:
    """Handle ``input += other`` or ``input *= other``, which vmap rejects if only ``other`` varies by pass."""
    if isinstance(other, Tensor) and is_mapped(other) and not is_mapped(input):
        return mode.store(input, out_of_place(input, other, **kwargs).to(input.dtype))
    return func(input, other, **kwargs)
