"""Dropout that the step's own code applies only under ``if self.training``, so that no recording contains it."""

from collections import Counter
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from torch import nn

from lightning_mcdu.trainer.step.calls import ModuleCall
from lightning_mcdu.trainer.step.graph import Node, StepGraph, Value, fill_template
from lightning_mcdu.trainer.step.operators import bind_dropout_arguments, is_dropout


class Edge(NamedTuple):
    """An input of a node, in any graph of a step."""

    caller: nn.Module | None
    consumer: Any  # the node's function
    call_number: int  # among the caller's calls of that function
    input_index: int
    producer: Any  # the function that made the input


class DropoutCall(NamedTuple):
    """One call of dropout, whose result may go to several edges."""

    func: Any
    args: tuple[Any, ...]  # after the input
    result_index: int  # in the graph that recorded it


type DropoutCalls = dict[Edge, DropoutCall]


class EdgeCounter:
    """Names the inputs of a graph's nodes, which it must get in their order."""

    def __init__(self) -> None:
        self._call_counts: Counter[tuple[object, object]] = Counter()

    def list_edges(self, node: Node) -> list[tuple[Edge, Value]]:
        """Count ``node``, and return each of its inputs with its edge."""
        self._call_counts[node.caller, node.func] += 1
        number = self._call_counts[node.caller, node.func]
        inputs = enumerate(node.inputs)
        return [(Edge(node.caller, node.func, number, index, value.func), value) for index, value in inputs]


class DropoutInserter:
    """Adds ``calls`` to ``graph`` while it is recorded, with dropout off. The step does not make them."""

    def __init__(self, graph: StepGraph, calls: DropoutCalls) -> None:
        self._graph = graph
        self._calls = calls
        self._counter = EdgeCounter()
        self._outputs: dict[tuple[DropoutCall, Value], Value] = {}

    def redirect_inputs(self, node: Node) -> None:
        """Call this for each node, before it is added to the graph."""
        if self._calls:
            edges = self._counter.list_edges(node)
            node.inputs = [self._add_call(self._calls.get(edge), value, node.caller) for edge, value in edges]
            inputs = iter(node.inputs)
            node.arguments = fill_template(node.arguments, lambda _: next(inputs), unpack=False)

    def _add_call(self, call: DropoutCall | None, value: Value, caller: nn.Module | None) -> Value:
        if call is None:
            return value
        if (call, value) not in self._outputs:
            node = self._graph.add_node(Node(call.func, ((value, *call.args), {}), [value], caller=caller))
            path = (None,) if node.calls_module else ()
            self._outputs[call, value] = self._graph.add_output(node, value.stored, path, is_stochastic=True)
        return self._outputs[call, value]


def find_added_dropout(graph: StepGraph, training_graph: StepGraph) -> DropoutCalls:
    """Return the dropout calls that ``training_graph`` has on edges of ``graph``. It may have other operations too."""
    counter = EdgeCounter()
    edges = [counter.list_edges(node) for node in graph.nodes]
    calls: DropoutCalls = {}
    functions = [node.func for node in graph.nodes], [node.func for node in training_graph.nodes]
    for start, training_start, length in SequenceMatcher(None, *functions, autojunk=False).get_matching_blocks():
        for offset in range(length):
            inputs = training_graph.nodes[training_start + offset].inputs
            for (edge, _), value in zip(edges[start + offset], inputs, strict=False):
                if (call := _read_call(value)) and value.func != edge.producer == value.inputs[0].func:
                    calls[edge] = call
    return calls


def _read_call(value: Value) -> DropoutCall | None:
    """Return the call that made ``value``, if it is one of a dropout function or layer."""
    node = (value.inner or value).node
    if not (node and is_dropout(node) and len(value.inputs) == 1):
        return None
    if value.inner:
        return DropoutCall(ModuleCall(value.func.module, skips_hooks=False), (), value.index)
    return DropoutCall(value.func, (bind_dropout_arguments(node)["p"], False), value.index)
