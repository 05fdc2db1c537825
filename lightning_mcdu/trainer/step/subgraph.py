"""A part of a step's graph as a differentiable function, for probes with values that the step never saw."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_by_path
from lightning_mcdu.trainer.step.graph import Node, Value, find_ancestors, find_descendants
from lightning_mcdu.trainer.step.operators import CONJUNCTIONS

_log = logging.getLogger(__name__)


class Subgraph:
    """Computes ``output`` from other data for ``variables``. No module with parameters is called.

    Args:
        on_cpu: Whether to compute on the CPU. A probe may pass invalid values, which end the process on a GPU.
        frozen: Values that keep their recorded data, even if they depend on a variable.
        skips_casts: Whether an operation that keeps the shape of its only input counts as the identity if it changes
            the dtype. ``logical_and`` is then computed as a product, so that a float can replace a boolean variable.

    Attributes:
        values: What is computed, in order.
        constants: The other inputs of those operations.
    """

    def __init__(
        self,
        output: Value,
        variables: Sequence[Value],
        on_cpu: bool = True,
        frozen: Collection[Value] = (),
        skips_casts: bool = False,
    ) -> None:
        first_index = min(value.index for value in variables)

        def is_followed(value: Value) -> bool:
            return value.index > first_index and not (value in variables or value in frozen or value.is_model_output)

        region = list(filter(is_followed, find_ancestors([output], is_followed)))
        varying = find_descendants(variables, region)
        self.values = [value for value in region if value in varying]
        self.constants = {parent for value in self.values for parent in value.parents} - varying
        self._aliases = {value for value in self.values if value.inner or (skips_casts and _is_cast(value))}
        self._output = output
        self._variables = variables
        self._on_cpu = on_cpu
        self._skips_casts = skips_casts
        self._constant_data: dict[Value, Any] = {}

    @property
    def nodes(self) -> list[Node]:
        """The operations that it runs."""
        return [value.node for value in self.values if value.node and not value.inner]

    def fill_empty_masks(self) -> None:
        """Use ones for the constants from the batch that are all zeros, if the first variable has no gradient."""
        tensors = (each for each in self.constants if each.sources and isinstance(each.data, Tensor))
        masks = [each for each in tensors if not (each.has_weights or each.data.any())]
        if not masks:
            return
        first, *others = (read_constant(each, self._on_cpu) for each in self._variables)
        if not compute_gradient(lambda each: self(each, *others), first).any():
            self._constant_data |= {each: torch.ones_like(read_constant(each, self._on_cpu)) for each in masks}

    def __call__(self, *tensors: Tensor) -> Tensor:
        data: dict[Value, Any] = dict(zip(self._variables, tensors, strict=True))

        def get_data(value: Value) -> Any:
            if value not in data and value not in self._constant_data:
                self._constant_data[value] = read_constant(value, self._on_cpu)
            return data[value] if value in data else self._constant_data[value]

        results: dict[Node, Any] = {}
        for value in self.values:
            assert value.node
            if value in self._aliases:
                data[value] = get_data(value.parents[0])
                continue
            if self._skips_casts and value.func in CONJUNCTIONS:
                data[value] = torch.mul(*map(get_data, value.inputs))
                continue
            if value.node not in results:
                results[value.node] = value.node.run(get_data, keeps_state=False)
            result = get_by_path(results[value.node], value.path)
            data[value] = result.cpu() if self._on_cpu else result
        output: Tensor = get_data(self._output)
        return output


def _is_cast(value: Value) -> bool:
    parent, *others = value.parents
    return not others and parent.shape == value.shape and parent.data.dtype != value.data.dtype


def read_constant(value: Value, on_cpu: bool = True) -> Any:
    """Return the data of ``value`` as a plain tensor of at least single precision that autograd can save."""
    if not isinstance(value.data, Tensor):
        return value.data
    data = value.tensor.cpu() if on_cpu else value.tensor
    if data.dtype in (torch.float16, torch.bfloat16):
        return data.float()
    return data.clone() if data.is_inference() else data


@torch.inference_mode(False)
@torch.enable_grad()
def compute_gradient(function: Any, tensor: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the gradient of the sum of ``function(tensor)``, times ``weights``. What is not finite counts as 0."""
    tensor = tensor.detach().requires_grad_()
    output = function(tensor)
    if not output.requires_grad:
        return torch.zeros_like(tensor)
    weights = torch.ones_like(output) if weights is None else weights.to(output.dtype).expand(output.shape)
    (gradient,) = torch.autograd.grad(output, tensor, weights, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)


def reject_on_error[**P, T](test: Callable[P, T]) -> Callable[P, T | None]:
    """Make ``test`` return ``None`` if the step's operations raise on the values that it gives them."""

    @wraps(test)
    def run_test(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return test(*args, **kwargs)
        except Exception as error:
            _log.debug(
                "`%s` rejects its candidate, since the step fails on other values: %r",
                getattr(test, "__name__", test),
                error,
            )
            return None

    return run_test


@reject_on_error
def find_view(value: Value, ancestor: Value) -> Tensor | None:
    """Return ``value`` of an uninitialised ``ancestor``, if it is a view of that. Testing a view writes no memory."""
    function = Subgraph(value, [ancestor])
    if function.constants or any(node.is_in_place or node.calls_module for node in function.nodes):
        return None
    tensor = torch.empty(ancestor.shape)
    output = function(tensor)
    return output if output.untyped_storage().data_ptr() == tensor.data_ptr() else None


def is_reshape(value: Value, ancestor: Value) -> bool:
    """Return whether ``value`` views all elements of ``ancestor`` in their order."""
    view = find_view(value, ancestor) if value.shape.numel() == ancestor.shape.numel() else None
    return view is not None and view.is_contiguous()


def draw_uniform(shape: Sequence[int], seed: int = 0) -> Tensor:
    """Return numbers in [0, 1) that depend only on ``shape`` and ``seed``."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def take_sample(tensor: Tensor, class_axis: int | None = None) -> Tensor:
    """Return up to 16 positions along each axis, but all classes."""
    steps = [1 if axis == class_axis else length // 16 + 1 for axis, length in enumerate(tensor.shape)]
    return tensor[tuple(slice(None, None, step) for step in steps)]


def is_whole(tensor: Tensor) -> bool:
    """Return whether all finite elements are whole numbers."""
    return not (tensor.is_floating_point() and tensor.nan_to_num().frac().any())


def is_mask(data: Any) -> bool:
    """Return whether ``data`` is a tensor of zeros and ones."""
    return isinstance(data, Tensor) and bool(((data == 0) | (data == 1)).all())


def has_real_values(tensor: Tensor) -> bool:
    """Return whether an element is neither a whole number nor a probability."""
    return tensor.is_floating_point() and not is_whole(tensor[(tensor < -0.01) | (tensor > 1.01)])


def replace_length(shape: Sequence[int], axis: int | None, length: int = 1) -> torch.Size:
    """Return ``shape`` with ``length`` at ``axis``, or unchanged if that is ``None``."""
    return torch.Size(length if each == axis else old_length for each, old_length in enumerate(shape))


def place_on_axis(vector: Tensor, axis: int | None, ndim: int) -> Tensor:
    """Return a view of ``vector`` with ``ndim`` axes, of which all but ``axis`` have length 1."""
    return vector.view(replace_length([1] * ndim, axis, -1))
