"""Cover the uncertain region of the pool: MaxHerding (Bae, Noh and Sutherland), weighted by uncertainty.

Each pick is the sample ``c`` that maximizes ``sum_x uncertainty(x) max_s similarity(x, s)``, where ``x`` runs over
the pool, and ``s`` over the labelled samples, the earlier picks and ``c``. For regression, ``variance_reduction``
replaces this objective.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.active.collector import Collector, find_first_rows
from lightning_mcdu.active.embeddings import EmbeddingStore
from lightning_mcdu.active.variance_reduction import VarianceReduction
from lightning_mcdu.functional.ranking import find_top_rows

_SHARPNESS = 2.0  # the similarity is exp(_SHARPNESS * (cosine - 1))
_DUPLICATE_COSINE = 0.98  # the minimum cosine of two near-duplicates
_VARIANCE_FLOOR = 0.1  # of the mean variance; prevents whitening from amplifying noise
_SUBSET_SIZE = 4096  # samples that are compared with each other: 64 MB of similarities
_PICKS_PER_SUBSET = 1024
_CHUNK_SIZE = 64  # rows of similarities whose gains are computed at a time
_LABELLED_CHUNK_SIZE = 512


class CoverageCollector(Collector):
    """One rank's embeddings of the pool and of the labelled samples."""

    def __init__(self) -> None:
        self.pool = EmbeddingStore()
        self.labelled = EmbeddingStore()

    def add(self, index: Tensor, probs: Tensor | None, embeddings: Tensor | None = None) -> None:
        if embeddings is not None:
            self.pool.add(index, embeddings)

    def add_labelled(self, embeddings: Tensor, index: Tensor) -> None:
        self.pool.check_feature_count(embeddings.shape[1])
        self.labelled.add(index, embeddings)

    def renumber(self, function: Callable[[Tensor], Tensor]) -> None:
        self.pool.renumber(function)

    def finalize(self) -> CoverageCollector:
        self.pool.flush()
        self.labelled.flush()
        return self


def select_by_coverage(
    collectors: Sequence[CoverageCollector],
    index: Tensor,
    uncertainty: Tensor,
    gumbel: Tensor,
    count: int,
    is_regression: bool = False,
) -> Tensor:
    """Return the positions of up to ``count`` samples, in the order of selection.

    Near-duplicates of a pick, and samples without a finite embedding, are selected last.

    Args:
        collectors: One for each rank.
        index: The sorted indices of the samples that may be picked, ``[samples]``.
        uncertainty: Their weights in [0, 1], ``[samples]``, float64.
        gumbel: Gumbel noise, ``[samples]``, for sampling the subsets that represent a large pool.
        count: The maximum number of picks.
        is_regression: Whether to compare embeddings by distance instead of direction, and to minimize the variance.
    """
    pool = EmbeddingStore.merge([collector.pool for collector in collectors])
    labelled = EmbeddingStore.merge([collector.labelled for collector in collectors])
    # Without labels the model is likely to be untrained, so its confidence is uninformative.
    weight = uncertainty + (1e-6 if len(labelled.index) else 1.0)
    keys = weight.log() + gumbel
    picks = torch.zeros(0, dtype=torch.long)
    if len(pool.index):
        with torch.autocast("cpu", enabled=False):
            embeddings = _Embeddings(pool, labelled, index, gumbel, keeps_norms=is_regression)
            if is_regression:  # its matrices are float64, and it holds several
                picks = _cover_pool(embeddings, weight, keys, count, _SUBSET_SIZE // 2, _select_by_variance)
            else:
                picks = _cover_pool(embeddings, weight, keys, count, _SUBSET_SIZE, _select_by_similarity)
    fallback_picks = find_top_rows(keys.index_fill(0, picks, -torch.inf), min(count, len(index)) - len(picks))
    return torch.cat([picks, fallback_picks])


class _Points(NamedTuple):
    """Samples as ``[samples, features]`` in two spaces. They are unit vectors, except ``whitened`` for regression."""

    whitened: Tensor  # for the similarity; NaN for a sample at the pool's mean, which has no direction
    unwhitened: Tensor  # for detecting near-duplicates, whose small differences whitening would amplify


class _Embeddings:
    """The embeddings of the samples in ``index``, centred and whitened by the statistics of a random subset."""

    def __init__(
        self, pool: EmbeddingStore, labelled: EmbeddingStore, index: Tensor, noise: Tensor, keeps_norms: bool
    ) -> None:
        self._pool = pool
        self._width = min(pool.width, labelled.width or pool.width)
        self._rows, is_stored = find_first_rows(pool.index, index)
        self.available = is_stored.nonzero()[:, 0]  # the positions that have an embedding
        subset_positions = self.available[find_top_rows(noise[self.available], _SUBSET_SIZE)]
        subset = pool.select(self._rows[subset_positions], self._width)
        self._mean, self._radius = _compute_robust_mean_and_radius(subset)
        self._whitening = _compute_partial_whitening(_select_finite_rows(_normalize_(subset - self._mean)))
        self._median_norm = None
        if keeps_norms:
            norms = ((subset - self._mean) @ self._whitening).norm(dim=1)
            self._median_norm = norms[norms.isfinite()].median()
        labelled_vectors = labelled.select(labelled.index.argsort(stable=True), self._width).sub_(self._mean)
        self.labelled = _select_finite_rows(self._whiten(labelled_vectors))

    def _whiten(self, centred: Tensor) -> Tensor:
        whitened = centred @ self._whitening
        return _normalize_(whitened) if self._median_norm is None else whitened.div_(self._median_norm)

    def __getitem__(self, positions: Tensor) -> _Points:
        centred = self._pool.select(self._rows[positions], self._width).sub_(self._mean)
        # Duplicates that dominate a pool surround its mean in all directions. A constant feature aligns them.
        constant = (self._radius / 2).expand(len(centred), 1)
        return _Points(self._whiten(centred), _normalize_(torch.cat([centred, constant], 1)))


def _normalize_(vectors: Tensor) -> Tensor:
    return vectors.div_(torch.linalg.vector_norm(vectors, dim=1, keepdim=True))


def _select_finite_rows(vectors: Tensor) -> Tensor:
    return vectors[vectors.isfinite().all(1)]


def _compute_partial_whitening(directions: Tensor) -> Tensor:
    """Return a matrix that maps each principal variance to its square root, so that no few features dominate."""
    variances, axes = map(Tensor.float, torch.linalg.eigh((directions.T @ directions).double()))
    return axes * (variances.clamp_min(0) + _VARIANCE_FLOOR * variances.mean()).pow(-0.25)


def _compute_robust_mean_and_radius(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of the finite rows and their RMS distance from it. Outliers in norm are down-weighted."""
    norms = embeddings.norm(dim=1)
    embeddings = embeddings[norms.isfinite()]
    norms = norms[norms.isfinite()]
    weight = (3 * norms[norms > 0].median() / norms).clamp_max(1).nan_to_num(1)
    mean = weight @ embeddings / weight.sum()
    return mean, (weight * (embeddings - mean).norm(dim=1)).square().mean().sqrt()


def _cover_pool(
    embeddings: _Embeddings,
    weight: Tensor,
    keys: Tensor,
    count: int,
    subset_size: int,
    select: Callable[[_Points, Tensor, Tensor, int], tuple[Tensor, Tensor]],
) -> Tensor:
    """Select from successive subsets, each of the remaining samples with the highest ``keys``."""
    queue = embeddings.available[keys[embeddings.available].argsort(descending=True, stable=True)]
    picks = queue[:0]
    picked = embeddings[picks]
    while len(picks) < count and len(queue):
        subset = queue[:subset_size]
        queue = queue[subset_size:]
        points = embeddings[subset]
        is_eligible = points.whitened.isfinite().all(1) & (
            _compute_max_cosine(points.unwhitened, picked.unwhitened) < _DUPLICATE_COSINE
        )
        subset = subset[is_eligible]
        points = _Points(points.whitened[is_eligible], points.unwhitened[is_eligible])
        if not len(subset):
            continue
        # Importance weighting: each weight is divided by the sample's probability of inclusion in the subset.
        inclusion_probability = -(-weight[subset] / keys[queue[0]].exp()).expm1() if len(queue) else 1.0
        covered = torch.cat([embeddings.labelled, picked.whitened])
        pick_count = min(count - len(picks), _PICKS_PER_SUBSET)
        selected, is_remaining = select(points, (weight[subset] / inclusion_probability).float(), covered, pick_count)
        picks = torch.cat([picks, subset[selected]])
        queue = torch.cat([subset[is_remaining], queue])
        picked = embeddings[picks]
    return picks


def _select_by_similarity(points: _Points, weight: Tensor, covered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    nearest = _compute_max_cosine(points.whitened, covered)
    return select_greedily(points.whitened, points.unwhitened, weight, nearest, count)


def _select_by_variance(points: _Points, weight: Tensor, covered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like ``select_greedily``, for the objective of ``VarianceReduction``."""
    search = VarianceReduction(points.whitened, weight, covered, _SUBSET_SIZE // 2)
    is_remaining = torch.ones_like(weight, dtype=torch.bool)
    picks: list[int] = []
    while len(picks) < count and is_remaining.any():
        pick = int(search.compute_gains().where(is_remaining, -torch.inf).argmax())
        picks.append(pick)
        search.add_label(pick)
        is_remaining &= points.unwhitened @ points.unwhitened[pick] < _DUPLICATE_COSINE
        is_remaining[pick] = False
    return torch.tensor(picks, dtype=torch.long), is_remaining


def _compute_max_cosine(points: Tensor, others: Tensor) -> Tensor:
    nearest = points.new_full((len(points),), -torch.inf)
    for start in range(0, len(others), _LABELLED_CHUNK_SIZE):
        nearest = nearest.maximum((others[start : start + _LABELLED_CHUNK_SIZE] @ points.T).amax(0))
    return nearest


def _convert_to_similarity_(cosine: Tensor) -> Tensor:
    return cosine.sub_(1).mul_(_SHARPNESS).exp_()


def select_greedily(
    points: Tensor, unwhitened: Tensor, weight: Tensor, nearest: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Maximize the weighted coverage of ``points`` greedily.

    Args:
        points: Unit vectors, ``[samples, features]``.
        unwhitened: The same samples before whitening, for detecting near-duplicates.
        weight: The value of covering each sample, ``[samples]``.
        nearest: Each sample's maximum cosine to a labelled sample, or ``-inf``, ``[samples]``.
        count: The maximum number of picks.

    Returns:
        The positions of the picks in the order of selection, and a mask of the samples that remain eligible.

    Example:
        >>> points = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
        >>> select_greedily(points, points, torch.ones(3), torch.full((3,), -torch.inf), 3)[0]  # 1 duplicates 0
        tensor([0, 2])
    """
    similarity = _convert_to_similarity_(points @ points.T)
    covered = _convert_to_similarity_(nearest.clone())
    # Lazy greedy search: a gain never increases, so only those that may be the maximum are recomputed.
    gains = torch.full_like(weight, torch.inf)
    picks: list[int] = []
    while len(picks) < count and (remaining_count := int((gains > -torch.inf).sum())):
        max_gain = -torch.inf
        pick = 0
        for rows in gains.argsort(descending=True, stable=True)[:remaining_count].split(_CHUNK_SIZE):
            if float(gains[rows[0]]) <= max_gain:
                break
            gains[rows] = new_gains = similarity[rows].sub_(covered).clamp_min_(0) @ weight
            if float(new_gains.max()) > max_gain:
                max_gain = float(new_gains.max())
                pick = int(rows[new_gains.argmax()])
        picks.append(pick)
        covered = covered.maximum(similarity[pick])
        gains[unwhitened @ unwhitened[pick] >= _DUPLICATE_COSINE] = -torch.inf
        gains[pick] = -torch.inf
    return torch.tensor(picks, dtype=torch.long), gains > -torch.inf
