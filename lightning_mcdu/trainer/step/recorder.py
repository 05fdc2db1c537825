"""Recording one call of a step as a graph, without changing what the step computes."""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from lightning_mcdu.batch_tree import KeyPath, get_tensors, walk_tree
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.sampling.internals import is_inside_vmap, is_jit_tracing
from lightning_mcdu.sampling.torchscript import is_scripted
from lightning_mcdu.trainer.side_effects.file_writes import discard_file_writes
from lightning_mcdu.trainer.step import internals, operators
from lightning_mcdu.trainer.step.attributes import AttributeTracker, StepAttributes
from lightning_mcdu.trainer.step.calls import ATTRIBUTE_INPUTS, MetricCall, ModuleCall, Tap
from lightning_mcdu.trainer.step.conditional_dropout import DropoutInserter
from lightning_mcdu.trainer.step.decoding import DecodingFilter
from lightning_mcdu.trainer.step.graph import (
    EXTERNAL,
    STRUCTURAL_TYPES,
    UNRECORDED,
    Node,
    StepGraph,
    TorchState,
    Value,
    list_constants,
    make_template,
)
from lightning_mcdu.trainer.step.model_parts import ModelParts
from lightning_mcdu.trainer.step.versions import VersionTracker

_NUMBER_TYPES = (int, float, np.number, torch.Size, range)

type _InnerCall = tuple[nn.Module, weakref.ref[Tensor]]  # a submodule, and what it returned


class StopStep(BaseException):
    """Ends a call of a step that is not the Trainer's. No ``except Exception`` of the user's catches it."""


class _InnerOutput(NamedTuple):
    reference: weakref.ref[Tensor]
    tap: Tap
    node: Node  # of the outer call


class StepRecorder(TorchFunctionMode):
    """Records one call of a step on one batch. A call of a module with parameters is one node, and runs unobserved.

    Args:
        graph: An empty graph, whose ``batch`` is a copy that the step does not get.
        batch: The batch that the step gets.
        is_dry_run: Whether this call is not the Trainer's. Metrics are then not updated, and collectives are refused.
        should_stop: For a dry run: gets the graph after a node's arguments are recorded, before the call is made.

    Attributes:
        error: A fault of the recorder itself. The step goes on, unobserved.
    """

    def __init__(
        self,
        parts: ModelParts,
        graph: StepGraph,
        batch: Any,
        is_dry_run: bool = False,
        should_stop: Callable[[StepGraph], bool] = lambda _: False,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.error: Exception | None = None
        self._parts = parts
        self._is_dry_run = is_dry_run
        self._should_stop = should_stop
        self._versions = VersionTracker(self.graph, parts.model)
        self._thread = threading.get_ident()
        self._initial_state = self._get_torch_state()
        self._scoring_depth = internals.get_scoring_depth()
        self._is_paused = False
        self._is_stopped = False  # by `should_stop`; the step's `finally` clauses still run
        self._entering: nn.Module | None = None  # whose `__call__` is being recorded
        self._inner_calls: list[_InnerCall] | None = None  # within the module call that is running unobserved
        self._last_calls: dict[nn.Module, tuple[Node, list[int]]] = {}  # with the ids of the attributes before it
        self._inner_outputs: dict[int, _InnerOutput] = {}
        self._has_read_batch = False  # Python has seen a size or an element of the batch
        self._has_python_data = False  # the batch has Python numbers
        self._may_branch = False  # and has done so since the last node
        self._has_read_decision = False
        self._read_sources = frozenset([EXTERNAL])  # what data that comes from Python may depend on
        known = None if is_dry_run else parts.attributes  # in a dry run, the model holds copies of its tensors
        tracker = known or AttributeTracker(parts.model, parts.stateful)
        self._attributes = StepAttributes(tracker, parts.model if parts.has_hooks else None)
        self._decoding = DecodingFilter(graph)
        self._dropout = DropoutInserter(graph, parts.dropout_calls)
        self._leaves: dict[KeyPath, Tensor] = {}
        for path, leaf, _ in walk_tree(batch):
            if isinstance(leaf, Tensor) and self._versions.find_value(leaf, by_memory=False) is None:
                self._versions.bind(leaf, graph.add_leaf(path))
                self._leaves[path] = leaf
            elif isinstance(leaf, _NUMBER_TYPES):  # no function mode sees the step read it
                self._has_read_batch = self._has_python_data = True

    @contextmanager
    def record(self, loggers: Collection[str] = ()) -> Iterator[None]:
        """Record the code in this context. ``loggers`` names the model's methods that consume a loss, as ``log``."""
        model = self._parts.model
        with ExitStack() as stack:
            stack.enter_context(wrap_method(model, "forward", self._call_forward))
            for name in loggers:
                stack.enter_context(wrap_method(model, name, self._log_values))
            for metric in self._parts.metrics:
                stack.enter_context(wrap_method(metric, "update", partial(self._update_metric, metric)))
            if self._is_dry_run and not self._parts.reads_own_files:
                stack.enter_context(discard_file_writes(self._is_inactive))
            stack.enter_context(internals.intercept_module_calls(self._call_module, self._parts.compiled))
            stack.enter_context(self)
            reference_counts = self._count_references()
            yield
        self.graph.escaped_paths.update(self._count_references() - reference_counts)
        self._guard(self._find_later_changes)

    def _find_later_changes(self) -> None:
        """The passes run after the step, which may have changed a module since it called that."""
        tracker = self._attributes.tracker
        for module in {node.func.module for node in self.graph.nodes if isinstance(node.func, ModuleCall)}:
            tracker.find_changes(module, is_external=True)
        if not (self._is_dry_run or self._parts.attributes):
            tracker.drop_constant_layers()
            self._parts.attributes = tracker

    def _count_references(self) -> Counter[KeyPath]:
        """No function mode sees the step store or return a leaf of the batch, but that adds a reference to it."""
        return Counter({path: sys.getrefcount(leaf) for path, leaf in self._leaves.items()})

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Run code as if there were no recorder: under a function mode, torch leaves its fused kernels."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with self.remove_modes():
                yield
        finally:
            self._is_paused = was_paused

    @staticmethod
    @contextmanager
    def remove_modes() -> Iterator[None]:
        """Take the recorders of all callbacks off torch's stack of function modes, if they are its innermost."""
        recorders = []
        while isinstance(mode := internals.get_innermost_function_mode(), StepRecorder):
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            recorders.append(mode)
        try:
            yield
        finally:
            for mode in reversed(recorders):
                mode.__enter__()  # type: ignore[no-untyped-call]

    def _is_inactive(self) -> bool:
        """Whether the caller is being compiled, traced or transformed, is another thread, or is this package."""
        if torch.compiler.is_compiling() or self._is_paused or is_jit_tracing() or is_inside_vmap():
            return True
        return threading.get_ident() != self._thread or internals.get_scoring_depth() != self._scoring_depth

    def _guard[T](self, function: Callable[..., T], *args: Any) -> T | None:
        """Call a function of the recorder. No fault in it reaches the step."""
        if self.error is None and not self._is_stopped:
            try:
                with internals.disable_function_modes():
                    return function(*args)
            except Exception as error:
                self.error = error
        return None

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inactive():
            return func(*args, **kwargs)
        kind = operators.classify_operator(func)
        if kind == "collective" and self._is_dry_run:
            raise MCDropoutError(f"The step calls `{func.__name__}`, which all ranks would have to call together.")
        if kind in ("metadata", "collective"):
            return func(*args, **kwargs)
        if self._decoding.is_active and self._guard(self._decoding.takes_ignored, args, kwargs):
            return self._decoding.ignore(func(*args, **kwargs))
        if kind == "in_place" or kwargs.get("inplace") or kwargs.get("out") is not None:
            node = self._guard(self._begin_write, func, args, kwargs)
            result = func(*args, **kwargs)
            if node:
                self._guard(self._finish_write, node, _get_written(args, kwargs))
            return result
        result = func(*args, **kwargs)
        if kind == "dropout" and result is args[0]:  # the step may use the input again, without noise
            result = _make_alias(result)
        self._guard(self._add_operation, func, kind, args, kwargs, result)
        return result

    def _get_torch_state(self) -> TorchState:
        device_type = self._parts.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return TorchState(device_type, dtype, torch.is_grad_enabled())

    def _get_random_state(self) -> object:
        """Return something that changes when torch draws on the CPU or on the model's device."""
        device = self._parts.device
        with internals.disable_function_modes():
            states = [torch.get_rng_state()]
            if device.type != "cpu":
                states.append(torch.get_device_module(device).get_rng_state(device))
            return [state.numpy().tobytes() for state in states]

    def _get_value(self, data: Any) -> Value:
        if value := self._versions.find_value(data):
            return value
        inner = self._inner_outputs.get(id(data))
        if inner and inner.reference() is data:
            call: Any = inner.node.func
            call.taps.append(inner.tap)
            value = self._add_module_output(inner.node, data, (len(call.taps) - 1,))
            call.heads[value.path] = inner.tap[0]
        elif isinstance(data, nn.Parameter) or id(data) in self._parts.tensor_ids:
            value = self.graph.add_value(data, has_weights=isinstance(data, nn.Parameter))
            self.graph.structure.append(id(data))
        else:
            value = self.graph.add_value(data, sources=self._read_sources)
        self._versions.bind(data, value)
        return value

    def _add_node(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        state_inputs: Iterable[Value] = (),
        **fields: bool,
    ) -> Node:
        inputs: list[Value] = []

        def add_input(data: Any) -> Value:
            inputs.append(self._get_value(data))
            return inputs[-1]

        arguments = tuple([make_template(each, add_input) for each in args]), make_template(kwargs, add_input)
        node = Node(func, arguments, [*inputs, *state_inputs], **fields)  # type: ignore[arg-type]
        # The graph's structure holds the other constants. An object cannot be compared with that of another batch.
        comparable_types = STRUCTURAL_TYPES if self._has_read_batch else STRUCTURAL_TYPES + _NUMBER_TYPES
        node.has_sizes = not all(isinstance(each, comparable_types) for each in list_constants(node.arguments))
        reads_external = any(value.node is None and EXTERNAL in value.sources for value in inputs)
        node.needs_step = node.has_sizes or self._may_branch or reads_external or operators.has_objects(node.arguments)
        node.needs_step |= func in operators.FROM_DATA or (node.calls_module and node.is_unique)
        state = self._get_torch_state()
        node.state = None if state == self._initial_state else state
        node.follows_decision = self._has_read_decision
        node.caller = self._entering
        self._may_branch = False
        self._dropout.redirect_inputs(node)
        self.graph.add_node(node)
        if self._should_stop(self.graph):
            self._is_stopped = True
            raise StopStep
        return node

    def _begin_write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Node | None:
        written = _get_written(args, kwargs)
        node = None
        if isinstance(written, Tensor) and not self._versions.is_weight(written):
            arguments = {name: value for name, value in kwargs.items() if name != "out"}
            node = self._add_node(func, args, arguments, is_in_place=kwargs.get("out") is None)
        self._versions.prepare_write(get_tensors(written))
        return node

    def _finish_write(self, node: Node, written: Tensor) -> None:
        """The indices or values of a write may be elements of the batch, as when lists of tags become a target."""
        self._versions.finish_write(node, written)
        value = node.outputs[0]
        if node.has_sizes and not value.sources and (self._has_python_data or self._read_sources != {EXTERNAL}):
            value.sources |= self._read_sources

    def _add_operation(self, func: Any, kind: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        first = args[0] if args else None
        if isinstance(result, Tensor):
            outputs = [] if result is first else [((), result)]
        else:
            outputs = [(path, leaf) for path, leaf, _ in walk_tree(result) if isinstance(leaf, Tensor)]
            value = self._versions.find_value(first) if isinstance(first, Tensor) and not outputs else None
            if value and value.sources:
                self.note_batch_read()
                self._has_read_decision |= kind != "size" and value.is_predicted and not value.is_float
                if kind != "size" and not value.is_predicted:
                    self._read_sources |= value.sources
                    self.graph.escaped_paths |= value.sources
        if not outputs:
            return
        node = self._add_node(func, args, kwargs)
        node.is_unique = operators.is_random(func)
        for number, (path, tensor) in enumerate(outputs):
            value = self.graph.add_output(node, tensor, path, operands=operators.get_operands(kind, number))
            value.is_stochastic = (value.is_stochastic or kind == "dropout") and kind != "random"
            if node.is_unique or (kind in ("data", "shape_only") and not value.sources):
                value.sources |= self._read_sources if kind == "data" else {EXTERNAL}
            self._versions.bind(tensor, value, first if kind != "dropout" else None)

    def _call_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of the model's ``forward`` that the step makes without calling the model."""
        model = self._parts.model
        if self._entering is model or self._is_inactive():
            return forward(*args, **kwargs)
        return self._record_module_call(ModuleCall(model, skips_hooks=True), forward, args, kwargs)

    def _call_module(self, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        if self._is_paused or self._is_inactive():  # the first test is faster, and holds for most calls
            if not self._is_paused and is_inside_vmap() and internals.get_scoring_depth() == self._scoring_depth:
                self._read_sources |= {UNRECORDED}
            output = method(*args, **kwargs)
            if self._inner_calls is not None and type(output) is Tensor:
                self._inner_calls.append((module, weakref.ref(output)))
            return output
        if isinstance(module, Metric):
            return self._update_metric(module, method, *args, **kwargs)
        if not isinstance(module, MetricCollection):
            return self._record_module_call(ModuleCall(module, skips_hooks=False), method, args, kwargs)
        if self._is_dry_run:
            return {name: member(*args, **kwargs) for name, member in module.named_children()}
        return method(*args, **kwargs)

    def _record_module_call(self, call: ModuleCall, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = call.module
        can_see_inside = not is_scripted(module) and (self._is_dry_run or module not in self._parts.compiled)
        is_expanded = can_see_inside and (module in self._parts.expanded or not call.has_parameters)
        if self._guard(self._decoding.skips_call, call, args, kwargs):
            with self._pause():
                return self._decoding.ignore(method(*args, **kwargs))
        node = self._guard(self._begin_module_call, call, args, kwargs)
        if node is None:
            return method(*args, **kwargs)
        first_inner_index = len(self.graph.values)
        random_state = self._get_random_state()
        entering, self._entering = self._entering, module
        try:
            output = method(*args, **kwargs) if is_expanded else self._call_unobserved(node, method, args, kwargs)
        finally:
            self._entering = entering
        call.has_drawn = random_state != self._get_random_state()
        alias = self._guard(self._finish_module_call, node, output, first_inner_index, is_expanded)
        return output if alias is None else alias

    def _call_unobserved(self, node: Node, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inner_calls: list[_InnerCall] = []
        self._inner_calls = inner_calls
        try:
            with self._pause(), internals.suspend_interception() if self._parts.compiled else nullcontext():
                output = method(*args, **kwargs)
        finally:
            self._inner_calls = None
        self._note_inner_outputs(node, inner_calls)
        return output

    def _note_inner_outputs(self, node: Node, inner_calls: list[_InnerCall]) -> None:
        """Note the innermost module that returned each tensor that outlives the call of ``node``."""
        call_numbers: dict[nn.Module, int] = {}
        for module, reference in inner_calls:
            call_numbers[module] = call_numbers.get(module, -1) + 1
            if (output := reference()) is None:
                continue
            known = self._inner_outputs.get(id(output))
            if known is None or known.reference() is not output:
                self._inner_outputs[id(output)] = _InnerOutput(reference, (module, call_numbers[module]), node)

    def _begin_module_call(self, call: ModuleCall, args: Any, kwargs: dict[str, Any]) -> Node:
        call.weights = self._versions.copy_written_weights()
        call.attributes, changed = self._attributes.begin_call(call.module, self._entering is not None)
        # A tensor that the step has computed and put in an attribute is an input of the call.
        tensors = {
            key: each for key, each in changed.items() if type(each) is Tensor and self._versions.find_value(each)
        }
        call.input_keys = tuple(tensors)
        kwargs = kwargs | {ATTRIBUTE_INPUTS: list(tensors.values())} if tensors else kwargs
        is_unique = bool(call.weights) or len(changed) > len(tensors)
        attribute_ids = list(map(id, vars(call.module).values()))
        previous, previous_ids = self._last_calls.get(call.module, (None, attribute_ids))
        # A normaliser leaves its statistics for its next call.
        state_inputs = previous.outputs[:1] if previous and attribute_ids != previous_ids else []
        call.reads_state = bool(state_inputs)
        node = self._add_node(call, args, kwargs, state_inputs, is_unique=is_unique)
        self._last_calls[call.module] = node, attribute_ids
        for value in node.inputs:  # a module may overwrite its inputs, and no function mode sees that
            self._versions.detach_data(value)
        return node

    def _finish_module_call(self, node: Node, output: Any, first_inner_index: int, is_expanded: bool) -> Tensor | None:
        """Record the outputs. An input that the module returns as it is gets an alias, which is returned."""
        call: Any = node.func
        alias = None
        self._decoding.note_output(node, output)
        self._attributes.finish_call(call.module)
        for path, tensor, _ in walk_tree(output):
            if not isinstance(tensor, Tensor):
                continue
            inner = self._versions.find_value(tensor, by_memory=False)
            is_input = inner is not None and any(inner is each for each in node.inputs)
            if inner and inner.index < first_inner_index and not (is_input and tensor is output):
                continue
            if is_input:  # such as dropout in eval mode, whose input the step may use again
                tensor = alias = _make_alias(tensor)
            value = self._add_module_output(node, tensor, (None, *path), inner if is_expanded else None)
            made_by = self._inner_outputs.get(id(tensor))
            call.heads[value.path] = made_by.tap[0] if made_by and made_by.reference() is tensor else call.module
            self._versions.bind(tensor, value)
        return alias

    def _add_module_output(self, node: Node, tensor: Any, path: KeyPath, inner: Value | None = None) -> Value:
        call: Any = node.func
        value = self.graph.add_output(node, tensor, path, inner=inner, operands=slice(-1 if call.reads_state else None))
        value.has_weights |= inner is None and call.has_parameters
        value.is_stochastic = value.has_weights or not call.has_drawn  # a draw on the inputs keeps its values
        return value

    def _update_metric(self, metric: Metric, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inactive():
            return method(*args, **kwargs)
        if node := self._guard(self._add_node, MetricCall(metric), args, kwargs):
            self.graph.add_output(node, None)
        if self._is_dry_run:
            return torch.zeros(())
        with self._pause():
            return method(*args, **kwargs)

    def _log_values(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inactive():
            return method(*args, **kwargs)
        with self._pause():
            self.note_losses((args, kwargs))
            return method(*args, **kwargs)

    def note_batch_read(self) -> None:
        """Note that Python has seen a size or an element of the batch, on which the next operations may depend."""
        self._has_read_batch = self._may_branch = True

    def note_losses(self, losses: Any) -> None:
        """Note the tensors in ``losses`` as values that the step logs or returns."""
        self._guard(lambda: self.graph.logged.extend(filter(None, map(self._versions.find_value, get_tensors(losses)))))


def _make_alias(tensor: Tensor) -> Tensor:
    """Return another object that the step can use as it would ``tensor``."""
    alias = tensor.view_as(tensor) if tensor.layout == torch.strided and not tensor.is_nested else tensor.clone()
    if tensor.is_leaf and alias.requires_grad:
        alias.retain_grad()
    return alias


def _get_written(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the argument that an in-place call overwrites."""
    return next(iter((*args, *kwargs.values()))) if kwargs.get("out") is None else kwargs["out"]
