"""The targets and the padding masks of a step's outputs, where the user's keywords or a pool's batches differ."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.data.batches import BatchReader, LabelUse, call_user_fn
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.scoring.prediction import OutputSpec
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks.classification import Tokens
from lightning_mcdu.trainer.step.arrangement import ArrangedOutput
from lightning_mcdu.trainer.step.outputs import Output


class _LabelledTokens:
    """What a labelled batch shows of the token ids that count: not special tokens and padding, or only a mask token.

    Args:
        inputs: The model's inputs for that batch, by name.
        is_labelled: ``[samples, positions]``.
    """

    def __init__(self, inputs: Mapping[str, Any], is_labelled: Tensor) -> None:
        self._rules: dict[str, tuple[Tensor, bool]] = {}  # token ids, and whether they are the ones that count
        for name, tokens in inputs.items():
            is_ids = isinstance(tokens, Tensor) and tokens.dtype in (torch.int32, torch.int64)
            if not is_ids or tokens.shape != is_labelled.shape:
                continue
            labelled_ids = _find_exclusive_ids(tokens, is_labelled)
            is_exhaustive = torch.isin(tokens, labelled_ids).equal(is_labelled)
            if is_exhaustive and 2 * len(labelled_ids) < len(tokens[~is_labelled].unique()):
                self._rules[name] = labelled_ids, True
            else:
                self._rules[name] = _find_exclusive_ids(tokens, ~is_labelled), False

    def mask_tokens(self, inputs: Mapping[str, Any], mask: Tensor | None) -> Tensor | None:
        """Return ``mask``, which is ``[samples, positions]`` if it is given, without the ids that do not count."""
        for name, (ids, is_included) in self._rules.items():
            is_kept = torch.isin(inputs[name], ids, invert=not is_included)
            if is_included:  # a sample without a mask token is scored at all positions
                is_kept |= ~is_kept.any(1, keepdim=True)
            mask = is_kept if mask is None else is_kept & (mask != 0)
        return mask


def _find_exclusive_ids(tokens: Tensor, mask: Tensor) -> Tensor:
    """Return the ids that occur only under ``mask``, and too often for that to be chance."""
    ids, counts = tokens[mask].unique(return_counts=True)
    is_frequent = (mask.float().mean() ** counts < 0.01) | (counts >= max(2, len(tokens)))
    exclusive_ids: Tensor = ids[is_frequent & ~torch.isin(ids, tokens[~mask])]
    return exclusive_ids


class TargetReader:
    """Serves the batches of all datasets in one evaluation. The first with labels shows the special tokens."""

    def __init__(
        self, model: nn.Module, settings: Settings, specs: Mapping[str, OutputSpec], is_time_first: bool
    ) -> None:
        self._reader = BatchReader(model, ())
        self._settings = settings
        self._specs = specs
        self._is_time_first = is_time_first
        self._labelled_tokens: dict[str, Callable[[], _LabelledTokens]] = {}

    def read_targets(
        self, batch: Any, label_use: LabelUse, outputs: Mapping[str, Output], arranged: Mapping[str, ArrangedOutput]
    ) -> dict[str, Tensor]:
        """Return what ``target_fn`` gives or else the step's targets, by output name."""
        if self._settings.target_fn and label_use != "unread":
            return self._call_target_fn(batch, label_use)
        targets = {}
        for name, output in outputs.items():
            if (target := arranged[name].target) is None:
                continue
            ignore_index = self._specs[name].task.ignore_index
            if self._settings.ignore_index is None and output.ignore_index not in (None, ignore_index):
                target = target.where(target != output.ignore_index, ignore_index)
            targets[name] = target
        return targets

    def _call_target_fn(self, batch: Any, label_use: LabelUse) -> dict[str, Tensor]:
        target = call_user_fn("target_fn", self._settings.target_fn, batch, label_use == "optional")
        targets = target if isinstance(target, Mapping) else {next(iter(self._specs)): target}
        if unknown := [name for name in targets if name not in self._specs]:
            raise MCDropoutError(
                f"`target_fn` names the outputs {unknown}, but those of the step are {list(self._specs)}."
            )
        return {name: torch.as_tensor(labels) for name, labels in targets.items() if labels is not None}

    def find_labelled(self, name: str, target: Tensor) -> Tensor:
        """Return which elements of the target of the output ``name`` are labels."""
        return (target != self._specs[name].task.ignore_index) & ~target.isnan()

    def find_padding_mask(
        self, name: str, batch: Any, inputs: Mapping[str, Any], target: Tensor | None
    ) -> Tensor | None:
        """Return the token positions that count, ``[samples, positions]``, unless the step's own target tells."""
        if not isinstance(self._specs[name].task, Tokens):
            return None
        if target is not None and not self._settings.target_fn:
            if name not in self._labelled_tokens:
                is_labelled = self.find_labelled(name, target).reshape(*target.shape[:2], -1).any(2)
                self._labelled_tokens[name] = cache(partial(_LabelledTokens, inputs, is_labelled))
            return None
        mask = self._reader.get_padding_mask(batch)
        if mask is not None and self._is_time_first:
            mask = mask.T
        get_tokens = self._labelled_tokens.get(name)
        return get_tokens().mask_tokens(inputs, mask) if get_tokens else mask
