"""Turn the passes of a request into the predictor's outputs. All of it passes ``torch.export``."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_mcdu.functional.conformal import compute_class_scores, compute_interval_scale
from lightning_mcdu.functional.decomposition import compute_mutual_information, decompose_variance, entropy
from lightning_mcdu.functional.reference import Predictions, apply_reference
from lightning_mcdu.serving.passes import Passes
from lightning_mcdu.tasks.base import Columns, Task
from lightning_mcdu.tasks.regression import Regression

# The tensors of `fit_reference`, and `quantile`, `max_error_prob`, `scale_offset` and `scale_exponent`.
# An output is omitted if the tensors that it needs are absent.
type Calibration = Mapping[str, Tensor]


def compute_outputs(task: Task, passes: Passes, calibration: Calibration) -> Columns:
    """Return what ``MCDropoutPredictor.forward`` does."""
    if isinstance(task, Regression):
        return _compute_regression_outputs(passes, calibration)
    outputs, predictions = compute_class_outputs(task, passes)
    if "centre" in calibration:
        outputs |= apply_reference(calibration, passes.features, predictions)
    if calibration and "error_prob" not in outputs:
        outputs["error_prob"] = 1 - predictions.confidences[:, 0]
    if "quantile" in calibration:
        scores = compute_class_scores(outputs["probs"], outputs["pred"], outputs["error_prob"])
        outputs["prediction_set"] = ~(scores > calibration["quantile"])  # a NaN excludes no class
    if "max_error_prob" in calibration:
        outputs["is_accepted"] = outputs["error_prob"] <= calibration["max_error_prob"]
    return outputs


def compute_class_outputs(task: Task, passes: Passes) -> tuple[Columns, Predictions]:
    """Return a classifier's outputs that need no calibration, and its ``Predictions`` for the reference."""
    probs = task.compute_probabilities(torch.cat([passes.dropout_off[:, None], passes.outputs], 1)).float()
    dropout_off_probs = probs[:, 0]
    pass_probs = probs[:, 1:]
    mean_probs = pass_probs.mean(1)
    confidence, pred = mean_probs.max(1)
    total, bald = compute_mutual_information(mean_probs, entropy(pass_probs).mean(1), -1)
    outputs = {"pred": pred, "probs": mean_probs, "predictive_entropy": total, "bald": bald}
    return outputs, Predictions(pred, torch.stack([confidence, dropout_off_probs.amax(1)], 1))


def compute_regression_moments(passes: Passes) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the epistemic variance and the predictive variance, shaped like the model's output."""
    means, *variances = passes.outputs.transpose(0, 1).unbind(-1)
    mean, aleatoric, epistemic = decompose_variance(means, *variances)
    dtype = torch.promote_types(means.dtype, torch.float32)
    return mean.to(dtype), epistemic.to(dtype), (aleatoric + epistemic).to(dtype)


def _compute_regression_outputs(passes: Passes, calibration: Calibration) -> Columns:
    pred, epistemic_variance, variance = compute_regression_moments(passes)
    outputs = {"pred": pred, "epistemic_variance": epistemic_variance}
    if "centre" in calibration:
        outputs |= apply_reference(calibration, passes.features)
    if "quantile" in calibration:
        scale = compute_interval_scale(variance, calibration["scale_offset"], calibration["scale_exponent"])
        half_width = calibration["quantile"] * scale
        outputs |= {"lower": pred - half_width, "upper": pred + half_width}
    return outputs
