"""What the recorder must know of torch's own operators, beyond their arguments and results."""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from lightning_mcdu.sampling.state.weights import is_in_place_name
from lightning_mcdu.trainer.step.graph import Node, PackedObject, Value
from lightning_mcdu.trainer.step.internals import takes_generator

type OperatorKind = Literal[
    "metadata",
    "size",
    "collective",
    "in_place",
    "dropout",
    "random",
    "data",
    "shape_only",
    "conversion",
    "broadcast",
    "other",
]

_DROPOUT = (
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout, torch.feature_dropout),
)
FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_ATTRIBUTES: Any = Tensor
_KINDS: dict[Any, OperatorKind] = {
    # Their results are the same for all batches.
    **dict.fromkeys((Tensor.dim, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_contiguous), "metadata"),
    **{getattr(_ATTRIBUTES, name).__get__: "metadata" for name in ("dtype", "device", "ndim", "requires_grad")},
    **dict.fromkeys((Tensor.size, Tensor.__len__, Tensor.numel, _ATTRIBUTES.shape.__get__), "size"),
    _ATTRIBUTES.data.__set__: "in_place",
    **dict.fromkeys(_DROPOUT, "dropout"),
    functional.gumbel_softmax: "random",
    **dict.fromkeys(FROM_DATA, "data"),
    # They read only the shape, the dtype or the device of their second tensor.
    **dict.fromkeys((Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as), "conversion"),
    torch.broadcast_tensors: "broadcast",
}
_OPERANDS = {"shape_only": slice(1, None), "data": slice(-1, None), "conversion": slice(1)}
RESHAPES = (Tensor.view, Tensor.reshape, Tensor.expand, torch.reshape)  # they take sizes after their tensor
ROUNDINGS = (Tensor.round, torch.round)
CONTIGUOUS_VIEW_FUNCTIONS = (Tensor.view, Tensor.view_as)  # they fail on the result of `expand`
EQUALITIES = (Tensor.eq, Tensor.__eq__, torch.eq, Tensor.ne, Tensor.__ne__, torch.ne)
CONJUNCTIONS = (Tensor.__and__, Tensor.bitwise_and, torch.bitwise_and, Tensor.logical_and, torch.logical_and)


@cache
def classify_operator(func: Any) -> OperatorKind:
    """Return the kind of a function that a torch function mode receives."""
    name = getattr(func, "__name__", "")
    if func in _KINDS:
        return _KINDS[func]
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return "collective"
    if is_in_place_name(name):
        return "in_place"
    if name.endswith("_like") or name.startswith("new_"):  # torch's convention for factories with a template
        return "shape_only"
    return "random" if is_random(func) else "other"


@cache
def is_random(func: Any) -> bool:
    """Whether torch tags the operator as a source of random numbers, and it is no layer with optional dropout."""
    packet: Any = getattr(torch.ops.aten, getattr(func, "__name__", "") or "_", None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(takes_generator(each) and torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def is_dropout(node: Node) -> bool:
    """Return whether ``node`` calls one of torch's dropout functions."""
    return not node.calls_module and classify_operator(node.func) == "dropout"


def bind_dropout_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of a dropout function, among them "input", "p" and "train"."""
    args, kwargs = node.arguments
    return {"train": kwargs.get("training"), **kwargs, **dict(zip(("input", "p", "train"), args, strict=False))}


def has_predicted_index(value: Value) -> bool:
    """Return whether ``value`` is rows that Python may have chosen by the predicted classes, as for a log of errors."""
    node = value.node
    if not (node and node.follows_decision and node.func is Tensor.__getitem__):
        return False
    return type(node.arguments[0][1]) in (int, list)


def get_operands(kind: str, output_number: int) -> slice:
    """Return those of an operator's inputs whose elements one of its outputs depends on."""
    if kind == "broadcast":
        return slice(output_number, output_number + 1)
    return _OPERANDS.get(kind, slice(None))


def has_objects(template: Any) -> bool:
    """Whether the arguments of a node hold an object whose other attributes may come from the batch."""
    args, kwargs = template
    return any(type(argument) is PackedObject for argument in (*args, *kwargs.values()))
