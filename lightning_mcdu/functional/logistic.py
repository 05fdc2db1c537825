"""Ridge logistic regression, for several small problems at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_STEP_COUNT = 50
_TOLERANCE = 1e-4  # of a Newton step; the remaining error is about its square
_INTERCEPT_PENALTY = 0.01
_MIN_STD = 1e-3


def fit_logistic(inputs: Tensor, outcomes: Tensor, is_included: Tensor) -> tuple[Tensor, Tensor]:
    """Maximise the likelihood by Newton's method, with a standard normal prior on each standardised input's weight.

    Args:
        inputs: ``[problems, samples, inputs]``, finite.
        outcomes: ``[samples]``, 0 or 1.
        is_included: ``[problems, samples]``, the samples that each problem is fitted on.

    Returns:
        The weights ``[problems, inputs]`` of the unstandardised inputs, and the intercepts ``[problems]``.

    Example:
        >>> inputs = torch.tensor([[[-2.0], [-1.0], [1.0], [2.0]]])
        >>> weights, _ = fit_logistic(inputs, torch.tensor([0, 0, 1, 1]), torch.ones(1, 4, dtype=torch.bool))
        >>> bool(weights > 0)
        True
    """
    inputs_by_row = inputs.mT.to(torch.float64, memory_format=torch.contiguous_format)  # long rows are vectorised
    mask = is_included[:, None].double()
    counts = mask.sum(2, keepdim=True).clamp_min(1)
    mean = inputs_by_row @ mask.mT / counts
    centred = (inputs_by_row - mean).mul_(mask)
    std = (torch.linalg.vector_norm(centred, dim=2, keepdim=True) / counts.sqrt()).clamp_min(_MIN_STD)
    design = torch.cat([centred.div_(std), mask], 1)  # the column of an excluded sample is zero, so it adds no gradient
    targets = outcomes.double()
    penalty = F.pad(design.new_ones(inputs.shape[2]), (0, 1), value=_INTERCEPT_PENALTY).diag()
    coefficients = design.new_zeros(len(design), 1, design.shape[1])
    for _ in range(_MAX_STEP_COUNT):
        probs = (coefficients @ design).sigmoid_()
        gradient = (probs - targets) @ design.mT + coefficients @ penalty
        step = torch.linalg.solve((design * (probs * (1 - probs))) @ design.mT + penalty, gradient, left=False)
        step_sizes = step.abs().amax(2, keepdim=True)
        coefficients -= step / step_sizes.clamp_min(1)  # a full step can overshoot on nearly separable data
        if step_sizes.max() < _TOLERANCE:
            break
    weights = coefficients[:, 0, :-1] / std[..., 0]
    intercepts = coefficients[:, 0, -1] - (weights * mean[..., 0]).sum(1)
    return weights.to(inputs.dtype), intercepts.to(inputs.dtype)
