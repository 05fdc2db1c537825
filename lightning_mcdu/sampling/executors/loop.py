"""The reference executor."""

from dataclasses import dataclass
from typing import override

from lightning_mcdu.sampling.executors.protocol import Executor, PassRequest
from lightning_mcdu.sampling.outputs import Leaves, concatenate_leaves


@dataclass(frozen=True)
class LoopExecutor(Executor):
    """Calls the model once for each pass."""

    name = "loop"
    max_pass_count = 1

    @override
    def run(self, request: PassRequest) -> Leaves:
        passes = [[leaf[None] for leaf in request.run_pass(position)] for position in request.positions]
        return concatenate_leaves(passes, 0)
