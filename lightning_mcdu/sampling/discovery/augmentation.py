"""Graph queries that distinguish augmentation of the inputs from noise of the model."""

from collections.abc import Iterator

from lightning_mcdu.sampling.discovery.graph import HOST_CONSTANT, Node, TraceGraph, find_ancestors, find_draw_nodes
from lightning_mcdu.sampling.noise.interception import Draw

_MASKING_OPERATIONS = ("mul", "masked_fill", "where", "index_put", "index", "masked_select")


def find_augmentation_draws(graph: TraceGraph) -> list[Draw]:
    """Return the draws that act before the first layer with weights, and not as dropout.

    Noise acts as dropout if it masks the inputs in the shape in which it was drawn, or is a factor for each element.
    """
    if graph.first_layer is None:
        return []
    first_layer_index = graph.first_layer.index
    operations = graph.get_operations()
    model_noise = find_draw_nodes(
        node for node in operations if node.uses_weights or (node.is_host_read and node.index > first_layer_index)
    )
    draw_nodes = [node for node in operations if node.draw]
    augmentation = {node for node in draw_nodes if _transforms_raw_inputs(node)}
    for node, noise, noise_size in _iterate_operands_on_raw_inputs(graph):
        for source in find_draw_nodes([noise]):
            is_mask = noise.is_binary and node.name in _MASKING_OPERATIONS and noise_size <= source.size
            is_factor = node.name == "mul" and source.size >= node.size
            if _has_one_batch_operand(node) and (is_mask or is_factor):
                model_noise.add(source)
            else:
                augmentation.add(source)
    augmentation.update(node for node in draw_nodes if node.index < first_layer_index and node not in model_noise)
    return [node.draw for node in augmentation if node.draw and not node.draw.is_dropout]


def count_host_masks(graph: TraceGraph) -> int:
    """Return how many operations mask or scale the raw inputs with a Python or NumPy value for each element."""
    return sum(
        any(source.name == HOST_CONSTANT and source.size >= node.size for source in find_ancestors([operand]))
        for node, operand, _ in _iterate_operands_on_raw_inputs(graph)
        if node.name in _MASKING_OPERATIONS and _has_one_batch_operand(node)
    )


def _iterate_operands_on_raw_inputs(graph: TraceGraph) -> Iterator[tuple[Node, Node, int]]:
    """Yield each operation on the raw inputs with each of its batch-independent operands and that operand's size."""
    for node in filter(_transforms_raw_inputs, graph.get_operations()):
        for operand, size in zip(node.inputs, node.input_sizes, strict=True):
            if not operand.uses_inputs:
                yield node, operand, size


def _transforms_raw_inputs(node: Node) -> bool:
    return node.uses_inputs and not node.uses_weights and not node.is_host_read


def _has_one_batch_operand(node: Node) -> bool:
    return sum(operand.uses_inputs for operand in node.inputs) == 1
