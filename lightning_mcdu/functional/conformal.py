"""Split conformal prediction: quantiles with finite-sample coverage, and the scores that they are taken of."""

import math

import torch
from torch import Tensor

_ROUNDING = 1e-9  # keeps a product such as 0.9 * 10 from rounding up to the next rank
_EXPONENT_COUNT = 11
_LEVEL_COUNT = 9
_RELATIVE_VARIANCE_OFFSET = 0.01  # of the median variance; it keeps an interval's width above 0
_MIN_VALUE = 1e-30


def compute_min_count(coverage: float) -> int:
    """Return the smallest number of scores whose conformal quantile at ``coverage`` is finite.

    >>> compute_min_count(0.9)
    9
    """
    return max(1, math.ceil(coverage / (1 - coverage) - _ROUNDING))


def compute_conformal_quantile(scores: Tensor, coverage: float) -> Tensor:
    """Return the ``ceil((n + 1) * coverage)``-th smallest of the ``n`` scores in each column.

    A further score that is exchangeable with them is at most this value with a probability of at least ``coverage``.

    Args:
        scores: ``[samples, ...]``, NaN where a sample has no score.
        coverage: A probability between 0 and 1.

    Returns:
        ``[...]``, infinite for a column with fewer than ``compute_min_count(coverage)`` scores.

    Example:
        >>> compute_conformal_quantile(torch.arange(1.0, 20.0), 0.9)
        tensor(18.)
    """
    is_missing = scores.isnan()
    counts = (~is_missing).sum(0, keepdim=True)
    ranks = ((counts.double() + 1) * coverage - _ROUNDING).ceil().long().clamp_min(1)
    padded = torch.cat([scores.masked_fill(is_missing, math.inf), scores.new_full(counts.shape, math.inf)])
    return padded.sort(0).values.gather(0, ranks - 1)[0]


def compute_class_scores(probs: Tensor, pred: Tensor, error_prob: Tensor) -> Tensor:
    """Return ``-log P(label = class)``. The prediction has ``1 - error_prob``, and the others share the rest.

    Thresholding the probability of each class gives the smallest sets for a coverage (Sadinle, Lei and Wasserman).

    Args:
        probs: ``[samples, classes]``, which gives the proportions of the other classes.
        pred: ``[samples]``, the predicted class.
        error_prob: ``[samples]``.

    Returns:
        ``[samples, classes]``, lower for a more plausible class.

    Example:
        >>> scores = compute_class_scores(torch.tensor([[0.96, 0.03, 0.01]]), torch.tensor([0]), torch.tensor([0.4]))
        >>> (-scores).exp()
        tensor([[0.6000, 0.3000, 0.1000]])
    """
    others = probs.clamp_min(_MIN_VALUE).scatter(1, pred[:, None], 0.0)
    adjusted = others / others.sum(1, keepdim=True) * error_prob[:, None]
    return -adjusted.scatter(1, pred[:, None], 1 - error_prob[:, None]).clamp_min(_MIN_VALUE).log()


def compute_interval_scale(variance: Tensor, offset: Tensor, exponent: Tensor) -> Tensor:
    """Return the relative width of each interval: 1 for an ``exponent`` of 0, and about the deviation for 0.5."""
    return (1 + variance / offset) ** exponent


def fit_interval_scale(errors: Tensor, variance: Tensor, coverage: float) -> tuple[Tensor, Tensor]:
    """Choose the arguments of ``compute_interval_scale`` that give the narrowest intervals on average.

    Args:
        errors: ``[samples, ...]``, absolute errors, NaN where a sample has no target.
        variance: ``[samples, ...]``, the predictive variance.
        coverage: The probability that an interval is to contain the target.

    Returns:
        The offset and the exponent, ``[...]`` each.
    """
    offset = (_RELATIVE_VARIANCE_OFFSET * variance.median(0).values).maximum(variance.amax(0) * 1e-12)
    offset = offset.clamp_min(_MIN_VALUE)
    exponents = torch.linspace(0, 0.5, _EXPONENT_COUNT, dtype=variance.dtype)
    # The width at a single level is too noisy to compare, so it is averaged over levels around `coverage`.
    radius = 0.8 * min(coverage, 1 - coverage)
    levels = torch.linspace(coverage - radius, coverage + radius, _LEVEL_COUNT, dtype=variance.dtype)
    widths = []
    for exponent in exponents:
        scale = compute_interval_scale(variance, offset, exponent)
        widths.append((errors / scale).nanquantile(levels, dim=0).mean(0) * scale.mean(0))
    return offset, exponents[torch.stack(widths).argmin(0)]
