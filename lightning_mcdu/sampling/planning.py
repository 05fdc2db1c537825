"""Deciding, by trials on a few samples, how a model's passes are run."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_mcdu.batch_tree import count_elements, select_rows
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import Site
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.graph import find_ancestors
from lightning_mcdu.sampling.discovery.search import NoiseDiscovery, discover_noise
from lightning_mcdu.sampling.discovery.selection import Patterns
from lightning_mcdu.sampling.discovery.tracer import Footprint
from lightning_mcdu.sampling.discovery.tracing import get_rounding_tolerance
from lightning_mcdu.sampling.executors.protocol import Executor
from lightning_mcdu.sampling.executors.registry import REFERENCE_PATH, ExecutionPath, propose_paths
from lightning_mcdu.sampling.limits import CallLimit, TrialOutOfMemory
from lightning_mcdu.sampling.noise.collectives import COLLECTIVE
from lightning_mcdu.sampling.noise.masks import MaskLayout, SiteKey
from lightning_mcdu.sampling.outputs import OutputStructure
from lightning_mcdu.sampling.policy import get_device_policy
from lightning_mcdu.sampling.prefix_cache import PrefixActivationCache, PrefixPlan
from lightning_mcdu.sampling.prefix_trial import plan_prefix_reuse
from lightning_mcdu.sampling.sharded.scope import check_callable
from lightning_mcdu.sampling.torchscript import is_scripted
from lightning_mcdu.sampling.trial_batch import TRIAL_PASSES, choose_trial_batch, profile_batch
from lightning_mcdu.sampling.trials import Trial

PREFIX_REUSE = "trunk reuse"  # its name in `RunInfo.fallbacks`


class PlanRequest(NamedTuple):
    """A model and a batch to plan for."""

    adapter: ModelAdapter
    batch: Any
    size: int
    layers: Patterns | None
    frozen: Collection[str] | None
    prefix_cache: PrefixActivationCache | None  # of the batch


@dataclass(frozen=True)
class Plan:
    """The results of the trials. It holds no reference to the model."""

    findings: NoiseDiscovery
    path: ExecutionPath
    prefix: PrefixPlan | None
    fallbacks: tuple[str, ...]  # the name of each optimisation that was rejected, and the reason
    is_separable: bool | None  # whether a batch's samples can run in separate calls; None if unknown
    max_tested_size: int  # of the batches that the model accepted in the trials
    layouts: dict[SiteKey, MaskLayout]  # empty unless every mask follows its sample
    supplied_sites: tuple[Site, ...]  # the draws that get the package's masks
    native_sites: tuple[Site, ...]  # the draws that are left to torch, Python or NumPy
    is_stochastic: bool
    is_conclusive: bool  # False: the passes of the trials barely differed, so any executor would match the loop
    is_stateful: bool
    output_spec: OutputStructure
    footprint: Footprint  # of one pass over the trial batch
    trial_element_count: int  # of the trial batch's inputs


def make_plan(request: PlanRequest, limit: CallLimit) -> tuple[Plan, CallLimit]:
    """Run the trials, and repeat them with a lower limit if they run out of memory. Return the plan and that limit.

    An error of the model on the whole batch in eval mode propagates. Any other error only rejects an optimisation.
    """
    model = request.adapter.model
    check_callable(model)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise MCDropoutError("The model has lazy layers that are not initialised. Call it once on a batch first.")
    while True:
        try:
            return _run_trials(request, limit), limit
        except TrialOutOfMemory as failure:
            lower_limit = limit.back_off(failure.error, failure.size)
            if lower_limit is None:
                raise failure.error from None
            limit = lower_limit


def _run_trials(request: PlanRequest, limit: CallLimit) -> Plan:
    size = min(request.size, limit.max_samples)
    inputs = request.batch if size == request.size else select_rows(request.batch, request.size, range(size))
    batch_profile = profile_batch(request.adapter, inputs, size)
    trial_batch = choose_trial_batch(request.adapter, batch_profile, limit.max_samples)
    if trial_batch.is_separable is False and size < request.size:
        raise torch.OutOfMemoryError("The batch does not fit in memory, and its samples cannot be run apart.")

    eval_trace = trial_batch.eval_trace
    if any(node.name == COLLECTIVE for node in find_ancestors(eval_trace.graph.outputs)):
        raise MCDropoutError(
            "The prediction depends on a collective call, as under tensor parallelism, but each rank runs its own "
            "passes. Score a consolidated checkpoint in one process."
        )
    findings = discover_noise(trial_batch.adapter, trial_batch.inputs, eval_trace, request.layers, request.frozen)
    trial = Trial(trial_batch, findings.noise_config)
    draws = trial.train_trace.draws
    # Some models draw a number in eval mode that they only use in train mode.
    eval_call_sites = {draw.call_site for draw in eval_trace.draws if not draw.supplied}
    has_train_draw = any(draw.call_site not in eval_call_sites for draw in draws)
    is_stochastic = bool(findings.hidden) or has_train_draw or trial.spread > 0

    path = REFERENCE_PATH
    prefix = None
    rejections: dict[str, str] = {}
    if is_stochastic:
        path, rejections = _choose_path(trial, batch_profile.memory_budget_bytes, limit)
        prefix = plan_prefix_reuse(trial, path, batch_profile.memory_budget_bytes)
    if isinstance(prefix, str):
        rejections[PREFIX_REUSE] = prefix
        prefix = None
    return Plan(
        findings=replace(findings, noise_config=trial.noise_config),
        path=path,
        prefix=prefix,
        fallbacks=tuple(f"{name}: {reason}" for name, reason in rejections.items()),
        is_separable=trial_batch.is_separable,
        max_tested_size=max(size, trial_batch.size),
        layouts=trial.layouts,
        supplied_sites=tuple(draw.site for draw in draws if draw.supplied),
        native_sites=_find_native_sites(trial, findings) if is_stochastic else (),
        is_stochastic=is_stochastic,
        is_conclusive=not is_stochastic or trial.spread > get_rounding_tolerance(eval_trace),
        is_stateful=trial.is_stateful,
        output_spec=trial_batch.output_spec,
        footprint=trial.train_trace.tracer.footprint,
        trial_element_count=count_elements(trial_batch.inputs),
    )


def _find_native_sites(trial: Trial, findings: NoiseDiscovery) -> tuple[Site, ...]:
    native_sites = (draw.site for draw in trial.train_trace.draws if not draw.supplied)
    sites = [site for site in native_sites if not is_scripted(trial.adapter.modules[site.module])]
    sites += findings.hidden
    if trial.uses_native_rng and not sites:
        return (Site("", "noise that is on in eval mode too"),)
    return tuple(sites)


def _choose_path(trial: Trial, memory_budget_bytes: int, limit: CallLimit) -> tuple[ExecutionPath, dict[str, str]]:
    """Return the first path that passes verification, and the reason why each earlier one was rejected."""
    has_convolutions = bool(trial.trial_batch.eval_trace.tracer.channels)
    try_channels_last = has_convolutions and get_device_policy(trial.adapter.device).channels_last
    rejections: dict[str, str] = {}
    for path in propose_paths(trial.profile, try_channels_last):
        if path == REFERENCE_PATH:
            break
        if not _fits_in_memory(trial, path.executor, memory_budget_bytes, limit):
            rejections[path.executor.name] = "its trial would need more memory than the batch"
        elif reason := trial.get_rejection_reason(path):
            if rejections.get(converted_name := str(path._replace(channels_last=True))) == reason:
                del rejections[converted_name]  # the layout was not the cause
            rejections[str(path)] = reason
        else:
            rejections.pop(str(path), None)  # another instance of the same executor
            return path, rejections
    return REFERENCE_PATH, rejections


def _fits_in_memory(trial: Trial, executor: Executor, memory_budget_bytes: int, limit: CallLimit) -> bool:
    """Return whether the verification of ``executor`` stays within ``limit`` and ``memory_budget_bytes``."""
    prefix_bytes, suffix_bytes = trial.train_trace.tracer.footprint.largest
    bytes_per_pass = max(prefix_bytes, suffix_bytes) if executor.copies_rows else suffix_bytes
    max_rows = limit.max_samples if executor.copies_rows else limit.max_rows
    if trial.trial_batch.size * len(TRIAL_PASSES) > max_rows:
        return False
    return executor.max_pass_count == 1 or len(TRIAL_PASSES) * bytes_per_pass <= memory_budget_bytes
