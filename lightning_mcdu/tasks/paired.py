"""Standard errors of the differences between the averaged predictions and those without dropout.

Both are measured on the same samples, so the errors are paired. A sample's elements count as one observation.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.functional.diagnostics import CALIBRATION_BINS, compute_calibration_bins
from lightning_mcdu.functional.significance import MIN_GROUP_SIZE, Floats, compute_auroc_influence

_MAX_SAMPLES = 100_000


def select_subset(num_labelled: Tensor) -> tuple[Tensor, float]:
    """Return the rows of at most ``_MAX_SAMPLES`` labelled samples, and the factor from their error to that of all."""
    rows = num_labelled.nonzero()[:, 0]
    if len(rows) <= _MAX_SAMPLES:
        return rows, 1.0
    subset = np.random.default_rng(0).choice(len(rows), _MAX_SAMPLES, replace=False)
    return rows[torch.from_numpy(subset)], math.sqrt(_MAX_SAMPLES / len(rows))


def estimate_mean_difference_error(first: Tensor, second: Tensor, num_labelled: Tensor) -> float:
    """Return the standard error of ``(first - second).sum() / num_labelled.sum()``, if its expectation is 0.

    The arguments are sums over each sample's elements, ``[samples]``. For accuracies this gives McNemar's test.
    """
    return float((first - second).double().norm() / num_labelled.sum())


def estimate_ece_difference_error(confidences: list[Tensor], are_correct: list[Tensor]) -> float:
    """Return the standard error of the difference of two ECEs. Each list holds two tensors ``[samples]``."""
    first, second = map(_compute_ece_terms, confidences, are_correct, strict=True)
    return float((first - second).std() / np.sqrt(len(first)))


def _compute_ece_terms(confidence: Tensor, is_correct: Tensor) -> Floats:
    """Return the terms ``[samples]`` whose mean is the ECE."""
    bins = compute_calibration_bins(confidence).numpy()
    gaps = confidence.numpy() - is_correct.numpy()
    terms: Floats = np.sign(np.bincount(bins, gaps, CALIBRATION_BINS))[bins] * gaps
    return terms


def estimate_auroc_difference_error(entropies: list[Tensor], are_correct: list[Tensor]) -> float:
    """Return the standard error of the difference of two AUROCs, each for the errors of its own predictions.

    Each list holds two tensors ``[samples]``. The error is infinite if either group of either prediction is small.
    """
    are_wrong: list[NDArray[np.bool_]] = [~is_correct.numpy() for is_correct in are_correct]
    if min(min(is_wrong.sum(), (~is_wrong).sum()) for is_wrong in are_wrong) < MIN_GROUP_SIZE:
        return np.inf
    first, second = (
        compute_auroc_influence(entropy.numpy(), is_wrong)[1]
        for entropy, is_wrong in zip(entropies, are_wrong, strict=True)
    )
    return float(np.sqrt(np.square(first - second).sum()))
