"""Read a classifier's targets: class indices, one-hot rows or probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.functional.heads import contradicts_head

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny  # bounds the NLL of one prediction at 87.3


class Labels(NamedTuple):
    """The labels of some elements."""

    classes: Tensor  # [elements]; a valid class even where there is no label
    is_labelled: Tensor  # [elements]; False without a label, or with an invalid one
    is_invalid: Tensor  # [elements]
    soft: Tensor | None  # [classes, elements]
    error_message: str  # the error message for an invalid label

    def compute_log_prob(self, probs: Tensor) -> Tensor:
        """Return the log-probability of each element's label under ``probs``, ``[classes, elements]``."""
        return probs.gather(0, self.classes[None])[0].clamp_min_(_MIN_PROBABILITY).log_()

    def compute_nll(self, probs: Tensor, log_prob: Tensor) -> Tensor:
        """Return each element's negative log-likelihood, or its cross-entropy with a soft target."""
        return -log_prob if self.soft is None else -(self.soft * probs.clamp_min(_MIN_PROBABILITY).log_()).sum(0)

    def compute_brier(self, probs: Tensor, log_prob: Tensor) -> Tensor:
        """Return each element's squared error, summed over the classes."""
        if self.soft is not None:
            return (probs - self.soft).square().sum(0)
        return (probs * probs).sum(0).sub_(log_prob.exp(), alpha=2).add_(1)


def read_labels(target: Tensor, num_classes: int, ignore_index: int, is_present: Tensor | None) -> Labels:
    """Read ``target``: probabilities ``[classes, elements]``, or ``[1, elements]``. ``is_present`` masks padding."""
    soft = None
    max_class = num_classes - 1
    if len(target) > 1:
        soft = target.float()
        classes = soft.max(0).indices
        # `ignore_index` may be 0 or 1, which every one-hot row holds: such a row is ignored by its class.
        is_missing = soft.isnan().any(0) | (soft == ignore_index).all(0)
        has_label = ~is_missing & (classes != ignore_index)
        is_invalid = contradicts_head(soft, "probs", 0)
        error_message = (
            "Targets shaped like the outputs must be probabilities that sum to 1 over the classes. Name the "
            "`task` if they are not: 'multilabel' or 'regression'."
        )
    else:
        is_float = target.is_floating_point()
        target = target[0] if is_float else target[0].long()  # as uint8, a label of 156 would equal -100
        has_label = target != ignore_index
        if is_float:
            has_label &= ~target.isnan()
        if is_float and max_class == 1:
            soft = torch.stack([1 - target.float(), target.float()])
            classes = (target > 0.5).long()
            is_invalid = target.clamp(0, 1) != target
        else:
            classes = target.long().clamp(0, max_class)
            is_invalid = classes != target
        kind = "whole numbers" if soft is None else "numbers"
        error_message = (
            f"Labels must be {kind} from 0 to {max_class}, or `ignore_index` ({ignore_index}) "
            "for none. Set `ignore_index`, convert them in `target_fn`, or name the `task` if they are not classes: "
            "'regression' for real values."
        )
    if is_present is not None:
        has_label &= is_present.flatten()
    is_invalid &= has_label
    return Labels(classes, has_label ^ is_invalid, is_invalid, soft, error_message)
