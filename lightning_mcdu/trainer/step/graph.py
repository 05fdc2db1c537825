"""The tensor operations and module calls of one step, as a graph that can be evaluated again."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath, get_by_path, get_leaves, get_tensors, is_text_list, map_leaves
from lightning_mcdu.trainer.step.calls import MetricCall, ModuleCall

_ALL = slice(None)
_CONSTANT_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_INVARIANT_TYPES = (NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format, nn.Module, Tensor)
STRUCTURAL_TYPES = (bool, str, Enum, BuiltinFunctionType, CodeType, type)  # of constants in a graph's structure
EXTERNAL: KeyPath = (sentinel("EXTERNAL"),)  # the source of data that may come from the batch by way of Python
UNRECORDED: KeyPath = (sentinel("UNRECORDED"),)  # a further one, of data that may come from a call that is not recorded


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One version of a tensor, an array or a list of texts. An in-place operation makes a new version."""

    graph: StepGraph
    index: int  # in `graph.values`
    stored: Any  # None until `data` computes it
    node: Node | None = None  # None for a leaf of the batch, a tensor of the model, or external data
    path: KeyPath = ()  # in the result of `node`, or in the batch
    sources: frozenset[KeyPath] = frozenset()  # the leaves of the batch that it depends on
    has_weights: bool = False  # it depends on a parameter
    is_stochastic: bool = False  # it may differ between passes
    operands: slice = _ALL  # those of the node's inputs whose elements it depends on
    inner: Value | None = None  # the same tensor inside a module call whose operations were recorded

    @property
    def data(self) -> Any:
        """The tensor, array or list. If it was not recorded, the nodes that compute it are run."""
        if self.stored is None:
            self.graph.compute_value(self)
        return self.stored

    @property
    def tensor(self) -> Tensor:
        """``data`` as a detached tensor of no subclass."""
        tensor: Tensor = self.data.detach()
        return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)

    @property
    def shape(self) -> torch.Size:
        """The shape of ``data``."""
        data = self.data
        return torch.Size(data.shape if hasattr(data, "shape") else [len(data)])

    @property
    def is_float(self) -> bool:
        """Whether it is a floating-point tensor. One that is not computed yet counts as such."""
        return self.stored is None or (isinstance(self.stored, Tensor) and self.stored.is_floating_point())

    @property
    def is_predicted(self) -> bool:
        """Whether it depends on both the batch and a parameter."""
        return self.has_weights and bool(self.sources)

    @property
    def func(self) -> Any:
        """The function, ``ModuleCall`` or ``MetricCall`` that made it, or ``None``."""
        return self.node and self.node.func

    @property
    def is_metric(self) -> bool:
        """Whether it is what a torchmetrics metric gives for the batch."""
        return self.node is not None and type(self.node.func) is MetricCall

    @property
    def is_model_output(self) -> bool:
        """Whether it comes from a module with parameters whose operations were not recorded."""
        func = self.node and self.node.func
        return type(func) is ModuleCall and self.inner is None and func.has_parameters

    @property
    def head(self) -> nn.Module | None:
        """The innermost module that returned it."""
        return self.func.heads.get(self.path) if type(self.func) is ModuleCall else None

    @property
    def inputs(self) -> list[Value]:
        """The inputs of its node, also those that give only a shape. A module call is one operation."""
        return self.node.inputs if self.node else []

    @property
    def inner_inputs(self) -> list[Value]:
        """Like ``inputs``, but a module call stands for the operations that were recorded inside it."""
        return [self.inner] if self.inner else self.inputs

    @property
    def parents(self) -> list[Value]:
        """The values that it is computed from, in the most detail that was recorded."""
        if self.inner:
            return [self.inner]
        return self.node.inputs[self.operands] if self.node else []

    @property
    def predicted_parents(self) -> list[Value]:
        """The parents that are predicted, each once."""
        return [parent for parent in dict.fromkeys(self.parents) if parent.is_predicted]

    def find_region(self, is_followed: Callable[[Value], bool] = bool) -> list[Value]:
        """Like ``find_ancestors``, but only back to the outputs of modules with parameters."""
        return find_ancestors([self], lambda value: is_followed(value) and not value.is_model_output)

    def find_roots(self) -> list[Value]:
        """Return the module outputs that it is computed from by plain operations, or else its parameters."""
        region = self.find_region(attrgetter("has_weights"))
        parameters = [value for value in region if value.node is None and value.has_weights]
        return [value for value in region if value.is_model_output] or parameters


class TorchState(NamedTuple):
    """The settings that a step can change around an operation."""

    device_type: str
    autocast_dtype: torch.dtype | None
    is_grad_enabled: bool


@dataclass(eq=False, slots=True)
class Node:
    """One call of a torch function, a module or a metric."""

    func: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a `Value` in place of each tensor
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    is_in_place: bool = False
    has_sizes: bool = False  # its other arguments may have been computed in Python from this batch
    follows_decision: bool = False  # Python has read a predicted integer or boolean before
    needs_step: bool = False  # only the step's own code can make this call for another batch
    is_unique: bool = False  # the same call may give another result, as a random draw does
    caller: nn.Module | None = None  # the module whose call, which is a node too, made this one
    state: TorchState | None = None  # None if it is that of the step's caller

    @property
    def calls_module(self) -> bool:
        """Whether ``func`` is a ``ModuleCall``."""
        return type(self.func) is ModuleCall

    def run(self, get_data: Callable[[Value], Any], arguments: Any = None, keeps_state: bool = True) -> Any:
        """Call ``func`` on the data of the inputs, none of which is modified.

        Args:
            arguments: A template to use in place of the recorded one.
            keeps_state: Whether to apply the autocast and gradient settings that the step chose.
        """
        args, kwargs = fill_template(arguments or self.arguments, get_data)
        if self.is_in_place:
            args = (args[0].clone(), *args[1:])
        if self.state is None or not keeps_state:
            result = self.func(*args, **kwargs)
        else:
            device_type, dtype, is_grad_enabled = self.state
            autocast = torch.autocast(device_type, dtype, enabled=dtype is not None)
            with autocast, torch.set_grad_enabled(is_grad_enabled or torch.is_grad_enabled()):
                result = self.func(*args, **kwargs)
        return args[0] if self.is_in_place else result


class PackedObject(NamedTuple):
    """An argument that is no plain container, such as a dataclass or a graph, and the values of its tensors."""

    template: Any
    values: dict[KeyPath, Value]

    def __repr__(self) -> str:
        return repr((type(self.template), self.values))


def make_template(argument: Any, get_value: Callable[[Any], Value]) -> Any:
    """Return ``argument`` with ``get_value(data)`` in place of each tensor, array and list of texts."""
    kind = type(argument)
    if kind in _CONSTANT_TYPES:
        return argument
    if isinstance(argument, Tensor | np.ndarray) or is_text_list(argument):
        return get_value(argument)
    if kind in (tuple, list):
        return kind([make_template(item, get_value) for item in argument])
    if kind is dict:
        return {key: make_template(item, get_value) for key, item in argument.items()}
    if kind is slice:
        return slice(*make_template((argument.start, argument.stop, argument.step), get_value))
    if isinstance(argument, nn.Module) or not get_tensors(argument):
        return argument
    values: dict[KeyPath, Value] = {}

    def note_leaf(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            values[path] = get_value(leaf)
        return leaf

    return PackedObject(map_leaves(argument, note_leaf), values)


def fill_template(template: Any, get_data: Callable[[Value], Any], unpack: bool = True) -> Any:
    """Return ``template`` with ``get_data(value)`` in place of each ``Value``. ``unpack=False`` gives a template."""
    kind = type(template)
    if kind is Value:
        return get_data(template)
    if kind in (tuple, list):
        return kind(
            [item if type(item) in _CONSTANT_TYPES else fill_template(item, get_data, unpack) for item in template]
        )
    if kind is dict:
        return {key: fill_template(item, get_data, unpack) for key, item in template.items()}
    if kind is slice:
        return slice(*fill_template((template.start, template.stop, template.step), get_data, unpack))
    if kind is not PackedObject:
        return template
    data = fill_template(template.values, get_data, unpack)
    if not unpack:
        return PackedObject(template.template, data)
    return map_leaves(template.template, lambda path, leaf: data.get(path, leaf))


def list_constants(template: Any) -> list[Any]:
    """Return the arguments of a node that are no values, and that may differ between batches."""
    kind = type(template)
    if kind in (tuple, list, dict):
        items = template.values() if kind is dict else template
        return [each for item in items if type(item) is not Value for each in list_constants(item)]
    if kind is slice:
        return list_constants((template.start, template.stop, template.step))
    if kind is FunctionType and not template.__closure__:
        return [template.__code__, *list_constants(template.__defaults__)]
    if kind is PackedObject:
        return [template] if list_constants(get_leaves(template.template)) else []
    return [] if isinstance(template, _INVARIANT_TYPES) else [template]


class CallEffects(NamedTuple):
    """Why the same call could give another result."""

    is_random: bool = False
    changes_module: bool = False


class StepGraph:
    """The values and nodes of one step on one batch, each in the order of its creation.

    Args:
        run_nodes: ``run_nodes(compute, calls_module)`` calls ``compute`` in the context that the step ran in.
    """

    def __init__(self, batch: Any, run_nodes: Callable[[Callable[[], None], bool], None]) -> None:
        self.batch = batch
        self.run_nodes = run_nodes
        self.values: list[Value] = []
        self.leaves: dict[KeyPath, Value] = {}  # the tensors of the batch, as they were before the step
        self.nodes: list[Node] = []  # only those that the step called
        self.logged: list[Value] = []
        self.escaped_paths: set[KeyPath] = set()  # the leaves that the step converts to Python values, or keeps
        self.error: Exception | None = None  # what ended a dry run
        self.effects = CallEffects()  # of a dry run
        self.structure: list[object] = []  # equal for two graphs that differ only in their data and sizes
        self.size = 0  # the number of samples, which `assign_samples` sets
        self.time_first_paths: frozenset[KeyPath] = frozenset()  # the leaves with their samples on the second axis
        self.layouts: dict[Value, Any] = {}  # the cache of `trace_samples`

    def add_value(self, data: Any, **fields: Any) -> Value:
        """Append a ``Value`` with these fields."""
        self.values.append(Value(self, len(self.values), data, **fields))
        return self.values[-1]

    def add_leaf(self, path: KeyPath) -> Value:
        """Append the tensor at ``path`` in the batch."""
        self.structure.append(path)
        self.leaves[path] = self.add_value(get_by_path(self.batch, path), path=path, sources=frozenset([path]))
        return self.leaves[path]

    def get_leaves(self, paths: Container[KeyPath]) -> list[Value]:
        """Return the leaves at ``paths``, in the order of the batch."""
        return [leaf for path, leaf in self.leaves.items() if path in paths]

    def add_node(self, node: Node) -> Node:
        """Append ``node``, whose outputs the caller adds next."""
        self.nodes.append(node)
        constants = [
            each for each in list_constants(node.arguments) if isinstance(each, STRUCTURAL_TYPES) or not node.has_sizes
        ]
        input_indices = [value.index for value in node.inputs]
        self.structure.append((node.func, len(self.values), *input_indices, None, *constants))
        return node

    def add_output(self, node: Node, data: Any, path: KeyPath = (), **fields: Any) -> Value:
        """Append a result of ``node``, which inherits what its parents depend on."""
        value = self.add_value(data, node=node, path=path, **fields)
        for operand in value.parents:
            value.sources |= operand.sources
            value.has_weights |= operand.has_weights
            value.is_stochastic |= operand.is_stochastic
        node.outputs.append(value)
        return value

    def apply(self, func: Callable[..., Any], *args: Any, has_sizes: bool = False) -> Value:
        """Append the result of a call that the step did not make."""
        inputs: list[Value] = []
        fill_template(args, inputs.append)
        return self.add_output(Node(func, (args, {}), inputs, has_sizes=has_sizes), None)

    def copy_values(
        self, values: Iterable[Value], mapping: dict[Value, Value], nodes: dict[Node, Node] | None = None
    ) -> None:
        """Append copies of ``values`` and of their nodes, whose results are not computed yet.

        Args:
            mapping: What stands for each value in the copies. It gains the copies. Any other value stands for itself.
            nodes: The same for nodes, such as those that this graph has already, without their outputs.
        """

        def get_copy(value: Value) -> Value:
            return mapping.get(value, value)

        nodes = {} if nodes is None else nodes
        for value in (each for each in values if each not in mapping):
            copied = replace(value, graph=self, index=len(self.values), inner=value.inner and get_copy(value.inner))
            mapping[value] = copied
            self.values.append(copied)
            if node := value.node:
                if node not in nodes:
                    arguments = fill_template(node.arguments, get_copy, unpack=False)
                    nodes[node] = replace(node, arguments=arguments, inputs=[*map(get_copy, node.inputs)], outputs=[])
                copied.node = nodes[node]
                copied.stored = None
                nodes[node].outputs.append(copied)

    def copy_operations(self, values: Iterable[Value], mapping: dict[Value, Value]) -> None:
        """Like ``copy_values``, but the recorded operations inside a module call stand for that call."""
        nodes: dict[Node, Node] = {}
        for value in values:
            if value.inner:
                mapping[value] = mapping[value.inner]
            self.copy_values([value], mapping, nodes)

    def copy_with_input(self, output: Value, value: Value, replacement: Value) -> Value:
        """Append and return a copy of ``output`` that is computed from ``replacement`` instead of ``value``."""
        ancestors = find_ancestors([output])
        dependent = find_descendants([value], ancestors) - {value}
        mapping = {value: replacement}
        self.copy_operations([each for each in ancestors if each in dependent], mapping)
        return mapping[output]

    @contextmanager
    def discard_new_values(self) -> Iterator[None]:
        """Remove the values that are appended in this context, so that later ones have the same index in each batch."""
        value_count = len(self.values)
        try:
            yield
        finally:
            for value in self.values[value_count:]:  # see `release_data`
                value.stored = None
            del self.values[value_count:]

    def compute_value(self, value: Value) -> None:
        """Run the nodes that ``value`` needs and whose results are not stored."""
        ancestors = find_ancestors([value], lambda each: each.stored is None, "inputs")
        nodes = dict.fromkeys(each.node for each in ancestors if each.stored is None and each.node)

        def compute() -> None:
            for node in nodes:
                if getattr(node.func, "reads_state", False) and (previous := node.inputs[-1].node) not in nodes:
                    assert previous
                    previous.run(attrgetter("stored"))
                result = node.run(attrgetter("stored"))
                for output in node.outputs:
                    output.stored = get_by_path(result, output.path)

        self.run_nodes(compute, any(node.calls_module for node in nodes))

    def get_model_sources(self) -> frozenset[KeyPath]:
        """Return the leaves of the batch that first meet a parameter. There are none unless the step runs the model."""
        return next((value.sources for value in self.values if value.is_predicted), frozenset())

    def release_predictions(self) -> None:
        """Free the tensors that the passes compute."""
        for value in self.values:
            if value.is_stochastic:
                value.stored = None

    def release_data(self) -> None:
        """Free the tensors now. Values and nodes refer to each other, so that only the garbage collector would."""
        self.batch = None
        for value in self.values:
            if value.node or value.sources:
                value.stored = None


class Signatures:
    """Numbers that are equal for two values that were computed from the same data in the same way."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._by_value: dict[Value, int] = {}

    def get(self, value: Value) -> int:
        """Return the signature of ``value``."""
        for each in find_ancestors([value], lambda each: each not in self._by_value, "inputs"):
            node, key = each.node, each
            if each not in self._by_value and node and not node.is_unique:
                arguments = fill_template(node.arguments, lambda operand: [self._by_value[operand]], unpack=False)
                key = node.func, each.path, node.state, repr(arguments)  # type: ignore[assignment]
            self._by_value.setdefault(each, self._numbers.setdefault(key, len(self._numbers)))
        return self._by_value[value]


def find_ancestors(
    values: Iterable[Value], is_followed: Callable[[Value], bool] = bool, relation: str = "parents"
) -> list[Value]:
    """Return ``values`` and all that they are computed from, in the order of the graph.

    Args:
        is_followed: Whether to include the parents of a value.
        relation: The property of ``Value`` to follow: "parents", "inputs" or "inner_inputs".
    """
    found = set(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        if value.node and is_followed(value):
            parents = set(getattr(value, relation)) - found
            found |= parents
            pending += parents
    return sorted(found, key=attrgetter("index"))


def find_descendants(values: Iterable[Value], among: Iterable[Value]) -> set[Value]:
    """Return ``values``, and those of ``among``, in the order of the graph, that are computed from one of them."""
    found = set(values)
    for value in among:
        if not found.isdisjoint(value.parents):
            found.add(value)
    return found


def get_batch_paths(values: Iterable[Value]) -> frozenset[KeyPath]:
    """Return the leaves of the batch that any of ``values`` is known to depend on."""
    return frozenset().union(*(value.sources for value in values)) - {EXTERNAL, UNRECORDED}
