"""The interface of everything that the ``Evaluator`` feeds with a dataset's passes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, override

import torch
from torch import Tensor

from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.tasks.base import Task


class Requirements(NamedTuple):
    """The fields of a ``SampleBlock`` that are computed only if a consumer declares them."""

    passes: bool = False
    embeddings: bool = False
    dropout_off: bool = False


@dataclass(slots=True, eq=False)
class SampleBlock:
    """Some samples of one batch. Tensors are ``[samples, ...]``, and mappings are keyed by output name.

    Attributes:
        tasks: The task of each output, primary first, with its head detected.
        index: The index of each sample, on the CPU. See ``MergeContext.renumber``.
        ids: The name of each sample, if it has one.
        previews: The text of each sample, if it has one.
        images: The model's input, if it is a batch of images.
        targets: Omits the outputs without a target.
        padding_masks: Omits the outputs without a mask.
        dropout_off: The predictions without noise, if required.
        embeddings: ``[samples, features]``, the input of the last layer, if required and the model has one.
        layer_embeddings: ``[samples, features]`` by layer name, if the runner has a ``LayerEmbedder`` that works.
        passes: ``[passes, samples, ...]``, if required. Empty in ``add_chunk``.
    """

    tasks: Mapping[str, Task]
    index: Tensor
    ids: Tensor | list[str] | None
    previews: list[str] | None
    images: Tensor | None
    targets: Mapping[str, Tensor]
    padding_masks: Mapping[str, Tensor]
    dropout_off: Mapping[str, Tensor]
    embeddings: Tensor | None
    layer_embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    passes: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class MergeContext:
    """What a consumer needs to merge its state with that of the other ranks.

    Attributes:
        ranks: The ranks that evaluated the dataset.
        is_duplicate: Whether this rank saw the same stream as rank 0, so that its state must be discarded.
        provisional_index: The sorted index of all samples, also unreadable ones, if the result numbers them from 0.
    """

    ranks: Ranks
    is_duplicate: bool
    provisional_index: Tensor | None

    def renumber(self, index: Tensor) -> Tensor:
        """Convert values of ``SampleBlock.index`` to those of the result."""
        return index if self.provisional_index is None else torch.searchsorted(self.provisional_index, index.cpu())


class BatchConsumer:
    """Accumulates something over one rank's samples. Override the methods that you need.

    Attributes:
        requirements: The optional fields of ``SampleBlock`` that this consumer reads.
    """

    requirements = Requirements()

    def add_chunk(self, block: SampleBlock, chunk: Mapping[str, Tensor]) -> None:
        """Process some passes ``[some passes, samples, ...]`` of each output. Keep no reference to ``chunk``."""

    def update(self, block: SampleBlock) -> None:
        """Process a block after its last chunk. This must not wait for another rank."""

    def compute(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        """Return ``result`` with this consumer's additions. All ranks call this, also those that had no samples."""
        return result


class PassCollector(BatchConsumer):
    """Keeps all passes of all samples.

    Args:
        device: Where to keep them. ``None``: where they were computed.
        max_bytes: The size above which ``update`` raises.

    Attributes:
        blocks: With ``tasks``, ``index``, ``targets``, ``padding_masks`` and ``passes``.
    """

    requirements = Requirements(passes=True)

    def __init__(self, device: str | None = None, max_bytes: float = math.inf) -> None:
        self.blocks: list[SampleBlock] = []
        self._device = device
        self._max_bytes = max_bytes
        self._byte_count = 0

    @override
    def update(self, block: SampleBlock) -> None:
        self._byte_count += sum(passes.nbytes for passes in block.passes.values())
        if self._byte_count > self._max_bytes:
            raise MCDropoutError(
                f"The outputs of the passes exceed {self._max_bytes / 2**30:g} GB. Pass `max_samples`, or fewer "
                "`num_passes`."
            )
        moved = {name: self._move(getattr(block, name)) for name in ("targets", "padding_masks", "passes")}
        self.blocks.append(replace(block, images=None, dropout_off={}, **moved))  # type: ignore[arg-type]

    def _move(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}
