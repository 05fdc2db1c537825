"""A prediction and a label that a term of a loss compares, and reading those labels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_mcdu.functional.heads import Head
from lightning_mcdu.trainer.step.graph import Value
from lightning_mcdu.trainer.step.subgraph import (
    Subgraph,
    compute_gradient,
    has_real_values,
    is_whole,
    read_constant,
    replace_length,
)
from lightning_mcdu.trainer.step.terms import Term

type Family = Literal["softmax", "sigmoid", "regression"]  # one of several classes; yes or no; real values
# Class numbers; shaped like the prediction; the logarithm of that; -1 and 1.
type LabelCoding = Literal["index", "dense", "log", "signed"]


@dataclass(frozen=True)
class Criterion:
    """The hypothesis that ``term`` compares ``prediction`` with ``label``, and how it reads the two."""

    term: Term
    prediction: Value
    label: Value
    family: Family = "regression"
    head: Head = "logits"
    class_axis: int | None = None
    coding: LabelCoding = "dense"
    is_quantile: bool = False  # a regression that penalises errors of one sign more
    median: tuple[int, int] | None = None  # its axis, from the end, and its index in a prediction of all quantiles
    is_log_mean: bool = False  # a regression whose prediction is the logarithm of the mean, as a Poisson rate's is
    is_unmasked: bool = False  # every label counts, unless it is `ignore_index`
    ignore_index: int | None = None
    origin: Value | None = None  # the ancestor of `prediction` in the output's layout, if a reshape does not give that
    reductions: tuple[Value, ...] = ()  # if `term` is an equality: the sums of it, which may leave elements out

    @property
    def is_direct(self) -> bool:
        """Whether the target is the label as it is, so that no gradient is needed."""
        return self.is_unmasked and not self.origin and (self.ignore_index is None or self.coding == "index")

    @property
    def is_thresholded(self) -> bool:
        """Whether its labels are whole numbers that are derived from real values, which another term may predict."""
        leaves = (leaf.tensor for leaf in self.label.graph.get_leaves(self.label.sources))
        return is_whole(self.label.tensor) and any(map(has_real_values, leaves))

    @property
    def label_shape(self) -> torch.Size:
        """The shape of the prediction, with length 1 for the classes of class numbers, and for the quantiles."""
        if self.median:
            return replace_length(self.prediction.shape, self.median[0] % len(self.prediction.shape))
        return replace_length(self.prediction.shape, self._present_axis if self.coding == "index" else None)

    @property
    def _present_axis(self) -> int | None:
        """``class_axis``, also where ``squeeze()`` has dropped the axis of a single sample."""
        return self.class_axis and min(self.class_axis, len(self.prediction.shape) - 1)

    def apply_head(self, logits: Tensor) -> Tensor:
        """Return what the term expects for these logits, or for this mean of a regression."""
        if self.is_log_mean:
            return logits.log()
        if self.median:
            return logits.expand(self.prediction.shape).contiguous()
        if self.head == "logits":
            return logits
        if (axis := self._present_axis) is None:
            return logits.sigmoid()
        return logits.softmax(axis) if self.head == "probs" else logits.log_softmax(axis)

    def read_labels(self) -> Tensor:
        """Return class numbers, probabilities or real values."""
        label = self.label.tensor
        if self.coding == "log":
            return label.exp()
        if self.coding == "index":
            return label.long()
        return (label > 0).float() if self.coding == "signed" else label

    def read_masked_labels(self) -> tuple[Tensor, Tensor]:
        """Return the labels in ``label_shape``, and whether each counts in the term, which broadcasts to that."""
        labels = self.read_labels().reshape(self.label_shape)
        if self.is_unmasked:
            return labels, labels != (torch.nan if self.ignore_index is None else self.ignore_index)
        if self.reductions:
            is_summed = torch.stack([find_summed_elements(self.term.value, reduction) for reduction in self.reductions])
            return labels, is_summed.any(0).reshape(labels.shape)
        # A mask that is computed from the labels stays as it is when they are flipped.
        region = self.term.value.find_region() if self.family == "sigmoid" else ()
        masks = {each for each in region if is_data_mask(each) and each.shape == self.label.shape}
        function = Subgraph(self.term.value, [self.prediction, self.label], on_cpu=False, frozen=masks)
        recorded = read_constant(self.label, on_cpu=False)
        dtype = torch.promote_types(self.prediction.data.dtype, torch.float32)
        logits = torch.full(self.prediction.shape, 0.3, dtype=dtype, device=labels.device)

        def find_counted(label_data: Tensor) -> Tensor:
            return compute_gradient(lambda each: function(self.apply_head(each), label_data), logits) != 0

        if self.family == "regression":
            logits = labels.to(dtype).nan_to_num(0, 0, 0)
            logits = logits + 0.01 * (logits.abs() + logits.abs().mean()).clamp_min(1e-4)
            return labels, find_counted(recorded)
        if (axis := self._present_axis) is not None:
            logits.select(axis, 0).zero_()  # uniform logits would have no gradient under a uniform label
            return labels, find_counted(recorded).any(axis, keepdim=True)
        if self.coding == "signed":
            return labels, find_counted(recorded) & (recorded != 0).reshape(labels.shape)
        # A Dice loss has no gradient without a positive label, and that is no mask.
        flipped = (recorded <= 0.5).to(recorded.dtype).where((recorded >= 0) & (recorded <= 1), recorded)
        return labels, find_counted(recorded) | find_counted(flipped)


def is_data_mask(value: Value) -> bool:
    """Return whether ``value`` holds booleans that do not depend on the model."""
    return not value.is_predicted and isinstance(value.data, Tensor) and value.data.dtype == torch.bool


def find_summed_elements(equality: Value, reduction: Value) -> Tensor:
    """Return which elements of the boolean ``equality`` add to ``reduction``."""
    function = Subgraph(reduction, [equality], on_cpu=False, skips_casts=True)
    return compute_gradient(function, torch.full(equality.shape, 0.5, device=equality.data.device)) != 0
