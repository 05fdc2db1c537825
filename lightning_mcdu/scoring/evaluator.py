"""Evaluation of one dataset, from its first batch to the result that all ranks share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.data.batches import LabelUse, call_user_fn, describe_batch, read_ids, read_previews
from lightning_mcdu.data.fingerprint import compute_fingerprint
from lightning_mcdu.data.loading import log_unreadable
from lightning_mcdu.data.sharding import Ranks, Shards
from lightning_mcdu.data.sources import Source
from lightning_mcdu.data.views import Positions
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import RunInfo
from lightning_mcdu.reporting.maps import MapStore
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.rng import compute_hash, preserve_rng
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, Requirements
from lightning_mcdu.scoring.detection.runner import DetectionRunner
from lightning_mcdu.scoring.forward import wrap_forward_errors
from lightning_mcdu.scoring.indexing import RANK_STRIDE, MissingRowsError, SampleIndexer
from lightning_mcdu.scoring.joining import BatchJoiner, IdentifiedBatch
from lightning_mcdu.scoring.messages import describe_dataset, describe_missing_target, list_result_warnings
from lightning_mcdu.scoring.metrics import MetricConsumer
from lightning_mcdu.scoring.passes import PassRunner
from lightning_mcdu.scoring.prediction import OutputSpec, PredictionFn, PreparedBatch
from lightning_mcdu.scoring.progress import ProgressBar, open_null_bar
from lightning_mcdu.scoring.reference import ReferenceConsumer
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks.detection import Detection


@dataclass(frozen=True)
class EvaluatorConfig:
    """An opened dataset, and the environment in which it is evaluated.

    Attributes:
        shards: The dataset, and its batches on each rank.
        settings: The user's keywords.
        info: The fields of the result's ``info`` that the caller knows, such as ``name`` and ``role``.
        device: The model's device.
        transfer_batch: Moves a loaded batch to that device.
        frozen_modules: The names of the modules that were in eval mode in training, or ``None`` if unknown.
        ranks: The ranks that evaluate the dataset together.
        progress_bar: Shown while batches are loaded.
        open_maps: For ``keep_predictions``: given all output names and one of them, returns the store for its maps.
        skips_bad_samples: Whether unreadable samples and labels out of range are left out instead of raising.
        checks_first_labels: Whether a label out of range in the first batch raises anyway, as a sign of a wrong task.
        reference_consumer: Adds ``novelty`` and ``error_prob``. It serves only one ``Evaluator``.
        consumers: Further consumers of this dataset, whichever evaluator scores it.
        protect_model: Returns the context for calling the model and the batch-transfer hooks during ``compute``.
    """

    shards: Shards
    settings: Settings
    info: RunInfo
    device: torch.device
    transfer_batch: Callable[[Any], Any]
    frozen_modules: Sequence[str] | None
    ranks: Ranks = Ranks()  # noqa: RUF009
    progress_bar: ProgressBar = open_null_bar
    open_maps: Callable[[Sequence[str], str], MapStore] | None = None
    skips_bad_samples: bool = False
    checks_first_labels: bool = True
    reference_consumer: ReferenceConsumer | None = None
    consumers: Sequence[BatchConsumer] = ()
    protect_model: Callable[[], AbstractContextManager[None]] = nullcontext


class _RankReport(NamedTuple):
    """What the ranks exchange before their results are merged. ``info`` is ``None`` for a rank without samples."""

    info: RunInfo | None
    outputs: Mapping[str, OutputSpec]
    seconds: float
    unreadable: dict[int, str]
    stream_signature: tuple[str, int]  # the fingerprint of the first batch, and the number of samples
    provisional_index: Tensor | None


class Evaluator:
    """Runs the passes of one dataset, and feeds them to a metric for each output and to further consumers.

    Call ``update`` or ``evaluate``, then ``finish``, then ``compute``. Only ``compute`` waits for other ranks.

    Args:
        prediction_fn: Maps each batch to the model's inputs and the targets.
        config: The dataset and its environment.
        consumers: Further consumers of the same passes.

    Attributes:
        label_use: Whether the dataset's batches have labels.
    """

    def __init__(
        self, prediction_fn: PredictionFn, config: EvaluatorConfig, consumers: Sequence[BatchConsumer] = ()
    ) -> None:
        self._prediction_fn = prediction_fn
        self._config = config
        self._settings = settings = config.settings
        self._source = source = config.shards.source
        self._extra_consumers = consumers
        self.label_use = _get_label_use(source, config.info.role)
        self._options = SamplingOptions(settings.seed, settings.layer_patterns, config.frozen_modules, settings.masks)
        self._indexer = SampleIndexer(source, config.ranks.rank, config.shards.private, settings.max_samples)
        self._joiner = BatchJoiner()
        self._num_passes = settings.num_passes
        self._runner: PassRunner | None = None
        self._metrics: dict[str, MetricConsumer] = {}
        self._consumers: list[BatchConsumer] = []
        self._on_chunk: Callable[[], object] = _do_nothing
        self._first_fingerprint = ""
        self._unreadable: dict[int, str] = {}  # of all ranks, by the result's index
        self._warnings: dict[str, str] = {}  # the latest message on each topic
        self._fallbacks: list[str] = []

    @property
    def sampler(self) -> Sampler | None:
        """The sampler of the latest batch."""
        return self._runner.sampler if self._runner else None

    @property
    def is_full(self) -> bool:
        """Whether a stream has reached ``max_samples``, so that further batches would be ignored."""
        return self._indexer.is_full

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self, batch: Any, positions: Positions | None, prepared: PreparedBatch | None = None) -> None:
        """Score one batch. A small one may be buffered until ``flush``.

        Args:
            batch: A batch on the model's device.
            positions: The positions of its samples in the dataset, or ``None`` for a stream.
            prepared: The prepared batch, if the caller already has it.
        """
        if (
            positions is not None
            and self._config.skips_bad_samples
            and self._source.has_dropped_samples(batch, positions)
        ):
            self._warn_of_dropped_batch("Its `collate_fn` dropped samples, so that the others cannot be identified.")
            return
        settings = self._settings
        ids = call_user_fn("id_fn", settings.id_fn, batch, self.label_use == "optional")
        previews = call_user_fn("preview_fn", settings.preview_fn, batch, self.label_use != "expected")
        size = None if positions is None else len(positions)
        is_first = self._runner is None
        if self._runner is None:
            description = next(iter(self._prediction_fn.outputs.values())).description
            with wrap_forward_errors(batch, description, bool(settings.forward_fn)):
                prepared = prepared or self._prediction_fn.prepare(batch, size, self.label_use, ids)
                self._runner = self._set_up_runner(batch, size, prepared)
        prepared = prepared or self._prediction_fn.prepare(batch, size, self.label_use, ids)
        try:
            metadata = self._indexer.identify_samples(prepared.size, positions, prepared.evaluated_rows)
            previews = read_previews(previews, batch, ids, prepared.size)
            if ids is not None or previews is not None:
                ids = metadata.ids if ids is None else read_ids(ids, prepared.size)
                metadata = replace(metadata, ids=ids, previews=previews)
            self._run_batches(self._joiner.add(prepared, metadata, self._runner.sampler, self._num_passes))
        except MissingRowsError as error:
            if is_first:
                raise
            self._warn_of_dropped_batch(str(error))
            return
        self._indexer.count_batch(metadata)
        if is_first and self._config.checks_first_labels:
            self._raise_faults(include_labels=True)

    def _warn_of_dropped_batch(self, reason: str) -> None:
        self._warnings["dropped batch"] = f"A batch{describe_dataset(self._config.info)} was left out. {reason}"

    def _set_up_runner(self, batch: Any, size: int | None, prepared: PreparedBatch) -> PassRunner:
        """Create the consumers and the runner, given the first batch and its number of samples, if known."""
        info = self._config.info
        if size is None and self._config.ranks.size > 1:
            self._first_fingerprint = compute_fingerprint([batch])
        if size is not None and prepared.size != size:
            if info.role == "pool" and len(self._source.data) > 1:
                raise MCDropoutError(
                    f"The prediction has {prepared.size} rows for {size} samples, so none can be picked. Pass a "
                    "`forward_fn` that returns one row for each."
                )
            self._indexer.use_arrival_order()
        if self.label_use == "expected" and not prepared.targets and not isinstance(batch, Tensor):
            self._warnings["target"] = describe_missing_target(describe_batch(batch))
        # Validation sets and probes are compared by their entropies without dropout, also if they have no labels.
        compares_dropout_off = bool(prepared.targets or info.role in ("val", "probe")) and not info.adaptive
        embedder = self._config.reference_consumer.start_embedding() if self._config.reference_consumer else None
        extra_consumers = self._get_extra_consumers()
        declared = [Requirements(dropout_off=compares_dropout_off), *(each.requirements for each in extra_consumers)]
        requirements = Requirements(*map(any, zip(*declared, strict=True)))
        runner = self._make_runner(prepared, requirements, embedder)
        self._metrics = self._make_metrics(runner.outputs, compares_dropout_off)
        self._consumers = [*self._metrics.values(), *extra_consumers]
        return runner

    def _get_extra_consumers(self) -> Sequence[BatchConsumer]:
        return [*filter(None, [self._config.reference_consumer]), *self._config.consumers, *self._extra_consumers]

    def _make_runner(
        self, first_batch: PreparedBatch, requirements: Requirements, embedder: LayerEmbedder | None = None
    ) -> PassRunner:
        outputs = self._prediction_fn.outputs
        runner_type = DetectionRunner if isinstance(next(iter(outputs.values())).task, Detection) else PassRunner
        return runner_type(first_batch, outputs, self._options, self._settings.add_dropout, requirements, embedder)

    def _make_metrics(self, outputs: Mapping[str, OutputSpec], compares_dropout_off: bool) -> dict[str, MetricConsumer]:
        config = self._config
        pool = config.shards.source.pool
        is_for_sheet = pool is not None and pool.task is not None
        metrics: dict[str, MetricConsumer] = {}
        for name, spec in outputs.items():
            maps = config.open_maps(list(outputs), name) if config.open_maps and spec.task.has_maps else None
            metrics[name] = MetricConsumer(
                name, spec.task, self._settings, config.device, maps, compares_dropout_off, is_for_sheet
            )
        return metrics

    def _run_batches(self, batches: list[IdentifiedBatch]) -> None:
        for prepared, metadata in batches:
            assert self._runner
            self._runner.run_passes(prepared, metadata, self._num_passes, self._consumers, self._on_chunk)

    @torch.inference_mode(False)
    @torch.no_grad()
    def flush(self) -> None:
        """Score the buffered batches."""
        self._run_batches(self._joiner.flush())

    def evaluate(self, source: Source | None = None) -> None:
        """Load and score ``source``, a part of the dataset. ``None``: this rank's share of it, by ``max_samples``."""
        if source is None:
            source = self._select_rank_share(self._settings.seed)
        if source.num_batches == 0:
            return
        try:
            with self._load_batches(source) as batches:
                for positions, batch in batches:
                    self.update(batch, positions)
                    if self.is_full:
                        break
                self.flush()
        except MCDropoutError as error:
            is_list_of_batches = isinstance(source.data, list | tuple) and source.batches is None
            if is_list_of_batches and not self._indexer.sample_count:
                error.args = (f"{error} This list was read as batches; if it holds samples, put it in a `DataLoader`.",)
            raise

    def _select_rank_share(self, seed: int) -> Source:
        config = self._config
        return select_rank_share(config.shards, config.ranks, self._settings.max_samples, seed)

    @contextmanager
    def _load_batches(self, source: Source) -> Iterator[Iterator[tuple[Positions | None, Any]]]:
        """Yield an iterator of positions and batches on the device. The user's random generators do not advance."""
        config = self._config
        record_unreadable = self._indexer.record_unreadable if source.data is self._source.data else log_unreadable
        on_unreadable = record_unreadable if config.skips_bad_samples else None

        def iterate_batches() -> Iterator[tuple[Positions | None, Any]]:
            for positions, batch in source.load(on_unreadable):
                yield positions, config.transfer_batch(batch)
                advance(1)

        title = f"MC dropout {config.info.name or ''}".strip()
        with (
            preserve_rng(source.rng_owners, self._settings.seed, config.device),
            config.progress_bar(title, source.num_batches) as advance,
        ):
            self._on_chunk = partial(advance, 0)
            try:
                yield iterate_batches()
            finally:
                self._on_chunk = _do_nothing

    def _raise_faults(self, include_labels: bool) -> None:
        self.flush()
        for metric in self._metrics.values():
            metric.raise_faults(include_labels)

    def finish(self) -> None:
        """Score the buffered batches, wait for the device, and raise for invalid values in any batch."""
        self._raise_faults(include_labels=not self._config.skips_bad_samples)
        if self._indexer.unreadable and not self._indexer.sample_count and self._config.ranks.size == 1:
            index, cause = next(iter(self._indexer.unreadable.items()))
            raise MCDropoutError(f"No sample could be loaded. The first, {index}, raised {cause}")

    @torch.inference_mode(False)
    @torch.no_grad()
    def compute(self) -> UncertaintyResult:
        """Return the result, which is the same on every rank. All ranks must call this."""
        ranks = self._config.ranks
        reports = ranks.gather(self._make_rank_report())
        is_stream = self._source.batches is None
        is_replicated = is_stream and len({report.stream_signature for report in reports}) == 1
        if is_replicated:  # a stream that is not sharded
            reports = reports[:1]
        context = MergeContext(ranks, is_replicated and ranks.rank > 0, _merge_provisional_indices(reports))
        result = self._compute_outputs(reports, context)
        errors = []
        for consumer in self._get_extra_consumers():
            try:
                result = consumer.compute(result, context)
            except Exception as error:  # it may fail on this rank alone, and the others wait in the next collective
                errors.append(error)
        outputs = [self._metrics[name].add_pick_previews(output) for name, output in result.outputs.items()]
        if errors:
            raise errors[0]
        return join_outputs(outputs)

    def _make_rank_report(self) -> _RankReport:
        runner = self._runner
        signature = self._first_fingerprint, self._indexer.stream_length
        unreadable = self._indexer.unreadable
        skipped = list(unreadable) if self._indexer.has_local_positions else []  # these keep their numbers
        index = torch.tensor(sorted(skipped), dtype=torch.long, device="cpu") if self._indexer.is_provisional else None
        if runner is None:
            return _RankReport(None, self._prediction_fn.outputs, 0.0, unreadable, signature, index)
        if index is not None and self._indexer.sample_count:
            index = torch.cat([index, next(iter(self._metrics.values())).get_local_columns()["index"]]).unique()
        info = runner.describe(self._config.info)
        info = replace(info, fallbacks=(*runner.fallbacks, *self._fallbacks, *info.fallbacks))
        return _RankReport(info, runner.outputs, runner.seconds, unreadable, signature, index)

    def _compute_outputs(self, reports: list[_RankReport], context: MergeContext) -> UncertaintyResult:
        """Merge each output's metric over the ranks."""
        self._unreadable = {index: cause for report in reports for index, cause in report.unreadable.items()}
        if self._unreadable and self._indexer.has_local_positions:
            renumbered = context.renumber(torch.tensor(list(self._unreadable), device="cpu")).tolist()
            self._unreadable = dict(zip(renumbered, self._unreadable.values(), strict=True))
        outputs = next((report for report in reports if report.info), reports[0]).outputs
        self._metrics = self._metrics or self._make_metrics(outputs, compares_dropout_off=False)
        info = self._merge_infos(reports)
        common_summary = {"seconds": max(report.seconds for report in reports)}
        if self._unreadable:
            common_summary["num_unreadable"] = float(len(self._unreadable))
        results = []
        for name, spec in outputs.items():
            watched = spec.description if info.name else None  # without a Trainer, the caller chose what to score
            result = self._metrics[name].compute_result(replace(info, output_name=name, watched=watched), context)
            head_detected = result.info.head is not None and self._settings.head is None
            output_info = replace(result.info, head_detected=head_detected)
            results.append(replace(result, summary={**result.summary, **common_summary}, info=output_info))
        return join_outputs(results)

    def _merge_infos(self, reports: list[_RankReport]) -> RunInfo:
        source = self._source
        infos = [report.info for report in reports if report.info]
        is_indexed = all(report.provisional_index is None for report in reports)
        return replace(
            max(infos, key=lambda info: (len(info.sites or ()), info.masks == "per batch"), default=self._config.info),
            seed=self._settings.seed,
            indexed=is_indexed,
            num_available=len(source.data) if is_indexed else None,
            source=source.pool.fingerprint if source.pool and is_indexed else None,
            added_dropout=self._settings.add_dropout,
            fallbacks=tuple(dict.fromkeys(fallback for info in infos for fallback in info.fallbacks)),
            unreadable=tuple(sorted(self._unreadable)),
        )

    def list_warnings(self, result: UncertaintyResult) -> list[str]:
        """Return the warnings for the user, given the ``result`` of ``compute``."""
        return [*list_result_warnings(result, self._unreadable), *self._warnings.values()]


def select_rank_share(shards: Shards, ranks: Ranks, max_samples: int | None, seed: int) -> Source:
    """Return this rank's part of a random subset of ``max_samples`` samples, which depends on ``seed``."""
    if max_samples and shards.private:
        max_samples = math.ceil(max_samples / ranks.size)
    return shards.select_rank_subset(max_samples, compute_hash(seed), merge=True)


def join_outputs(results: Sequence[UncertaintyResult]) -> UncertaintyResult:
    """Return the first of ``results``, with the others as its secondary outputs."""
    return replace(results[0], secondary_outputs={result.info.output_name: result for result in results[1:]})


def _get_label_use(source: Source, role: str | None) -> LabelUse:
    if role in ("pool", "predict") or (source.pool and source.data is source.pool.unlabelled):
        return "unread"
    return "optional" if role in ("probe", "train") else "expected"


def _merge_provisional_indices(reports: list[_RankReport]) -> Tensor | None:
    """Return the indices that must be renumbered. Those of rank 0 alone, such as the nodes of one graph, are final."""
    indices = [report.provisional_index for report in reports if report.provisional_index is not None]
    if len(indices) > 1 or (indices and bool((indices[0] >= RANK_STRIDE).any())):
        return torch.cat(indices)
    return None


def _do_nothing() -> None:
    pass
