"""Checking, on each batch that needs it, the mode flags that had no effect in the trials.

Such a flag is set because it may enable noise in a branch that only some samples take. It may also change more than
the noise there, so a batch that can take another branch than the trial batch is first run with and without it.
"""

import copy
import logging
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import clone_batch, get_leaves, get_tensors
from lightning_mcdu.sampling.discovery.flag_trials import Flags, FlagTrials, bisect_valid_flags, has_exact_mean
from lightning_mcdu.sampling.discovery.tracing import Trace, TraceTarget
from lightning_mcdu.sampling.noise.handlers import HANDLERS
from lightning_mcdu.sampling.noise.interception import Interceptor, NoiseConfig
from lightning_mcdu.sampling.state.modules import are_tensors_equal

_log = logging.getLogger(__name__)


class FlagCheck(NamedTuple):
    """The effect of the unverified flags on one batch."""

    invalid_flags: Flags  # those that change more than the noise, and must not be set for this batch
    may_add_noise: bool  # whether the others may enable a site that the trials did not reach


@dataclass(frozen=True)
class FlagGuard:
    """The unverified flags of a model, and the batches for which they are known to be valid.

    Attributes:
        flags: The flags of modules with their own train-mode code that had no effect in the trials.
        branches_on_values: Whether Python reads values of the batch, so that each batch must be checked.
        valid_signatures: If not, the input signatures for which ``flags`` have no effect.
    """

    flags: Flags
    branches_on_values: bool
    valid_signatures: set[object] = field(compare=False)

    @classmethod
    def from_trace(cls, flags: Flags, trace: Trace, batch: Any) -> FlagGuard:
        """Create the guard of ``flags``, which had no effect on ``trace``, a call on ``batch``."""
        nodes = trace.graph.get_operations()
        branches_on_values = any(node.uses_inputs and (node.is_host_read or node.has_dynamic_shape) for node in nodes)
        return cls(flags, branches_on_values, {_get_signature(batch)} - {None})

    def needs_check(self, batch: Any) -> bool:
        """Return whether the model can take a branch for ``batch`` in which ``flags`` have not been checked."""
        return bool(self.flags) and (self.branches_on_values or _get_signature(batch) not in self.valid_signatures)

    def check(self, adapter: TraceTarget, batch: Any, noise_config: NoiseConfig) -> FlagCheck:
        """Compare the calls on ``batch`` under ``noise_config`` with and without ``flags``."""
        base_config = replace(noise_config, flags=noise_config.flags - self.flags)
        expected, base_draw_count = _call_with_mean_noise(adapter, batch, base_config)
        try:  # two untraced calls decide most cases, and are much faster than traces
            actual, draw_count = _call_with_mean_noise(adapter, batch, noise_config)
            is_equal = all(map(are_tensors_equal, expected, actual, strict=True))
        except Exception as error:
            _log.debug("The call with the unverified mode flags failed: %r", error)
            is_equal = False
        if not is_equal:
            trials = FlagTrials(_flatten_output(adapter), batch, base_config)
            valid_flags = bisect_valid_flags(frozenset(), self.flags, lambda flags: _only_adds_noise(trials, flags))
            return FlagCheck(self.flags - valid_flags, may_add_noise=bool(valid_flags))
        if draw_count == base_draw_count and not self.branches_on_values:
            self.valid_signatures.update({_get_signature(batch)} - {None})
        return FlagCheck(frozenset(), may_add_noise=draw_count != base_draw_count)


def _get_signature(batch: Any) -> object:
    """Return the sample shapes and the scalars of ``batch``, or ``None`` if Python can read other data from it."""
    leaves = get_leaves(batch)
    if not all(isinstance(leaf, Tensor | bool | int | None) for leaf in leaves):
        return None
    return tuple(leaf.shape[1:] if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def _call_with_mean_noise(adapter: TraceTarget, batch: Any, noise_config: NoiseConfig) -> tuple[list[Tensor], int]:
    """Return the output tensors and the number of draws."""
    active_config = replace(noise_config, flags=noise_config.flags | adapter.train_mode)
    interceptor = Interceptor(adapter.names_by_id, active_config, HANDLERS, None)
    inputs = clone_batch(batch)
    with adapter.enable_noise(noise_config, 0, trial=False), interceptor:
        output = adapter.call(inputs)
    return get_tensors(output), len(interceptor.draws)


def _flatten_output(adapter: TraceTarget) -> TraceTarget:
    """Return an adapter whose output is one tensor."""
    flat_adapter = copy.copy(adapter)
    flat_adapter.call = lambda batch: torch.cat([tensor.flatten() for tensor in get_tensors(adapter.call(batch))])
    return flat_adapter


def _only_adds_noise(trials: FlagTrials, flags: Flags) -> bool:
    """Return whether ``flags`` preserve the output, or add noise without a neutral value and remove no operation."""
    trace = trials.trace_flags(flags)
    if isinstance(trace, Exception):
        return False
    if trials.preserves_output(flags):
        return True
    base_sites = {draw.call_site for draw in trials.base_trace.draws}
    has_inexact_noise = any(not has_exact_mean(draw) for draw in trace.draws if draw.call_site not in base_sites)
    has_host_noise = trace.host_state != trials.base_trace.host_state
    return (has_inexact_noise or has_host_noise) and trials.preserves_operations(frozenset(), flags)
