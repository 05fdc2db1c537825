"""Convolutions in the channels-last layout, which is several times faster on the CPU, without changing the model."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.sampling.noise.interception import Handler, Interceptor


def make_channels_last_handlers() -> dict[Any, Handler]:
    """Return handlers that cache converted copies of the weights, and so are valid only until the weights change."""
    converted: dict[int, tuple[Tensor, Tensor]] = {}  # the original is held so that its id is not reused

    def convolve(mode: Interceptor, func: Any, /, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The output takes the layout of the weight, and later operations preserve it.
        if getattr(weight, "is_temporary", False):  # a cache of gathered shards would hold the whole model
            weight = _to_channels_last(weight)
        elif isinstance(weight, nn.Parameter):
            if id(weight) not in converted:
                converted[id(weight)] = weight, _to_channels_last(weight)
            weight = converted[id(weight)][1]
        return func(input, weight, *args, **kwargs)

    return {torch.conv2d: convolve, torch.conv_transpose2d: convolve, torch.cat: _concatenate}


def _to_channels_last(weight: Tensor) -> Tensor:
    """Convert ``weight``. Unlike ``to(memory_format=...)``, this does not copy a 1 x 1 kernel."""
    _, channels, height, width = weight.shape
    strides = height * width * channels, 1, width * channels, channels
    return weight.permute(0, 2, 3, 1).contiguous().as_strided(weight.shape, strides)


def _concatenate(mode: Interceptor, func: Any, /, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Preserve the layout when feature maps are concatenated along the channels under vmap."""
    if mode.vectorised and (*args, *kwargs.values()) == (1,) and all(part.ndim == 4 for part in tensors):
        return func([part.movedim(1, -1) for part in tensors], -1).movedim(-1, 1)
    return func(tensors, *args, **kwargs)
