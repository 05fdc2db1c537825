"""Which value of a step's graph each tensor holds, as in-place operations change it and its views."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath, get_by_path
from lightning_mcdu.trainer.step.graph import Node, StepGraph, Value, fill_template
from lightning_mcdu.trainer.step.internals import get_storage_address


@dataclass(slots=True)
class _Binding:
    data: Any  # while it is held, no other object gets its id
    value: Value
    base: _Binding | None = None  # the tensor that this one is a view of
    view: Value | None = None  # the result of the operation that made the view
    base_value: Value | None = None  # what the base held when `value` was last up to date


@dataclass(frozen=True)
class _WriteThroughView:
    """Returns a copy of a view's base, in which the view holds new values."""

    make_view: Any
    path: KeyPath

    def __call__(self, new_values: Tensor, base: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        base = base.clone()
        get_by_path(self.make_view(base, *args, **kwargs), self.path).copy_(new_values)
        return base


class VersionTracker:
    """Maps the live tensors of a step to values of ``graph``, and keeps the data of those values unchanged."""

    def __init__(self, graph: StepGraph, model: nn.Module) -> None:
        self._graph = graph
        self._model = model
        self._bindings: dict[int, _Binding] = {}
        self._by_storage: defaultdict[int, list[_Binding]] = defaultdict(list)
        self._sharing_values: defaultdict[int, list[Value]] = defaultdict(list)  # whose data is in each storage
        self._written_weights: set[Tensor] = set()

    def bind(self, data: Any, value: Value, operand: Any = None) -> None:
        """Note that ``data`` holds ``value``. It is a view if it shares the memory of the tensor ``operand``."""
        binding = self._bindings[id(data)] = _Binding(data, value)
        if address := get_storage_address(data):
            self._by_storage[address].append(binding)
            self._sharing_values[address].append(value)
            base = self._bindings.get(id(operand))
            if base and base is not binding and get_storage_address(operand) == address:
                binding.base, binding.view, binding.base_value = base, value, base.value

    def find_value(self, data: Any, by_memory: bool = True) -> Value | None:
        """Return the present value of ``data``. ``by_memory`` also finds an alias that no function mode saw made."""
        binding = self._bindings.get(id(data))
        if binding is None and by_memory:
            aliases = reversed(self._by_storage.get(get_storage_address(data), ()))
            binding = next((each for each in aliases if _get_geometry(each.data) == _get_geometry(data)), None)
        return self._refresh(binding) if binding else None

    def _refresh(self, binding: _Binding) -> Value:
        """Take a view again if its base has been written to since."""
        if binding.base and self._refresh(binding.base) is not binding.base_value:
            assert binding.view
            node = self._graph.add_node(self._get_view_node(binding))
            binding.value = self._graph.add_output(node, None, binding.view.path)
            binding.base_value = binding.base.value
        return binding.value

    def _get_view_node(self, binding: _Binding) -> Node:
        """Return the operation that made a view, on the present value of its base."""
        node = binding.view and binding.view.node
        assert isinstance(node, Node)
        assert binding.base
        base_value = binding.base.value
        args, kwargs = node.arguments
        return replace(
            node, arguments=((base_value, *args[1:]), kwargs), inputs=[base_value, *node.inputs[1:]], outputs=[]
        )

    def detach_data(self, value: Value) -> None:
        """Give ``value`` its own copy of its data, unless the passes compute it again."""
        if isinstance(value.stored, Tensor) and value.node and value.sources and not value.is_predicted:
            value.stored = value.stored.clone()

    def prepare_write(self, tensors: Iterable[Tensor]) -> None:
        """Call this before ``tensors`` are overwritten."""
        for tensor in tensors:
            address = get_storage_address(tensor)
            if self.is_weight(tensor):
                self._written_weights.update(self._weights_by_storage.get(address, [tensor]))
            for value in self._sharing_values.pop(address, ()):
                if get_storage_address(value.stored) == address and not isinstance(value.stored, nn.Parameter):
                    # A copy for each of many writes to one tensor would take quadratic memory.
                    value.stored = None if value.node and value.node.is_in_place else value.stored.clone()

    def finish_write(self, node: Node, tensor: Tensor) -> None:
        """Call this after ``node`` has overwritten ``tensor``."""
        value = self._graph.add_output(node, tensor)
        binding = self._bindings.get(id(tensor))
        if binding is None:
            self.bind(tensor, value)
            return
        binding.value = value
        self._sharing_values[get_storage_address(tensor)].append(value)
        while binding.base and binding.view:
            self._refresh(binding.base)
            view_node = self._get_view_node(binding)
            args, kwargs = view_node.arguments
            inputs: list[Value] = []
            arguments = (binding.value, *args), kwargs
            fill_template(arguments, inputs.append)
            func = _WriteThroughView(view_node.func, binding.view.path)
            write = self._graph.add_node(replace(view_node, func=func, arguments=arguments, inputs=inputs))
            binding.base.value = binding.base_value = self._graph.add_output(write, None)
            binding = binding.base

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` is a parameter or shares the memory of one."""
        binding = self._bindings.get(id(tensor))
        if binding and binding.value.sources:
            return False
        return isinstance(tensor, nn.Parameter) or get_storage_address(tensor) in self._weights_by_storage

    def copy_written_weights(self) -> dict[Tensor, Tensor]:
        """Return the present values of the parameters that the step has overwritten."""
        return {weight: weight.detach().clone() for weight in self._written_weights}

    @cached_property
    def _weights_by_storage(self) -> dict[int, list[Tensor]]:
        weights: dict[int, list[Tensor]] = {}
        for weight in self._model.parameters():
            weights.setdefault(get_storage_address(weight), []).append(weight)
        weights.pop(0, None)
        return weights


def _get_geometry(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
