"""The calls of a step: the Trainer's own, which is recorded, and dry runs with dropout off, which leave no mark."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from lightning_mcdu.batch_tree import clone_batch, get_by_path, get_tensors
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.patching import patch_attributes, wrap_method
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.sampling.source_code import find_conditional_dropout_owners, is_torch_layer
from lightning_mcdu.scoring.prediction import CallOptions
from lightning_mcdu.trainer.internals import get_running_hook
from lightning_mcdu.trainer.side_effects.external_state import ExternalState
from lightning_mcdu.trainer.step.calls import MetricCall, ModuleCall
from lightning_mcdu.trainer.step.conditional_dropout import DropoutCalls, find_added_dropout
from lightning_mcdu.trainer.step.graph import CallEffects, StepGraph, Value, fill_template
from lightning_mcdu.trainer.step.hooks import ForwardHooks
from lightning_mcdu.trainer.step.model_parts import ModelParts
from lightning_mcdu.trainer.step.muting import LOGGING_METHODS
from lightning_mcdu.trainer.step.operators import is_dropout
from lightning_mcdu.trainer.step.recorder import StepRecorder, StopStep
from lightning_mcdu.trainer.step.subgraph import reject_on_error

_log = logging.getLogger(__name__)

# Steps draw figures and save files for their first batches, or for each n-th. This is a prime.
_DRY_RUN_BATCH_INDEX = 1_000_003
# What an iterator of `training_step` may yield: batches, bare inputs, or numbers.
_ITEM_FACTORIES: tuple[Callable[[Any], Any], ...] = (
    lambda batch: batch,
    lambda batch: next(iter(get_tensors(batch)), None),
    lambda _: 1,
)


class StepFailure(MCDropoutError):
    """A step raised in a dry run, before its losses were complete."""


class Step:
    """One of a module's step methods. ``dataloader_idx`` is ``None`` if its loop has one dataloader.

    Attributes:
        sets_mode_flags: Whether dry runs put all but torch's own layers in train mode. Dropout stays off.
    """

    def __init__(
        self,
        parts: ModelParts,
        hooks: ForwardHooks,
        get_options: Callable[[], CallOptions],
        name: str,
        dataloader_idx: int | None = None,
    ) -> None:
        self.parts = parts
        self.hooks = hooks
        self.module: Any = parts.model
        self._get_options = get_options
        self.name = name
        self.dataloader_idx = dataloader_idx
        self.sets_mode_flags = False
        self._item_factory_index = 0
        self._tested_hooks: frozenset[int] = frozenset()  # by `activate_needed_hooks`

    @property
    def options(self) -> CallOptions:
        """How the module is called. The mode flags are known only once the loop's hooks have run."""
        return self._get_options()

    def get_sibling(self, name: str) -> Step:
        """Return another step of the same module."""
        return Step(self.parts, self.hooks, self._get_options, name)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(getattr(self.module, self.name)).parameters.values())

    @property
    def fetches_batches(self) -> bool:
        """Whether it takes ``dataloader_iter``, so that the hooks do not see its batches."""
        return any(parameter.name == "dataloader_iter" for parameter in self._parameters)

    def make_graph(self, batch: Any) -> StepGraph:
        """Return an empty graph for a batch that nothing will modify."""
        return StepGraph(batch, self._run_nodes)

    def _run_nodes(self, compute: Callable[[], None], calls_module: bool) -> None:
        if calls_module:
            self.run_isolated(compute, runs_step=False)
        else:
            with self.options.precision_context():
                compute()

    def make_adapter(
        self, function: Callable[[Any], Any], call_key: object = None, runs_step: bool = False
    ) -> ModelAdapter:
        """Return an adapter that calls ``function`` with the step's precision and mode flags.

        Args:
            runs_step: Whether ``function`` may run the step's own code, which can change more than the module.
        """
        options, external_state = self.options, self.external_state.objects if runs_step else ()

        def call(inputs: Any) -> Any:
            with options.precision_context():
                return function(inputs)

        return ModelAdapter(self.module, call, call_key, True, options.train_mode, external_state)

    @cached_property
    def external_state(self) -> ExternalState:
        """What the step's code can change besides the module."""
        return ExternalState(self.module, [self.name])

    def run_isolated(
        self, function: Callable[[], object], is_traced: bool = True, runs_step: bool = True
    ) -> CallEffects:
        """Call ``function`` with dropout off, and undo all that it does to the module and to the random generators.

        Args:
            is_traced: Only a trace notices writes to parameters. Pass ``False`` if an earlier one has shown none.
            runs_step: See ``make_adapter``.
        """

        def call(_: object) -> torch.Tensor:
            function()
            return torch.zeros(1)

        adapter = self.make_adapter(call, runs_step=runs_step)
        with _preserve_gradients(self.module) if runs_step else nullcontext():
            if not is_traced:
                with adapter.enable_noise(NoiseConfig(), 0):
                    adapter.call(None)
                return CallEffects()
            trace = adapter.trace((), NoiseConfig())
        return CallEffects(bool(trace.draws) or trace.uses_untraced_rng, trace.is_stateful)

    def activate_needed_hooks(self, function: Callable[[], object]) -> None:
        """Activate the hooks whose kept tensors ``function``, which calls the module, reads or fails without."""

        def call() -> None:
            with self.hooks.activate_on_read():
                function()

        if self.hooks.muted_retaining_hooks <= self._tested_hooks:
            return
        self._tested_hooks = self.hooks.muted_retaining_hooks
        attempt = partial(self.run_isolated, call, runs_step=False)
        with self.hooks.track_copies():
            if reject_on_error(attempt)() is None:
                self.hooks.retry_with_retaining_hooks(attempt)

    def record_dry_run(self, batch: Any, should_stop: Callable[[StepGraph], bool] = lambda _: False) -> StepGraph:
        """Record the step on a copy of ``batch``, within ``mute_module``. An error that ends it is the graph's."""

        def call_step(batch_idx: int, recorder: StepRecorder, batch: Any) -> None:
            try:
                with suppress(StopIteration):
                    recorder.note_losses(self.call(batch, batch_idx))
            except Exception as error:  # after its loss a step may fail, as when it reads a metric without updates
                recorder.graph.error = error

        def record_without_error() -> StepGraph | None:
            graph = record()
            return None if _has_failed_before_loss(graph) else graph

        record = partial(self._record_isolated, batch, partial(call_step, _DRY_RUN_BATCH_INDEX), should_stop)
        graph = record()
        if _has_failed_before_loss(graph):
            graph = self.hooks.retry_with_retaining_hooks(record_without_error) or graph
        if isinstance(graph.error, OSError) and not self.parts.reads_own_files:
            self.parts.reads_own_files = True
            return self.record_dry_run(batch, should_stop)
        has_failed_early = _has_failed_before_loss(graph)
        if has_failed_early and self._replaces_iterators and self._item_factory_index + 1 < len(_ITEM_FACTORIES):
            self._item_factory_index += 1
            return self.record_dry_run(batch, should_stop)
        if (graph.nodes or graph.error) and not (has_failed_early and isinstance(graph.error, LookupError)):
            return graph
        return self._record_isolated(batch, partial(call_step, 0), should_stop)  # it skips or looks up by `batch_idx`

    def _record_isolated(
        self, batch: Any, function: Callable[[StepRecorder, Any], None], should_stop: Callable[[StepGraph], bool]
    ) -> StepGraph:
        graph = self.make_graph(batch)

        def record() -> None:
            copy = clone_batch(batch)
            recorder = StepRecorder(self.parts, graph, copy, True, should_stop)
            with ExitStack() as stack, suppress(StopStep):
                for metric in self.parts.metrics:
                    stack.enter_context(patch_attributes(metric, compute=lambda: torch.zeros(())))
                for module in filterfalse(is_torch_layer, self.module.modules()) if self.sets_mode_flags else ():
                    stack.enter_context(patch_attributes(module, training=True))
                stack.enter_context(recorder.record((*LOGGING_METHODS, "manual_backward")))
                function(recorder, copy)
            if recorder.error:
                raise recorder.error

        graph.effects = self.run_isolated(record)
        return graph

    def record_again(self, graph: StepGraph) -> StepGraph:
        """Record the nodes of ``graph`` anew, to see into the modules that are now expanded. The step does not run."""

        def run_nodes(recorder: StepRecorder, batch: Any) -> None:
            data: dict[Value, Any] = {value: get_by_path(batch, path) for path, value in graph.leaves.items()}

            def get_data(value: Value) -> Any:
                return data.get(value, value.stored)

            for node in (node for node in graph.nodes if node.caller is None):
                if node.needs_step:
                    recorder.note_batch_read()
                if isinstance(node.func, MetricCall):
                    args, kwargs = fill_template(node.arguments, get_data)
                    node.func.metric.update(*args, **kwargs)
                elif node.outputs:
                    result = node.run(get_data)
                    data |= {value: get_by_path(result, value.path) for value in node.outputs}
            recorder.note_losses(list(map(get_data, graph.logged)))
            recorder.graph.escaped_paths |= graph.escaped_paths

        record = partial(self._record_isolated, graph.batch, run_nodes, lambda _: False)
        try:
            return record()
        except Exception as error:
            if retried := self.hooks.retry_with_retaining_hooks(record):
                return retried
            raise StepFailure(f"its calls of modules cannot be repeated ({describe_error(error)})") from error

    def find_conditional_dropout(self, graph: StepGraph) -> DropoutCalls:
        """Return the dropout that the recorded code would add to ``graph`` in train mode.

        Only if that code may have some, the step runs with its mode flags set, as far as its last use of a parameter.
        """
        called = {node.func.module for node in graph.nodes if isinstance(node.func, ModuleCall)}
        hidden = {inner for module in called - self.parts.expanded for inner in module.modules()}
        visible = [self.module, *(module for module in self.module.modules() if module not in hidden)]
        entry_points = (self.name, "forward") if self.parts.expanded else (self.name,)
        function_call_count = sum(
            is_dropout(node) and node.caller in (None, *self.parts.expanded) for node in graph.nodes
        )
        owners = find_conditional_dropout_owners(visible, entry_points, called, function_call_count)
        weighted = [node for node in graph.nodes if owners and any(map(_takes_weights, node.outputs))]
        if not weighted:
            return {}
        last = weighted[-1]
        call_count = sum(node.func == last.func for node in graph.nodes[: graph.nodes.index(last) + 1])

        def call_step(_: StepRecorder, batch: Any) -> None:
            with ExitStack() as stack:
                for module in owners:
                    stack.enter_context(patch_attributes(module, training=True))
                self.call(batch)

        def should_stop(recorded: StepGraph) -> bool:
            return sum(node.func == last.func for node in recorded.nodes) == call_count

        try:
            return find_added_dropout(graph, self._record_isolated(graph.batch, call_step, should_stop))
        except Exception as error:
            _log.debug("`%s` fails in train mode, so no further dropout is recorded: %r", self.name, error)
            return {}

    def call(self, batch: Any, batch_idx: int = _DRY_RUN_BATCH_INDEX) -> Any:
        """Call the step on ``batch``. The caller must undo its effects on objects."""
        with ExitStack() as stack:
            if self._replaces_iterators:
                item = _ITEM_FACTORIES[self._item_factory_index](batch)
                with StepRecorder.remove_modes():  # the item is no part of the batch
                    stack.enter_context(self.external_state.replace_iterators(clone_batch(item)))
            if not self.parts.reads_own_files:
                stack.enter_context(self.external_state.discard_writes())
            return getattr(self.module, self.name)(*self._make_arguments(batch, batch_idx))

    @property
    def _replaces_iterators(self) -> bool:
        """Whether its iterators repeat its batch. Those of another step may give what the prediction needs."""
        return self.name == "training_step" and self.external_state.has_iterators

    def _make_arguments(self, batch: Any, batch_idx: int) -> list[Any]:
        dataloader_idx = self.dataloader_idx or 0
        if self.fetches_batches:
            return [iter([(batch, batch_idx, dataloader_idx)])]
        arguments = [batch]
        for parameter in self._parameters[1:]:
            if parameter.name == "dataloader_idx" or (len(arguments) == 2 and self.dataloader_idx is not None):
                arguments.append(dataloader_idx)
            elif len(arguments) == 1 and parameter.kind is not parameter.VAR_KEYWORD:
                arguments.append(batch_idx)
        return arguments


@contextmanager
def _preserve_gradients(module: nn.Module) -> Iterator[None]:
    """A step may freeze parameters, or run a backward pass of its own."""
    saved = [(weight, weight.requires_grad, weight.grad) for weight in module.parameters() if weight.is_leaf]
    for weight, _, _ in saved:
        weight.grad = None
    try:
        yield
    finally:
        for weight, requires_grad, gradient in saved:
            weight.grad = gradient
            if weight.requires_grad != requires_grad:
                weight.requires_grad = requires_grad


def _has_failed_before_loss(graph: StepGraph) -> bool:
    return graph.error is not None and not graph.logged


def _takes_weights(value: Value) -> bool:
    return value.is_model_output or any(each.has_weights and not each.sources for each in value.parents)


class TrainerCall:
    """Wraps the Trainer's next call of a step.

    Args:
        records: Whether to record the step. Otherwise only its batch is kept.
        contexts: To be entered around the step.

    Attributes:
        batch: A copy of the batch as the step got it.
    """

    def __init__(self, step: Step, records: bool, contexts: Sequence[AbstractContextManager[Any]]) -> None:
        self.batch: Any = None
        self._step = step
        self._records = records
        self._contexts = contexts
        self._graph: StepGraph | None = None
        self._error: Exception | None = None
        self._patch = ExitStack()
        self._patch.enter_context(wrap_method(step.module, step.name, self._run_step))

    def get_graph(self) -> StepGraph | None:
        """Return the record of the call, if there is one, or raise the fault in recording that the step did not see."""
        if self._error:
            raise self._error
        return self._graph

    def close(self) -> None:
        """Give the module its own step back."""
        self._patch.close()

    def _run_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if get_running_hook(self._step.module) != self._step.name:  # another callback calls the step
            return method(*args, **kwargs)
        self.close()
        batch = args[0]
        recorder = None
        with ExitStack() as stack:
            try:
                with StepRecorder.remove_modes():  # the copy is no operation of the step for another callback
                    self.batch = clone_batch(batch)
                    if self._records:
                        self._graph = self._step.make_graph(self.batch)
                        recorder = StepRecorder(self._step.parts, self._graph, batch)
                    for context in self._contexts:
                        stack.enter_context(context)
                if recorder:
                    stack.enter_context(recorder.record(LOGGING_METHODS))
            except Exception as error:
                self._error = error
            output = method(*args, **kwargs)
            if recorder:
                recorder.note_losses(output)
                self._error = self._error or recorder.error
        return output
