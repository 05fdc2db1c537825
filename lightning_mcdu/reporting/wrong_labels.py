"""Compare the losses of labels across classes. The TensorBoard plugin uses this too, so it needs no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_CLASS_SIZE = 5  # the median of fewer losses may itself be that of a wrong label
_DISCOUNT_RATE = 8  # one eighth of the way down a class's ranking, the discount equals the class's median loss


def uses_excess_loss(task: str | None, reduction: str | None) -> bool:
    """Return whether ``predictive_entropy``, the loss that the model expects, is subtracted from a sample's loss.

    A wrong mask is wrong in few of its pixels, so its mean loss is often below that of a hard image with a correct
    mask. The entropy is comparable with the loss only if it is a mean over the pixels too.
    """
    return task == "segmentation" and reduction == "mean"


def discount_hard_classes(loss: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Lower each loss in proportion to its class's median loss, and to the fraction of its class with a higher loss.

    A model gives low probabilities to all samples of a rare class, but only a small fraction of any class has wrong
    labels. The order within each class is unchanged, and a class that the model fits well is barely discounted.

    Args:
        loss: ``[samples]``, non-negative; NaN for a sample without a label.
        labels: ``[samples]``.

    Returns:
        The discounted losses, ``[samples]``.

    Example:
        >>> loss = np.array([3.0, 2.0, 2.0, 2.0, 2.0, 1.5, 0.0, 0.0, 0.0, 0.0])
        >>> np.argsort(-discount_hard_classes(loss, np.arange(10) // 5))[:2]
        array([0, 5])
    """
    rows = np.flatnonzero(~np.isnan(loss))
    rows = rows[np.lexsort((-loss[rows], labels[rows]))]  # by class, and within it by descending loss
    _, starts, class_sizes = np.unique(labels[rows], return_index=True, return_counts=True)
    medians = np.where(class_sizes >= _MIN_CLASS_SIZE, loss[rows[starts + class_sizes // 2]], 0)
    num_above = np.arange(len(rows)) - starts.repeat(class_sizes)
    discounted = loss.astype(np.float64)
    discounted[rows] -= _DISCOUNT_RATE * num_above * (medians / class_sizes).repeat(class_sizes)
    return discounted
