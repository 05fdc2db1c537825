"""Evaluation of a pool: adaptive passes, and the validation and labelled samples that some rules refer to."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.active import Round
from lightning_mcdu.data.batches import call_user_fn
from lightning_mcdu.data.sharding import Ranks, Shards
from lightning_mcdu.data.sources import Source
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.functional.ranking import find_top_rows
from lightning_mcdu.record import RunInfo, get_epistemic_key
from lightning_mcdu.rng import compute_hash
from lightning_mcdu.sampling.sharded.checks import is_sharded
from lightning_mcdu.scoring.acquisition import AcquisitionConsumer, combine_output_columns, compute_joint_probabilities
from lightning_mcdu.scoring.consumers import BatchConsumer, PassCollector, Requirements
from lightning_mcdu.scoring.evaluator import Evaluator, EvaluatorConfig
from lightning_mcdu.scoring.metrics import MetricConsumer
from lightning_mcdu.scoring.pick_gallery import PickGalleryConsumer
from lightning_mcdu.scoring.prediction import PredictionFn
from lightning_mcdu.scoring.reference_holder import compute_model_key

_log = logging.getLogger(__name__)

_EPIG_INPUT_COUNT = 256  # validation inputs that each pool sample is paired with
_MAX_LABELLED_COUNT = 20_000  # labelled samples whose embeddings define what is already covered


class Stage(NamedTuple):
    """One stage of adaptive passes, which scores the best samples of the previous stage again."""

    num_passes: int
    pool_fraction: float = 1.0
    min_samples_per_pick: int = 0


def plan_stages(num_passes: int, sample_count: int, pick_count: int) -> list[Stage]:
    """Return the adaptive stages, or a single stage if they would save nothing.

    At 30 passes, all samples get 4, 15% of them get 16, and 3% get 90.
    """
    stages = [
        Stage(max(2, round(num_passes * 2 / 15))),
        Stage(max(3, round(num_passes * 8 / 15)), 0.15, 8),
        Stage(3 * num_passes, 0.03, 2),
    ]
    cost = sum(passes * max(fraction * sample_count, per_pick * pick_count) for passes, fraction, per_pick in stages)
    return stages if cost < num_passes * sample_count else [Stage(num_passes)]


class PoolEvaluator(Evaluator):
    """An ``Evaluator`` whose result has the picks of an acquisition rule.

    Args:
        validation_probs: For EPIG, the result of ``compute_validation_probabilities``.
        labelled: For rules that use embeddings, the samples that have labels.
    """

    def __init__(
        self,
        prediction_fn: PredictionFn,
        config: EvaluatorConfig,
        validation_probs: Tensor | None = None,
        labelled: Shards | None = None,
    ) -> None:
        settings = config.settings
        shards = config.shards
        self._stages = [Stage(settings.num_passes)]
        if settings.adaptive:
            if shards.source.batches is None or shards.private:
                raise MCDropoutError("adaptive=True loads samples again, so it needs one dataset, not a stream.")
            sample_count = min(len(shards.members), settings.max_samples or len(shards.members))
            self._stages = plan_stages(settings.num_passes, sample_count, settings.pick_count)
        if settings.find_rule().needs.shared_masks:
            settings = replace(settings, masks="shared")
        info = replace(config.info, adaptive=len(self._stages) > 1)
        super().__init__(prediction_fn, replace(config, settings=settings, info=info))
        members = shards.source.get_index(shards.members[:0] if shards.private else shards.members)
        self._round = Round(settings.seed, info.step or 0, torch.from_numpy(np.sort(members)))
        self._validation_probs = validation_probs
        self._labelled = labelled
        self._scored_source = shards.source  # this rank's share
        self._model_key: int | None = None  # when that was scored
        self._gallery = PickGalleryConsumer(self._make_gallery_metrics, self._score_again)

    @cached_property
    def _acquisition(self) -> AcquisitionConsumer:
        task = next(iter(self._prediction_fn.outputs.values())).task
        return AcquisitionConsumer(self._settings, task, self._round, self._validation_probs)

    @override
    def _get_extra_consumers(self) -> Sequence[BatchConsumer]:
        consumers = [*super()._get_extra_consumers(), self._acquisition]
        has_gallery = self._config.info.role == "pool" and self._settings.top_k and self._settings.pick_count
        return [*consumers, self._gallery] if has_gallery else consumers

    @override
    def evaluate(self, source: Source | None = None) -> None:
        if source is None:
            is_pool = self._config.info.role == "pool"  # its subset changes with each round
            source = self._select_rank_share(self._round.key if is_pool else self._settings.seed)
        self._scored_source = source
        self._num_passes = self._stages[0].num_passes
        super().evaluate(source)
        self._model_key = self._compute_model_key()
        sample_count = self._indexer.sample_count
        for stage in self._stages[1:] if sample_count else ():
            candidates = self._select_candidates(stage, sample_count)
            self._num_passes = stage.num_passes
            super().evaluate(source.select_index(candidates.numpy()))
        acquisition = self._acquisition
        if self._labelled and acquisition.requirements.embeddings and acquisition.has_embeddings:
            try:
                self._embed_labelled(self._labelled)
            except Exception as error:  # training batches need not have the layout of the pool's
                self.pick_without_labelled(f"the labelled samples could not be embedded ({describe_error(error)})")

    def pick_without_labelled(self, reason: str) -> None:
        """Note, after ``evaluate``, why the labelled samples are unknown. The default rule then does not need them."""
        if not self._acquisition.requirements.embeddings:
            return
        self._fallbacks.append(f"labelled samples: {reason}")
        if self._settings.acquisition is None:
            self._acquisition.has_embeddings = False
        else:
            self._warnings["labelled"] = (
                f"MC dropout picks as if nothing were labelled, since {reason}. Use an `ActivePool`, or "
                "acquisition='margin_bald' or 'power_bald'."
            )

    def _select_candidates(self, stage: Stage, sample_count: int) -> Tensor:
        """Return the index of the samples of the latest stage that can still reach the picks or a queue."""
        outputs = []
        for metric in self._metrics.values():
            columns = metric.get_local_columns()
            is_latest = columns["passes"] == self._num_passes
            outputs.append({name: column[is_latest] for name, column in columns.items()})
        epistemic_scores = [columns[get_epistemic_key(columns)] for columns in outputs]
        is_finite = epistemic_scores[0].isfinite()
        priority = self._acquisition.compute_priority(combine_output_columns(outputs))
        per_pick = stage.min_samples_per_pick
        candidate_count = max(int(stage.pool_fraction * sample_count), per_pick * self._settings.pick_count, 1)
        rows = [find_top_rows(priority.where(is_finite, -torch.inf), candidate_count)]
        for scores in epistemic_scores:
            rows.append(find_top_rows(scores.where(scores.isfinite(), -torch.inf), per_pick * self._settings.top_k))
        return torch.unique(outputs[0]["index"][torch.cat(rows)])  # type: ignore[no-any-return]

    def _make_gallery_metrics(self, top_k: int) -> dict[str, MetricConsumer]:
        settings = replace(self._settings, top_k=top_k, keep_predictions=False)
        return {
            name: MetricConsumer(name, metric.task, settings, self._config.device, None, compares_dropout_off=False)
            for name, metric in self._metrics.items()
        }

    def _score_again(self, index: Tensor, consumers: Sequence[BatchConsumer]) -> bool:
        """Feed ``consumers`` with this rank's samples in ``index``, and return whether the weights are unchanged."""
        if self._runner is None:
            return True
        if is_sharded(self._runner.sampler.adapter.model):
            raise MCDropoutError("A sharded model is not called after the ranks have merged their scores.")
        source = self._scored_source.select_index(self._indexer.get_dataset_index(index.numpy())).isolate()
        with self._config.protect_model(), self._load_batches(source) as batches:
            for positions, batch in batches:
                assert positions is not None
                ids = call_user_fn("id_fn", self._settings.id_fn, batch, False)
                prepared = self._prediction_fn.prepare(batch, len(positions), self.label_use, ids)
                metadata = self._indexer.identify_samples(prepared.size, positions, None)
                self._runner.run_passes(prepared, metadata, self._num_passes, consumers, self._on_chunk)
        return self._model_key == self._compute_model_key()

    def _compute_model_key(self) -> int | None:
        """Return a hash that changes when other weights are swapped in, or ``None`` if no maps depend on it."""
        if self.sampler and any(metric.task.has_maps for metric in self._metrics.values()):
            try:
                return compute_model_key(self.sampler.adapter.model, self._settings)
            except MCDropoutError as error:
                _log.debug("The gallery's maps are not checked for swapped weights: %s", error)
        return None

    @torch.inference_mode(False)
    @torch.no_grad()
    def _embed_labelled(self, labelled: Shards) -> None:
        source = labelled.select_rank_subset(_MAX_LABELLED_COUNT, compute_hash(self._settings.seed), merge=True)
        runner = None
        sample_count = 0
        with self._load_batches(source) as batches:
            for positions, batch in batches:
                prepared = self._prediction_fn.prepare(
                    batch, None if positions is None else len(positions), "unread", None
                )
                runner = runner or self._make_runner(prepared, Requirements(embeddings=True))
                embeddings = runner.embed_samples(prepared)
                if embeddings is None:
                    raise MCDropoutError("the last layer's input has no row for each sample")
                index = np.arange(prepared.size) + sample_count if positions is None else source.get_index(positions)
                self._acquisition.add_labelled(embeddings, torch.tensor(index, device="cpu"))
                sample_count += prepared.size
                if sample_count >= _MAX_LABELLED_COUNT:
                    break


def compute_validation_probabilities(
    prediction_fn: PredictionFn, pool_config: EvaluatorConfig, validation: Shards, current_batch: Any = None
) -> Tensor:
    """Return ``[passes, samples, classes]`` of some validation inputs under the pool's shared masks, for EPIG.

    Every rank scores the same inputs. ``current_batch`` replaces a stream that the Trainer is iterating.
    """
    source = validation.source
    settings = replace(pool_config.settings, masks="shared", max_samples=_EPIG_INPUT_COUNT)
    config = replace(
        pool_config,
        shards=Shards.from_source(source),
        settings=settings,
        info=RunInfo(role="predict"),
        ranks=Ranks(),
        open_maps=None,
        reference_consumer=None,
        consumers=(),
    )
    collector = PassCollector()
    evaluator = Evaluator(prediction_fn, config, [collector])
    if source.batches is not None:
        members = validation.select_members(_EPIG_INPUT_COUNT, compute_hash(settings.seed))
        evaluator.evaluate(validation.select_index(source.get_index(members)))
    elif current_batch is None:
        evaluator.evaluate(source)
    else:
        evaluator.update(current_batch, None)
    evaluator.finish()
    if not collector.blocks:
        raise MCDropoutError("acquisition='epig' needs validation data, and it is empty.")
    return torch.cat([compute_joint_probabilities(block) for block in collector.blocks], 1)
