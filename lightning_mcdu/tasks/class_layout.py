"""The interface through which ``ClassScorer`` reads the outputs of a classification task."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.scorer import Block, ScorerInputs


class ClassLayout(Task):
    """The axes of a classification task's outputs. ``shape`` is always that of the elements: ``[samples, ...]``."""

    shape_description: ClassVar[str]  # the valid shapes of one pass, for error messages
    accepts_soft_targets: ClassVar[bool] = True
    has_labels: ClassVar[bool] = False  # whether axis 1 of `shape` holds independent binary labels

    @abstractmethod
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        """View ``[passes, samples, ...]`` as ``[passes, classes, samples, ...]``. One class means a binary head."""

    def count_outputs(self, pass_shape: torch.Size) -> int:
        """Return the number of classes or labels in one pass shaped ``[classes, samples, ...]``."""
        return max(pass_shape[0], 2)

    def get_padding_mask(self, shape: torch.Size, inputs: ScorerInputs) -> Tensor | None:
        """Return ``[samples, elements]``, 0 at padding, or ``None`` if there is no padding."""
        return None

    def should_keep_maps(self, shape: torch.Size, inputs: ScorerInputs) -> bool:
        """Return whether to keep the scores of each element."""
        return len(shape) > 2 and (inputs.keep_maps or inputs.keep_image_maps)

    def select_probs(self, mean_probs: Tensor, shape: torch.Size) -> Tensor | None:
        """Select the column ``probs`` from ``mean_probs``, ``[classes, elements]``; ``None`` if it is too large."""
        return None

    def get_label_rows(self, shape: torch.Size, block: Block, device: torch.device) -> Tensor | None:
        """Return the label that each element of ``block`` belongs to; ``None`` unless ``has_labels``."""
        if not self.has_labels:
            return None
        elements = torch.arange(block.elements.start, block.elements.stop, device=device)
        return (elements // shape[2:].numel()).repeat(block.shape[0])
