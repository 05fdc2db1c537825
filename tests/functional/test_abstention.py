"""The threshold keeps its guarantee, and accepts as much as the usual binomial bound."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import binom

from lightning_mcdu import MCDropoutError
from lightning_mcdu.functional.abstention import _compute_binomial_p_values, select_threshold

# The error probability, by the fraction of samples that are more confident.
ERROR_CURVES = {
    "rising": lambda rank: 0.6 * rank**3,
    "label noise": lambda rank: 0.008 + 0.4 * rank**6,
    "confident errors": lambda rank: 0.3 * (rank < 0.01) + 0.4 * rank**6,
    "always too high": lambda rank: 0.021 + 0 * rank,
}


def compute_bisection_coverage(wrong, max_error, risk=0.05):
    """The binomial bound with bisection, of Geifman and El-Yaniv. `wrong` has the most confident sample first."""
    errors, steps = wrong.cumsum(), math.ceil(math.log2(len(wrong)))
    low, high = 0, len(wrong)
    for _ in range(steps):
        middle = (low + high + 1) // 2
        passed = binom.cdf(errors[middle - 1], middle, max_error) <= risk / steps
        low, high = (middle, high) if passed else (low, middle)
    return low / len(wrong)


@pytest.mark.parametrize("rate", [0.001, 0.02, 0.7])
def test_p_values_are_the_binomial_cdf(rate):
    errors = np.random.default_rng(0).random(50_000) < rate * 0.95
    errors[:2] = True
    expected = binom.cdf(errors.cumsum(), np.arange(1, len(errors) + 1), rate)
    np.testing.assert_allclose(_compute_binomial_p_values(torch.from_numpy(errors), rate), expected, atol=1e-8)


@pytest.mark.parametrize("decimals", [9, 1], ids=["distinct", "tied"])
@pytest.mark.parametrize("curve", ERROR_CURVES)
def test_resamples_rarely_violate_max_error_and_match_bisection_coverage(curve, decimals):
    rng = np.random.default_rng(0)
    rank = rng.random(200_000)
    scores, wrong = (1 - rank).round(decimals), rng.random(len(rank)) < ERROR_CURVES[curve](rank)
    num_violations, coverages, reference = 0, [], []
    for _ in range(100):
        rows = rng.integers(len(rank), size=3000)
        reference.append(compute_bisection_coverage(wrong[rows[np.argsort(rank[rows])]], 0.02))
        try:
            threshold = select_threshold(torch.from_numpy(scores[rows]), torch.from_numpy(wrong[rows]), 0.02)
        except MCDropoutError:
            coverages.append(0)
            continue
        accepted = scores >= threshold.confidence
        assert threshold.coverage == accepted[rows].mean()
        num_violations += (wrong & accepted).sum() > 0.02 * accepted.sum()
        coverages.append(threshold.coverage)
    assert num_violations <= 5
    assert np.mean(coverages) >= np.mean(reference) - (0.1 if decimals == 1 else 0)  # a tie holds a tenth


def test_errors_that_come_first_in_a_tie_do_not_stop_the_search():
    scores = torch.cat([torch.ones(3000), torch.linspace(0.9, 0.5, 2000)])
    wrong = (torch.arange(5000) < 25) | (torch.arange(5000) >= 3000)
    assert select_threshold(scores, wrong, 0.02).coverage >= 0.6


def test_the_message_names_how_many_samples_are_needed():
    assert select_threshold(torch.ones(150), torch.zeros(150), 0.02) == (1, 1)
    with pytest.raises(MCDropoutError, match=r"149 labelled samples are too few.*takes 150"):
        select_threshold(torch.ones(149), torch.zeros(149), 0.02)
    with pytest.raises(MCDropoutError, match="No threshold guarantees an error of at most 2% with 95% confidence"):
        select_threshold(torch.ones(1000), torch.arange(1000) % 10 == 0, 0.02)


@pytest.mark.parametrize("value", [0, 1, 2, -0.1, math.nan, "2%", None])
@pytest.mark.parametrize("name", ["max_error", "confidence"])
def test_rates_outside_0_to_1_raise(name, value):
    with pytest.raises(MCDropoutError, match=name):
        select_threshold(torch.ones(500), torch.zeros(500), **{"max_error": 0.1, name: value})
