"""The conditions, beyond the direction of its gradient, under which a criterion is a prediction of a label.

Many terms are lowest where two tensors agree: a correlation, a distance of embeddings, a critic's loss.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_mcdu.batch_tree import get_by_path
from lightning_mcdu.patching import wrap_forwards
from lightning_mcdu.sampling.source_code import is_torch_layer
from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.graph import Value, find_ancestors, get_batch_paths
from lightning_mcdu.trainer.step.layout import comes_from_samples
from lightning_mcdu.trainer.step.operators import FROM_DATA
from lightning_mcdu.trainer.step.probes import Probe
from lightning_mcdu.trainer.step.subgraph import (
    Subgraph,
    compute_gradient,
    draw_uniform,
    find_view,
    has_real_values,
    is_whole,
    read_constant,
    reject_on_error,
)

_MAX_BYPASS_SHARE = 0.1  # of the gradient; a regulariser has less


def verify_criterion(hypothesis: Criterion) -> Criterion | None:
    """Return the criterion if it meets all conditions and its probe verifies it. The cheap conditions come first."""
    if _has_real_labels(hypothesis) or _has_constant_label(hypothesis) or _has_prediction_as_label(hypothesis):
        return None
    criterion = Probe(hypothesis).verify()
    if not criterion or _mixes_samples(criterion) or _is_no_probability(criterion) or _has_exclusive_labels(criterion):
        return None
    return criterion


def _has_constant_label(criterion: Criterion) -> bool:
    """Whether the label is one number that comes from no data, as the target of a generator's adversarial loss does.

    A number that is derived from uniform labels, such as ``1 - y``, tests only a part of a term that also reads ``y``.
    """
    if not _is_uniform(criterion.label):
        return False
    ancestors = [each for each in find_ancestors([criterion.label]) if each.sources]
    # Python may compute labels from texts, but not one number for several samples.
    size = criterion.label.graph.size
    min_element_count = size if criterion.label.shape[:1] == (size,) else 1
    is_from_python = any(each.func in FROM_DATA and each.shape.numel() >= min_element_count for each in ancestors)
    has_data = is_from_python or any(each.node is None or each.node.is_unique for each in ancestors)
    uniform = {each for each in ancestors[:-1] if isinstance(each.data, Tensor) and _is_uniform(each)}
    if not (has_data and uniform):
        return not has_data
    constants = Subgraph(criterion.term.value, [criterion.prediction, criterion.label]).constants
    roots = criterion.prediction.find_roots()
    branches = [each for each in constants if each.is_predicted and each.find_roots() == roots]
    operands = constants.union(
        *(value.parents for each in branches for value in each.find_region() if value.is_predicted)
    )
    return not operands.isdisjoint(uniform)


def _is_uniform(value: Value) -> bool:
    if value.data.layout != torch.strided:
        return False
    elements = value.tensor.flatten()
    return bool((elements == elements[:1]).all())


def _has_real_labels(criterion: Criterion) -> bool:
    """Whether labels of classes are neither whole numbers nor probabilities, as the targets of a ranking loss are."""
    if criterion.family == "regression" or criterion.coding == "log":
        return False
    label = criterion.label.tensor
    return not is_whole(label) if criterion.coding == "index" else has_real_values(label)


def _has_prediction_as_label(criterion: Criterion) -> bool:
    """Whether the label is an embedding, or more of a model's result than the prediction is."""
    label, prediction = criterion.label, criterion.prediction
    if not has_weight_matrix(label):
        return False
    is_bare = label.is_float and all(value.is_predicted for value in label.find_region() if value.sources)
    if criterion.family == "softmax" and criterion.coding != "index":  # a teacher's distribution is a label
        return not is_bare
    roots = [root for root in label.find_roots() if root.is_model_output]
    has_same_inputs = any(root.sources and get_batch_paths([root]) <= prediction.sources for root in roots)
    has_same_head = not {root.head for root in roots}.isdisjoint(root.head for root in prediction.find_roots())
    has_real_data = any(each.is_float and each.sources and not each.has_weights for each in label.find_region())
    is_learnt = not has_real_data and any(weight.requires_grad for weight in _find_weights(label))
    is_embedding = has_same_inputs or is_learnt or (is_bare and has_same_head)
    return is_embedding or _rank_dependence(label) > _rank_dependence(prediction)


def _find_weights(value: Value) -> set[Tensor]:
    ancestors = find_ancestors([value], attrgetter("has_weights"))
    weights = {each.data for each in ancestors if each.node is None and each.has_weights}
    return weights.union(*(each.func.module.parameters() for each in ancestors if each.is_model_output))


def has_weight_matrix(value: Value) -> bool:
    """Return whether the parameters behind ``value`` can do more than scale and shift it, as a normaliser's do."""
    return value.is_predicted and any(weight.squeeze().ndim > 1 for weight in _find_weights(value))


def _rank_dependence(value: Value) -> tuple[int, int]:
    """Return a key that grows with the trainable weights behind ``value``, and falls with the data added to it."""
    leaf_count = sum(each.node is None and bool(each.sources) for each in value.find_region())
    return sum(weight.numel() for weight in _find_weights(value) if weight.requires_grad), -leaf_count


def _list_module_outputs(prediction: Value) -> list[Value]:
    return [value for value in prediction.find_region()[:-1] if value.is_model_output and value.is_float]


@reject_on_error
def has_bypass(term: Value, prediction: Value) -> bool:
    """Return whether ``term`` depends much, by another path, on the elements behind ``prediction``."""
    if any(each.node is None and each.has_weights for each in prediction.find_region()):  # one of several heads
        return False
    for root in _list_module_outputs(prediction):
        bypass = Subgraph(term, [root], frozen=[prediction])
        if bypass.values:
            data = read_constant(root)
            is_used = compute_gradient(Subgraph(prediction, [root]), data, draw_uniform(prediction.shape)) != 0
            total_gradient = compute_gradient(Subgraph(term, [root]), data)[is_used]
            if compute_gradient(bypass, data)[is_used].abs().sum() > _MAX_BYPASS_SHARE * total_gradient.abs().sum():
                return True
    return False


@reject_on_error
def _mixes_samples(criterion: Criterion) -> bool:
    """Whether it depends on the outputs of most samples, as a statistic or a row of a similarity matrix does."""
    prediction = criterion.prediction
    graph, shape = prediction.graph, prediction.shape
    has_one_label = criterion.label.shape.numel() == 1
    if criterion.class_axis == 0 and shape[0] == graph.size and graph.size not in shape[1:] and not has_one_label:
        return True  # the supposed classes are the samples
    roots = [root for root in _list_module_outputs(prediction) if find_view(prediction, root) is None]
    if not roots:
        return False
    weights = torch.zeros(shape)
    if len(shape) > 1 and shape[0] > 1 and any(length % shape[0] in (0, shape[0] - 1) for length in shape[1:]):
        weights[0] = draw_uniform(shape[1:])
    elif graph.size > 1 and comes_from_samples(criterion.label):
        weights.view(-1)[0] = 1
        roots = [root for root in roots if root.shape.numel() >= graph.size * shape.numel()]
    else:
        return False
    gradients = (compute_gradient(Subgraph(prediction, [root]), draw_uniform(root.shape), weights) for root in roots)
    is_reached = (each.any(-1) if each.ndim > 1 else each != 0 for each in gradients if len(each) > 1)
    shares = [float(each.float().mean()) for each in is_reached]
    has_call_per_sample = len(roots) == graph.size
    return (sum(shares) / len(roots) if has_call_per_sample else max(shares, default=0)) > 0.6


def _has_exclusive_labels(criterion: Criterion) -> bool:
    """Whether supposedly independent labels are one-hot rows whose logits compete, as the evidence for classes does."""
    label = criterion.label.tensor
    is_one_hot = label.ndim == 2 and label.shape[1] > 1 and (label.sum(1) == 1).all()
    return bool(criterion.family == "sigmoid" and is_one_hot and Probe(criterion).couples_columns())


def _is_no_probability(criterion: Criterion) -> bool:
    """Whether a prediction in [0, 1] is there by chance, or its term serves real values too, as a Poisson loss does."""
    if criterion.family != "sigmoid" or criterion.head != "probs":
        return False
    as_logits = replace(criterion, head="logits")
    outputs = [root for root in criterion.prediction.find_roots() if root.is_model_output and root.is_float]
    # An output of one sign may be probabilities already, or their logarithms.
    signed = [root for root in outputs if root.data.min() < 0 < root.data.max()]
    if signed and _is_bounded(criterion.prediction, signed, _draw_output) is False:
        return True
    if not Probe(as_logits).fits_large_labels():
        takes_logits = not signed and Probe(as_logits).verify()
        return bool(takes_logits) and _is_bounded(criterion.prediction, outputs, run_on_random_layers) is False
    label = criterion.label
    leaves = label.graph.get_leaves(label.sources)
    if not is_whole(label.tensor) or (_is_uniform(label) and any(leaf.is_float for leaf in leaves)):
        return True
    # A bounded prediction of bits is a probability, even if its term is a distance.
    return not (signed or _is_bounded(criterion.prediction, outputs, run_on_random_layers))


@reject_on_error
def _is_bounded(prediction: Value, roots: list[Value], make_output: Callable[[Value], Tensor]) -> bool | None:
    """Whether other outputs of the modules keep ``prediction`` in [0, 1]. ``None`` if they do not change it."""
    result = Subgraph(prediction, roots)(*(make_output(root).float().cpu() for root in roots)).float()
    return None if result.equal(read_constant(prediction).float()) else bool((result - 0.5).abs().max() <= 0.51)


def _draw_output(root: Value) -> Tensor:
    return _draw_logits(root.shape, root.index)


def _draw_logits(shape: torch.Size, seed: int = 0) -> Tensor:
    logits = 20 * draw_uniform(shape, seed) - 10
    logits.view(-1)[:1] = 10  # a batch may have a single one
    return logits


def run_on_random_layers(root: Value) -> Tensor:
    """Return what a module gives in place of ``root`` if its layers return random logits."""

    def replace_output(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # Unlike one of torch's layers, a custom one may apply a sigmoid itself.
        if isinstance(output, Tensor) and (is_torch_layer(layers[name]) or (output - 0.5).abs().max() > 0.5):
            return _draw_logits(output.shape).to(output)
        return output

    def call_module() -> None:
        assert root.node
        with wrap_forwards(layers, replace_output):
            results.append(get_by_path(root.node.run(attrgetter("data")), root.path))

    layers = {name: each for name, each in root.func.module.named_modules() if list(each.parameters(recurse=False))}
    results: list[Tensor] = []
    root.graph.run_nodes(call_module, True)
    return results[0].detach()
