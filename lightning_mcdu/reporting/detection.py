"""What the summary and the report say about a detector's boxes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lightning_mcdu.functional.boxes import IOU_THRESHOLD, compute_relative_spread
from lightning_mcdu.functional.significance import (
    MIN_GROUP_SIZE,
    Floats,
    ScoreComparison,
    compare_scores,
    compute_critical_z,
)
from lightning_mcdu.record import SCORE_THRESHOLD, Record
from lightning_mcdu.reporting.cells import format_number
from lightning_mcdu.reporting.layout import format_entry, format_table, wrap_paragraph

_BASELINE = "dropout_off_scores"
_SCORE_NAMES = {
    "bald": "BALD",
    "box_spread": "the spread of the coordinates",
    "scores": "the mean score",
    _BASELINE: "the detector's own score",
}
_AUROC_KEYS = {"bald": "false_positive_auroc", _BASELINE: "dropout_off_false_positive_auroc"}


def _read_judged_boxes(record: Record) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
    """Return the scores of the true and false positives, higher where less certain, and a mask of the false ones."""
    fields = record.detections.fields
    is_judged = (fields["scores"] >= SCORE_THRESHOLD) & (fields["outcomes"] >= 0)
    scores = {
        "bald": fields["bald"],
        "box_spread": compute_relative_spread(fields["boxes"], fields["box_std"]),
        "scores": -fields["scores"],
        _BASELINE: -fields.get(_BASELINE, fields["scores"] * np.nan),
    }
    names = scores if record.stochastic else [_BASELINE]
    return {name: scores[name][is_judged].numpy() for name in names}, (fields["outcomes"][is_judged] == 0).numpy()


def summarise_boxes(record: Record) -> dict[str, float]:
    """Return the mean BALD of the true and the false positives, and the AUROCs for telling them apart."""
    if "precision" not in record.summary:
        return {}
    scores, is_false = _read_judged_boxes(record)
    summary = {}
    for name, mask in (("bald_true_positive", ~is_false), ("bald_false_positive", is_false)):
        if record.stochastic and mask.any():
            summary[name] = float(scores["bald"][mask].mean())
    names, aurocs, _ = compare_scores({name: scores[name] for name in _AUROC_KEYS if name in scores}, is_false)
    return summary | {_AUROC_KEYS[name]: float(auroc) for name, auroc in zip(names, aurocs, strict=True)}


def describe_box_findings(record: Record) -> Iterator[str]:
    """Yield the counts of boxes, and the verdict on the false positives."""
    summary = record.summary
    if "num_boxes" not in summary:
        return
    counts = f"{summary['num_boxes']:,.0f} with a mean score of at least {SCORE_THRESHOLD}"
    rates = [f"{name} {summary[name]:.1%}" for name in ("precision", "recall") if name in summary]
    yield from format_entry("Boxes", f"{', '.join([counts, *rates])}.")
    if "precision" in summary and record.stochastic:
        yield from format_entry("Mistakes", _assess_comparison(compare_scores(*_read_judged_boxes(record))))


def describe_box_crosstab(record: Record) -> Iterator[str]:
    """Yield the true positives, false positives and misses, and how well each score finds the false positives."""
    summary = record.summary
    if "num_missed" not in summary:
        return
    yield from wrap_paragraph(
        f"Detection cross-tab (boxes with a mean score of at least {SCORE_THRESHOLD}; a match has the target's label "
        f"and an IoU of at least {IOU_THRESHOLD})"
    )
    for label, outcome in (("true pos.", "true_positive"), ("false pos.", "false_positive")):
        bald = f"   mean BALD = {format_number(summary[f'bald_{outcome}'])}" if f"bald_{outcome}" in summary else ""
        yield from format_entry(label, f"n = {summary[f'num_{outcome}s']:,.0f}{bald}")
    yield from format_entry("missed", f"n = {summary['num_missed']:,.0f}")
    if "precision" not in summary or not record.stochastic:
        return
    comparison = compare_scores(*_read_judged_boxes(record))
    yield from format_entry("verdict", _assess_comparison(comparison))
    if comparison.names:
        table = {
            "score": [_SCORE_NAMES[name] for name in comparison.names],
            "AUROC for false positives": [f"{auroc:.4f}" for auroc in comparison.aurocs],
        }
        yield from format_table(table, indent_to_label=True)


def _assess_comparison(comparison: ScoreComparison) -> str:
    """Return a sentence on whether the best score of the passes beats that of the detector without dropout."""
    names, aurocs, z_scores = comparison
    if _BASELINE not in names or np.isnan(z_scores).any():
        return f"No verdict: a test needs at least {MIN_GROUP_SIZE} true and {MIN_GROUP_SIZE} false positives."
    baseline = names.index(_BASELINE)
    best = max((row for row in range(len(names)) if row != baseline), key=aurocs.__getitem__)
    critical_z = compute_critical_z(len(names) - 1)  # the best score is selected by the data
    figures = f"AUROC {aurocs[best]:.3f} by {_SCORE_NAMES[names[best]]}, against {aurocs[baseline]:.3f}"
    if z_scores[best, baseline] > critical_z and z_scores[best, best] > critical_z:
        return f"The uncertainty finds false positives BETTER than the detector's own score: {figures}."
    if z_scores[best, baseline] < -critical_z:
        return f"The uncertainty finds false positives WORSE than the detector's own score: {figures}."
    return f"The uncertainty is not shown to find false positives better than the detector's own score: {figures}."
