"""Gathering several sharded parameters in one collective call."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from lightning_mcdu.sampling.sharded.internals import ManagedParameter, get_local_tensor


def gather_tensors(parameters: Sequence[ManagedParameter], is_needed: bool) -> list[Tensor]:
    """Take part in gathering ``parameters``. All ranks must call this.

    Returns:
        The whole tensors in their own memory, with the dtype of a forward call. Nothing unless ``is_needed``.
    """
    tensors: list[Tensor] = []
    for process_group, run in groupby(parameters, _get_process_group):
        members = list(run)
        rank_count = process_group.size() if process_group else 1
        byte_counts = [math.prod(_get_chunk_shape(each, rank_count)) * each.dtype.itemsize for each in members]
        sent = torch.cat([_pack_shard(parameter, rank_count) for parameter in members])
        received = sent.new_empty(rank_count, len(sent))
        if process_group:
            torch.distributed.all_gather(list(received), sent, process_group)
        else:
            received.copy_(sent)
        if is_needed:
            tensors += map(_unpack_shards, members, received.split(byte_counts, 1), strict=True)
    return tensors


def _get_process_group(parameter: ManagedParameter) -> Any:
    """Return the ranks that hold the shards of ``parameter``, or ``None`` if each rank holds all of it."""
    for mesh_dim, placement in enumerate(parameter.stored.placements):
        if placement.is_shard():
            return parameter.stored.device_mesh.get_group(mesh_dim)
    return None


def _get_shard_dim(parameter: ManagedParameter) -> int:
    return next((placement.dim for placement in parameter.stored.placements if placement.is_shard()), 0)


def _get_chunk_shape(parameter: ManagedParameter, rank_count: int) -> tuple[int, ...]:
    """Return the shape of the largest shard, with the sharded dimension first."""
    shape = list(parameter.stored.shape) or [1]
    length = shape.pop(_get_shard_dim(parameter))
    return math.ceil(length / rank_count), *shape


def _pack_shard(parameter: ManagedParameter, rank_count: int) -> Tensor:
    """Return the bytes of this rank's shard, padded to the size of the largest."""
    shard = torch.atleast_1d(get_local_tensor(parameter.stored)).movedim(_get_shard_dim(parameter), 0)
    chunk: Tensor = shard.new_zeros(_get_chunk_shape(parameter, rank_count), dtype=parameter.dtype)
    if shard.numel():
        chunk[: len(shard)] = shard
    return chunk.view(-1).view(torch.uint8)


def _unpack_shards(parameter: ManagedParameter, packed: Tensor) -> Tensor:
    """Return the whole tensor, given the result of ``_pack_shard`` on each rank as ``[ranks, bytes]``."""
    chunk_length, *other_sizes = _get_chunk_shape(parameter, len(packed))
    values = packed.clone(memory_format=torch.contiguous_format).view(-1).view(parameter.dtype)
    padded = values.view(len(packed) * chunk_length, *other_sizes)
    dim = _get_shard_dim(parameter)
    shape = parameter.stored.shape
    return padded[: shape[dim] if shape else 1].movedim(0, dim).contiguous().view(shape)
