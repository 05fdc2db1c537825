"""The batches on which a step may show what it predicts."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, walk_tree
from lightning_mcdu.data.loading import log_unreadable
from lightning_mcdu.data.sources import Source
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.rng import preserve_rng
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.context import EvaluationContext
from lightning_mcdu.trainer.step.graph import StepGraph, Value
from lightning_mcdu.trainer.step.subgraph import reject_on_error

_OTHER_SIZES = (2, 3, 5, 7, 11)  # of batches that tell the sample axis from another of the same length


class UnclearSampleAxisError(MCDropoutError):
    """Another axis is as long as that of the samples. A batch of another size can tell them apart."""


class Example(NamedTuple):
    """A batch on the model's device."""

    batch: Any
    size: int | None = None  # its number of samples, if that is known
    graph: StepGraph | None = None  # of the Trainer's own call of the step on it
    size_if_time_first: int | None = None  # its number of samples, if they may be on the second axis

    def find_second_axes(self) -> tuple[frozenset[KeyPath], frozenset[KeyPath]]:
        """Return the leaves that have a position for each sample on the second axis only, and on both of the first."""
        size = self.size_if_time_first
        leaves = {
            path: leaf
            for path, leaf, _ in walk_tree(self.batch)
            if isinstance(leaf, Tensor) and leaf.shape[1:2] == (size,)
        }
        ambiguous = frozenset(path for path, leaf in leaves.items() if len(leaf) == size)
        return frozenset(leaves) - ambiguous, ambiguous


def find_time_first_paths(graph: StepGraph) -> frozenset[KeyPath]:
    """For a batch of unknown size, return the leaves with their samples on the second axis.

    Samples do not affect each other. They are on the second axis if only the order along the first matters.
    """
    for output in reversed([value for value in graph.values if value.is_model_output and value.is_float]):
        leaves = (leaf for leaf in graph.get_leaves(output.sources) if len(leaf.shape) > 1)
        leaf = max(leaves, key=lambda leaf: leaf.shape.numel(), default=None)
        if leaf is None or min(leaf.shape[:2]) < 2:
            continue
        step_count, size = leaf.shape[:2]
        if output.shape[:1] == (step_count * size,) or (len(output.shape) > 2 and output.shape[1] == size):
            is_time_first = _has_time_first(leaf, output)
            paths = (path for path, each in graph.leaves.items() if each.shape[1:2] == (size,))
            return frozenset(paths if is_time_first else ())
    return frozenset()


@reject_on_error
def _has_time_first(leaf: Value, output: Value) -> bool:
    """Whether the order along the first axis of ``leaf`` changes ``output``, and its columns are independent."""

    def compute_output(data: Tensor) -> Tensor:
        graph = leaf.graph
        with graph.discard_new_values():
            return arrange_axes(graph.copy_with_input(output, leaf, graph.add_value(data)).tensor)

    def arrange_axes(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, leaf.shape[:2]) if len(tensor) == leaf.shape[:2].numel() else tensor

    recorded = arrange_axes(output.tensor)
    tolerance = 0.01 * (recorded - recorded.mean((0, 1))).abs().max()
    if (compute_output(leaf.tensor.roll(1, 0)) - recorded.roll(1, 0)).abs().max() <= tolerance:
        return False
    changed = leaf.tensor.clone()
    changed[:, 0] = changed[:, -1]
    return bool((compute_output(changed) - recorded)[:, 1:].abs().max() <= tolerance)


def find_examples(
    context: EvaluationContext, source: Source | None, dataloader_idx: int, given: Example | None
) -> Generator[Example]:
    """Yield ``given`` or else the source's first batch, and then batches of other sizes, each loaded on demand."""
    trainer, hooks = context.trainer, context.batch_hooks

    def add_second_size(example: Example) -> Example:
        if source is None:
            return example
        if source.batches is None:  # a stream's `collate_fn` cannot be tried
            may_be_time_first = source.has_own_collate and source.batch_size != 1
            return example._replace(size_if_time_first=source.batch_size if may_be_time_first else None)
        may_be_time_first = source.time_first or internals.has_transfer_hooks(trainer)
        return example._replace(size_if_time_first=example.size if may_be_time_first else None)

    def load_examples(part: Source) -> Iterator[Example]:
        with (
            preserve_rng(part.rng_owners, context.settings.seed, trainer.lightning_module.device),
            hooks.preserve_state(),
        ):
            for positions, batch in part.load(log_unreadable):
                size = None if positions is None else len(positions)
                yield add_second_size(Example(hooks.prepare_batch(context.role, dataloader_idx, batch), size))

    if given:
        yield add_second_size(given)
    elif source:
        yield from load_examples(source.take_batches(1))
    if source and source.batches:
        positions = np.concatenate(source.batches[: max(_OTHER_SIZES)])
        batches = [np.resize(positions, size) for size in _OTHER_SIZES]
        yield from load_examples(replace(source, batches=batches).isolate())
