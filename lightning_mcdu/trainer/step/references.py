"""A recorded step with its verified outputs, which stands for the step on batches that the Trainer does not bring."""

from collections.abc import Collection, Iterable
from enum import Enum
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, walk_tree
from lightning_mcdu.trainer.step.calling import Step
from lightning_mcdu.trainer.step.graph import EXTERNAL, StepGraph, Value, get_batch_paths
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.unlabelled import BatchTemplate


class Reference:
    """The ``outputs`` of ``step`` in ``graph``. It stays valid once the graph has released its data.

    Args:
        value_count: The number of values that the step made, if others have been appended to ``graph``.

    Attributes:
        batch_template: The graph's batch, with the leaves that are inputs and those that are labels.
    """

    def __init__(self, step: Step, graph: StepGraph, outputs: list[Output], value_count: int | None = None) -> None:
        self.step = step
        self.graph = graph
        self.outputs = outputs
        self._value_count = value_count
        self._has_row_per_sample = all(output.root.shape[:1] == (graph.size,) for output in outputs)
        inputs = get_batch_paths(part.prediction for output in outputs for part in output.parts)
        first_call = next((value.parents for value in graph.values if value.is_predicted), [])
        main_inputs = get_batch_paths([value for value in first_call if value.sources][:1])
        main_input = max(graph.get_leaves(main_inputs), key=lambda leaf: leaf.shape.numel(), default=None)
        labels: set[KeyPath] = set()
        for output in outputs:
            is_self_supervised = main_input is not None and main_input.path in output.label_paths
            # The model may get the labels too, as under a margin or with teacher forcing.
            labels |= output.label_paths - inputs or (set() if is_self_supervised else output.label_paths)
        self.batch_template = BatchTemplate(graph.batch, inputs - labels, labels, graph.size)

    def can_rebuild(self, values: Iterable[Value]) -> bool:
        """Return whether the step itself made ``values``, from module outputs with one row for each sample."""
        are_own = self._value_count is None or all(value.index < self._value_count for value in values)
        return are_own and self._has_row_per_sample

    @cached_property
    def _description(self) -> list[object]:
        return _describe_leaves(self.batch_template.batch)

    def rebuild_graph(self, batch: Any, needed: Collection[Value]) -> tuple[StepGraph, bool]:
        """Return a graph like this one for ``batch``, in which the counterparts of ``needed`` can be computed.

        The step runs, with dropout off, only as far as its Python code decides their arguments. Mostly that is not
        at all.

        Returns:
            The graph, and whether it has this one's structure. If not, it is the record of a whole dry run.
        """
        template, needed_nodes = self.graph, {value.node for value in needed}
        criteria = (each for output in self.outputs for part in output.parts for each in part.criteria)
        reads_terms = any(each.term.value.node in needed_nodes for each in criteria)
        # Data from Python, such as the labels of a NumPy array, is recorded with the first call that takes it.
        for value in (each for each in needed if each.node is None and EXTERNAL in each.sources):
            needed_nodes.add(next((node for node in template.nodes if value in node.inputs), None))
        node_count = max((count for count, node in enumerate(template.nodes, 1) if node in needed_nodes), default=0)
        if _describe_leaves(batch) == self._description:
            nodes = enumerate(template.nodes[:node_count], 1)
            node_count = max((count for count, node in nodes if node.needs_step), default=0)

        def should_stop(graph: StepGraph) -> bool:
            return len(graph.nodes) == node_count and graph.structure == template.structure[: len(graph.structure)]

        if node_count and reads_terms:  # a loop over the classes or columns that are present may have further terms
            graph = self.step.record_dry_run(batch)
            if graph.structure != template.structure:
                return graph, False
        elif node_count:
            graph = self.step.record_dry_run(batch, should_stop)
            if not should_stop(graph) or graph.nodes[-1].outputs:
                return graph, False
        else:
            graph = self.step.make_graph(batch)
            for path in template.leaves:
                graph.add_leaf(path)
        mapping = dict(zip(template.values, graph.values, strict=False))
        graph.copy_values(
            template.values[: self._value_count], mapping, dict(zip(template.nodes, graph.nodes, strict=False))
        )
        return graph, True


def _describe_leaves(batch: Any) -> list[object]:
    """Return all of a batch that Python code can branch on without a function mode seeing it."""
    description: list[object] = []
    for path, leaf, is_leaf in walk_tree(batch):
        if isinstance(leaf, Tensor):
            description.append((path, leaf.dtype, leaf.ndim))
        elif is_leaf:
            description.append((path, leaf if isinstance(leaf, str | int | float | Enum) else type(leaf)))
    return description
