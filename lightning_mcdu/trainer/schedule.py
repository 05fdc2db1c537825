"""When the callback scores: in which loops, before the first training step, and once more for the final weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_mcdu.data.opening import Data
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.record import RunInfo
from lightning_mcdu.rng import seed_rngs
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.sharded.checks import is_sharded
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.trainer import checks, internals
from lightning_mcdu.trainer.batch_hooks import BatchHooks
from lightning_mcdu.trainer.context import EvaluationContext
from lightning_mcdu.trainer.cost import CostMonitor
from lightning_mcdu.trainer.datasets import enter_scoring_mode
from lightning_mcdu.trainer.evaluation import DataGetters, Evaluation, Loaders
from lightning_mcdu.trainer.loop_hooks import LoopHooks
from lightning_mcdu.trainer.mode_flags import ModeFlags
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.publishing import Publisher
from lightning_mcdu.trainer.ranks import ServingRanks
from lightning_mcdu.trainer.state import CallbackState
from lightning_mcdu.trainer.step_adapter import StepAdapter
from lightning_mcdu.trainer.weights import are_checksums_equal, compute_weight_checksum

_TRIAL_PASS_COUNT = 2


class Schedule:
    """Serves one call of ``fit``, ``validate``, ``test`` or ``predict``. All ranks must create it."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        state: CallbackState,
        publisher: Publisher,
        probes: Mapping[str, Data],
        every_n_epochs: int,
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._settings = settings
        self._state = state
        self._pool_finder = state.pool_finder
        self._publisher = publisher
        self._probes = probes
        self._every_n_epochs = every_n_epochs
        self._is_fitting = trainer.state.fn == "fit"
        self._ranks = ServingRanks(trainer.global_rank, trainer.world_size)
        self._is_sharded = False
        self._steps = StepAdapter(trainer, state)
        self._mode_flags = ModeFlags(trainer, state)
        self._loop_hooks = LoopHooks(trainer, self._ranks)
        self._batch_hooks = BatchHooks(trainer)
        self._embedders: defaultdict[str, LayerEmbedder] = defaultdict(LayerEmbedder)
        self._cleanup = ExitStack()
        self._evaluation: Evaluation | None = None
        self._cost: CostMonitor | None = None  # during `fit`
        self._has_run_trial = False
        self._is_first_training_batch = False
        self._is_first_loop_batch = False
        self._epoch = 0
        self._scored_step = -1
        self._checksums: dict[str, Tensor] = {}  # of the weights as last "scored" and as last "trained"
        self._fit_info = RunInfo()
        self._checkpoint_info: RunInfo | None = None  # the epoch and step of a checkpoint that is evaluated
        self._check_support()
        # The module's `setup` and `configure_model` run after the callback's `setup`, and the loop's `eval()` later.
        self._call_before_strategy_hook("setup", self._inspect_configured_model)
        self._call_before_strategy_hook("load_model_state_dict", self._record_checkpoint)

    @property
    def _is_strict(self) -> bool:
        """Whether a fault raises. It does not in ``predict`` or after training, whose results would be lost."""
        return self._trainer.state.fn != "predict" and not self._state.has_trained

    def _check_support(self) -> None:
        unsupported_reason = checks.get_unsupported_reason(self._trainer)
        self._is_supported = unsupported_reason is None
        if unsupported_reason and self._is_strict:
            raise MCDropoutError(unsupported_reason)
        if unsupported_reason:
            self._publisher.warn(f"MC dropout scores nothing. {unsupported_reason}")

    def _call_before_strategy_hook(self, name: str, action: Callable[..., None]) -> None:
        """Run ``action`` before the next call of a method of the strategy, at a time that has no callback hook."""
        patch = self._cleanup.enter_context(ExitStack())

        def call_hook(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            patch.close()
            action(*args)
            return hook(*args, **kwargs)

        patch.enter_context(wrap_method(self._trainer.strategy, name, call_hook))

    def _inspect_configured_model(self, *_: Any) -> None:
        self._check_support()
        self._is_sharded = is_sharded(self._module)
        self._mode_flags.record_initial_flags()
        self._batch_hooks.install(self._cleanup)
        if self._is_fitting:
            self._loop_hooks.install(self._cleanup)

    def _record_checkpoint(self, checkpoint: Mapping[str, Any], *_: Any) -> None:
        """Outside ``fit``, the Trainer loads a checkpoint's weights but keeps its own epoch and step."""
        if not self._is_fitting and {"epoch", "global_step"} <= checkpoint.keys():
            self._checkpoint_info = RunInfo(epoch=checkpoint["epoch"], step=checkpoint["global_step"])

    def _record_fit_start(self) -> None:
        """Call this once a checkpoint's step has been restored. A resumed run may begin with a validation."""
        if self._is_fitting and self._fit_info.fit_started is None:
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            self._fit_info = RunInfo(fit_started=now, fit_first_step=self._trainer.global_step)

    def start_fit(self) -> None:
        """Restore the pool's labels and share them between the ranks, before the training data is loaded."""
        self._pool_finder.find_pool(self._trainer)
        self._pool_finder.share_labels(self._ranks)
        self._cost = CostMonitor(self._trainer, self._every_n_epochs)

    def start_training_epoch(self) -> None:
        """Write the previous epoch's pending results to the loggers."""
        self._is_first_training_batch = True
        self._epoch = self._trainer.current_epoch
        self.write_to_loggers()

    def before_training_step(self, batch: Any) -> None:
        """Track the mode flags. For an epoch's first batch, also record the step, and run the trial if it is due."""
        self._record_fit_start()
        has_compiled_methods = self._steps.has_compiled_methods("training_step")
        self._mode_flags.before_training_step(self._is_first_training_batch, has_compiled_methods)
        if self._is_first_training_batch:
            needs_batch = not self._has_run_trial or not checks.has_validation_loop(self._trainer)
            self._steps.record_training_step(batch, keeps_batch=needs_batch and self._has_datasets())
            if self._steps.is_ready_before_step:
                self.run_trial()

    def run_trial(self) -> None:
        """Raise the errors that a sanity check would have raised, if there was none."""
        if not self._has_run_trial and not any(map(nn.parameter.is_lazy, self._module.parameters())):
            self._has_run_trial = True
            self._evaluate_outside_loop({}, is_trial=True)

    def after_training_step(self) -> None:
        """Record the mode flags. From now on, no fault in scoring raises."""
        self._mode_flags.after_training_step()
        self._state.has_trained = True
        self._is_first_training_batch = False
        self._has_run_trial = True

    def end_training_epoch(self) -> None:
        """In a run without validation, score the pool and the probes."""
        self._checksums["trained"] = compute_weight_checksum(self._module)
        if checks.has_validation_loop(self._trainer):
            return
        self._mode_flags.start_interval()
        if self._has_datasets() and self._is_due():
            with internals.swap_in_averaged_weights(self._trainer):
                self._checksums["scored"] = compute_weight_checksum(self._module)
                self._evaluate_outside_loop({})

    def end_training(self) -> None:
        """Score the final weights, if they are new, after all callbacks have set them."""
        self.write_to_loggers()
        self._call_before_strategy_hook("on_train_end", self._score_final_weights)

    def _score_final_weights(self) -> None:
        trainer = self._trainer
        checksum = compute_weight_checksum(self._module)
        is_replaced = not any(are_checksums_equal(checksum, each) for each in self._checksums.values())
        is_replaced = any(self._ranks.gather(is_replaced))  # for example by an average
        if self._state.has_trained and (is_replaced or self._scored_step != trainer.global_step):
            loaders = internals.get_loaders_by_name(trainer, "val") if checks.has_validation_loop(trainer) else {}
            with self._loop_hooks.prepare_validation(self._guard_user_hook, swaps_weights=not is_replaced):
                self._evaluate_outside_loop(loaders, in_hook=False)
        self._publisher.write_pictures()

    @contextmanager
    def _guard_user_hook(self) -> Iterator[None]:
        context = self._make_context("val", self._fit_info, in_loop=False, is_trial=False)
        with (
            self._publisher.guard("repeat a validation hook for the final weights"),
            seed_rngs(self._settings.seed, self._module.device),
            enter_scoring_mode(context, self._steps, waits_for_ranks=True),
        ):
            yield

    def _is_due(self) -> bool:
        trainer = self._trainer
        if not self._is_fitting or trainer.sanity_checking:
            return True
        epoch_count = trainer.current_epoch + 1
        is_last_step = epoch_count == trainer.max_epochs and trainer.is_last_batch
        return is_last_step or epoch_count % self._every_n_epochs == 0

    def start_loop(self, role: str) -> None:
        """Begin the evaluation of a "val", "test" or "predict" loop, if it is due."""
        trainer = self._trainer
        self._is_first_loop_batch = True
        self._has_run_trial |= trainer.sanity_checking
        self._mode_flags.start_interval()
        if self._is_due():
            self._record_fit_start()
            info = self._checkpoint_info or replace(
                self._fit_info, epoch=trainer.current_epoch, step=trainer.global_step
            )
            context = self._make_context(role, info, in_loop=True, is_trial=trainer.sanity_checking)
            self._begin_evaluation(context, internals.get_loaders_by_name(trainer, role))

    def before_step(self, dataloader_idx: int) -> None:
        """Prepare to record the next step of dataloader ``dataloader_idx``."""
        if self._is_first_loop_batch:  # by now the user's hooks have set their flags and swapped in their weights
            self._is_first_loop_batch = False
            self._mode_flags.record_validation_flags()
            if self._is_fitting and self._evaluation:
                self._checksums["scored"] = compute_weight_checksum(self._module)
        if self._evaluation:
            self._evaluation.before_step(dataloader_idx)

    def after_step(self, dataloader_idx: int) -> None:
        """Score the batch of the step that has just run."""
        if self._evaluation:
            with self._measure_scoring(self._evaluation.is_trial), self._serve_shards(is_final=False):
                self._evaluation.after_step(dataloader_idx)

    def _measure_scoring(self, is_trial: bool) -> AbstractContextManager[None]:
        return self._cost.measure_scoring(is_trial) if self._cost else nullcontext()

    def _serve_shards(self, is_final: bool) -> AbstractContextManager[object]:
        return self._ranks.serve_shards(self._module, is_final) if self._is_sharded else nullcontext()

    def end_loop(self, in_hook: bool = True) -> None:
        """Finish and publish the evaluation, if there is one. ``in_hook``: whether Lightning will log the scalars."""
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return
        with self._measure_scoring(evaluation.is_trial), self._serve_shards(is_final=True):
            results, skipped_names = evaluation.finish()
        if not evaluation.is_trial:
            self._scored_step = self._trainer.global_step
            self._state.record_results(results)
            self._publisher.publish(results, skipped_names, in_hook and not self._trainer.predicting)
            self._advise_on_cost(results)

    def _advise_on_cost(self, results: Sequence[Sized]) -> None:
        is_monitored = any(checks.find_monitored_keys(self._trainer, self._publisher.name))
        if self._cost and (advice := self._cost.take_advice(list(map(len, results)), is_monitored)):
            self._publisher.warn(advice)

    def _get_extras(self) -> DataGetters:
        extras = {name: partial(self._probes.get, name) for name in self._probes}
        if self._pool_finder.has_pool(self._trainer):
            extras["pool"] = partial(self._pool_finder.find_pool, self._trainer)
        return extras

    def _has_datasets(self) -> bool:
        return checks.has_validation_loop(self._trainer) or bool(self._get_extras())

    def _make_context(self, role: str, info: RunInfo, in_loop: bool, is_trial: bool) -> EvaluationContext:
        settings = self._settings
        if is_trial:
            settings = replace(settings, num_passes=min(_TRIAL_PASS_COUNT, settings.num_passes), max_samples=None)
        return EvaluationContext(
            trainer=self._trainer,
            publisher=self._publisher,
            ranks=self._ranks,
            settings=settings,
            mode_flags=self._mode_flags,
            batch_hooks=self._batch_hooks,
            role=role,
            info=info,
            previous_info=self._state.latest_info,
            reference_holder=self._state.reference_holder,
            embedders=self._embedders,
            in_loop=in_loop,
            is_trial=is_trial,
            is_strict=self._is_strict,
        )

    def _begin_evaluation(self, context: EvaluationContext, loaders: Loaders) -> None:
        if self._is_supported and (loaders or (not context.in_loop and self._steps.training_batch is not None)):
            extras = self._get_extras() if context.role == "val" else {}
            self._evaluation = Evaluation(context, self._steps, loaders, extras, self._cleanup)

    def _evaluate_outside_loop(self, loaders: Loaders, is_trial: bool = False, in_hook: bool = True) -> None:
        info = replace(self._fit_info, epoch=self._epoch, step=self._trainer.global_step)
        self._begin_evaluation(self._make_context("val", info, in_loop=False, is_trial=is_trial), loaders)
        self.end_loop(in_hook)

    def write_to_loggers(self) -> None:
        """Send the loggers what was waiting for the Trainer's own scalars."""
        self._publisher.write()

    def close(self) -> None:
        """Remove everything that was installed on the Trainer, the module and the dataloaders."""
        if self._evaluation:
            self._evaluation.cancel()
        self._mode_flags.close()
        self._steps.close()
        self._cleanup.close()
