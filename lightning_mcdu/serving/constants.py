"""Compute once, when a graph is built, the nodes that depend on neither the request nor the weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

MAX_CONSTANT_BYTES = 2**20  # a larger tensor is computed for each request, which bounds the size of an exported file


def fold_constants(graph: Graph, constants: Mapping[Node, Tensor]) -> dict[Node, Tensor]:
    """Replace the constant nodes of ``graph``, which has no side effects, by placeholders.

    Args:
        graph: It is modified in place. The replaced nodes remain, without users.
        constants: The placeholders whose values never change.

    Returns:
        ``constants`` and the new placeholders, with their values.
    """
    values: dict[Node, Any] = dict(constants)
    placeholders = dict(constants)
    first_node = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if not callable(node.target) or not all(each in values for each in node.all_input_nodes):
            continue
        value = node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))
        values[node] = value
        if isinstance(value, Tensor) and value.nbytes <= MAX_CONSTANT_BYTES:
            with graph.inserting_before(first_node):
                placeholder = graph.placeholder(f"folded_{node.name}")
            node.replace_all_uses_with(placeholder)
            values[placeholder] = placeholders[placeholder] = value.clone()  # a view would keep its whole storage
    return placeholders
