"""The recorded operations from a batch's inputs to its predictions, which the passes run in place of the step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import get_by_path
from lightning_mcdu.trainer.step.calls import ModuleCall
from lightning_mcdu.trainer.step.graph import Node, Signatures, StepGraph, Value, find_ancestors
from lightning_mcdu.trainer.step.layout import trace_samples
from lightning_mcdu.trainer.step.operators import RESHAPES, bind_dropout_arguments, is_dropout

type OutputValues = Mapping[str, tuple[Value, ...]]


class ProgramPlan:
    """Which values of a graph are computed in the passes. It holds for all graphs of the same structure.

    The others keep the data that the step gave them, and so do the step's own random draws.

    Args:
        size: The number of samples, which is that of the predictions' rows.
        omits_labels: Whether to pass ``None`` for a module's keyword arguments that only its loss reads.

    Attributes:
        input_axes: For the index of each value with a row for each sample: its name and its sample axis.
        constant_indices: The other values that are not computed.
    """

    def __init__(self, graph: StepGraph, outputs: OutputValues, size: int, omits_labels: bool) -> None:
        pending = [value for values in outputs.values() for value in values]
        read_values = set(find_ancestors(pending) if omits_labels else graph.values)
        self.substitutes = find_substitutes(graph)
        self.constant_indices: list[int] = []
        self.omitted_indices: set[int] = set()
        self.replayed_indices: list[int] = []
        sample_axes: dict[Value, int] = {}
        visited: set[Value] = set()
        while pending:
            index = pending.pop().index
            value = graph.values[self.substitutes.get(index, index)]
            if value in visited:
                continue
            visited.add(value)
            layout = trace_samples(value) if value.sources and not value.is_stochastic else None
            order = layout and layout.get_order(graph.size)
            if value.node and (value.is_stochastic or not value.sources or order in ("grouped", "interleaved")):
                self.replayed_indices.append(value.index)
                keywords = value.node.arguments[1].values() if value.inner else ()
                omitted = {each for each in keywords if isinstance(each, Value)} - read_values
                self.omitted_indices.update(each.index for each in omitted)
                pending += set(value.inputs) - omitted
            elif layout and order == "single":
                sample_axes[value] = layout.axis
            elif value.sources and value.shape[:1] == (size,):
                sample_axes[value] = 0
            else:
                self.constant_indices.append(value.index)
        self._sort_replayed(graph)
        self.input_axes: dict[int, tuple[str, int]] = {}
        for value in sorted(sample_axes, key=lambda value: value.index):
            # A leaf of the batch keeps its key, by which an "attention_mask" is known.
            name = value.path[-1] if value.node is None and value.path else None
            is_free = isinstance(name, str) and all(name != taken for taken, _ in self.input_axes.values())
            self.input_axes[value.index] = str(name if is_free else len(self.input_axes)), sample_axes[value]

    def _sort_replayed(self, graph: StepGraph) -> None:
        """An operation inside a module comes after that module's call, if it reads a tensor that the module returns."""
        ranks: dict[int, int] = {}
        for index in sorted(self.replayed_indices):
            inputs = (self.substitutes.get(each.index, each.index) for each in graph.values[index].inputs)
            ranks[index] = max([index, *(ranks.get(each, each) for each in inputs)])
        self.replayed_indices.sort(key=lambda index: (ranks[index], ranks[index] != index, index))

    def read_inputs(self, graph: StepGraph) -> dict[str, Any]:
        """Return the inputs of a ``Program`` for ``graph``, each ``[samples, ...]``."""
        return {name: _move_axis(graph.values[index].data, axis, 0) for index, (name, axis) in self.input_axes.items()}


def _move_axis(data: Any, source: int, destination: int) -> Any:
    return data if source == destination else data.movedim(source, destination)


def find_substitutes(graph: StepGraph) -> dict[int, int]:
    """Return the value that the passes compute in place of another, by their indices.

    A tensor that a module returns is computed by calling that module, so that its code sees its mode flag. Of equal
    calls, as in a loop of passes that the user wrote, only the first is made.
    """
    substitutes: dict[int, int] = {}
    signatures = Signatures()
    first_calls: dict[int, Value] = {}
    for value in reversed(graph.values):
        if value.inner and value.inner not in value.inputs:
            substitutes[value.inner.index] = substitutes.get(value.index, value.index)
    for value in graph.values:
        # Two dropout layers on one input are two draws, but two calls of a model that drew are the user's own passes.
        is_call = value.node and value.node.calls_module and value.node.caller is None
        if is_call and (value.func.has_drawn or value.has_weights):
            first = first_calls.setdefault(signatures.get(value), value)
            if first is value or value.func.has_drawn or _are_results_equal(first, value):
                substitutes[value.index] = first.index
    return substitutes


def _are_results_equal(first: Value, second: Value) -> bool:
    """Whether two equal calls gave the same, which those of a module with a state do not."""
    if first.stored is None or second.stored is None:
        return True
    return first.shape == second.shape and torch.allclose(first.tensor, second.tensor, 1e-3, 1e-5, equal_nan=True)


class Program:
    """Computes the predictions of one batch, or of any rows of it, from the inputs of ``ProgramPlan.read_inputs``.

    It stays valid once ``graph`` has released its data.

    Attributes:
        key: Equal for programs with the same operations.
        has_recorded_noise: Whether the step's own call drew random numbers in these operations.
    """

    def __init__(self, model: nn.Module, graph: StepGraph, plan: ProgramPlan, outputs: OutputValues, size: int) -> None:
        self._model = model
        self._plan = plan
        self._outputs = outputs
        self._size = size
        self._constants = {index: graph.values[index].data for index in plan.constant_indices}
        self._constants = dict.fromkeys(plan.omitted_indices) | self._constants
        self._results: dict[Node, list[Value]] = {}
        for value in (graph.values[index] for index in plan.replayed_indices):
            assert value.node
            self._results.setdefault(value.node, []).append(value)
        nodes = list(self._results)
        self._last_uses: dict[int, Node | None] = {self._resolve(each): node for node in nodes for each in node.inputs}
        self._last_uses |= {self._resolve(value): None for values in outputs.values() for value in values}
        self.key = tuple((node.func, node.state, len(node.inputs)) for node in nodes), tuple(plan.input_axes.values())
        has_data = any(graph.values[index].sources for index in plan.constant_indices)
        self._has_batch_data = has_data or any(node.has_sizes or node.is_unique for node in nodes)
        self.has_recorded_noise = any(map(_has_drawn, nodes))
        self.module_calls = [node.func for node in nodes if isinstance(node.func, ModuleCall)]

    @property
    def is_specific(self) -> bool:
        """Whether it holds sizes, data or attributes of its own batch, so that it serves no later one."""
        return self._has_batch_data or any(call.sets_attributes for call in self.module_calls)

    def _resolve(self, value: Value) -> int:
        return self._plan.substitutes.get(value.index, value.index)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, list[Tensor]]:
        axes = self._plan.input_axes
        data = {index: _move_axis(inputs[name], 0, axis) for index, (name, axis) in axes.items()}
        row_count = next((len(inputs[name]) for name, _ in axes.values()), self._size)

        def get_data(value: Value) -> Any:
            if (index := self._resolve(value)) in data:
                return data[index]
            constant = self._constants[index]  # the module that gets it may overwrite it
            return constant.clone() if value.sources and isinstance(constant, Tensor) else constant

        for node, values in self._results.items():
            result = node.run(get_data, self._adapt_arguments(node, row_count))
            for value in values:
                data[value.index] = get_by_path(result, value.path)
            del result
            for index in map(self._resolve, node.inputs):
                if self._last_uses[index] is node:
                    data.pop(index, None)
        return {name: list(map(get_data, values)) for name, values in self._outputs.items()}

    def _adapt_arguments(self, node: Node, row_count: int) -> Any:
        """Return the arguments with the model's mode flag for dropout, and a leading size that fits ``row_count``."""
        args, kwargs = node.arguments
        if is_dropout(node):
            bound = bind_dropout_arguments(node)
            options = {"inplace": True} if node.is_in_place else {}
            return (bound["input"], bound["p"], bound["train"] or self._model.training), options
        if row_count == self._size or not node.has_sizes or (node.inputs and node.func not in RESHAPES):
            return None
        position = 1 if node.inputs else 0
        return tuple(self._resize(each, row_count) if at == position else each for at, each in enumerate(args)), kwargs

    def _resize(self, size: Any, row_count: int) -> Any:
        if isinstance(size, tuple | list) and size:
            return [self._resize(size[0], row_count), *size[1:]]
        is_multiple = type(size) is int and size > 0 and size % self._size == 0
        return size // self._size * row_count if is_multiple else size

    def __deepcopy__(self, memo: object) -> Program:
        """A program travels among the inputs, which are copied for each call."""
        return self


def _has_drawn(node: Node) -> bool:
    if isinstance(node.func, ModuleCall):
        return node.func.has_drawn
    return is_dropout(node) and bool(bind_dropout_arguments(node)["train"])
