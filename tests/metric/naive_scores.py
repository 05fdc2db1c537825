"""Reference implementations that score one prediction at a time in float64, and random inputs for every task."""

import numpy as np
import torch
from scipy import special, stats

from lightning_mcdu import MCDropoutUncertainty

REDUCED_SCORES = ("predictive_entropy", "expected_entropy", "bald", "top_variance", "flip_rate")
SCORES = ("confidence", "margin", *REDUCED_SCORES)

# name: task, one sample's output shape, its class axis (None: one logit for each element)
LAYOUTS = {
    "multiclass": ("multiclass", (4,), 0),
    "binary": ("binary", (), None),
    "multilabel": ("multilabel", (5,), None),
    "2d": ("segmentation", (3, 4, 5), 0),
    "2d many classes": ("segmentation", (33, 2, 2), 0),
    "3d": ("segmentation", (3, 2, 3, 2), 0),
    "one channel": ("segmentation", (1, 4, 3), None),
    "3d one channel": ("segmentation", (1, 2, 2, 3), None),
    "no channel": ("segmentation", (4, 3), None),
    "tokens": ("tokens", (6, 3), 1),
    "tokens many classes": ("tokens", (3, 40), 1),
    "tokens one logit": ("tokens", (6,), None),
}


def make_inputs(layout, samples=8, passes=5, seed=0):
    """Return a task's name, logits and targets."""
    task, shape, axis = LAYOUTS[layout]
    torch.manual_seed(seed)
    logits = 2 * torch.randn(samples, *shape) + torch.randn(passes, samples, *shape)
    noisy_logits = logits[0] + 2 * torch.randn(samples, *shape)
    return task, logits, (noisy_logits > 0).long() if axis is None else noisy_logits.argmax(axis + 1)


def compute_probabilities(layout, logits):
    """Return the probabilities as ``[samples, elements, passes, classes]``."""
    axis, logits = LAYOUTS[layout][2], logits.double().numpy()
    logits = np.stack([np.zeros_like(logits), logits], -1) if axis is None else np.moveaxis(logits, axis + 2, -1)
    return special.softmax(logits.reshape(*logits.shape[:2], -1, logits.shape[-1]), -1).transpose(1, 2, 0, 3)


def compute_reference_scores(probs):
    """Return the scores of one prediction, from ``probs`` shaped ``[passes, classes]``."""
    mean = probs.mean(0)
    total, expected = stats.entropy(mean), special.entr(probs).sum(1).mean()
    return {
        "pred": mean.argmax(),
        "confidence": mean.max(),
        "margin": mean.max() - np.sort(mean)[-2],
        "predictive_entropy": total,
        "expected_entropy": expected,
        "bald": total - expected,
        "top_variance": probs[:, mean.argmax()].var(),
        "flip_rate": 1 - np.bincount(probs.argmax(1)).max() / len(probs),
    }


def compute_result(preds, target=None, task=None, head="logits", attention_mask=None, **settings):
    metric = MCDropoutUncertainty(task, head, **settings)
    metric.update(preds, target, attention_mask=attention_mask)
    return metric.result()


def assert_close(actual, expected, atol=1e-6, rtol=0.0, name=""):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=atol, rtol=rtol, err_msg=name)


def assert_results_close(left, right, atol=1e-6):
    assert left.columns.keys() == right.columns.keys()
    for name, column in left.columns.items():
        assert_close(column, right.columns[name], atol, name=name)
    assert left.summary.keys() == right.summary.keys()
    for name, value in left.summary.items():
        assert_close(value, right.summary[name], atol, rtol=1e-5, name=name)
