"""The graph of one traced call: its operations and module calls, connected by the tensors between them.

A tensor is identified by its storage and represented by the node that last wrote to it. Views therefore have no node,
and a write through a view counts for the whole tensor. The graph keeps no tensor alive.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath
from lightning_mcdu.sampling.internals import disable_function_modes, has_storage
from lightning_mcdu.sampling.noise.interception import Draw

# The kind of values in a tensor. "derived": arithmetic on probabilities, whose kind only the values can show.
Origin = Literal["probs", "log_probs", "derived"] | None

# Operations have the names of their ATen operators, without leading and trailing underscores.
LINEAR_OPERATIONS = ("mm", "addmm", "mv", "addmv", "linear", "convolution")
COPY_OPERATIONS = ("to_copy", "clone", "unsafe_view")
HOST_CONSTANT = "lift_fresh"  # creates a tensor from Python or NumPy data
MODULE_OUTPUT = "module output"  # not an operation: a module call returned the node's only input
_THRESHOLD_OPERATIONS = ("lt", "le", "gt", "ge", "floor", "round", "ceil", "bernoulli")
_ORIGINS: dict[str, Origin] = {
    **dict.fromkeys(("softmax", "safe_softmax", "sigmoid"), "probs"),
    **dict.fromkeys(("log_softmax", "log_sigmoid_forward"), "log_probs"),
    **dict.fromkeys(("exp", "logsumexp", "softplus"), "derived"),
    **dict.fromkeys(LINEAR_OPERATIONS, None),
}


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operation, with the properties of its results."""

    name: str
    index: int = -1  # in `TraceGraph.nodes`; -1 for a tensor that existed before the call
    inputs: tuple[Node, ...] = ()
    input_sizes: tuple[int, ...] = ()  # the `numel()` of each argument, which may be a view
    size: int = 0  # the `numel()` of the first result
    uses_inputs: bool = False  # whether it depends on the batch
    uses_weights: bool = False
    is_random: bool = False  # whether it depends on a draw
    is_binary: bool = False  # whether it depends on numbers that are, or were thresholded to, 0 and 1
    is_floating: bool = True  # whether it has results, all of them floating-point
    is_in_place: bool = False
    is_host_read: bool = False  # whether it returns values to Python, where they can decide a branch
    has_dynamic_shape: bool = False  # whether the shape of a result depends on values
    origin: Origin = None
    draw: Draw | None = None  # the draw whose random numbers it produces


@dataclass(eq=False, repr=False)
class ModuleCall:
    """One call of a module. ``start`` and ``end`` are ticks of a clock that each entry and each return advances."""

    name: str
    start: int
    draws_before: int  # the number of draws before the entry
    nodes: range  # the indices of the nodes between entry and return, those in `outputs` included
    features: Node | None  # the first argument, if it is a floating-point tensor
    end: int = 0
    draws_after: int = 0
    outputs: dict[KeyPath, Node] = field(default_factory=dict)
    output_bytes: int = 0
    structure: Any = None  # the output on the meta device, if it precedes the first draw and has only plain tensors


BATCH_NODE = Node("batch", uses_inputs=True)
_PARAMETER = Node("parameter", uses_weights=True)
_BUFFER = Node("buffer")


class TraceGraph:
    """The nodes of one call of ``model``, in execution order. An unknown tensor counts as a part of the batch."""

    def __init__(self, model: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.calls: list[ModuleCall] = []  # in the order of entry; only in a trace with `record_calls=True`
        self.outputs: list[Node] = []  # the tensors that the model returned
        self.first_layer: Node | None = None  # the first operation that combines the batch with a parameter
        self._writers = {_get_storage_key(buffer): _BUFFER for buffer in model.buffers()}
        self._writers |= {_get_storage_key(weight): _PARAMETER for weight in model.parameters()}

    def add_parameter(self, weight: Tensor) -> None:
        """Add a parameter that the model did not have before the call, such as a sharded one that was gathered."""
        self._writers[_get_storage_key(weight)] = _PARAMETER

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node that last wrote to the storage of ``tensor``."""
        return self._writers.get(_get_storage_key(tensor), BATCH_NODE)

    def add_operation(self, name: str, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Node:
        """Add an operation that is not a view. ``results`` includes the arguments that it wrote to."""
        if not reads_values(name):
            arguments = ()
        inputs = tuple(map(self.get_node, arguments))
        node = Node(
            name,
            index=len(self.nodes),
            inputs=inputs,
            input_sizes=tuple(argument.numel() for argument in arguments),
            size=results[0].numel() if results else 0,
            uses_inputs=any(source.uses_inputs for source in inputs),
            uses_weights=any(source.uses_weights for source in inputs),
            is_random=any(source.is_random for source in inputs),
            is_binary=name in _THRESHOLD_OPERATIONS or any(source.is_binary for source in inputs),
            is_floating=bool(results) and all(result.is_floating_point() for result in results),
            is_host_read=not results,
            origin=_infer_origin(name, inputs, results),
        )
        if self.first_layer is None and node.uses_inputs and node.uses_weights:
            self.first_layer = node
        self.nodes.append(node)
        for result in results:
            self._writers[_get_storage_key(result)] = node
        return node

    def add_module_outputs(self, tensors: dict[KeyPath, Tensor]) -> dict[KeyPath, Node]:
        """Add and return a node for each tensor that a module returned. Tensors with one storage share a node."""
        keys = {path: _get_storage_key(tensor) for path, tensor in tensors.items()}
        for key in dict.fromkeys(keys.values()):
            source = self._writers.get(key, BATCH_NODE)
            self._writers[key] = replace(source, name=MODULE_OUTPUT, index=len(self.nodes), inputs=(source,), draw=None)
            self.nodes.append(self._writers[key])
        return {path: self._writers[key] for path, key in keys.items()}

    def get_operations(self) -> list[Node]:
        """Return the nodes without those of module outputs."""
        return [node for node in self.nodes if node.name != MODULE_OUTPUT]


def find_ancestors(nodes: Iterable[Node], should_expand: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Return ``nodes`` and their transitive inputs, following only the inputs of nodes that pass ``should_expand``."""
    ancestors = set(nodes)
    pending = list(ancestors)
    while pending:
        node = pending.pop()
        if should_expand(node):
            pending.extend(set(node.inputs) - ancestors)
            ancestors.update(node.inputs)
    return ancestors


def find_draw_nodes(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes of the draws that any of ``nodes`` depends on."""
    return {node for node in find_ancestors(nodes, lambda node: node.is_random) if node.draw}


def reads_values(name: str) -> bool:
    """Return whether the torch operator ``name`` reads the values of its tensor arguments, not only their metadata."""
    return not (name.endswith("_like") or name.startswith("new_") or name == HOST_CONSTANT)


def _infer_origin(name: str, inputs: Sequence[Node], results: Sequence[Tensor]) -> Origin:
    if inputs and name in COPY_OPERATIONS:
        origin = inputs[0].origin
    else:
        origin = _ORIGINS.get(name, "derived" if any(source.origin for source in inputs) else None)
    if origin and any(has_storage(result) and result.nbytes < result.untyped_storage().nbytes() for result in results):
        return "derived"  # the rest of the storage holds other values
    return origin


def _get_storage_key(tensor: Tensor) -> int:
    with disable_function_modes():
        return (has_storage(tensor) and tensor.untyped_storage().data_ptr()) or id(tensor)
