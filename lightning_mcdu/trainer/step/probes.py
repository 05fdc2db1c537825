"""Testing whether a term of a loss treats one tensor as the prediction of another.

Both tensors are replaced by random ones. A criterion holds if the gradient then points at the new labels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_mcdu.trainer.step.criteria import Criterion, LabelCoding
from lightning_mcdu.trainer.step.operators import RESHAPES
from lightning_mcdu.trainer.step.subgraph import (
    Subgraph,
    compute_gradient,
    place_on_axis,
    reject_on_error,
    replace_length,
    take_sample,
)

_MAX_PROBE_ELEMENTS = 2**16  # a larger prediction is cropped for the probes, where its loss allows that
_MAX_SCALED_ELEMENTS = 2**22  # of logits whose scale is measured
_CROPPED_LENGTH = 4
_SATURATED_LOGIT = 9.0


class Probe:
    """Evaluates the gradient of a criterion's term on the CPU, with other values for its prediction and its label."""

    def __init__(self, criterion: Criterion) -> None:
        prediction, label, axis = criterion.prediction, criterion.label, criterion.class_axis
        # A loss function's further arguments, such as a variance, count as constants.
        nodes = (node for node in label.graph.nodes if prediction in node.inputs and label in node.inputs)
        frozen = {value for node in nodes for value in node.inputs if not node.calls_module}
        self.function = Subgraph(criterion.term.value, [prediction, label], frozen=frozen)
        self.function.fill_empty_masks()  # the first batch may have no label for one of several tasks
        self._criterion = criterion
        self._dtype = torch.promote_types(prediction.data.dtype, torch.float32)
        self._generator = torch.Generator().manual_seed(0)
        self._shape = criterion.label_shape if criterion.median else prediction.shape
        self._label_shape = label.shape
        has_sizes = any(node.func in RESHAPES for node in self.function.nodes)
        has_data = any(value.sources and value.shape for value in self.function.constants)
        if self._shape.numel() > _MAX_PROBE_ELEMENTS and not (has_sizes or has_data or criterion.median):
            shape = crop_shape(prediction.shape, axis)
            label_shape = crop_shape(label.shape, None if criterion.coding == "index" else axis)
            if shape.numel() * label.shape.numel() == label_shape.numel() * prediction.shape.numel():
                self._shape = shape
                self._label_shape = label_shape

    def _draw(self, shape: torch.Size) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=self._dtype)

    def _evaluate_term(self, logits: Tensor, label: Tensor) -> Tensor:
        criterion = self._criterion
        label = label.to(self._dtype if criterion.label.is_float else criterion.label.data.dtype)
        return self.function(criterion.apply_head(logits), label.reshape(self._label_shape))

    def _compute_gradient(self, logits: Tensor, label: Tensor) -> Tensor:
        gradient = compute_gradient(lambda each: self._evaluate_term(each, label), logits)
        return gradient if self._criterion.term.coefficient > 0 else -gradient

    def _encode_classes(self, classes: Tensor) -> Tensor:
        """Return bits, or class numbers with a class axis of length 1, in the criterion's coding."""
        axis, coding = self._criterion.class_axis, self._criterion.coding
        if axis is None or coding == "index":
            return 2 * classes.long() - 1 if coding == "signed" else classes
        one_hot = classes == place_on_axis(torch.arange(self._shape[axis]), axis, classes.ndim)
        return torch.where(one_hot, 0.0, -30.0) if coding == "log" else one_hot

    @reject_on_error
    def verify(self) -> Criterion | None:
        """Return the criterion if the term behaves as it predicts."""
        criterion = self._criterion
        if criterion.family == "regression":
            verified = self._verify_regression(1)
            # A few elements may be near the term's minimum by chance.
            return verified if not verified or self._shape.numel() > 8 or self._verify_regression(0.5) else None
        # A loop over the classes that are present may have only one.
        has_one_class = criterion.coding == "index" and len(criterion.label.tensor.unique()) == 1
        if (self.count_classes() or 0) < (1 if has_one_class else 2):
            return None
        return criterion if criterion.family == "softmax" or self._has_class_slopes() else None

    @reject_on_error
    def count_classes(self) -> int:
        """Return the number of random classes that the gradient points at, or 0 if it also points elsewhere."""
        axis = self._criterion.class_axis
        return self._count_bits() if axis is None else self._count_softmax_classes(axis)

    def _count_softmax_classes(self, axis: int) -> int:
        """At any offset, the gradient must sum to zero over the classes and be lowest at the label."""
        class_count = self._shape[axis]
        first_classes = (class_count * self._draw(replace_length(self._shape, axis))).long()
        seen_classes: list[Tensor] = []
        for shift in range(6):  # a term may have a gradient only where the prediction is wrong
            if shift >= min(3, class_count) and any(map(len, seen_classes)):
                break
            classes = (first_classes + shift) % class_count
            logits = 3 * (shift % 3) + 0.02 * self._draw(self._shape)
            logits.scatter_add_(axis, classes, torch.full(classes.shape, -3.0 * (shift >= 3), dtype=self._dtype))
            gradient = self._compute_gradient(logits, self._encode_classes(classes))
            magnitude = gradient.abs().sum(axis, keepdim=True)
            is_labelled = magnitude > 0
            excess = gradient.gather(axis, classes) - gradient.amin(axis, keepdim=True)
            holds = (excess <= 1e-3 * magnitude) & (gradient.sum(axis, keepdim=True).abs() <= 0.02 * magnitude)
            if (is_labelled & ~holds).sum() > 0.1 * is_labelled.sum():
                return 0
            seen_classes.append(classes[is_labelled])
        return len(torch.cat(seen_classes).unique())

    def _count_bits(self) -> int:
        """The gradient of each element must point at its label, from either side of zero."""
        bits = self._draw(self._shape) < 0.5
        logits = 0.2 + 0.3 * self._draw(self._shape)
        seen_bits = []
        for is_positive, direction in ((bits, 1), (~bits, 1), (bits, -1), (~bits, -1)):
            gradient = self._compute_gradient(direction * logits, self._encode_classes(is_positive))
            is_labelled = gradient != 0
            if (is_labelled & ((gradient < 0) != is_positive)).any():
                return 0
            seen_bits.append(is_positive[is_labelled])
        return len(torch.cat(seen_bits).unique())

    def _has_class_slopes(self) -> bool:
        """The term must flatten where a prediction is right. For soft labels it must stay steep where one is wrong."""
        bits = self._draw(self._shape) < 0.5
        right = _SATURATED_LOGIT * (2 * bits.to(self._dtype) - 1)
        nan_counts = [
            self._evaluate_term(each, self._encode_classes(bits)).isnan().sum() for each in (0 * right + 0.5, right)
        ]
        if nan_counts[1] > nan_counts[0] and self._criterion.head == "logits":  # it takes only probabilities
            return False
        if self._is_affine_invariant(self._encode_classes(bits)):
            return False
        neutral, at_right, at_wrong = (
            self._compute_gradient(scale * right, self._encode_classes(bits)).abs().sum() for scale in (0, 1, -1)
        )
        is_soft = (self._criterion.label.tensor.float().nan_to_num().frac() != 0).float().mean() > 0.1  # as an image is
        return bool(at_right <= 0.5 * neutral and (at_wrong >= 0.1 * neutral or not is_soft))

    def _is_affine_invariant(self, label: Tensor) -> bool:
        """Whether the term is the same for a shifted and scaled prediction, as a correlation is."""
        logits = self._draw(self._shape)
        shifted = (0.5 * logits.sigmoid()).logit() if self._criterion.head == "probs" else 0.5 * logits - 1
        return torch.allclose(self._evaluate_term(logits, label), self._evaluate_term(shifted, label), 1e-4, 1e-6)

    @reject_on_error
    def fits_large_labels(self) -> bool:
        """Whether the gradient points at labels above 1, however far off the other elements are."""
        label = 2 + (3 * self._draw(self._shape)).round()
        offset = torch.where(self._draw(self._shape) < 0.5, 0.01, 0.8) * label
        slopes = torch.stack([self._compute_gradient(label + step, label) * step for step in (offset, -offset)])
        return bool(slopes.any() and (slopes >= 0).all())

    @reject_on_error
    def couples_columns(self) -> bool:
        """Whether one logit changes the gradient of the others in its row, and of no other row."""
        logits, label = self._draw(self._shape), self._encode_classes(self._draw(self._shape) < 0.5)
        gradient = self._compute_gradient(logits, label)
        logits[0, 0] += 1
        is_changed = self._compute_gradient(logits, label) != gradient
        return bool(is_changed[0, 1:].all() and not is_changed[1:].any())

    def _verify_regression(self, factor: float) -> Criterion | None:
        """The term must be lowest where the prediction equals the label, at ``factor`` times the recorded labels."""
        recorded, label_shape = self._criterion.label.tensor, self._label_shape
        label = factor * recorded[tuple(map(slice, label_shape))].cpu().to(self._dtype).nan_to_num(1, 1, 1)
        scale = float(label.abs().median()) or 1.0
        label = label * (1 - 0.3 * self._draw(label_shape)) + 0.05 * scale * (1 + self._draw(label_shape))
        if not recorded.is_floating_point():
            label = (label + 1 + 2 * self._draw(label_shape)).round().to(recorded.dtype).to(self._dtype)
        offset = 0.01 * (label.abs() + scale) * torch.where(self._draw(label_shape) < 0.5, 1, -1)
        # With an axis of length 1 in just one of the two, the step's own loss broadcasts them by mistake.
        for shape in dict.fromkeys((self._shape, label_shape)):
            steps = offset, -offset, offset.abs(), 0.02 * label  # a correlation or a cosine ignores the last two
            slopes = (
                self._compute_gradient((label + step).reshape(shape), label).flatten() * step.sign().flatten()
                for step in steps
            )
            above, below = next(slopes), next(slopes)
            is_labelled = (above != 0) | (below != 0)
            has_minimum = is_labelled.any() and (above[is_labelled] > 0).all() and (below[is_labelled] > 0).all()
            if has_minimum and all(each.any() and (each >= 0).all() for each in slopes):
                slope_ratio = torch.maximum(above / below, below / above)[is_labelled].median()
                return replace(self._criterion, is_quantile=bool(slope_ratio > 1.2))
        return None

    @reject_on_error
    def measure_scale(self) -> float | None:
        """Return a constant factor of the logits within the term. The gradients of the wrong classes show it."""
        shape, function = self._shape, self.function
        is_measurable = len(shape) == 2 and self._criterion.class_axis == 1 and shape.numel() <= _MAX_SCALED_ELEMENTS
        if (
            not is_measurable
            or shape[1] < 3
            or len(function.nodes) < 2
            or any(each.has_weights for each in function.constants)
        ):
            return None
        label = self._encode_classes(torch.zeros(shape[0], 1, dtype=torch.long))
        scales = []
        for step in (0.05, -0.1):
            logits = torch.zeros(shape).index_fill(1, torch.tensor(1), step)
            ratios = self._compute_gradient(logits, label) / self._compute_gradient(0 * logits, label)
            scales.append(float((ratios[:, 1] / ratios[:, 2]).nanmedian().log()) / step)
        return float(f"{scales[0]:.4g}") if math.isclose(*scales, rel_tol=1e-3) and scales[0] > 1 else None

    @reject_on_error
    def ignores_label(self, label: int) -> bool:
        """Whether elements with this label have no gradient."""
        logits, labels = self._draw(self._shape), torch.full(self._label_shape, label)
        if self._criterion.family != "regression":
            return not self._compute_gradient(logits, labels).any()
        # A term may divide by the variance of the labels.
        draws = self._draw(self._label_shape)
        has_label = draws <= draws.median()
        gradient = self._compute_gradient(logits, labels.where(has_label, 2 + draws))
        return not gradient.reshape(has_label.shape)[has_label].any()

    @reject_on_error
    def reaches_all_elements(self) -> bool:
        """Whether each element of the prediction has a gradient, so that the term leaves no column or step out."""
        axis = self._criterion.class_axis
        label = self._encode_classes(torch.ones(replace_length(self._shape, axis), dtype=torch.long))
        if self._criterion.family == "regression":  # a term may divide by the variance of the labels
            label = label + self._draw(self._shape)
        has_gradient = self._compute_gradient(0.1 + 0.4 * self._draw(self._shape), label) != 0
        return bool((has_gradient if axis is None else has_gradient.any(axis)).all())


def crop_shape(shape: torch.Size, class_axis: int | None) -> torch.Size:
    """Return ``shape`` with a few positions along each axis, but all classes."""
    return torch.Size(each if axis == class_axis else min(each, _CROPPED_LENGTH) for axis, each in enumerate(shape))


def list_hypotheses(pair: Criterion) -> Iterator[Criterion]:
    """Yield the criteria that the recorded prediction and label of ``pair`` allow, in the order of their tests."""
    prediction, label = pair.prediction.tensor, pair.label.tensor
    is_dense = label.numel() == prediction.numel()
    for axis in sorted(range(prediction.ndim), key=lambda axis: (axis != 1, axis != prediction.ndim - 1)):
        coding = find_coding(label, prediction.shape, axis)
        if coding is None:
            continue
        rows = take_sample(prediction, axis).float()
        softmax = replace(pair, family="softmax", class_axis=axis, coding=coding)
        yield replace(softmax, head="probs" if _sums_to_one(rows, axis).all() else "logits")
        if _sums_to_one(rows.exp(), axis).all():
            yield replace(softmax, head="log_probs")
    if not is_dense:
        return
    sample = take_sample(prediction)
    if ((sample >= 0) & (sample <= 1)).all():
        yield replace(pair, family="sigmoid", head="probs")
    if label.dtype != torch.bool:
        yield pair
    yield replace(pair, family="sigmoid")
    if label.is_signed() and label.sign().equal(label):
        yield replace(pair, family="sigmoid", coding="signed")
    if label.dtype != torch.bool and not pair.label.has_weights:
        yield replace(pair, is_log_mean=True)


def find_coding(label: Tensor, shape: torch.Size, class_axis: int) -> LabelCoding | None:
    """Return how ``label`` may hold one of the classes along ``class_axis`` of a prediction of ``shape``."""
    if shape[class_axis] < 2:
        return None
    if label.numel() != shape.numel():
        return "index" if label.numel() * shape[class_axis] == shape.numel() else None
    rows = take_sample(label.reshape(shape), class_axis).float()
    if _sums_to_one(rows.exp(), class_axis).all():
        return "log"
    is_unlabelled = (rows <= 0).all(class_axis) | rows.isnan().any(class_axis)
    return "dense" if (_sums_to_one(rows, class_axis) | is_unlabelled).all() else None


def _sums_to_one(rows: Tensor, axis: int) -> Tensor:
    return ((rows.sum(axis) - 1).abs() < 0.02) & (rows >= 0).all(axis)
