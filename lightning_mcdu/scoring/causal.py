"""Detection and shifting of the labels of a causal language model, whose position t predicts token t + 1."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.batch_tree import KeyPath, map_leaves, select_rows, walk_tree
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.scoring.prediction import map_adapter_output
from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.classification import Tokens

_RELATIVE_TOLERANCE = 1e-3  # a change below this fraction of a token's largest effect is rounding error


def is_unshifted_causal_target(adapter: ModelAdapter, inputs: Any, labels: Tensor, name: str, task: Task) -> bool:
    """Return whether ``labels`` repeat an input of a model whose output ``name`` sees no later tokens.

    Args:
        adapter: Computes the outputs by name, each ``[samples, length, vocabulary]``.
        inputs: The argument of ``adapter.call``.
        labels: ``[samples, length]``, with ``task.ignore_index`` where there is no label.
        name: The output that ``labels`` belong to.
        task: The task of that output.
    """
    if not isinstance(task, Tokens) or labels.ndim != 2 or labels.is_floating_point():
        return False
    is_labelled = labels != task.ignore_index
    token_paths = {path for path, leaf, _ in walk_tree(inputs) if _repeats_labels(leaf, labels, is_labelled)}
    row = int(is_labelled.sum(1).argmax())
    positions = is_labelled[row].nonzero()[:, 0].tolist()
    if not token_paths or len(positions) < 2:
        return False
    position = positions[(len(positions) - 1) // 2]

    def replace_token(path: KeyPath, leaf: Any) -> Any:
        if path in token_paths:
            leaf[0, position] = abs(leaf[0, position] - 1)
        return leaf

    original = select_rows(inputs, len(labels), [row])
    edited = map_leaves(select_rows(inputs, len(labels), [row]), replace_token)
    selected = map_adapter_output(adapter, lambda outputs: outputs[name])
    before, after = (selected.trace(each, NoiseConfig()).output[0].float() for each in (original, edited))
    if before.ndim != 2 or len(before) != labels.shape[1]:
        return False
    change = (after - before).nan_to_num(0, 0, 0).abs().amax(1)
    tolerance = _RELATIVE_TOLERANCE * change.max()
    # An output that does not depend on its own token has already been shifted, as by `forward_fn`.
    is_changed = change > tolerance
    return bool(is_changed[position] and is_changed[position + 1 :].any() and not is_changed[:position].any())


def _repeats_labels(leaf: Any, labels: Tensor, is_labelled: Tensor) -> bool:
    is_comparable = isinstance(leaf, Tensor) and leaf.shape == labels.shape and not leaf.is_floating_point()
    return is_comparable and torch.equal(leaf[is_labelled].long(), labels[is_labelled].long())


def shift_labels(labels: Tensor, ignore_index: int) -> Tensor:
    """Return the next token's label at each position of ``[samples, length]``."""
    return functional.pad(labels[:, 1:].long(), (0, 1), value=ignore_index)


def shift_padding_mask(mask: Tensor) -> Tensor:
    """Return the mask ``[samples, length]`` of the positions where neither the token nor the next one is padding."""
    return mask * functional.pad(mask[:, 1:], (0, 1))
