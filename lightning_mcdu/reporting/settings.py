"""The section of the report that describes how the scores were computed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lightning_mcdu.record import Record, Site
from lightning_mcdu.reporting.cells import escape_text
from lightning_mcdu.reporting.layout import format_entry, format_labelled_line
from lightning_mcdu.reporting.terms import get_element_name, get_task_terms

_MAX_SITE_GROUPS = 10
_HEADS = {
    "logits": "logits; a pass gives softmax(z / T), or sigmoid(z / T) of one logit",
    "probs": "probabilities; a pass gives p ** (1 / T), renormalised",
    "log_probs": "log-probabilities; a pass gives p ** (1 / T), renormalised",
}
_PATHS = {
    "vectorised": "the deterministic part of the model ran once for all passes",
    "stacked": "the passes ran side by side along the batch axis",
    "branching": "a sample was copied only from the layer where its passes differ",
    "cached loop": "one forward call for each pass, which skipped the modules that the noise does not reach",
    "loop": "one forward call for each pass",
}
# In format 1, `watched` is the outcome of a check of the step, and not what was scored.
_STEP_CHECK = re.compile(r"not (needed|possible), since |`\w+` ran the same layers")
_MASKS = {
    "per sample": "scores do not depend on batch size, order or the number of devices",
    "shared": "in each pass, all samples see the same sub-network",
    "native": "torch's own kernels drew them; scores depend on the seed, batches, device and torch version",
    "per batch": "scores vary a little with batch size and order",
}


def describe_settings(record: Record) -> Iterator[str]:
    """Yield the settings, and the definitions of the columns."""
    info = record.info
    yield "How the scores were made"
    if info.watched:
        yield format_labelled_line("Step check" if _STEP_CHECK.match(info.watched) else "Scored", info.watched)
    yield from _describe_parameters(record)
    yield from _describe_stochastic_layers(record)
    if info.path:
        yield from format_entry("Path", _format_definition(info.path, _PATHS))
    for fallback in info.fallbacks:
        yield from format_entry("Fallback", fallback)
    if info.masks and record.stochastic:
        yield from format_entry("Masks", _format_definition(info.masks, _MASKS))
    yield from format_entry("Conventions", get_task_terms(record).conventions)


def _format_definition(term: str, definitions: dict[str, str]) -> str:
    return f"{term}: {definitions[term]}" if term in definitions else term


def _describe_parameters(record: Record) -> Iterator[str]:
    info = record.info
    available = "" if info.num_available is None else f" of {info.num_available:,}"
    yield from format_entry("Samples", f"{len(record):,} used{available}")
    if not info.indexed:
        yield from format_entry(
            "Numbering",
            "in order of arrival, because the data has no indices. A stream capped by max_samples gives its first "
            "samples, not a random subset.",
        )
    task = info.task
    if info.num_classes:
        task += f", {info.num_classes:,} {get_task_terms(record).outputs}"
    if get_element_name(record) != "samples":
        task += f"; a sample's uncertainty is the {info.reduction} over its {get_element_name(record)}"
    yield from format_entry("Task", task)
    passes = str(info.num_passes)
    if info.adaptive:
        passes = "adaptive"
        if len(record):
            passes += f", {int(record.passes.min())} to {int(record.passes.max())} a sample"
            passes += f", {record.summary['passes']:.1f} on average"
    elif info.num_passes == 1:
        passes += " (a single pass cannot disagree with itself, so epistemic scores are 0)"
    yield from format_entry("Passes", passes)
    if info.seed is not None:
        yield from format_entry("Seed", str(info.seed))
    if info.head:
        yield from format_entry("Temperature", f"T = {info.temperature:g}")
        yield from format_entry("Head", f"{'detected' if info.head_detected else 'given'} as {_HEADS[info.head]}")


def _describe_stochastic_layers(record: Record) -> Iterator[str]:
    info = record.info
    if info.layers:
        yield from format_entry("Layers", info.layers)
    if info.added_dropout is not None:
        yield from format_entry(
            "Added dropout",
            f"rate {info.added_dropout:g}, before the last layer with weights. The model was not trained with it, so "
            "the epistemic scores are a heuristic.",
        )
    if not record.stochastic:
        yield from format_entry(
            "Stochastic",
            "none. Train the model with dropout at a rate above 0, or pass `add_dropout`. If it has dropout, check "
            "`layers`, and that it is not pinned to training=False or kept in eval mode during training.",
        )
    elif info.sites:
        yield from _describe_sites("Stochastic", "fired", info.sites)
    if info.augmentation:
        yield from _describe_sites("Augmentation", "stayed off, before the first layer with weights", info.augmentation)
    if info.blocked:
        yield from _describe_sites(
            "Blocked", "stayed off, since train mode would change more than the noise", info.blocked
        )


def _describe_sites(label: str, status: str, sites: Sequence[Site]) -> Iterator[str]:
    """List ``sites``, with one line for those whose module names differ only in their numbers."""
    groups: dict[tuple[str, str, float | None], list[str]] = defaultdict(list)
    for site in sites:
        groups[re.sub(r"\d+", "*", site.module), site.kind, site.rate].append(site.module)
    yield from format_entry(label, f"{len(sites)} {'site' if len(sites) == 1 else 'sites'} {status}:")
    for (pattern, kind, rate), modules in list(groups.items())[:_MAX_SITE_GROUPS]:
        distinct = list(dict.fromkeys(modules))
        name = ", ".join(distinct) if len(distinct) == 1 or len(", ".join(distinct)) <= 30 else pattern
        description = kind if rate is None else f"{kind}, rate {rate:.3g}"
        location = f"module {escape_text(name, 50)}" if name else "the model itself"
        yield from format_entry("", f"{len(modules)} x {description}, in {location}")
    omitted = [(rate, len(modules)) for (_, _, rate), modules in groups.items()][_MAX_SITE_GROUPS:]
    if omitted:
        rates = [rate for rate, _ in omitted if rate is not None]
        rate_range = f", at rates from {min(rates):.3g} to {max(rates):.3g}" if rates else ""
        num_omitted = sum(count for _, count in omitted)
        yield from format_entry("", f"and {num_omitted} more{rate_range}; `info` and meta.json list them all")
