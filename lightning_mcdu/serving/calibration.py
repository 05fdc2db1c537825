"""Fit a predictor's calibration on one held-out set.

The samples are split at random. Everything that defines a score is fitted on the first part. The conformal quantile
and the threshold for abstaining are taken on the second, whose scores are therefore exchangeable with a request's.
"""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError, check_fraction
from lightning_mcdu.functional.abstention import choose_start_coverage, compute_min_threshold_samples, select_threshold
from lightning_mcdu.functional.conformal import (
    compute_class_scores,
    compute_conformal_quantile,
    compute_interval_scale,
    compute_min_count,
    fit_interval_scale,
)
from lightning_mcdu.functional.reference import (
    MAX_FIT_COUNT,
    MIN_SAMPLE_COUNT,
    Predictions,
    fit_reference,
    select_fit_rows,
)
from lightning_mcdu.scoring.metrics import make_metric
from lightning_mcdu.serving.outputs import compute_class_outputs, compute_outputs, compute_regression_moments
from lightning_mcdu.serving.passes import Passes
from lightning_mcdu.tasks.base import Columns, Task
from lightning_mcdu.tasks.regression import Regression
from lightning_mcdu.temperature import TemperatureBoundError, search_temperature

_FIT_FRACTION = 1 / 3
_ROUNDING_SLACK = 1e-5  # relative; a calibration sample's duplicate stays inside a threshold in any batch
_BLOCK_SIZE = 1024  # samples; it bounds the memory of their distances to the reference


@dataclass(frozen=True)
class Guarantees:
    """The arguments of ``MCDropoutPredictor.calibrate`` that define its guarantees."""

    coverage: float
    max_error: float | None
    confidence: float
    per_class: bool

    def check(self, task: Task) -> None:
        """Raise ``MCDropoutError`` if a value is invalid, or does not apply to ``task``."""
        check_fraction("coverage", self.coverage)
        check_fraction("confidence", self.confidence)
        if self.max_error is not None:
            check_fraction("max_error", self.max_error)
        if isinstance(task, Regression) and (self.per_class or self.max_error is not None):
            raise MCDropoutError("`max_error` and `per_class` need classes, which task='regression' does not have.")

    def check_sample_count(self, sample_count: int) -> None:
        """Raise ``MCDropoutError`` if no set of ``sample_count`` labelled samples can give the guarantees."""
        min_counts = {f"coverage={self.coverage}": compute_min_count(self.coverage)}
        if self.max_error is not None:
            min_counts[f"max_error={self.max_error}"] = compute_min_threshold_samples(self.max_error, self.confidence)
        argument = max(min_counts, key=min_counts.__getitem__)
        required_count = _compute_total_count(min_counts[argument])
        if sample_count < required_count:
            raise MCDropoutError(
                f"Calibrating with {argument} needs at least {required_count} labelled samples; got {sample_count}."
            )


def _compute_fit_count(sample_count: int) -> int:
    return min(max(math.floor(sample_count * _FIT_FRACTION), MIN_SAMPLE_COUNT), MAX_FIT_COUNT)


def _compute_total_count(held_out_count: int) -> int:
    """Return the smallest number of samples that leaves ``held_out_count`` for the second part."""
    candidates = range(held_out_count, held_out_count + MAX_FIT_COUNT + 1)
    return next(count for count in candidates if count - _compute_fit_count(count) >= held_out_count)


def fit_calibration(task: Task, passes: Passes, target: Tensor, guarantees: Guarantees) -> tuple[Task, Columns]:
    """Return ``task`` with its temperature, and the ``Calibration``.

    Args:
        task: The task, with its head detected.
        passes: The passes of the held-out samples, on the CPU.
        target: Their labels. Samples without one are left out.
        guarantees: The required coverage and error rate.

    Raises:
        MCDropoutError: If the outputs or labels are invalid, or the samples are too few for ``guarantees``.
    """
    target, is_labelled = _read_target(task, passes, target)
    rows = is_labelled.nonzero()[:, 0]
    guarantees.check_sample_count(len(rows))
    fit_rows = rows[select_fit_rows(rows)[: _compute_fit_count(len(rows))]]
    held_out_rows = rows[~torch.isin(rows, fit_rows)]
    fit_passes = _select_samples(passes, fit_rows)
    if isinstance(task, Regression):
        calibration, _ = _fit_reference(fit_passes, None, None)
        calibration |= _fit_scale(fit_passes, target[fit_rows], guarantees.coverage)
        scores = _score_intervals(_select_samples(passes, held_out_rows), target[held_out_rows], calibration)
        return task, calibration | {"quantile": _fit_quantile(scores, guarantees.coverage, len(rows), "output")}

    task = _fit_temperature(task, fit_passes, target[fit_rows])
    _, predictions = compute_class_outputs(task, fit_passes)
    calibration, cross_fitted = _fit_reference(fit_passes, predictions, target[fit_rows])
    outputs = _classify_held_out(task, passes, held_out_rows, calibration)
    held_out_target = target[held_out_rows]
    calibration["quantile"] = _fit_set_quantile(outputs, held_out_target, guarantees, len(rows))
    if (max_error := guarantees.max_error) is not None:
        fit_scores = -cross_fitted["error_prob"] if "error_prob" in cross_fitted else predictions.confidences[:, 0]
        start_coverage = choose_start_coverage(fit_scores, predictions.pred != target[fit_rows], max_error)
        is_wrong = outputs["pred"] != held_out_target
        threshold = select_threshold(-outputs["error_prob"], is_wrong, max_error, guarantees.confidence, start_coverage)
        calibration["max_error_prob"] = outputs["error_prob"].new_tensor(-threshold.confidence * (1 + _ROUNDING_SLACK))
    return task, calibration


def _classify_held_out(task: Task, passes: Passes, rows: Tensor, reference: Columns) -> Columns:
    calibration = reference | {"quantile": torch.zeros(())}  # a placeholder, with which `error_prob` always exists
    blocks = [compute_outputs(task, _select_samples(passes, block), calibration) for block in rows.split(_BLOCK_SIZE)]
    return {name: torch.cat([block[name] for block in blocks]) for name in ("probs", "pred", "error_prob")}


def _select_samples(passes: Passes, rows: Tensor) -> Passes:
    return Passes(*(tensor[rows] for tensor in passes))


def _read_target(task: Task, passes: Passes, target: Tensor) -> tuple[Tensor, Tensor]:
    """Validate the outputs and labels with the metric. Return the classes or values, and which samples have any."""
    if invalid_count := int(passes.outputs.isnan().flatten(1).any(1).sum()):
        raise MCDropoutError(f"The model returns NaN for {invalid_count} of the {len(target)} samples in `data`.")
    metric = make_metric(task)
    metric.update(iter([passes.outputs.transpose(0, 1)]), target)
    result = metric.result()
    if len(result.index) != len(target):
        raise MCDropoutError(f"The model's output is infinite for {len(target) - len(result.index)} samples in `data`.")
    if isinstance(task, Regression):
        values = target.reshape(passes.dropout_off.shape[:-1]).double()
        is_present = values.isfinite()
        return values.where(is_present, math.nan), is_present.reshape(len(values), -1).any(1)
    classes = result.columns.get("target", torch.full((len(target),), task.ignore_index))
    return classes, classes != task.ignore_index


def _fit_temperature(task: Task, passes: Passes, target: Tensor) -> Task:
    def compute_nll(temperature: float) -> float:
        metric = make_metric(replace(task, temperature=temperature))
        metric.update(passes.outputs.transpose(0, 1), target)
        return metric.result().summary["nll"]

    try:
        return replace(task, temperature=search_temperature(compute_nll))
    except TemperatureBoundError as error:  # the guarantees hold at any temperature
        warnings.warn(f"The predictor keeps a temperature of 1. {error}", stacklevel=4)
        return task


def _fit_reference(passes: Passes, predictions: Predictions | None, target: Tensor | None) -> tuple[Columns, Columns]:
    return fit_reference(passes.features, predictions, target) if passes.features.numel() else ({}, {})


def _fit_scale(passes: Passes, target: Tensor, coverage: float) -> Columns:
    pred, _, variance = compute_regression_moments(passes)
    offset, exponent = fit_interval_scale((target - pred).abs().to(variance.dtype), variance, coverage)
    return {"scale_offset": offset, "scale_exponent": exponent}


def _score_intervals(passes: Passes, target: Tensor, calibration: Columns) -> Tensor:
    pred, _, variance = compute_regression_moments(passes)
    scale = compute_interval_scale(variance, calibration["scale_offset"], calibration["scale_exponent"])
    return ((target - pred).abs() / scale).to(pred.dtype)


def _fit_set_quantile(outputs: Columns, target: Tensor, guarantees: Guarantees, sample_count: int) -> Tensor:
    scores = compute_class_scores(outputs["probs"], outputs["pred"], outputs["error_prob"])
    is_target = target[:, None] == torch.arange(scores.shape[1])
    target_scores = scores.where(is_target, math.nan) if guarantees.per_class else scores[is_target]
    return _fit_quantile(target_scores, guarantees.coverage, sample_count, "class")


def _fit_quantile(scores: Tensor, coverage: float, sample_count: int, column_kind: str) -> Tensor:
    """Return the conformal quantile of each column of ``scores``, which are from a part of ``sample_count`` samples."""
    count, column = (~scores.isnan()).sum(0).flatten().min(0)
    min_count = compute_min_count(coverage)
    if count < min_count:
        raise MCDropoutError(
            f"coverage={coverage} needs {min_count} labels of each {column_kind} among the {len(scores)} samples that "
            f"set the quantile, but {column_kind} {int(column)} has {int(count)}. Calibrate on data with more than "
            f"{math.ceil(min_count * sample_count / len(scores))} labels of each {column_kind}."
        )
    return compute_conformal_quantile(scores, coverage) * (1 + _ROUNDING_SLACK)
