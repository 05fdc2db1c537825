"""The labels and masks that a step uses in place of those that another step's loss reads."""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import KeyPath
from lightning_mcdu.trainer.step.comparisons import Comparison, holds_elements
from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.graph import StepGraph, Value, get_batch_paths
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.subgraph import replace_length

_MIN_AGREEMENT = 0.7  # between two sets of labels of the same samples
_MIN_KAPPA = 0.3  # above it, a column is more likely other labels than groups


def find_substitute_leaves(graph: StepGraph, values: list[Value]) -> dict[KeyPath, KeyPath]:
    """Map each leaf that only ``values``, of the other step, read to one that only ``graph`` reads in the same role.

    Examples are the masks that split the nodes of one graph, and sparse training labels beside dense ones.
    """
    used = find_used_paths(graph)
    leaves = {value.path: value for value in values if value.node is None and value.sources == {value.path}}
    unused = [leaves[path] for path in leaves.keys() - used]
    candidates = _find_non_inputs(graph, used - leaves.keys())
    selectors = _find_selectors(graph.values) | _find_selectors(values)

    def has_same_role(leaf: Value, candidate: Value) -> bool:
        if leaf.data.dtype != candidate.data.dtype or len(leaf.shape) != len(candidate.shape):
            return False
        test = _are_disjoint if {leaf.path, candidate.path} <= selectors else _do_labels_agree
        return test(leaf.tensor, candidate.tensor)

    pairs = [(leaf.path, other.path) for leaf, other in product(unused, candidates) if has_same_role(leaf, other)]
    is_unambiguous = len(dict(pairs)) == len(set(dict(pairs).values())) == len(pairs)
    return dict(pairs) if is_unambiguous else {}


def has_other_labels(output: Output, anchor: Value) -> bool:
    """Return whether the step of ``anchor`` reads none of the labels of ``output``, but others that may be its own.

    A metric that no recording shows may use them. They belong to other inputs, or resemble the labels only in part.
    """
    graph, part = anchor.graph, output.parts[0]
    used = find_used_paths(graph)
    if not output.label_paths.isdisjoint(used):
        return False
    classes = torch.arange(2 if part.class_axis is None else part.shape[part.class_axis])
    has_other_inputs = get_batch_paths([anchor]).isdisjoint(output.root.sources)

    def may_be_labels(labels: Tensor, other: Tensor) -> bool:
        if other.shape != labels.shape or other.dtype != labels.dtype or _do_labels_agree(labels, other):
            return False
        if output.family == "regression":
            return has_other_inputs
        are_classes = bool(torch.isin(other, classes.to(other.device)).all())
        return are_classes and (has_other_inputs or _compute_kappa(labels, other) > _MIN_KAPPA)

    used -= get_batch_paths(value for value in graph.values if value.is_predicted)  # `find_comparisons` sees those
    pairs = product(graph.get_leaves(output.label_paths), _find_non_inputs(graph, used))
    return any(may_be_labels(leaf.tensor, other.tensor) for leaf, other in pairs)


def _compute_kappa(labels: Tensor, other_labels: Tensor) -> float:
    """Return Cohen's kappa, the agreement beyond chance. It is NaN if all labels are the same."""
    chance = sum((labels == each).float().mean() * (other_labels == each).float().mean() for each in labels.unique())
    return float(((labels == other_labels).float().mean() - chance) / (1 - chance))


def transfer_criteria(output: Output, scores: Value, comparisons: list[Comparison]) -> tuple[Criterion, ...]:
    """Return the other step's criterion for ``scores``, if this step reads the same inputs, labels and nothing else."""
    graph, part = scores.graph, output.parts[0]
    if len(output.label_paths) != 1 or get_batch_paths([scores]) != get_batch_paths([output.root]):
        return ()
    (path,), criterion = output.label_paths, part.criteria[0]
    label_count = replace_length(scores.shape, part.class_axis if criterion.coding == "index" else None).numel()
    leaves = [leaf for leaf in _find_non_inputs(graph, find_used_paths(graph)) if leaf.shape.numel() == label_count]
    is_compared = any(each.make_criterion(replace(part, prediction=scores)) for each in comparisons)
    if [leaf.path for leaf in leaves] != [path] or is_compared or not criterion.is_direct:
        return ()
    is_unchanged = holds_elements(criterion.label, criterion.label.graph.leaves[path])
    return (replace(criterion, prediction=scores, label=leaves[0]),) if is_unchanged else ()


def find_used_paths(graph: StepGraph) -> frozenset[KeyPath]:
    """Return the leaves of the batch whose elements the step reads or keeps."""
    return get_batch_paths(value for node in graph.nodes for value in node.outputs) | graph.escaped_paths


def _find_non_inputs(graph: StepGraph, paths: frozenset[KeyPath]) -> list[Value]:
    inputs = get_batch_paths(value for value in graph.values if value.is_model_output)
    return graph.get_leaves(paths - inputs)


def _find_selectors(values: list[Value]) -> frozenset[KeyPath]:
    """Return the leaves that select elements of a prediction."""
    selections = (value for value in values if value.func is Tensor.__getitem__ and value.inputs[0].is_predicted)
    return get_batch_paths(index for value in selections for index in value.inputs[1:] if not index.is_predicted)


def _are_disjoint(selector: Tensor, other_selector: Tensor) -> bool:
    """Whether two masks, or two tensors of indices, select no common element."""
    if selector.dtype != torch.bool:
        return not torch.isin(selector, other_selector).any()
    return selector.shape == other_selector.shape and not (selector & other_selector).any()


def _do_labels_agree(labels: Tensor, other_labels: Tensor) -> bool:
    """Whether most ``labels`` of each class equal the others. Classes outside the others' range count as absent."""
    if labels.shape != other_labels.shape or not labels.numel():
        return False
    is_present = (labels >= other_labels.min()) & (labels <= other_labels.max())
    classes, class_indices = labels[is_present].unique(return_inverse=True)
    equal_counts = class_indices[(labels == other_labels)[is_present]].bincount(minlength=len(classes))
    return len(classes) > 1 and bool((equal_counts > _MIN_AGREEMENT * class_indices.bincount()).all())
