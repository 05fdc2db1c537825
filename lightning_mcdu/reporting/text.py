"""The text report: the order of its sections, and the sections that list scores."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_mcdu.record import Record
from lightning_mcdu.reporting import verdict
from lightning_mcdu.reporting.advice import describe_advice
from lightning_mcdu.reporting.cells import (
    compute_histogram,
    format_number,
    format_numbers,
    format_ranking_table,
    truncate_preview,
)
from lightning_mcdu.reporting.detection import describe_box_crosstab
from lightning_mcdu.reporting.findings import describe_findings
from lightning_mcdu.reporting.layout import REPORT_WIDTH, format_entry, format_table, wrap_paragraph
from lightning_mcdu.reporting.rankings import find_rankings
from lightning_mcdu.reporting.settings import describe_settings
from lightning_mcdu.reporting.terms import HEADINGS, filter_defined_columns, get_task_terms

_MAX_ROWS = 20
_NUM_BINS = 10
_BAR_WIDTH = 50
_ID_WIDTH = 26
_NAME_WIDTH = 13
_MIN_PREVIEW_WIDTH = 30


def render_report(record: Record) -> str:
    """Return the report, in lines of at most about 100 columns. Its length does not grow with the dataset."""
    sections = (
        describe_findings,
        describe_advice,
        _describe_queue,
        _describe_rankings,
        _describe_picks,
        describe_settings,
        _describe_samples,
        _describe_histogram,
        verdict.describe_crosstab,
        describe_box_crosstab,
        verdict.describe_errors,
        verdict.describe_diagnostics,
        verdict.describe_classes,
        verdict.describe_ood,
        _describe_totals,
    )
    return "\n\n".join(filter(None, ("\n".join(section(record)) for section in sections)))


def _describe_samples(record: Record) -> Iterator[str]:
    size = len(record)
    if not size:
        yield "There are no samples to report on."
    elif record.info.adaptive:
        yield from wrap_paragraph(
            "Samples that could not reach the picks got few passes, and their scores are rough and biased. The table "
            "of samples, the histogram, the means and the diagnostics are therefore left out."
        )
    else:
        num_shown = min(size, _MAX_ROWS)
        subset = f"{num_shown} of {size:,}, evenly spaced; the other {size - num_shown:,}"
        scope = f"all {size}" if num_shown == size else f"{subset} are in the result and in scores.npz"
        yield from wrap_paragraph(f"Per-sample scores ({scope})")
        index = record.index[torch.arange(num_shown) * (size - 1) // max(num_shown - 1, 1)]
        table = format_ranking_table(record, index, tuple(HEADINGS), _ID_WIDTH, REPORT_WIDTH, _NAME_WIDTH)
        yield from format_table({name: cells for name, cells in table.items() if name not in ("rank", "id", "preview")})


def _describe_histogram(record: Record) -> Iterator[str]:
    if not len(record) or not record.stochastic or record.info.adaptive:
        return
    counts, edges = compute_histogram(record.epistemic.double().numpy(), _NUM_BINS)
    limits = format_numbers(edges)
    bins = f"{_NUM_BINS} bins from {limits[0]} to {limits[-1]}" if len(counts) > 1 else "all samples score alike"
    yield f"Histogram of {get_task_terms(record).epistemic_name} ({bins})"
    bars = ["#" * math.ceil(count / max(counts) * _BAR_WIDTH) for count in counts]
    yield from format_table({"from": limits[:-1], "to": limits[1:], "n": [f"{count:,}" for count in counts], "": bars})


def _describe_ranking(
    record: Record, title: str, index: Tensor, location: str, scores: Sequence[str] = ()
) -> Iterator[str]:
    yield from wrap_paragraph(title)
    scores = scores or get_task_terms(record).ranked_scores
    table = format_ranking_table(record, index[:_MAX_ROWS], scores, _ID_WIDTH, REPORT_WIDTH, _NAME_WIDTH)
    if "preview" in table:  # it gets the width that the other columns leave
        used_width = 2 + sum(2 + max(map(len, [name, *cells])) for name, cells in table.items() if name != "preview")
        preview_width = max(REPORT_WIDTH - used_width, _MIN_PREVIEW_WIDTH)
        table["preview"] = [truncate_preview(text, preview_width) for text in table["preview"]]
    yield from format_table(table)
    if len(index) > _MAX_ROWS:
        yield f"  The other {len(index) - _MAX_ROWS:,} are in {location}."


def _describe_queue(record: Record) -> Iterator[str]:
    if len(record.queue):
        title = f"Queue: the {len(record.queue):,} most uncertain by {get_task_terms(record).epistemic_name}"
        yield from _describe_ranking(record, title, record.queue, "the result's `queue`")


def _describe_rankings(record: Record) -> Iterator[str]:
    for number, ranking in enumerate(find_rankings(record)):
        if number:
            yield ""
        title = f"{ranking.title}: the {len(ranking.samples):,} highest by {ranking.column}"
        location = f"the result's `{ranking.column}`"
        yield from _describe_ranking(record, title, ranking.samples, location, (ranking.column, "confidence"))


def _describe_picks(record: Record) -> Iterator[str]:
    info = record.info
    if not len(record.picks):
        return
    rule = info.acquisition or (get_task_terms(record).epistemic_name if record.stochastic else None)
    title = f"Picks: {len(record.picks):,} to label next" + (f", by {rule}" if rule else "")
    if torch.equal(record.picks, record.queue):
        yield from wrap_paragraph(f"{title}. They are the queue above.")
    else:
        yield from _describe_ranking(record, title, record.picks, "the result's `picks` and in picks.csv")
    if info.role in ("val", "test"):
        kind = "validation" if info.role == "val" else "test"
        yield from format_entry(
            "WARNING",
            f"These are {kind} samples: inspect them, but do not train on them, or the {kind} scores become too "
            "good. For samples to label, give the callback an unlabelled `pool`.",
        )


def _describe_totals(record: Record) -> Iterator[str]:
    summary = record.summary
    if names := [name for name in filter_defined_columns(record, get_task_terms(record).parts) if name in summary]:
        yield "Means: " + "   ".join(f"{HEADINGS[name]} = {format_number(summary[name])}" for name in names)
        if record.stochastic:
            low, high = format_numbers([float(value) for value in record.epistemic.aminmax()])
            yield f"Range of {get_task_terms(record).epistemic_name}: {low} to {high}"
    if "seconds" in summary:
        yield f"Time: {summary['seconds']:.{2 if summary['seconds'] >= 0.1 else 3}f} s"
