"""The ``PredictionFn`` that calls ``forward_fn``, or else the model's ``forward`` on a conventional batch."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mcdu.batch_tree import select_rows
from lightning_mcdu.data.batches import (
    FORWARD_FN_HINT,
    BatchReader,
    LabelUse,
    call_module,
    call_user_fn,
    describe_batch,
    describe_failure,
)
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.limits import is_out_of_memory
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.scoring.causal import is_unshifted_causal_target, shift_labels, shift_padding_mask
from lightning_mcdu.scoring.detection.forward import infer_forward_detection
from lightning_mcdu.scoring.detection.prediction import DetectionPrediction
from lightning_mcdu.scoring.prediction import DEFAULT_OUTPUT_NAME, CallOptions, OutputSpec, PreparedBatch
from lightning_mcdu.scoring.settings import Settings, check_name
from lightning_mcdu.tasks import TaskName
from lightning_mcdu.tasks.base import UnreadableOutputError

_log = logging.getLogger(__name__)

_PROBE_ROW_COUNT = 2

Target = Tensor | Mapping[str, Tensor] | None


class ForwardPrediction:
    """Predicts with ``settings.forward_fn`` or ``model.forward``. The first batch determines the outputs."""

    def __init__(self, model: nn.Module, settings: Settings, options: CallOptions) -> None:
        self._model = model
        self._settings = settings
        self._options = options
        self._may_return_mapping = bool(settings.forward_fn) or isinstance(settings.task, Mapping)
        reader_target_fn = None if self._may_return_mapping else settings.target_fn
        self._reader = BatchReader(model, settings.default_task.target_keys, reader_target_fn)
        self._description = f"the output of `{'forward_fn' if settings.forward_fn else 'forward'}`"
        self.outputs = {
            DEFAULT_OUTPUT_NAME: OutputSpec(settings.default_task, settings.head is None, self._description)
        }
        self._adapter: ModelAdapter | None = None
        self._detection: DetectionPrediction | None = None
        self._is_shifted: dict[str, bool] = {}

    def prepare(self, batch: Any, size: int | None, label_use: LabelUse, ids: Any) -> PreparedBatch:
        """See ``PredictionFn.prepare``."""
        if self._adapter is None and self._detection is None:
            self._detection = infer_forward_detection(self._model, batch, self._settings, self._options)
        if self._detection:
            self.outputs = self._detection.outputs
            return self._detection.prepare(batch, size, label_use, ids)
        content, target = self._split_batch(batch, label_use, ids)
        inputs = batch if self._settings.forward_fn else self._reader.bind_arguments(content, batch, ids)
        size = size or self._reader.count(batch, target, inputs)  # type: ignore[arg-type]
        if self._adapter is None:
            self._adapter = self._resolve_outputs(inputs, size, target)
        targets = self._assign_targets(target)
        mask = self._reader.get_padding_mask(batch)
        masks = {} if mask is None else dict.fromkeys(self.outputs, mask)
        for name, labels in targets.items():
            task = self.outputs[name].task
            if name not in self._is_shifted:
                self._is_shifted[name] = is_unshifted_causal_target(self._adapter, inputs, labels, name, task)
            if self._is_shifted[name]:
                targets[name] = shift_labels(labels, task.ignore_index)
                if mask is not None:
                    masks[name] = shift_padding_mask(mask)
        return PreparedBatch(self._adapter, inputs, size, targets, masks)

    def _split_batch(self, batch: Any, label_use: LabelUse, ids: Any) -> tuple[Any, Target]:
        """Return the batch without its target, and the target, which ``target_fn`` may give for each output."""
        content, conventional_target = self._reader.split(batch, label_use, ids)
        target_fn = self._settings.target_fn
        if not (target_fn and self._may_return_mapping) or label_use == "unread":
            return content, conventional_target
        target = call_user_fn("target_fn", target_fn, batch, label_use == "optional")
        if isinstance(target, Mapping):
            return content, {name: torch.as_tensor(labels) for name, labels in target.items() if labels is not None}
        return content, None if target is None else torch.as_tensor(target)

    def _assign_targets(self, target: Target) -> dict[str, Tensor]:
        """Return the targets by output name. A bare tensor belongs to the primary output."""
        if isinstance(target, Tensor):
            return {next(iter(self.outputs)): target}
        targets = dict(target or {})
        _check_output_names("target_fn", targets, self.outputs)
        return targets

    def _call_model(self, inputs: Any) -> Any:
        forward_fn = self._settings.forward_fn
        with self._options.precision_context():
            return forward_fn(self._model, inputs) if forward_fn else call_module(self._model, inputs)

    def _make_adapter(self, call: Callable[[Any], Any]) -> ModelAdapter:
        forward_fn = self._settings.forward_fn
        task_names = tuple((name, spec.task.name) for name, spec in self.outputs.items())
        call_key = task_names, getattr(forward_fn, "__code__", type(forward_fn))
        is_volatile = bool(forward_fn) or self._options.precision_context is not nullcontext
        return ModelAdapter(self._model, call, call_key, is_volatile, self._options.train_mode)

    def _resolve_outputs(self, inputs: Any, size: int, target: Target) -> ModelAdapter:
        """Set ``outputs`` from one call with dropout off, and return the adapter that computes them."""
        settings = self._settings
        task_names = {}
        if self._may_return_mapping:
            example, rows = self._probe_output(inputs, size)
            task_names = self._assign_tasks(example, select_rows(target, size, rows))
        if not task_names:
            extract = settings.default_task.extract_prediction
            return self._make_adapter(lambda inputs: {DEFAULT_OUTPUT_NAME: extract(self._call_model(inputs))})

        self.outputs = {}
        for name, task_name in task_names.items():
            task = settings.make_task(task_name, is_primary=not self.outputs)
            description = f"the entry '{check_name('output name', name)}' in {self._description}"
            self.outputs[name] = OutputSpec(task, settings.head is None, description)

        def predict(inputs: Any) -> dict[str, Tensor]:
            output = self._call_model(inputs)
            return {name: spec.task.extract_prediction(output[name]) for name, spec in self.outputs.items()}

        return self._make_adapter(predict)

    def _probe_output(self, inputs: Any, size: int) -> tuple[Any, range | None]:
        """Return the raw output for the first rows of ``inputs``, and those rows. ``None`` stands for all rows."""
        outputs = []

        def record_output(inputs: Any) -> Tensor:
            outputs.append(self._call_model(inputs))
            return torch.zeros(1)

        adapter = self._make_adapter(record_output)
        rows = range(min(size, _PROBE_ROW_COUNT))
        try:
            adapter.trace(select_rows(inputs, size, rows), NoiseConfig())
            return outputs[-1], rows
        except Exception as error:  # an error that is not due to slicing is raised again below
            _log.debug("The model fails on %d rows of the batch: %r", len(rows), error)
        adapter.trace(inputs, NoiseConfig())
        return outputs[-1], None

    def _assign_tasks(self, example: Any, target: Target) -> dict[str, TaskName | None]:
        """Return the task name of each entry of ``example``, primary first. Empty if it is a single output."""
        task = self._settings.task
        if isinstance(task, Mapping):
            _check_output_names("task", task, example if isinstance(example, Mapping) else {})
            has_only_predictions = self._settings.forward_fn and "logits" not in example
            return dict(task) | {name: task.get(name) for name in example if has_only_predictions}
        if not isinstance(example, Mapping) or "logits" in example:
            return {}
        targets = target if isinstance(target, Mapping) else dict.fromkeys(example, target)
        matching = [name for name in example if task and _accepts_output(task, example[name], targets.get(name))]
        selected: dict[str, TaskName | None] = dict.fromkeys(matching or example, task)
        return selected | {name: None for name in example if name not in selected}


def _accepts_output(task_name: TaskName, output: Any, target: Tensor | None) -> bool:
    """Return whether a task can score ``output`` against ``target``."""
    metric = MCDropoutUncertainty(task_name, "logits", sync_on_compute=False)
    try:
        metric.update(iter([metric.task.extract_prediction(output)[None]]), target)
    except MCDropoutError as error:
        _log.debug("task=%r does not fit an output: %s", task_name, error)
        return False
    return True


def _check_output_names(parameter: str, given: Mapping[str, object], outputs: Mapping[str, object]) -> None:
    if unknown := [name for name in given if name not in outputs]:
        raise MCDropoutError(
            f"`{parameter}` names the outputs {unknown}, but the prediction has {list(outputs) or 'no named outputs'}. "
            "Return a mapping with these keys from `forward_fn`."
        )


@contextmanager
def wrap_forward_errors(batch: Any, description: str, has_forward_fn: bool) -> Iterator[None]:
    """Convert an error in the first calls of the model on ``batch`` to an ``MCDropoutError`` that names the remedy."""
    try:
        yield
    except UnreadableOutputError as error:
        raise MCDropoutError(f"{error} {FORWARD_FN_HINT}, or task='regression' for a mean and a variance.") from None
    except MCDropoutError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if has_forward_fn:
            raise MCDropoutError(describe_failure("forward_fn", batch, error)) from error
        if isinstance(error, NotImplementedError) and "forward" in str(error):
            raise MCDropoutError(f"The module has no `forward`. {FORWARD_FN_HINT}.") from None
        raise MCDropoutError(
            f"Computing {description} for {describe_batch(batch)} failed ({describe_error(error)}). {FORWARD_FN_HINT}."
        ) from error
