"""What a step's accuracies add to an output: its labels, and that its classes exclude each other."""

from dataclasses import replace

import torch

from lightning_mcdu.trainer.step.comparisons import Comparison
from lightning_mcdu.trainer.step.graph import Signatures, get_batch_paths
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.parts import locate_samples
from lightning_mcdu.trainer.step.probes import find_coding


def apply_comparisons(output: Output, comparisons: list[Comparison], may_change_task: bool) -> Output:
    """Return ``output`` as the step's comparisons of its head's results with labels read it."""
    get_signature = Signatures().get  # a step may make the same call for its loss and for its accuracy
    signature = get_signature(output.root)
    comparisons = [each for each in comparisons if signature in map(get_signature, each.compared.find_roots())]
    if may_change_task and (class_axis := _find_exclusive_axis(output, comparisons)) is not None:
        # The softmax of independent logits is their distribution on condition that exactly one class is present.
        part = locate_samples(replace(output.parts[0], class_axis=class_axis))
        link = (torch.logit, 1e-7) if output.head == "probs" else ()
        output = replace(output, family="softmax", head="logits", parts=(part,), link=link)
    return output if output.parts[0].criteria else _attach_labels(output, comparisons)


def _find_exclusive_axis(output: Output, comparisons: list[Comparison]) -> int | None:
    """Return the axis whose argmax all decisions take, if the sigmoids along it are trained on class numbers.

    Stored labels are no evidence: those of one batch may be one-hot by chance.
    """
    part, *other_parts = output.parts
    decided = [(each.decision, each.label) for each in comparisons if each.decision]
    axes = {each.class_axis if each.scores.shape == part.shape else None for each, _ in decided}
    if output.family != "sigmoid" or other_parts or len(axes) != 1 or (axis := axes.pop()) is None:
        return None
    paths = output.label_paths or get_batch_paths(label for _, label in decided)
    if any(leaf.shape.numel() >= part.shape.numel() for leaf in output.root.graph.get_leaves(paths)):
        return None
    return axis if not part.criteria or find_coding(part.read_target(-1), part.shape, axis) == "dense" else None


def _attach_labels(output: Output, comparisons: list[Comparison]) -> Output:
    part = output.parts[0]
    criteria = [criterion for each in comparisons if (criterion := each.make_criterion(part))]
    if not criteria:
        return output
    criteria.sort(key=lambda each: output.reference_label_paths.isdisjoint(each.label.sources))
    # Accuracies of several groups each give some of the labels.
    paths = get_batch_paths([criteria[0].label])
    criteria = [each for each in criteria if get_batch_paths([each.label]) & paths or each is criteria[0]]
    if direct := next((each for each in criteria if each.is_direct), None):
        criteria = [direct]
        output = output if direct.ignore_index is None else replace(output, ignore_index=direct.ignore_index)
    return replace(output, parts=(replace(part, criteria=tuple(criteria)),))
