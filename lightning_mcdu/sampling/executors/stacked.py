"""The executor for models that ``torch.vmap`` rejects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import override

import torch

from lightning_mcdu.sampling.executors.protocol import Executor, ModelProfile, PassRequest
from lightning_mcdu.sampling.noise.masks import Slots
from lightning_mcdu.sampling.outputs import Leaves


@dataclass(frozen=True)
class StackedExecutor(Executor):
    """Repeats each sample along the batch axis, once for each pass."""

    name = "stacked"
    copies_rows = True

    @classmethod
    @override
    def propose(cls, profile: ModelProfile) -> Iterable[Executor]:
        return [cls()] if profile.is_separable else []

    @override
    def run(self, request: PassRequest) -> Leaves:
        sample_count, pass_count = len(request.rows), len(request.positions)
        positions = torch.arange(request.positions.start, request.positions.stop, device=request.runner.adapter.device)
        # Without a known sample axis, the copies of a sample differ because they are different rows of one mask.
        row_positions = positions.repeat(sample_count) if request.runner.masks.layouts else request.positions[0]
        slots = Slots(request.keys.repeat(pass_count), request.group, row_positions)
        leaves = request.call_model(request.make_interceptor(slots), repeats=pass_count)
        return [torch.unflatten(leaf, 0, (sample_count, pass_count)).transpose(0, 1) for leaf in leaves]
