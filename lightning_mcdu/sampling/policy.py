"""The settings that depend on the type of device. Tests run each policy on the CPU, by replacing its entry."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

_PEAK_MEMORY_FACTOR = 8  # the peak memory of a call, over its largest tensor


@dataclass(frozen=True)
class DevicePolicy:
    """How passes are run on one type of device."""

    target_tensor_bytes: int  # the largest tensor in a call
    max_tensor_bytes: int  # the same, where a larger call saves work or spare memory allows it
    chunk_bytes: int  # the outputs that are passed to the metric at once
    min_work_bytes: int  # a batch that writes fewer bytes is joined with the next one
    channels_last: bool = False  # whether convolutions are tried in that layout
    native_attention: bool = False  # whether a model with attention dropout gets torch's own noise by default
    masks_by_embedding: bool = False  # whether `torch.embedding` reads rows of masks faster than indexing does
    spare_memory: Callable[[torch.device], int] = lambda _: 0  # bytes known to be free, without synchronising


def _get_cuda_spare_memory(device: torch.device) -> int:
    """Return the peak allocation of the process, as in a training step, less its current allocation."""
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


_ACCELERATOR = DevicePolicy(target_tensor_bytes=2**27, max_tensor_bytes=2**27, chunk_bytes=2**26, min_work_bytes=2**30)
POLICIES = {
    "cpu": DevicePolicy(  # calls that exceed the processor's cache are slower
        target_tensor_bytes=2**24,
        max_tensor_bytes=2**25,
        chunk_bytes=2**21,
        min_work_bytes=2**27,
        channels_last=True,
        masks_by_embedding=True,
    ),
    "cuda": replace(_ACCELERATOR, max_tensor_bytes=2**29, native_attention=True, spare_memory=_get_cuda_spare_memory),
    "other": _ACCELERATOR,  # the fused attention of MPS has no dropout
}


def get_device_policy(device: torch.device) -> DevicePolicy:
    """Return the policy for the type of ``device``."""
    return POLICIES.get(device.type, POLICIES["other"])


def fit_device_policy(device: torch.device) -> DevicePolicy:
    """Return the policy of ``device``, with its sizes increased as far as the spare memory allows."""
    policy = get_device_policy(device)
    spare_bytes = policy.spare_memory(device) // _PEAK_MEMORY_FACTOR
    target_bytes = min(max(policy.target_tensor_bytes, spare_bytes), policy.max_tensor_bytes)
    max_bytes = min(2 * target_bytes, policy.max_tensor_bytes)
    work_bytes = policy.min_work_bytes * target_bytes // policy.target_tensor_bytes
    return replace(policy, target_tensor_bytes=target_bytes, max_tensor_bytes=max_bytes, min_work_bytes=work_bytes)
