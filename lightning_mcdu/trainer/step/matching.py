"""Finding the prediction and the label that each term of a step's losses compares."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter

import torch
from torch import Tensor

from lightning_mcdu.trainer.step.admissibility import has_bypass, has_weight_matrix, verify_criterion
from lightning_mcdu.trainer.step.criteria import Criterion, is_data_mask
from lightning_mcdu.trainer.step.graph import StepGraph, Value, find_ancestors, find_descendants
from lightning_mcdu.trainer.step.operators import has_predicted_index
from lightning_mcdu.trainer.step.parts import find_part
from lightning_mcdu.trainer.step.probes import Probe, crop_shape, find_coding, list_hypotheses
from lightning_mcdu.trainer.step.quantiles import find_median
from lightning_mcdu.trainer.step.subgraph import (
    Subgraph,
    compute_gradient,
    draw_uniform,
    has_real_values,
    is_mask,
    is_whole,
    reject_on_error,
    take_sample,
)
from lightning_mcdu.trainer.step.terms import Term, find_losses, split_loss


def find_criteria(graph: StepGraph) -> list[Criterion]:
    """Return the criteria of the terms of the step's losses and metrics, in the order of the graph."""
    splits = sorted(map(split_loss, find_losses(graph)), key=len, reverse=True)
    terms_by_value = {term.value: term for terms in reversed(splits) for term in terms}  # the longest sum's coefficient
    found: dict[Value, list[Criterion]] = {}
    explained: dict[frozenset[Value], Criterion] = {}

    def match_unexplained(term: Term) -> list[Criterion]:
        """Once a plain loss explains some tensors, the search of a long metric of them could only match by chance."""
        inputs = _find_term_inputs(term.value)
        if inputs in explained:
            return _match_masked(term, explained[inputs])
        criteria = _match_term(term)
        explained.update((inputs, each) for each in criteria if _is_conclusive(each))
        return criteria

    for term in sorted(terms_by_value.values(), key=lambda term: (len(term.value.find_region()), term.value.index)):
        found[term.value] = match_unexplained(term)
    for terms in splits:
        criteria = [criterion for term in terms for criterion in found[term.value]]
        for term in (each for each in terms if not found[each.value]):
            siblings = (replace(each, term=term, is_unmasked=False, ignore_index=None) for each in criteria)
            found[term.value] = list(islice(filter(_has_any_class, siblings), 1))
        if (loss := terms[0].loss) not in found:
            found[loss] = _match_columns(loss, criteria) if criteria else match_unexplained(Term(loss, loss))
            found |= {term.value: [] for term in terms if found[loss]}
    return sorted(chain.from_iterable(found.values()), key=lambda each: each.term.value.index)


def _find_term_inputs(term: Value) -> frozenset[Value]:
    """Return the module outputs, the parameters and the leaves of the batch that ``term`` reads."""
    leaves = set(term.graph.leaves.values())
    region = term.find_region()
    return frozenset(
        each for each in region if each.is_model_output or each in leaves or (each.has_weights and not each.node)
    )


def _match_masked(term: Term, unmasked: Criterion) -> list[Criterion]:
    """Return the criteria of ``term`` that compare the same tensors as ``unmasked``, but may leave labels out."""
    if unmasked.prediction not in term.value.parents and not any(map(is_data_mask, term.value.find_region())):
        return []
    prediction = find_part(unmasked).prediction
    alike = (each for each in _match_term(term) if each.family == unmasked.family)
    return [each for each in alike if find_part(each).prediction is prediction]


def _is_conclusive(criterion: Criterion) -> bool:
    """Whether it reads all elements of the model's output, in a way that no criterion of the same tensors outranks."""
    element_count = criterion.prediction.shape.numel()
    is_complete = all(root.shape.numel() <= element_count for root in criterion.prediction.find_roots())
    may_be_brier_score = criterion.family == "regression" and not has_real_values(criterion.label.tensor)
    may_be_outranked = may_be_brier_score or criterion.is_quantile or criterion.is_thresholded
    operands = (each for each in criterion.prediction.find_region() if each.sources and not each.has_weights)
    has_mask = any(is_mask(each.data) for each in operands)
    return is_complete and criterion.is_unmasked and not has_mask and not may_be_outranked


def _has_any_class(criterion: Criterion) -> bool:
    """Whether the term holds for the labels of one class, while another term of its sum has the others."""
    reads_both = {criterion.prediction, criterion.label} <= set(find_ancestors([criterion.term.value]))
    return criterion.family != "regression" and reads_both and bool(Probe(criterion).count_classes())


def _match_columns(loss: Value, criteria: list[Criterion]) -> list[Criterion]:
    """Match a whole sum whose terms have only ``criteria`` of single columns, as a Dice loss of each class has."""
    columns = {each.prediction for each in criteria}
    if len(columns) < 2 or any(each.family != "sigmoid" for each in criteria):
        return []
    shared = set.intersection(*(set(find_ancestors([column])) for column in columns)) - columns
    matches = _match_candidates(Term(loss, loss), [value for value in _list_candidates(loss) if value in shared])
    return [each for each in matches if each.family == "softmax"]


def _list_candidates(term: Value) -> list[Value]:
    """Return the tensors that may be predictions, nearest to ``term`` first."""
    region = term.find_region(attrgetter("is_float"))[:-1]
    candidates = (value for value in reversed(region) if value.is_predicted and value.is_float and value.shape.numel())
    return [value for value in candidates if not _is_decision(value)]


@reject_on_error
def _is_decision(value: Value) -> bool:
    """Whether it holds whole numbers for any outputs of the model, as rounded or thresholded scores do."""
    if value.is_model_output or not is_whole(take_sample(value.tensor)):
        return False
    roots = [root for root in value.find_roots() if root.is_float]
    return is_whole(Subgraph(value, roots)(*(4 * draw_uniform(root.shape, root.index) - 2 for root in roots)))


def _match_term(term: Term) -> list[Criterion]:
    candidates = _list_candidates(term.value)
    for coefficient in (term.coefficient or 1e-9, -term.coefficient or -1e-9):  # a metric may be a score to maximise
        if criteria := _match_candidates(term._replace(coefficient=coefficient), candidates):
            return criteria
    # A negative log-likelihood is often given logits in place of log-probabilities.
    hypotheses = (each for value in candidates if value.is_model_output for each in _list_hypotheses(term, value))
    unnormalised = (replace(each, head="log_probs") for each in hypotheses if _reads_one_class(each))
    criterion = _find_verified(unnormalised) or _match_median(term, candidates)
    return [_refine_criterion(criterion, [])] if criterion else []


@reject_on_error
def _reads_one_class(criterion: Criterion) -> bool:
    function, logits = Subgraph(criterion.term.value, [criterion.prediction]), draw_uniform(criterion.prediction.shape)
    return criterion.coding == "index" and bool(
        compute_gradient(function, logits).count_nonzero(criterion.class_axis).max() == 1
    )


def _match_candidates(term: Term, candidates: list[Value]) -> list[Criterion]:
    """Return a criterion for each branch of the term."""
    criteria: list[Criterion] = []
    covered: set[Value] = set()
    for candidate in candidates:
        if candidate in covered or has_bypass(term.value, candidate):
            continue
        if criterion := _find_verified(_list_hypotheses(term, candidate)):
            criteria.append(criterion := _refine_criterion(criterion, candidates))
            covered.update(find_ancestors([criterion.prediction, criterion.label]))
            covered.update(find_descendants([criterion.prediction], candidates[::-1]))
    return criteria


def _list_hypotheses(term: Term, prediction: Value) -> Iterator[Criterion]:
    for label in _list_labels(term.value, prediction):
        yield from list_hypotheses(Criterion(term, prediction, label))


def _match_median(term: Term, candidates: list[Value]) -> Criterion | None:
    pairs = (Criterion(term, value, label) for value in candidates for label in _list_labels(term.value, value))
    return _find_verified(filter(None, map(find_median, pairs)))


def _find_verified(hypotheses: Iterable[Criterion]) -> Criterion | None:
    return next(filter(None, map(verify_criterion, hypotheses)), None)


def _list_labels(term: Value, prediction: Value) -> list[Value]:
    """Return the tensors that the term reads beside ``prediction``, latest first and the model's own last."""
    region = term.find_region(lambda value: value is not prediction)
    excluded = find_descendants([prediction], region)
    excluded.update(value for value in find_ancestors([prediction]) if value.is_predicted)
    if not prediction.shape:  # two predicted scalars are statistics, such as those of a Dice score
        excluded.update(value for value in region if value.is_predicted)
    # What precedes a predicted class or mask is no label, and may be hundreds of windows.
    operands = term.find_region(lambda value: value is not prediction and (value.is_float or not value.is_predicted))
    labels = [value for value in reversed(operands) if value.sources and value not in excluded]
    labels = [value for value in labels if _is_dense(value.data) and value.data.numel()]
    return sorted(labels, key=has_weight_matrix)


def _is_dense(data: object) -> bool:
    return isinstance(data, Tensor) and data.layout == torch.strided


def _refine_criterion(criterion: Criterion, candidates: list[Value]) -> Criterion:
    """Go back to the logits behind probabilities and to the hard labels behind smoothed ones, and look for masks."""
    criterion = _find_all_classes(criterion, candidates) or criterion
    if criterion.family == "regression":
        criterion = _match_median(criterion.term, [criterion.prediction]) or criterion  # its labels may be repeated
    else:
        for candidate in candidates:
            if _gives_same_probabilities(criterion, candidate):
                criterion = replace(criterion, prediction=candidate, head="logits")
        criterion = _find_hard_labels(criterion) or criterion
    if losses := _find_losses_before_mining(criterion):
        criterion = replace(criterion, term=criterion.term._replace(value=losses))
    return _find_masks(criterion)


def _find_all_classes(criterion: Criterion, candidates: list[Value]) -> Criterion | None:
    """Return the criterion of a softmax of which the term reads some classes, as Dice without background does."""
    if criterion.family != "sigmoid" or criterion.head != "probs":
        return None
    ancestors, element_count = criterion.prediction.find_region(), criterion.prediction.shape.numel()
    larger_ancestors = (each for each in candidates if each in ancestors and each.shape.numel() > element_count)
    hypotheses = (each for value in larger_ancestors for each in _list_hypotheses(criterion.term, value))
    return _find_verified(each for each in hypotheses if each.family == "softmax" and each.head == "probs")


@reject_on_error
def _gives_same_probabilities(criterion: Criterion, candidate: Value) -> bool:
    """Whether the criterion's prediction is the softmax or sigmoid of ``candidate``, or the logarithm of that."""
    if candidate.index >= criterion.prediction.index or candidate.shape != criterion.prediction.shape:
        return False
    function = Subgraph(criterion.prediction, [candidate])
    if function.constants or not function.values:
        return False
    logits = 6 * draw_uniform(crop_shape(candidate.shape, criterion.class_axis)) - 3
    output = function(logits).float()
    to_probabilities = replace(criterion, head="probs").apply_head
    probabilities = output if criterion.head == "probs" else to_probabilities(output)
    return not torch.allclose(output, logits) and torch.allclose(probabilities, to_probabilities(logits), atol=1e-3)


def _find_hard_labels(criterion: Criterion) -> Criterion | None:
    for label in reversed(find_ancestors([criterion.label], lambda value: not value.is_predicted)):
        if label.sources and isinstance(label.data, Tensor) and is_whole(label.tensor) and not _is_scaled(label):
            is_dense = label.shape.numel() == criterion.prediction.shape.numel()
            hard = replace(criterion, label=label, coding="dense" if is_dense else "index")
            if label is criterion.label:
                return None
            axis, shape = criterion.class_axis, criterion.prediction.shape
            if (
                axis is not None
                and is_dense
                and not (label.tensor.max() == 1 and find_coding(label.tensor, shape, axis))
            ):
                continue
            if (Probe(hard).count_classes() or 0) > 1:
                return hard
    return None


@reject_on_error
def _is_scaled(label: Value) -> bool:
    """Whether ``label`` is whole only because it is all zeros, as smoothed labels of a rare class may be."""
    leaves = label.graph.get_leaves(label.sources)
    if label.tensor.any():
        return False
    return not is_whole(Subgraph(label, leaves)(*(torch.ones_like(leaf.tensor, device="cpu") for leaf in leaves)))


def _find_losses_before_mining(criterion: Criterion) -> Value | None:
    """Return the losses of all elements, if the term keeps only those that the prediction selects. That is no mask."""
    term = criterion.term.value
    region = term.find_region(attrgetter("is_float"))
    losses = find_descendants([criterion.prediction], region)
    losses &= find_descendants([criterion.label], find_ancestors([term]))
    for value in (each for each in region if each in losses and each.node and each.is_float and not each.is_metric):
        assert value.node
        parent, shape = value.inputs[0], value.shape
        if parent not in losses or not parent.is_float:
            continue
        if has_predicted_index(value) or _is_order_statistic(value, parent):
            return parent
        selectors = [each for each in value.inputs if each.is_predicted and not each.is_float]
        has_threshold = any(each.parents[:1] == [parent] for each in selectors)  # it may keep any number of them
        is_sorted = len(shape) == len(parent.shape) and not all(each.is_float for each in value.node.outputs)
        is_selected = is_sorted or (selectors and shape.numel() < parent.shape.numel())
        if has_threshold or (is_selected and shape and (shape[-1] != 1 or len(shape) == 1)):
            return None if has_bypass(term, parent) else parent
    return None


@reject_on_error
def _is_order_statistic(value: Value, losses: Value) -> bool:
    """Whether ``value`` takes some of the rows of ``losses`` by their size, as a median does."""
    if value.shape[:1] == losses.shape[:1] or len(value.shape) >= len(losses.shape):
        return False
    ranks = torch.arange(losses.shape.numel()).view(losses.shape) + 1.0
    first, second = (compute_gradient(Subgraph(value, [losses]), each) != 0 for each in (ranks, ranks.roll(1, 0)))
    return not first.equal(second)


def _find_masks(criterion: Criterion) -> Criterion:
    """Note if the term can mask nothing but one label value, so that later batches need no gradient."""
    probe = Probe(criterion)
    function = probe.function
    has_masks = any(value.is_metric or value.data.dtype == torch.bool for value in function.values)
    has_zeros = any(value.sources or not value.data.all() for value in function.constants)
    if has_masks or has_zeros or not probe.reaches_all_elements():
        return criterion
    arguments = (each for node in function.nodes for each in (*node.arguments[0], *node.arguments[1].values()))
    numbers = {argument for argument in arguments if type(argument) is int and criterion.coding == "index"}
    # Arithmetic, such as the sign of the labels, can make a mask without booleans.
    numbers |= {-1, 0} if criterion.coding == "index" or criterion.family == "regression" else set()
    ignored = list(filter(probe.ignores_label, numbers))
    if ignored and criterion.coding != "index":
        return criterion
    return replace(criterion, is_unmasked=len(ignored) < 2, ignore_index=next(iter(ignored), None))
