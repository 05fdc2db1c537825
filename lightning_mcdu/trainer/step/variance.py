"""Finding the predicted variance of a regression, however its likelihood is written."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from lightning_mcdu.tasks.base import have_equal_squeezed_shapes
from lightning_mcdu.trainer.step.graph import Value, find_descendants
from lightning_mcdu.trainer.step.parts import Part
from lightning_mcdu.trainer.step.subgraph import Subgraph, compute_gradient, draw_uniform, reject_on_error

_CONVERSIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda variance: variance,
    lambda deviation: deviation.square(),
    lambda log_variance: log_variance.exp(),
    lambda log_deviation: (2 * log_deviation).exp(),
    lambda precision: precision.reciprocal(),
    lambda log_precision: (-log_precision).exp(),
    lambda inverse_deviation: inverse_deviation.pow(-2),
    lambda log_inverse_deviation: (-2 * log_inverse_deviation).exp(),
)
_POINTS, _WEIGHTS = hermegauss(8)
_GAUSSIAN_QUADRATURE = list(zip(_POINTS.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True))


class Variance(NamedTuple):
    """A value from which a prediction's variance follows."""

    value: Value
    convert: Callable[[Tensor], Tensor]
    factor: float = 1.0  # 2 for the scale of a Laplace distribution


def compute_variance(data: Tensor, mean: Tensor, convert: Callable[[Tensor], Tensor], factor: float) -> Tensor:
    """Return the variance in the shape of ``mean``, given the fields of a ``Variance``."""
    variance = factor * convert(data.to(torch.promote_types(data.dtype, torch.float32)))
    return variance.reshape(mean.shape) if variance.numel() == mean.numel() else variance.expand(mean.shape)


def find_variance(part: Part) -> Variance | None:
    """Return a value at which a loss is stationary if the errors have the variance that follows from it."""
    mean = part.prediction
    for loss in dict.fromkeys(criterion.term.loss for criterion in part.criteria):
        region = loss.find_region(lambda value: value is not mean)
        operations = (each for each in region if not each.is_model_output)  # a model may get the whole batch
        excluded = find_descendants([mean, part.criteria[0].label], operations)
        candidates = [each for each in region if each not in excluded and each.has_weights and each.is_float]
        for value in (each for each in reversed(candidates) if _fits_shape(each, mean.shape)):
            # A step may take the same column of an output several times.
            copies = [each for each in candidates if each is value or each.data.flatten().equal(value.data.flatten())]
            if variance := _test_variance(part, loss, value, copies):
                return variance
    return None


def _is_shared_by_columns(value: Value, mean_shape: torch.Size) -> bool:
    """Whether each row of the mean has one element of ``value``, which lacks the last axis."""
    return bool(value.sources) and len(mean_shape) > 1 and value.shape == mean_shape[:-1]


def _add_last_axis(convert: Callable[[Tensor], Tensor], data: Tensor) -> Tensor:
    return convert(data)[..., None]


def _fits_shape(value: Value, mean_shape: torch.Size) -> bool:
    shape = value.shape
    lengths = zip(shape[::-1], mean_shape[::-1], strict=False)
    broadcasts = len(shape) <= len(mean_shape) and all(own in (1, length) for own, length in lengths)
    return broadcasts or _is_shared_by_columns(value, mean_shape) or have_equal_squeezed_shapes(shape, mean_shape)


@reject_on_error
def _test_variance(part: Part, loss: Value, value: Value, copies: list[Value]) -> Variance | None:
    function = Subgraph(loss, [part.prediction, *copies])
    target = part.read_target(0).nan_to_num().cpu().float().reshape(part.prediction.shape)
    probe = 1.5 + draw_uniform(value.shape)

    def compute_slope(error: Tensor | float) -> Tensor:
        def compute_loss(data: Tensor) -> Tensor:
            return function(target + error, *(data.reshape(each.shape) for each in copies))

        return compute_gradient(compute_loss, probe)

    slope_without_error = compute_slope(0).abs().sum()
    is_shared = _is_shared_by_columns(value, target.shape)
    if is_shared:  # the variance of a single time step has the same shape, but meets only one column's errors
        errors = torch.eye(target.shape[-1])[[0, -1]]
        if any(compute_slope(error).equal(compute_slope(0)) for error in errors):
            return None
    for conversion in _CONVERSIONS if slope_without_error > 0 else ():
        convert = partial(_add_last_axis, conversion) if is_shared else conversion
        deviation = compute_variance(probe, target, convert, 1).sqrt()
        if compute_slope(deviation).abs().sum() < 0.02 * slope_without_error:
            # At twice the deviation, the slope is 3 times the first for a Gaussian, and equal to it for a Laplace.
            is_gaussian = compute_slope(2 * deviation).abs().sum() > 1.5 * slope_without_error
            return Variance(value, convert, 1 if is_gaussian else 2)
        # Any proper score of a Gaussian, such as the CRPS, is stationary on average over that Gaussian's errors.
        slopes = torch.stack([weight * compute_slope(point * deviation) for point, weight in _GAUSSIAN_QUADRATURE])
        if slopes.sum(0).abs().sum() < 0.02 * slope_without_error:
            return Variance(value, convert)
    return None
