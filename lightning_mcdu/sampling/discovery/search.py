"""Finding the configuration that enables a model's training-time randomness and changes nothing else.

A trace in train mode shows which modules draw. A module gets ``training=True`` only if the model, with every draw
replaced by its mean, then still computes its eval output.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import Site
from lightning_mcdu.sampling.discovery.augmentation import count_host_masks
from lightning_mcdu.sampling.discovery.cached_masks import find_cached_masks
from lightning_mcdu.sampling.discovery.flag_guard import FlagGuard
from lightning_mcdu.sampling.discovery.flag_trials import (
    Flags,
    FlagTrials,
    bisect_valid_flags,
    can_set_flag,
    has_exact_mean,
)
from lightning_mcdu.sampling.discovery.graph import find_draw_nodes
from lightning_mcdu.sampling.discovery.selection import Patterns, find_matching_modules, format_pattern, get_lineage
from lightning_mcdu.sampling.discovery.tracing import (
    Trace,
    TraceTarget,
    compute_distance,
    get_rounding_tolerance,
    trace_call,
)
from lightning_mcdu.sampling.noise.added import find_added_dropout
from lightning_mcdu.sampling.noise.interception import Draw, NoiseConfig
from lightning_mcdu.sampling.source_code import has_custom_train_mode, reads_mode_flag
from lightning_mcdu.sampling.torchscript import describe_scripted_site, is_scripted

_MAX_LISTED_MODULE_COUNT = 20


@dataclass(frozen=True)
class NoiseDiscovery:
    """The result of ``discover_noise``."""

    noise_config: NoiseConfig
    flag_guard: FlagGuard  # checks the flags of `noise_config` that had no effect in the trials
    hidden: tuple[Site, ...]  # enabled sites that are not intercepted: in TorchScript, Python or NumPy
    blocked: tuple[Site, ...]  # sites whose flags would change more than the noise
    augmentation: tuple[Site, ...]  # sites that stay disabled because they act before the first layer with weights
    scope: str  # a description of the modules that were searched
    surveyed: Flags  # all flags under which the model can be called
    has_active_site: bool  # whether any site drew for the trial batch; other samples may still reach one


def discover_noise(
    adapter: TraceTarget, batch: Any, eval_trace: Trace, patterns: Patterns | None, frozen: Collection[str] | None
) -> NoiseDiscovery:
    """Find the stochastic sites of a model.

    Args:
        adapter: The model.
        batch: A few samples.
        eval_trace: The trace of ``batch`` without noise.
        patterns: The keyword ``layers``.
        frozen: The modules that were in eval mode in training, or ``None`` if that is unknown.

    Raises:
        MCDropoutError: If one of ``patterns`` matches no stochastic module.
    """
    base_config = NoiseConfig(added=bool(find_added_dropout(adapter.modules)))
    trials = FlagTrials(adapter, batch, base_config, None if base_config.added else eval_trace)
    all_flags = frozenset(name for name, module in adapter.modules.items() if can_set_flag(module))
    if patterns:
        return _search_sites(
            trials, all_flags, patterns, f"those that match {', '.join(map(format_pattern, patterns))}"
        )
    if frozen is None:
        return _search_sites(trials, all_flags, None, "all, since no training is known")
    discovery = _search_sites(trials, all_flags.difference(frozen), None, "those that were on in training")
    if frozen and not discovery.has_active_site and not discovery.blocked:
        return _search_sites(trials, all_flags, None, "all, since none was on in training")
    return discovery


def _search_sites(trials: FlagTrials, allowed_flags: Flags, patterns: Patterns | None, scope: str) -> NoiseDiscovery:
    adapter = trials.adapter
    surveyed_flags, draws = trials.find_callable_flags(allowed_flags)
    usable_flags = surveyed_flags
    if cleared := find_cached_masks(trials, surveyed_flags):
        trials = FlagTrials(adapter, trials.batch, replace(trials.base_config, cleared=cleared))
        usable_flags, draws = trials.find_callable_flags(surveyed_flags)
    hidden_sites = _find_hidden_sites(trials, usable_flags)
    stochastic_modules = _get_modules(draws).union(hidden_sites)
    only = _select_modules(adapter, patterns, stochastic_modules) if patterns else None
    selected_modules = frozenset(adapter.modules) if only is None else only

    # Augmentation stays disabled unless `layers` names it.
    augmentation_draws = [draw for draw in _find_augmentation(trials, draws) if draw.site.module not in (only or ())]
    augmentation = list(dict.fromkeys(draw.site for draw in augmentation_draws))
    augmentation_modules = [
        name
        for name in hidden_sites
        if name not in (only or ()) and _is_hidden_augmentation(trials, usable_flags, name)
    ]
    augmentation += [hidden_sites.pop(name) for name in augmentation_modules]
    usable_flags = usable_flags.difference(augmentation_modules)
    if muted := frozenset(draw.call_site for draw in augmentation_draws):
        trials = FlagTrials(adapter, trials.batch, replace(trials.base_config, muted=muted), trials.base_trace)

    selected_draws = [draw for draw in draws if draw.call_site not in muted and draw.site.module in selected_modules]
    hidden_sites = {name: site for name, site in hidden_sites.items() if name in selected_modules}
    flags, selected_draws = _choose_flags(trials, usable_flags, selected_draws, frozenset(hidden_sites))
    # A dropout call in a module that must stay in eval mode is enabled individually.
    forced = {
        draw.call_site: draw.site.rate
        for draw in selected_draws
        if draw.site.module not in flags and draw.site.rate and draw.is_dropout
    }
    noise_config = replace(trials.base_config, flags=flags, forced=forced, only=only)
    active_draws = trace_call(adapter, trials.batch, noise_config).draws if forced else trials.find_draws(flags)
    blocked_sites = _count_sites(selected_draws) - _count_sites(active_draws)
    blocked_sites.update(site for name, site in hidden_sites.items() if name not in flags)
    blocked_sites.update(_find_merged_dropout(adapter, usable_flags & selected_modules, stochastic_modules))
    active_hidden_sites = tuple(site for name, site in hidden_sites.items() if name in flags)

    silent_flags = _find_silent_flags(trials, flags, (usable_flags & selected_modules) - stochastic_modules)
    noise_config = replace(noise_config, flags=flags | silent_flags | adapter.train_mode)
    if active_draws:
        noise_config, active_draws = _mute_unused_draws(trials, noise_config, active_draws)
    has_active_draw = any(draw.site.module in flags or draw.call_site in forced for draw in active_draws)
    guarded_flags = frozenset(name for name in silent_flags if has_custom_train_mode(adapter.modules[name]))
    return NoiseDiscovery(
        noise_config,
        FlagGuard.from_trace(guarded_flags - adapter.train_mode, trials.base_trace, trials.batch),
        hidden=active_hidden_sites,
        blocked=tuple(blocked_sites.elements()),
        augmentation=tuple(augmentation),
        scope=scope,
        surveyed=surveyed_flags,
        has_active_site=has_active_draw or bool(active_hidden_sites),
    )


def _find_merged_dropout(adapter: TraceTarget, flags: Flags, stochastic_modules: Flags) -> list[Site]:
    """Return the dropout that no flag reaches in layers whose ``train`` method, never called here, merges weights."""
    sites = []
    for name in sorted(flags - stochastic_modules):
        dropout, parent = adapter.modules[name], adapter.modules[name.rpartition(".")[0]]
        may_merge = type(parent).train is not nn.Module.train and next(parent.parameters(False), None) is not None
        if may_merge and isinstance(dropout, nn.Dropout) and dropout.p:
            sites.append(Site(name, "dropout", dropout.p))
    return sites


def _get_modules(draws: list[Draw]) -> Flags:
    return frozenset(draw.site.module for draw in draws)


def _count_sites(draws: list[Draw]) -> Counter[Site]:
    return Counter(draw.site for draw in draws)


def _compute_output_distance(left: Trace | Exception, right: Trace | Exception) -> float:
    if isinstance(left, Exception) or isinstance(right, Exception):
        return float("inf")
    return compute_distance(left.output, right.output)


def _choose_flags(
    trials: FlagTrials, usable_flags: Flags, draws: list[Draw], hidden_flags: Flags
) -> tuple[Flags, list[Draw]]:
    """Return the flags that enable ``draws`` and change nothing else, and ``draws`` without auxiliary heads."""
    inexact_flags = usable_flags & _get_modules([draw for draw in draws if not has_exact_mean(draw)]) | hidden_flags
    candidates = (usable_flags & _get_modules(draws)) - inexact_flags
    exact_flags = bisect_valid_flags(frozenset(), candidates, trials.preserves_output)
    exact_flags, draws = _add_ancestor_flags(trials, exact_flags, inexact_flags, usable_flags, draws)

    def is_valid(flags: Flags) -> bool:
        return trials.preserves_output(flags) or trials.preserves_operations(exact_flags, flags)

    return bisect_valid_flags(exact_flags, inexact_flags, is_valid), draws


def _add_ancestor_flags(
    trials: FlagTrials, exact_flags: Flags, inexact_flags: Flags, usable_flags: Flags, draws: list[Draw]
) -> tuple[Flags, list[Draw]]:
    """Add the flags that sites behind an ancestor's ``if self.training`` need, or drop sites of auxiliary heads."""

    def find_missing_sites(flags: Flags) -> Counter[Site]:
        return _count_sites(draws) - _count_sites(trials.find_draws(flags | inexact_flags))

    flags = exact_flags
    for level in range(1, max((len(get_lineage(draw.site.module)) for draw in draws), default=0)):
        ancestors = {name for site in find_missing_sites(flags) for name in get_lineage(site.module)[level : level + 1]}
        flags = bisect_valid_flags(flags, (usable_flags & ancestors) - flags - inexact_flags, trials.preserves_output)
    added_sites = find_missing_sites(exact_flags) - find_missing_sites(flags)
    if flags != exact_flags and all(draw.is_dropout for draw in draws if draw.site in added_sites):
        expected = trials.run_pass(replace(trials.base_config, flags=exact_flags))
        actual = trials.run_pass(replace(trials.base_config, flags=flags))
        if _compute_output_distance(expected, actual) == 0:
            return exact_flags, [draw for draw in draws if draw.site not in added_sites]
    return flags, draws


def _find_silent_flags(trials: FlagTrials, flags: Flags, modules_without_draws: Flags) -> Flags:
    """Return the flags that change nothing for the trial batch, but may enable noise in a rare branch or an expert."""
    modules = trials.adapter.modules
    candidates = frozenset(
        name
        for name in modules_without_draws - flags
        if not is_scripted(modules[name]) and reads_mode_flag(modules[name])
    )
    return bisect_valid_flags(flags, candidates, lambda extended: trials.preserves_trace(flags, extended)) - flags


def _mute_unused_draws(
    trials: FlagTrials, noise_config: NoiseConfig, draws: list[Draw]
) -> tuple[NoiseConfig, list[Draw]]:
    """Disable the draws that the output does not depend on, such as dropout in a head that is not scored."""
    expected = trials.run_pass(noise_config)
    if isinstance(expected, Exception) or expected.uses_untraced_rng:
        return noise_config, draws
    if any((node.is_host_read or node.has_dynamic_shape) and node.is_random for node in expected.graph.nodes):
        return noise_config, draws  # random numbers may decide what reaches the output
    used_call_sites = {node.draw.call_site for node in find_draw_nodes(expected.graph.outputs) if node.draw}
    unused_draws = [draw for draw in expected.draws if draw.call_site not in used_call_sites]
    if not unused_draws:
        return noise_config, draws
    unused_call_sites = {draw.call_site for draw in unused_draws}
    used_draws = [draw for draw in draws if draw.call_site not in unused_call_sites]
    # Torch's own draws cannot be muted. They stop when their module is in eval mode.
    unused_flags = _get_modules([draw for draw in unused_draws if not draw.supplied]) - trials.adapter.train_mode
    unused_flags -= {name for draw in used_draws for name in get_lineage(draw.site.module)}
    muted_config = replace(
        noise_config, flags=noise_config.flags - unused_flags, muted=noise_config.muted | unused_call_sites
    )
    actual = trials.run_pass(muted_config)  # values can also travel outside the graph, as through an extension
    if _compute_output_distance(expected, actual) <= min(get_rounding_tolerance(expected), 1e-5):
        return muted_config, used_draws
    return noise_config, draws


def _find_augmentation(trials: FlagTrials, draws: list[Draw]) -> list[Draw]:
    """Return the ``draws`` whose call sites only augment, and are not active in the user's validation."""
    other_call_sites = {draw.call_site for draw in draws if not draw.is_augmentation}
    other_call_sites.update(draw.call_site for draw in trials.base_trace.draws)
    return [draw for draw in draws if draw.call_site not in other_call_sites]


def _is_hidden_augmentation(trials: FlagTrials, usable_flags: Flags, name: str) -> bool:
    """Return whether the module ``name``, which draws in TorchScript, Python or NumPy, only augments the inputs."""
    module = trials.adapter.modules[name]
    trace = trials.trace_flags(usable_flags.intersection(get_lineage(name)))
    if isinstance(trace, Exception) or next(module.parameters(recurse=False), None) is not None:
        return False
    if is_scripted(module):
        scripted_draws = list(filter(trials.is_scripted_draw, trace.draws))
        return bool(scripted_draws) and all(draw.is_augmentation for draw in scripted_draws)
    precedes_first_layer = trace.uses_untraced_rng and trace.tracer.host_state_at_first_layer == trace.host_state
    return precedes_first_layer and count_host_masks(trace.graph) <= count_host_masks(trials.base_trace.graph)


def _find_hidden_sites(trials: FlagTrials, flags: Flags) -> dict[str, Site]:
    """Return the site of each module whose flag changes what TorchScript, Python or NumPy draw."""

    def summarise_hidden_draws(subset: Flags) -> object:
        trace = trials.trace_flags(subset)
        if isinstance(trace, Exception):
            return None
        return trace.host_state, sum(map(trials.is_scripted_draw, trace.draws))

    expected = summarise_hidden_draws(flags)
    if expected == summarise_hidden_draws(frozenset()):
        return {}
    unneeded_flags = bisect_valid_flags(
        frozenset(), flags, lambda subset: summarise_hidden_draws(flags - subset) == expected
    )
    sites = {}
    for name in sorted(flags - unneeded_flags):
        module = trials.adapter.modules[name]
        sites[name] = (
            describe_scripted_site(name, module) if is_scripted(module) else Site(name, "Python or NumPy noise")
        )
    return sites


def _select_modules(adapter: TraceTarget, patterns: Patterns, stochastic_modules: Flags) -> Flags:
    """Return the modules that match ``patterns``, and those with added dropout."""
    selected_modules = frozenset(find_added_dropout(adapter.modules))
    for pattern in patterns:
        matches = find_matching_modules(adapter.modules, pattern)
        if matches.isdisjoint(stochastic_modules):
            names = [repr(name) for name in sorted(stochastic_modules)]
            if len(names) > _MAX_LISTED_MODULE_COUNT:
                names[_MAX_LISTED_MODULE_COUNT:] = ["..."]
            raise MCDropoutError(
                f"`layers`: {format_pattern(pattern)} matches no stochastic layer. The model has "
                f"{len(stochastic_modules)}: {', '.join(names) or 'none'}."
            )
        selected_modules |= matches
    return selected_modules
