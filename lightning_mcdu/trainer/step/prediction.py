"""The ``PredictionFn`` of a step: it scores what the step's losses and metrics were verified to evaluate."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import KeyPath, map_leaves
from lightning_mcdu.data.batches import FORWARD_FN_HINT, LabelUse
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.scoring.prediction import PreparedBatch
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.trainer.step.analysis import Analyser, Analysis
from lightning_mcdu.trainer.step.arrangement import arrange_output
from lightning_mcdu.trainer.step.calling import Step
from lightning_mcdu.trainer.step.conditional_dropout import DropoutCalls
from lightning_mcdu.trainer.step.graph import EXTERNAL, StepGraph, Value, find_ancestors, get_batch_paths
from lightning_mcdu.trainer.step.hooks import ForwardHooks
from lightning_mcdu.trainer.step.layout import assign_samples
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.program import OutputValues, Program, ProgramPlan, find_substitutes
from lightning_mcdu.trainer.step.references import Reference
from lightning_mcdu.trainer.step.specs import find_task, has_padding, make_specs, name_outputs
from lightning_mcdu.trainer.step.targets import TargetReader
from lightning_mcdu.trainer.step.verification import find_verified_plan

_log = logging.getLogger(__name__)

_MAX_ANALYSIS_COUNT = 64  # for each step
_PROGRAM_KEY = "program"  # among the inputs, for a program that holds sizes or data of its own batch


@dataclass
class StepKnowledge:
    """What the recordings of one module have shown, so that no graph structure is analysed twice."""

    hooks: ForwardHooks
    is_trained: Callable[[nn.Parameter], bool]
    reference: Reference | None  # the outputs of the latest validation or test, for `predict_step`
    expanded_modules: set[nn.Module] = field(default_factory=set)
    stateful_modules: set[nn.Module] = field(default_factory=set)
    dropout_calls: DropoutCalls = field(default_factory=dict)
    analyses: dict[object, list[Analysis]] = field(default_factory=dict)


class _AnalysedBatch(NamedTuple):
    analysis: Analysis
    graph: StepGraph
    outputs: list[Output]  # those of `analysis`, in `graph`


class StepPrediction:
    """Scores the outputs of ``step`` that ``graph``, the record of one call on ``size`` samples, shows.

    Args:
        time_first_paths: The leaves of a batch that have their samples on the second axis.

    Attributes:
        reference: The outputs on the first batch.
    """

    def __init__(
        self,
        step: Step,
        settings: Settings,
        knowledge: StepKnowledge,
        graph: StepGraph,
        size: int | None,
        time_first_paths: frozenset[KeyPath],
    ) -> None:
        self.step = step
        self._settings = settings
        self._knowledge = knowledge
        self._time_first_paths = time_first_paths
        self._adapters: dict[ProgramPlan, tuple[ModelAdapter, Program]] = {}
        self._needed_values: dict[bool, list[Value]] = {}  # with and without labels
        self._are_read: dict[frozenset[KeyPath], bool] = {}  # for the inputs that a batch lacks
        self._recorded_graph = graph
        self._first = self._analyse(graph, size, is_first=True)
        analysis, graph, outputs = self._first
        self.reference = Reference(step, graph, outputs, analysis.value_count)
        self._first_outputs = dict(zip(name_outputs(step.module, outputs), outputs, strict=True))
        inputs = [leaf.data for leaf in graph.get_leaves(self.reference.batch_template.inputs)]
        predictions = {name: _compute_prediction(output) for name, output in self._first_outputs.items()}
        self._ndims = {name: prediction.ndim for name, prediction in predictions.items()}
        tasks = {
            name: find_task(each.family, predictions[name], inputs, bool(has_padding(each)))
            for name, each in self._first_outputs.items()
        }
        self.outputs = make_specs(settings, self._first_outputs, tasks)
        self._targets = TargetReader(step.module, settings, self.outputs, bool(time_first_paths))

    @property
    def has_square_axes(self) -> bool:
        """Whether a prediction of the first batch has as many rows for each sample as there are samples."""
        size, shapes = self._first.graph.size, (output.parts[0].shape for output in self._first.outputs)
        return any(shape[:2] == (size, size) or shape[:1] == (size * size,) for shape in shapes)

    @property
    def has_random_inputs(self) -> bool:
        """Whether the step computes the inputs of the model from random numbers, or from an iterator's items."""
        ancestors = find_ancestors(output.parts[0].prediction for output in self._first.outputs)
        if self.step.external_state.has_iterators and any(EXTERNAL in value.sources for value in ancestors):
            return True
        return any(value.node.is_unique for value in ancestors if value.node and not value.is_predicted)

    def _analyse(self, graph: StepGraph, size: int | None, is_first: bool = False) -> _AnalysedBatch:
        knowledge = self._knowledge
        hidden_modules = knowledge.expanded_modules.intersection(self.step.parts.compiled)
        if hidden_modules and any(each.is_model_output and each.func.module in hidden_modules for each in graph.values):
            graph = self.step.record_again(graph)  # the Trainer's call of a compiled module shows nothing inside it
        assign_samples(graph, size, self._time_first_paths)
        analyses = knowledge.analyses.setdefault((self.step.name, self._time_first_paths), [])
        analysis = next((each for each in analyses if each.fits(graph)), None)
        if analysis and (outputs := analysis.transfer_outputs(graph)):
            return _AnalysedBatch(analysis, graph, outputs)
        task = self._settings.task
        may_narrow = task in ("multiclass", "binary") or not (task or self._settings.target_fn)
        analyser = Analyser(
            self.step, size, self._time_first_paths, knowledge.reference, knowledge.is_trained, may_narrow
        )
        first = None if is_first else self.reference
        analysis = analyser.analyse(graph, first)
        if dropout_calls := self.step.find_conditional_dropout(analysis.graph):
            knowledge.dropout_calls |= dropout_calls
            analysis = analyser.analyse(self.step.record_again(analysis.graph), first)
        analyses[:] = [analysis, *analyses[: _MAX_ANALYSIS_COUNT - 1]]
        return _AnalysedBatch(analysis, analysis.graph, analysis.outputs)

    def _rebuild(self, batch: Any, size: int | None, with_labels: bool) -> _AnalysedBatch:
        """Like ``_analyse``, for a batch that the Trainer's own step has not seen."""
        analysis = self._first.analysis
        # One sample does not tell how several are laid out, and a loop over the samples serves only their number.
        first_size = analysis.graph.size
        if first_size != size and any(len(node.outputs) == first_size for node in analysis.graph.nodes):
            return self._analyse(self.step.record_dry_run(batch), size)
        if with_labels not in self._needed_values:
            self._needed_values[with_labels] = self._list_needed_values(with_labels)
        graph, is_alike = self.reference.rebuild_graph(batch, self._needed_values[with_labels])
        if not is_alike:
            return self._analyse(graph, size)
        assign_samples(graph, size, self._time_first_paths)
        if outputs := analysis.transfer_outputs(graph):
            return _AnalysedBatch(analysis, graph, outputs)
        return self._analyse(self.step.record_dry_run(batch), size)

    def _list_needed_values(self, with_labels: bool) -> list[Value]:
        _, graph, outputs = self._first
        values = [value for output in outputs for value in output.list_values(with_labels) if value.graph is graph]
        if not any(output.margin_label for output in outputs):  # a module's output needs none of its inner values
            substitutes = find_substitutes(graph)
            values = [graph.values[substitutes.get(value.index, value.index)] for value in values]
        return find_ancestors(values, relation="inputs")

    def prepare(self, batch: Any, size: int | None, label_use: LabelUse, ids: Any) -> PreparedBatch:
        """See ``PredictionFn.prepare``."""
        self._first.graph.release_data()
        template = self.reference.batch_template
        if label_use == "expected" or (label_use == "optional" and template.has_labels(batch)):
            return self._prepare_analysed(self._rebuild(batch, size, not self._settings.target_fn), batch, label_use)
        if self.depends_on_labels:
            raise MCDropoutError(
                f"{self._first.outputs[0].description.capitalize()} depends on the labels, so samples without "
                f"labels cannot go through it. {FORWARD_FN_HINT} without reading its labels."
            )
        if missing := template.find_missing_inputs(batch):  # a model that gets the whole batch may not read them
            if missing not in self._are_read:
                self._are_read[missing] = self._reads_inputs(missing)
            template = template if self._are_read[missing] else template.treat_as_labels(missing)
        return self._prepare_analysed(self._rebuild(template.fill(batch), size, False), batch, "unread")

    def prepare_recorded(self, graph: StepGraph, size: int | None, label_use: LabelUse) -> PreparedBatch:
        """Prepare the batch of one of the Trainer's own calls of the step."""
        is_first = graph is self._recorded_graph and self._first.graph.batch is not None
        prepared = self._prepare_analysed(
            self._first if is_first else self._analyse(graph, size), graph.batch, label_use
        )
        graph.release_data()
        return prepared

    @cached_property
    def depends_on_labels(self) -> bool:
        """Whether other labels change a prediction, as they do under teacher forcing."""
        template = self.reference.batch_template
        values = (output.parts[0].prediction for output in self._first.outputs if not output.margin_label)
        if get_batch_paths(values).isdisjoint(template.labels):
            return False
        return self._do_predictions_differ(template.fill(template.batch, 0), template.fill(template.batch, 1))

    def _reads_inputs(self, paths: frozenset[KeyPath]) -> bool:
        """Whether the predictions need the elements of these leaves, of which a tensor on the meta device has none."""
        batch = self.reference.batch_template.batch
        without_data = map_leaves(batch, lambda path, leaf: leaf.to("meta") if path in paths else leaf)
        return self._do_predictions_differ(batch, without_data)

    def _do_predictions_differ(self, batch: Any, other_batch: Any) -> bool:
        def compute_predictions(batch: Any) -> Tensor:
            outputs = self._rebuild(batch, self._first.graph.size, False).outputs
            return torch.cat([_compute_prediction(output).flatten() for output in outputs]).nan_to_num()

        try:
            return not compute_predictions(batch).equal(compute_predictions(other_batch))
        except Exception as error:
            _log.debug("The step fails on other values, so it reads them: %r", error)
            return True

    def _name_outputs(self, analysed: _AnalysedBatch) -> dict[str, Output]:
        """Return the outputs under the names that the first batch gave them."""
        if analysed.analysis is self._first.analysis:
            named = dict(zip(self._first_outputs, analysed.outputs, strict=True))
            return {name: named[name] for name in self.outputs}
        named = {}
        for name in self.outputs:
            first = self._first_outputs[name]
            alike = [each for each in analysed.outputs if each.family == first.family and each not in named.values()]
            if not alike:
                raise MCDropoutError(f"This batch lacks {first.description}. {FORWARD_FN_HINT}.")
            likeness = [
                (
                    each.root.head is first.root.head,
                    each.root.path == first.root.path,
                    each.label_paths == first.label_paths,
                )
                for each in alike
            ]
            named[name] = alike[likeness.index(max(likeness))]
        return named

    def _prepare_analysed(self, analysed: _AnalysedBatch, batch: Any, label_use: LabelUse) -> PreparedBatch:
        graph, outputs = analysed.graph, self._name_outputs(analysed)
        reads_labels = label_use != "unread" and not self._settings.target_fn
        arranged = {}
        for name, output in outputs.items():
            ignore_index = self.outputs[name].task.ignore_index if reads_labels else None
            arranged[name] = arrange_output(output, ignore_index, self._ndims[name])
        values = {name: each.values for name, each in arranged.items()}
        primary_name = next(iter(outputs))
        primary_part = outputs[primary_name].parts[0]
        size = len(values[primary_name][0].data) if primary_part.sample_axis is None else graph.size
        plan, adapter, program = self._get_program(analysed, values, size)
        inputs = plan.read_inputs(graph) | ({_PROGRAM_KEY: program} if program.is_specific else {})

        targets = self._targets.read_targets(batch, label_use, outputs, arranged)
        masks: dict[str, Tensor] = {}
        for name, (_, _, mask) in arranged.items():
            mask = self._targets.find_padding_mask(name, batch, inputs, targets.get(name)) if mask is None else mask
            masks |= {} if mask is None else {name: mask}
        evaluated_rows = None
        if primary_name in targets and primary_part.criteria and primary_part.criteria[0].origin:
            evaluated_rows = self._targets.find_labelled(primary_name, targets[primary_name]).reshape(size, -1).any(1)

        dropout_off = {}
        if all(output.root.stored is not None for output in outputs.values()) and not program.has_recorded_noise:
            dropout_off = self._read_outputs({name: [value.tensor for value in each] for name, each in values.items()})
        graph.release_data()
        return PreparedBatch(adapter, inputs, size, targets, masks, dropout_off, evaluated_rows)

    def _read_outputs(self, results: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
        """Return each output as its task reads it. Only a regression takes a variance."""
        return {
            name: spec.task.extract_prediction(tuple(results[name]) if len(results[name]) > 1 else results[name][0])
            for name, spec in self.outputs.items()
        }

    def _get_program(
        self, analysed: _AnalysedBatch, values: OutputValues, size: int
    ) -> tuple[ProgramPlan, ModelAdapter, Program]:
        analysis, graph, _ = analysed
        step = self.step
        # A hook that the model registers in its first call is muted only once it has been watched.
        if (plan := analysis.plans.get((*values, step.hooks.muted_retaining_hooks))) is None:
            plan = find_verified_plan(step, graph, values, size)
            analysis.plans[*values, step.hooks.muted_retaining_hooks] = plan
        adapter, program = self._adapters.get(plan, (None, None))
        if program is None or program.is_specific:
            program = Program(step.module, graph, plan, values, size)
        if adapter is None:

            def call(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
                return self._read_outputs(inputs.get(_PROGRAM_KEY, program)(inputs))

            # Trials on a single sample cannot show that a program takes any rows of a batch.
            task_names = tuple((name, spec.task.name) for name, spec in self.outputs.items())
            call_key = hash(program.key), task_names, analysis.graph.size == 1
            adapter = step.make_adapter(call, call_key)
            self._adapters[plan] = adapter, program
        return plan, adapter, program


def _compute_prediction(output: Output) -> Tensor:
    with output.root.graph.discard_new_values():
        return arrange_output(output).values[0].tensor
