"""The sections of the report that assess whether the uncertainty predicts errors."""

from collections.abc import Iterator

import numpy as np

from lightning_mcdu.functional.diagnostics import COVERAGE_LEVELS
from lightning_mcdu.functional.significance import (
    MIN_GROUP_SIZE,
    Floats,
    compute_auroc_z,
    compute_critical_z,
    compute_rank_correlation_z,
    subsample_rows,
)
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.cells import format_class_names, format_number, format_numbers
from lightning_mcdu.reporting.layout import format_entry, format_table, wrap_paragraph
from lightning_mcdu.reporting.terms import get_element_name, get_task_terms, get_total_variance, has_uncertainty

_MAX_CLASSES = 20
_NAME_WIDTH = 40
_STRONG_AUROC = 0.65
_STRONG_RMSE_RATIO = 0.9
_DIAGNOSTICS = {
    "error_auroc": "chance that an error has more entropy than a correct one; 0.5 is a guess",
    "aurc": "area under error rate against coverage; lower is better",
    "error_prob_auroc": "error_auroc, by error_prob",
    "error_prob_aurc": "aurc, by error_prob",
    "ece": "mean gap between confidence and accuracy; lower is better",
    "nll": "negative log-likelihood of mean_p; lower is better",
    "brier": "squared error of mean_p, summed over classes; lower is better",
}
_OOD = {
    "ood_auroc": "chance that a sample here outranks a validation sample; 0.5 is a guess",
    "ood_fpr95": "share of validation samples flagged to catch 95% of these; lower is better",
    "novelty_auroc": "ood_auroc, by novelty",
}


def describe_crosstab(record: Record) -> Iterator[str]:
    """Yield the counts and mean entropies of correct and incorrect predictions."""
    summary = record.summary
    if "accuracy" not in summary:
        return
    num_correct, num_wrong = int(summary["num_correct"]), int(summary["num_incorrect"])
    total = f"{num_correct + num_wrong:,}"
    yield f"Correctness cross-tab (counts labelled {get_element_name(record)})"
    for outcome, count in (("correct", num_correct), ("incorrect", num_wrong)):
        entropy = f"   mean H[tot] = {format_number(summary[f'entropy_{outcome}'])}" if count else ""
        yield from format_entry(outcome, f"n = {count:>{len(total)},}{entropy}")
    yield from format_entry("accuracy", f"{summary['accuracy']:.2%} ({num_correct:,} of {total})")
    yield from format_entry("verdict", assess_entropy(record))


def assess_entropy(record: Record) -> str:
    """Return a sentence on whether entropy is higher for incorrect predictions."""
    num_correct, num_wrong = int(record.summary["num_correct"]), int(record.summary["num_incorrect"])
    if not num_correct or not num_wrong:
        return f"None: there are no {'mistakes' if num_correct else 'correct predictions'} to compare with."
    if (auroc := record.summary.get("error_auroc")) is None:
        return "No verdict: `error_auroc` was not computed."
    errors = record.error.numpy()
    errors = errors[~np.isnan(errors)].astype(np.float64)
    z_score = compute_auroc_z(auroc, _count_effective_samples(errors), _count_effective_samples(1 - errors))
    if z_score < -compute_critical_z():
        verdict = "The model is NOT more uncertain on its mistakes: do not use its entropy to find them."
    elif z_score <= compute_critical_z():
        return "No evidence that the model is more uncertain on its mistakes."
    elif auroc < _STRONG_AUROC:
        verdict = "The model is only SLIGHTLY more uncertain on its mistakes: entropy is a weak guide."
    else:
        verdict = "The model is MORE uncertain on its mistakes, as it should be."
    if min(num_correct, num_wrong) < MIN_GROUP_SIZE:
        minority = "incorrect" if num_wrong <= num_correct else "correct"
        verdict += f" With only {min(num_correct, num_wrong)} {minority}, this may be chance."
    return verdict


def _count_effective_samples(weights: Floats) -> float:
    """Return Kish's effective sample size. It treats the elements of one sample as perfectly correlated."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 1.0


def describe_errors(record: Record) -> Iterator[str]:
    """Yield a regression's RMSE and interval coverage."""
    if "rmse" not in record.summary:
        return
    rmse = record.summary["rmse"]
    yield f"Errors (over labelled {get_element_name(record)})"
    if not has_uncertainty(record):
        yield from format_entry("rmse", format_number(rmse))
        return
    fraction, half_rmse = _get_half_coverage_point(record)
    subset = f"the {fraction:.0%} with the least variance"
    yield from format_entry("rmse", f"{format_number(rmse)} over all, {format_number(half_rmse)} over {subset}")
    observed = {level: record.summary[f"coverage_{level}"] for level in COVERAGE_LEVELS}
    coverages = (f"{observed[level]:.1%} in the {level}% interval" for level in COVERAGE_LEVELS)
    yield from format_entry("coverage", ", ".join(coverages))
    yield from format_entry("verdict", assess_variance(record))


def assess_variance(record: Record) -> str:
    """Return a sentence on whether a regression's errors grow with its variance."""
    rmse = record.summary["rmse"]
    _, half_rmse = _get_half_coverage_point(record)
    errors = record.error.numpy()
    rows = subsample_rows(~np.isnan(errors))
    variance = get_total_variance(record).numpy()[rows]
    if rmse == 0 or len(variance) < MIN_GROUP_SIZE:
        return "No verdict: there are too few errors to compare."
    if variance.min() == variance.max():
        return "No verdict: all samples have the same variance."
    z_score = compute_rank_correlation_z(variance, errors[rows])
    if z_score < -compute_critical_z():
        return "Errors are NOT larger where the variance is higher: do not use it to find them."
    if z_score <= compute_critical_z():
        return "No evidence that errors are larger where the variance is higher."
    if half_rmse > _STRONG_RMSE_RATIO * rmse:
        return "Errors are only SLIGHTLY larger where the variance is higher: it is a weak guide."
    return "Errors are LARGER where the variance is higher, as they should be."


def _get_half_coverage_point(record: Record) -> list[float]:
    """Return the coverage and RMSE at the first point of the risk-coverage curve with a coverage of 0.5 or more."""
    curve = record.tables["risk_coverage"]
    return curve[curve[:, 0] >= 0.5][0].tolist()


def describe_diagnostics(record: Record) -> Iterator[str]:
    """Yield the ranking and calibration metrics."""
    return _describe_metrics("Diagnostics", record, _DIAGNOSTICS)


def describe_ood(record: Record) -> Iterator[str]:
    """Yield how well the epistemic score separates a probe from the validation data."""
    title = "Out of distribution: the epistemic score here against that of the validation set"
    return _describe_metrics(title, record, _OOD)


def _describe_metrics(title: str, record: Record, definitions: dict[str, str]) -> Iterator[str]:
    if names := [name for name in definitions if name in record.summary]:
        yield title
    for name in names:
        yield from format_entry(name, f"{record.summary[name]:.4f}  {definitions[name]}")


def assess_overlap(record: Record) -> str:
    """Return a sentence with the mean IoU, and the class that has the lowest; empty if ``record`` has no IoU."""
    iou = _compute_iou(record)
    if iou is None or np.isnan(iou).all():
        return ""
    lowest = int(np.nanargmin(iou))
    (name,) = format_class_names(record, [lowest], _NAME_WIDTH)
    scope = f"{np.isfinite(iou).sum():,} {get_task_terms(record).outputs}"
    return f"{np.nanmean(iou):.3f} on average over {scope}. The lowest is {iou[lowest]:.3f}, of '{name}'."


def _compute_iou(record: Record) -> Floats | None:
    """Return each class's intersection over union; NaN for one that is neither a target nor predicted."""
    if "overlap" not in record.tables:
        return None
    intersection, union = record.tables["overlap"].T
    iou: Floats = (intersection / union).numpy()
    return iou


def describe_classes(record: Record) -> Iterator[str]:
    """Yield the accuracy, IoU and uncertainty of each class, or of the ``_MAX_CLASSES`` worst."""
    if "by_class" not in record.tables:
        return
    sums = record.tables["by_class"]
    counts = sums[:, 0].numpy()
    accuracy, entropy, bald = (sums[:, 1:] / sums[:, :1]).T.numpy()
    iou = _compute_iou(record)
    labels = np.flatnonzero(counts > 0 if iou is None else (counts > 0) | np.isfinite(iou))
    title = get_task_terms(record).class_table
    if len(labels) > _MAX_CLASSES:
        worst, quality = ("least accurate", accuracy) if iou is None else ("with the lowest IoU", iou)
        title += f" (the {_MAX_CLASSES} {worst} of {len(labels):,}; `tables` has them all)"
        labels = labels[quality[labels].argsort(kind="stable")[:_MAX_CLASSES]]
    table = {
        "class": format_class_names(record, labels.tolist(), _NAME_WIDTH),
        "n": [f"{count:,.0f}" for count in counts[labels].tolist()],
        "accuracy": [f"{accuracy[label]:.1%}" if counts[label] else "-" for label in labels],
    }
    if iou is not None:
        table["IoU"] = ["-" if np.isnan(value) else f"{value:.3f}" for value in iou[labels]]
    table["H[tot]"] = format_numbers(entropy[labels].tolist())
    if record.stochastic:
        table["BALD"] = format_numbers(bald[labels].tolist())
    yield from wrap_paragraph(title)
    yield from format_table(table)
