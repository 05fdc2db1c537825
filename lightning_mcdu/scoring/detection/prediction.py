"""The ``PredictionFn`` of a detector, which is called on one image at a time."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any, Protocol, TypedDict

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_mcdu.batch_tree import clone_batch
from lightning_mcdu.data.batches import LabelUse, call_user_fn, describe_batch
from lightning_mcdu.data.detections import BoxRecords, crop_padding, find_box_records, list_images, select_images
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.scoring.detection.tables import find_label_count, tabulate_output, tabulate_target
from lightning_mcdu.scoring.prediction import DEFAULT_OUTPUT_NAME, CallOptions, OutputSpec, PreparedBatch
from lightning_mcdu.scoring.settings import Settings


class Detector(Protocol):
    """A way to get the detections of a batch."""

    @property
    def description(self) -> str:
        """What is scored. It also distinguishes this detector from others of the same model."""

    def split_batch(self, batch: Any, label_use: LabelUse) -> tuple[Any, BoxRecords | None]:
        """Return the argument of ``detect`` for the whole batch, and the targets."""

    def detect(self, inputs: Any) -> Any:
        """Return an output that ``has_detections``, for some rows of the inputs."""


class ImageInputs(TypedDict):
    """The inputs for one image. The detector's own are behind a function, so that the sampler does not slice them."""

    image: Tensor  # [1, channels, height, width], without padding
    load: Callable[[], Any]


class DetectionPrediction:
    """Prepares batches whose ``inputs`` are a list of ``ImageInputs``. The adapter takes one of those.

    Raises:
        ImportError: If torchvision is not installed.
        MCDropoutError: If ``settings`` has a keyword that does not apply to detections.
    """

    def __init__(
        self,
        model: nn.Module,
        detector: Detector,
        settings: Settings,
        options: CallOptions,
        external_state: Collection[object] = (),
    ) -> None:
        if find_spec("torchvision") is None:
            raise ImportError("Object detection needs torchvision: pip install 'lightning-mcdu[detection]'")
        if settings.temperature != 1 or settings.head is not None:
            raise MCDropoutError("`temperature` and `head` do not apply to a detector, whose scores are final.")
        self.outputs = {DEFAULT_OUTPUT_NAME: OutputSpec(settings.make_task("detection"), False, detector.description)}
        self._detector = detector
        self._target_fn = settings.target_fn
        self._precision_context = options.precision_context
        self._label_count = find_label_count(model)
        # `options.train_mode` is not applied, since a detector in train mode returns losses.
        is_volatile = bool(settings.forward_fn) or options.precision_context is not nullcontext
        call_key = detector.description, getattr(settings.forward_fn, "__code__", None)
        self._adapter = ModelAdapter(model, self._predict, call_key, is_volatile, external_state=external_state)
        self._adapter.caches_module_calls = True

    def _predict(self, inputs: ImageInputs) -> dict[str, Tensor]:
        with self._precision_context():
            output = self._detector.detect(inputs["load"]())
        return {DEFAULT_OUTPUT_NAME: tabulate_output(output, inputs["image"], self._label_count)[None]}

    def prepare(self, batch: Any, size: int | None, label_use: LabelUse, ids: Any) -> PreparedBatch:
        """See ``PredictionFn.prepare``."""
        inputs, records = self._detector.split_batch(batch, label_use)
        images = list_images(inputs)
        if not images or size not in (None, len(images)):
            raise MCDropoutError(
                f"Found {len(images)} images in {describe_batch(batch)}. A detector's batch must have one for each "
                "sample, in a tensor [images, channels, height, width] or a list of [channels, height, width]."
            )
        image_inputs = []
        for row, image in enumerate(images):
            sample = select_images(inputs, len(images), [row])
            image_inputs.append(ImageInputs(image=crop_padding(image, sample)[None], load=_make_loader(sample)))
        if self._target_fn and label_use != "unread":
            records = self._call_target_fn(batch, label_use)
        targets = {}
        if records and label_use != "unread":
            if len(records) != len(images):
                raise MCDropoutError(f"A batch of {len(images)} images has {len(records)} targets.")
            tables = [tabulate_target(each, own["image"]) for each, own in zip(records, image_inputs, strict=True)]
            targets[DEFAULT_OUTPUT_NAME] = pad_sequence(tables, batch_first=True)
        return PreparedBatch(self._adapter, image_inputs, len(images), targets)

    def _call_target_fn(self, batch: Any, label_use: LabelUse) -> BoxRecords | None:
        target = call_user_fn("target_fn", self._target_fn, batch, label_use == "optional")
        records = find_box_records(target, has_scores=False)
        if records is None and label_use == "expected":
            raise MCDropoutError(
                f"`target_fn` must return a dict of `boxes` and `labels` for each image; got {describe_batch(target)}."
            )
        return records


def _make_loader(sample: Any) -> Callable[[], Any]:
    """Return a plain function, which a copy of the inputs shares. A ``partial`` would be copied with ``sample``."""
    return lambda: clone_batch(sample)
