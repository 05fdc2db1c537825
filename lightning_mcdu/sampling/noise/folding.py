"""Running an operation once under vmap, with the passes folded into its batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_mcdu.sampling.internals import unwrap_mapped, wrap_mapped


def fold_passes_into_batch(func: Callable[..., Any], tensors: Sequence[Tensor], axes: Sequence[int]) -> Any:
    """Return ``func(*tensors)``, computed in one call for all passes.

    Args:
        func: A function that treats the samples independently, and returns a tensor or a tuple of tensors.
        tensors: Its arguments, mapped or not.
        axes: The batch axis of each argument, which is also that of the output with the same index.
    """
    unwrapped = [unwrap_mapped(tensor) for tensor in tensors]
    pass_count = next((tensor.shape[pass_axis] for tensor, pass_axis in unwrapped if pass_axis is not None), None)
    if pass_count is None:
        return func(*tensors)
    folded = []
    for (tensor, pass_axis), axis in zip(unwrapped, axes, strict=False):
        expanded = tensor.expand(pass_count, *tensor.shape) if pass_axis is None else tensor
        folded.append(expanded.movedim(pass_axis or 0, axis).flatten(axis, axis + 1))
    result = func(*folded)
    if isinstance(result, Tensor):
        return wrap_mapped(result.unflatten(axes[0], (pass_count, -1)), axes[0])
    return tuple(
        wrap_mapped(tensor.unflatten(axis, (pass_count, -1)), axis) for tensor, axis in zip(result, axes, strict=False)
    )
