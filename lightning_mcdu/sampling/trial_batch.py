"""Selecting the few samples that trials run on, and testing whether a batch's samples are independent."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mcdu.batch_tree import clone_batch, get_tensors, map_leaves, select_rows
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.tracing import Trace, compute_distance, get_rounding_tolerance
from lightning_mcdu.sampling.limits import CallSize, abort_trials_on_out_of_memory
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.sampling.outputs import (
    OutputStructure,
    OutputTree,
    get_output_leaves,
    make_output_reducer,
    subsample_leaves,
)
from lightning_mcdu.sampling.policy import fit_device_policy

_log = logging.getLogger(__name__)

TRIAL_PASSES = range(1, 3)
_MAX_TRIAL_SAMPLES = 3


class BatchProfile(NamedTuple):
    """The result of calling the model on a whole batch with dropout off."""

    inputs: Any
    size: int
    output: OutputTree  # with `has_rows` and several samples: the rows of `_choose_rows`, subsampled
    has_rows: bool  # whether each leaf has a row for each sample
    memory_budget_bytes: int  # for a trial's largest tensor, so that it needs no more memory than validation
    sample_bytes: float  # of the call's largest tensor, for one sample


@dataclass(frozen=True)
class TrialBatch:
    """A few samples if they are independent, and otherwise the whole batch."""

    adapter: ModelAdapter  # its `call` returns `reduce_output(output)`, and may raise `TrialOutOfMemory`
    inputs: Any
    size: int
    is_separable: bool | None  # None: unknown, because only one sample fits in memory
    eval_trace: Trace
    output_spec: OutputStructure
    reduce_output: Callable[[OutputTree], Tensor]


def matches_trace(output: Tensor, trace: Trace) -> bool:
    """Return whether ``output`` equals ``trace.output`` up to rounding."""
    return compute_distance(output, trace.output) <= get_rounding_tolerance(trace)


def profile_batch(adapter: ModelAdapter, inputs: Any, size: int) -> BatchProfile:
    """Call the model on the batch with dropout off. Its errors propagate to the user."""
    with abort_trials_on_out_of_memory(CallSize(size, 1, True)):
        trace = adapter.trace(inputs, NoiseConfig())
    output = trace.output
    has_rows = {leaf.shape[:1] for leaf in get_tensors(output)} == {(size,)}
    if has_rows and size > 1:
        output = map_leaves(output, subsample_leaves(get_output_leaves(output)).get)
        output = select_rows(output, size, _choose_rows(size))
    largest_bytes = max(trace.tracer.footprint.largest)
    budget_bytes = max(largest_bytes, fit_device_policy(adapter.device).max_tensor_bytes)
    return BatchProfile(inputs, size, output, has_rows, budget_bytes, largest_bytes / size)


def choose_trial_batch(adapter: ModelAdapter, profile: BatchProfile, max_samples: int) -> TrialBatch:
    """Return up to three samples if the model treats samples independently, and otherwise the whole batch."""
    affordable_count = max(profile.size, int(profile.memory_budget_bytes / max(1, profile.sample_bytes)))
    count = min(_MAX_TRIAL_SAMPLES, max_samples, affordable_count)
    if count * len(TRIAL_PASSES) * profile.sample_bytes > profile.memory_budget_bytes / 2:
        count = min(count, 2)  # an executor's trial may have a row for each sample and pass
    if count == 1:
        return _make_trial_batch(adapter, profile.inputs, 1, None)
    trial_batch = _select_independent_samples(adapter, profile, count)
    if trial_batch is None and count > profile.size == 2:  # the model may accept no more rows than its batches have
        trial_batch = _select_independent_samples(adapter, profile, 2)
    return trial_batch or _make_trial_batch(adapter, profile.inputs, profile.size, False)


def _choose_rows(size: int) -> list[int]:
    """The first sample changes its row, so that an input which holds row numbers does not seem independent."""
    return [size - 1, 0, size // 2]


def _select_independent_samples(adapter: ModelAdapter, profile: BatchProfile, count: int) -> TrialBatch | None:
    """Return ``count`` samples, if on their own they get the same outputs as in the batch."""
    rows = _choose_rows(profile.size)[:count]
    try:
        trial_batch = _make_trial_batch(adapter, select_rows(profile.inputs, profile.size, rows), count, True)
        expected = trial_batch.reduce_output(profile.output)
        if profile.size == 1:  # `squeeze()` may have dropped the batch axis
            expected = expected.reshape(1, *trial_batch.eval_trace.output.shape[1:])
        elif not profile.has_rows:
            return None
        expected = expected[rows] if profile.size == 1 else expected[:count]
        if not (matches_trace(expected, trial_batch.eval_trace) and _ignores_other_samples(trial_batch)):
            return None
        if count == profile.size:  # no trial so far had another number of samples
            trial_batch.adapter.trace(select_rows(trial_batch.inputs, count, range(1, count)), NoiseConfig())
        return trial_batch
    except Exception as error:  # the batch is not a stack of samples, but for example a graph
        _log.debug("The batch cannot be split: %r", error)
    return None


def _make_trial_batch(adapter: ModelAdapter, inputs: Any, size: int, is_separable: bool | None) -> TrialBatch:
    def call(batch: Any) -> OutputTree:
        with abort_trials_on_out_of_memory(CallSize(size, 1, bool(is_separable))):
            return adapter.call(batch)

    trace = adapter.copy_with_call(call).trace(inputs, NoiseConfig())
    leaves = get_output_leaves(trace.output)
    origins = {path: trace.tracer.get_origin(leaf) for path, leaf in leaves.items()}
    if is_separable is None:  # `squeeze()` drops the batch axis of a single sample
        leaves = {path: leaf if leaf.shape[:1] == (1,) else leaf[None] for path, leaf in leaves.items()}
    examples = {path: leaf.to("cpu" if origins[path] == "derived" else "meta") for path, leaf in leaves.items()}
    output_spec = OutputStructure(map_leaves(trace.output, examples.get), examples, origins)
    reduce_output = make_output_reducer(leaves)
    reducing_adapter = adapter.copy_with_call(lambda batch: reduce_output(call(batch)))
    first_leaf = get_tensors(trace.output)[0]
    trace.output = reduce_output(trace.output)
    if trace.output is not first_leaf:  # the reduction must be part of the trace that later ones are compared with
        del trace, leaves, first_leaf
        trace = reducing_adapter.trace(inputs, NoiseConfig())
    return TrialBatch(reducing_adapter, inputs, size, is_separable, trace, output_spec, reduce_output)


def _ignores_other_samples(trial_batch: TrialBatch) -> bool:
    """Return whether the first output is unchanged when the other samples are scaled, unlike with ``x / x.max()``."""
    outputs = []
    for scaled_rows in (slice(1), slice(None)):
        inputs = clone_batch(trial_batch.inputs)
        for leaf in get_tensors(inputs):
            if leaf.is_floating_point() and leaf.shape[:1] == (trial_batch.size,):
                leaf[scaled_rows] *= 0.5
        try:
            trace = trial_batch.adapter.trace(inputs, NoiseConfig())
        except Exception as error:
            _log.debug("The model rejects scaled inputs: %r", error)
            return True
        outputs.append(trace.output[0])
    return compute_distance(*outputs) <= get_rounding_tolerance(trace)
