"""The interface and helpers of the cases that each library's module defines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch.nn import functional as F

NO_LABEL = -100


@dataclass
class Case:
    """A module with its data, and how the reference loop reads it.

    Args:
        fit: Trains the module with a list of callbacks, and returns it with its validation batches.
        predict: The output and target for a module and a batch. For classification, logits ``[samples, ..., classes]``
            and labels ``[samples, ...]``; for regression, two tensors ``[samples, values]``, with NaN for no label.
        pool: The validation samples without their labels, where the task can be scored without them.
        pool_mask: The elements of a batch that a pool is scored over, if not all.
    """

    fit: Callable[[list], tuple[L.LightningModule, Iterable]]
    predict: Callable[[Any, Any], tuple[torch.Tensor, torch.Tensor]]
    pool: Any = None
    pool_mask: Callable[[Any], torch.Tensor] | None = None


def make_trainer(callbacks, epochs):
    quiet_options = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return L.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **quiet_options)


def make_fit_fn(module, train, val, epochs):
    """Return a ``Case.fit`` for a module and two loaders."""

    def fit(callbacks):
        make_trainer(callbacks, epochs).fit(module, train, val)
        return module, val

    return fit


def expand_binary_logit(logit):
    """Convert one logit to the logits of two classes, along a new last axis."""
    return torch.stack([torch.zeros_like(logit), logit], -1)


def make_blobs(count, classes, *size):
    """Return smooth images ``[count, classes, *size]``, and masks of their brightest channel ``[count, *size]``."""
    coarse = torch.randn(count, classes, *[3] * len(size))
    smooth = F.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return smooth + 0.2 * torch.randn_like(smooth), smooth.argmax(1)
