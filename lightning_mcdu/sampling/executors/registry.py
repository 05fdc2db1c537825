"""The list of executors, and the combination of an executor with a memory layout."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_mcdu.sampling.executors.branching import BranchingExecutor
from lightning_mcdu.sampling.executors.caching import CachingExecutor
from lightning_mcdu.sampling.executors.loop import LoopExecutor
from lightning_mcdu.sampling.executors.protocol import Executor, ModelProfile, PassRequest
from lightning_mcdu.sampling.executors.runner import Batch, Runner
from lightning_mcdu.sampling.executors.stacked import StackedExecutor
from lightning_mcdu.sampling.executors.vmap import VmapExecutor
from lightning_mcdu.sampling.outputs import Leaves

# Fastest first.
EXECUTORS: list[type[Executor]] = [BranchingExecutor, VmapExecutor, StackedExecutor, CachingExecutor, LoopExecutor]


class ExecutionPath(NamedTuple):
    """An executor, and whether convolutions run in the channels-last layout."""

    executor: Executor
    channels_last: bool = False

    def __str__(self) -> str:
        return f"{self.executor.name} in channels-last" if self.channels_last else self.executor.name

    def run(self, runner: Runner, batch: Batch, rows: range, group: range, passes: range) -> Leaves:
        """Return the leaves ``[passes, samples, ...]`` for ``rows`` of ``batch``. ``passes`` lie within ``group``."""
        positions = range(passes.start - group.start, passes.stop - group.start)
        executor = self.executor if len(passes) > 1 else REFERENCE_PATH.executor
        return executor.run(PassRequest(runner, batch, rows, group, positions, runner.get_handlers(self.channels_last)))


REFERENCE_PATH = ExecutionPath(LoopExecutor())


def propose_paths(profile: ModelProfile, try_channels_last: bool) -> Iterator[ExecutionPath]:
    """Yield the paths to verify for a model, fastest first."""
    for executor_type in EXECUTORS:
        for executor in executor_type.propose(profile):
            if try_channels_last:
                yield ExecutionPath(executor, channels_last=True)
            yield ExecutionPath(executor)
