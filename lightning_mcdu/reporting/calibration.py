"""The report's verdicts on calibration: a classifier's temperature, and the width of a regression's intervals."""

import math
from statistics import NormalDist

import numpy as np

from lightning_mcdu.functional import calibration
from lightning_mcdu.functional.conformal import compute_min_count
from lightning_mcdu.functional.diagnostics import read_ratio_quantile
from lightning_mcdu.functional.significance import MIN_GROUP_SIZE, compute_critical_z, compute_proportion_z
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.terms import count_labelled_samples, get_total_variance, has_uncertainty

_COVERAGE = 0.95
_MIN_INTERVAL_SAMPLES = compute_min_count(_COVERAGE)  # with fewer, no order statistic covers 95%


def assess_temperature(record: Record) -> str:
    """Return the ECE before and after a cross-fitted temperature; empty if ``record`` lacks the data."""
    summary = record.summary
    if "ece" not in summary or (record.target is None and "by_log_odds" not in record.tables):
        return ""
    if min(summary["num_correct"], summary["num_incorrect"]) < MIN_GROUP_SIZE:
        return f"No temperature is fitted: that needs at least {MIN_GROUP_SIZE} correct and as many wrong predictions."
    fit = fit_record_temperature(record)
    if fit is None:
        bounds = f"{calibration.MIN_TEMPERATURE:g} to {calibration.MAX_TEMPERATURE:g}"
        return f"No temperature from {bounds} fits: the confidence does not track the accuracy."
    sentence = (
        f"ECE {summary['ece']:.1%}, and {fit.ece:.1%} after a cross-fitted temperature of about "
        f"{fit.temperature:.3g} on the mean probabilities."
    )
    # A likelihood-ratio test, in which a sample's pixels or tokens count as one observation.
    if 2 * fit.loss_reduction * count_labelled_samples(record) <= compute_critical_z() ** 2:
        return f"{sentence} That is not shown to differ from 1."
    direction = "OVERCONFIDENT" if fit.temperature > 1 else "UNDERCONFIDENT"
    return f"{sentence} The model is {direction}: `fit_temperature` finds the value to pass as `temperature`."


def fit_record_temperature(record: Record) -> calibration.TemperatureFit | None:
    """Cross-fit a temperature to the labelled predictions of a classifier's ``record``."""
    is_labelled = ~np.isnan(record.error.numpy())
    confidence = record.confidence.numpy()[is_labelled]
    if record.target is None:
        by_log_odds = record.tables["by_log_odds"].numpy()
    else:
        entropy = record.predictive_entropy.numpy()[is_labelled]
        by_log_odds = calibration.count_by_log_odds(confidence, entropy, record.error.numpy()[is_labelled] > 0)
    count, _, summed_entropy, _ = record.tables["by_class"].sum(0).tolist()
    runner_up = float((confidence - record.margin.numpy()[is_labelled]).sum())
    remainder = float((1 - confidence).sum())
    num_classes = 2 if record.info.task == "multilabel" else record.info.num_classes or 2
    runner_up_fraction = runner_up / remainder if remainder else 1
    tail = calibration.estimate_tail_entropies(by_log_odds, num_classes, summed_entropy / count, runner_up_fraction)
    return calibration.cross_fit_temperature(by_log_odds, tail)


def assess_intervals(record: Record) -> str:
    """Return whether a regression's 95% intervals have their coverage, and the factor that would give it to them."""
    if "coverage_95" not in record.summary or not has_uncertainty(record):
        return ""
    num_samples = count_labelled_samples(record)
    if num_samples < _MIN_INTERVAL_SAMPLES:
        return f"No verdict: it needs at least {_MIN_INTERVAL_SAMPLES} labelled samples."
    coverage = record.summary["coverage_95"]
    sentence = f"The 95% intervals cover {coverage:.1%} of the targets"
    z_score = compute_proportion_z(coverage, _COVERAGE, num_samples)
    if abs(z_score) <= compute_critical_z():
        sentence += ", which is not shown to differ from 95%."
    else:
        sentence += ": they are too narrow." if z_score < 0 else ": they are too wide."
    factor = compute_interval_factor(record)
    if factor is not None and math.isinf(factor):
        sentence += " No factor widens them enough, because too many have a variance near 0."
    elif factor is not None:
        sentence += f" To cover 95%, multiply their width (the standard deviation) by {factor:.3g}."
    if z_score < -compute_critical_z() and "aleatoric_variance" not in record.columns:
        sentence += " The model predicts no variance for the noise."
    return sentence


def compute_interval_factor(record: Record) -> float | None:
    """Return the factor by which the 95% intervals must widen to cover 95%; ``None`` if ``record`` lacks the data.

    For samples of one value this is the split-conformal factor, so new samples are covered at least that often.
    """
    half_width = NormalDist().inv_cdf(0.5 + _COVERAGE / 2)
    if record.target is None:
        counts = record.tables.get("error_ratios")
        return None if counts is None else read_ratio_quantile(counts, _COVERAGE) / half_width
    errors = record.error.double()
    ratios = (errors / get_total_variance(record).sqrt()).where(errors != 0, 0)[~errors.isnan()].numpy()
    rank = math.ceil((len(ratios) + 1) * _COVERAGE) - 1
    return float(np.partition(ratios, rank)[rank]) / half_width
