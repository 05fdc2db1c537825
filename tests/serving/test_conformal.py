import math

import numpy as np
import pytest
import torch

from lightning_mcdu.functional.abstention import choose_start_coverage, select_threshold
from lightning_mcdu.functional.conformal import compute_conformal_quantile, compute_min_count, fit_interval_scale


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.9, 0.95, 0.99])
def test_leaving_out_each_score_covers_the_smallest_fraction_that_reaches_the_target(coverage):
    """Averaging over the left-out score is the exact coverage under exchangeability."""
    for count in (100, 101, 137):
        scores = torch.arange(count, dtype=torch.float64)
        quantiles = compute_conformal_quantile(scores[:, None].repeat(1, count).fill_diagonal_(math.nan), coverage)
        covered_count = int((scores <= quantiles).sum())
        assert covered_count - 1 < round(coverage * count, 6) <= covered_count


@pytest.mark.parametrize("coverage", [0.6, 0.9, 0.95, 0.99])
def test_the_quantile_is_finite_from_the_minimum_count(coverage):
    scores = torch.arange(float(compute_min_count(coverage)))
    assert compute_conformal_quantile(scores, coverage) == scores.max()
    assert compute_conformal_quantile(scores[1:], coverage).isinf()


def test_the_interval_scale_follows_the_variance_only_where_the_errors_do():
    generator = np.random.default_rng(0)
    variance = torch.from_numpy(generator.lognormal(0, 1.5, (3000, 1))).repeat(1, 2)
    errors = torch.from_numpy(np.abs(generator.normal(size=(3000, 2))))
    errors[:, 0] *= variance[:, 0].sqrt()
    _, exponent = fit_interval_scale(errors, variance, 0.9)
    assert exponent[0] >= 0.3
    assert exponent[1] == 0


def test_a_start_from_other_samples_keeps_the_guarantee_and_accepts_more():
    """The error probability is ``0.3 * quantile``, so the true error at a threshold is ``0.15 * quantile``."""
    generator = torch.Generator().manual_seed(0)
    thresholds = []
    for _ in range(200):
        quantiles = torch.rand(2, 3000, generator=generator)
        is_wrong = torch.rand(2, 3000, generator=generator) < 0.3 * quantiles
        start_coverage = choose_start_coverage(-quantiles[0], is_wrong[0], 0.1)
        arguments = -quantiles[1], is_wrong[1], 0.1, 0.9
        thresholds.append([-select_threshold(*arguments, start).confidence for start in (start_coverage, None)])
    single_start, several_starts = torch.tensor(thresholds).T
    assert 0.02 < (0.15 * single_start > 0.1).float().mean() < 0.14
    assert single_start.mean() > several_starts.mean() + 0.02
