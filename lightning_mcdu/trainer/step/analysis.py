"""From the graph of a step to its verified outputs."""

import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import nn

from lightning_mcdu.batch_tree import KeyPath
from lightning_mcdu.data.batches import FORWARD_FN_HINT, describe_batch
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.sampling.last_layer import find_layers
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.step.accuracies import apply_comparisons
from lightning_mcdu.trainer.step.admissibility import run_on_random_layers
from lightning_mcdu.trainer.step.calling import Step, StepFailure
from lightning_mcdu.trainer.step.comparisons import Comparison, find_comparisons, find_decisions
from lightning_mcdu.trainer.step.criteria import Family
from lightning_mcdu.trainer.step.decoding import has_decoding
from lightning_mcdu.trainer.step.grafting import Graft, find_enclosing_modules, graft_outputs, merge_outputs, needs_step
from lightning_mcdu.trainer.step.graph import UNRECORDED, StepGraph, Value, get_batch_paths
from lightning_mcdu.trainer.step.layout import assign_samples
from lightning_mcdu.trainer.step.masks import find_placeholder_masks, select_masks
from lightning_mcdu.trainer.step.outputs import Output, find_label_origin, find_outputs, map_values
from lightning_mcdu.trainer.step.parts import Part, locate_samples
from lightning_mcdu.trainer.step.program import Program, ProgramPlan
from lightning_mcdu.trainer.step.references import Reference
from lightning_mcdu.trainer.step.subgraph import compute_gradient, reject_on_error
from lightning_mcdu.trainer.step.unlabelled import guess_labelled_batches

_log = logging.getLogger(__name__)

_MAX_MINOR_SHARE = 0.2  # of the largest coefficient; an output with less is auxiliary, whatever its task


class NoPredictionError(MCDropoutError):
    """No loss or metric verifies a prediction of the step."""


@dataclass
class Analysis:
    """What holds for all graphs with the structure of ``graph``.

    Attributes:
        value_count: The number of values that the step made, without the grafted ones.
        outputs: The primary one first.
        plans: The verified ``ProgramPlan`` for each selection of outputs.
    """

    graph: StepGraph
    value_count: int
    outputs: list[Output]
    graft: Graft | None = None
    plans: dict[object, ProgramPlan] = field(default_factory=dict)

    def fits(self, graph: StepGraph) -> bool:
        """Whether it holds for ``graph``. An axis of length 1 does not show what it is."""
        # The number of results of an operation such as `unbind` depends on the batch.
        has_same_structure = graph.structure == self.graph.structure and len(graph.values) == self.value_count
        if not has_same_structure or self.graph.size == 1 < graph.size:
            return False
        for part in (part for output in self.outputs for part in output.parts if 1 in part.shape):
            shape = graph.values[index].shape if (index := part.prediction.index) < len(graph.values) else ()
            if any(old == 1 < new for old, new in zip(part.shape[::-1], shape[::-1], strict=False)):
                return False
        return True

    def transfer_outputs(self, graph: StepGraph) -> list[Output] | None:
        """Return the outputs in ``graph``, which gains any grafted operations. ``None`` if those do not hold for it."""
        if self.graft and self.graft.append_to(graph) is None:
            return None
        outputs = tuple(self.outputs)
        return list(map_values(outputs, lambda each: graph.values[each.index] if each.graph is self.graph else each))


@dataclass
class Analyser:
    """Analyses the graphs of ``step``.

    Attributes:
        size: The number of samples of the batch, if it is known.
        known_reference: The outputs of an earlier validation or test.
        is_trained: Whether a parameter is one that training changes.
        may_narrow: Whether the user's keywords leave it to the step's metrics what is scored.
    """

    step: Step
    size: int | None
    time_first_paths: frozenset[KeyPath]
    known_reference: Reference | None
    is_trained: Callable[[nn.Parameter], bool]
    may_narrow: bool
    _reference_failure: str = field(default="", init=False)  # why another step did not tell the prediction

    def analyse(self, graph: StepGraph, first: Reference | None = None) -> Analysis:
        """Return the analysis of ``graph``, or of a new recording of it if modules had to be expanded.

        Args:
            first: The outputs of the step's first batch. A batch without labels for one may skip its loss.

        Raises:
            NoPredictionError: If no prediction can be verified.
        """
        try:
            own = self._find_own_outputs(self.step, graph)
            if not own.outputs and has_decoding(graph):
                raise self._make_refusal(graph, "it only decodes")
            # A term between two predictions, such as the spread of augmented views, is the last resort.
            labelled = own if any(each.parts[0].criteria for each in own.outputs) else replace(own, outputs=[])
            analysis = self._add_reference_outputs(labelled) if self._needs_reference(labelled) else own
            analysis = analysis if analysis.outputs or not own.outputs else own
            analysis = self._select_training_masks(analysis)
        except StepFailure as error:
            raise self._make_refusal(graph, str(error)) from error.__cause__
        comparisons = find_comparisons(analysis.graph)
        outputs = analysis.outputs or self._find_decided_outputs(analysis.graph, comparisons)
        if first and len(outputs) < len(first.outputs) and not analysis.graft:
            grafted, graft = graft_outputs(analysis.graph, first, has_labels=False, may_narrow=False)
            heads = {each.root.head for each in first.outputs}  # not their copies
            outputs = merge_outputs(outputs, [each for each in grafted if each.root.head in heads])
            analysis = replace(analysis, graft=graft)
        if not outputs:
            raise self._make_refusal(graph, self._reference_failure or _explain_no_match())
        if any(UNRECORDED in part.prediction.sources for output in outputs for part in output.parts):
            raise NoPredictionError(
                f"`{self.step.name}` may compute its prediction from a call of a module within a transform of "
                f"`torch.func`, which cannot be recorded. {FORWARD_FN_HINT}, with `task` and `target_fn`."
            )
        outputs = [apply_comparisons(output, comparisons, self.may_narrow) for output in outputs]
        return replace(analysis, outputs=self._sort_outputs(outputs, comparisons))

    def _sort_outputs(self, outputs: list[Output], comparisons: list[Comparison]) -> list[Output]:
        """Return ``outputs`` with the primary one first."""
        if len(outputs) == 1:
            return outputs
        minor_coefficient = _MAX_MINOR_SHARE * min(1, max(output.coefficient for output in outputs))
        ranks = [self._rank_output(each, comparisons, each.coefficient <= minor_coefficient) for each in outputs]

        def get_rank(index: int) -> tuple[object, ...]:
            """Of equal predictions of the same labels, as under deep supervision, the deepest is the final one."""
            tied = [each.parts[0] for each, rank in zip(outputs, ranks, strict=True) if rank == ranks[index]]
            if len(tied) == 1 or not tied[0].criteria:
                return ranks[index], 0
            has_same_labels = len({find_label_origin(part.criteria[0].label) for part in tied}) == 1
            return ranks[index], -(self._count_layers(outputs[index]) or 0) if has_same_labels else 0

        return [outputs[index] for index in sorted(range(len(outputs)), key=get_rank)]

    @reject_on_error
    def _count_layers(self, output: Output) -> int:
        """Return the number of layers with weights that the prediction depends on."""
        graph, values = output.root.graph, {"": (output.parts[0].prediction,)}
        plan = ProgramPlan(graph, values, graph.size, omits_labels=False)
        program = Program(self.step.module, graph, plan, values, graph.size)
        return len(find_layers(self.step.make_adapter(program), plan.read_inputs(graph), graph.size))

    def _make_refusal(self, graph: StepGraph, reason: str) -> MCDropoutError:
        name = self.step.name
        if graph.error:
            cause = f"`{name}` failed on {describe_batch(graph.batch)} ({describe_error(graph.error)})"
            return StepFailure(f"{cause}. {FORWARD_FN_HINT}.")
        return NoPredictionError(
            f"`{name}` hands its prediction to no loss or metric that verifies it, nor does `training_step`: {reason}. "
            f"{FORWARD_FN_HINT} (logits, probabilities or real values), with `task` and `target_fn`."
        )

    def _find_own_outputs(self, step: Step, graph: StepGraph) -> Analysis:
        """Look into the modules that hide a loss or a margin, until none is left."""
        assign_samples(graph, self.size, self.time_first_paths)
        with warnings.catch_warnings(action="ignore"):  # torch warns of the shapes that the probes try
            outputs = find_outputs(graph, step.name)
        if modules := set(_find_hiding_modules(graph, outputs)) - step.parts.expanded:
            step.parts.expanded |= modules
            return self._find_own_outputs(step, step.record_again(graph))
        return Analysis(graph, len(graph.values), outputs)

    def _select_training_masks(self, own: Analysis) -> Analysis:
        """Leave out the label value that only some losses of a prediction count, if training does not count it."""
        if self.step.name == "training_step" or not any(map(find_placeholder_masks, own.outputs)):
            return own
        if reference := next(self._list_references(own.graph), None):
            return replace(own, outputs=[select_masks(each, reference.outputs) for each in own.outputs])
        return own

    def _needs_reference(self, own: Analysis) -> bool:
        """Whether the step evaluates a trained head without a loss, or may leave a predicted variance unused."""
        if self.step.name == "training_step" or not own.outputs:
            return self.step.name != "training_step"
        roots = {root for output in own.outputs for part in output.parts for root in part.prediction.find_roots()}
        heads = {(root.head or root, root.path) for root in roots}
        compared = (each.compared.find_roots()[-1] for each in find_comparisons(own.graph))
        if any((root.head or root, root.path) not in heads and self._is_root_trained(root) for root in compared):
            return True
        for node in (each.root.node for each in own.outputs if each.family == "regression" and not each.variance):
            used = sum(part.shape.numel() for each in own.outputs if each.root.node is node for part in each.parts)
            if node and sum(each.shape.numel() for each in node.outputs if each.is_float) >= 2 * used:
                return True
        return False

    def _list_references(self, graph: StepGraph) -> Iterator[Reference]:
        """Yield the outputs of other steps. All but ``known_reference`` take a dry run."""
        step, known, batches = self.step, self.known_reference, [graph.batch]
        if step.name == "predict_step" and known:
            values = (value for output in known.outputs for value in output.list_values(with_labels=False))
            region = [each for value in values for each in value.find_region() if not each.is_model_output]
            call_count = len(known.outputs[0].parts[0].prediction.find_roots())
            has_other_loop = 1 < call_count == known.graph.size != graph.size  # it has one call for each sample
            if not has_other_loop and (not needs_step(region) or known.can_rebuild(region)):
                yield known
            batches = [known.batch_template.fill(graph.batch)]
        elif step.name == "predict_step":
            results = [value for value in graph.values if value.is_model_output and value.is_float]
            batches = list(guess_labelled_batches(graph.batch, results[-1].data)) if results else []
        names = (name for name in ("training_step", "validation_step") if internals.overrides_hook(step.module, name))
        for other, batch in product((step.get_sibling(name) for name in names if name != step.name), batches):
            try:
                analysis = self._find_own_outputs(other, other.record_dry_run(batch))
                if analysis.graph.error and not analysis.outputs and other.name == "training_step":
                    other.sets_mode_flags = True  # a model may return its auxiliary outputs only in train mode
                    analysis = self._find_own_outputs(other, other.record_dry_run(batch))
            except StepFailure as error:
                _log.debug("`%s` is no reference: %s", other.name, error)
                continue
            if analysis.outputs:
                yield Reference(other, analysis.graph, analysis.outputs)
            elif analysis.graph.error and other.name == "training_step":
                cause = describe_error(analysis.graph.error)
                items = (
                    ", with that batch in place of its iterators' items" if other.external_state.has_iterators else ""
                )
                self._reference_failure = f"that fails on this step's batch{items} ({cause})"
            _log.debug("`%s` does not tell the prediction: %r", other.name, analysis.graph.error)

    def _add_reference_outputs(self, own: Analysis) -> Analysis:
        """Add the outputs of the first reference whose heads the step calls."""
        step, graph, expanded = self.step, own.graph, self.step.parts.expanded
        visible_modules = expanded.copy()  # in `graph`; the analysis of a reference may expand further ones
        for reference in self._list_references(graph):
            while not own.outputs and (modules := find_enclosing_modules(graph, reference) - visible_modules):
                expanded |= modules
                visible_modules |= modules
                graph = step.record_again(graph)
                assign_samples(graph, self.size, self.time_first_paths)
                if reference.graph.batch is not None:
                    analysis = self._find_own_outputs(reference.step, reference.step.record_again(reference.graph))
                    reference = Reference(reference.step, analysis.graph, analysis.outputs)
            value_count = len(graph.values)
            self._reference_failure = (
                "the loss there is of a layer that this step does not call, or calls in another way"
            )
            outputs, graft = graft_outputs(graph, reference, step.name != "predict_step", self.may_narrow)
            if outputs or graft:
                reference.graph.release_data()
                description = f"the prediction of the loss of `{reference.step.name}`, in `{step.name}`"
                outputs = [replace(output, description=description) for output in outputs]
                return Analysis(graph, value_count, merge_outputs(own.outputs, outputs), graft)
        return Analysis(graph, len(graph.values), own.outputs)

    def _find_decided_outputs(self, graph: StepGraph, comparisons: list[Comparison]) -> list[Output]:
        """Without any loss, the scores whose classes the step compares with labels, or that ``predict_step`` reads."""
        decisions = [each.decision for each in comparisons if each.decision and not each.is_ranking]
        if self.step.name == "predict_step":
            decisions += find_decisions(graph)
        description = f"the scores that `{self.step.name}` reads its classes from"
        outputs: dict[Value, Output] = {}
        for scores, class_axis, _ in decisions:
            root_element_count = sum(each.shape.numel() for each in scores.find_roots())
            if class_axis is None and root_element_count > 2 * scores.shape.numel():
                continue  # a similarity of embeddings, whose threshold makes it no logit
            part, root = locate_samples(Part(scores, scores.shape, class_axis)), scores.find_roots()[-1]
            family: Family = "sigmoid" if class_axis is None else "softmax"
            outputs.setdefault(root, Output(family, None, (part,), root, description))
        return list(outputs.values())

    def _is_root_trained(self, root: Value) -> bool:
        if root.head is None:
            return self.is_trained(root.data)
        return any(map(self.is_trained, list(root.head.parameters()) or root.func.module.parameters()))

    def _rank_output(self, output: Output, comparisons: list[Comparison], is_minor: bool) -> tuple[object, ...]:
        """The primary output is the lowest."""
        part = output.parts[0]
        parameters = (value for value in part.prediction.find_region() if value.node is None and value.has_weights)
        is_trained = any(map(self._is_root_trained, (output.root, *parameters)))
        is_compared = any(output.root in comparison.compared.find_roots() for comparison in comparisons)
        is_regression = output.family == "regression"
        return not is_trained, not _has_labels(part), is_minor, is_regression, -output.coefficient, not is_compared


def _has_labels(part: Part) -> bool:
    return bool(part.criteria and (part.criteria[0].is_unmasked or part.find_labelled().any()))


def _explain_no_match() -> str:
    try:
        compute_gradient(torch.square, torch.ones(1))
    except RuntimeError as error:  # as in a process that was forked after autograd started its threads
        return f"no loss can be tested, since autograd fails ({describe_error(error)})"
    return "none behaves as a loss of classes or of real values does"


@reject_on_error
def _ignores_weights(output: Value) -> bool:
    return run_on_random_layers(output).equal(output.tensor)


def _find_hiding_modules(graph: StepGraph, outputs: list[Output]) -> Iterator[nn.Module]:
    """Yield the modules that return a loss or a statistic of their inputs, or make class scores with the labels."""
    consumed = {parent for value in graph.values for parent in value.parents}
    for value in graph.values:
        if value.node and value.is_model_output and value.is_float and value.sources:
            may_be_loss = len(value.shape) < (1 if outputs else 2)
            if may_be_loss and (len(value.inputs) > 1 or len(value.node.outputs) > 1 or not (outputs or value.shape)):
                yield value.func.module
            may_be_statistic = not outputs and len(value.node.outputs) > 1 and value in consumed
            if may_be_statistic and _ignores_weights(value):
                yield value.func.module
    for output in outputs:
        inputs = [each for each in output.root.inputs if each.sources]
        reads_labels = any(each.sources & output.label_paths and not each.has_weights for each in inputs)
        is_self_supervised = get_batch_paths(inputs) <= output.label_paths  # the labels are part of the only input
        if reads_labels and not is_self_supervised and output.family == "softmax" and len(output.parts[0].shape) == 2:
            yield output.root.func.module
