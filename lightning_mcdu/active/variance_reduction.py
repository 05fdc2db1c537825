"""Cover a regression's pool: minimize the summed variance of a Gaussian process on the embeddings (Cohn's criterion).

Unlike the similarity to the nearest label, this credits labels between which a value can be interpolated.
"""

import torch
from torch import Tensor

_KERNEL_SCALE = 4.0  # the kernel is exp(-distance ** 2 / _KERNEL_SCALE)
_NOISE_VARIANCE = 0.02  # of a label, relative to the prior variance
_MAX_COORDINATE = 1e3  # beyond this, rounding errors in the distances could make the kernel matrix indefinite
_LABELLED_CHUNK_SIZE = 512


class VarianceReduction:
    """The gains of a greedy search that minimizes the weighted sum of the variances at ``points``.

    Args:
        points: ``[samples, features]``, with a median norm of about 1.
        weight: The value of reducing each sample's variance, ``[samples]``.
        labelled: ``[labelled samples, features]``.
        max_labelled_count: Above this number, only the nearest labelled sample of each point is conditioned on.

    Example:
        >>> search = VarianceReduction(torch.tensor([[-1.0], [0.0], [1.0]]), torch.ones(3), torch.zeros(0, 1), 8)
        >>> int(search.compute_gains().argmax())
        1
    """

    def __init__(self, points: Tensor, weight: Tensor, labelled: Tensor, max_labelled_count: int) -> None:
        points = points.clamp(-_MAX_COORDINATE, _MAX_COORDINATE)
        labelled = labelled.clamp(-_MAX_COORDINATE, _MAX_COORDINATE)
        if len(labelled) > max_labelled_count:
            labelled = labelled[_find_nearest_rows(points, labelled).unique()]
        gram = _compute_kernel(labelled, labelled)
        gram.diagonal().add_(_NOISE_VARIANCE)
        factor = torch.linalg.solve_triangular(
            torch.linalg.cholesky(gram), _compute_kernel(labelled, points), upper=False
        )
        self._weight = weight.double()
        self._covariance = _compute_kernel(points, points).addmm_(factor.T, factor, alpha=-1)
        self._squared_covariance_sums = self._covariance.square() @ self._weight

    def compute_gains(self) -> Tensor:
        """Return the amount by which each sample's label would reduce the weighted sum of variances, ``[samples]``."""
        return self._squared_covariance_sums / (self._covariance.diagonal() + _NOISE_VARIANCE)

    def add_label(self, position: int) -> None:
        """Condition the covariance on the label of the sample at ``position``."""
        column = self._covariance[position] / (self._covariance[position, position] + _NOISE_VARIANCE).sqrt()
        weighted = self._weight * column
        self._squared_covariance_sums += column * (column * (weighted @ column) - 2 * (self._covariance @ weighted))
        self._covariance.addr_(column, column, alpha=-1)


def _compute_kernel(left: Tensor, right: Tensor) -> Tensor:
    return torch.cdist(left.double(), right.double()).square_().div_(-_KERNEL_SCALE).exp_()


def _find_nearest_rows(points: Tensor, others: Tensor) -> Tensor:
    minima = [torch.cdist(points, chunk).min(1) for chunk in others.split(_LABELLED_CHUNK_SIZE)]
    chunk_index = torch.stack([each.values for each in minima]).argmin(0, keepdim=True)
    rows = torch.stack([each.indices for each in minima]).gather(0, chunk_index)
    return (chunk_index * _LABELLED_CHUNK_SIZE + rows)[0]
