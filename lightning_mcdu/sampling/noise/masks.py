"""Random numbers that are stratified over the passes, and depend only on the seed, site, sample and position.

A table holds one long row of numbers for each pass. Each of its columns is a Latin-hypercube sample, so a unit that
reads a column is dropped in as nearly a fraction p of the passes as possible, while each single pass is ordinary
dropout. Each row of an activation reads a window of the table at a hashed offset, which is one memory copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.rng import Keys, compute_hash, hash_counters
from lightning_mcdu.sampling.internals import disable_dispatch_modes
from lightning_mcdu.sampling.policy import get_device_policy

GROUP_SIZE = 64  # the maximum number of passes that are stratified together, which bounds the size of a table
_OFFSET_BITS = 14
_MAX_WINDOW_LENGTH = 1024
_ROW_LENGTH = 2**_OFFSET_BITS + _MAX_WINDOW_LENGTH

SiteKey = tuple[str, int]  # the name of a module, and the number of its draw within one pass


class MaskLayout(NamedTuple):
    """The sample axis and the memory order of the tensor of one site."""

    axis: int | Literal["none", "unknown"]  # "none": one draw serves the whole batch, as for dropped weights
    window: int = -1  # the axis with the smallest stride


def split_evenly(indices: range, max_length: int) -> list[range]:
    """Split ``indices`` into the fewest ranges of nearly equal length that are no longer than ``max_length``."""
    count = -(-len(indices) // max_length)
    return [indices[len(indices) * part // count : len(indices) * (part + 1) // count] for part in range(count)]


def split_pass_groups(num_passes: int) -> list[range]:
    """Return the ranges of passes that are stratified together."""
    return split_evenly(range(num_passes), GROUP_SIZE)


@lru_cache(8)
def _create_uniform_table(pass_count: int) -> Tensor:
    generator = np.random.default_rng(pass_count)
    strata = generator.permuted(np.tile(np.arange(pass_count, dtype=np.float32), (_ROW_LENGTH, 1)), axis=1).T
    values = (generator.random((pass_count, _ROW_LENGTH), dtype=np.float32) + strata) / np.float32(pass_count)
    return torch.from_numpy(values.clip(2.0**-24, 1 - 2.0**-24).ravel())


@lru_cache(24)
def _create_table(pass_count: int, rate: float | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    with disable_dispatch_modes():
        values = _create_uniform_table(pass_count)
        if rate is not None:
            values = (values >= rate).to(dtype) / (1 - rate if rate < 1 else 1)
        return values.to(device, dtype)


def _to_odd_int64(keys: Keys, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy((keys | np.uint64(1)).view(np.int64)), device)


class Slots:
    """The sample and the pass of each row along the batch axis of one forward call.

    Args:
        index: The key of each row's sample.
        group: The passes that are stratified together.
        position: The index of the pass within ``group``: one for all rows, or a tensor with one for each row.
    """

    def __init__(self, index: Keys, group: range, position: Tensor | int) -> None:
        self.size = len(index)
        self.pass_count = len(group)
        self.position = position
        self._index = index
        self._group_hash = compute_hash(group.start)
        self._cache: dict[tuple[torch.device, int | str], tuple[Tensor, Tensor | int]] = {}

    def get_keys(self, axis: int | str, device: torch.device) -> tuple[Tensor, Tensor | int]:
        """Return the hash of each sample, and the offset of its pass in the table, for ``MaskLayout.axis``."""
        axis = axis if isinstance(axis, str) else 0
        if (device, axis) not in self._cache:
            keys = hash_counters(np.zeros(1, np.uint64) if axis == "none" else self._index, self._group_hash)
            if axis == "unknown":
                keys = keys.sum(keepdims=True, dtype=np.uint64)
            start = self.position * _ROW_LENGTH + 2 ** (_OFFSET_BITS - 1)
            if isinstance(start, Tensor):
                start = to_device(start, device)
            self._cache[device, axis] = _to_odd_int64(keys, device), start
        return self._cache[device, axis]


@dataclass
class Masks:
    """The random numbers of one model under one seed."""

    seed: int
    layouts: Mapping[SiteKey, MaskLayout]
    per_sample: bool = True  # whether the layout of every draw so far was known
    _row_keys: dict[tuple[SiteKey, int, torch.device], tuple[object, Tensor]] = field(default_factory=dict)

    def draw(
        self, site: SiteKey, part: int, slots: Slots, shape: Sequence[int], like: Tensor, rate: float | None
    ) -> Tensor:
        """Return the random numbers of one draw.

        Args:
            site: The draw.
            part: The index of the block, for a draw that is made in several blocks.
            slots: The samples and passes of the call.
            shape: The shape of the result.
            like: A tensor with the device of the result and, if there is a ``rate``, its dtype.
            rate: The dropout rate.

        Returns:
            A mask of 0 and ``1 / (1 - rate)`` or, if ``rate`` is ``None``, float32 uniform numbers in (0, 1).
        """
        axis, window_axis = self.layouts.get(site, MaskLayout("unknown"))
        if isinstance(axis, int) and (axis >= len(shape) or shape[axis] % slots.size):
            axis = "unknown"
        has_pass_per_row = isinstance(slots.position, Tensor) and slots.position.ndim > 0
        if has_pass_per_row and not isinstance(axis, int):
            raise RuntimeError(f"Cannot stack the passes: the draw in module {site[0]!r} has no sample axis.")
        self.per_sample &= axis != "unknown"

        sizes = list(shape)
        window_axis = window_axis % len(sizes) if sizes else 0
        has_window_axis = bool(sizes) and window_axis != axis
        width = sizes.pop(window_axis) if has_window_axis else 1
        window_count = -(-width // _MAX_WINDOW_LENGTH)
        window_length = max(1, min(width, _MAX_WINDOW_LENGTH))
        keys, start = slots.get_keys(axis, like.device)
        grid = [*sizes, window_count]
        if isinstance(axis, int):  # it may hold several rows for each sample, such as its attention heads
            if has_window_axis and window_axis < axis:
                axis -= 1
            grid[axis : axis + 1] = 1, sizes[axis] // slots.size
            broadcast_shape = (-1, *[1] * (len(grid) - axis - 1))
            keys = keys.view(broadcast_shape)
            if has_pass_per_row:
                start = start.view(broadcast_shape)  # type: ignore[union-attr]
        offsets = ((keys * self._get_row_keys(site, part, grid, like.device)) >> (64 - _OFFSET_BITS)) + start

        table = _create_table(slots.pass_count, rate, torch.float32 if rate is None else like.dtype, like.device)
        windows = table.unfold(0, window_length, 1)
        # On the CPU an embedding copies whole rows, also under vmap, whereas indexing copies single elements.
        uses_embedding = get_device_policy(like.device).masks_by_embedding
        values = torch.embedding(windows, offsets) if uses_embedding else windows[offsets]
        if not has_window_axis:
            return values.view(shape)
        values = values.view(*sizes, window_count * window_length)
        if window_count * window_length != width:
            values = values[..., :width]
        return values if window_axis == len(sizes) else values.movedim(-1, window_axis)

    def _get_row_keys(self, site: SiteKey, part: int, grid: list[int], device: torch.device) -> Tensor:
        """Return a hash of each row's coordinates. It ignores the sizes in ``grid``, so padding changes no mask."""
        cached_grid, keys = self._row_keys.get((site, part, device), (None, None))
        if keys is None or cached_grid != grid:
            bits = np.full((), compute_hash(self.seed, site, part), np.uint64)
            for size in grid:
                bits = hash_counters(np.add(bits[..., None], np.arange(size, dtype=np.uint64)))
            keys = _to_odd_int64(bits, device)
            self._row_keys[site, part, device] = grid, keys
        return keys
