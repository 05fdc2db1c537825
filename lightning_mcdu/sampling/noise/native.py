"""Noise that torch's own kernels draw from the seeded global generator.

Dropout and attention keep their fused kernels. Stacked recurrent layers still run one by one, each with its own
kernel: cuDNN's recurrent dropout has a state that cannot be restored, so using it would change training.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.sampling.internals import is_mapped, suspend_vmap, unwrap_mapped, wrap_mapped
from lightning_mcdu.sampling.noise.folding import fold_passes_into_batch
from lightning_mcdu.sampling.noise.handlers import HANDLERS
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor
from lightning_mcdu.sampling.noise.masks import Masks, SiteKey, Slots


@dataclass
class NativeMasks(Masks):
    """Masks from torch's generator, for the draws that have no fused kernel, such as channel dropout."""

    precomputed_sites: Collection[SiteKey] = ()  # these keep stratified masks, which an executor computes in advance

    @override
    def draw(
        self, site: SiteKey, part: int, slots: Slots, shape: Sequence[int], like: Tensor, rate: float | None
    ) -> Tensor:
        if site in self.precomputed_sites:
            return super().draw(site, part, slots, shape, like, rate)
        pass_count = _count_mapped_passes(slots)
        dtype, device = like.dtype, like.device

        def draw_values(*shape: int) -> Tensor:
            if rate is None:
                return torch.rand(shape, dtype=torch.float32, device=device).clamp_min_(2.0**-24)
            return torch.empty(shape, dtype=dtype, device=device).bernoulli_(1 - rate).div_(1 - rate or 1)

        if not pass_count:
            return draw_values(*shape)
        with suspend_vmap():
            values = draw_values(pass_count, *shape)
        return wrap_mapped(values, 0)


def _count_mapped_passes(slots: Slots) -> int:
    """Return the number of passes that vmap maps over, or 0 outside vmap."""
    position = slots.position
    return len(unwrap_mapped(position)[0]) if isinstance(position, Tensor) and is_mapped(position) else 0


def _expand_to_passes(mode: Interceptor, tensor: Tensor) -> Tensor:
    """Under vmap, return a view of ``tensor`` that is mapped over the passes."""
    assert mode.supply
    return (
        tensor
        if is_mapped(tensor)
        else wrap_mapped(tensor.expand(_count_mapped_passes(mode.supply[1]), *tensor.shape), 0)
    )


def _handle_dropout(
    mode: Interceptor, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    draw = mode.add_dropout_draw("dropout", p, training)
    if draw is None:
        return input
    if not mode.vectorised or input.is_nested:
        return func(input, draw.site.rate, True, inplace)
    values, axis = unwrap_mapped(_expand_to_passes(mode, input))
    with suspend_vmap():
        values = func(values, draw.site.rate)
    dropped = wrap_mapped(values, axis or 0)
    return mode.store(input, dropped) if inplace else dropped


def _handle_attention(
    mode: Interceptor,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Call the fused kernel on ``[batch, heads, length, width]``. Under vmap, fold the passes into the batch."""
    if mode.vectorised and not all(tensor.ndim == 4 and len(tensor) == len(query) for tensor in (query, key, value)):
        return HANDLERS[func](mode, func, query, key, value, attn_mask, dropout_p, is_causal, **options)
    draw = mode.add_dropout_draw("attention dropout", dropout_p, True)
    rate = draw.site.rate if draw else 0.0
    if not mode.vectorised:
        return func(query, key, value, attn_mask, rate, is_causal, **options)

    def call_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = attn_mask) -> Any:
        with suspend_vmap():
            return func(query, key, value, mask, rate, is_causal, **options)

    tensors = [_expand_to_passes(mode, query) if draw else query, key, value]
    if attn_mask is not None and (is_mapped(attn_mask) or (attn_mask.ndim == 4 and len(attn_mask) > 1)):
        tensors.append(attn_mask[(None,) * (4 - attn_mask.ndim)].expand(len(query), -1, -1, -1))
    return fold_passes_into_batch(call_kernel, tensors, [0] * len(tensors))


NATIVE_HANDLERS: dict[Any, Handler] = {
    functional.dropout: _handle_dropout,
    functional.scaled_dot_product_attention: _handle_attention,
}
