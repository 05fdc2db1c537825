"""Measure how well uncertainty predicts errors.

The functions read tables of counts instead of predictions. One function thus serves a classifier (a row for each
distinct score, which is exact) and a segmentation model (a row for each bin, in constant memory).
"""

import math

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_roc

from lightning_mcdu.errors import MCDropoutError

CALIBRATION_BINS = 15
RANK_BINS = 4096
COVERAGE_LEVELS = (50, 80, 95)  # the nominal percentages of a regression's `coverage_<level>`
RATIO_BINS = 1024
# The metrics that have a standard error in the table `dropout_off_errors`, in its order. -1 marks an unknown one.
PAIRED_METRICS = ("accuracy", "nll", "ece", "error_auroc", "rmse")
_RATIO_BINS_PER_OCTAVE = 16  # the ratio bins then span 2e-10 to 4e9
_MAX_CURVE_POINTS = 200
_MIN_LOG_ODDS = -20
_BINS_PER_UNIT = 128  # the rank bins then span 2e-9 to 1 - 6e-6


def compute_calibration_bins(confidence: Tensor) -> Tensor:
    """Return the index of the equal-width bin of each ``confidence``."""
    return (confidence * CALIBRATION_BINS).long().clamp_(0, CALIBRATION_BINS - 1)


def compute_rank_bins(uncertainty: Tensor) -> Tensor:
    """Return the bin of each value in [0, 1]. Bins are equal in log-odds, so finest near 0 and 1, where most are."""
    log_odds = uncertainty.float().clamp(0, 1).logit_()
    return log_odds.sub_(_MIN_LOG_ODDS).mul_(_BINS_PER_UNIT).clamp_(0, RANK_BINS - 1).nan_to_num_().long()


def convert_rank_bins(bins: Tensor) -> Tensor:
    """Invert ``compute_rank_bins``. ``bins`` may be fractional, and a whole number gives that bin's lower edge."""
    return (bins / _BINS_PER_UNIT + _MIN_LOG_ODDS).sigmoid()


def compute_ratio_bins(squared_ratios: Tensor) -> Tensor:
    """Return the int16 bin of each ratio of an error to its standard deviation, given its square. 0 / 0 counts as 0."""
    positions = squared_ratios.log2().mul_(_RATIO_BINS_PER_OCTAVE / 2).add_(RATIO_BINS / 2)
    return positions.nan_to_num_(0).clamp_(0, RATIO_BINS - 1).short()


def read_ratio_quantile(counts: Tensor, level: float) -> float:
    """Return the quantile ``level`` of the ratios whose ``counts`` are ``[RATIO_BINS]``; infinity in the last bin."""
    cumulative_counts = counts.cumsum(0)
    rank = level * cumulative_counts[-1]
    index = int(torch.searchsorted(cumulative_counts, rank))
    position = index + 1 - float((cumulative_counts[index] - rank) / counts[index])
    return math.exp2((position - RATIO_BINS / 2) / _RATIO_BINS_PER_OCTAVE) if index < RATIO_BINS - 1 else math.inf


def compute_error_auroc(outcomes: Tensor) -> Tensor:
    """Return the AUROC of detecting errors. ``outcomes`` has (correct, wrong) counts, by ascending uncertainty."""
    correct, wrong = outcomes.unbind(1)
    return (wrong * (correct.cumsum(0) - correct / 2)).sum() / (correct.sum() * wrong.sum())


def compute_aurc(outcomes: Tensor) -> Tensor:
    """Return the area under the risk-coverage curve, by the trapezoid rule over every coverage from 1/n to 1.

    ``outcomes`` has rows of (correct, wrong) counts, by ascending uncertainty. Errors are uniform within a row.
    """
    correct, wrong = outcomes.unbind(1)
    counts = correct + wrong
    occupied = counts.nonzero()[:, 0]
    counts, wrong = counts[occupied], wrong[occupied]
    cumulative_counts, errors = counts.cumsum(0), wrong.cumsum(0)
    rate = wrong / counts
    # The sum of 1/k over the ranks k of each row.
    harmonic = torch.cat([counts.new_zeros(1), cumulative_counts]).add_(1).digamma_().diff()
    risks = (wrong + (errors - rate * cumulative_counts) * harmonic).sum()
    return (risks - (rate[0] + errors[-1] / cumulative_counts[-1]) / 2) / (cumulative_counts[-1] - 1)


def compute_risk_coverage(counts: Tensor, loss: Tensor) -> Tensor:
    """Return rows of (coverage, mean loss), from each group's count and summed loss, by ascending uncertainty."""
    cumulative_counts, loss = counts.cumsum(0), loss.cumsum(0)
    levels = torch.linspace(
        1 / _MAX_CURVE_POINTS, 1, _MAX_CURVE_POINTS, dtype=cumulative_counts.dtype, device=counts.device
    )
    rows = torch.searchsorted(cumulative_counts, levels * cumulative_counts[-1]).unique_consecutive()
    cumulative_counts = cumulative_counts[rows]
    return torch.stack([cumulative_counts / cumulative_counts[-1], loss[rows] / cumulative_counts], 1)


def compute_ece(reliability: Tensor) -> Tensor:
    """Return the expected calibration error, from rows of (count, summed confidence, correct count)."""
    return (reliability[:, 1] - reliability[:, 2]).abs().sum() / reliability[:, 0].sum()


def compute_ood_scores(inside: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
    """Return the AUROC of detecting ``outside`` by its higher scores, and the false positive rate at 95% recall.

    Example:
        >>> [float(value) for value in compute_ood_scores(torch.tensor([0.1, 0.3]), torch.tensor([0.2, 0.4]))]
        [0.75, 0.5]
    """
    if not (len(inside) and len(outside)):
        raise MCDropoutError(f"Both sets need scores; got {len(inside)} inside and {len(outside)} outside.")
    # Use ranks: if any score exceeds 1, torchmetrics applies a sigmoid, which makes small scores equal.
    ranks = torch.cat([inside, outside]).unique(return_inverse=True)[1].double()
    is_outside = (torch.arange(len(ranks), device=ranks.device) >= len(inside)).long()
    false_positive_rate, recall, _ = binary_roc(ranks / len(ranks), is_outside, validate_args=False)
    return torch.trapezoid(recall, false_positive_rate), false_positive_rate[recall >= 0.95][0]
