"""Recognition of a detector by the output of ``forward_fn`` or ``forward``."""

import logging
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import get_by_path
from lightning_mcdu.data.batches import BatchReader, LabelUse, call_module
from lightning_mcdu.data.detections import (
    BoxRecords,
    find_box_records,
    find_image_paths,
    has_detections,
    list_images,
    select_images,
)
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.scoring.detection.prediction import DetectionPrediction
from lightning_mcdu.scoring.prediction import CallOptions
from lightning_mcdu.scoring.settings import Settings

_log = logging.getLogger(__name__)

_OTHER_MODELS: WeakSet[nn.Module] = WeakSet()  # whose `forward` returned something else than detections


class ForwardDetector:
    """Calls ``forward_fn`` on the batch, or else ``model.forward`` on its images."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.description = f"the detections of `{'forward_fn' if settings.forward_fn else 'forward'}`"
        self._model = model
        self._forward_fn = settings.forward_fn
        self._reader = BatchReader(model, settings.default_task.target_keys)

    def split_batch(self, batch: Any, label_use: LabelUse) -> tuple[Any, BoxRecords | None]:
        """See ``Detector.split_batch``."""
        if not find_image_paths(batch):  # an item of a list of samples
            batch = [batch]
        records = None if label_use == "unread" else find_box_records(batch, has_scores=False)
        return batch if self._forward_fn else self._bind_arguments(batch), records

    def _bind_arguments(self, batch: Any) -> dict[Any, Any]:
        paths = find_image_paths(batch)
        if not paths:
            return {}
        images = get_by_path(batch, paths[0])
        if images.ndim == 3:
            return {0: list_images(batch)}
        holder = get_by_path(batch, paths[0][:-1])
        if not isinstance(holder, Mapping):
            return {0: images}
        # The images, and masks of their pixels.
        pixel_shape = len(images), *images.shape[2:]
        inputs = {key: value for key, value in holder.items() if getattr(value, "shape", None) == pixel_shape}
        return self._reader.bind_arguments({paths[0][-1]: images, **inputs}, batch, None)

    def detect(self, inputs: Any) -> Any:
        """See ``Detector.detect``."""
        return self._forward_fn(self._model, inputs) if self._forward_fn else call_module(self._model, inputs)


def expects_detections(batch: Any, settings: Settings) -> bool:
    """Return whether ``task`` or the targets in ``batch`` rule out any other task."""
    if settings.task is not None:
        return settings.task == "detection"
    return find_box_records(batch, has_scores=False) is not None


def infer_forward_detection(
    model: nn.Module, batch: Any, settings: Settings, options: CallOptions
) -> DetectionPrediction | None:
    """Return the prediction if detections are expected, or if the model returns them for the first image."""
    detector = ForwardDetector(model, settings)
    if expects_detections(batch, settings):
        return DetectionPrediction(model, detector, settings, options)
    is_known_other = not settings.forward_fn and model in _OTHER_MODELS
    if settings.task is not None or is_known_other or not list_images(batch):
        return None
    outputs = []

    def record_output(inputs: Any) -> Tensor:
        with options.precision_context():
            outputs.append(detector.detect(inputs))
        return torch.zeros(1)

    try:
        inputs, _ = detector.split_batch(batch, "unread")
        first_image = select_images(inputs, len(list_images(batch)), [0])
        ModelAdapter(model, record_output, None, is_volatile=True).trace(first_image, NoiseConfig())
    except Exception as error:  # an error that is not due to slicing is raised again by the model's next call
        _log.debug("The model fails on a single image: %r", error)
        return None
    if has_detections(outputs[0]):
        return DetectionPrediction(model, detector, settings, options)
    if not settings.forward_fn:
        _OTHER_MODELS.add(model)
    return None
