"""Splitting the losses and metrics of a step into additive terms, each of which may evaluate one output."""

from typing import NamedTuple

import torch

from lightning_mcdu.trainer.step.graph import StepGraph, Value, get_batch_paths
from lightning_mcdu.trainer.step.subgraph import Subgraph, read_constant, reject_on_error


class Term(NamedTuple):
    """A value that is to be minimised or maximised, and that is no sum of other such values."""

    value: Value
    loss: Value  # the sum that it is part of
    coefficient: float = 1.0  # in `loss`


def find_losses(graph: StepGraph) -> list[Value]:
    """Return the floating-point results of the model that the step logs, returns or computes nothing further from."""
    predicted = [value for value in graph.values if value.is_predicted and value.is_float]
    consumed = {parent for value in predicted if not value.is_metric for parent in value.parents} - set(graph.logged)
    return [value for value in predicted if value not in consumed and (len(value.shape) < 2 or _reads_batch(value))]


def _reads_batch(value: Value) -> bool:
    """Whether it is computed from data beside the model's outputs. A map that is merged from windows is not."""
    return bool(get_batch_paths(each for each in value.find_region() if not each.is_predicted))


def split_loss(loss: Value) -> list[Term]:
    """Return the terms of ``loss``."""
    terms: dict[Value, Term] = {}
    pending = [loss]
    while pending:
        value = pending.pop()
        if _is_sum_of_parents(value):
            pending += reversed(value.predicted_parents)
        elif value not in terms:
            coefficient = _compute_coefficient(loss, value)
            terms[value] = Term(value, loss, 1.0 if coefficient is None else coefficient)
    return list(terms.values())


def _is_reduced(value: Value) -> bool:
    """Whether ``value`` is a scalar, or a vector that is computed from scalars."""
    if not value.is_float or value.is_metric:
        return False
    if len(value.shape) != 1 or not value.predicted_parents or value.is_model_output:
        return not value.shape
    return all(map(_is_reduced, value.predicted_parents))


@reject_on_error
def _is_sum_of_parents(value: Value) -> bool:
    """Whether ``value`` is a function of one reduced parent, or an affine function of several."""
    parents = value.predicted_parents
    if not parents or value.is_model_output or value.is_metric or not (value.inner or all(map(_is_reduced, parents))):
        return False

    def evaluate(scale: float) -> torch.Tensor:
        tensors = (torch.full(parent.shape, scale * (2.0 + number)) for number, parent in enumerate(parents))
        return Subgraph(value, parents)(*tensors)

    return len(parents) == 1 or torch.allclose(evaluate(0) + evaluate(2), 2 * evaluate(1), rtol=1e-2)


@reject_on_error
def _compute_coefficient(loss: Value, term: Value) -> float:
    """Return a difference quotient, since ``detach`` may lie between the two."""
    if loss is term:
        return 1.0
    function = Subgraph(loss, [term])
    start = read_constant(term).nan_to_num(1, 1, 1)
    step = 0.05 * (start.abs().mean() + 1)
    return round(float(((function(start + step) - function(start)).sum() / step).nan_to_num(1)), 2)
