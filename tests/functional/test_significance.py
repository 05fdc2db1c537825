"""Each test statistic against SciPy or scikit-learn, and its false-positive rate under its null hypothesis."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from lightning_mcdu.functional import significance
from lightning_mcdu.functional.significance import ScoreComparison, compare_scores, compute_critical_z


def compute_placements(scores, is_positive):
    """Return DeLong's components of the positive and the negative samples, from all pairs."""
    wins = (np.sign(scores[is_positive, None] - scores[~is_positive]) + 1) / 2
    return wins.mean(1), wins.mean(0)


@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "distinct"])
def test_comparison_matches_the_references(decimals):
    rng = np.random.default_rng(0)
    is_positive = rng.random(200) < 0.2
    scores = {
        name: (rng.normal(size=200) + shift * is_positive).round(decimals) for name, shift in (("a", 2), ("b", 1))
    }
    _, aurocs, z_scores = compare_scores(scores, is_positive)
    assert aurocs == pytest.approx([roc_auc_score(is_positive, values) for values in scores.values()])

    first, second = (compute_placements(values, is_positive) for values in scores.values())
    variance = sum(stats.sem(left - right) ** 2 for left, right in zip(first, second, strict=True))
    p_value = stats.t.sf((aurocs[0] - aurocs[1]) / np.sqrt(variance), is_positive.sum() - 1)
    assert z_scores[0, 1] == -z_scores[1, 0] == pytest.approx(stats.norm.isf(p_value), abs=0.02)

    groups = scores["b"][is_positive], scores["b"][~is_positive]
    expected = stats.norm.isf(stats.mannwhitneyu(*groups, alternative="greater", use_continuity=False).pvalue)
    assert z_scores[1, 1] == pytest.approx(expected, rel=0.05 if decimals == 0 else 1e-9)
    assert z_scores[1, 1] <= expected + 1e-9


def test_large_groups_are_subsampled_and_small_ones_get_no_test(monkeypatch):
    monkeypatch.setattr(significance, "MAX_GROUP_SIZE", 2000)
    is_positive = np.arange(50_000) % 2 == 0
    values = np.random.default_rng(0).normal(size=50_000) + is_positive + np.linspace(0, 3, 50_000) * is_positive
    comparison = compare_scores({"a": values, "missing": values * np.nan}, is_positive)
    assert comparison.names == ("a",)
    assert comparison.aurocs[0] == pytest.approx(roc_auc_score(is_positive, values), abs=0.015)
    assert np.isnan(compare_scores({"a": values[:18]}, is_positive[:18]).z_scores).all()
    assert compare_scores({"a": values[:2]}, is_positive[:2]).names == ()


@pytest.mark.parametrize("size", [20, 40])
def test_table_round_trip(size):
    values = np.arange(float(size))
    comparison = compare_scores({"a": values, "c": values % 3}, values > 15)
    np.testing.assert_equal(ScoreComparison.from_table(comparison.to_table("abc"), "abc"), comparison)


def test_rank_correlation_matches_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 90)).cumsum(0).round(1)
    expected = stats.spearmanr(first, second).statistic * np.sqrt(89)
    assert significance.compute_rank_correlation_z(first, second) == pytest.approx(expected)
    assert significance.compute_rank_correlation_z(first, 0 * second) == 0


@pytest.mark.parametrize("num_trials", [19, 40, 67, 72, 150, 1000])
def test_proportion_test_is_near_the_exact_binomial_test(num_trials):
    counts = np.arange(num_trials + 1)
    z_scores = np.array([significance.compute_proportion_z(count / num_trials, 0.95, num_trials) for count in counts])
    is_rejected = abs(z_scores) > compute_critical_z()
    assert stats.binom.pmf(counts, num_trials, 0.95)[is_rejected].sum() <= 0.051
    assert is_rejected[stats.binom.cdf(counts, num_trials, 0.95) < 0.015].all()
