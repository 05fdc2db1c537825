"""Compare the mean of the passes with one pass with dropout off."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lightning_mcdu.functional.diagnostics import PAIRED_METRICS
from lightning_mcdu.functional.significance import MIN_GROUP_SIZE
from lightning_mcdu.record import Record, get_epistemic_key
from lightning_mcdu.reporting.advice import read_shift_tests
from lightning_mcdu.reporting.cells import format_numbers
from lightning_mcdu.reporting.layout import format_entry, format_table
from lightning_mcdu.reporting.terms import count_labelled_samples

_Z_THRESHOLD = 2
_RELATIVE_TOLERANCE = 1e-4  # a smaller difference may be a systematic rounding error, which a paired test would detect
_SCORES = (*PAIRED_METRICS, "ood_auroc")
_LOSSES = ("nll", "ece", "rmse")  # lower is better


def describe_comparison(record: Record) -> Iterator[str]:
    """Yield each metric that the summary has for both predictions, and which prediction is better."""
    summary = record.summary
    rows = []
    for name in _SCORES:
        if record.stochastic and name in summary and f"dropout_off_{name}" in summary:
            scores = summary[name], summary[f"dropout_off_{name}"]
            rows.append((name, *format_numbers(scores), _select_better(record, name, scores)))
    if rows:
        headings = ("", "averaged", "dropout off", "which is better")
        columns = map(list, zip(*rows, strict=True))
        title = f"The average of {record.info.num_passes} passes, and one pass with dropout off:"
        yield from format_entry("Does it help?", title)
        yield from format_table(dict(zip(headings, columns, strict=True)), indent_to_label=True)


def _select_better(record: Record, name: str, scores: tuple[float, float]) -> str:
    averaged, dropout_off = scores
    if not math.isclose(*scores, rel_tol=_RELATIVE_TOLERANCE) and _is_significant(record, name, scores):
        return "averaged" if (averaged > dropout_off) != (name in _LOSSES) else "dropout off"
    return "difference too small to tell"


def _is_significant(record: Record, name: str, scores: tuple[float, float]) -> bool:
    """Test the difference of ``scores``: as a pair if the record has the statistics, and otherwise cautiously."""
    difference = abs(scores[0] - scores[1])
    if name == "ood_auroc" and (tests := read_shift_tests(record)) and "dropout_off_entropy" in tests.names:
        rows = tests.names.index(get_epistemic_key(record.columns)), tests.names.index("dropout_off_entropy")
        return bool(abs(tests.z_scores[rows]) > _Z_THRESHOLD)
    if name in PAIRED_METRICS and "dropout_off_errors" in record.tables:
        paired_error = float(record.tables["dropout_off_errors"][PAIRED_METRICS.index(name)])
        if paired_error >= 0:
            return count_labelled_samples(record) >= MIN_GROUP_SIZE and difference > _Z_THRESHOLD * paired_error
    return math.isinf(difference) or difference > _Z_THRESHOLD * _estimate_standard_error(record, name, scores)


def _estimate_standard_error(record: Record, name: str, scores: tuple[float, float]) -> float:
    """Estimate the standard error of the metric ``name``. That of the paired difference of ``scores`` is smaller."""
    if name == "ood_auroc":  # a probe's record lacks the validation set's size, so assume that it equals the probe's
        return _estimate_auroc_error(sum(scores) / 2, len(record), len(record))
    if name == "nll":
        probs = record.target_prob.numpy().astype(np.float64)
        return max(scores) * _estimate_relative_error(-np.log(probs[probs > 0]))
    errors = record.error.numpy().astype(np.float64)
    errors = errors[~np.isnan(errors)]  # a sample's pixels or tokens are not independent, so it counts once
    if name == "rmse":
        return max(scores) * _estimate_relative_error(errors**2) / 2
    num_wrong, num_correct = record.summary["num_incorrect"], record.summary["num_correct"]
    if name == "error_auroc":
        return _estimate_auroc_error(sum(scores) / 2, min(num_wrong, len(errors)), min(num_correct, len(errors)))
    if len(errors) < MIN_GROUP_SIZE:
        return math.inf
    # The standard error of a proportion, smoothed so that it is positive without any error.
    return math.sqrt((errors.var() + 1 / (num_correct + num_wrong)) / len(errors))


def _estimate_relative_error(values: NDArray[np.float64]) -> float:
    """Return the standard error of the mean of ``values``, divided by that mean."""
    if len(values) < MIN_GROUP_SIZE or not values.any():
        return 1
    return float(values.std() / values.mean()) / math.sqrt(len(values))


def _estimate_auroc_error(area: float, positives: float, negatives: float) -> float:
    """Return Hanley and McNeil's standard error, smoothed so that it is positive for a perfect ranking."""
    if min(positives, negatives) < MIN_GROUP_SIZE:
        return math.inf
    area = (area * positives * negatives + 1) / (positives * negatives + 2)
    variance = area * (1 - area)
    variance += (positives - 1) * (area / (2 - area) - area**2) + (negatives - 1) * (2 * area**2 / (1 + area) - area**2)
    return math.sqrt(variance / (positives * negatives))
