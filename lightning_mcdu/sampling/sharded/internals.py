"""The private names of FSDP2. tests/trainer/test_sharded_ranks.py fails if one of them changes."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.object_graph import is_subclass_of_imported
from lightning_mcdu.patching import patch_attributes

type FSDPState = Any  # what one call of `fully_shard` creates

_DISTRIBUTED_TENSOR_TYPES = (
    "torch.distributed.tensor.DTensor",
    "torch.distributed._shard.sharded_tensor.ShardedTensor",
)

get_dispatch_modes = _get_current_dispatch_mode_stack
disable_transforms = temporarily_clear_interpreter_stack


class ManagedParameter(NamedTuple):
    """A parameter that FSDP2 shards."""

    stored: Any  # the `DTensor` that the optimizer updates
    owners: list[tuple[nn.Module, str]]  # each module that has it, with its name there
    dtype: torch.dtype  # in a forward call
    was_distributed: bool  # whether it was a `DTensor` before `fully_shard`
    is_offloaded: bool
    has_extension: bool  # whether its class defines how it is gathered

    def get_registered(self) -> Any:
        """Return what the modules hold now: a ``DTensor``, or the whole parameter if FSDP2 has kept it gathered."""
        module, name = self.owners[0]
        return module._parameters.get(name)

    def register(self, value: nn.Parameter) -> None:
        """Give ``value`` to all modules that have this parameter."""
        for module, name in self.owners:
            setattr(module, name, value)


def is_distributed_tensor(tensor: object) -> bool:
    """Return whether ``tensor`` is a ``DTensor`` or a ``ShardedTensor``, without importing those."""
    tensor_type: type = type(tensor)
    return is_subclass_of_imported(tensor_type, _DISTRIBUTED_TENSOR_TYPES)


def is_deepspeed_partition(weight: Tensor) -> bool:
    """Return whether DeepSpeed has partitioned ``weight``."""
    return hasattr(weight, "ds_tensor")


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a ``DTensor``, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def find_fsdp_states(modules: Iterable[Any]) -> list[FSDPState]:
    """Return the states of ``modules``, each once, in the same order on all ranks."""
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules if is_fsdp_type(type(module))))


def is_fsdp_type(module_type: type) -> bool:
    """Return whether ``fully_shard`` created ``module_type``."""
    return is_subclass_of_imported(module_type, ("torch.distributed.fsdp.FSDPModule",))


def get_modules(state: FSDPState) -> list[nn.Module]:
    """Return the modules whose calls gather the parameters of ``state``."""
    return list(state._modules)


def get_device(state: FSDPState) -> torch.device:
    """Return the device on which the parameters of ``state`` are gathered."""
    return torch.device(state._device)


def get_managed_parameters(state: FSDPState) -> list[ManagedParameter]:
    """Return the parameters of ``state``, which excludes those of nested states."""
    return [_describe_parameter(each) for group in state._fsdp_param_groups for each in group.fsdp_params]


def _describe_parameter(parameter: Any) -> ManagedParameter:
    stored = parameter.sharded_param
    info = parameter._module_info
    compute_dtype = parameter.mp_policy.param_dtype if stored.is_floating_point() else None
    return ManagedParameter(
        stored=stored,
        owners=[(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)],
        dtype=compute_dtype or stored.dtype,
        was_distributed=parameter.is_dtensor,
        is_offloaded=parameter.offload_to_cpu,
        has_extension=hasattr(stored._local_tensor, "fsdp_pre_all_gather"),
    )


def cast_inputs(state: FSDPState, args: Any, kwargs: Any) -> Any:
    """Return ``args`` and ``kwargs`` in the precision of the state's ``MixedPrecisionPolicy``."""
    return state._cast_forward_inputs(args, kwargs)


def cast_output(state: FSDPState, output: Any) -> Any:
    """Return ``output`` in the precision of the state's ``MixedPrecisionPolicy``."""
    return state._cast_output_dtype(output)


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``module`` through the present implementation of its class, which a recorder may have replaced."""
    return type(module)._call_impl(module, *args, **kwargs)


def suspend_fsdp(
    state: FSDPState, stack: ExitStack, pre_forward: Callable[..., Any], post_forward: Callable[..., Any]
) -> None:
    """Until ``stack`` closes, no call of a module changes ``state`` or starts one of its collectives.

    Args:
        state: The state whose hooks are removed.
        stack: Restores them.
        pre_forward: Runs before a method that was given to ``register_fsdp_forward_method``.
        post_forward: Runs after such a method.
    """
    handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
    hook_ids = {each.id for handle in handles for each in getattr(handle, "handles", [handle])}
    for module in state._modules:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            stack.callback(_restore_hooks, hooks, dict(hooks))
            for hook_id in hook_ids:
                hooks.pop(hook_id, None)
    stack.enter_context(patch_attributes(state, _pre_forward=pre_forward, _post_forward=post_forward))
    for group in state._fsdp_param_groups:
        stack.enter_context(patch_attributes(group, unshard=_refuse_unshard, reshard=lambda: None))


def is_suspended(state: FSDPState) -> bool:
    """Return whether ``suspend_fsdp`` is in effect for ``state``."""
    return "_pre_forward" in vars(state)


def _restore_hooks(hooks: dict[int, Any], saved_hooks: dict[int, Any]) -> None:
    hooks.clear()
    hooks.update(saved_hooks)


def _refuse_unshard(*_: Any, **__: Any) -> None:
    raise MCDropoutError(
        "MC dropout does not support a model or step that calls `unshard()` itself, which all ranks would have to "
        "call together. Let the modules' calls gather their parameters."
    )
