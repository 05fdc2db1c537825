"""The consumer that picks samples of a pool by an acquisition rule, weighing all outputs of the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from lightning_mcdu.active import Round
from lightning_mcdu.active.collector import find_first_rows
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import get_epistemic_key
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.rng import seed_rngs
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, Requirements, SampleBlock
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.classification import Tokens

_RULE_COLUMNS = ("bald", "epistemic_variance", "predictive_entropy", "flip_rate", "margin")
_MIN_CLASSIFICATION_SCALE = 1e-6  # a mean score below this is rounding error, which must not be scaled up
_MAX_JOINT_CLASS_COUNT = 4096


class AcquisitionConsumer(BatchConsumer):
    """Collects what the acquisition rule needs of each batch, and sets the result's ``picks``.

    Args:
        task: The task of the primary output, which determines the default rule.
        validation_probs: For EPIG, ``[passes, samples, classes]`` of validation inputs.

    Attributes:
        has_embeddings: False once the pool or the labelled samples have lacked embeddings that the rule needs.
    """

    def __init__(self, settings: Settings, task: Task, round: Round, validation_probs: Tensor | None) -> None:
        self._settings = settings
        self._task = task
        self._round = round
        self._rule = settings.find_rule(task)
        self._collector = self._rule.create_collector(validation_probs)
        self.requirements = Requirements(passes=self._rule.needs.passes, embeddings=self._rule.needs.embeddings)
        self.has_embeddings = True
        self._token_counts: list[tuple[Tensor, Tensor]] = []  # the index and the count of each block

    @override
    def update(self, block: SampleBlock) -> None:
        mask = block.padding_masks.get(next(iter(block.tasks)))
        if mask is not None and isinstance(self._task, Tokens):
            self._token_counts.append((block.index, (mask != 0).reshape(len(mask), -1).sum(1)))
        if self.requirements.embeddings and block.embeddings is None:
            if self.has_embeddings:
                self._settings.find_rule(self._task, has_embeddings=False)  # raises if the user named the rule
            self.has_embeddings = False
        elif self._collector:
            probs = compute_joint_probabilities(block) if self.requirements.passes else None
            self._collector.add(block.index, probs, block.embeddings)

    def add_labelled(self, embeddings: Tensor, index: Tensor) -> None:
        """Record the embeddings ``[samples, features]`` of labelled samples."""
        assert self._collector
        self._collector.add_labelled(embeddings, index)

    def compute_priority(self, columns: Mapping[str, Tensor]) -> Tensor:
        """Return the rule's priority of each sample in ``columns``."""
        return self._rule.compute_priority(columns, self._round)

    @override
    def compute(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        local_collector = self._collector.finalize() if self._collector and not context.is_duplicate else None
        local_counts = [] if context.is_duplicate else [(index, count.cpu()) for index, count in self._token_counts]
        gathered = context.ranks.gather((local_collector, self.has_embeddings, local_counts))
        collectors = [collector for collector, _, _ in gathered if collector]
        rule = self._settings.find_rule(self._task, all(has_embeddings for _, has_embeddings, _ in gathered))
        for collector in collectors:
            collector.renumber(context.renumber)
        columns = result.columns
        if not callable(self._settings.acquisition):  # a user's function reads `result.outputs` itself
            columns = combine_output_columns([output.columns for output in result.outputs.values()])
            if token_counts := [block for _, _, blocks in gathered for block in blocks]:
                index, counts = map(torch.cat, zip(*token_counts, strict=True))
                rows, has_mask = find_first_rows(context.renumber(index), result.index)
                columns = {**columns, "token_count": counts[rows].where(has_mask, counts.max())}
        if result.info.adaptive:  # scores from fewer passes are too noisy to rank by
            is_finalist = result.passes == result.info.num_passes
            columns = {name: column[is_finalist] for name, column in columns.items()}
        with seed_rngs(self._round.key):  # a user's function may draw random numbers, which all ranks must share
            picks = rule.pick(replace(result, columns=columns), self._settings.pick_count, self._round, collectors)
        rule_name = rule.adapt_to_model(result.stochastic).name

        def set_picks(output: UncertaintyResult) -> UncertaintyResult:
            own_picks = picks[torch.isin(picks, output.index)]
            return replace(output, picks=own_picks, info=replace(output.info, acquisition=rule_name))

        secondary_outputs = {name: set_picks(output) for name, output in result.secondary_outputs.items()}
        return replace(set_picks(result), secondary_outputs=secondary_outputs)


def combine_output_columns(outputs: Sequence[Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
    """Return the first output's columns, with each score that rules read combined over all ``outputs``.

    Each output's score is divided by its mean over the samples, so that its unit does not matter. The sum over the
    outputs is rescaled to [0, 1]. An output that lacks a score contributes its epistemic score instead.
    """
    primary = outputs[0]
    index = primary["index"]
    if len(outputs) == 1 or not len(index):
        return primary
    combined = dict(primary)
    for name in filter(primary.__contains__, _RULE_COLUMNS):
        total = torch.zeros(len(index), dtype=torch.float64)
        for columns in outputs:
            is_shared = torch.isin(columns["index"], index)  # outputs may leave out different non-finite samples
            rows = torch.searchsorted(index, columns["index"][is_shared])
            total[rows] += _compute_relative_uncertainty(columns, name)[is_shared]
        uncertainty = total / (float(total.max()) or 1.0)
        combined[name] = 1 - uncertainty if name == "margin" else uncertainty
    return combined


def _compute_relative_uncertainty(columns: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in columns:
        name = get_epistemic_key(columns)
    scores = columns[name].double()
    uncertainty = (1 - scores if name == "margin" else scores).nan_to_num(0, 0, 0)
    min_scale = math.ulp(0.0) if name == "epistemic_variance" else _MIN_CLASSIFICATION_SCALE
    return uncertainty / uncertainty.mean().clamp_min(min_scale)


def compute_joint_probabilities(block: SampleBlock) -> Tensor:
    """Return ``[passes, samples, combinations]``, the distribution of the classes of all outputs in each pass."""
    joint, *others = (block.tasks[name].compute_probabilities(passes) for name, passes in block.passes.items())
    for probs in others:
        if joint.shape[2] * probs.shape[2] > _MAX_JOINT_CLASS_COUNT:
            raise MCDropoutError(
                f"The outputs {list(block.passes)} have more than {_MAX_JOINT_CLASS_COUNT} combinations of classes, "
                "which is too many for 'batch_bald' and 'epig'. Use acquisition='margin_bald'."
            )
        joint = (joint[..., None] * probs[..., None, :]).flatten(2)
    return joint
