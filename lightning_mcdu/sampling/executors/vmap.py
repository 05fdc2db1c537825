"""The default executor."""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from lightning_mcdu.sampling.executors.folding import add_folding_handlers
from lightning_mcdu.sampling.executors.protocol import CallBudget, CallEstimate, Executor, PassRequest
from lightning_mcdu.sampling.executors.skips import add_skip_connection_handlers
from lightning_mcdu.sampling.noise.masks import Slots
from lightning_mcdu.sampling.outputs import Leaves

_MAX_PREFIX_OVERHEAD = 0.02  # the share of the work that repeating the prefix in each call may add


@dataclass(frozen=True)
class VmapExecutor(Executor):
    """Maps over the passes but not over the inputs, so that everything before the first draw runs once."""

    name = "vectorised"
    shares_prefix = True

    @override
    def run(self, request: PassRequest) -> Leaves:
        handlers = add_skip_connection_handlers(add_folding_handlers(request.handlers))

        def run_mapped_pass(position: Tensor) -> Leaves | Tensor:
            interceptor = request.runner.make_interceptor(Slots(request.keys, request.group, position), handlers)
            interceptor.vectorised = True
            leaves = request.call_model(interceptor)
            return leaves[0] if len(leaves) == 1 else leaves  # vmap is slower to unpack a container

        positions = torch.arange(request.positions.start, request.positions.stop, device=request.runner.adapter.device)
        outputs: Leaves | Tensor = torch.vmap(run_mapped_pass)(positions)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    @override
    def estimate_call(self, budget: CallBudget) -> CallEstimate:
        """Exceed the target, up to the memory of a plain call on the batch, where that amortises the prefix."""
        pass_bytes = budget.suffix_bytes * budget.min_sample_count
        max_bytes = max(budget.max_bytes, budget.prefix_bytes * budget.batch_size)
        amortising_count = min(budget.prefix_work_ratio / _MAX_PREFIX_OVERHEAD, max_bytes / pass_bytes)
        pass_count = max(budget.target_bytes / pass_bytes, amortising_count)
        return CallEstimate(pass_count, budget.prefix_bytes, budget.suffix_bytes)
