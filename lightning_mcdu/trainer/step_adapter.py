"""The only user of ``trainer.step``: it records the Trainer's calls of the steps, and infers a ``PredictionFn``."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import nn

from lightning_mcdu.batch_tree import clone_batch
from lightning_mcdu.data.batches import FORWARD_FN_HINT, LabelUse
from lightning_mcdu.data.opening import open_loader
from lightning_mcdu.data.sources import Source
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.layer_embeddings import LayerInputs
from lightning_mcdu.sampling.prefix_cache import PrefixActivationCache
from lightning_mcdu.sampling.sampler import Sampler
from lightning_mcdu.sampling.sharded.checks import find_originals, is_sharded
from lightning_mcdu.scoring.forward import ForwardPrediction
from lightning_mcdu.scoring.prediction import CallOptions, PredictionFn, PreparedBatch
from lightning_mcdu.tasks import TaskName
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.context import EvaluationContext
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.side_effects.external_state import ExternalState
from lightning_mcdu.trainer.state import CallbackState
from lightning_mcdu.trainer.step.analysis import NoPredictionError
from lightning_mcdu.trainer.step.calling import Step, StepFailure, TrainerCall
from lightning_mcdu.trainer.step.decoding import has_decoding
from lightning_mcdu.trainer.step.detection import infer_step_detection
from lightning_mcdu.trainer.step.examples import Example, UnclearSampleAxisError, find_examples, find_time_first_paths
from lightning_mcdu.trainer.step.graph import StepGraph
from lightning_mcdu.trainer.step.hooks import ForwardHooks
from lightning_mcdu.trainer.step.internals import allow_interception
from lightning_mcdu.trainer.step.model_parts import ModelParts
from lightning_mcdu.trainer.step.muting import mute_module
from lightning_mcdu.trainer.step.prediction import StepKnowledge, StepPrediction

_log = logging.getLogger(__name__)

_STEP_NAMES = {"val": "validation_step", "test": "test_step", "predict": "predict_step"}


class StepAdapter:
    """Serves one call of ``fit``, ``validate``, ``test`` or ``predict``.

    Attributes:
        training_batch: A copy of the latest training batch that was asked for, on the model's device, or ``None``.
    """

    def __init__(self, trainer: Trainer, state: CallbackState) -> None:
        self.training_batch: Any = None
        self.knowledge = StepKnowledge(ForwardHooks(trainer.lightning_module), self._is_trained, state.step_reference)
        self.samplers: dict[str, Sampler] = {}  # the latest of each dataset, which knows what to cache of a step
        self._trainer = trainer
        self._state = state
        self._has_compiled_methods: dict[str, bool] = {}
        self._cleanup = ExitStack()

    def _is_trained(self, parameter: nn.Parameter) -> bool:
        parameter = find_originals(self._trainer.lightning_module).get(id(parameter), parameter)
        groups = [group["params"] for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        return parameter.requires_grad and (not groups or any(each is parameter for own in groups for each in own))

    def _make_step(self, name: str, get_options: Callable[[], CallOptions], dataloader_idx: int | None = None) -> Step:
        module = self._trainer.lightning_module
        knowledge = self.knowledge
        knowledge.hooks.find_modules()
        parts = ModelParts.collect(
            module, module.device, knowledge.expanded_modules, knowledge.stateful_modules, knowledge.dropout_calls
        )
        return Step(parts, knowledge.hooks, get_options, name, dataloader_idx)

    def has_compiled_methods(self, step_name: str) -> bool:
        """Return whether the step, or a method that it calls other than a module's ``forward``, is compiled."""
        if step_name not in self._has_compiled_methods:
            try:
                self._has_compiled_methods[step_name] = _calls_compiled_method(self._trainer, step_name)
            except Exception as error:  # it must not end the user's run
                _log.debug("`%s` is treated as compiled, since its code cannot be searched: %r", step_name, error)
        return self._has_compiled_methods.setdefault(step_name, True)

    def record_training_step(self, batch: Any, keeps_batch: bool) -> None:
        """Prepare to watch the hooks in the training step on ``batch``, the first of an epoch."""
        step = self._make_step("training_step", CallOptions)
        if self.knowledge.hooks.exist:
            self._cleanup.callback(TrainerCall(step, False, [self.knowledge.hooks.watch()]).close)
        self.training_batch = clone_batch(batch) if keeps_batch and not step.fetches_batches else None

    @property
    def is_ready_before_step(self) -> bool:
        """Whether the model may be scored before the first training step has run it. If not, wait for its backward."""
        return self.knowledge.hooks.are_known

    def open_loader_step(self, context: EvaluationContext, name: str, dataloader_idx: int | None) -> LoaderStep:
        """Return the step of the dataset ``name``. ``dataloader_idx`` is ``None`` for the loop's only dataloader."""
        step = self._make_step(_STEP_NAMES[context.role], partial(_make_call_options, context), dataloader_idx)
        return LoaderStep(self, context, step, name)

    def infer_from_training_batch(
        self, context: EvaluationContext, sources: Sequence[Source], awaits_validation: bool
    ) -> PredictionFn | None:
        """Infer the prediction without validation data, for the datasets ``sources``.

        Returns:
            ``None`` if ``awaits_validation``, and ``validation_step`` cannot process a training batch.
        """
        loader = self._trainer.train_dataloader
        source = open_loader(loader, context.settings.seed, 1) if any(each.time_first for each in sources) else None
        example = None
        if not (source and source.batches):
            source = None
            batch_size = getattr(loader, "batch_size", None) if awaits_validation else None
            example = Example(self.training_batch, size_if_time_first=batch_size)
        step = self._make_step("validation_step", partial(_make_call_options, context))
        if internals.overrides_hook(step.module, step.name):
            try:
                return self.infer_prediction_fn(context, step, source, example)
            except MCDropoutError as error:
                _log.debug("`validation_step` shows no prediction on a training batch: %s", error)
                if awaits_validation and isinstance(error, StepFailure | UnclearSampleAxisError):
                    return None
                if awaits_validation:
                    raise
        return self.infer_prediction_fn(context, step.get_sibling("training_step"), source, example)

    def infer_prediction_fn(
        self, context: EvaluationContext, step: Step, source: Source | None, given: Example | None
    ) -> PredictionFn | None:
        """Infer from ``given`` or the source's first batch or, if its axes are ambiguous, from one of another size."""
        settings = context.settings
        if settings.forward_fn:
            if given:
                _activate_hooks(step, settings.forward_fn, given.batch)
            return ForwardPrediction(step.module, settings, step.options)
        example = None
        with closing(find_examples(context, source, step.dataloader_idx or 0, given)) as examples:
            for example in examples:
                if example.find_second_axes()[1] and source and source.time_first:
                    continue
                prediction = self._infer_from_example(context, step, example)
                if not isinstance(prediction, StepPrediction):
                    return prediction
                if not (example.find_second_axes()[1] and prediction.has_square_axes):
                    self._announce_prediction(context, prediction)
                    return prediction
        if example:
            raise UnclearSampleAxisError(
                f"Cannot tell the samples from the time steps in a batch of {example.size_if_time_first} of each. Give "
                "the loader another batch size."
            )
        return None

    def _infer_from_example(self, context: EvaluationContext, step: Step, example: Example) -> PredictionFn:
        """For a step that only decodes or runs no model, score what ``training_step`` evaluates, or ``forward``."""
        settings = context.settings
        graph = example.graph or step.record_dry_run(example.batch)
        if detection := infer_step_detection(step, graph, settings):
            return detection
        refusal = None
        if graph.error or graph.get_model_sources():
            try:
                return self._make_prediction(context, step, graph, example)
            except NoPredictionError as error:
                if not has_decoding(graph):
                    raise
                refusal = error
        if step.name != "training_step" and internals.overrides_hook(step.module, "training_step"):
            training_step = step.get_sibling("training_step")
            try:
                return self._make_prediction(
                    context, training_step, training_step.record_dry_run(example.batch), example
                )
            except (NoPredictionError, StepFailure) as error:
                _log.debug("`training_step` shows no prediction: %s", error)
        if refusal:
            raise refusal
        if step.name == "predict_step" and settings.task is None and context.previous_info:
            settings = replace(settings, task=cast(TaskName, context.previous_info.task))
        return ForwardPrediction(step.module, settings, step.options)

    def _make_prediction(
        self, context: EvaluationContext, step: Step, graph: StepGraph, example: Example
    ) -> StepPrediction:
        time_first_paths = example.find_second_axes()[0]
        if time_first_paths.isdisjoint(graph.get_model_sources()):
            time_first_paths = frozenset()
        size = example.size_if_time_first if time_first_paths else example.size
        if example.size is None and example.size_if_time_first is None:  # the loader yields ready-made batches
            time_first_paths = find_time_first_paths(graph)
        prediction = StepPrediction(step, context.settings, self.knowledge, graph, size, time_first_paths)
        if step.name == "training_step" and prediction.has_random_inputs:
            raise MCDropoutError(
                "Without validation, `training_step` tells what to score, but it augments its batch at random. "
                f"{FORWARD_FN_HINT} without augmentation, and name the `task`."
            )
        return prediction

    def _announce_prediction(self, context: EvaluationContext, prediction: StepPrediction) -> None:
        if context.role != "predict":
            self._state.set_step_reference(prediction.reference)
        primary, *others = prediction.outputs
        if others:
            context.publisher.warn(
                f"MC dropout scores {len(others) + 1} outputs of the step. A result's own scores are those of "
                f"{primary!r}, and `result.outputs` also has {', '.join(map(repr, others))}. Pass `task` to "
                "choose the primary output."
            )
        spec = prediction.outputs[primary]
        if spec.task.name in ("multiclass", "binary") and prediction.depends_on_labels:
            context.publisher.warn(
                f"MC dropout scores {spec.description}, which depends on the labels. Accuracy and calibration are "
                "therefore not those of serving. To score the model without labels, pass `forward_fn`."
            )

    def mute_module(self, waits_for_ranks: bool) -> AbstractContextManager[None]:
        """Return a context in which the module logs nothing, steps no optimizer, and skips hooks that only observe."""
        return mute_module(self._trainer, self.knowledge.hooks, waits_for_ranks)

    def close(self) -> None:
        """Remove everything that was installed on the module."""
        self._cleanup.close()
        self.samplers.clear()


class LoaderStep:
    """The step that the Trainer calls on the batches of one dataloader, during one evaluation."""

    def __init__(self, adapter: StepAdapter, context: EvaluationContext, step: Step, name: str) -> None:
        self.fetches_batches = step.fetches_batches
        self._adapter = adapter
        self._context = context
        self._step = step
        self._name = name
        is_compiled = adapter.has_compiled_methods(step.name)  # the compiler would trace the recorder
        # A recording of a sharded model would hold weights whose memory FSDP2 frees.
        self._records = not (context.settings.forward_fn or is_compiled or is_sharded(step.module))
        self._call: TrainerCall | None = None
        self._interception = ExitStack()
        self._prefix_cache: PrefixActivationCache = {}
        self._embedder = context.embedders[name]
        self._layer_inputs: LayerInputs = {}

    def start_recording(self, is_first: bool, is_scored: bool) -> None:
        """Record the Trainer's next call of the step. ``is_scored``: whether its batch will get passes."""
        hooks, sampler = self._adapter.knowledge.hooks, self._adapter.samplers.get(self._name)
        contexts = [hooks.watch()] if is_first or not hooks.are_known else []
        if sampler and self._records and is_scored:
            contexts.append(self._record_prefix(sampler))
        if self._embedder.is_active and self._records and is_scored:
            contexts.append(self._record_layer_inputs())
        self._prefix_cache = {}
        self._layer_inputs = {}
        self._call = TrainerCall(self._step, self._records, contexts)
        if is_first and self._records and not self._step.parts.compiled:
            self._interception.enter_context(allow_interception())

    @contextmanager
    def _record_prefix(self, sampler: Sampler) -> Iterator[None]:
        with sampler.record_prefix() as prefix_cache:
            yield
        self._prefix_cache = prefix_cache

    @contextmanager
    def _record_layer_inputs(self) -> Iterator[None]:
        with self._embedder.record_caller() as self._layer_inputs:
            yield

    def stop_recording(self) -> TrainerCall | None:
        """Return the Trainer's call, if recording was started."""
        call, self._call = self._call, None
        if call:
            call.close()
        return call

    def close(self) -> None:
        """Remove everything that recording has installed."""
        self.stop_recording()
        self._interception.close()

    def infer_prediction_fn(
        self, source: Source, call: TrainerCall | None = None, size: int | None = None
    ) -> PredictionFn | None:
        """Infer the prediction from ``call``, on ``size`` samples, or else from ``source``. ``None`` if it is empty."""
        example = Example(call.batch, size, call.get_graph()) if call else None
        return self._adapter.infer_prediction_fn(self._context, self._step, source, example)

    def prepare_recorded_batch(
        self, prediction_fn: PredictionFn, call: TrainerCall, size: int | None, label_use: LabelUse
    ) -> PreparedBatch | None:
        """Prepare the batch of ``call`` from the recording. ``None``: it must go through ``prediction_fn.prepare``."""
        if forward_fn := self._context.settings.forward_fn:
            _activate_hooks(self._step, forward_fn, call.batch)
        graph = call.get_graph()
        if not (
            graph
            and isinstance(prediction_fn, StepPrediction)
            and prediction_fn.step is self._step
            and graph.get_model_sources()
        ):
            return None
        prefix_cache, self._prefix_cache = self._prefix_cache, {}
        prepared = prediction_fn.prepare_recorded(graph, size, label_use)
        layer_embeddings = self._embedder.read_caller(self._layer_inputs, prepared.inputs, prepared.size)
        self._layer_inputs = {}
        return replace(prepared, prefix_cache=prefix_cache, layer_embeddings=layer_embeddings, owns_inputs=True)

    def set_sampler(self, sampler: Sampler) -> None:
        """Let ``sampler`` cache activations of the next recorded calls, also in later evaluations."""
        self._adapter.samplers[self._name] = sampler


def _activate_hooks(step: Step, forward_fn: Callable[..., Any], batch: Any) -> None:
    step.activate_needed_hooks(lambda: forward_fn(step.module, clone_batch(batch)))


def _calls_compiled_method(trainer: Trainer, step_name: str) -> bool:
    module = trainer.lightning_module
    forwards = [getattr(each, "forward", None) for each in module.modules()]
    forwards += [getattr(each, "__func__", None) for each in forwards]
    functions = ExternalState(module, [step_name, "forward"]).compiled_functions
    methods = (each for each in functions if _is_method(each))  # a function such as a loss calls no module
    return not set(map(id, methods)) <= set(map(id, forwards))


def _is_method(function: Callable[..., Any]) -> bool:
    original = inspect.unwrap(function)
    return inspect.ismethod(original) or (
        inspect.isfunction(original) and original.__code__.co_varnames[:1] == ("self",)
    )


def _make_call_options(context: EvaluationContext) -> CallOptions:
    precision_context = getattr(context.trainer.precision_plugin, f"{context.role}_step_context")
    return CallOptions(context.mode_flags.validation_train_mode, precision_context)
