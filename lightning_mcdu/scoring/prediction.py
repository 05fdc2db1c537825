"""The interface between the ``Evaluator`` and whatever defines a model's predictions and targets."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from lightning_mcdu.data.batches import LabelUse
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.prefix_cache import PrefixActivationCache
from lightning_mcdu.tasks.base import Task

DEFAULT_OUTPUT_NAME = RunInfo.output_name


@dataclass(frozen=True)
class OutputSpec:
    """One named output of a model.

    Attributes:
        task: How the output is scored.
        needs_head_detection: Whether ``task.head`` is a placeholder, to be detected from the producing operation.
        description: What is scored, for ``RunInfo.watched``.
    """

    task: Task
    needs_head_detection: bool
    description: str


@dataclass(frozen=True)
class PreparedBatch:
    """One batch, ready for the passes. Tensors are ``[size, ...]``, and a mapping omits the outputs that have none.

    Attributes:
        adapter: ``adapter.call(inputs)`` returns ``{output name: task.extract_prediction(output)}``. Reuse one
            adapter for all batches, since a new one starts a new ``Sampler``.
        inputs: The argument of ``adapter.call``.
        size: The number of samples.
        targets: The target of each output.
        padding_masks: For tokens, 0 at the positions that do not count.
        dropout_off: What ``adapter.call`` returns with dropout off, if that is already known.
        evaluated_rows: A boolean mask of the samples that reach the step's loss, if it selects some.
        prefix_cache: The activations that ``Sampler.record_prefix`` recorded for this batch.
        layer_embeddings: The embeddings of a ``LayerEmbedder``, if they were recorded with ``dropout_off``.
        owns_inputs: Whether ``inputs`` is a copy, which no dataloader will overwrite.
    """

    adapter: ModelAdapter
    inputs: Any
    size: int
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    padding_masks: Mapping[str, Tensor] = field(default_factory=dict)
    dropout_off: dict[str, Tensor] = field(default_factory=dict)
    evaluated_rows: Tensor | None = None
    prefix_cache: PrefixActivationCache = field(default_factory=dict)
    layer_embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    owns_inputs: bool = False


class PredictionFn(Protocol):
    """Maps a batch to named predictions, targets and masks."""

    @property
    def outputs(self) -> Mapping[str, OutputSpec]:
        """The outputs by name, primary first. They do not change once a batch has been prepared."""

    def prepare(self, batch: Any, size: int | None, label_use: LabelUse, ids: Any) -> PreparedBatch:
        """Split a batch into the model's inputs, the targets and the masks.

        Args:
            batch: A batch on the model's device.
            size: Its number of samples, or ``None`` if it is unknown.
            label_use: Whether the batch has labels ("expected"), may have them ("optional"), or they are "unread".
            ids: What ``id_fn`` returned for the batch, which is neither an input nor a target.
        """


@dataclass(frozen=True)
class CallOptions:
    """How the model must be called to reproduce the user's evaluation.

    Attributes:
        train_mode: The names of the modules that are in train mode during validation.
        precision_context: Returns the context manager to enter around each call.
    """

    train_mode: frozenset[str] = frozenset()
    precision_context: Callable[[], AbstractContextManager[Any]] = nullcontext


def map_adapter_output(adapter: ModelAdapter, function: Callable[[Any], Any]) -> ModelAdapter:
    """Return a copy of ``adapter`` whose ``call`` applies ``function`` to the output."""
    return adapter.copy_with_call(lambda inputs: function(adapter.call(inputs)))
