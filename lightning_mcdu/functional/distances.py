"""Distances from a sample's embeddings to the classes and the samples of a reference set.

Tensors have the layers on their first axis, so that each step is one batched operation for all embeddings.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_WIDTH = 128  # wider embeddings are projected; 256 doubles the time, for 2% less excess AURC
ABSENT = 1e30  # the distance to a class without samples; finite, so that a product with 0 is 0
NEIGHBOUR_DISTANCE_OFFSET = 1e-4  # far above the rounding error of a squared distance between duplicates
_MAX_GROUP_SIZE = 32
_MIN_GROUPS_PER_CLASS = 8  # on average, which limits the repeated points to an eighth
_MIN_NORM = 1e-6
_RIDGE = 0.1  # of the covariance's mean eigenvalue
_MIN_VARIANCE = 1e-8
_MAX_LEVERAGE = 0.98  # bounds the leave-one-out correction for a sample that alone spans a direction


class Gaussians(NamedTuple):
    """One Gaussian for each class, with a shared covariance, in each layer."""

    whitening: Tensor  # [layers, width, width]: `features @ whitening` has unit covariance
    means: Tensor  # [layers, classes, width], whitened
    counts: Tensor  # [classes]


def project_embeddings(embeddings: Sequence[Tensor]) -> Tensor:
    """Convert embeddings of any widths to log-polar features of one bounded width.

    Each becomes its direction and the logarithm of its norm. A wide one is first reduced by a fixed count sketch.

    Args:
        embeddings: ``[samples, features]`` for each layer.

    Returns:
        Finite float32 values ``[samples, layers, width]``, with ``width <= MAX_WIDTH + 1``.

    Example:
        >>> project_embeddings([torch.randn(5, 2048), torch.randn(5, 16)]).shape
        torch.Size([5, 2, 129])
    """
    width = min(MAX_WIDTH, max(embedding.shape[1] for embedding in embeddings))
    features = embeddings[0].new_zeros(embeddings[0].shape[0], len(embeddings), width + 1, dtype=torch.float32)
    for layer, embedding in enumerate(embeddings):
        vectors = _sketch_embedding(embedding.float(), width)
        norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min(_MIN_NORM)
        features[:, layer, : vectors.shape[1]] = vectors / norms
        features[:, layer, width:] = norms.log()
    return features.nan_to_num_(0, 0, 0)


def _sketch_embedding(embedding: Tensor, width: int) -> Tensor:
    feature_count = embedding.shape[1]
    if feature_count <= width:
        return embedding
    # Unlike `rng.hash_counters`, this hash can be traced. No product exceeds 63 bits.
    bits = torch.arange(1, feature_count + 1, device=embedding.device)
    for factor in (0x7FEB352D, 0x46CA68B1):
        bits = (bits * factor) & 0xFFFFFFFF
        bits = bits ^ (bits >> 15)
    signed = F.pad(embedding * (1 - 2 * (bits & 1)), (0, -feature_count % width))
    return torch.unflatten(signed, 1, (-1, width)).sum(1)


def compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return ``[layers, queries, points]``, given ``[layers, queries, width]`` and ``[layers, points, width]``."""
    distances = torch.baddbmm(_compute_squared_norms(points).mT, queries, points.mT, alpha=-2)
    return distances.add_(_compute_squared_norms(queries)).clamp_min_(0)


def _compute_squared_norms(vectors: Tensor) -> Tensor:
    return torch.square(torch.linalg.vector_norm(vectors, dim=2, keepdim=True))


def group_points(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Arrange ``[layers, points, width]`` in consecutive groups of one size and one label, by repeating some points.

    Returns:
        The points, and the label of each group.
    """
    class_rows = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    group_size = min(_MAX_GROUP_SIZE, max(1, len(labels) // (_MIN_GROUPS_PER_CLASS * len(class_rows))))
    rows = torch.cat([torch.cat([each, each[:1].expand(-len(each) % group_size)]) for each in class_rows])
    return points[:, rows], labels[rows[::group_size]]


def compute_group_distances(queries: Tensor, points: Tensor, group_count: int) -> Tensor:
    """Return ``[layers, queries, groups]``, the least ``compute_squared_distances`` in each of ``group_points``."""
    distances = torch.baddbmm(_compute_squared_norms(points), points, queries.mT, alpha=-2)
    nearest = torch.unflatten(distances, 1, (group_count, -1)).amin(2).mT
    return nearest.add_(_compute_squared_norms(queries)).clamp_min_(0)


def compute_class_distances(gaussians: Gaussians, features: Tensor) -> Tensor:
    """Return the squared Mahalanobis distances ``[layers, samples, classes]`` of ``[layers, samples, width]``."""
    distances = compute_squared_distances(features @ gaussians.whitening, gaussians.means)
    return distances + (gaussians.counts == 0) * ABSENT


def fit_gaussians(features: Tensor, classes: Tensor, class_count: int, is_included: Tensor) -> tuple[Gaussians, Tensor]:
    """Fit class means and one shrunk covariance in each layer.

    Args:
        features: ``[layers, samples, width]``.
        classes: ``[samples]``, in ``range(class_count)``.
        class_count: The number of classes, of which some may have no samples.
        is_included: ``[samples]``, those to fit on.

    Returns:
        The Gaussians, and each sample's distances ``[layers, samples, classes]`` under a fit that excludes it.
    """
    weights = is_included.to(features.dtype)
    counts = torch.bincount(classes, weights, class_count)
    sums = features.new_zeros(len(features), class_count + 1, features.shape[2])
    for layer_sums, layer_features in zip(sums, features, strict=True):  # it is fastest along the first axis
        layer_sums.index_add_(0, classes.where(is_included, class_count), layer_features)
    means = sums[:, :-1] / counts.clamp_min(1)[:, None]
    residuals = means.index_select(1, classes).sub_(features).mul_(weights[:, None])
    degrees_of_freedom = max(int(counts.sum()) - int(counts.count_nonzero()), 1)
    covariance = residuals.mT @ residuals / degrees_of_freedom
    variances = covariance.diagonal(dim1=1, dim2=2)
    varying_count = (variances > _MIN_VARIANCE).sum(1, keepdim=True).clamp_min(1)  # padding and dead units do not count
    variances += _RIDGE * variances.sum(1, keepdim=True) / varying_count + _MIN_VARIANCE
    identity = torch.eye(features.shape[2], dtype=features.dtype, device=features.device)
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance).mT, identity, upper=True)
    gaussians = Gaussians(whitening, means @ whitening, counts)
    distances = compute_squared_distances(features @ whitening, gaussians.means)
    _apply_leave_one_out(distances, gaussians, classes, weights, degrees_of_freedom)
    return gaussians, distances.add_((counts == 0) * ABSENT)


def _apply_leave_one_out(
    distances: Tensor, gaussians: Gaussians, classes: Tensor, weights: Tensor, degrees_of_freedom: int
) -> None:
    """Remove each sample of weight 1 from its class's mean and, by Sherman-Morrison, from the covariance."""
    columns = classes[:, None].expand(len(distances), -1, -1)
    own_distances = distances.gather(2, columns)
    own_counts = gaussians.counts[classes, None]
    other_counts = own_counts - weights[:, None]
    inflation = own_counts / other_counts.clamp_min(1)  # of the residual, when the mean excludes the sample
    # By the law of cosines: the product of the residual with the sample's offset from each mean.
    products = compute_squared_distances(gaussians.means, gaussians.means).index_select(1, classes)
    products.sub_(distances).sub_(own_distances).mul_(-0.5).scatter_(2, columns, inflation * own_distances)
    distances.scatter_(2, columns, torch.where(other_counts > 0, inflation**2 * own_distances, ABSENT))
    factors = weights[:, None] * inflation / degrees_of_freedom
    distances.addcmul_(products.square_(), factors / (1 - (factors * own_distances).clamp_max(_MAX_LEVERAGE)))


def find_nearest_distances(distances: Tensor, is_predicted: Tensor) -> Tensor:
    """Return the distance to the nearest point of the predicted class, and that to the nearest point of another.

    Args:
        distances: ``[layers, samples, points]``.
        is_predicted: ``[samples, points]``, whether a point has the sample's predicted class.

    Returns:
        ``[2, layers, samples]``, at least ``ABSENT`` where there is no such point.
    """
    penalty = is_predicted.to(distances.dtype) * ABSENT  # adding is several times faster than `where` on the CPU
    penalised = distances + penalty
    other = penalised.amin(2)
    return torch.stack([penalised.copy_(distances).add_(ABSENT - penalty).amin(2), other])
