"""Convert a model's outputs to probabilities, and check them against the declared head."""

from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError

Head = Literal["logits", "probs", "log_probs"]
_HEADS = get_args(Head)
CLASS_AXIS_THRESHOLD = 32  # with this many classes or more, kernels are faster along the class axis

# Tolerance on a sum of probabilities. bfloat16 rounds a probability by up to 0.4%, or by 3% through its logarithm.
_SUM_TOLERANCE = {"probs": 0.02, "log_probs": 0.05}


def to_probabilities(outputs: Tensor, head: Head = "logits", temperature: float = 1.0, dim: int = -1) -> Tensor:
    """Return ``softmax(z / T)`` for logits, and ``p ** (1 / T)`` renormalised for probabilities or their logarithms.

    Args:
        outputs: A tensor with the classes along ``dim``. A class axis of length 1 is a binary head.
        head: Whether ``outputs`` holds ``"logits"``, ``"probs"`` or ``"log_probs"``.
        temperature: ``T``, a positive number.
        dim: The class axis.

    Returns:
        Probabilities shaped like ``outputs``, but with two classes for a binary head, in float32 or wider.

    Raises:
        MCDropoutError: If ``head`` is unknown, or ``temperature`` is not positive.

    Example:
        >>> to_probabilities(torch.tensor([0.2, 0.8]), "probs", temperature=2.0)
        tensor([0.3333, 0.6667])
        >>> to_probabilities(torch.tensor([0.0]))
        tensor([0.5000, 0.5000])
    """
    if head not in _HEADS or not temperature > 0:
        raise MCDropoutError(
            f"`head` must be one of {_HEADS} and `temperature` positive; got {head!r} and {temperature}."
        )
    weights, _ = compute_weights(outputs, head, temperature, dim)
    return weights / weights.sum(dim, keepdim=True)


def compute_weights(outputs: Tensor, head: Head, temperature: float, dim: int) -> tuple[Tensor, Tensor | None]:
    """Return unnormalised probabilities, and their logarithms if those were an intermediate result."""
    values = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if values.shape[dim] == 1:
        if head == "logits":
            values = torch.cat([torch.zeros_like(values), values], dim)
        else:
            positive = values if head == "probs" else values.exp()
            positive = positive.clamp(0, 1) + 0 * positive  # the product turns an infinity into NaN, not 0 or 1
            values, head = torch.cat([1 - positive, positive], dim), "probs"
    if head == "probs" and temperature == 1:
        return values, None
    logits = values.log() if head == "probs" else values
    logits = logits - logits.amax(dim, keepdim=True)  # shifting first keeps large logits exact under a temperature
    if temperature != 1:
        logits /= temperature
    return logits.exp(), logits  # not exp2, whose rounding depends on the position, so that equal passes would differ


def contradicts_head(outputs: Tensor, head: Head, dim: int = -1) -> Tensor:
    """Return a mask of the finite vectors along ``dim`` that ``head`` cannot have produced."""
    if head == "logits":
        return torch.zeros_like(outputs.select(dim, 0), dtype=torch.bool)
    values = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if head == "probs":
        total, out_of_range = values.sum(dim), values.amin(dim).neg_()
    else:
        total, out_of_range = values.exp().sum(dim), values.amax(dim).sub_(_SUM_TOLERANCE[head])
    if values.shape[dim] == 1:
        total.clamp_min_(1)  # the negative class has the remaining probability
    return contradicts_sum(total, head) | (out_of_range.nan_to_num_(0, 0, 0) > 0)


def contradicts_sum(total: Tensor, head: Head) -> Tensor:
    """Return a mask of the finite sums that differ from 1 by more than the tolerance. Overwrites ``total``."""
    return total.sub_(1).abs_().nan_to_num_(0, 0) > _SUM_TOLERANCE[head]
