"""Tasks that predict a class for each element. They differ in the layout of their outputs and targets."""

import math
from typing import Any, ClassVar, Literal, override

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.heads import Head, contradicts_head, to_probabilities
from lightning_mcdu.tasks import crosstab, paired
from lightning_mcdu.tasks.base import Columns, Summary, Task, compute_means
from lightning_mcdu.tasks.class_layout import ClassLayout
from lightning_mcdu.tasks.class_scorer import SCORES, ClassScorer
from lightning_mcdu.tasks.scorer import BlockScorer, ScorerInputs

_DROPOUT_OFF_SCORES = ("dropout_off_entropy", "dropout_off_confidence")
_SUMS = ("log_target_prob", "nll", "brier", "entropy_correct", "entropy_incorrect", "dropout_off_nll")
_COUNTS = ("num_labelled", "num_invalid", "num_correct", "dropout_off_correct")


class Classification(ClassLayout):
    """The base of all classification tasks. By default, a sample has many elements."""

    float_columns: ClassVar[tuple[str, ...]] = (*SCORES, *_DROPOUT_OFF_SCORES, *_SUMS)
    int_columns: ClassVar[tuple[str, ...]] = _COUNTS
    epistemic_columns = ("bald", "top_variance", "flip_rate")
    finite_column = "bald"
    has_maps = True
    has_tally = True
    output_ndims: ClassVar[tuple[int, ...]]  # the valid numbers of axes of one pass

    def _check_layout(self, outputs: Tensor) -> None:
        if outputs.ndim - 1 not in self.output_ndims:
            raise MCDropoutError(
                f"Expected outputs shaped {self.shape_description}; got {list(outputs.shape[1:])}. Name the `task` "
                "that fits: 'multiclass', 'binary', 'multilabel', 'segmentation', 'tokens' or 'regression'."
            )

    @override
    def detect_head(self, origin: Head | Literal["derived"] | None, example: Tensor) -> Head:
        if origin != "derived" or example.ndim not in self.output_ndims:
            return super().detect_head(origin, example)
        outputs = self.arrange_outputs(example[None].float())
        heads: tuple[Head, ...] = ("probs", "log_probs")
        return next((head for head in heads if not contradicts_head(outputs, head, 1).any()), "logits")

    @override
    def create_scorer(self, outputs: Tensor, inputs: ScorerInputs) -> BlockScorer:
        self._check_layout(outputs)
        return ClassScorer(self, outputs, inputs)

    def compute_tables(self, stored: Columns, tally: Tensor | None, num_outputs: int, dropout_off: bool) -> Columns:
        """Return ``crosstab``'s tables, for the averaged predictions or for those without dropout."""
        return {} if tally is None else crosstab.read_binned_tables(tally, num_outputs, dropout_off, self.has_labels)

    @override
    def summarise(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary, Columns]:
        columns = {name: stored[name] for name in SCORES}
        summary = compute_means(columns)
        num_labelled = stored["num_labelled"]
        if not num_labelled.any():
            return columns, summary, {}
        columns["error"] = 1 - stored["num_correct"].float() / num_labelled
        columns["target_prob"] = (stored["log_target_prob"] / num_labelled).exp()
        tables = self.compute_tables(stored, tally, num_outputs, dropout_off=False)
        diagnostics, result_tables = crosstab.compute_diagnostics(tables)
        return columns, summary | crosstab.compute_crosstab(stored) | diagnostics, result_tables

    @override
    def summarise_dropout_off(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary]:
        columns = {name: stored[name] for name in _DROPOUT_OFF_SCORES}
        names = ("num_labelled", "dropout_off_correct", "dropout_off_nll", "dropout_off_entropy")
        num_labelled, correct, nll, entropy = torch.stack([stored[name].double() for name in names]).sum(1).tolist()
        if not num_labelled or not math.isfinite(entropy):
            return columns, {}
        tables = self.compute_tables(stored, tally, num_outputs, dropout_off=True)
        summary = {"accuracy": correct / num_labelled, "nll": nll / num_labelled}
        summary |= crosstab.compute_diagnostics(tables)[0]
        return columns, {f"dropout_off_{name}": value for name, value in summary.items()}

    @override
    def estimate_paired_errors(self, stored: Columns) -> Summary:
        pairs = {"accuracy": ("num_correct", "dropout_off_correct"), "nll": ("nll", "dropout_off_nll")}
        return {
            name: paired.estimate_mean_difference_error(stored[averaged], stored[dropout_off], stored["num_labelled"])
            for name, (averaged, dropout_off) in pairs.items()
        }

    @override
    def get_info_fields(self, num_outputs: int) -> dict[str, Any]:
        return super().get_info_fields(num_outputs) | {
            "head": self.head,
            "temperature": float(self.temperature),
            "num_classes": num_outputs,
            "class_names": None if self.class_names is None else tuple(map(str, self.class_names)),
        }


class Multiclass(Classification):
    """One class a sample. Its prediction and target are kept, so its diagnostics are exact."""

    name = "multiclass"
    shape_description = "[batch, classes], or [batch] for one logit"
    output_ndims = (1, 2)
    int_columns = (*_COUNTS, "pred", "target")
    float_columns = tuple(name for name in Classification.float_columns if not name.startswith("entropy_"))
    has_maps = False
    has_tally = False

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, None] if outputs.ndim == 2 else outputs.transpose(1, 2)

    @override
    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        self._check_layout(outputs)
        return to_probabilities(self.arrange_outputs(outputs).transpose(1, 2), self.head, self.temperature)

    @override
    def select_probs(self, mean_probs: Tensor, shape: torch.Size) -> Tensor | None:
        return mean_probs.T

    @override
    def compute_tables(self, stored: Columns, tally: Tensor | None, num_outputs: int, dropout_off: bool) -> Columns:
        is_labelled = stored["num_labelled"].bool()
        rows = is_labelled.nonzero()[:, 0] if not is_labelled.all() else slice(None)
        if dropout_off:
            entropy, confidence = (stored[name][rows] for name in _DROPOUT_OFF_SCORES)
            return crosstab.compute_exact_tables(entropy, confidence, stored["dropout_off_correct"][rows].bool())
        entropy, confidence, bald = (stored[name][rows] for name in ("predictive_entropy", "confidence", "bald"))
        correct = stored["num_correct"][rows].bool()
        values = torch.stack([torch.ones_like(bald), correct, entropy, bald], 1)
        return crosstab.compute_exact_tables(entropy, confidence, correct) | {
            "by_confidence": crosstab.count_outcomes(confidence, correct).flip(0),
            "by_class": crosstab.sum_by_row(stored["target"][rows].long(), values, num_outputs),
        }

    @override
    def summarise(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary, Columns]:
        entropy, correct, num_labelled = stored["predictive_entropy"], stored["num_correct"], stored["num_labelled"]
        sums = {"entropy_correct": entropy * correct, "entropy_incorrect": entropy * (num_labelled - correct)}
        columns, summary, tables = super().summarise(stored | sums, tally, num_outputs)
        class_columns = {"pred": stored["pred"].long()}
        if "error" in columns:
            class_columns["target"] = stored["target"].long().where(num_labelled.bool(), self.ignore_index)
        return {name: columns[name] for name in SCORES} | class_columns | columns, summary, tables

    @override
    def estimate_paired_errors(self, stored: Columns) -> Summary:
        rows, factor = paired.select_subset(stored["num_labelled"])
        are_correct = [stored[name][rows].bool() for name in ("num_correct", "dropout_off_correct")]
        confidences = [stored[name][rows] for name in ("confidence", "dropout_off_confidence")]
        entropies = [stored[name][rows] for name in ("predictive_entropy", "dropout_off_entropy")]
        return super().estimate_paired_errors(stored) | {
            "ece": factor * paired.estimate_ece_difference_error(confidences, are_correct),
            "error_auroc": factor * paired.estimate_auroc_difference_error(entropies, are_correct),
        }


class Binary(Multiclass):
    """One logit a sample, or two."""

    name = "binary"

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        if outputs.ndim == 3 and outputs.shape[2] > 2:
            raise MCDropoutError(f"task='binary' expects one or two outputs a sample; got {outputs.shape[2]}.")
        return super().arrange_outputs(outputs)


class AutoTask(Multiclass):
    """``task=None``: multiclass or binary by the outputs' shape, with no soft targets, which suggest another task."""

    name = "auto"
    accepts_soft_targets = False

    @override
    def get_info_fields(self, num_outputs: int) -> dict[str, Any]:
        return super().get_info_fields(num_outputs) | {"task": "binary" if num_outputs == 2 else "multiclass"}


class Multilabel(Classification):
    """An independent binary prediction for each label, or for each label at each pixel. Only the latter has maps."""

    name = "multilabel"
    shape_description = "[batch, labels], or [batch, labels, (depth,) height, width] for masks"
    output_ndims = (2, 4, 5)
    has_labels = True

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, None]

    @override
    def count_outputs(self, pass_shape: torch.Size) -> int:
        return pass_shape[2]

    @override
    def select_probs(self, mean_probs: Tensor, shape: torch.Size) -> Tensor | None:
        return mean_probs[1] if len(shape) == 2 else None

    @override
    def get_image_maps(self, maps: Columns) -> Columns:
        """Give each pixel its highest uncertainty over the labels, and its highest predicted label plus 1."""
        if not maps:
            return {}
        masks = maps["pred"]
        dtype = torch.uint8 if masks.shape[1] < 256 else torch.int32
        label_ids = torch.arange(1, masks.shape[1] + 1, device=masks.device).to(dtype)
        label_maps = maps | {"pred": masks * label_ids.view(-1, *[1] * (masks.ndim - 2))}
        return {name: values.amax(1) for name, values in label_maps.items()}


class Segmentation(Classification):
    """A class for each pixel or voxel."""

    name = "segmentation"
    shape_description = "[batch, classes, (depth,) height, width], or [batch, height, width] for one logit"
    output_ndims = (3, 4, 5)
    target_keys = (*Task.target_keys, "mask")

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, None] if outputs.ndim == 4 else outputs.transpose(1, 2)

    @override
    def get_image_maps(self, maps: Columns) -> Columns:
        return maps


class Tokens(Classification):
    """A class for each token."""

    name = "tokens"
    shape_description = "[batch, length, classes], or [batch, length] for one logit"
    output_ndims = (2, 3)

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, None] if outputs.ndim == 3 else outputs.movedim(-1, 1)

    @override
    def should_keep_maps(self, shape: torch.Size, inputs: ScorerInputs) -> bool:
        return inputs.keep_maps

    @override
    def get_padding_mask(self, shape: torch.Size, inputs: ScorerInputs) -> Tensor | None:
        padding_mask = inputs.padding_mask
        if padding_mask is None or padding_mask.shape == shape:
            return padding_mask
        if inputs.strict_mask:
            raise MCDropoutError(f"`attention_mask` must be shaped {list(shape)}; got {list(padding_mask.shape)}.")
        return None  # an encoder-decoder's mask belongs to the source, whose length differs
