"""Select the confidence below which to abstain, with a finite-sample guarantee on the accepted predictions.

Each candidate threshold gets an exact binomial test of "the error rate above it exceeds ``max_error``". Testing the
thresholds in descending order, and stopping at the first failure, needs no correction for multiple tests
(fixed-sequence testing). But a single sequence stops immediately if it starts on few samples, or if the most confident
predictions include errors. So several sequences start at different coverages, and split the significance level equally.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Binomial

from lightning_mcdu.errors import MCDropoutError, check_fraction

_MAX_SEQUENCES = 8
_START_SHRINKAGE = 2 / 3  # the best coverage of one set tends to lie just before a run of errors in another


class Threshold(NamedTuple):
    """A decision rule for abstaining.

    Attributes:
        confidence: Accept a prediction if its confidence is at least this value, and abstain otherwise.
        coverage: The fraction of the labelled samples that are accepted.
    """

    confidence: float
    coverage: float


def select_threshold(
    scores: Tensor, wrong: Tensor, max_error: float, confidence: float = 0.95, start_coverage: float | None = None
) -> Threshold:
    """Select the lowest threshold on ``scores`` above which the error rate is shown to be at most ``max_error``.

    Args:
        scores: ``[samples]``, higher for more confident predictions, of independent samples that were not trained on.
        wrong: ``[samples]``, true where the prediction is wrong.
        max_error: The maximum error rate among the accepted predictions.
        confidence: The true error rate exceeds ``max_error`` with a probability of at most ``1 - confidence``.
        start_coverage: Where a single sequence starts, with the whole significance level. It must be chosen on other
            samples, as by ``choose_start_coverage``.

    Returns:
        The threshold, and the fraction of the samples that it accepts.

    Raises:
        MCDropoutError: If an argument is invalid, or there are too few samples or too many errors for any threshold.

    Example:
        >>> scores = torch.arange(1000) / 1000
        >>> select_threshold(scores, scores < 0.25, max_error=0.02).coverage
        0.756
    """
    check_fraction("max_error", max_error)
    check_fraction("confidence", confidence)
    if scores.ndim != 1 or scores.shape != wrong.shape or scores.isnan().any():
        raise MCDropoutError(
            f"Expected `scores` without NaN and `wrong`, both shaped [samples]; got {list(scores.shape)} and "
            f"{list(wrong.shape)}."
        )
    num_samples = len(scores)
    alpha = 1 - confidence
    guarantee = f"an error of at most {100 * max_error:g}% with {100 * confidence:g}% confidence"
    remedy = "Score more labelled samples, or allow a higher `max_error`."
    min_samples = compute_min_threshold_samples(max_error, confidence)
    if num_samples < min_samples:
        raise MCDropoutError(
            f"{num_samples} labelled samples are too few to guarantee {guarantee}: that takes {min_samples}, "
            f"even if all are predicted correctly. {remedy}"
        )

    # Shuffle the ties, since the order of the data may correlate with the errors.
    shuffle = torch.from_numpy(np.random.default_rng(0).permutation(num_samples))
    sorted_scores, order = scores.cpu()[shuffle].sort(descending=True, stable=True)
    errors = wrong.cpu().bool()[shuffle[order]]
    starts = _choose_starts(num_samples, max_error, confidence, start_coverage)
    certified = _run_sequential_tests(_compute_binomial_p_values(errors, max_error), alpha, starts)
    certified[:-1] &= sorted_scores[:-1] != sorted_scores[1:]  # a threshold accepts all samples of a tie, or none
    if not certified.any():
        raise MCDropoutError(
            f"No threshold guarantees {guarantee}: among these {num_samples} labelled samples, {int(errors.sum())} of "
            f"them predicted wrongly, the confident ones are too few or include too many errors. {remedy}"
        )
    last_row = int(certified.nonzero()[-1])
    return Threshold(float(sorted_scores[last_row]), (last_row + 1) / num_samples)


def choose_start_coverage(scores: Tensor, wrong: Tensor, max_error: float) -> float:
    """Return a coverage somewhat below that at which the error rate is the most standard errors below ``max_error``.

    The arguments are those of ``select_threshold``, whose first test on other samples is likely to pass there.
    """
    error_counts = wrong[scores.argsort(descending=True, stable=True)].cumsum(0)
    counts = torch.arange(1, len(scores) + 1, device=scores.device)
    best_count = int(((max_error * counts - error_counts) / counts.sqrt()).argmax()) + 1
    return _START_SHRINKAGE * best_count / len(scores)


def compute_min_threshold_samples(max_error: float, confidence: float) -> int:
    """Return the number of samples below which ``select_threshold`` fails even if none is predicted wrongly."""
    return _compute_min_samples(max_error, 1 - confidence) + 1  # a sequence must pass two tests


def _compute_min_samples(max_error: float, level: float) -> int:
    """Return the minimum number of error-free samples that passes the binomial test at ``level``."""
    return math.ceil(math.log(level) / math.log1p(-max_error))


def _compute_binomial_p_values(errors: Tensor, rate: float) -> Tensor:
    """Return, for each k, the probability of at most ``errors[:k].sum()`` errors in k trials at ``rate``.

    torch has no binomial CDF. Each trial changes it by one term of the mass function, so a cumulative sum gives all.
    """
    counts = errors.cumsum(0, dtype=torch.float64)
    trial_counts = torch.arange(len(errors), dtype=torch.float64, device=errors.device)
    mass: Tensor = Binomial(trial_counts, counts.new_tensor(rate), validate_args=False).log_prob(counts).exp()
    return 1 + (mass * (errors.double() - rate)).cumsum(0)


def _choose_starts(num_samples: int, max_error: float, confidence: float, start_coverage: float | None) -> list[int]:
    """Return the number of samples in the first test of each sequence."""
    min_samples = compute_min_threshold_samples(max_error, confidence)
    if start_coverage is not None:
        return [min(max(round(start_coverage * num_samples), min_samples), num_samples) - 1]
    num_sequences = min(num_samples // min_samples, _MAX_SEQUENCES)
    first_start = _compute_min_samples(max_error, (1 - confidence) / num_sequences)
    return [round(start) for start in np.geomspace(first_start, num_samples, num_sequences, endpoint=False)]


def _run_sequential_tests(p_values: Tensor, alpha: float, starts: list[int]) -> Tensor:
    """Return a mask of each k that a sequence reaches without a failed test. ``p_values[k - 1]`` is of the top k."""
    passed = p_values <= alpha / len(starts)
    certified = torch.zeros_like(passed)
    for start in starts:
        # Where a sequence starts depends on the scores, so its first test covers only the samples above that score.
        certified[start:] |= passed[start - 1 :].cummin(0).values[1:]
    return certified
