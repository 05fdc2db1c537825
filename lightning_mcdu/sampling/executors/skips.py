"""Convolving a skip connection once for all passes under vmap, as ``conv(cat(a, b)) = conv(a) + conv(b)``.

This saves about a quarter of the FLOPs of a U-Net whose dropout is in the bottleneck.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.sampling.internals import get_mapped_version, is_mapped
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def add_skip_connection_handlers(handlers: Mapping[Any, Handler]) -> dict[Any, Handler]:
    """Return handlers for one call of the model. ``handlers`` must have an entry for each convolution."""
    recorded: list[tuple[Tensor, int]] = []  # the latest concatenation and then its parts, each with its version

    def concatenate(mode: Interceptor, func: Any, /, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        handler = handlers.get(func)
        result = handler(mode, func, tensors, *args, **kwargs) if handler else func(tensors, *args, **kwargs)
        is_along_channels = (*args, *kwargs.values()) == (1,)
        is_splittable = is_along_channels and all(part.dtype == result.dtype and part.numel() for part in tensors)
        recorded.clear()
        if is_splittable and {is_mapped(part) for part in tensors} == {False, True}:
            recorded.extend((tensor, get_mapped_version(tensor)) for tensor in (result, *tensors))
        return result

    def convolve(mode: Interceptor, func: Any, /, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_recorded = bool(recorded) and recorded[0][0] is input
        is_unchanged = is_recorded and all(get_mapped_version(tensor) == version for tensor, version in recorded)
        parts = [tensor for tensor, _ in recorded[1:]]
        recorded.clear()
        if not is_unchanged or not args or input.shape[1] != weight.shape[1] or input.ndim != weight.ndim:
            return handlers[func](mode, func, input, weight, *args, **kwargs)
        pairs = zip(parts, weight.split([part.shape[1] for part in parts], 1), strict=True)
        mapped_pair, *other_pairs = sorted(pairs, key=lambda pair: not is_mapped(pair[0]))
        result = handlers[func](mode, func, *mapped_pair, *args, **kwargs)
        for pair in other_pairs:
            result += handlers[func](mode, func, *pair, None, *args[1:], **kwargs)  # without the bias
        return result

    return {**handlers, torch.cat: concatenate, **dict.fromkeys(_CONVOLUTIONS, convolve)}
