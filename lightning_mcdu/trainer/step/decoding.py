"""Leaving autoregressive decoding out of a recording, which would keep every state of its cache alive."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from lightning_mcdu.batch_tree import get_tensors, walk_tree
from lightning_mcdu.trainer.step.calls import ModuleCall
from lightning_mcdu.trainer.step.graph import Node, StepGraph, find_ancestors, find_descendants


def has_decoding(graph: StepGraph) -> bool:
    """Return whether the step feeds a module its own cache, or the tokens that it has chosen."""
    for call in (value for value in graph.values if type(value.func) is ModuleCall and value.func.has_parameters):
        tokens = (each for each in call.inputs if each.is_predicted and not each.is_float)
        if call.func.is_decoding or any(each.func == call.func for each in find_ancestors(tokens)):
            return True
    return False


class DecodingFilter:
    """Recognises decoding by a module that gets back an object which it has returned, such as a key-value cache.

    Attributes:
        is_active: Whether a step has begun to decode.
    """

    def __init__(self, graph: StepGraph) -> None:
        self.is_active = False
        self._graph = graph
        self._returned: dict[int, tuple[Any, Node]] = {}  # each object by its id, with the call that returned it
        self._ignored: Any = WeakIdKeyDictionary()

    def note_output(self, node: Node, output: Any) -> None:
        """Note the objects, other than plain containers, that a recorded module call has returned."""
        for _, part, is_leaf in walk_tree(output):
            if not (is_leaf or isinstance(part, Mapping | tuple | list) or is_dataclass(part)):
                self._returned[id(part)] = part, node

    def skips_call(self, call: ModuleCall, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether a module call is part of decoding. The first call of that loop is then no prediction."""
        for argument in (*args, *kwargs.values()) if self._returned else ():
            _, node = self._returned.get(id(argument), (None, None))
            if node and isinstance(node.func, ModuleCall) and node.func == call:
                for value in find_descendants(node.outputs, self._graph.values):
                    value.has_weights = value.is_stochastic = False
                self.is_active = node.func.is_decoding = True
                return True
        return self.is_active and self.takes_ignored(args, kwargs)

    def takes_ignored(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether an argument comes from decoding."""
        return any(tensor in self._ignored for tensor in get_tensors((args, kwargs)))

    def ignore[T](self, output: T) -> T:
        """Mark the tensors in ``output`` as results of decoding, and return it."""
        self._ignored.update(dict.fromkeys(get_tensors(output)))
        return output
