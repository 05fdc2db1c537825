"""Extract the inputs, target, ids and previews of a batch, by convention or with the user's functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import count_samples, get_leaves, get_tensors, is_text_list
from lightning_mcdu.data.internals import get_uncompiled_module
from lightning_mcdu.errors import MCDropoutError, describe_error

FORWARD_FN_HINT = "Pass `forward_fn=lambda model, batch: ...`, which returns the predictions for a batch"

_MIN_IMAGE_SIDE = 4

LabelUse = Literal["expected", "optional", "unread"]  # for validation data, a probe and a pool, respectively


class AmbiguousBatchError(MCDropoutError):
    """The layout of a batch does not determine the arguments of ``forward``."""


def describe_batch(batch: Any) -> str:
    """Describe the structure of ``batch`` for an error message."""
    if isinstance(batch, Mapping):
        return f"a mapping with the keys {list(batch)}"
    if isinstance(batch, tuple | list):
        return f"a sequence of {len(batch)} items ({', '.join(type(item).__name__ for item in batch[:8])})"
    return f"a tensor shaped {list(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"


def describe_failure(name: str, batch: Any, error: Exception) -> str:
    """Return the message for an ``error`` that the user's function, passed as ``name``, raised on ``batch``."""
    parameters = "model, batch" if name == "forward_fn" else "batch"
    return (
        f"`{name}` failed on a batch that is {describe_batch(batch)} ({describe_error(error)}). It "
        f"is called as `{name}({parameters})`, with the batches of every set."
    )


def call_user_fn(name: str, function: Callable[[Any], Any] | None, batch: Any, optional: bool) -> Any:
    """Return ``function(batch)``, or ``None`` if there is no function or ``batch`` lacks an ``optional`` value."""
    if function is None or (optional and isinstance(batch, Tensor)):
        return None
    try:
        return function(batch)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        if optional and isinstance(error, LookupError):
            return None
        raise MCDropoutError(describe_failure(name, batch, error)) from error


def call_module(module: nn.Module, arguments: Mapping[Any, Any]) -> Any:
    """Call ``module``. Integer keys of ``arguments`` are positional arguments, and string keys are keywords."""
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return module(*(arguments[index] for index in range(len(arguments) - len(keywords))), **keywords)


@dataclass
class BatchReader:
    """Splits batches into the arguments of ``model.forward`` and the target."""

    model: nn.Module
    target_keys: tuple[str, ...]
    target_fn: Callable[[Any], Any] | None = None
    _label_keys: set[str] = field(default_factory=set)  # keys that `target_fn` read; a pool's batches may have them too

    def split(self, batch: Any, labels: LabelUse, ids: Any = None) -> tuple[Any, Tensor | None]:
        """Return the inputs of ``batch``, or ``None`` if they are ambiguous, and its target."""
        target = None if labels == "unread" else call_user_fn("target_fn", self.target_fn, batch, labels == "optional")
        inputs, conventional_target = self._split_by_convention(batch, target, ids)
        if labels != "unread" and not self.target_fn and isinstance(conventional_target, Tensor):
            target = conventional_target
        return inputs, None if target is None else torch.as_tensor(target)

    def count(self, batch: Any, target: Tensor | None, inputs: Any) -> int:
        """Return the number of samples in a batch of a stream."""
        if not (size := count_samples(target) or count_samples(inputs)):
            raise MCDropoutError(
                f"Cannot count the samples in {describe_batch(batch)}. Pass a `Dataset` or `target_fn`."
            )
        return size

    def get_padding_mask(self, batch: Any) -> Tensor | None:
        """Return the ``[batch, length]`` mask of the predicted tokens: the decoder's, if the model has one."""
        inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
        if not isinstance(inputs, Mapping) or "attention_mask" not in inputs:
            return None
        has_decoder = self._has_decoder or any(str(key).startswith("decoder_") for key in inputs)
        mask = inputs.get("decoder_attention_mask" if has_decoder else "attention_mask")
        return mask if isinstance(mask, Tensor) else None

    @cached_property
    def _has_decoder(self) -> bool:
        return any(
            isinstance(module, nn.TransformerDecoder)
            or getattr(vars(module).get("config"), "is_encoder_decoder", False)
            for module in self.model.modules()
        )

    def _split_by_convention(self, batch: Any, target: Any, ids: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            if target is not None:
                self._label_keys.update(key for key, value in batch.items() if value is target)
            target_key = next((key for key in self.target_keys if key in batch), None)
            inputs = {key: value for key, value in batch.items() if key != target_key and key not in self._label_keys}
            return inputs, batch.get(target_key)
        if not isinstance(batch, tuple | list) or not batch or is_text_list(batch):
            return batch, None
        # File names and ids may follow the target.
        candidates = [item for item in batch[1:] if item is not ids and not is_text_list(item)]
        if len(candidates) > 1 and self.target_fn and len(self._forward_parameters[1]) == 1:
            return batch[0], None  # the targets of several outputs, since `forward` takes no second input
        if len(candidates) > 1:
            return None, None
        return batch[0], candidates[0] if candidates else None

    def bind_arguments(self, inputs: Any, batch: Any, ids: Any) -> dict[Any, Any]:
        """Bind the ``inputs`` that ``split`` returned to the parameters of ``forward``, for ``call_module``."""
        if inputs is None or not isinstance(batch, Tensor | Mapping | tuple | list):
            raise AmbiguousBatchError(
                f"Cannot tell the model's inputs in {describe_batch(batch)}; expected a tensor, (inputs, target) or a "
                f"mapping. {FORWARD_FN_HINT}, and `target_fn=lambda batch: ...`, which returns its labels."
            )
        if not isinstance(inputs, Mapping):
            is_sequence = type(inputs) in (tuple, list) and not is_text_list(inputs)
            return dict(enumerate(inputs)) if is_sequence and len(self._forward_parameters[0]) != 1 else {0: inputs}
        required, names, has_kwargs = self._forward_parameters
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value is not ids}
        if len(tensors) == 1 and (required or not (has_kwargs or tensors.keys() <= set(names))):
            return dict(enumerate(tensors.values()))
        matched = {key: value for key, value in inputs.items() if key in names or (has_kwargs and key in tensors)}
        if matched and matched.keys() >= set(required):
            return matched
        if required == ["batch"] or (len(required) == 1 and not isinstance(batch, Mapping)):
            return {0: inputs}
        raise AmbiguousBatchError(
            f"Cannot match {describe_batch(batch)} to the parameters of `forward`, {names}. {FORWARD_FN_HINT}, and "
            f"`target_fn` if its labels are under none of {list(self.target_keys)}."
        )

    @cached_property
    def _forward_parameters(self) -> tuple[list[str], list[str], bool]:
        """The names of the required parameters, the names of all, and whether ``forward`` takes ``**kwargs``."""
        forward = get_uncompiled_module(self.model).forward
        if (schema := getattr(forward, "schema", None)) is not None:  # TorchScript
            required = [argument.name for argument in schema.arguments[1:] if not argument.has_default_value()]
            return required, [argument.name for argument in schema.arguments[1:]], False
        parameters = inspect.signature(forward, annotation_format=Format.STRING).parameters.values()
        named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        required = [item.name for item in named if item.default is item.empty]
        return required, [item.name for item in named], any(item.kind is item.VAR_KEYWORD for item in parameters)


def read_previews(previews: Any, batch: Any, ids: Any, size: int) -> list[str] | None:
    """Validate the output of ``preview_fn``. Without one, return the longest text column of ``batch`` but ``ids``."""
    if previews is None:
        texts = [leaf for leaf in get_leaves(batch) if is_text_list(leaf) and len(leaf) == size and leaf is not ids]
        return list(max(texts, key=lambda leaf: sum(map(len, leaf)))) if texts else None
    if isinstance(previews, str) or not hasattr(previews, "__len__") or len(previews) != size:
        raise MCDropoutError(
            f"`preview_fn` must return a text for each of a batch's {size} samples; got {previews!r:.80}."
        )
    return list(map(str, previews))


def find_images(inputs: Any, size: int) -> Tensor | None:
    """Return the first tensor of ``inputs`` that is shaped like ``size`` images or volumes. Floats are preferred."""
    candidates = (leaf for leaf in get_tensors(inputs) if leaf.ndim in (4, 5) and len(leaf) == size)
    images = [leaf for leaf in candidates if min(leaf.shape[-2:]) >= _MIN_IMAGE_SIDE and not leaf.is_complex()]
    return max(images, key=Tensor.is_floating_point, default=None)


def read_ids(ids: Any, size: int) -> Tensor | list[str]:
    """Validate the output of ``id_fn``. Return integers as a tensor, on their device, and other ids as strings."""
    if isinstance(ids, str) or not hasattr(ids, "__len__") or getattr(ids, "ndim", 1) != 1 or len(ids) != size:
        raise MCDropoutError(f"`id_fn` must return one id for each of a batch's {size} samples; got {ids!r:.80}.")
    if isinstance(ids, Tensor) and not ids.is_floating_point():
        return ids.to(torch.long, copy=True)
    values = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else list(ids)
    if all(isinstance(value, int | np.integer) and -(2**63) <= value < 2**63 for value in values):
        return torch.tensor(values, dtype=torch.long, device="cpu")
    return list(map(str, values))
