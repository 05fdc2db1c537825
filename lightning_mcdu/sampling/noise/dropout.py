"""Handlers for torch's dropout and noise functions, which take their random numbers from the masks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.sampling.noise.interception import Draw, Handler, Interceptor
from lightning_mcdu.sampling.noise.thresholds import MaskThreshold

_SELU_FLOOR = 1.7580993408473766  # minus the value at which SELU saturates, which alpha dropout assigns


def apply_dropout(
    mode: Interceptor, draw: Draw, values: Tensor, axis_count: int | None = None, part: int = 0
) -> Tensor:
    """Apply inverted dropout with a mask that varies along the first ``axis_count`` axes, or along all if ``None``."""
    if axis_count is None or axis_count >= values.ndim:
        return mode.draw_values(draw, values.shape, values, draw.site.rate, part).mul_(values)
    mask = mode.draw_values(draw, values.shape[:axis_count], values, draw.site.rate, part)
    return values * mask[(..., *[None] * (values.ndim - axis_count))]


def _handle_dropout(
    kind: str,
    get_axis_count: Callable[[int], int],
    is_in_place_function: bool,
    mode: Interceptor,
    func: Any,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Tensor:
    draw = mode.add_dropout_draw(kind, p, training and train)
    if draw is None:
        return input
    rate = draw.site.rate or 0.0
    if not mode.can_supply(input):
        options = {"inplace": True} if inplace else {}
        return mode.delegate_to_torch(draw, lambda: func(input, rate, True, **options))
    if kind == "alpha dropout" and rate < 1:
        scale = ((_SELU_FLOOR**2 * rate + 1) * (1 - rate)) ** -0.5
        retained = apply_dropout(mode, draw, input + _SELU_FLOOR, get_axis_count(input.ndim)) * (1 - rate)
        dropped = (retained - _SELU_FLOOR * (1 - rate)) * scale
    else:
        dropped = apply_dropout(mode, draw, input, get_axis_count(input.ndim))
    return mode.store(input, dropped) if inplace or is_in_place_function else dropped


def _draw_noise(mode: Interceptor, kind: str, like: Tensor, p: float | Tensor = 0.5) -> Tensor | None:
    """Return Bernoulli, uniform or normal noise, or ``None`` if torch must draw it, as in a module in eval mode."""
    call_site = mode.find_call_site()
    if call_site in mode.noise_config.muted:
        mode.is_approximate |= kind != "normal"
        return (torch.zeros_like(like) + {"bernoulli": p, "uniform": 0.5, "normal": 0.0}[kind]).to(like.dtype)
    if call_site[0] not in mode.noise_config.flags or like.is_complex() or not mode.can_supply(like):
        return None
    rate = round(1 - p, 9) if kind == "bernoulli" and not isinstance(p, Tensor) else None
    draw = mode.add_draw(call_site, kind, rate)
    if not mode.supply:
        zeros = torch.zeros_like(like)
        if mode.observer:
            mode.observer.record_draw(draw, zeros)
        return (zeros + {"bernoulli": p, "uniform": mode.neutral_uniform, "normal": 0.0}[kind]).to(like.dtype)
    values = mode.draw_values(draw, like.shape, like, None)
    if kind == "normal":
        values = (2 * values - 1).erfinv() * 2**0.5
    values = (values < p if kind == "bernoulli" else values).to(like.dtype)
    if kind == "bernoulli" and not isinstance(p, Tensor):
        draw.threshold = MaskThreshold("lt", p)
    elif kind == "uniform" and values.shape[1:].numel() == 1 and not mode.vectorised:
        mode.thresholds.track(values, draw)
    return values


def _handle_factory(
    kind: str, create_empty: Callable[..., Tensor], mode: Interceptor, func: Any, /, *args: Any, **kwargs: Any
) -> Any:
    noise = None if kwargs.keys() & {"generator", "out"} else _draw_noise(mode, kind, create_empty(*args, **kwargs))
    return func(*args, **kwargs) if noise is None else noise


def _handle_bernoulli(mode: Interceptor, func: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_in_place = func is Tensor.bernoulli_
    p = args[0] if args else kwargs.get("p", 0.5 if is_in_place else input)
    noise = None if kwargs.keys() - {"p"} else _draw_noise(mode, "bernoulli", input, p)
    if noise is None:
        return func(input, *args, **kwargs)
    return mode.store(input, noise) if is_in_place else noise


def _handle_fill(kind: str, mode: Interceptor, func: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    noise = None if kwargs else _draw_noise(mode, kind, input)
    if noise is None:
        return func(input, *args, **kwargs)
    offset, second_parameter = args + (0.0, 1.0)[len(args) :]  # the mean and deviation, or the two bounds
    scale = second_parameter if kind == "normal" else second_parameter - offset
    return mode.store(input, offset + noise * scale)


def _handle_view(mode: Interceptor, func: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Fall back to ``reshape``, since a handler may return other strides than the model expects."""
    try:
        return func(input, *args, **kwargs)
    except RuntimeError:  # `reshape` raises again unless the strides were the cause
        return input.reshape(*args, *kwargs.values())


# The kind of each function, and the number of leading axes that its mask varies along, given the input's `ndim`.
_DROPOUT_KINDS: dict[Any, tuple[str, Callable[[int], int]]] = {
    functional.dropout: ("dropout", lambda ndim: ndim),
    functional.dropout1d: ("channel dropout", lambda ndim: ndim - 1),
    functional.dropout2d: ("channel dropout", lambda ndim: 2),
    functional.dropout3d: ("channel dropout", lambda ndim: 2 if ndim == 5 else 1),
    functional.alpha_dropout: ("alpha dropout", lambda ndim: ndim),
    functional.feature_alpha_dropout: ("alpha dropout", lambda ndim: 2),
}
_FUNCTIONAL_EQUIVALENTS = {
    "dropout": functional.dropout,
    "feature_dropout": functional.dropout2d,
    "alpha_dropout": functional.alpha_dropout,
    "feature_alpha_dropout": functional.feature_alpha_dropout,
}

DROPOUT_HANDLERS: dict[Any, Handler] = {
    **{func: partial(_handle_dropout, *kind, False) for func, kind in _DROPOUT_KINDS.items()},
    **{
        getattr(torch, name + suffix): partial(_handle_dropout, *_DROPOUT_KINDS[func], bool(suffix))
        for name, func in _FUNCTIONAL_EQUIVALENTS.items()
        for suffix in ("", "_")
    },
}
HANDLERS: dict[Any, Handler] = {
    **DROPOUT_HANDLERS,
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_), _handle_bernoulli),
    torch.rand: partial(_handle_factory, "uniform", torch.empty),
    torch.rand_like: partial(_handle_factory, "uniform", torch.empty_like),
    torch.randn: partial(_handle_factory, "normal", torch.empty),
    torch.randn_like: partial(_handle_factory, "normal", torch.empty_like),
    Tensor.uniform_: partial(_handle_fill, "uniform"),
    Tensor.normal_: partial(_handle_fill, "normal"),
    Tensor.view: _handle_view,
}
