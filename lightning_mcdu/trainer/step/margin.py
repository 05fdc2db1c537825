"""Removing the margin that a head such as ArcFace subtracts from the logit of each sample's own class."""

import torch
from torch import Tensor

from lightning_mcdu.trainer.step.graph import Value, find_ancestors
from lightning_mcdu.trainer.step.parts import Part
from lightning_mcdu.trainer.step.subgraph import reject_on_error


def find_margin_label(part: Part) -> Value | None:
    """Return the class numbers that change only their own logit of the part's prediction, if there are such."""
    if not part.criteria or part.class_axis != 1 or len(part.shape) != 2:
        return None
    label_ancestors = set(find_ancestors([part.criteria[0].label]))
    shared = (value for value in find_ancestors([part.prediction]) if value in label_ancestors and value.sources)
    return next((value for value in shared if not value.is_float and _is_margin_label(part, value)), None)


@reject_on_error
def _is_margin_label(part: Part, label: Value) -> bool:
    target = part.read_target(-1)
    classes = target.long() if target.shape[1] == 1 else target.argmax(1, keepdim=True)
    if not label.tensor.flatten().long().equal(classes.flatten()):
        return False
    with label.graph.discard_new_values():
        logits = remove_margin(part.prediction, label).data
    is_changed = ~torch.isclose(logits, part.prediction.data, rtol=0.02, atol=1e-3)
    return not is_changed.scatter(1, classes, False).any()


def remove_margin(logits: Value, label: Value) -> Value:
    """Append and return ``logits`` without their margin: each class's logit is taken where the label is another."""
    graph = logits.graph
    # Repeating a whole module call would draw other masks for the second variant.
    variants = [graph.copy_with_input(logits, label, graph.apply(torch.full_like, label, number)) for number in (0, 1)]
    return graph.apply(_join_variants, *variants)


def _join_variants(for_class_0: Tensor, for_class_1: Tensor) -> Tensor:
    return torch.cat([for_class_1[..., :1], for_class_0[..., 1:]], -1)
