"""Rewrite the graph of single passes into one that stacks all passes along the batch axis.

A node that depends on no mask is computed once, on the plain batch. Where a mask first meets its value, the rows are
repeated. The symbolic shapes of the trace show which axis holds the samples.
"""

from collections.abc import Sequence
from operator import mul
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from lightning_mcdu.serving.constants import MAX_CONSTANT_BYTES

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
# Each of these returns the values of its input if it keeps the shape.
_SHAPE_OPERATIONS = (*_RESHAPES, aten.slice.Tensor, aten.expand.default, aten.detach.default, aten.alias.default)


def simplify_graph(graph: Graph) -> None:
    """Bypass the calls that change nothing or repeat an earlier call. Without side effects, a view equals a copy."""
    first_nodes: dict[tuple[object, str], Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if node.target in _RESHAPES:
            node.target = aten.reshape.default  # unlike `view`, it accepts a request with any strides
            if (source := node.all_input_nodes[0]).target is aten.reshape.default:
                node.update_arg(0, source.args[0])
        if _is_identity(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif (first_node := first_nodes.setdefault((node.target, repr((node.args, node.kwargs))), node)) is not node:
            node.replace_all_uses_with(first_node)


def _is_identity(node: Node) -> bool:
    if node.target in _SHAPE_OPERATIONS:
        return str(node.meta["val"].shape) == str(node.all_input_nodes[0].meta["val"].shape)  # `==` would add guards
    if node.target is aten.permute.default:
        return bool(node.args[1] == list(range(node.meta["val"].ndim)))
    if node.target is aten.cat.default:
        return bool(node.args[0] == node.all_input_nodes[:1])
    return node.target is aten.clone.default and not node.kwargs


def _find_descendants(graph: Graph, sources: Sequence[Node]) -> set[Node]:
    """Return ``sources`` and the nodes that depend on their values, and not only on their shapes."""
    descendants = set(sources)
    for node in graph.nodes:
        if not descendants.isdisjoint(node.all_input_nodes) and not _is_size(node):
            descendants.add(node)
    return descendants


def _is_size(node: Node) -> bool:
    return node.target is aten.sym_size.int


class GraphStacker:
    """Builds the stacked graph, whose inputs are those of ``source`` without ``positions``.

    Args:
        source: A graph without side effects.
        inputs: The placeholders of the request's tensors that have a batch axis.
        positions: The placeholders that hold the pass of each row, one for each group of passes.

    Attributes:
        graph: The new graph.
        max_sample_bytes: The largest stacked tensor, for one sample.
    """

    def __init__(self, source: Graph, inputs: Sequence[Node], positions: Sequence[Node]) -> None:
        self.graph = Graph()
        self.max_sample_bytes = 1
        self._source = source
        self._batch_symbol = inputs[0].meta["val"].shape[0].node.expr
        self._data_nodes = _find_descendants(source, inputs)
        self._masked_nodes = _find_descendants(source, positions)
        self._plain: dict[Node, Node] = {}
        for node in source.find_nodes(op="placeholder"):
            if node not in positions:
                self._plain[node] = self.graph.placeholder(node.name)
        self._batch_size = self.graph.call_function(aten.sym_size.int, (self._plain[inputs[0]], 0))
        for node in source.nodes:
            if node.op not in ("placeholder", "output") and node not in self._masked_nodes:
                self._add_plain_node(node)

    def get_plain(self, node: Node) -> Node:
        """Return the node that computes ``node`` once for each sample."""
        return self._plain[node]

    def stack_passes(self, output: Node, position: Node, pass_count: int) -> Node:
        """Return the node that computes ``output`` for ``pass_count`` passes, as ``[samples, passes, ...]``."""
        single_sample = self._stack_nodes(position, pass_count, 1, {})
        stacked = self._stack_nodes(position, pass_count, self._batch_size, single_sample)
        return self.graph.call_function(aten.unflatten.int, (stacked[output], 0, [self._batch_size, pass_count]))

    def _stack_nodes(
        self, position: Node, pass_count: int, batch_size: Node | int, single_sample: dict[Node, Node]
    ) -> dict[Node, Node]:
        """Return each node's copy for all passes. A small mask repeats its copy in ``single_sample``, a constant."""
        call = self.graph.call_function
        passes = call(aten.arange.default, (pass_count,), {"device": position.meta["val"].device})
        stacked = {position: call(aten.repeat.default, (passes, [batch_size]))}
        row_count = call(mul, (batch_size, pass_count))
        for node in self._source.nodes:
            if node.op == "output" or node is position:
                continue
            value = node.meta.get("val")
            axis = self._find_sample_axis(value)
            is_masked = node in self._masked_nodes
            is_data = node in self._data_nodes
            byte_count = self._count_sample_bytes(value) * pass_count
            is_small_mask = is_masked and not is_data and byte_count <= MAX_CONSTANT_BYTES
            if _is_size(node) and (factor := self._get_batch_factor(value)):
                stacked[node] = row_count if factor == 1 else call(mul, (row_count, factor))
            elif axis is not None and is_data and not is_masked:
                stacked[node] = call(aten.repeat_interleave.self_int, (self._plain[node], pass_count, axis))
            elif axis is not None and is_small_mask and node in single_sample:
                repeats = [batch_size if each == axis else 1 for each in range(value.ndim)]
                stacked[node] = call(aten.repeat.default, (single_sample[node], repeats))
            elif node in self._plain and all(stacked.get(each) is self._plain[each] for each in node.all_input_nodes):
                stacked[node] = self._plain[node]
            elif node.op != "placeholder" and all(each in stacked for each in node.all_input_nodes):
                stacked[node] = self._copy_node(node, stacked)
                self.max_sample_bytes = max(self.max_sample_bytes, byte_count)
        return stacked

    def _add_plain_node(self, node: Node) -> None:
        if _is_size(node) and (factor := self._get_batch_factor(node.meta["val"])):
            self._plain[node] = self.graph.call_function(mul, (self._batch_size, factor))
        elif all(each in self._plain for each in node.all_input_nodes):
            self._plain[node] = self._copy_node(node, self._plain)

    def _copy_node(self, node: Node, copies: dict[Node, Node]) -> Node:
        copy = self.graph.node_copy(node, copies.__getitem__)
        copy.meta = {}
        return copy

    def _get_batch_factor(self, size: Any) -> int | None:
        """Return ``size`` over the batch size, if that is a constant."""
        if not isinstance(size, SymInt):
            return None
        factor = size.node.expr / self._batch_symbol
        return int(factor) if factor.is_Integer else None

    def _find_sample_axis(self, value: Any) -> int | None:
        """Return the axis along which ``value`` has one row for each sample, if its other axes have fixed sizes."""
        if not isinstance(value, Tensor):
            return None
        axes = [
            axis for axis, size in enumerate(value.shape) if isinstance(size, SymInt) and size.node.expr.free_symbols
        ]
        return axes[0] if len(axes) == 1 and self._get_batch_factor(value.shape[axes[0]]) == 1 else None

    def _count_sample_bytes(self, value: Any) -> int:
        """Return the bytes of ``value`` for one sample, or 0 unless it is a tensor that grows with the batch."""
        return (self._get_batch_factor(value.numel()) or 0) * value.element_size() if isinstance(value, Tensor) else 0
