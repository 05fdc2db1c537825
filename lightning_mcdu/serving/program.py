"""The passes as one graph of tensor operations, which needs no mode flag, lock or random generator."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from lightning_mcdu.batch_tree import get_tensors, select_rows
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.noise.masks import split_pass_groups
from lightning_mcdu.sampling.policy import get_device_policy
from lightning_mcdu.serving.arguments import Arguments, InputSpec
from lightning_mcdu.serving.constants import fold_constants
from lightning_mcdu.serving.passes import Passes, SampledPasses, are_close, count_request_samples
from lightning_mcdu.serving.stacking import GraphStacker, simplify_graph
from lightning_mcdu.serving.tracing import trace_passes

_TRACED_SAMPLE_COUNT = 37  # an unusual size, since a comparison with an equal one would make it a constant
_VERIFIED_SAMPLE_COUNTS = (1, 4)


class StackedProgram(nn.Module):
    """Runs all passes of a request in one call. Its buffers are the masks, and it reads the model's current weights.

    Args:
        program: The result of ``trace_passes``.
        sampled: The passes that were traced.
        spec: The arguments that they were traced for.
    """

    def __init__(self, program: ExportedProgram, sampled: SampledPasses, spec: InputSpec) -> None:
        super().__init__()
        self.spec = spec
        source = program.graph
        simplify_graph(source)
        groups = split_pass_groups(sampled.settings.num_passes)
        input_specs = dict(zip(source.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
        placeholders = [node for node, each in input_specs.items() if each.kind is InputKind.USER_INPUT]
        positions = placeholders[-len(groups) :]
        inputs = [node for node, is_batched in zip(placeholders, spec.has_batch_axis, strict=False) if is_batched]
        outputs = zip(source.output_node().args[0], program.graph_signature.output_specs, strict=True)
        dropout_off, features, *group_outputs = [node for node, each in outputs if each.kind is OutputKind.USER_OUTPUT]
        stacker = GraphStacker(source, inputs, positions)
        stacked = map(stacker.stack_passes, group_outputs, positions, map(len, groups), strict=True)
        graph = stacker.graph
        graph.output((stacker.get_plain(dropout_off), stacker.get_plain(features), *stacked))
        _remove_dead_nodes(graph)

        owners: dict[Node, tuple[nn.Module, str]] = {}
        constants: dict[Node, Tensor] = {}
        for node, each in input_specs.items():
            if each.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                module_name, _, name = str(each.target).removeprefix("model.").rpartition(".")
                owners[stacker.get_plain(node)] = sampled.adapter.model.get_submodule(module_name), name
            elif each.kind is not InputKind.USER_INPUT:
                constants[stacker.get_plain(node)] = program.constants[each.target]
        constants = fold_constants(graph, constants)
        _remove_dead_nodes(graph)
        for node, value in constants.items():
            if node.users:
                self.register_buffer(node.name, value, persistent=False)
                owners[node] = self, node.name
            else:
                graph.erase_node(node)
        self._tensor_owners = [owners[node] for node in graph.nodes if node in owners]  # of the leading inputs
        self.graph_module = GraphModule(program.graph_module, graph)
        target_bytes = get_device_policy(sampled.adapter.device).target_tensor_bytes
        self._max_batch_size = max(1, target_bytes // stacker.max_sample_bytes)

    @override
    def forward(self, tensors: Sequence[Tensor]) -> Passes:
        """Return the passes for the result of ``spec.match_tensors``. Eager calls split a batch to bound memory."""
        weights = [getattr(module, name) for module, name in self._tensor_owners]
        size = tensors[self.spec.has_batch_axis.index(True)].shape[0]
        if torch.compiler.is_compiling() or size <= self._max_batch_size:
            return self._call_graph(weights, tensors)
        parts = []
        for start in range(0, size, self._max_batch_size):
            rows = slice(start, start + self._max_batch_size)
            pairs = zip(tensors, self.spec.has_batch_axis, strict=True)
            parts.append(self._call_graph(weights, [each[rows] if is_batched else each for each, is_batched in pairs]))
        return Passes.concatenate(parts)

    def _call_graph(self, weights: list[Tensor], tensors: Sequence[Tensor]) -> Passes:
        dropout_off, features, *groups = self.graph_module(*weights, *tensors)
        return Passes(groups[0] if len(groups) == 1 else torch.cat(groups, 1), dropout_off, features)


def _remove_dead_nodes(graph: Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def build_program(sampled: SampledPasses, example: Arguments) -> StackedProgram:
    """Trace the passes for arguments like ``example``, and verify the graph against the sampler.

    Raises:
        Exception: Whatever ``torch.export`` raises for the model, or ``MCDropoutError`` if the results differ.
    """
    model = sampled.adapter.model
    size = count_request_samples(example)

    def select_samples(count: int) -> Arguments:
        samples: Arguments = select_rows(example, size, [row % size for row in range(count)])
        return samples

    traced_example = select_samples(_TRACED_SAMPLE_COUNT)
    spec = InputSpec(model, traced_example, _TRACED_SAMPLE_COUNT)
    program = StackedProgram(trace_passes(sampled, traced_example, spec), sampled, spec)
    for samples in map(select_samples, _VERIFIED_SAMPLE_COUNTS):
        pairs = zip(program(get_tensors(samples)), sampled.run(samples), strict=True)
        if not all(are_close(model, actual, expected) for actual, expected in pairs):
            raise MCDropoutError("its graph gives other outputs than its calls do.")
    return program
