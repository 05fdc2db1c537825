"""Finding the median in a prediction of several quantiles, which one term compares with the same labels."""

from dataclasses import replace

import torch

from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.subgraph import Subgraph, compute_gradient, read_constant, reject_on_error


@reject_on_error
def find_median(pair: Criterion) -> Criterion | None:
    """Return the hypothesis of a regression, if just one slice of the prediction has equal slopes around the label."""
    shape, label_count = pair.prediction.shape, pair.label.shape.numel()
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] < 3 or shape[axis] * label_count != shape.numel():
            continue
        hypothesis = replace(pair, median=(axis, 0), is_quantile=True)
        function = Subgraph(pair.term.value, [pair.prediction])
        function.fill_empty_masks()
        labels = hypothesis.apply_head(read_constant(pair.label).float().nan_to_num().reshape(hypothesis.label_shape))
        offset = 0.01 * (labels.abs() + 1)
        gradients = (compute_gradient(function, labels + step) for step in (offset, -offset))
        above, below = (each.movedim(axis, -1).reshape(-1, shape[axis]).sum(0) for each in gradients)
        is_symmetric = torch.isclose(above, -below, rtol=1e-3, atol=0)
        if (above * below < 0).all() and is_symmetric.sum() == 1:
            return replace(hypothesis, median=(axis, int(is_symmetric.nonzero())))
    return None
