"""Calibration by temperature scaling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from lightning_mcdu import rng
from lightning_mcdu.data.opening import Data
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.calibration import MAX_TEMPERATURE, MIN_TEMPERATURE
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.sampling.discovery.selection import Layers
from lightning_mcdu.sampling.sampler import MaskKind
from lightning_mcdu.sampling.sharded.scope import serve_shards
from lightning_mcdu.scoring.consumers import PassCollector, SampleBlock
from lightning_mcdu.scoring.evaluator import Evaluator
from lightning_mcdu.scoring.metrics import make_metric
from lightning_mcdu.scoring.settings import DEFAULT_SEED, Settings, TaskNames
from lightning_mcdu.scoring.standalone import open_dataset

_BOUND_CAUSES = {
    MIN_TEMPERATURE: "The model makes no errors on `data`, or its outputs are near 0. Use more held-out samples.",
    MAX_TEMPERATURE: "The predictions are independent of the labels, or very large. Check `target_fn` and `head`.",
}
_NLL_TOLERANCE = 1e-7
_GRID_SIZE = 11
_REFINEMENT_COUNT = 14  # with the grid, this finds the temperature to 0.2%
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MAX_BYTES = 2**32


class TemperatureBoundError(MCDropoutError):
    """The ``nll`` is lowest at a bound of the search."""


def fit_temperature(
    model: nn.Module,
    data: Data,
    num_passes: int = 30,
    *,
    head: Head | None = None,
    task: TaskNames | None = None,
    seed: int = DEFAULT_SEED,
    max_samples: int | None = None,
    batch_size: int | None = None,
    layers: Layers | None = None,
    add_dropout: float | None = None,
    masks: MaskKind | None = None,
    ignore_index: int | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    target_fn: Callable[[Any], Any] | None = None,
    progress: bool = True,
) -> float:
    """Find the ``temperature`` with the lowest ``nll`` of the primary output.

    The model runs once, and the outputs of all passes are kept meanwhile. The keywords are those of
    :func:`~lightning_mcdu.estimate_uncertainty`.

    Args:
        model: Any module.
        data: Labelled samples that the model was not trained on.
        num_passes: The number of stochastic passes for each sample.

    Returns:
        A temperature between 0.02 and 50.

    Raises:
        MCDropoutError: If ``data`` has no class labels, the passes exceed 4 GB, or the ``nll`` is lowest at a bound.

    Example:
        >>> import torch
        >>> logits = torch.tensor([[4.0, 0.0]]).repeat(100, 1)  # sure of class 0, which is right three times in four
        >>> data = torch.utils.data.TensorDataset(logits, (torch.arange(100) % 4 == 0).long())
        >>> round(fit_temperature(nn.Dropout(1e-9), data), 1)  # 4 / ln(3)
        3.6
    """
    settings = Settings(
        num_passes=num_passes,
        head=head,
        task=task,
        seed=seed,
        max_samples=max_samples,
        batch_size=batch_size,
        layers=layers,
        add_dropout=add_dropout,
        masks=masks,
        ignore_index=ignore_index,
        forward_fn=forward_fn,
        target_fn=target_fn,
    )
    collector = PassCollector("cpu", _MAX_BYTES)
    with rng.LOCK, serve_shards(model):
        evaluator = Evaluator(*open_dataset(model, data, settings, None, progress), [collector])
        evaluator.evaluate()
        evaluator.finish()
    result = evaluator.compute()
    if result.info.task == "detection":
        raise MCDropoutError("`fit_temperature` does not apply to a detector, whose scores are final.")
    if "nll" not in result.summary:
        raise MCDropoutError("`fit_temperature` needs classes and their labels. Pass `target_fn` if `data` has some.")
    return search_temperature(partial(_compute_nll, collector.blocks))


def search_temperature(compute_nll: Callable[[float], float]) -> float:
    """Return the temperature that minimises ``compute_nll``, or raise ``TemperatureBoundError``."""
    log_temperature, nll = _find_minimum(
        lambda point: compute_nll(math.exp(point)), math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)
    )
    for bound, cause in _BOUND_CAUSES.items():
        if compute_nll(bound) <= nll + _NLL_TOLERANCE:
            raise TemperatureBoundError(
                f"No temperature from {MIN_TEMPERATURE} to {MAX_TEMPERATURE} calibrates the model: the `nll` is "
                f"lowest at the bound {bound}. {cause}"
            )
    return math.exp(log_temperature)


def _compute_nll(blocks: Sequence[SampleBlock], temperature: float) -> float:
    """Return the ``nll`` of the primary output."""
    name, task = next(iter(blocks[0].tasks.items()))
    metric = make_metric(replace(task, temperature=temperature))
    for block in blocks:
        metric.update(block.passes[name], block.targets.get(name), block.index, block.padding_masks.get(name))
    return metric.result().summary["nll"]


def _find_minimum(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Return the minimiser and the minimum, from a grid search and then a golden-section search.

    The grid is needed because the nll of a mean over passes may have several local minima.
    """
    grid = np.linspace(low, high, _GRID_SIZE).tolist()
    best_index = int(np.argmin([function(point) for point in grid]))
    low = grid[max(best_index - 1, 0)]
    high = grid[min(best_index + 1, _GRID_SIZE - 1)]
    best = low + _GOLDEN_RATIO * (high - low)
    minimum = function(best)
    for _ in range(_REFINEMENT_COUNT):
        other = low + high - best
        value = function(other)
        if value < minimum:
            best, other = other, best
            minimum = value
        if other < best:
            low = other
        else:
            high = other
    return best, minimum
