"""Caching a model's plans, so that trials are rare.

A cached plan is valid while it has not expired, and a traced call of the model has a signature for which the plan was
verified. ``_is_valid`` applies that rule.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import get_leaves, select_rows
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.internals import get_forward_hooks, get_version
from lightning_mcdu.sampling.limits import CallLimit
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.sampling.outputs import get_output_leaves
from lightning_mcdu.sampling.planning import Plan, PlanRequest, make_plan
from lightning_mcdu.sampling.policy import get_device_policy
from lightning_mcdu.sampling.prefix_cache import replay_prefix
from lightning_mcdu.sampling.small_weights import find_small_weights, measure_magnitudes

_log = logging.getLogger(__name__)

_MAX_PLANS_PER_MODEL = 8
_MIN_PLAN_LIFETIME = 2**15  # scored samples
_MAX_SAMPLE_GROWTH = 4  # of the number of scored samples, since the trials
_MAX_WEIGHT_GROWTH = 30  # of a near-zero parameter, since the trials
_MAX_UNCHECKED_SAMPLES = 2**12  # between two checks that include eval mode and the prefix
_MIN_SKIPPED_MODULES = 16  # a shallower prefix is cheap enough to trace in every check


class _ModelSnapshot(NamedTuple):
    """The state of a model that can be read without reading a tensor."""

    root_settings: object  # of the outermost module, whose attributes are mostly counters
    submodule_settings: list[object]
    weight_versions: list[object]  # fused optimisers do not change them


@dataclass
class CachedPlan:
    """A plan, and what was learned while it was used."""

    plan: Plan
    limit: CallLimit
    snapshot: _ModelSnapshot
    signatures: set[object]  # of the calls for which the plan was verified
    small_weights: dict[str, float]  # the magnitude of each near-zero parameter during the trials
    scored_count: int  # samples, including those of earlier plans
    expiry_count: int  # the `scored_count` at which the plan expires
    full_check_count: int  # the `scored_count` at the last full check
    prefix_matches: bool | None = None  # whether a caller's prefix cache matched the sampler's own; None: unchecked


_PLANS: WeakKeyDictionary[nn.Module, dict[object, CachedPlan]] = WeakKeyDictionary()


def get_or_make_plan(request: PlanRequest) -> CachedPlan:
    """Return the cached plan for this model and kind of batch if it is valid, and otherwise run new trials."""
    plans = _PLANS.setdefault(request.adapter.model, {})
    key = _make_cache_key(request)
    snapshot = _take_snapshot(request.adapter)
    cached = plans.get(key)
    if cached is None or not _is_valid(cached, snapshot, request):
        cached = _renew_plan(cached, snapshot, request)
    cached.snapshot = snapshot
    plans.pop(key, None)  # so that the least recently used plan is first
    plans[key] = cached
    if len(plans) > _MAX_PLANS_PER_MODEL:
        del plans[next(iter(plans))]
    return cached


def _is_valid(cached: CachedPlan, snapshot: _ModelSnapshot, request: PlanRequest) -> bool:
    """Return whether the plan has not expired, and the model's calls have verified signatures."""
    magnitudes = measure_magnitudes(request.adapter, cached.small_weights)
    if any(magnitudes[name] > _MAX_WEIGHT_GROWTH * initial for name, initial in cached.small_weights.items()):
        return False
    if snapshot == cached.snapshot and not request.adapter.is_volatile:
        return True
    return cached.scored_count < cached.expiry_count and _has_verified_signatures(cached, snapshot, request)


def _renew_plan(previous: CachedPlan | None, snapshot: _ModelSnapshot, request: PlanRequest) -> CachedPlan:
    plan, limit = make_plan(request, previous.limit if previous else CallLimit())
    with find_small_weights(request.adapter) as small_weights:
        signatures = set(_trace_full_signatures(plan, request)) - {None}
    if previous and _get_decisions(previous.plan) == _get_decisions(plan):
        signatures |= previous.signatures  # the operations may depend on the sample, such as on its padding
    scored_count = previous.scored_count if previous else 0
    expiry_count = max(_MIN_PLAN_LIFETIME if plan.is_conclusive else 0, _MAX_SAMPLE_GROWTH * scored_count)
    return CachedPlan(plan, limit, snapshot, signatures, small_weights, scored_count, expiry_count, scored_count)


def _has_verified_signatures(cached: CachedPlan, snapshot: _ModelSnapshot, request: PlanRequest) -> bool:
    """Trace one sample. A volatile call is checked at each validation, and so mostly in train mode only."""
    plan = cached.plan
    has_new_settings = snapshot.submodule_settings != cached.snapshot.submodule_settings
    is_full_check_due = cached.scored_count - cached.full_check_count >= _MAX_UNCHECKED_SAMPLES
    if has_new_settings or is_full_check_due or not request.adapter.is_volatile:
        cached.full_check_count = cached.scored_count
        cached.prefix_matches = None
        return cached.signatures.issuperset(_trace_full_signatures(plan, request))
    suffix_signature = _trace_suffix_signature(plan, request) if cached.prefix_matches else None
    if suffix_signature in cached.signatures:
        return True
    if _trace_signature(plan, request, plan.findings.surveyed) not in cached.signatures:
        return False
    cached.signatures |= {suffix_signature} - {None}
    return True


def _trace_full_signatures(plan: Plan, request: PlanRequest) -> Iterator[object]:
    yield _trace_signature(plan, request, frozenset())
    yield _trace_signature(plan, request, plan.findings.surveyed)


def _trace_suffix_signature(plan: Plan, request: PlanRequest) -> object:
    """Return the train-mode signature of a call that skips the prefix, or ``None`` without a deep, cached prefix."""
    adapter, prefix, cache = request.adapter, plan.prefix, request.prefix_cache
    if not (prefix and cache and prefix.is_complete(cache, request.size)):
        return None
    names = {name for name, _ in prefix.structures}
    if sum(len(list(adapter.modules[name].modules())) for name in names) < _MIN_SKIPPED_MODULES:
        return None
    last_row = range(request.size - 1, request.size)
    replaying_adapter = adapter.copy_with_context(lambda: replay_prefix(adapter, prefix, cache, last_row, 1, bool))
    return _trace_signature(plan, request._replace(adapter=replaying_adapter), plan.findings.surveyed)


def _trace_signature(plan: Plan, request: PlanRequest, flags: frozenset[str]) -> object:
    """Return what a call on the last sample does with ``flags`` in train mode, or ``None`` if it raises."""
    last_row = request.size - 1
    # `squeeze()` may break a call on a single sample.
    row_choices = (None,) if plan.is_separable is False else ([last_row], [last_row, 0])
    for rows in row_choices:
        try:
            trace = request.adapter.trace(select_rows(request.batch, request.size, rows), NoiseConfig(flags))
            leaves = get_output_leaves(trace.output)
        except Exception as error:  # new trials raise it again if it is the model's own
            _log.debug("Tracing rows %s to check the cached plan failed: %r", rows, error)
            continue
        tracer = trace.tracer
        sites = frozenset(draw.site for draw in trace.draws)
        effects = trace.is_stateful, frozenset(tracer.guard.written), trace.uses_untraced_rng
        outputs = tuple((path, leaf.ndim, tracer.get_origin(leaf)) for path, leaf in leaves.items())
        return bool(flags), frozenset(tracer.operations), sites, effects, outputs, tracer.half_precision
    return None


def _get_decisions(plan: Plan) -> object:
    noise = plan.findings.noise_config, plan.supplied_sites, plan.layouts
    return noise, plan.path, plan.is_separable, plan.is_stateful, plan.output_spec.origins


def _make_cache_key(request: PlanRequest) -> object:
    adapter = request.adapter
    frozen = None if request.frozen is None else tuple(request.frozen)
    modules = tuple((name, type(module)) for name, module in adapter.modules.items())
    input_names = tuple(request.batch) if isinstance(request.batch, dict) else None
    input_kinds = tuple(map(_get_leaf_kind, get_leaves(request.batch)))
    backend = adapter.device, get_device_policy(adapter.device), torch.is_autocast_enabled(adapter.device.type)
    return adapter.call_key, request.layers, frozen, modules, input_names, input_kinds, backend


def _get_leaf_kind(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype
    return leaf if type(leaf) in (bool, int) else type(leaf)


def _take_snapshot(adapter: ModelAdapter) -> _ModelSnapshot:
    settings: list[object] = []
    for module in adapter.modules.values():
        scalars = [value for value in vars(module).values() if type(value) in (bool, int, float, str)]
        settings.append((id(module), scalars, *get_forward_hooks(module)))
    weights = [weight for weight in adapter.model.parameters() if not nn.parameter.is_lazy(weight)]
    versions: list[object] = [
        (id(weight), weight.dtype, weight.is_inference() or get_version(weight)) for weight in weights
    ]
    return _ModelSnapshot(settings[0], settings[1:], versions)
