"""``novelty`` and ``error_prob``: fit a reference on held-out samples, and score other samples against it.

``novelty`` sums, over the layers, the standardised log Mahalanobis distance to the nearest class. ``error_prob`` is a
logistic regression on the log-odds of the confidences and on two margins in each layer: how much nearer the sample is
to the predicted class than to any other, by the class means and by the nearest reference samples.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.distances import (
    ABSENT,
    NEIGHBOUR_DISTANCE_OFFSET,
    Gaussians,
    compute_class_distances,
    compute_group_distances,
    compute_squared_distances,
    find_nearest_distances,
    fit_gaussians,
    group_points,
)
from lightning_mcdu.functional.logistic import fit_logistic
from lightning_mcdu.rng import hash_counters

MIN_SAMPLE_COUNT = 50
MIN_OUTCOME_COUNT = 10  # `error_prob` needs this many wrong predictions, and as many correct ones
MAX_FIT_COUNT = 4096
MAX_NEIGHBOUR_COUNT = 1024  # each scored sample is compared with all of them
FOLD_COUNT = 5
_CLASS_DISTANCE_OFFSET = 1.0
_MAX_MARGIN = 4.0
_MIN_PROBABILITY = 1e-7
_MIN_STD = 1e-3

type ScoreReference = Mapping[str, Tensor]


class Predictions(NamedTuple):
    """A classifier's prediction for each sample.

    Attributes:
        pred: ``[samples]``, the predicted class.
        confidences: ``[samples, kinds]``, such as the top probability of the mean of the passes and that with dropout
            off. A reference must be applied to the kinds that it was fitted on.
    """

    pred: Tensor
    confidences: Tensor


def select_fit_rows(index: Tensor) -> Tensor:
    """Return the rows of at most ``MAX_FIT_COUNT`` samples, in a pseudo-random order that depends only on ``index``."""
    hashes = hash_counters(index.cpu().numpy().astype(np.uint64))
    return torch.from_numpy(hashes.argsort()[:MAX_FIT_COUNT].copy())


def fit_reference(
    features: Tensor, predictions: Predictions | None = None, target: Tensor | None = None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Fit a reference on samples that the model was not trained on. Pass them in the order of ``select_fit_rows``.

    Args:
        features: ``[samples, layers, width]`` from ``project_embeddings``, on the CPU.
        predictions: ``None`` for a task without one class for each sample, which gets only ``novelty``.
        target: ``[samples]``, negative for a sample without a label.

    Returns:
        The reference, which is a flat dict of tensors, and the scores of these samples. Each of five folds is scored
        by a complete fit on the other four. ``error_prob`` is omitted with fewer than ``MIN_OUTCOME_COUNT`` wrong or
        correct predictions.

    Raises:
        MCDropoutError: If there are fewer than ``MIN_SAMPLE_COUNT`` samples.

    Example:
        >>> reference, scores = fit_reference(torch.randn(100, 1, 8))
        >>> scores["novelty"].shape, bool(apply_reference(reference, torch.full((1, 1, 8), 9.0))["novelty"] > 3)
        (torch.Size([100]), True)
    """
    sample_count = len(features)
    if sample_count < MIN_SAMPLE_COUNT:
        raise MCDropoutError(f"A reference needs at least {MIN_SAMPLE_COUNT} samples; got {sample_count}.")
    centre = features.mean(0)  # it changes no distance, but reduces their rounding error
    features = (features - centre).transpose(0, 1).contiguous()
    pred = torch.zeros(sample_count, dtype=torch.long) if predictions is None else predictions.pred
    target = torch.full_like(pred, -1) if target is None or predictions is None else target
    is_labelled = target >= 0
    sample_labels = target.where(is_labelled, pred)
    class_labels, classes = sample_labels.unique(return_inverse=True)
    is_predicted = pred[:, None] == class_labels

    # Fit `k` excludes fold `k`. The last fit excludes nothing, and becomes the reference.
    rows = torch.arange(sample_count)
    folds = rows % FOLD_COUNT
    is_included = folds != torch.arange(FOLD_COUNT + 1)[:, None]
    class_distances = torch.empty(len(is_included), 2, len(features), sample_count, dtype=features.dtype)
    for nearest, mask in zip(class_distances, is_included, strict=True):
        gaussians, distances = fit_gaussians(features, classes, len(class_labels), mask)
        nearest.copy_(find_nearest_distances(distances, is_predicted))

    novelty_inputs = _compute_novelty_inputs(class_distances)
    fits = map(_fit_novelty, novelty_inputs, is_included, strict=True)
    weights, biases = map(torch.stack, zip(*fits, strict=True))
    scores = {"novelty": _apply_linear(novelty_inputs[folds, rows], weights[folds], biases[folds])}
    reference = {"centre": centre, "class_labels": class_labels, **gaussians._asdict()}
    reference |= {"novelty_weights": weights[-1], "novelty_bias": biases[-1]}

    is_error = is_labelled & (pred != target)
    error_count = int(is_error.sum())
    if predictions and min(error_count, int(is_labelled.sum()) - error_count) >= MIN_OUTCOME_COUNT:
        neighbours = features[:, :MAX_NEIGHBOUR_COUNT]
        neighbour_labels = sample_labels[:MAX_NEIGHBOUR_COUNT]
        neighbour_distances = _cross_fit_neighbours(features, pred, neighbour_labels)
        error_inputs = _compute_error_inputs(class_distances, neighbour_distances, predictions.confidences)
        weights, biases = fit_logistic(error_inputs, is_error, is_included & is_labelled)
        scores["error_prob"] = _apply_linear(error_inputs[folds, rows], weights[folds], biases[folds]).sigmoid()
        reference["neighbours"], reference["neighbour_labels"] = group_points(neighbours, neighbour_labels)
        reference |= {"error_weights": weights[-1], "error_bias": biases[-1]}
    # A view would put its whole storage into a checkpoint.
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in reference.items()}, scores


def apply_reference(
    reference: ScoreReference, features: Tensor, predictions: Predictions | None = None
) -> dict[str, Tensor]:
    """Score samples that ``reference`` was not fitted on. This passes ``torch.export`` and ``torch.compile``.

    Args:
        reference: From ``fit_reference``, for the same weights, on the device of ``features``.
        features: ``[samples, layers, width]`` from ``project_embeddings``. Each sample takes up to about 100 kB.
        predictions: Needed for ``error_prob``.

    Returns:
        ``novelty`` and, if the reference has it, ``error_prob``: ``[samples]`` each.
    """
    features = (features - reference["centre"]).transpose(0, 1)
    gaussians = Gaussians(reference["whitening"], reference["means"], reference["counts"])
    pred = features.new_zeros(features.shape[1], dtype=torch.long) if predictions is None else predictions.pred
    is_predicted = pred[:, None] == reference["class_labels"]
    class_distances = find_nearest_distances(compute_class_distances(gaussians, features), is_predicted)
    inputs = _compute_novelty_inputs(class_distances)
    scores = {"novelty": _apply_linear(inputs, reference["novelty_weights"], reference["novelty_bias"])}
    if predictions is not None and "error_weights" in reference:
        neighbour_distances = _find_nearest_neighbours(
            features, pred, reference["neighbours"], reference["neighbour_labels"]
        )
        inputs = _compute_error_inputs(class_distances, neighbour_distances, predictions.confidences)
        scores["error_prob"] = _apply_linear(inputs, reference["error_weights"], reference["error_bias"]).sigmoid()
    return scores


def _apply_linear(inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return (inputs * weights).sum(-1) + bias


def _compute_novelty_inputs(class_distances: Tensor) -> Tensor:
    """Convert ``[..., 2, layers, samples]`` to the log distance to the nearest class, ``[..., samples, layers]``."""
    return (class_distances.amin(-3) + _CLASS_DISTANCE_OFFSET).log().mT


def _fit_novelty(inputs: Tensor, is_included: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the bias that standardise each layer of ``[samples, layers]``, and then their sum."""
    inputs = inputs[is_included]
    weights = 1 / inputs.std(0).clamp_min(_MIN_STD)
    std, mean = torch.std_mean(inputs @ weights)
    std = std.clamp_min(_MIN_STD)
    return weights / std, -mean / std


def _find_nearest_neighbours(features: Tensor, pred: Tensor, points: Tensor, group_labels: Tensor) -> Tensor:
    """Return ``find_nearest_distances`` to the result of ``group_points``."""
    distances = compute_group_distances(features, points, group_labels.shape[0])
    return find_nearest_distances(distances, pred[:, None] == group_labels)


def _cross_fit_neighbours(features: Tensor, pred: Tensor, neighbour_labels: Tensor) -> Tensor:
    """Return ``[fits, 2, layers, samples]``: nearest distances to the other samples among those of each fit."""
    by_fold = []
    for fold in range(FOLD_COUNT):
        rows = torch.arange(fold, len(neighbour_labels), FOLD_COUNT)
        points, labels = features[:, rows], neighbour_labels[rows]
        nearest = _find_nearest_neighbours(features, pred, *group_points(points, labels))
        distances = compute_squared_distances(points, points)
        distances.diagonal(dim1=1, dim2=2).fill_(ABSENT)
        nearest[..., rows] = find_nearest_distances(distances, pred[rows, None] == labels)
        by_fold.append(nearest)
    stacked = torch.stack(by_fold)
    return torch.stack([stacked[torch.arange(FOLD_COUNT) != fit].amin(0) for fit in range(FOLD_COUNT + 1)])


def _compute_error_inputs(class_distances: Tensor, neighbour_distances: Tensor, confidences: Tensor) -> Tensor:
    """Return ``[..., samples, inputs]``, given nearest distances ``[..., 2, layers, samples]``."""
    inputs = [confidences.logit(_MIN_PROBABILITY).mT.expand(*class_distances.shape[:-3], -1, -1)]
    for nearest, offset in (
        (class_distances, _CLASS_DISTANCE_OFFSET),
        (neighbour_distances, NEIGHBOUR_DISTANCE_OFFSET),
    ):
        predicted, other = (nearest + offset).log().unbind(-3)
        # A predicted class without samples gives no evidence of an error, so it gets an indicator and no margin.
        is_present = nearest[..., 0, :1, :] < ABSENT / 2
        inputs += [(predicted - other).clamp(-_MAX_MARGIN, _MAX_MARGIN) * is_present, is_present.to(nearest.dtype)]
    return torch.cat(inputs, -2).mT
