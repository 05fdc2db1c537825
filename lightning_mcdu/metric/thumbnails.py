"""Thumbnails of the most uncertain samples so far. The state holds no other images or per-pixel maps."""

from itertools import batched, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from lightning_mcdu.tasks.base import Columns

MAX_THUMBNAIL_COUNT = 20
_MAX_SIDE_PIXELS = 112
_MAP_NAMES = ("pred", "aleatoric", "epistemic")


class Thumbnails(NamedTuple):
    """One rank's thumbnails. ``State.thumbnails`` lists these fields for each rank in turn, as integer tensors."""

    num_passes: Tensor  # a scalar on the CPU: the maximum over the samples
    sample_index: Tensor  # [samples]
    score: Tensor  # [samples], the epistemic score
    images: Tensor  # [samples, 3, height, width], or 0 channels
    maps: Tensor  # the same, with a channel for each map


def add_thumbnails(
    state: list[Tensor], top_k: int, num_passes: int, index: Tensor, score: Tensor, images: Tensor | None, maps: Columns
) -> list[Tensor]:
    """Return ``state`` with a batch's most uncertain samples merged in, without a device synchronisation.

    Args:
        state: ``State.thumbnails``.
        top_k: The number of samples to keep.
        num_passes: The number of passes over the batch.
        index: ``[batch]``.
        score: ``[batch]``, float32. Samples at ``-inf`` rank last.
        images: ``[batch, channels, (depth,) height, width]``.
        maps: ``[batch, (depth,) height, width]`` each.
    """
    count = min(top_k, MAX_THUMBNAIL_COUNT)
    previous = _unpack_thumbnails(state)[-1] if state else None
    layers = [maps[name][:, None] for name in _MAP_NAMES if name in maps]
    if images is not None:
        layers.append(images if images.shape[1] == 3 else images[:, :1].expand(-1, 3, *images.shape[2:]))
    scale = min(1.0, _MAX_SIDE_PIXELS / max(layers[0].shape[-2:]))
    size = previous.images.shape[-2:] if previous else [max(1, round(side * scale)) for side in layers[0].shape[-2:]]

    rows = _rank_rows(index, score)[:count]
    if score.is_cpu and previous and len(previous.score) == count:  # on a device, this would synchronise
        rows = rows[score[rows] >= previous.score[-1].cpu()]
        if not len(rows) and num_passes <= previous.num_passes:
            return state
    planes = (layer[:, :, layer.shape[2] // 2] if layer.ndim == 5 else layer for layer in layers)  # the middle slice
    resized = torch.cat([_resize_planes(plane[rows.to(plane.device)].to(score), tuple(size)) for plane in planes], 1)
    fields = [index[rows], score[rows], resized[:, len(maps) :], resized[:, : len(maps)]]
    if previous and all(old.shape[1:] == new.shape[1:] for old, new in zip(previous[1:], fields, strict=True)):
        fields = [torch.cat([old.to(new.device), new]) for old, new in zip(previous[1:], fields, strict=True)]
        rows = _rank_rows(fields[0], fields[1])[:count]
        fields = [values[rows] for values in fields]
        num_passes = max(num_passes, int(previous.num_passes))
    merged = Thumbnails(torch.tensor(num_passes, device="cpu"), *fields)
    return [*state[: -len(merged)], *_pack_thumbnails(merged)]


def letterbox_images(images: Tensor) -> Tensor:
    """Scale ``[batch, channels, height, width]`` into the top left of a square, whatever their size and shape."""
    scale = _MAX_SIDE_PIXELS / max(images.shape[-2:])
    height, width = (max(1, round(side * scale)) for side in images.shape[-2:])
    resized = interpolate(images[:, :3].float(), (height, width), mode="area")
    resized -= resized.amin((1, 2, 3), keepdim=True)
    return pad(resized, (0, _MAX_SIDE_PIXELS - width, 0, _MAX_SIDE_PIXELS - height))


def drop_stale_thumbnails(state: list[Tensor], num_passes: int) -> list[Tensor]:
    """Drop the thumbnails that were selected with fewer than ``num_passes``, since their scores are superseded."""
    current = (thumbnails for thumbnails in _unpack_thumbnails(state) if int(thumbnails.num_passes) >= num_passes)
    return [field for thumbnails in current for field in _pack_thumbnails(thumbnails)]


def build_gallery(state: list[Tensor], index: Tensor, score: Tensor) -> Columns:
    """Return a result's ``gallery``, for the longest prefix of the stored ``index`` and ``score`` with thumbnails."""
    available = {}
    for thumbnails in _unpack_thumbnails(state):
        for row, key in enumerate(zip(thumbnails.sample_index.tolist(), thumbnails.score.tolist(), strict=True)):
            available[key] = (thumbnails.images[row : row + 1], thumbnails.maps[row : row + 1])
    keys = zip(index[:MAX_THUMBNAIL_COUNT].tolist(), score[:MAX_THUMBNAIL_COUNT].tolist(), strict=True)
    selected = [available[key] for key in takewhile(available.__contains__, keys)]
    if not selected:
        return {}

    size = tuple(selected[0][0].shape[-2:])
    gallery = {}
    if all(image.shape[1] for image, _ in selected):  # min-max scaled, since the input normalisation is unknown
        images = torch.cat([_resize_planes(image, size).cpu() for image, _ in selected])
        images = images.nan_to_num_(0, 0, 0).sub_(images.amin((1, 2, 3), keepdim=True))
        gallery["image"] = (images * 255 / images.amax((1, 2, 3), keepdim=True).clamp_min(1e-12)).round().byte()
    if all(sample_maps.shape[1] for _, sample_maps in selected):
        maps = torch.cat([_resize_planes(sample_maps, size).cpu() for _, sample_maps in selected])
        gallery |= dict(zip(_MAP_NAMES, maps.unbind(1), strict=True)) | {"pred": maps[:, 0].long()}
    return gallery


def _unpack_thumbnails(state: list[Tensor]) -> list[Thumbnails]:
    groups = batched(state, len(Thumbnails._fields), strict=True)
    return [Thumbnails(passes, index, *(bits.view(torch.float32) for bits in rest)) for passes, index, *rest in groups]


def _pack_thumbnails(thumbnails: Thumbnails) -> list[Tensor]:
    return [*thumbnails[:2], *(values.view(torch.int32) for values in thumbnails[2:])]


def _rank_rows(index: Tensor, score: Tensor) -> Tensor:
    """Order rows by descending ``score``, then by ``index``. Unlike ``find_top_rows``, this does not synchronise."""
    order = index.argsort()
    return order[score[order].argsort(descending=True, stable=True)]


def _resize_planes(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    return planes if planes.shape[-2:] == size else interpolate(planes, size, mode="nearest-exact")
