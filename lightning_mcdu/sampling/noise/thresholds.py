"""Detecting uniform noise that a model turns into a mask, as in ``floor(rand(...) + keep)`` or ``rand(...) < keep``.

This runs in the passes too, which are not traced: the branching executor checks the threshold of every draw.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_tensors


class MaskThreshold(NamedTuple):
    """The conversion of uniform noise to a mask: a comparison with ``number``, or the "floor" of the sum with it."""

    operation: str
    number: float
    dtype: torch.dtype = torch.float32

    def apply(self, uniform: Tensor) -> Tensor:
        """Return the boolean mask for ``uniform``."""
        values = uniform.to(self.dtype)
        if self.operation == "floor":
            return (values + self.number).floor().bool()
        mask: Tensor = getattr(values, self.operation)(self.number)
        return mask


class _Draw(Protocol):
    threshold: MaskThreshold | None


class _TrackedNoise(NamedTuple):
    values: Tensor
    draw: _Draw
    shift: float | None  # the number that was added to the uniform noise


class ThresholdTracker:
    """Sets ``Draw.threshold`` for the draws whose only use in one call of the model is to compute one mask."""

    def __init__(self) -> None:
        self.tracked: dict[int, _TrackedNoise] = {}
        self._used_tensor_ids: set[int] = set()
        self._ambiguous_draws: list[_Draw] = []

    def track(self, values: Tensor, draw: _Draw, shift: float | None = None) -> None:
        """Track the uses of ``values``, which are the uniform noise of ``draw`` plus ``shift``."""
        self.tracked[id(values)] = _TrackedNoise(values, draw, shift)
        self._used_tensor_ids.discard(id(values))

    def record_call(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Record a call of the torch function ``name``."""
        used_noise = [self.tracked[id(tensor)] for tensor in get_tensors((args, kwargs)) if id(tensor) in self.tracked]
        for values, draw, shift in used_noise:
            is_first_use = id(values) not in self._used_tensor_ids and draw not in self._ambiguous_draws
            is_simple_use = is_first_use and not kwargs and args[0] is values
            has_scalar_operand = is_simple_use and shift is None and type(args[-1]) is float
            self._used_tensor_ids.add(id(values))
            if has_scalar_operand and name in ("add", "add_"):
                self.track(result, draw, args[1])
            elif has_scalar_operand and name in ("lt", "le", "gt", "ge"):
                draw.threshold = MaskThreshold(name, args[1], values.dtype)
            elif is_simple_use and shift is not None and name in ("floor", "floor_"):
                draw.threshold = MaskThreshold("floor", shift, values.dtype)
                if result is values:
                    del self.tracked[id(values)]
            else:
                draw.threshold = None
                self._ambiguous_draws.append(draw)
