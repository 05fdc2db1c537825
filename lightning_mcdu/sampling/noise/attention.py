"""Handlers for attention, whose fused kernels draw their own dropout."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.object_graph import is_subclass_of_imported
from lightning_mcdu.sampling.noise.dropout import apply_dropout
from lightning_mcdu.sampling.noise.interception import Draw, Handler, Interceptor

_QUERY_BLOCK_SIZE = 512  # keeps memory linear in the length, as in the fused kernels
_CAUSAL_BIAS_TYPE = ("torch.nn.attention.bias.CausalBias",)  # importing it would load the compiler


def _handle_attention(
    mode: Interceptor,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    draw = mode.add_dropout_draw("attention dropout", dropout_p, True)
    if draw is None:
        return func(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not mode.can_supply(query):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return mode.delegate_to_torch(
            draw, lambda: func(query, key, value, attn_mask, draw.site.rate, is_causal, **options)
        )
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    diagonal = 0 if is_causal else None
    mask_type: type = type(attn_mask)
    if is_subclass_of_imported(mask_type, _CAUSAL_BIAS_TYPE):  # it holds no values
        is_lower_right = vars(attn_mask)["variant"].name == "LOWER_RIGHT"
        diagonal = key.shape[-2] - query.shape[-2] if is_lower_right else 0
        attn_mask = None

    # As in torch: the arguments are rounded to autocast's type, but the scores and the softmax are in float32.
    device = query.device.type
    uses_autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if uses_autocast and query.dtype != torch.float64 else query.dtype
    compute_dtype = torch.promote_types(dtype, torch.float32)
    query, key, value = (tensor.to(dtype).to(compute_dtype) for tensor in (query, key, value))
    if uses_autocast and attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(dtype)
    with torch.autocast(device, enabled=False) if uses_autocast else nullcontext():
        return _compute_attention(mode, draw, query, key, value, attn_mask, diagonal, scale).to(dtype)


def _compute_attention(
    mode: Interceptor,
    draw: Draw,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    diagonal: int | None,
    scale: float | None,
) -> Tensor:
    """Compute attention on ``[..., length, features]``. Query ``i`` attends to the keys up to ``i + diagonal``."""
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    outputs = []
    for part, start in enumerate(range(0, query.shape[-2], _QUERY_BLOCK_SIZE)):
        rows = slice(start, start + _QUERY_BLOCK_SIZE)
        scores = query[..., rows, :] @ key.mT
        bias = attn_mask if attn_mask is None or attn_mask.shape[-2:-1] in ((), (1,)) else attn_mask[..., rows, :]
        if diagonal is not None:
            bias = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(start + diagonal)
        if bias is not None:
            if bias.dtype == torch.bool:
                bias = torch.zeros_like(bias, dtype=scores.dtype).masked_fill(~bias, -torch.inf)
            is_fully_masked = bias.isneginf().all(-1, keepdim=True)  # torch gives 0 for such a query, not NaN
            scores += bias.masked_fill(is_fully_masked, 0)
        output = apply_dropout(mode, draw, scores.softmax(-1), part=part) @ value
        outputs.append(output if bias is None else output.masked_fill_(is_fully_masked, 0))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)


def _handle_multi_head_attention(mode: Interceptor, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Intercept the calls inside ``multi_head_attention_forward``, which a mode otherwise sees as one call."""
    with mode:
        return torch.overrides.redispatch_function(func, (), args, kwargs)


HANDLERS: dict[Any, Handler] = {
    functional.scaled_dot_product_attention: _handle_attention,
    functional.multi_head_attention_forward: _handle_multi_head_attention,
}
