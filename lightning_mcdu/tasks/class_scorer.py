"""Score one batch of a task that predicts a class for each element."""

from itertools import product
from typing import override

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional import heads
from lightning_mcdu.functional.decomposition import Decomposition, ProbabilityMoments, entropy
from lightning_mcdu.tasks.base import Columns, Reduction, have_equal_squeezed_shapes
from lightning_mcdu.tasks.class_layout import ClassLayout
from lightning_mcdu.tasks.crosstab import BinnedTally, Predictions
from lightning_mcdu.tasks.labels import Labels, read_labels
from lightning_mcdu.tasks.scorer import BatchScores, Block, BlockScorer, ScorerInputs, compute_score_mask, merge_faults

_REDUCED_SCORES = ("predictive_entropy", "expected_entropy", "bald", "top_variance", "flip_rate")
_AVERAGED_SCORES = ("confidence", "margin")
SCORES: tuple[str, ...] = (*_AVERAGED_SCORES, *_REDUCED_SCORES)


class ClassScorer(BlockScorer):
    """Decomposes the uncertainty of each element, and compares its prediction with its label."""

    def __init__(self, task: ClassLayout, outputs: Tensor, inputs: ScorerInputs) -> None:
        self._task = task
        self._inputs = inputs
        arranged = task.arrange_outputs(outputs)
        self._elements_shape = shape = arranged.shape[2:]  # [samples, ...]
        self._num_classes = max(arranged.shape[1], 2)
        num_outputs = task.count_outputs(arranged.shape[1:])
        if task.class_names is not None and len(task.class_names) != num_outputs:
            raise MCDropoutError(
                f"`class_names` has {len(task.class_names)} names, but the model predicts {num_outputs}."
            )
        reductions: dict[str, Reduction] = dict.fromkeys((*_REDUCED_SCORES, "dropout_off_entropy"), task.reduction)
        reductions |= dict.fromkeys((*_AVERAGED_SCORES, "dropout_off_confidence"), "mean")
        reductions["contradicts_head"] = "sum"
        super().__init__(outputs, (*arranged.shape[1:3], shape[1:].numel()), num_outputs, reductions)

        self._class_dim = -1 if arranged.shape[1] >= heads.CLASS_AXIS_THRESHOLD and arranged.stride(1) == 1 else -2
        self._moments = {index: ProbabilityMoments(self._class_dim) for index in range(len(self.blocks))}
        self._contradictions: dict[int, Tensor] = {}  # for each block, a mask of the elements that contradict the head
        self._padding_mask = task.get_padding_mask(shape, inputs)
        self._target = None if inputs.target is None else self._arrange_target(inputs.target, outputs.shape[1:])
        self._dropout_off = None if inputs.dropout_off is None else self.arrange_outputs(inputs.dropout_off[None])
        self._label_faults: Columns = {}
        self._tally = None
        if task.has_tally and self._target is not None:
            self._tally = BinnedTally(inputs.num_tallies, num_outputs, self._num_classes, outputs.device)
        self._maps: Columns = {}
        if task.should_keep_maps(shape, inputs):
            class_dtype = torch.uint8 if self._num_classes <= 256 else torch.int32
            dtypes = {"pred": class_dtype, "aleatoric": torch.float32, "epistemic": torch.float32}
            self._maps = {name: outputs.new_empty(shape, dtype=dtype) for name, dtype in dtypes.items()}
        self._probs: list[Tensor] = []  # each block's mean probabilities, with `keep_probs`

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        arranged = self._task.arrange_outputs(outputs)
        return arranged.reshape(*arranged.shape[:3], -1)

    def _arrange_target(self, target: Tensor, output_shape: torch.Size) -> Tensor:
        """View probabilities as ``[classes, samples, elements]``, and class indices as ``[1, samples, elements]``."""
        if target.shape == output_shape:
            return self.arrange_outputs(target[None])[0]
        if have_equal_squeezed_shapes(target.shape, self._elements_shape):
            return target.reshape(1, -1, self.num_elements)
        raise MCDropoutError(
            f"Targets shaped {list(target.shape)} do not fit outputs shaped {list(output_shape)}, read as "
            f"{self._task.shape_description}. Name the `task`, or reshape one of them in `target_fn` or `forward_fn`."
        )

    def _flatten_elements(self, outputs: Tensor) -> Tensor:
        """Reshape arranged outputs to ``[passes, classes, elements]``, or with the classes last if that is faster."""
        return outputs.movedim(1, -1).flatten(1, 2) if self._class_dim == -1 else outputs.flatten(2).contiguous()

    def _move_classes_first(self, probs: Tensor) -> Tensor:
        return probs.T if self._class_dim == -1 else probs

    @override
    def allocate_sums(self, block_index: int, outputs: Tensor) -> None:
        size = outputs.shape[2:].numel()
        shape = (size, self._num_classes) if self._class_dim == -1 else (self._num_classes, size)
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        self._moments[block_index].allocate(outputs.new_empty((), dtype=dtype).expand(shape))
        if self._task.head != "logits":
            self._contradictions[block_index] = outputs.new_zeros(size, dtype=torch.bool)

    @override
    def accumulate_passes(self, block_index: int, outputs: Tensor, compact: bool) -> None:
        head = self._task.head
        outputs = self._flatten_elements(outputs)
        weights, log_weights = heads.compute_weights(outputs, head, self._task.temperature, self._class_dim)
        sums = self._moments[block_index].add(weights, log_weights)
        if head != "logits":
            if weights is outputs:
                mask = heads.contradicts_sum(sums, head).any(0)
            else:
                mask = heads.contradicts_head(outputs, head, self._class_dim).any(0)
            previous = self._contradictions.get(block_index)
            self._contradictions[block_index] = mask if previous is None else previous.logical_or_(mask)
        if compact:
            self._moments[block_index].compact()

    @override
    def score_block(self, block_index: int) -> Columns:
        block = self.blocks[block_index]
        parts = self._moments.pop(block_index).finish()
        parts = parts._replace(mean_probs=self._move_classes_first(parts.mean_probs))
        score_mask = None if self._padding_mask is None else block.select(self._padding_mask) != 0
        labels = self._read_labels(block, score_mask)
        if labels and self.num_elements > 1:
            score_mask = compute_score_mask(labels.is_labelled.view(block.shape), score_mask)

        scores = {name: getattr(parts, name) for name in SCORES}
        if block_index in self._contradictions:
            scores["contradicts_head"] = self._contradictions.pop(block_index)
        if dropout_off := self._predict_without_dropout(block):
            scores |= {"dropout_off_entropy": dropout_off.entropy, "dropout_off_confidence": dropout_off.confidence}
        columns = self.reduce_elements(scores, score_mask, block)
        self._store_predictions(block, parts, score_mask)
        if not self._task.has_tally:
            columns["pred"] = parts.pred
        if not labels:
            return columns

        averaged = Predictions(parts.mean_probs, parts.pred, parts.confidence, parts.predictive_entropy)
        columns |= self._compare_with_labels(block, labels, averaged, dropout_off)
        if self._tally:
            is_counted = labels.is_labelled.view(block.shape) & columns["bald"].isfinite()[:, None]
            label_rows = self._task.get_label_rows(self._elements_shape, block, labels.classes.device)
            is_partial = block.shape[1] < self.num_elements  # then a later block of the sample may still be non-finite
            tally, indices = (
                (self._tally.pending, None) if is_partial else (self._tally, self._get_tally_indices(block))
            )
            tally.add(indices, is_counted, labels.classes, label_rows, averaged, dropout_off, parts.bald)
        return columns

    def _read_labels(self, block: Block, is_present: Tensor | None) -> Labels | None:
        if self._target is None:
            return None
        target = block.select(self._target).flatten(1)
        labels = read_labels(target, self._num_classes, self._task.ignore_index, is_present)
        merge_faults(self._label_faults, {labels.error_message: labels.is_invalid.any()})
        if labels.soft is not None and not self._task.accepts_soft_targets:
            message = "Soft targets need a named `task`: 'multiclass', 'binary', 'multilabel' or 'regression'."
            merge_faults(self.faults, {message: ((labels.soft != labels.soft.round()) & labels.is_labelled).any()})
        return labels

    def _predict_without_dropout(self, block: Block) -> Predictions | None:
        if self._dropout_off is None:
            return None
        outputs = self._flatten_elements(block.select(self._dropout_off))[0]
        probs = heads.to_probabilities(outputs, self._task.head, self._task.temperature, self._class_dim)
        probs = self._move_classes_first(probs)
        confidence, pred = probs.max(0)
        return Predictions(probs, pred, confidence, entropy(probs, 0))

    def _store_predictions(self, block: Block, parts: Decomposition, score_mask: Tensor | None) -> None:
        """Write a block into the maps, with 0 outside ``score_mask``, and store its mean probabilities."""
        scores = {"pred": parts.pred, "aleatoric": parts.expected_entropy, "epistemic": parts.bald}
        for name, output_map in self._maps.items():
            values = scores[name].view(block.shape)
            destination = block.select(output_map.view(-1, self.num_elements))
            destination.copy_(values if score_mask is None else values.where(score_mask, 0))
        probs = self._task.select_probs(parts.mean_probs, self._elements_shape) if self._inputs.keep_probs else None
        if probs is not None:
            self._probs.append(probs.float())

    def _compare_with_labels(
        self, block: Block, labels: Labels, averaged: Predictions, dropout_off: Predictions | None
    ) -> Columns:
        """Return each sample's sums over its labelled elements."""
        log_prob = labels.compute_log_prob(averaged.probs)
        is_correct = labels.is_labelled & (averaged.pred == labels.classes)
        losses = {
            "log_target_prob": log_prob,
            "nll": labels.compute_nll(averaged.probs, log_prob),
            "brier": labels.compute_brier(averaged.probs, log_prob),
        }
        if self._task.has_tally:  # with one element a sample, they follow from the other columns
            losses["entropy_correct"] = averaged.entropy * is_correct
            losses["entropy_incorrect"] = averaged.entropy * ~is_correct
        masks = {"num_labelled": labels.is_labelled, "num_invalid": labels.is_invalid, "num_correct": is_correct}
        if dropout_off:
            losses["dropout_off_nll"] = labels.compute_nll(
                dropout_off.probs, labels.compute_log_prob(dropout_off.probs)
            )
            masks["dropout_off_correct"] = labels.is_labelled & (dropout_off.pred == labels.classes)
        sums = torch.stack(list(losses.values())).where(labels.is_labelled, 0).view(len(losses), *block.shape).sum(-1)
        columns = dict(zip(losses, sums, strict=True))
        if not self._task.has_tally:
            return columns | masks | {"target": labels.classes}
        return columns | {name: mask.view(block.shape).sum(-1) for name, mask in masks.items()}

    def _get_tally_indices(self, block: Block) -> Tensor | None:
        return None if self._inputs.tally_indices is None else self._inputs.tally_indices[block.samples]

    @override
    def merge_blocks(self, partial_columns: Columns, blocks: list[Block]) -> Columns:
        columns = super().merge_blocks(partial_columns, blocks)
        if self._tally:
            self._tally.flush_pending(self._get_tally_indices(blocks[0]), columns["bald"].isfinite())
            unscored = ~compute_score_mask(partial_columns["num_labelled"] > 0, None)
            for output_map, (block, is_unscored) in product(self._maps.values(), zip(blocks, unscored, strict=True)):
                block.select(output_map.view(-1, self.num_elements)).masked_fill_(is_unscored, 0)
        return columns

    @override
    def finish(self) -> BatchScores:
        scores = super().finish()
        if self._probs:
            scores.columns["probs"] = torch.cat(self._probs).view(self.num_samples, -1)
        if "contradicts_head" in scores.columns:
            scores.faults[
                f"The outputs contradict head={self._task.head!r}: they are not probabilities that sum to 1, or their "
                "logarithms. Pass the right `head` ('logits', 'probs' or 'log_probs'), or task='multilabel' for "
                "independent sigmoids."
            ] = scores.columns.pop("contradicts_head").any()
        tally = self._tally.counts if self._tally else None
        return scores._replace(label_faults=self._label_faults, maps=self._maps, tally=tally)
