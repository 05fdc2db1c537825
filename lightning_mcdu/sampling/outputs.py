"""A model's output: a tensor, or a tuple, list or mapping of tensors that are each ``[samples, ...]``."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath, get_by_path, map_leaves, walk_tree
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.discovery.graph import Origin
from lightning_mcdu.sampling.discovery.tracing import to_real_float

type OutputTree = Any
type Leaves = list[Tensor]  # the tensors of an output tree, in the order of `OutputSpec.examples`

MAX_COMPARED_ELEMENTS = 2**16  # of one sample's output, in a trial


@dataclass(frozen=True)
class OutputStructure:
    """The structure of a model's output in eval mode, and what produced each leaf."""

    structure: OutputTree
    examples: Mapping[KeyPath, Tensor]  # on the meta device, unless the origin is "derived"
    origins: Mapping[KeyPath, Origin]

    def build_tree(self, leaves: Leaves) -> OutputTree:
        """Arrange ``leaves`` in the structure of the model's output."""
        by_path = dict(zip(self.examples, leaves, strict=True))
        return map_leaves(self.structure, by_path.get)


def get_output_leaves(output: OutputTree) -> dict[KeyPath, Tensor]:
    """Return the tensors of ``output`` by path. The path of a bare tensor is ``()``."""
    leaves = {path: leaf for path, leaf, _ in walk_tree(output) if isinstance(leaf, Tensor)}
    if not leaves:
        raise MCDropoutError(f"The model's output must contain a tensor; got {output!r:.80}.")
    return leaves


def concatenate_leaves(parts: Sequence[Leaves], dim: int) -> Leaves:
    """Concatenate the corresponding leaves of ``parts`` along ``dim``. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return [torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)]


def make_output_reducer(examples: Mapping[KeyPath, Tensor]) -> Callable[[OutputTree], Tensor]:
    """Return a function that reduces an output to one small tensor ``[samples, ...]``, which trials compare.

    Large leaves are subsampled. Several leaves are brought to a similar magnitude and width before they are
    concatenated, so that a difference in one of them is not hidden by a larger one.

    Args:
        examples: The leaves of an output in eval mode, each ``[samples, ...]``.

    Raises:
        MCDropoutError: If there are several leaves and their first dimensions differ.
    """
    ndims = {path: leaf.ndim for path, leaf in examples.items()}

    def subsample(output: OutputTree, path: KeyPath) -> Tensor:
        leaf = get_by_path(output, path)
        if not isinstance(leaf, Tensor):
            raise TypeError(f"The output has a {type(leaf).__name__} at {path}, where eval mode gives a tensor.")
        return _subsample_leaf(leaf, ndims[path], len(ndims))

    if len(examples) == 1:
        (only_path,) = examples
        return lambda output: subsample(output, only_path)
    if len({leaf.shape[:1] for leaf in examples.values()}) > 1 or not all(leaf.ndim for leaf in examples.values()):
        shapes = [list(leaf.shape) for leaf in examples.values()]
        raise MCDropoutError(f"Each tensor in the model's output must be shaped [samples, ...]; got {shapes}.")
    subsamples = {path: to_real_float(leaf) for path, leaf in subsample_leaves(examples).items() if leaf.numel()}
    widths = {path: leaf[0].numel() for path, leaf in subsamples.items()}
    magnitudes = {path: _compute_magnitude(leaf) for path, leaf in subsamples.items()}

    def reduce_output(output: OutputTree) -> Tensor:
        columns = []
        for path, width in widths.items():
            normalised = to_real_float(subsample(output, path)).reshape(-1, width) / magnitudes[path]
            columns.append(normalised.repeat(1, max(widths.values()) // width))
        return torch.cat(columns, 1)

    return reduce_output


def subsample_leaves(leaves: Mapping[KeyPath, Tensor]) -> dict[KeyPath, Tensor]:
    """Return the elements of ``leaves`` that trials compare. A reducer gives the same result for both."""
    return {path: _subsample_leaf(leaf, leaf.ndim, len(leaves)) for path, leaf in leaves.items()}


def _subsample_leaf(leaf: Tensor, ndim: int, leaf_count: int) -> Tensor:
    """Return a strided copy if a sample is large. ``ndim`` includes the sample axis, which ``leaf`` may lack."""
    sizes = list(leaf.shape[leaf.ndim - ndim + 1 :])
    steps = [1] * len(sizes)
    while math.prod(sizes) > MAX_COMPARED_ELEMENTS // leaf_count:
        axis = sizes.index(max(sizes))
        sizes[axis] = math.ceil(sizes[axis] / 3)
        steps[axis] *= 3
    index: tuple[Any, ...] = (..., *(slice(None, None, step) for step in steps))
    return leaf[index].clone() if math.prod(steps) > 1 else leaf


def _compute_magnitude(leaf: Tensor) -> float:
    """Return the root mean square of ``leaf``, without the huge values that stand for masked logits."""
    finite = leaf.nan_to_num(0, 0, 0)
    unmasked = finite.where(finite.abs() < 1e3, 0)
    return float(unmasked.square().mean().sqrt()) or float(finite.abs().max()) or 1.0
