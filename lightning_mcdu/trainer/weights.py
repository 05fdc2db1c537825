"""Identification of the weights that are scored."""

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import is_plain_tensor
from lightning_mcdu.sampling.sharded.checks import get_stored_parameters
from lightning_mcdu.sampling.sharded.internals import get_local_tensor, is_distributed_tensor
from lightning_mcdu.trainer.namespaces import LightningModule


def compute_weight_checksum(module: LightningModule) -> Tensor:
    """Return a few values of a few trainable weights, which distinguish one set of weights from another."""
    weights = [weight for weight in get_stored_parameters(module) if _is_trainable(weight)]
    selected = (get_local_tensor(weight).detach() for weight in weights[:: len(weights) // 8 + 1])
    dense = (weight for weight in selected if is_plain_tensor(weight) and not weight.is_meta)
    values = [weight.flatten()[:: weight.numel() // 16 + 1].real.float() for weight in dense]
    return torch.cat([each.to(module.device) for each in (torch.zeros(0), *values)]).nan_to_num()


def _is_trainable(weight: Tensor) -> bool:
    return weight.requires_grad and (type(weight) is nn.Parameter or is_distributed_tensor(weight))


def are_checksums_equal(first: Tensor, second: Tensor) -> bool:
    """Compare two results of ``compute_weight_checksum``, which may be on different devices."""
    return first.equal(second.to(first.device))
