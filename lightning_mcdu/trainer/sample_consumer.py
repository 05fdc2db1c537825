"""Capture the thumbnails and texts of a dataset's samples as they are scored."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_mcdu.batch_tree import get_tensors, to_device
from lightning_mcdu.data.batches import call_user_fn, find_images, read_previews
from lightning_mcdu.data.sharding import Shards
from lightning_mcdu.reporting import sample_store
from lightning_mcdu.reporting.sample_store import MIN_CHARGED_BYTES, Content, encode_content
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.rng import preserve_rng
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, SampleBlock
from lightning_mcdu.scoring.evaluator import EvaluatorConfig
from lightning_mcdu.trainer.sample_archive import ARCHIVE_ACTION, SampleArchive

_MAX_SIDE_PIXELS = 96
_MAX_TEXT_LENGTH = 1000
_MIN_LEADING_COUNT = 24


class _Capture(NamedTuple):
    """Some samples of one batch. ``thumbnails`` stay on the device until the evaluation ends."""

    sample_index: list[int]
    thumbnails: Tensor | None
    texts: list[str] | None


class SampleConsumer(BatchConsumer):
    """Captures the samples that ``archive`` lacks, within this rank's share of the budget. It never raises.

    Args:
        config: The dataset and its environment.
        guard: Given an action, returns a context that converts an error to a warning.
    """

    def __init__(
        self,
        archive: SampleArchive,
        config: EvaluatorConfig,
        guard: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._archive = archive
        self._config = config
        self._guard = guard
        self._budget_bytes = sample_store.BUDGET_BYTES // config.ranks.size
        self._captures: list[_Capture] = []
        self._captured_index: set[int] = set()  # adaptive passes bring samples again
        self._has_content = False
        self._channel_count: int | None = None
        archive.begin_validation(_identify_data(config.shards))

    @override
    def update(self, block: SampleBlock) -> None:
        if block.images is None and block.previews is None:
            return
        self._has_content = True
        self._channel_count = None if block.images is None else block.images.shape[1]
        if self._archive.captured_bytes < self._budget_bytes:
            with self._guard(ARCHIVE_ACTION):
                self._capture_block(block)

    def _capture_block(self, block: SampleBlock) -> None:
        archive = self._archive
        index = block.index.tolist()
        rows = [
            row for row, each in enumerate(index) if not (each in archive.captured_ids or each in self._captured_index)
        ]
        if not rows:
            return
        thumbnails = None if block.images is None else make_thumbnails(block.images)
        if thumbnails is not None and len(rows) < len(index):
            thumbnails = thumbnails[to_device(torch.tensor(rows, device="cpu"), thumbnails.device)]
        texts = block.previews and [block.previews[row][:_MAX_TEXT_LENGTH] for row in rows]
        self._captures.append(_Capture([index[row] for row in rows], thumbnails, texts))
        self._captured_index.update(index)
        byte_count = (0 if thumbnails is None else thumbnails.nbytes) + sum(map(len, texts or ()))
        archive.captured_bytes += max(byte_count, len(rows) * MIN_CHARGED_BYTES)

    @override
    def compute(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        captures, self._captures = self._captures, []
        samples: dict[int, bytes] = {}
        with self._guard(ARCHIVE_ACTION):
            for capture in () if context.is_duplicate else captures:
                index = context.renumber(torch.tensor(capture.sample_index, device="cpu")).tolist()
                samples.update(_encode_capture(capture._replace(sample_index=index)))
        gathered = context.ranks.gather(samples)
        with self._guard(ARCHIVE_ACTION):
            if self._has_content and result.info.indexed:
                self._archive.enable_reloading(self._load_samples, max(self._config.settings.top_k, _MIN_LEADING_COUNT))
            self._archive.add_samples(result, {index: data for part in gathered for index, data in part.items()})
        return result

    def _load_samples(self, index: list[int]) -> dict[int, bytes]:
        """Read samples of any rank from a copy of the dataset. The model is not called."""
        config = self._config
        source = config.shards.select_index(np.array(index))
        samples: dict[int, bytes] = {}
        with config.protect_model(), preserve_rng(source.rng_owners, config.settings.seed, config.device):
            for positions, batch in source.load_trial(source.batches or []):
                samples.update(self._encode_batch(source.get_index(positions).tolist(), config.transfer_batch(batch)))
        return samples

    def _encode_batch(self, index: list[int], batch: Any) -> Iterator[tuple[int, bytes]]:
        settings = self._config.settings
        candidates = [tensor for tensor in get_tensors(batch) if tensor.shape[1:2] == (self._channel_count,)]
        images = find_images(candidates, len(index))
        ids = call_user_fn("id_fn", settings.id_fn, batch, True)
        previews = read_previews(call_user_fn("preview_fn", settings.preview_fn, batch, True), batch, ids, len(index))
        if images is not None or previews is not None:
            thumbnails = None if images is None else make_thumbnails(images)
            texts = previews and [text[:_MAX_TEXT_LENGTH] for text in previews]
            yield from _encode_capture(_Capture(index, thumbnails, texts))


def make_thumbnails(images: Tensor) -> Tensor:
    """Convert ``[batch, channels, (depth,) height, width]`` to uint8 ``[batch, 1 or 3, <= 96, <= 96]``.

    Each is min-max scaled, since the input normalisation is unknown. A volume gives its middle slice.
    """
    planes = images[:, :, images.shape[2] // 2] if images.ndim == 5 else images
    planes = planes if planes.shape[1] == 3 else planes[:, :1]
    scale = _MAX_SIDE_PIXELS / max(planes.shape[-2:])
    planes = planes.float()
    if scale < 1:
        planes = interpolate(planes, [max(1, round(side * scale)) for side in planes.shape[-2:]], mode="nearest-exact")
    planes = planes.nan_to_num(0, 0, 0)
    planes -= planes.amin((1, 2, 3), keepdim=True)
    return planes.mul_(255 / planes.amax((1, 2, 3), keepdim=True).clamp_min_(1e-12)).round_().byte()


def _encode_capture(capture: _Capture) -> Iterator[tuple[int, bytes]]:
    images = None if capture.thumbnails is None else np.moveaxis(capture.thumbnails.numpy(force=True), 1, -1)
    for row, index in enumerate(capture.sample_index):
        image = None if images is None else images[row]
        yield index, encode_content(Content(image, capture.texts[row] if capture.texts else None))


class _ObjectIdentity:
    """Equal to another for the same object. It keeps that object alive only if it cannot be referenced weakly."""

    def __init__(self, value: object) -> None:
        try:
            self._get_value: Callable[[], object] = weakref.ref(value)
        except TypeError:
            self._get_value = lambda: value

    def __eq__(self, other: object) -> bool:
        value = self._get_value()
        return isinstance(other, _ObjectIdentity) and value is not None and value is other._get_value()


def _identify_data(shards: Shards) -> object:
    """Return a value that stays equal while an ``index`` denotes the same sample, or ``None`` if there is none."""
    source = shards.source
    if source.batches is None or shards.private:
        return None
    if source.pool:
        return _ObjectIdentity(source.pool)
    return _ObjectIdentity(source.data), len(shards.members)
