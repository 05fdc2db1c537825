"""The two kinds of dataset in an evaluation: those of the Trainer's dataloaders, and the pool and the probes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from lightning_mcdu.data.sharding import Shards
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.scoring.evaluator import Evaluator, EvaluatorConfig
from lightning_mcdu.scoring.forward import ForwardPrediction
from lightning_mcdu.scoring.pool import PoolEvaluator, compute_validation_probabilities
from lightning_mcdu.scoring.prediction import CallOptions, PredictionFn
from lightning_mcdu.trainer.context import EvaluationContext, FaultGuard
from lightning_mcdu.trainer.loop_batches import LoopBatches
from lightning_mcdu.trainer.step_adapter import LoaderStep, StepAdapter

ScoringContext = Callable[[], AbstractContextManager[None]]


class ValidationPrediction(NamedTuple):
    """The prediction that the pool and the probes reuse: that of the first validation set or a training batch."""

    prediction_fn: PredictionFn | None
    error: str | None  # why `prediction_fn` is None
    shards: Shards | None = None
    current_batch: Any = None  # of the Trainer's loop


@contextmanager
def enter_scoring_mode(context: EvaluationContext, steps: StepAdapter, waits_for_ranks: bool = False) -> Iterator[None]:
    """Prepare for calls of the user's code. Batch-transfer hooks may augment unless the Trainer is validating."""
    state = context.trainer.state
    stage = state.stage
    if not context.in_loop:
        context.trainer.validating = True
    try:
        with steps.mute_module(waits_for_ranks), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        state.stage = stage


class LoaderDataset:
    """The dataset of one of the Trainer's dataloaders. Its batches are scored as the loop brings them, if possible.

    Attributes:
        evaluator: Created once the prediction has been inferred.
    """

    def __init__(
        self,
        context: EvaluationContext,
        guard: FaultGuard,
        config: EvaluatorConfig,
        step: LoaderStep,
        batches: LoopBatches,
        scoring_mode: ScoringContext,
    ) -> None:
        self.guard = guard
        self.evaluator: Evaluator | None = None
        self._module = context.trainer.lightning_module
        self._batch_hooks = context.batch_hooks
        self._config = config
        self._source = config.shards.source
        self._step = step
        self._batches = batches
        self._scoring_mode = scoring_mode
        self._prediction_fn: PredictionFn | None = None
        self._is_batch_scored = False

    def before_step(self) -> None:
        """Record the Trainer's next call of the step, if its batch is scored or the prediction is still unknown."""
        is_first = self._batches.batch_idx == 0
        self._is_batch_scored = self._batches.is_scored and not (self.evaluator and self.evaluator.is_full)
        if not self.guard.error and not self._step.fetches_batches and (is_first or self._is_batch_scored):
            with self.guard.catch():
                self._step.start_recording(is_first, self._is_batch_scored)

    def after_step(self) -> ValidationPrediction | None:
        """Score the step's batch. After the first, load what the loop will not bring, and return the reference."""
        call = self._step.stop_recording()
        if call and not self.guard.error:
            with self._scoring_mode(), self.guard.catch():
                self._score_recorded_call(call)
        self._batches.advance()
        return self._load_pending(call and call.batch) if self._batches.batch_idx == 1 else None

    def _score_recorded_call(self, call: Any) -> None:
        is_scored = self._is_batch_scored
        positions, size = self._batches.take_positions()
        if positions is not None and self._source.has_dropped_samples(call.batch, positions):
            self._batches.add_pending([positions])  # only loading them again shows which ones
            return
        if self._prediction_fn is None and (is_scored or not self._source.time_first):  # else `size` may be unknown
            self._prediction_fn = self._step.infer_prediction_fn(self._source, call, size)
        if not is_scored:
            return
        assert self._prediction_fn
        evaluator = self.evaluator = self.evaluator or Evaluator(self._prediction_fn, self._config)
        prepared = self._step.prepare_recorded_batch(self._prediction_fn, call, size, evaluator.label_use)
        evaluator.update(call.batch, positions, prepared)
        if sampler := evaluator.sampler:
            self._step.set_sampler(sampler)
        if not self._batches.expects_batches:  # other weights may be swapped in after the last batch hook
            evaluator.flush()

    def end_loop(self) -> ValidationPrediction:
        """Score the samples that the loop has not brought, and return the reference."""
        self.cancel()
        self._batches.end_loop()
        return self._load_pending(None)

    def _load_pending(self, current_batch: Any) -> ValidationPrediction:
        if not self.guard.error and (self.evaluator is None or self._batches.has_pending):
            with self._scoring_mode(), self.guard.catch(), self._batch_hooks.preserve_state():
                self._prediction_fn = self._prediction_fn or self._step.infer_prediction_fn(self._source)
                if self._prediction_fn is None:  # this rank has no samples
                    self._prediction_fn = ForwardPrediction(self._module, self._config.settings, CallOptions())
                self.evaluator = self.evaluator or Evaluator(self._prediction_fn, self._config)
                self.evaluator.evaluate(self._batches.take_pending())
        return ValidationPrediction(self._prediction_fn, self.guard.error, self._config.shards, current_batch)

    def cancel(self) -> None:
        """Stop recording calls of the step."""
        self._step.close()


class ExtraDataset:
    """The pool or a probe, which the callback loads itself.

    Args:
        labelled: For a pool whose rule uses embeddings, the samples that have labels.

    Attributes:
        evaluator: Created by ``evaluate``.
    """

    def __init__(self, guard: FaultGuard, config: EvaluatorConfig, labelled: Shards | None) -> None:
        self.guard = guard
        self.source = config.shards.source
        self.evaluator: Evaluator | None = None
        self._config = config
        self._labelled = labelled

    def evaluate(self, reference: ValidationPrediction, awaits_validation: bool) -> None:
        """Score this rank's samples. With ``awaits_validation``, skip a dataset that needs validation data."""
        prediction_fn = reference.prediction_fn
        if prediction_fn is None:
            raise MCDropoutError(reference.error or "No prediction was inferred from the step. Pass `forward_fn`.")
        config = self._config
        sources = [self.source, reference.shards.source] if reference.shards else []
        if not config.settings.forward_fn and len({each.time_first for each in sources if each.batches}) > 1:
            raise MCDropoutError(
                "Only one of this set and the validation set has time on the first axis of its batches. Load both "
                "with the same `collate_fn`."
            )
        # Iterating a training stream could disturb the Trainer's own iteration.
        labelled = self._labelled if self._labelled and self._labelled.source.batches is not None else None
        if config.info.role != "pool":
            self.evaluator = Evaluator(prediction_fn, config)
        elif not config.settings.find_rule().needs.validation:
            self.evaluator = PoolEvaluator(prediction_fn, config, labelled=labelled)
        elif reference.shards:
            probs = compute_validation_probabilities(prediction_fn, config, reference.shards, reference.current_batch)
            self.evaluator = PoolEvaluator(prediction_fn, config, probs)
        elif awaits_validation:
            self.guard.skip("acquisition='epig' waits for the first validation.")
            return
        else:
            raise MCDropoutError("acquisition='epig' needs validation data, and this run has no validation loop.")
        self.evaluator.evaluate()
        if isinstance(self.evaluator, PoolEvaluator) and labelled is not self._labelled:
            self.evaluator.pick_without_labelled("the training data is not one dataset with indices")
