"""Finding the detector in a step, by the structure of what its modules and metrics get and return.

If a module returns the detections, or does so in eval mode without its targets, the passes call that module. If the
step makes them itself, the passes run the step up to the metric that gets them, or to its end.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric
lazy from torchvision.ops import box_convert

from lightning_mcdu.batch_tree import clone_batch, get_by_path, get_children, map_leaves
from lightning_mcdu.data.batches import LabelUse, call_module
from lightning_mcdu.data.detections import (
    BoxRecords,
    find_box_records,
    find_image_paths,
    find_set_prediction,
    has_detections,
    list_images,
    select_images,
)
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import patch_attributes, wrap_forwards
from lightning_mcdu.sampling.noise.interception import get_named_modules
from lightning_mcdu.scoring.detection.forward import ForwardDetector, expects_detections
from lightning_mcdu.scoring.detection.prediction import DetectionPrediction, Detector
from lightning_mcdu.scoring.detection.tables import find_label_count
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.step.calling import Step
from lightning_mcdu.trainer.step.graph import StepGraph
from lightning_mcdu.trainer.step.recorder import StopStep

_log = logging.getLogger(__name__)

_BOX_KEYS = ("boxes", "pred_boxes")

type _Arguments = dict[Any, Any]  # for `call_module`


class _StepOutput(NamedTuple):
    """What a step hands to a metric, or returns."""

    detections: BoxRecords | None = None
    targets: BoxRecords | None = None


def infer_step_detection(step: Step, graph: StepGraph, settings: Settings) -> DetectionPrediction | None:
    """Return the prediction if the step of ``graph`` runs a detector, or if its task or its targets call for one."""
    is_expected = expects_detections(graph.batch, settings)
    if not (is_expected or (settings.task is None and _mentions_boxes(graph))):
        return None
    detector = _find_detector(step, graph.batch)
    if not (detector or is_expected):
        return None
    if not detector and step.name != "training_step" and internals.overrides_hook(step.module, "training_step"):
        detector = _find_detector(step.get_sibling("training_step"), graph.batch)
    external_state = detector.step.external_state.objects if isinstance(detector, _StepDetector) else ()
    detector = detector or ForwardDetector(step.module, settings)
    return DetectionPrediction(step.module, detector, settings, step.options, external_state)


def _mentions_boxes(graph: StepGraph) -> bool:
    """Return whether boxes are in the batch or a module's output, or a list of them is an argument of some call."""
    if any(key in _BOX_KEYS for value in graph.values for key in value.path[-2:]):
        return True
    arguments = (each for node in graph.nodes for each in (*node.arguments[0], *node.arguments[1].values()))
    return any(
        type(each) in (list, tuple) and each and type(each[0]) is dict and "boxes" in each[0] for each in arguments
    )


def _find_detector(step: Step, batch: Any) -> Detector | None:
    step_output, calls = _observe_step(step, batch)
    template = _BatchTemplate(batch)
    for name, arguments in calls.items():
        detector = _ModuleDetector(step, template, name)
        inputs, targets = _split_arguments(arguments)
        output = _try_in_eval_mode(step, partial(detector.detect, clone_batch(inputs)))
        targets = targets or find_box_records(batch, has_scores=False)
        if list_images(inputs) and has_detections(output):
            if step_output.detections is None or _is_step_redundant(step, step_output, output, targets):
                return detector
            break
    return _StepDetector(step, template) if step_output.detections else None


def _observe_step(step: Step, batch: Any) -> tuple[_StepOutput, dict[str, _Arguments]]:
    """Also return the first arguments of each module that gets targets or returns detections, outermost first."""
    calls: dict[str, _Arguments] = {}
    candidates = set()
    outputs = [_StepOutput()]

    def observe_call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in calls:
            return forward(*args, **kwargs)
        calls[name] = map_leaves(dict(enumerate(args)) | kwargs, lambda _, leaf: leaf)
        if find_box_records(calls[name], has_scores=False):
            candidates.add(name)
        output = forward(*args, **kwargs)
        if has_detections(output):
            candidates.add(name)
        elif name not in candidates:
            calls[name] = {}
        return output

    def run_step() -> None:
        modules = get_named_modules(step.module).items()
        with wrap_forwards({name: each for name, each in modules if list(each.parameters())}, observe_call):
            try:
                outputs.append(_run_step(step, clone_batch(batch)))
            except Exception as error:  # in eval mode, a detector does not return the losses that the step reads
                _log.debug("`%s` failed in a dry run: %r", step.name, error)

    step.run_isolated(run_step)
    return outputs[-1], {name: arguments for name, arguments in calls.items() if name in candidates}


def _run_step(step: Step, batch: Any) -> _StepOutput:
    """Run the step until a metric gets detections. No metric is updated."""
    outputs = []

    def intercept_metric(metric: Metric, /, *args: Any, **kwargs: Any) -> Tensor:
        if detections := find_box_records((args, kwargs), has_scores=True):
            targets = find_box_records((args, kwargs), has_scores=False)
            box_format = getattr(metric, "box_format", "xyxy")
            outputs.append(_StepOutput(*(_convert_records(each, box_format) for each in (detections, targets))))
            raise StopStep
        return torch.zeros(())

    with ExitStack() as stack, suppress(StopStep):
        for metric in step.parts.metrics:
            intercept = partial(intercept_metric, metric)
            stack.enter_context(patch_attributes(metric, update=intercept, forward=intercept, compute=intercept))
        output = step.call(batch)
        outputs.append(_StepOutput(find_box_records(output, True), find_box_records(output, False)))
    return outputs[0] if outputs else _StepOutput()


def _convert_records(records: BoxRecords | None, box_format: str) -> BoxRecords | None:
    if records is None or box_format == "xyxy":
        return records
    plain_boxes = (record["boxes"].as_subclass(Tensor).reshape(-1, 4) for record in records)
    converted = (box_convert(boxes, box_format, "xyxy") for boxes in plain_boxes)
    return [{**record, "boxes": boxes} for record, boxes in zip(records, converted, strict=True)]


def _try_in_eval_mode(step: Step, function: Callable[[], Any]) -> Any:
    """Return ``function()`` without its side effects, or ``None`` if it raises."""
    outputs = [None]

    def call() -> None:
        with ExitStack() as stack:
            for module in step.module.modules():
                stack.enter_context(patch_attributes(module, training=False))
            try:
                outputs.append(function())
            except Exception as error:
                _log.debug("A module that got targets fails without them: %r", error)

    step.run_isolated(call)
    return outputs[-1]


def _is_step_redundant(step: Step, step_output: _StepOutput, output: Any, targets: BoxRecords | None) -> bool:
    """Return whether a module's ``output`` and ``targets`` can stand for those that the step derives from them."""
    if find_set_prediction(output):
        return find_label_count(step.module) is not None and (targets is not None or step_output.targets is None)
    has_same_targets = step_output.targets is None or _are_records_equal(step_output.targets, targets)
    return has_same_targets and _are_records_equal(step_output.detections, find_box_records(output, has_scores=True))


def _are_records_equal(left: BoxRecords | None, right: BoxRecords | None) -> bool:
    def read_values(records: BoxRecords | None) -> object:
        keys = ("boxes", "scores", "labels")
        return [{key: torch.as_tensor(each[key]).tolist() for key in keys if key in each} for each in records or ()]

    return read_values(left) == read_values(right)


def _split_arguments(arguments: _Arguments) -> tuple[_Arguments, BoxRecords | None]:
    """Return ``arguments`` with ``None`` in place of the targets, and those targets."""
    for key, value in arguments.items():
        if not list_images({key: value}) and (targets := find_box_records(value, has_scores=False)):
            return arguments | {key: None}, targets
    return arguments, None


class _BatchTemplate:
    """One sample of a labelled batch. It lends the step a structure and targets for batches that have neither."""

    def __init__(self, batch: Any) -> None:
        self._sample = clone_batch(select_images(batch, len(list_images(batch)), [0]))

    def complete(self, batch: Any, label_use: LabelUse) -> Any:
        """Return a batch with the images of ``batch`` that the step can process."""
        images = list_images(batch)
        if label_use == "expected" or not images:
            return batch
        filled = select_images(self._sample, 1, [0] * len(images))
        if isinstance(filled, Mapping) and isinstance(batch, Mapping):
            return batch if filled.keys() <= batch.keys() else {**filled, **batch}
        paths = find_image_paths(filled)
        if paths == find_image_paths(batch) and len(get_children(filled) or ()) == len(get_children(batch) or ()):
            return batch
        is_stacked = bool(paths) and get_by_path(filled, paths[0]).ndim == 4
        replacements = dict(zip(paths, [torch.stack(images)] if is_stacked else images, strict=False))
        return map_leaves(filled, replacements.get)


@dataclass
class _ModuleDetector:
    """Calls the module ``name`` with the arguments that the step gives it, except for the targets."""

    step: Step
    template: _BatchTemplate
    name: str

    @property
    def description(self) -> str:
        return f"the detections of `{self.name or 'forward'}` in `{self.step.name}`"

    def split_batch(self, batch: Any, label_use: LabelUse) -> tuple[Any, BoxRecords | None]:
        completed = self.template.complete(batch, label_use)
        calls: list[_Arguments] = []

        def stop_at_call(_name: str, _forward: object, /, *args: Any, **kwargs: Any) -> None:
            calls.append(dict(enumerate(args)) | kwargs)
            raise StopStep

        with wrap_forwards({self.name: self._module}, stop_at_call):
            self.step.run_isolated(partial(_run_step, self.step, clone_batch(completed)), is_traced=False)
        if not calls:
            raise MCDropoutError(f"`{self.step.name}` does not call `{self.name or 'forward'}` for each batch.")
        inputs, targets = _split_arguments(calls[0])
        return inputs, (targets or find_box_records(batch, has_scores=False)) if completed is batch else None

    @property
    def _module(self) -> nn.Module:
        return get_named_modules(self.step.module)[self.name]

    def detect(self, inputs: Any) -> Any:
        return call_module(self._module, inputs)


@dataclass
class _StepDetector:
    """Runs the step itself."""

    step: Step
    template: _BatchTemplate

    @property
    def description(self) -> str:
        return f"the detections that `{self.step.name}` makes"

    def split_batch(self, batch: Any, label_use: LabelUse) -> tuple[Any, BoxRecords | None]:
        completed = self.template.complete(batch, label_use)
        if label_use == "unread" or completed is not batch:
            return completed, None
        outputs = []
        self.step.run_isolated(lambda: outputs.append(_run_step(self.step, clone_batch(batch))), is_traced=False)
        return batch, outputs[0].targets or find_box_records(batch, has_scores=False)

    def detect(self, inputs: Any) -> Any:
        return _run_step(self.step, inputs).detections
