"""The dispatch mode that builds the graph of one call, TorchScript's operations included."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, override

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_tensors, is_plain_tensor, map_leaves, walk_tree
from lightning_mcdu.sampling.discovery.graph import (
    COPY_OPERATIONS,
    HOST_CONSTANT,
    LINEAR_OPERATIONS,
    ModuleCall,
    Node,
    Origin,
    TraceGraph,
)
from lightning_mcdu.sampling.internals import (
    TorchDispatchMode,
    disable_dispatch_modes,
    disable_function_modes,
    get_written_arguments,
)
from lightning_mcdu.sampling.noise.interception import Draw, Interceptor
from lightning_mcdu.sampling.state.weights import WeightGuard

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_IGNORED_OPERATIONS = (*COPY_OPERATIONS, "draw")
_HOST_READ_OPERATIONS = ("local_scalar_dense", "is_nonzero", "equal", "item")


@dataclass
class Footprint:
    """The bytes that one call writes. Each list holds a value for deterministic results, then one for random ones."""

    largest: list[int] = field(default_factory=lambda: [0, 0])  # the size of the largest result
    total: list[int] = field(default_factory=lambda: [0, 0])
    count: int = 0  # the number of operations with a random result
    weight: int = 0  # the size of the largest matrix or kernel
    weights: int = 0  # the total size of the matrices and kernels

    def add_result(self, byte_count: int, is_random: bool) -> None:
        """Count the result of one operation."""
        self.largest[is_random] = max(self.largest[is_random], byte_count)
        self.total[is_random] += byte_count
        self.count += is_random


class Tracer(TorchDispatchMode):
    """Adds each operation to ``graph``, and reports the draws of torch's own kernels to ``interceptor``.

    Args:
        graph: An empty graph.
        interceptor: The function mode of the same call.
        guard: Is notified before each write to a tensor.
        device: The device whose generator is checked for draws, besides the CPU's.
        get_host_state: Returns the state of Python's and NumPy's generators.
    """

    def __init__(
        self,
        graph: TraceGraph,
        interceptor: Interceptor,
        guard: WeightGuard,
        device: torch.device,
        get_host_state: Callable[[], bytes],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self.guard = guard
        self.footprint = Footprint()
        self.channels: set[int] = set()  # the output channel counts of two-dimensional convolutions
        self.half_precision = False
        self.host_state_at_first_layer: bytes | None = None
        self._interceptor = interceptor
        self._device = device
        self._get_host_state = get_host_state
        self._initial_rng_state = self._get_rng_state()
        self._tick = 0

    @property
    def operations(self) -> list[str]:
        """The names of the operations in execution order, without copies."""
        return [node.name for node in self.graph.get_operations() if node.name not in _IGNORED_OPERATIONS]

    def get_origin(self, tensor: Tensor) -> Origin:
        """Return the kind of values in a tensor of the traced call."""
        return self.graph.get_node(tensor).origin

    def has_untraced_draws(self) -> bool:
        """Return whether code outside the dispatcher, such as a C++ extension, has used torch's generator."""
        is_supplied = all(draw.supplied for draw in self._interceptor.draws)
        return is_supplied and self._has_drawn_since(self._initial_rng_state)

    def record_draw(self, draw: Draw, values: Tensor) -> None:
        """Record the random numbers that the interceptor created for ``draw``."""
        _mark_draw(self.graph.add_operation("draw", (), [values]), draw)
        self.footprint.add_result(_count_bytes(values), is_random=True)

    def record_operation(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> Node:
        """Record an operation that is not a view, and return its node."""
        node = self.graph.add_operation(name, arguments, results)
        if node is self.graph.first_layer:
            self.host_state_at_first_layer = self._get_host_state()
        if not results or _is_constant(node):
            return node
        self.footprint.add_result(_count_bytes(results[0]), node.is_random)
        self.half_precision |= results[0].dtype in _HALF_DTYPES
        if name in LINEAR_OPERATIONS:
            operands = zip(arguments, node.inputs, strict=True)
            weight_sizes = [_count_bytes(tensor) for tensor, source in operands if _is_constant(source)]
            self.footprint.weight = max([self.footprint.weight, *weight_sizes])
            self.footprint.weights += sum(weight_sizes)
        if name == "convolution" and results[0].ndim == 4:
            self.channels.add(results[0].shape[1])
        return node

    def record_call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the ``forward`` of the module ``name``, and record the call."""
        graph = self.graph
        draws = self._interceptor.draws
        first_argument = next(iter((*args, *kwargs.values())), None)
        with disable_function_modes():
            has_features = isinstance(first_argument, Tensor) and first_argument.is_floating_point()
        features = graph.get_node(first_argument) if has_features else None  # type: ignore[arg-type]
        first_node_index = len(graph.nodes)
        self._tick += 1
        call = ModuleCall(name, self._tick, len(draws), range(0), features)
        graph.calls.append(call)
        try:
            output = forward(*args, **kwargs)
            call.draws_after = len(draws)
            self._record_output(call, output)
            return output
        finally:  # the model may catch an exception of `forward`
            self._tick += 1
            call.end = self._tick
            call.draws_after = len(draws)
            call.nodes = range(first_node_index, len(graph.nodes))

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        kwargs = kwargs or {}
        with disable_function_modes():
            written = get_tensors(get_written_arguments(func, args, kwargs))
            self.guard.before_write(written)
            is_custom = func.namespace not in ("aten", "prim")  # such as flash-attn's, which draw without the tag
            can_draw = is_custom or torch.Tag.nondeterministic_seeded in func.tags
            rng_state = self._get_rng_state() if can_draw else None
            output = func(*args, **kwargs)
            results = get_tensors(output) + written
            # The graph follows a view by its storage, which a nested tensor does not expose.
            is_view = func.is_view and name != HOST_CONSTANT and not any(tensor.is_nested for tensor in results)
            if is_view or not (results or name in _HOST_READ_OPERATIONS):
                return output
            arguments = get_tensors((args, kwargs))
            node = self.record_operation(name, arguments, results)
            node.is_in_place = bool(written)
            node.has_dynamic_shape = _has_dynamic_shape(func, arguments)
            if rng_state and results and (kwargs.get("generator") is not None or self._has_drawn_since(rng_state)):
                draw = self._record_native_draw(node, args, results[0])
                draw.is_dropout |= is_custom and _is_dropout_of(results[0], next(iter(args), None))
        return output

    def _record_output(self, call: ModuleCall, output: Any) -> None:
        with disable_function_modes(), disable_dispatch_modes():
            parts = walk_tree(output)
            tensors = {path: part for path, part, _ in parts if isinstance(part, Tensor)}
            call.outputs = self.graph.add_module_outputs(tensors)
            call.output_bytes = sum(map(_count_bytes, tensors.values()))
            if tensors and not call.draws_after and all(_is_plain_part(part, is_leaf) for _, part, is_leaf in parts):
                call.structure = map_leaves(output, lambda _, leaf: None if leaf is None else leaf.to("meta"))

    def _record_native_draw(self, node: Node, args: Any, values: Tensor) -> Draw:
        """Record that the operation of ``node`` drew from torch's generator."""
        draw = self._interceptor.add_native_draw(node.name.replace("_", " "))
        draw.shape = () if values.is_nested else tuple(values.shape)
        draw.is_dropout |= node.name == "native_dropout"
        _mark_draw(node, draw)
        if not self._interceptor.supply:  # scripted and exported dropout is replaced by its mean too
            if node.name == "bernoulli" and len(args) > 1 and isinstance(args[1], float):
                values.fill_(args[1])
            elif node.name == "native_dropout":
                values.copy_(args[0])
        return draw

    def _get_rng_state(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def _has_drawn_since(self, rng_state: list[Tensor]) -> bool:
        """Return whether a generator has advanced. Attention and recurrent kernels can draw, but often do not."""
        return not all(map(torch.equal, rng_state, self._get_rng_state(), strict=True))


def _mark_draw(node: Node, draw: Draw) -> None:
    node.draw = draw
    node.is_random = True
    node.is_binary = draw.site.kind == "bernoulli"


def _has_dynamic_shape(func: Any, arguments: list[Tensor]) -> bool:
    if func is torch.ops.aten.index.Tensor:  # it has the tag for integer indices too
        return any(index.dtype == torch.bool for index in arguments[1:])
    return torch.Tag.dynamic_output_shape in func.tags


def _is_constant(node: Node) -> bool:
    return not (node.uses_inputs or node.is_random)


def _is_plain_part(part: object, is_leaf: bool) -> bool:
    if is_leaf:
        return part is None or is_plain_tensor(part)
    return isinstance(part, tuple | list | dict)


def _is_dropout_of(result: Tensor, source: object) -> bool:
    """Return whether ``result`` is ``source`` with some elements zeroed and the others scaled by one factor."""
    if not (isinstance(source, Tensor) and is_plain_tensor(source) and source.shape == result.shape):
        return False
    factors = (result / source)[result != 0]
    return len(factors) < int(source.count_nonzero()) and factors.allclose(factors[:1], rtol=0.02)


def _count_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
