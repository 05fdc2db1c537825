"""Validate and convert the arguments of ``update``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.metric.state import SAMPLE_DTYPE, SampleMetadata, State, pack_texts

_MAX_PREVIEW_LENGTH = 200


def to_plain_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    """Convert ``value`` to a tensor without gradient or subclass, which would propagate to every score."""
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if device is None or tensor.device == device else to_device(tensor, device)


def read_passes(passes: Any) -> Tensor:
    """Convert ``passes`` to a plain tensor, and check that it is shaped ``[passes, batch, ...]``."""
    outputs = to_plain_tensor(passes)
    if outputs.ndim < 2 or outputs.shape[0] == 0 or 0 in outputs.shape[2:]:
        raise MCDropoutError(f"`preds` must be shaped [passes, batch, ...]; got {list(outputs.shape)}.")
    return outputs


def read_per_sample(name: str, value: Any, outputs: Tensor, move: bool = True) -> Tensor | None:
    """Check that an argument has a row for each sample of ``outputs``, and move it to their device."""
    if value is None:
        return None
    tensor = to_plain_tensor(value, outputs.device if move else None)
    if tensor.shape[:1] != outputs.shape[1:2]:
        raise MCDropoutError(
            f"`preds` must be shaped [passes, batch, ...] and `{name}` [batch, ...]; got {list(outputs.shape)} and "
            f"{list(tensor.shape)}."
        )
    return tensor


def read_dropout_off(value: Any, outputs: Tensor) -> Tensor | None:
    """Check that the prediction without dropout is shaped like one pass of ``outputs``."""
    prediction = read_per_sample("dropout_off", value, outputs)
    if prediction is not None and prediction.shape != outputs.shape[1:]:
        raise MCDropoutError(
            f"`dropout_off` must be shaped like one pass, {list(outputs.shape[1:])}; got {list(prediction.shape)}."
        )
    return prediction


def read_images(value: Any, outputs: Tensor) -> Tensor | None:
    """Check the shape of a batch of images. They stay on their device, since only a few are stored."""
    images = read_per_sample("images", value, outputs, move=False)
    if images is not None and (images.ndim not in (4, 5) or 0 in images.shape[1:]):
        raise MCDropoutError(
            f"`images` must be shaped [batch, channels, (depth,) height, width]; got {list(images.shape)}."
        )
    return images


def check_num_outputs(num_outputs: int, previous_num_outputs: int) -> None:
    """Raise if a batch comes from another model than the previous batches. Before the first, their count is 0."""
    if previous_num_outputs not in (0, num_outputs):
        raise MCDropoutError(
            f"`preds` has {num_outputs} classes, labels or parts of a prediction, but earlier batches had "
            f"{previous_num_outputs}. Call `reset()` between models."
        )


def create_metadata(batch_size: int, index: Any, state: State) -> SampleMetadata:
    """Return the metadata of a batch. Without ``index``, its samples are numbered after those in ``state``."""
    metadata = np.zeros(batch_size, SAMPLE_DTYPE)
    if index is None:
        metadata["index"] = np.arange(batch_size) + state.num_samples
        return metadata
    index = to_plain_tensor(index)
    if not _is_integer_vector(index, batch_size) or ((numbers := index.cpu().numpy()) < 0).any():
        raise MCDropoutError(f"`index` must hold {batch_size} non-negative integers, one for each sample.")
    metadata["index"] = numbers
    metadata["has_index"] = True
    return metadata


def pack_ids_and_previews(
    metadata: SampleMetadata, ids: Any, previews: Sequence[str] | None, truncates_previews: bool
) -> State:
    """Return a state that holds only a batch's ``ids`` and ``previews``, and set their flags in ``metadata``."""
    state = State()
    batch_size = len(metadata)
    if _is_text_sequence(ids, batch_size):
        state.text_ids.append(pack_texts(ids))
        metadata["has_text_id"] = True
    elif ids is not None:
        numbers = None if _contains_text(ids) else to_plain_tensor(ids)
        if numbers is None or not _is_integer_vector(numbers, batch_size):
            raise MCDropoutError(f"`ids` must hold {batch_size} integers or {batch_size} strings, one for each sample.")
        state.number_ids.append(numbers.to(torch.int64, copy=True))
        metadata["has_number_id"] = True
    if previews is not None:
        if not _is_text_sequence(previews, batch_size):
            raise MCDropoutError(f"`previews` must hold {batch_size} strings, one for each sample.")
        state.preview_texts.append(pack_texts(map(_truncate_preview, previews) if truncates_previews else previews))
        metadata["has_preview"] = True
    return state


def _truncate_preview(text: str) -> str:
    return text if len(text) <= _MAX_PREVIEW_LENGTH else text[: _MAX_PREVIEW_LENGTH - 1] + "…"


def _is_integer_vector(values: Tensor, batch_size: int) -> bool:
    return values.shape == (batch_size,) and not (values.is_floating_point() or values.dtype == torch.bool)


def _contains_text(values: Any) -> bool:
    return not isinstance(values, Tensor) and any(isinstance(value, str) for value in values)


def _is_text_sequence(values: Any, batch_size: int) -> bool:
    is_sequence = isinstance(values, list | tuple | np.ndarray) and len(values) == batch_size
    return is_sequence and all(isinstance(value, str) for value in values)
