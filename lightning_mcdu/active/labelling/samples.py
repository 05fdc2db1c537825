"""Read the parts of a dataset's samples that matter for labelling: their texts and their placeholder labels."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_mcdu.active.labelling.schemas import Schema
from lightning_mcdu.batch_tree import get_leaves, is_text_list
from lightning_mcdu.data.loading import read_isolated_samples
from lightning_mcdu.tasks.base import Task

_TRIAL_SAMPLE_COUNT = 32
_PLACEHOLDER_VALUES = (0, -1, -100)


@dataclass(eq=False, repr=False)
class LabelledDataset(Dataset[Any]):
    """Appends the target to each sample, as a tuple's last item or a mapping's "label", and fills its placeholders."""

    dataset: Dataset[Any]
    targets: Tensor  # in shared memory, so that a loader's persistent workers see corrections
    schema: Schema
    placeholder_keys: Sequence[Any]

    def __getitem__(self, index: int) -> Any:
        sample = self.dataset[index]
        target = self.schema.read_target(self.targets[index])
        if not isinstance(sample, Mapping | tuple):
            return sample, target
        items = dict(sample if isinstance(sample, Mapping) else enumerate(sample))
        for key in self.placeholder_keys:
            items[key] = _cast_like(target, items.get(key))
        return {**items, "label": target} if isinstance(sample, Mapping) else (*items.values(), target)

    def __len__(self) -> int:
        return len(self.targets)


def _cast_like(target: Any, placeholder: Any) -> Any:
    """Give ``target`` the shape and floating-point type of ``placeholder``, which the training step expects."""
    if not isinstance(placeholder, Tensor | np.ndarray):
        return target
    template = torch.as_tensor(placeholder)
    tensor = torch.as_tensor(target, dtype=template.dtype if template.is_floating_point() else None)
    return tensor.reshape(template.shape) if tensor.numel() == template.numel() else tensor


def find_placeholder_keys(dataset: Dataset[Any], size: int, schema: Schema) -> list[Any]:
    """Return the positions or keys at which the samples hold a placeholder label. Warn of items that may be one."""
    target_size = schema.allocate_targets(1).numel()

    def resembles_label(key: Any, value: Any) -> bool:
        tensor = _convert_to_tensor(value)
        if tensor is not None and tensor.numel() not in (1, target_size) and key not in Task.target_keys:
            return False  # an input that may be all zeros, such as a text's token types
        return _is_placeholder(value) or (tensor is not None and schema.resembles_target(tensor))

    keys: list[Any] | None = None
    trial_items = []
    indices = np.unique(np.linspace(0, size - 1, min(size, _TRIAL_SAMPLE_COUNT), dtype=int)).tolist()
    for trial_indices in (indices[:1], indices[1:]):  # most datasets are ruled out by one sample
        for sample in read_isolated_samples(dataset, trial_indices):
            if sample is not None:
                items = _get_side_items(sample)
                keys = [key for key in keys or items if key in items and resembles_label(key, items[key])]
                if not keys:
                    return []
                trial_items.append(items)
    if not keys:
        return []
    constant_keys = [key for key in keys if all(_is_placeholder(items[key]) for items in trial_items)]
    if isinstance(keys[0], str):  # the keys that a batch's labels are read from, whatever they hold
        label_keys = [key for key in keys if key in Task.target_keys]
        doubtful_keys = [] if label_keys else constant_keys
    else:
        label_keys = constant_keys if len(constant_keys) == 1 else []
        doubtful_keys = [] if label_keys else keys
    if doubtful_keys:
        warnings.warn(
            f"The items {doubtful_keys} of the samples of `dataset` look like labels, and `project.labelled` leaves "
            "them unchanged. Train on the project's label: `batch[-1]` of a tuple, or `batch['label']` of a mapping.",
            stacklevel=3,
        )
    return label_keys


def _get_side_items(sample: Any) -> dict[Any, Any]:
    """Return the items of ``sample`` that may be a label. The first item of a tuple is the input."""
    if isinstance(sample, Mapping):
        return {key: value for key, value in sample.items() if isinstance(key, str)}
    return dict(enumerate(sample[1:], 1)) if isinstance(sample, tuple) else {}


def _convert_to_tensor(value: Any) -> Tensor | None:
    """Return a number or a vector of numbers as a tensor, and otherwise ``None``."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.ndim <= 1 else None
    if isinstance(value, Real) or (isinstance(value, list) and all(isinstance(item, Real) for item in value)):
        is_float = isinstance(value, float | list)
        return torch.tensor(np.array(value, dtype=float), dtype=torch.float64 if is_float else torch.long)
    return value if isinstance(value, Tensor) and value.ndim <= 1 else None


def _is_placeholder(value: Any) -> bool:
    tensor = _convert_to_tensor(value)
    if tensor is None:
        return value is None
    return bool(tensor.isnan().all()) or any(bool((tensor == each).all()) for each in _PLACEHOLDER_VALUES)


def read_texts(
    dataset: Dataset[Any], indices: list[int], ids: list[str], previews: list[str | None]
) -> list[tuple[str, ...]]:
    """Return the texts that an annotator needs for each sample: its own strings, or else its preview.

    A preview that is not one of those strings came from ``preview_fn``, and has priority.
    """
    texts = []
    for sample, sample_id, preview in zip(read_isolated_samples(dataset, indices), ids, previews, strict=True):
        if isinstance(sample, Mapping):
            sample = {key: value for key, value in sample.items() if key not in ("label", "labels")}
        strings = _list_strings(sample)
        if preview and not any(_is_rendering(preview, text) for text in strings):
            strings = [preview]
        texts.append([text for text in strings if text != sample_id] or strings[:1])
    column_count = max(map(len, texts), default=0)
    texts = [strings + [""] * (column_count - len(strings)) for strings in texts]
    order = sorted(range(column_count), key=lambda column: -sum(len(strings[column]) for strings in texts))
    return [tuple(strings[column] for column in order) for strings in texts]


def _list_strings(sample: Any) -> list[str]:
    """Return the strings of ``sample``. A list of strings, such as words, is one text."""
    strings = []
    for leaf in get_leaves(sample):
        if isinstance(leaf, str):
            strings.append(leaf)
        elif is_text_list(leaf):
            strings += leaf if isinstance(leaf, tuple) else [" ".join(leaf)]
    return strings


def _is_rendering(preview: str, text: str) -> bool:
    """Return whether ``preview`` is the start of ``text``, but for letter case and whitespace."""
    return "".join(text.casefold().split()).startswith("".join(preview.removesuffix("…").casefold().split()))
