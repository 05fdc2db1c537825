"""Traces of one batch under different mode flags, and the checks that compare them."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from lightning_mcdu.sampling.discovery.tracing import (
    Trace,
    TraceTarget,
    compute_distance,
    get_rounding_tolerance,
    trace_call,
)
from lightning_mcdu.sampling.internals import get_forward_hooks, has_running_statistics
from lightning_mcdu.sampling.noise.interception import Draw, NoiseConfig
from lightning_mcdu.sampling.noise.masks import Masks, Slots
from lightning_mcdu.sampling.source_code import calls_dropout
from lightning_mcdu.sampling.state.modules import are_tensors_equal
from lightning_mcdu.sampling.torchscript import is_scripted

Flags = frozenset[str]  # the names of the modules in train mode

_MAX_ATTEMPT_COUNT = 4


class FlagTrials:
    """Traces a batch with additional mode flags, with each draw replaced by its mean, and caches the traces.

    Args:
        adapter: The model.
        batch: The inputs of all traces.
        base_config: The configuration to which each trace adds its flags.
        base_trace: The trace under ``base_config``, if it exists already.
    """

    def __init__(
        self, adapter: TraceTarget, batch: Any, base_config: NoiseConfig, base_trace: Trace | None = None
    ) -> None:
        self.adapter = adapter
        self.batch = batch
        self.base_config = base_config
        self.base_trace = base_trace or trace_call(adapter, batch, base_config)
        self._traces: dict[tuple[Flags, int], Trace | Exception] = {(frozenset(), 0): self.base_trace}
        self._draws_before_error: dict[Flags, list[Draw]] = {}

    def trace_flags(self, flags: Flags, attempt: int = 0) -> Trace | Exception:
        """Return the trace with ``flags``, or its error: in train mode a model may require targets, for example."""
        if (flags, attempt) not in self._traces:
            noise_config = replace(self.base_config, flags=self.base_config.flags | flags)
            try:
                self._traces[flags, attempt] = trace_call(self.adapter, self.batch, noise_config, attempt=attempt)
            except Exception as error:
                self._traces[flags, attempt] = error
                self._draws_before_error[flags] = self.adapter.last_draws
        return self._traces[flags, attempt]

    def run_pass(self, noise_config: NoiseConfig, seed: int = 0) -> Trace | Exception:
        """Return the trace of a call with real random numbers, or its error."""
        supply = Masks(seed, {}), Slots(np.zeros(1, np.uint64), range(1), 0)
        try:
            return trace_call(self.adapter, self.batch, noise_config, supply, seed)
        except Exception as error:
            return error

    def find_draws(self, flags: Flags) -> list[Draw]:
        """Return the distinct draws under ``flags``, except those in TorchScript, whose call site is unknown."""
        return self._deduplicate([draw for trace in self._iterate_attempts(flags) for draw in trace.draws])

    def find_callable_flags(self, flags: Flags) -> tuple[Flags, list[Draw]]:
        """Return the subset of ``flags`` under which the model raises no error, and all draws seen in the search."""
        draws: list[Draw] = []
        while isinstance(error := self.trace_flags(flags), Exception):
            draws += self._draws_before_error[flags]
            failing_module = next((name for name in self._get_traceback_modules(error) if name in flags), None)
            if failing_module is None:
                flags = bisect_valid_flags(
                    frozenset(), flags, lambda subset: isinstance(self.trace_flags(subset), Trace)
                )
            else:
                flags -= {failing_module}
        return flags, self._deduplicate(draws + self.find_draws(flags))

    def preserves_output(self, flags: Flags) -> bool:
        """Return whether the output and the buffers under ``flags`` are those of ``base_trace``."""
        expected = self.base_trace
        return any(
            self._preserves_state(trace)
            and compute_distance(trace.output, expected.output) <= get_rounding_tolerance(expected)
            for trace in self._iterate_attempts(flags)
        )

    def preserves_operations(self, reference_flags: Flags, flags: Flags) -> bool:
        """Return whether ``flags`` only add operations and keep the head, as noise without a neutral value must."""
        expected = self.trace_flags(reference_flags)
        assert isinstance(expected, Trace)
        for trace in self._iterate_attempts(flags):
            remaining_operations = iter(trace.tracer.operations)
            if (
                self._preserves_state(trace)
                and not trace.is_approximate
                and trace.tracer.get_origin(trace.output) == expected.tracer.get_origin(expected.output)
                and all(operation in remaining_operations for operation in expected.tracer.operations)
            ):
                return True
        return False

    def preserves_trace(self, reference_flags: Flags, flags: Flags) -> bool:
        """Return whether both sets of flags give the same operations, draws and output."""
        expected = self.trace_flags(reference_flags)
        actual = self.trace_flags(flags)
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            return False
        if expected.get_structure() != actual.get_structure():
            return False
        return compute_distance(expected.output, actual.output) <= get_rounding_tolerance(expected)

    def is_scripted_draw(self, draw: Draw) -> bool:
        """Return whether ``draw`` comes from inside a scripted module."""
        return is_scripted(self.adapter.modules[draw.site.module])

    def _iterate_attempts(self, flags: Flags) -> Iterator[Trace]:
        """Yield one trace, or several if random numbers may decide which layers run."""
        for attempt in range(_MAX_ATTEMPT_COUNT):
            trace = self.trace_flags(flags, attempt)
            if isinstance(trace, Exception):
                return
            yield trace
            if not trace.uses_untraced_rng and all(map(has_exact_mean, trace.draws)):
                return

    def _preserves_state(self, trace: Trace) -> bool:
        if any(draw.call_site in self.base_config.muted for draw in trace.draws):  # torch's own draws cannot be muted
            return False
        expected = self.base_trace
        if trace.output.shape != expected.output.shape or len(trace.buffers) != len(expected.buffers):
            return False
        return all(map(are_tensors_equal, trace.buffers, expected.buffers, strict=True))

    def _deduplicate(self, draws: list[Draw]) -> list[Draw]:
        return list({(draw.key, draw.site): draw for draw in draws if not self.is_scripted_draw(draw)}.values())

    def _get_traceback_modules(self, error: Exception) -> list[str]:
        """Return the names of the modules in the traceback of ``error``, innermost first."""
        owner_ids = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        return [
            self.adapter.names_by_id[owner_id]
            for owner_id in reversed(owner_ids)
            if owner_id in self.adapter.names_by_id
        ]


def has_exact_mean(draw: Draw) -> bool:
    """Return whether replacing ``draw`` by its mean gives the eval output, whatever the model does with it."""
    return draw.supplied and (draw.is_dropout or draw.site.kind == "normal")


def can_set_flag(module: nn.Module) -> bool:
    """Return whether a trial may put ``module`` in train mode. A norm layer needs hooks or dropout to be tried."""
    if not hasattr(module, "training"):
        return False
    if not has_running_statistics(module):
        return True
    if is_scripted(module):
        return False
    if calls_dropout(module):
        return not isinstance(module, nn.SyncBatchNorm)  # in train mode it would wait for the other ranks
    return bool(get_forward_hooks(module))


def bisect_valid_flags(accepted: Flags, candidates: Flags, is_valid: Callable[[Flags], bool]) -> Flags:
    """Return ``accepted`` with all ``candidates`` that keep it valid, which are tested in halves."""
    if not candidates or is_valid(accepted | candidates):
        return accepted | candidates
    if len(candidates) == 1:
        return accepted
    first_half = frozenset(sorted(candidates)[: len(candidates) // 2])
    accepted = bisect_valid_flags(accepted, first_half, is_valid)
    return bisect_valid_flags(accepted, candidates - first_half, is_valid)
