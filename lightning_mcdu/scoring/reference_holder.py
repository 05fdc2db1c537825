"""The reference for ``novelty`` and ``error_prob``, with the identity of the model that it was fitted for."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_mcdu.batch_tree import is_plain_tensor
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import RunInfo
from lightning_mcdu.rng import compute_hash
from lightning_mcdu.sampling.internals import get_buffers
from lightning_mcdu.sampling.layer_embeddings import EmbeddedLayer
from lightning_mcdu.sampling.sharded.checks import get_stored_parameters
from lightning_mcdu.sampling.sharded.internals import get_local_tensor
from lightning_mcdu.scoring.settings import Settings

_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED_VALUE_COUNT = 16


def compute_model_key(model: nn.Module, settings: Settings) -> int:
    """Hash every weight, and the settings that change the confidences. The key is the same on any device.

    Buffers count if they are saved by a module without children, as running statistics are. Others are often counters.
    Of a sharded model, the key covers this rank's shards.
    """
    tensors = list(map(get_local_tensor, get_stored_parameters(model)))
    if any(weight.requires_grad and not is_plain_tensor(weight.data) for weight in tensors if not is_lazy(weight)):
        raise MCDropoutError("A trainable weight is sparse or of a tensor subclass, so its changes cannot be detected.")
    for module in model.modules():
        if any(each is not None for each in get_buffers(module).values()) and next(module.children(), None) is None:
            tensors += [value for value in module.state_dict().values() if isinstance(value, Tensor)]
    digests = []
    for tensor in map(Tensor.detach, (each for each in tensors if not is_lazy(each))):
        if is_plain_tensor(tensor) and not (tensor.is_meta or tensor.is_quantized):
            bits = tensor.reshape(-1).view(_INTEGER_TYPES[min(tensor.element_size(), 8)])
            # A wrapping integer sum is exact, and detects a change anywhere. The sample detects a permutation.
            digests += [bits.sum(0, keepdim=True, dtype=bits.dtype), bits[:: len(bits) // _SAMPLED_VALUE_COUNT + 1]]
    parts = groupby(digests, attrgetter("device"))  # each part waits for its device once
    values = (value for _, part in parts for value in torch.cat(list(part)).tolist())
    digest_values = [list(islice(values, len(digest))) for digest in digests]
    return compute_hash(digest_values, float(settings.temperature), settings.add_dropout or None)


class OutputReference(NamedTuple):
    """The reference for one output of a model."""

    task: str
    num_classes: int | None
    tensors: Mapping[str, Tensor]  # from `fit_reference`; empty if it could not be fitted
    absence_reason: str  # why a score is absent, if one is

    def fits_output(self, info: RunInfo) -> bool:
        """Return whether a result with ``info`` can be of the same output."""
        return (self.task, self.num_classes) == (info.task, info.num_classes)


@dataclass(frozen=True)
class ModelReference:
    """The references that were fitted on one validation set, for scoring other sets.

    Attributes:
        model_key: From ``compute_model_key``.
        layers: The source of the embeddings.
        outputs: By name.
    """

    model_key: int
    layers: tuple[EmbeddedLayer, ...]
    outputs: Mapping[str, OutputReference]


class ReferenceHolder:
    """The latest reference, which the datasets of one callback or one call share.

    Attributes:
        reference: ``None`` before the first validation.
    """

    def __init__(self) -> None:
        self.reference: ModelReference | None = None

    def state_dict(self) -> dict[str, Any] | None:
        """Return the reference as tensors and built-in types, which ``torch.load(weights_only=True)`` accepts."""
        if self.reference is None:
            return None
        return {
            "model_key": self.reference.model_key,
            "layers": [layer._asdict() for layer in self.reference.layers],
            "outputs": {name: output._asdict() for name, output in self.reference.outputs.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Restore the result of ``state_dict``. ``None`` keeps the current reference, whose key guards its use."""
        if state is None:
            return
        outputs = {}
        for name, output in state["outputs"].items():
            tensors = {key: tensor.cpu() for key, tensor in output["tensors"].items()}
            outputs[name] = OutputReference(**output | {"tensors": tensors})
        layers = tuple(EmbeddedLayer(**layer) for layer in state["layers"])
        self.reference = ModelReference(state["model_key"], layers, outputs)
