"""Select rows of per-sample scores."""

import torch
from torch import Tensor


def find_top_rows(scores: Tensor, count: int) -> Tensor:
    """Return the rows of the ``count`` highest ``scores``, in descending order. The lower row wins a tie.

    >>> find_top_rows(torch.tensor([0.1, 0.7, 0.7, 0.9]), 3)
    tensor([3, 1, 2])
    """
    if count == 0 or len(scores) == 0:
        return torch.zeros(0, dtype=torch.long)
    candidates = (scores >= scores.topk(min(count, len(scores))).values[-1]).nonzero()[:, 0]
    return candidates[scores[candidates].argsort(descending=True, stable=True)[:count]]


def find_first_occurrences(index: Tensor) -> Tensor:
    """Return the row at which each distinct value of ``index`` first occurs, in ascending order of the values.

    >>> find_first_occurrences(torch.tensor([5, 2, 5, 3]))
    tensor([1, 3, 0])
    """
    sorted_index, order = index.sort(stable=True)
    return order[sorted_index.diff(prepend=sorted_index[:1] - 1) > 0]
