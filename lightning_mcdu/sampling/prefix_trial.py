"""The verification of prefix reuse: passes with cached prefix activations must match passes without them."""

from dataclasses import replace

import torch

from lightning_mcdu.errors import describe_error
from lightning_mcdu.sampling.discovery.tracing import get_rounding_tolerance
from lightning_mcdu.sampling.executors.registry import ExecutionPath
from lightning_mcdu.sampling.prefix_cache import PrefixPlan, find_prefix, record_prefix, replay_prefix
from lightning_mcdu.sampling.trials import MISMATCH_REASON, Trial


def plan_prefix_reuse(trial: Trial, path: ExecutionPath, memory_budget_bytes: int) -> PrefixPlan | str | None:
    """Return the verified prefix for ``path``, the reason why it cannot be reused, or ``None`` if there is none."""
    trace = trial.train_trace
    if not trial.profile.is_separable or trace.uses_untraced_rng:
        return None
    prefix_end = path.executor.get_prefix_end()
    plan = find_prefix(trial.adapter, trace.graph, trial.trial_batch.size, trial.noise_config.flags, prefix_end)
    if plan is None:
        return None
    if [*plan.outputs.values()][-1].nbytes > memory_budget_bytes / 2:
        return "its outputs would take too much memory"
    if trial.is_stateful:
        return "a call changes the state of the model"
    for variant in plan.get_variants():
        result = _verify_prefix(trial, path, variant)
        if isinstance(result, PrefixPlan):
            break
    return result


def _verify_prefix(trial: Trial, path: ExecutionPath, plan: PrefixPlan) -> PrefixPlan | str:
    """Return ``plan`` with its footprint if it reproduces the passes of ``path``, and otherwise the reason."""
    adapter = trial.adapter
    rows = range(trial.trial_batch.size)
    noise_config = trial.noise_config.disable_noise()
    try:
        with adapter.enable_noise(noise_config, 0), record_prefix(adapter, plan) as cache:
            trial.make_runner(noise_config).run_without_noise(trial.batch, rows)
        if not cache:
            return "the modules are called differently with dropout on"
        outputs = trial.run(path, trial.batch._replace(prefix=(plan, cache)), first_row=1)
        if not trial.outputs_match(outputs, trial.run(path, trial.batch, first_row=1)):
            return MISMATCH_REASON
    except Exception as error:
        return describe_error(error)
    replaying_adapter = adapter.copy_with_context(lambda: replay_prefix(adapter, plan, cache, rows, 1, bool))
    footprint = trial.trace_pass(replaying_adapter, trial.batch).tracer.footprint
    unit_trace = replace(trial.trial_batch.eval_trace, output=torch.ones(1, device=adapter.device))
    return replace(plan, footprint=footprint, tolerance=3 * get_rounding_tolerance(unit_trace))
