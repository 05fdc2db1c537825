"""One evaluation in a Trainer: the datasets of its dataloaders, the pool and the probes."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_mcdu.data.opening import Data, open_loader, open_source, resolve_data
from lightning_mcdu.data.sharding import Ranks, Shards, gather_shards
from lightning_mcdu.data.sources import Source
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.evaluator import Evaluator, EvaluatorConfig
from lightning_mcdu.scoring.prediction import PredictionFn
from lightning_mcdu.scoring.reference import ReferenceConsumer
from lightning_mcdu.trainer import checks, internals
from lightning_mcdu.trainer.comparison import compare_with_validation
from lightning_mcdu.trainer.context import EvaluationContext, FaultGuard, raise_if_all_refused, synchronize_guards
from lightning_mcdu.trainer.datasets import ExtraDataset, LoaderDataset, ValidationPrediction, enter_scoring_mode
from lightning_mcdu.trainer.export_paths import open_output_maps
from lightning_mcdu.trainer.loop_batches import plan_loop_batches
from lightning_mcdu.trainer.progress import get_progress_bar
from lightning_mcdu.trainer.sample_consumer import SampleConsumer
from lightning_mcdu.trainer.step_adapter import StepAdapter

_log = logging.getLogger(__name__)

_NO_POOL = (
    "MC dropout has no pool, so `acquisition` and `adaptive` do nothing. Pass `pool` or define `pool_dataloader`."
)

Loaders = Mapping[str, tuple[Any, float]]  # each dataloader and its number of batches, by dataset name
DataGetters = Mapping[str, Callable[[], Data | None]]  # for "pool" and each probe; `None` if it is absent


class Evaluation:
    """Opens the datasets, confines each fault to its dataset, and collects the results.

    All ranks must create it and call ``finish``. In between, nothing waits for another rank. In a loop, all scoring
    happens in batch hooks, since only those see averaged weights in any order of callbacks.

    Args:
        cleanup: Removes what is installed on the dataloaders, at the end of the Trainer's call.
    """

    def __init__(
        self, context: EvaluationContext, steps: StepAdapter, loaders: Loaders, extras: DataGetters, cleanup: ExitStack
    ) -> None:
        self.is_trial = context.is_trial
        self._context = context
        self._trainer = context.trainer
        self._settings = context.settings
        self._steps = steps
        self._scoring_mode = partial(enter_scoring_mode, context, steps)
        self._loader_names = list(loaders)
        self._awaits_validation = context.is_trial and not loaders and checks.has_validation_loop(context.trainer)
        self._guards = [FaultGuard(name, context.is_strict, is_optional=len(loaders) > 1) for name in loaders]
        self._guards += [FaultGuard(name, context.is_strict) for name in extras]
        self._loaders: dict[int, LoaderDataset] = {}  # by `dataloader_idx`, of those that could be opened
        self._extras: list[ExtraDataset] = []
        self._are_extras_due = True
        sources = [self._open_loader(index, *loader, cleanup) for index, loader in enumerate(loaders.values())]
        for guard, get_data in zip(self._guards[len(loaders) :], extras.values(), strict=True):
            self._open_extra(guard, get_data, sources[0] if sources else None)

    def _open_shards(self, guard: FaultGuard, open_local_source: Callable[[], Source | None]) -> Shards | None:
        """Open a dataset on all ranks. Returns ``None`` on all if it is absent or fails on any."""
        source = None
        with guard.catch():
            source = open_local_source()
        return gather_shards(source, self._context.ranks)

    def _make_config(self, shards: Shards, name: str, role: str, dataloader_idx: int = 0) -> EvaluatorConfig:
        """Return the configuration of one dataset. Outside a trial, all ranks must call this."""
        context = self._context
        open_maps = None
        if self._settings.keep_predictions and not self.is_trial:
            maps = context.publisher.open_maps(name, context.info.epoch, context.info.step)
            open_maps = partial(open_output_maps, maps)
        config = EvaluatorConfig(
            shards=shards,
            settings=self._settings,
            info=replace(context.info, name=name, role=role),
            device=self._trainer.lightning_module.device,
            transfer_batch=partial(context.batch_hooks.prepare_batch, context.role, dataloader_idx),
            frozen_modules=context.mode_flags.frozen_modules,
            ranks=context.ranks,
            progress_bar=get_progress_bar(self._trainer),
            open_maps=open_maps,
            skips_bad_samples=True,
            checks_first_labels=context.is_strict,
            protect_model=self._protect_module,
            reference_consumer=None if self.is_trial else self._make_reference_consumer(name),
        )
        if self.is_trial or self._trainer.sanity_checking or not self._settings.top_k:
            return config
        archive = context.publisher.get_archive(name)
        consumer = SampleConsumer(archive, config, context.publisher.guard)
        return replace(config, consumers=[consumer])

    def _make_reference_consumer(self, name: str) -> ReferenceConsumer:
        """Create the consumer of dataset ``name``. The first validation set fits the reference for the others."""
        context = self._context
        fitting_name = self._loader_names[0] if context.role == "val" and self._loader_names else None
        return ReferenceConsumer(
            context.reference_holder,
            self._trainer.lightning_module,
            self._settings,
            context.embedders[name],
            fits_reference=name == fitting_name,
            fitting_embedder=context.embedders[fitting_name] if fitting_name else None,
        )

    @contextmanager
    def _protect_module(self) -> Iterator[None]:
        """Enter the scoring mode, and undo the state that the batch hooks keep."""
        with self._scoring_mode(), self._context.batch_hooks.preserve_state():
            yield

    def _open_loader(self, dataloader_idx: int, loader: Any, batch_count: float, cleanup: ExitStack) -> Source | None:
        context = self._context
        guard = self._guards[dataloader_idx]
        batch_count = min(batch_count, 1) if self.is_trial else batch_count
        shards = self._open_shards(guard, partial(self._open_trainer_loader, loader, batch_count))
        if shards is None:
            return None
        config = self._make_config(shards, guard.name, context.role, dataloader_idx)
        with guard.catch():
            is_only_loader = len(self._loader_names) == 1
            step = self._steps.open_loader_step(context, guard.name, None if is_only_loader else dataloader_idx)
            if context.in_loop and step.fetches_batches and shards.source.batches is None:
                raise MCDropoutError("A step that takes `dataloader_iter` is scored only on a dataset with indices.")
            visible_batch_count = batch_count if context.in_loop and not step.fetches_batches else 0
            batches = plan_loop_batches(context, shards, loader, visible_batch_count, cleanup)
            self._loaders[dataloader_idx] = LoaderDataset(context, guard, config, step, batches, self._scoring_mode)
        return shards.source

    def _open_trainer_loader(self, loader: Any, batch_count: float = math.inf) -> Source:
        """Open one of the Trainer's dataloaders, whose dataset the callback's own reads must not change."""
        return replace(open_loader(loader, self._settings.seed, batch_count), is_isolated=True)

    def _open_extra(self, guard: FaultGuard, get_data: Callable[[], Data | None], template: Source | None) -> None:
        name = guard.name
        shards = self._open_shards(guard, partial(self._open_extra_source, name, get_data, template))
        if shards is None:
            return
        config = self._make_config(shards, name, name if name in ("pool", "train") else "probe")
        labelled = None
        if name == "pool" and not self.is_trial and self._settings.find_rule().needs.embeddings:
            labelled = self._open_shards(guard, partial(self._open_labelled_source, shards.source))
        self._extras.append(ExtraDataset(guard, config, labelled))

    def _open_extra_source(
        self, name: str, get_data: Callable[[], Data | None], template: Source | None
    ) -> Source | None:
        """Open the pool or a probe. A bare dataset takes the loader options of ``template``, the validation set."""
        seed = self._settings.seed
        if name in self._loader_names:
            raise MCDropoutError(f"The probe {name!r} has the name of a validation set. Rename it in `probes`.")
        data = resolve_data(get_data(), seed)
        if data is None:
            return None
        if self._awaits_validation and not isinstance(data, Tensor | DataLoader):
            loader = internals.get_known_validation_loader(self._trainer)
            if loader is None:  # its `collate_fn` is unknown until the first validation
                return None
            # Only a list needs a validation sample, to be told from a list of batches.
            template = open_loader(loader, seed, 1 if isinstance(data, list | tuple) else 0)
        elif template is None and isinstance(data, list | tuple) and self._trainer.train_dataloader is not None:
            # A training sample tells samples from batches. Training's `collate_fn` may augment them.
            template = replace(open_loader(self._trainer.train_dataloader, seed, 1), options={}, batch_size=None)
        batch_count = 1 if self.is_trial else internals.get_fast_dev_run(self._trainer) or math.inf
        return open_source(data, self._settings.batch_size, seed, template).take_batches(batch_count)

    def _open_labelled_source(self, pool_source: Source) -> Source | None:
        """Open the labelled samples of an ``ActivePool``, or the training data if that has more samples."""
        seed = self._settings.seed
        loader = self._trainer.train_dataloader
        if pool_source.pool:
            labelled = pool_source.pool.labelled_for_scoring
            dataset = getattr(loader, "dataset", None)
            if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or len(dataset) <= len(labelled):
                return replace(open_source(labelled, pool_source.batch_size, seed, pool_source), is_isolated=True)
        return None if loader is None else self._open_trainer_loader(loader)

    def before_step(self, dataloader_idx: int) -> None:
        """Prepare to record the next step of dataloader ``dataloader_idx``."""
        if dataset := self._loaders.get(dataloader_idx):
            dataset.before_step()

    def after_step(self, dataloader_idx: int) -> None:
        """Score the step's batch and, after the first step that shows a prediction, the pool and the probes."""
        dataset = self._loaders.get(dataloader_idx)
        reference = dataset.after_step() if dataset else None
        if reference and not reference.error:
            self._evaluate_extras(reference)

    def _evaluate_extras(self, reference: ValidationPrediction) -> None:
        datasets = [dataset for dataset in self._extras if self._are_extras_due and not dataset.guard.error]
        self._are_extras_due = False
        for dataset in datasets:
            with self._scoring_mode(), dataset.guard.catch(), self._context.batch_hooks.preserve_state():
                dataset.evaluate(reference, self._awaits_validation)

    def _evaluate_without_loaders(self) -> None:
        """Infer the prediction from a training batch, and score the pool and the probes with it."""
        guard = FaultGuard("val" if self._awaits_validation else "train", self._context.is_strict)
        sources = [dataset.source for dataset in self._extras]
        prediction_fn = None
        if sources or self._awaits_validation:
            with self._scoring_mode(), guard.catch(), self._context.batch_hooks.preserve_state():
                prediction_fn = self._steps.infer_from_training_batch(self._context, sources, self._awaits_validation)
                if prediction_fn and self._awaits_validation:
                    self._try_training_batch(prediction_fn)
        if prediction_fn is None and self._awaits_validation:
            for dataset in self._extras:
                dataset.guard.skip("The prediction is unknown until the first validation.")
        self._evaluate_extras(ValidationPrediction(prediction_fn, guard.error))

    def _try_training_batch(self, prediction_fn: PredictionFn) -> None:
        """Raise the errors that a validation batch would raise too, without reading the validation data."""
        batch = self._steps.training_batch
        config = self._make_config(Shards.from_source(Source([batch])), "val", "val")
        evaluator = Evaluator(prediction_fn, replace(config, ranks=Ranks(), checks_first_labels=False))
        try:
            evaluator.update(batch, None)
            evaluator.finish()
        except MCDropoutError as error:
            if error.__cause__ is None:
                raise
            _log.debug("The user's code fails on a training batch, whose layout may differ: %s", error)

    def cancel(self) -> None:
        """Stop recording calls of the steps."""
        for dataset in self._loaders.values():
            dataset.cancel()

    def finish(self) -> tuple[list[UncertaintyResult], list[str]]:
        """Return the result of each dataset that all ranks scored, and the names of the skipped ones."""
        references = {index: dataset.end_loop() for index, dataset in self._loaders.items()}
        if self._loader_names:
            raise_if_all_refused(self._guards[: len(self._loader_names)])
            usable = (each for each in references.values() if not each.error)
            self._evaluate_extras(next(usable, references.get(0, ValidationPrediction(None, self._guards[0].error))))
        else:
            self._evaluate_without_loaders()
        datasets: list[LoaderDataset | ExtraDataset] = [*self._loaders.values(), *self._extras]
        evaluators = {each.guard: each.evaluator for each in datasets if each.evaluator and not each.guard.error}
        for guard, evaluator in evaluators.items():
            with guard.catch(), self._scoring_mode():
                evaluator.finish()
        synchronize_guards(self._guards, self._context.ranks)
        results = self._compute_results(evaluators)
        synchronize_guards(self._guards, self._context.ranks)
        results = {guard: result for guard, result in results.items() if not guard.error}
        for guard, result in results.items():
            for message in evaluators[guard].list_warnings(result):
                self._context.publisher.warn(message)
        if not self.is_trial:
            self._warn_of_missing_results(results)
        return list(results.values()), [guard.name for guard in self._guards if guard.error]

    def _compute_results(self, evaluators: Mapping[FaultGuard, Evaluator]) -> dict[FaultGuard, UncertaintyResult]:
        results: dict[FaultGuard, UncertaintyResult] = {}
        for guard, evaluator in evaluators.items():
            if not guard.error:
                with guard.catch():
                    result = evaluator.compute()
                    if guard.name not in self._loader_names:
                        validation = [each for each in results.values() if each.info.name in self._loader_names]
                        result = compare_with_validation(result, validation)
                    results[guard] = result
        return results

    def _warn_of_missing_results(self, results: Mapping[FaultGuard, UncertaintyResult]) -> None:
        warn = self._context.publisher.warn
        for guard in self._guards:
            if guard.error:
                warn(f"MC dropout skipped the set {guard.name!r} this time, and the run continues: {guard.error}")
        has_pool = any(guard.name == "pool" and (guard.error or guard in results) for guard in self._guards)
        if self._context.role == "val" and not has_pool and (self._settings.acquisition or self._settings.adaptive):
            warn(_NO_POOL)
