"""Retrying a failed call of the model: in smaller calls, without the cached prefix, or with the loop."""

from collections.abc import Callable
from typing import NamedTuple

from lightning_mcdu.errors import describe_error
from lightning_mcdu.sampling.executors.registry import REFERENCE_PATH, ExecutionPath
from lightning_mcdu.sampling.limits import CallLimit, CallSize, is_out_of_memory
from lightning_mcdu.sampling.noise.masks import split_evenly
from lightning_mcdu.sampling.outputs import Leaves, concatenate_leaves
from lightning_mcdu.sampling.plan_cache import CachedPlan
from lightning_mcdu.sampling.planning import PREFIX_REUSE

type ModelCall = Callable[[range, range], Leaves]  # takes rows and passes; returns leaves `[passes, rows, ...]`


class Strategy(NamedTuple):
    """How the model is currently called."""

    path: ExecutionPath
    reuses_prefix: bool = True
    fallbacks: tuple[str, ...] = ()  # the name of each optimisation that was disabled, and the reason


class CallRecovery:
    """Keeps calls within the plan's limit, which all samplers of the plan share, and retries those that fail."""

    def __init__(self, cached_plan: CachedPlan, batch_size: int) -> None:
        self.strategy = Strategy(cached_plan.plan.path)
        self._cached_plan = cached_plan
        self._is_separable = cached_plan.plan.is_separable
        self._accepted_sizes = batch_size, cached_plan.plan.max_tested_size

    def run(self, call: ModelCall, rows: range, passes: range, has_prefix: bool = False) -> Leaves:
        """Run ``call``, which reads ``self.strategy``. If no retry succeeds, restore the strategy and the limit."""
        initial_strategy = self.strategy
        initial_limit = self._cached_plan.limit
        try:
            return self._run_with_retries(call, rows, passes, has_prefix, initial_limit)
        except BaseException:
            self.strategy = initial_strategy
            self._cached_plan.limit = initial_limit
            raise

    def _run_with_retries(
        self, call: ModelCall, rows: range, passes: range, has_prefix: bool, initial_limit: CallLimit
    ) -> Leaves:
        def run_part(rows: range, passes: range) -> Leaves:
            return self._run_with_retries(call, rows, passes, has_prefix, initial_limit)

        while True:
            size = self._cached_plan.limit.clamp(CallSize(len(rows), len(passes), self._is_separable is not False))
            if size.pass_count < len(passes):
                return concatenate_leaves([run_part(rows, part) for part in split_evenly(passes, size.pass_count)], 0)
            if size.sample_count < len(rows):
                return concatenate_leaves([run_part(part, passes) for part in split_evenly(rows, size.sample_count)], 1)
            try:
                return self._check_rows(call(rows, passes), len(rows))
            except Exception as error:
                if lower_limit := self._lower_limit(error, size):
                    self._cached_plan.limit = lower_limit
                elif not self._disable_optimisation(error, has_prefix):
                    raise
                elif not is_out_of_memory(error):  # the size of the call was not the cause
                    self._cached_plan.limit = initial_limit

    def _check_rows(self, leaves: Leaves, sample_count: int) -> Leaves:
        """Raise if the model dropped rows of a batch that is larger than any it is known to accept."""
        if self._is_separable and sample_count > max(self._accepted_sizes):
            for leaf in leaves:
                if leaf.shape[1:2] != (sample_count,):
                    raise RuntimeError(f"The model returned {list(leaf.shape[1:])} for {sample_count} samples.")
        return leaves

    def _lower_limit(self, error: Exception, size: CallSize) -> CallLimit | None:
        """Return a lower limit if ``size`` may have caused ``error``. Some models have a fixed maximum batch size."""
        limit = self._cached_plan.limit
        if is_out_of_memory(error):
            return limit.back_off(error, size)
        copies_rows = self.strategy.path.executor.copies_rows and size.pass_count > 1
        row_count = size.sample_count * size.pass_count if copies_rows else size.sample_count
        smaller_sizes = [accepted for accepted in self._accepted_sizes if accepted < row_count]
        if not (self._is_separable and smaller_sizes):
            return None
        return limit.lower(error, size, max(smaller_sizes), bounds_rows=copies_rows)

    def _disable_optimisation(self, error: Exception, has_prefix: bool) -> bool:
        """Disable prefix reuse, or else the executor. Return ``False`` if neither was in use."""
        path, reuses_prefix, fallbacks = self.strategy
        reason = describe_error(error)
        if has_prefix and reuses_prefix:
            self.strategy = Strategy(path, False, (*fallbacks, f"{PREFIX_REUSE}: {reason}"))
        elif path != REFERENCE_PATH:
            self.strategy = Strategy(REFERENCE_PATH, reuses_prefix, (*fallbacks, f"{path}: {reason}"))
        else:
            return False
        return True
