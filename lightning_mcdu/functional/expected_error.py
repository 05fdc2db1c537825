"""``expected_error`` of a regression with one value for each sample: the mean of ``|pred - target|``, given the sample.

It is a gamma regression on the predicted variance and on the sample's nearest reference samples: their distance, their
errors, the spread of their targets, and how far their targets are from ``pred``.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mcdu.functional.distances import ABSENT, NEIGHBOUR_DISTANCE_OFFSET, compute_squared_distances
from lightning_mcdu.functional.reference import FOLD_COUNT, MAX_NEIGHBOUR_COUNT

_WIDE_NEIGHBOUR_COUNT = 20
_NARROW_NEIGHBOUR_COUNT = 3
_OFFSET_FRACTION = 0.1  # of the mean error; it is added before each logarithm
_MIN_SCALE = 1e-15
_STEP_COUNT = 30


class Estimates(NamedTuple):
    """A regression's prediction for each sample: ``pred`` and its ``variance``, ``[samples]`` each."""

    pred: Tensor
    variance: Tensor


def fit_expected_error(features: Tensor, estimates: Estimates, target: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Fit on at least ``MIN_SAMPLE_COUNT`` held-out samples, in the order of ``select_fit_rows``.

    Args:
        features: ``[samples, layers, width]`` from ``project_embeddings``, on the CPU.
        estimates: The model's predictions.
        target: ``[samples]``, finite.

    Returns:
        A flat dict of tensors, whose keys differ from those of ``fit_reference``, and the expected error of these
        samples. Each of five folds is scored by a complete fit on the other four.

    Example:
        >>> estimates = Estimates(pred=torch.zeros(100), variance=torch.ones(100))
        >>> reference, _ = fit_expected_error(torch.randn(100, 1, 4), estimates, target=torch.full((100,), 2.0))
        >>> apply_expected_error(reference, torch.randn(1, 1, 4), Estimates(torch.zeros(1), torch.ones(1))).round()
        tensor([2.])
    """
    errors = (estimates.pred - target).abs()
    points = features.flatten(1)
    centre = points.mean(0)
    points = points - centre
    neighbours = points[:MAX_NEIGHBOUR_COUNT].clone()
    reference = {"regression_centre": centre, "regression_neighbours": neighbours}
    reference["regression_errors"] = errors[: len(neighbours)].clone()
    reference["regression_targets"] = target[: len(neighbours)].clone()
    distances = compute_squared_distances(points[None], neighbours[None])[0]
    distances.diagonal().fill_(ABSENT)
    folds = torch.arange(len(points)) % FOLD_COUNT
    scores = torch.empty_like(errors)
    for excluded_fold in range(FOLD_COUNT + 1):  # the last fit excludes nothing, and becomes the reference
        is_excluded = folds == excluded_fold
        reference["regression_scale"] = errors[~is_excluded].mean().clamp_min(_MIN_SCALE)
        inputs = _compute_inputs(reference, distances + is_excluded[: len(neighbours)] * ABSENT, estimates)
        relative_errors = errors[~is_excluded] / reference["regression_scale"]
        reference["regression_weights"] = _fit_gamma_regression(inputs[~is_excluded], relative_errors)
        reference["regression_bounds"] = torch.stack(inputs[~is_excluded].aminmax(dim=0))
        scores[is_excluded] = _predict_errors(reference, inputs[is_excluded])
    return reference, scores


def apply_expected_error(reference: Mapping[str, Tensor], features: Tensor, estimates: Estimates) -> Tensor:
    """Return the expected error ``[samples]`` of new samples. The arguments are those of ``fit_expected_error``."""
    points = features.flatten(1) - reference["regression_centre"]
    distances = compute_squared_distances(points[None], reference["regression_neighbours"][None])[0]
    return _predict_errors(reference, _compute_inputs(reference, distances, estimates))


def _predict_errors(reference: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """The inputs are limited to the range of the fit, since the exponential would amplify an extrapolation."""
    inputs = inputs.clamp(*reference["regression_bounds"])
    return (inputs @ reference["regression_weights"]).exp() * reference["regression_scale"]


def _compute_inputs(reference: Mapping[str, Tensor], distances: Tensor, estimates: Estimates) -> Tensor:
    """Return ``[samples, inputs]``, with a last input of 1, given ``distances`` ``[samples, neighbours]``."""
    nearest_distances, rows = distances.topk(_WIDE_NEIGHBOUR_COUNT, largest=False)
    targets = reference["regression_targets"][rows]
    magnitudes = [
        estimates.variance.sqrt(),
        reference["regression_errors"][rows].mean(1),
        targets.std(1),
        (targets[:, :_NARROW_NEIGHBOUR_COUNT].mean(1) - estimates.pred).abs(),
    ]
    inputs = [magnitude / reference["regression_scale"] + _OFFSET_FRACTION for magnitude in magnitudes]
    inputs.append(nearest_distances.mean(1) + NEIGHBOUR_DISTANCE_OFFSET)
    return F.pad(torch.stack(inputs, 1).log(), (0, 1), value=1.0)


def _fit_gamma_regression(inputs: Tensor, outcomes: Tensor) -> Tensor:
    """Return weights for which ``exp(inputs @ weights)`` is the mean outcome, by Fisher scoring with a ridge."""
    design = inputs.double()
    penalty = F.pad(design.new_ones(design.shape[1] - 1), (0, 1))  # none for the intercept
    inverse_information = torch.linalg.inv(design.T @ design + penalty.diag())
    weights = torch.zeros_like(penalty)
    for _ in range(_STEP_COUNT):
        step = inverse_information @ (design.T @ (outcomes / (design @ weights).exp() - 1) - penalty * weights)
        weights += step / (design @ step).abs().max().clamp_min(1)  # outliers would make a full step overshoot
    return weights.to(inputs.dtype)
