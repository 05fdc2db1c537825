"""Detecting sharded models, and naming the kinds of sharding that are unsupported."""

from collections.abc import Iterable

import torch.distributed
from torch import nn

from lightning_mcdu.object_graph import is_subclass_of_imported
from lightning_mcdu.sampling.sharded import internals

_REMEDY = "Shard it with `fully_shard` alone, over all ranks, or score a consolidated checkpoint."
_UNSUPPORTED_MODULES = {
    "torch.distributed.fsdp.FullyShardedDataParallel": "FullyShardedDataParallel (FSDP1)",
    "fairscale.nn.data_parallel.FullyShardedDataParallel": "FairScale's FullyShardedDataParallel",
    "torch_xla.distributed.fsdp.XlaFullyShardedDataParallel": "XlaFullyShardedDataParallel",
}


def is_distributed() -> bool:
    """Return whether this process has a process group. Without one, no model is sharded or has to be searched."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_sharded_module(modules: Iterable[nn.Module]) -> bool:
    """Return whether ``fully_shard`` was applied to one of ``modules``. It runs no Python code for each module."""
    return is_distributed() and any(map(internals.is_fsdp_type, set(map(type, modules))))


def is_sharded(model: nn.Module) -> bool:
    """Return whether ``fully_shard`` was applied to ``model`` or to one of its submodules."""
    return has_sharded_module(model.modules())


def get_stored_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that an optimizer updates, even while FSDP2 has replaced them by gathered copies."""
    originals = find_originals(model)
    return [originals.get(id(weight), weight) for weight in model.parameters()]


def find_originals(model: nn.Module) -> dict[int, nn.Parameter]:
    """Return each sharded parameter by the id of what its module holds now, which may be a gathered copy."""
    states = internals.find_fsdp_states(model.modules()) if is_distributed() else []
    managed = [parameter for state in states for parameter in internals.get_managed_parameters(state)]
    return {id(parameter.get_registered()): parameter.stored for parameter in managed}


def get_unsupported_sharding_reason(model: nn.Module) -> str | None:
    """Return why the way in which ``model`` is sharded is unsupported, if it is. This does not communicate."""
    kind = next(iter(_find_unsupported_kinds(model)), None) if is_distributed() else None
    return kind and f"MC dropout does not support a model with {kind}. {_REMEDY}"


def _find_unsupported_kinds(model: nn.Module) -> Iterable[str]:
    modules = list(model.modules())
    module_types: set[type] = set(map(type, modules))
    for class_name, kind in _UNSUPPORTED_MODULES.items():
        if any(is_subclass_of_imported(module_type, (class_name,)) for module_type in module_types):
            yield kind
    states = internals.find_fsdp_states(modules)
    managed = [parameter for state in states for parameter in internals.get_managed_parameters(state)]
    world_size = torch.distributed.get_world_size()
    for parameter in managed:
        if parameter.was_distributed:
            yield "tensor parallelism"
        if (mesh_size := parameter.stored.device_mesh.size()) != world_size:
            yield f"`fully_shard` over {mesh_size} of {world_size} ranks, as in pipeline parallelism"
        if parameter.is_offloaded:
            yield "`CPUOffloadPolicy`"
        if parameter.has_extension:
            yield "all-gather extensions, such as those of float8 training"
    managed_ids = {id(parameter.get_registered()) for parameter in managed}
    for name, weight in model.named_parameters():
        if internals.is_deepspeed_partition(weight):
            yield "DeepSpeed's ZeRO stage 3"
        if internals.is_distributed_tensor(weight) and id(weight) not in managed_ids:
            yield (
                f"tensor parallelism, or a part of a sharded module: no `fully_shard` module within it gathers its "
                f"distributed parameter {name!r}"
            )
