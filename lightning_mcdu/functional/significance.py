"""The hypothesis tests behind the report's verdicts.

Each test gives a z-score, which is about standard normal under its null hypothesis. They use NumPy, which is several
times faster than torch on the small arrays of a typical validation set.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

SIGNIFICANCE_LEVEL = 0.05
MIN_GROUP_SIZE = 10  # below this, the normal approximations are unreliable
MAX_GROUP_SIZE = 25_000  # rank tests subsample a larger group, which bounds their time


class ScoreComparison(NamedTuple):
    """How well each of several scores separates the same two groups of samples.

    Attributes:
        names: The name of each score.
        aurocs: ``[scores]``.
        z_scores: ``[scores, scores]``. Entry (i, j) tests the AUROC of score i against that of score j, and entry
            (i, i) tests it against 0.5. All are NaN if a group has fewer than ``MIN_GROUP_SIZE`` samples.
    """

    names: tuple[str, ...]
    aurocs: Floats
    z_scores: Floats

    def to_table(self, all_names: Sequence[str]) -> Floats:
        """Return a row of the AUROC and the z-scores for each of ``all_names``.

        An absent score has -1 throughout, and a test that was not made has infinity. So equal tables compare equal.
        """
        rows = np.array([all_names.index(name) for name in self.names], np.intp)
        table = np.full((len(all_names), 1 + len(all_names)), -1.0)
        table[rows, 0] = self.aurocs
        table[np.ix_(rows, 1 + rows)] = np.where(np.isnan(self.z_scores), np.inf, self.z_scores)
        return table

    @classmethod
    def from_table(cls, table: Floats, all_names: Sequence[str]) -> Self:
        """Invert ``to_table``."""
        rows = np.flatnonzero(table[:, 0] >= 0)
        z_scores = table[np.ix_(rows, 1 + rows)]
        return cls(
            tuple(all_names[row] for row in rows.tolist()),
            table[rows, 0],
            np.where(np.isinf(z_scores), np.nan, z_scores),
        )


def compute_critical_z(num_tests: int = 1) -> float:
    """Return the |z| that any of ``num_tests`` two-sided tests exceeds by chance at most at ``SIGNIFICANCE_LEVEL``."""
    return NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / (2 * num_tests))


def subsample_rows(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the rows in ``mask``, or a reproducible random subset of ``MAX_GROUP_SIZE`` of them."""
    rows = np.flatnonzero(mask)
    if len(rows) <= MAX_GROUP_SIZE:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, MAX_GROUP_SIZE, replace=False))


def compute_auroc_influence(scores: Floats, is_positive: NDArray[np.bool_]) -> tuple[float, Floats]:
    """Compute an AUROC and DeLong's decomposition of its sampling error.

    Args:
        scores: ``[samples]``, higher for the positive ones.
        is_positive: ``[samples]``, with at least two samples of each value.

    Returns:
        The AUROC, and each sample's influence on it, ``[samples]``. The summed squared differences between the
        influences on two AUROCs estimate the variance of their difference.
    """
    distinct, ranks = np.unique(scores, return_inverse=True)
    cells = 2 * ranks + is_positive
    counts = np.bincount(cells, minlength=2 * len(distinct)).reshape(-1, 2)
    group_sizes = counts.sum(0)
    fraction_below = (counts.cumsum(0) - counts / 2) / group_sizes
    placements = np.stack([1 - fraction_below[:, 1], fraction_below[:, 0]], 1)
    auroc = float((placements[:, 1] * counts[:, 1]).sum() / group_sizes[1])
    influence = (placements - auroc) / np.sqrt(group_sizes * (group_sizes - 1.0))
    return auroc, influence.ravel()[cells]


def compare_scores(scores: Mapping[str, Floats], is_positive: NDArray[np.bool_]) -> ScoreComparison:
    """Test each score against chance (Mann-Whitney), and each pair against each other (DeLong).

    Args:
        scores: ``[samples]`` each, higher for the positive samples. A score that contains a NaN is left out.
        is_positive: ``[samples]``.

    Returns:
        The comparison, on at most ``MAX_GROUP_SIZE`` samples of each group. It has no scores if a group has fewer than
        two samples.

    Example:
        >>> values = np.arange(40.0)
        >>> comparison = compare_scores({"sharp": values, "blunt": values % 2}, values >= 20)
        >>> comparison.aurocs, bool(comparison.z_scores[0, 1] > compute_critical_z())
        (array([1. , 0.5]), True)
    """
    positives = subsample_rows(is_positive)
    negatives = subsample_rows(~is_positive)
    rows = np.concatenate([positives, negatives])
    min_group_size = min(len(positives), len(negatives))
    selected = {name: values[rows] for name, values in scores.items()}
    selected = {name: values for name, values in selected.items() if not np.isnan(values).any()}
    if min_group_size < 2 or not selected:
        return ScoreComparison((), np.zeros(0), np.zeros((0, 0)))
    estimates = [compute_auroc_influence(values, is_positive[rows]) for values in selected.values()]
    aurocs, influences = map(np.array, zip(*estimates, strict=True))
    if min_group_size < MIN_GROUP_SIZE:
        return ScoreComparison(tuple(selected), aurocs, np.full((len(aurocs), len(aurocs)), np.nan))
    variances = np.array([np.square(influences - influence).sum(1) for influence in influences])
    t_scores = (aurocs[:, None] - aurocs) / np.sqrt(variances).clip(min=1e-9)
    z_scores = _convert_t_to_z(t_scores, min_group_size - 1)
    np.fill_diagonal(z_scores, [compute_auroc_z(auroc, len(positives), len(negatives)) for auroc in aurocs])
    return ScoreComparison(tuple(selected), aurocs, z_scores)


def _convert_t_to_z(t_scores: Floats, degrees_of_freedom: int) -> Floats:
    """Return the normal deviates with the tail probabilities of Student's ``t_scores``, by Wallace's approximation."""
    magnitudes = np.sqrt(degrees_of_freedom * np.log1p(t_scores**2 / degrees_of_freedom))
    z_scores: Floats = np.copysign(magnitudes * (8 * degrees_of_freedom + 1) / (8 * degrees_of_freedom + 3), t_scores)
    return z_scores


def compute_auroc_z(auroc: float, num_positives: float, num_negatives: float) -> float:
    """Test ``auroc`` against 0.5. This is the Mann-Whitney test without a tie correction, which is cautious."""
    return (auroc - 0.5) * math.sqrt(12 * num_positives * num_negatives / (num_positives + num_negatives + 1))


def compute_rank_correlation_z(first: Floats, second: Floats) -> float:
    """Test Spearman's correlation of two arrays ``[samples]`` against 0. It is 0 if either is constant."""
    first_ranks = _compute_centred_ranks(first)
    second_ranks = _compute_centred_ranks(second)
    norm = math.sqrt(np.square(first_ranks).sum() * np.square(second_ranks).sum())
    return float((first_ranks * second_ranks).sum()) / norm * math.sqrt(len(first) - 1) if norm else 0.0


def _compute_centred_ranks(values: Floats) -> Floats:
    _, rows, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (counts.cumsum() - counts / 2 - len(values) / 2)[rows]
    return ranks


def compute_proportion_z(observed: float, expected: float, num_trials: int) -> float:
    """Test the proportion ``observed`` against ``expected``, by the likelihood ratio with a continuity correction."""
    deviation = math.copysign(max(abs(observed - expected) - 0.5 / num_trials, 0), observed - expected)
    corrected = expected + deviation
    divergence = corrected * math.log(corrected / expected)
    divergence += (1 - corrected) * math.log((1 - corrected) / (1 - expected))
    return math.copysign(math.sqrt(2 * num_trials * max(divergence, 0)), deviation)
