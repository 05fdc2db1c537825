"""Estimate the calibration that temperature scaling would give, without the class probabilities.

Dividing the log-probabilities by T turns the log-odds of the top class into

    log_odds / T - (1 - 1 / T) * R(1 / T),

where R(a) is the Rényi entropy of order a of the other classes' renormalised probabilities. R is 0 for two classes.
For more it is interpolated between its values at 0, 1 and infinity, which follow from the number of classes, the mean
entropy and the mean margin. So the input is a histogram, and the cost does not depend on the number of classes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_mcdu.functional.diagnostics import CALIBRATION_BINS, compute_calibration_bins, compute_ece
from lightning_mcdu.functional.significance import Floats

MIN_TEMPERATURE = 0.02
MAX_TEMPERATURE = 50.0
_LOG_TEMPERATURES = np.linspace(math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE), 41)  # the middle one is 0
_NUM_FOLDS = 5
_BINS_PER_UNIT = 16  # of log-odds
_MIN_RESOLVED_PROBABILITY = 1e-5  # below this, 1 - confidence has too few digits in float32


class TemperatureFit(NamedTuple):
    """The outcome of :func:`cross_fit_temperature`."""

    temperature: float  # fitted to all predictions
    ece: float  # with each fold at the temperature that was fitted to the other folds
    loss_reduction: float  # against a temperature of 1, in the mean log loss of the confidence


class TailEntropies(NamedTuple):
    """The Rényi entropies of the classes other than the predicted one, of order 0, 1 and infinity."""

    maximum: float
    shannon: float
    minimum: float

    def interpolate(self, orders: Floats) -> Floats:
        """Return the entropy at each of ``orders``, on the hyperbola through the three known values."""
        lower_gap = self.shannon - self.minimum
        weights = lower_gap / (lower_gap + orders * (self.maximum - self.shannon) + 1e-12)
        return self.minimum + (self.maximum - self.minimum) * weights


def count_by_log_odds(confidence: Floats, entropy: Floats, is_wrong: NDArray[np.bool_]) -> Floats:
    """Return rows of (log-odds of the confidence, correct count, wrong count), from arrays ``[samples]``."""
    remainder = 1 - confidence
    unresolved_rows = np.flatnonzero(remainder < _MIN_RESOLVED_PROBABILITY)
    small_entropy = entropy[unresolved_rows].clip(1e-35, 0.1)  # there, entropy = remainder * (1 - log(remainder))
    remainder[unresolved_rows] = small_entropy / (1 - np.log(small_entropy / (1 - np.log(small_entropy))))
    bins = np.floor(np.log(confidence / remainder) * _BINS_PER_UNIT).astype(np.intp)
    first_bin, last_bin = bins.min(), bins.max()
    counts = np.bincount(2 * (bins - first_bin) + is_wrong, minlength=2 * (last_bin - first_bin + 1)).reshape(-1, 2)
    table = np.column_stack([(np.arange(first_bin, last_bin + 1) + 0.5) / _BINS_PER_UNIT, counts])
    occupied: Floats = table[counts.any(1)]
    return occupied


def estimate_tail_entropies(
    by_log_odds: Floats, num_classes: int, mean_entropy: float, runner_up_fraction: float
) -> TailEntropies:
    """Pool the entropies of the other classes over all predictions, weighted by those classes' probability.

    Args:
        by_log_odds: Rows of (log-odds of the confidence, correct count, wrong count).
        num_classes: The number of classes of one prediction.
        mean_entropy: The mean entropy of the predictions.
        runner_up_fraction: The summed second-highest probability, divided by the summed ``1 - confidence``.
    """
    log_odds = by_log_odds[:, 0]
    weights = by_log_odds[:, 1:].sum(1) / by_log_odds[:, 1:].sum()
    remainder = _compute_sigmoid(-log_odds)
    binary_entropy = np.logaddexp(0, -log_odds) + remainder * log_odds
    maximum = math.log(num_classes - 1)
    shannon = float(np.clip((mean_entropy - weights @ binary_entropy) / (weights @ remainder), 0, maximum))
    minimum = -math.log(min(max(runner_up_fraction, math.exp(-shannon)), 1))
    return TailEntropies(maximum, shannon, minimum)


def cross_fit_temperature(by_log_odds: Floats, tail: TailEntropies) -> TemperatureFit | None:
    """Fit the temperature that minimises the log loss of the confidence as a forecast of being correct.

    Args:
        by_log_odds: Rows of (log-odds of the confidence, correct count, wrong count).
        tail: The entropies of the other classes.

    Returns:
        The fit, or ``None`` if the loss is lowest at ``MIN_TEMPERATURE`` or ``MAX_TEMPERATURE``.

    Example:
        >>> by_log_odds = np.array([[math.log(9), 750, 250]])  # 90% sure of a class that is right in 75%
        >>> round(cross_fit_temperature(by_log_odds, TailEntropies(0, 0, 0)).temperature, 1)  # ln(9) / ln(3)
        2.0
    """
    log_odds = by_log_odds[:, 0]
    # Splitting each count at random is the same as assigning each prediction to a random fold.
    counts = np.random.default_rng(0).multinomial(by_log_odds[:, 1:].T.astype(np.int64), [1 / _NUM_FOLDS] * _NUM_FOLDS)
    correct, wrong = counts.astype(np.float64)  # [bins, folds]
    scaled = _scale_log_odds(log_odds, _LOG_TEMPERATURES, tail)
    fold_losses = np.logaddexp(0, -scaled) @ (correct + wrong) + scaled @ wrong  # [temperatures, folds]
    losses = fold_losses.sum(1)
    if losses.min() >= min(losses[0], losses[-1]):
        return None
    log_temperature, minimum = _find_minimum(losses)
    held_out_log_temperatures = np.array([_find_minimum(losses - fold_loss)[0] for fold_loss in fold_losses.T])
    confidence = _compute_sigmoid(_scale_log_odds(log_odds, held_out_log_temperatures, tail)).T.ravel()
    totals = (correct + wrong).ravel()
    bins = compute_calibration_bins(torch.from_numpy(confidence)).numpy()
    sums = [np.bincount(bins, values, CALIBRATION_BINS) for values in (totals, totals * confidence, correct.ravel())]
    ece = float(compute_ece(torch.from_numpy(np.column_stack(sums))))
    loss_reduction = float((losses[len(losses) // 2] - minimum) / totals.sum())
    return TemperatureFit(math.exp(log_temperature), ece, loss_reduction)


def _scale_log_odds(log_odds: Floats, log_temperatures: Floats, tail: TailEntropies) -> Floats:
    """Return the log-odds of the confidence at each temperature, ``[temperatures, bins]``."""
    orders = np.exp(-log_temperatures)[:, None]
    scaled: Floats = orders * log_odds - (1 - orders) * tail.interpolate(orders)
    return scaled


def _compute_sigmoid(log_odds: Floats) -> Floats:
    probabilities: Floats = np.exp(-np.logaddexp(0, -log_odds))
    return probabilities


def _find_minimum(losses: Floats) -> tuple[float, float]:
    """Return the log-temperature and the loss at the vertex of the parabola through the lowest of ``losses``."""
    index = int(losses.argmin())
    if index in (0, len(losses) - 1):
        return float(_LOG_TEMPERATURES[index]), float(losses[index])
    left, middle, right = losses[index - 1 : index + 2].tolist()
    offset = (left - right) / (2 * ((left - middle) + (right - middle)))
    step = _LOG_TEMPERATURES[1] - _LOG_TEMPERATURES[0]
    return float(_LOG_TEMPERATURES[index] + offset * step), middle - (left - right) * offset / 4
