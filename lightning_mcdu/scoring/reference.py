"""The consumer that adds ``novelty``, and ``error_prob`` or ``expected_error``, to a result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.errors import describe_error
from lightning_mcdu.functional import diagnostics
from lightning_mcdu.functional.expected_error import Estimates, apply_expected_error, fit_expected_error
from lightning_mcdu.functional.ranking import find_first_occurrences
from lightning_mcdu.functional.reference import (
    MIN_OUTCOME_COUNT,
    MIN_SAMPLE_COUNT,
    Predictions,
    apply_reference,
    fit_reference,
    select_fit_rows,
)
from lightning_mcdu.reporting.terms import get_total_variance
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.sampling.layer_embeddings import EmbeddedLayer, LayerEmbedder
from lightning_mcdu.sampling.sharded.checks import is_sharded
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, Requirements, SampleBlock
from lightning_mcdu.scoring.feature_store import FeatureStore
from lightning_mcdu.scoring.reference_holder import ModelReference, OutputReference, ReferenceHolder, compute_model_key
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks.base import Columns
from lightning_mcdu.tasks.classification import Multiclass
from lightning_mcdu.tasks.crosstab import count_outcomes

_NO_REFERENCE = "no validation set has been scored with these weights and this `temperature`"


class _AbsentScoresError(Exception):
    """Raised on all ranks together. Its message completes the sentence "`novelty` is absent because"."""


class _RankState(NamedTuple):
    model_key: int
    layers: tuple[EmbeddedLayer, ...]


class ReferenceConsumer(BatchConsumer):
    """Stores one dataset's embeddings and, in ``compute``, scores them against the reference. It raises no faults.

    Args:
        holder: Provides the reference in ``compute`` or, with ``fits_reference``, receives it.
        embedder: The embedder of earlier evaluations of this dataset, or a new one.
        fits_reference: Whether this is the validation set that the reference is fitted on.
        fitting_embedder: The embedder of that validation set, if it is part of the same evaluation.
    """

    def __init__(
        self,
        holder: ReferenceHolder,
        model: nn.Module,
        settings: Settings,
        embedder: LayerEmbedder,
        fits_reference: bool = False,
        fitting_embedder: LayerEmbedder | None = None,
    ) -> None:
        self.embedder = embedder
        embedder.error = None
        self._holder = holder
        self._model = model
        self._settings = settings
        self._fits_reference = fits_reference
        self._fitting_embedder = fitting_embedder
        self._model_key: int | None = None
        self._store: FeatureStore | None = None

    def start_embedding(self) -> LayerEmbedder | None:
        """Identify the weights at this rank's first batch. Returns ``None`` if no reference will fit them."""
        with self.embedder.catch_faults():
            self._model_key = compute_model_key(self._model, self._settings)
            if self._fitting_embedder:
                self.embedder.layers = self._fitting_embedder.layers
            elif not self._fits_reference:
                reference = self._holder.reference
                # The key of a sharded model is that of the first rank, which `compute` compares.
                is_usable = reference and (reference.model_key == self._model_key or is_sharded(self._model))
                self.embedder.layers = reference.layers if reference and is_usable else ()
                if not self.embedder.layers:
                    return None
            self._store = FeatureStore()
            self.requirements = Requirements(dropout_off=True)
            return self.embedder
        return None

    @override
    def update(self, block: SampleBlock) -> None:
        if self._store is None or not self.embedder.is_active:
            return
        with self.embedder.catch_faults():
            embeddings = [block.layer_embeddings[layer.name] for layer in self.embedder.layers]
            confidences = embeddings[0].new_zeros(len(block.index), len(block.tasks))
            for column, (name, task) in enumerate(block.tasks.items()):
                if isinstance(task, Multiclass):
                    confidences[:, column] = task.compute_probabilities(block.dropout_off[name][None])[0].amax(1)
            self._store.add(block.index, embeddings, confidences.nan_to_num())

    @override
    def compute(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        reports = context.ranks.gather((self._get_rank_state(context), self.embedder.error))
        states = [state for state, _ in reports if state]
        error = next((error for _, error in reports if error), None)
        if not error and len({state.layers for state in states}) > 1:
            error = "The ranks selected different layers."
        references = {}
        outputs = {}
        for column, (name, output) in enumerate(result.outputs.items()):
            scorer = _OutputScorer(output, column, None if context.is_duplicate else self._store, context)
            try:
                if not self._fits_reference and states:
                    references[name] = self._get_output_reference(output, states[0])
                if error:
                    raise _AbsentScoresError(f"the embeddings could not be computed ({error.rstrip('.')})")
                if self._fits_reference:
                    references[name], scores = scorer.fit_reference()
                else:
                    scores = scorer.apply_reference(references[name].tensors) if len(output) else {}
                outputs[name] = _add_scores(output, scores, references[name].absence_reason if scores else "")
            except Exception as cause:  # outside `_gather_or_raise`, all ranks compute the same from the same values
                reason = str(cause) if isinstance(cause, _AbsentScoresError) else _describe_failure(cause)
                references[name] = OutputReference(output.info.task, output.info.num_classes, {}, reason)
                outputs[name] = _add_scores(output, {}, reason)
        if self._fits_reference and states:
            is_fitted = any(reference.tensors for reference in references.values())
            self._holder.reference = ModelReference(
                states[0].model_key, states[0].layers if is_fitted else (), references
            )
        primary = outputs.pop(result.info.output_name)
        return replace(primary, secondary_outputs=outputs)

    def _get_rank_state(self, context: MergeContext) -> _RankState | None:
        if self._model_key is None or context.is_duplicate:
            return None
        return _RankState(self._model_key, self.embedder.layers)

    def _get_output_reference(self, output: UncertaintyResult, state: _RankState) -> OutputReference:
        reference = self._holder.reference
        if reference is None or reference.model_key != state.model_key:
            raise _AbsentScoresError(_NO_REFERENCE)
        candidates = reference.outputs
        # Steps may name their only output differently.
        candidate = next(iter(candidates.values())) if len(candidates) == 1 else candidates.get(output.info.output_name)
        if candidate and not candidate.tensors:
            raise _AbsentScoresError(candidate.absence_reason)
        if candidate is None or not candidate.fits_output(output.info) or reference.layers != state.layers:
            raise _AbsentScoresError("the validation set was scored on another output of the model")
        return candidate


class _OutputScorer:
    """Joins one output's merged result with this rank's stored features. All ranks must call the same method."""

    def __init__(
        self, result: UncertaintyResult, column: int, store: FeatureStore | None, context: MergeContext
    ) -> None:
        self._result = result
        self._column = column
        self._store = store
        self._context = context

    def fit_reference(self) -> tuple[OutputReference, Columns]:
        """Return the reference, and scores that are cross-fitted for the samples that it was fitted on."""
        result = self._result
        if len(result) < MIN_SAMPLE_COUNT:
            raise _AbsentScoresError(f"the validation set has {len(result)} samples, and {MIN_SAMPLE_COUNT} are needed")
        rows = select_fit_rows(result.index)
        is_fitted = torch.zeros(len(result), dtype=torch.bool).index_fill_(0, rows, True)
        chunks = self._gather_chunks(lambda: list(self._iterate_samples(is_fitted)))
        fits: list[tuple[Columns, Columns]] = []
        _gather_or_raise(self._context.ranks, lambda: fits.append(self._fit_rows(rows, chunks)))
        tensors, fit_scores = fits[0]
        scores = self.apply_reference(tensors, {"rows": rows, **fit_scores})
        reason = "" if scores.keys() == set(_list_score_names(result)) else _describe_missing_errors(result, rows)
        return OutputReference(result.info.task, result.info.num_classes, tensors, reason), scores

    def _fit_rows(self, rows: Tensor, chunks: list[Columns]) -> tuple[Columns, Columns]:
        samples = _select_from_chunks(chunks, rows)
        features = samples["features"]
        predictions = self._get_predictions(samples)
        if self._result.target is None:
            return fit_reference(features, predictions)
        target = self._result.target[rows]
        is_labelled = self._result.error[rows].isfinite()
        if predictions:
            return fit_reference(features, predictions, target.where(is_labelled, -1))
        tensors, scores = fit_reference(features)
        if _has_one_value(self._result) and is_labelled.sum() >= MIN_SAMPLE_COUNT:
            estimates = self._get_estimates(rows[is_labelled])
            error_tensors, cross_fitted = fit_expected_error(
                features[is_labelled], estimates, target[is_labelled].float()
            )
            tensors |= error_tensors
            scores["expected_error"] = apply_expected_error(tensors, features, self._get_estimates(rows))
            scores["expected_error"][is_labelled] = cross_fitted
        return tensors, scores

    def apply_reference(self, tensors: Mapping[str, Tensor], known: Columns | None = None) -> Columns:
        """Return the scores of all samples. ``known`` has some ``rows`` of the result, with their scores."""
        is_pending = torch.ones(len(self._result), dtype=torch.bool)
        if known:
            is_pending[known["rows"]] = False
        chunks = self._gather_chunks(partial(self._score_samples, tensors, is_pending)) if is_pending.any() else []
        scores = _select_from_chunks([*filter(None, [known]), *chunks], torch.arange(len(self._result)))
        return {name: values for name, values in scores.items() if name != "rows"}

    def _score_samples(self, tensors: Mapping[str, Tensor], is_selected: Tensor) -> list[Columns]:
        chunks = []
        for samples in self._iterate_samples(is_selected):
            rows, features = samples["rows"], samples["features"]
            scores = apply_reference(tensors, features, self._get_predictions(samples))
            if "regression_weights" in tensors and _has_one_value(self._result):
                scores["expected_error"] = apply_expected_error(tensors, features, self._get_estimates(rows))
            chunks.append({"rows": rows, **scores})
        return chunks

    def _gather_chunks(self, compute_chunks: Callable[[], list[Columns]]) -> list[Columns]:
        return [chunk for chunks in _gather_or_raise(self._context.ranks, compute_chunks) for chunk in chunks]

    def _iterate_samples(self, is_selected: Tensor) -> Iterator[Columns]:
        """Yield this rank's samples whose rows in the result are selected. The result omits non-finite samples."""
        result_index = self._result.index
        for chunk in self._store.iterate_chunks() if self._store else ():
            index = self._context.renumber(chunk.sample_index)
            rows = torch.searchsorted(result_index, index).clamp_max(len(result_index) - 1)
            positions = ((result_index[rows] == index) & is_selected[rows]).nonzero()[:, 0]
            confidence = chunk.confidences[:, self._column]
            columns = {"rows": rows, "features": chunk.features, "dropout_off_confidence": confidence}
            if len(positions):
                yield {name: values.index_select(0, positions) for name, values in columns.items()}

    def _get_estimates(self, rows: Tensor) -> Estimates:
        variance = get_total_variance(self._result)
        return Estimates(self._result.pred[rows].float(), variance[rows].float())

    def _get_predictions(self, samples: Columns) -> Predictions | None:
        if not _has_one_class(self._result):
            return None
        rows = samples["rows"]
        confidences = torch.stack([self._result.confidence[rows].float(), samples["dropout_off_confidence"]], 1)
        return Predictions(self._result.pred[rows], confidences)


def _gather_or_raise[T](ranks: Ranks, compute: Callable[[], T]) -> list[T]:
    """Return each rank's ``compute()``, or raise on all ranks if it fails on any."""
    values = []
    error = None
    try:
        values.append(compute())
    except Exception as cause:
        error = _describe_failure(cause)
    reports = ranks.gather((values, error))
    if error := next((error for _, error in reports if error), None):
        raise _AbsentScoresError(error)
    return [values[0] for values, _ in reports]


def _describe_failure(error: Exception) -> str:
    return f"its computation failed ({describe_error(error).rstrip('.')})"


def _select_from_chunks(chunks: list[Columns], rows: Tensor) -> Columns:
    """Return the first occurrence of each of ``rows``. Ranks and adaptive stages can repeat a sample."""
    joined = {name: torch.cat([chunk[name] for chunk in chunks]) for name in (chunks[0] if chunks else ())}
    if not chunks or len(first_positions := find_first_occurrences(joined["rows"])) != len(rows):
        raise _AbsentScoresError("some samples have no embeddings")
    positions = first_positions[torch.searchsorted(joined["rows"][first_positions], rows)]
    return {name: values.index_select(0, positions) for name, values in joined.items()}


def _has_one_class(result: UncertaintyResult) -> bool:
    return result.info.task in ("multiclass", "binary")


def _has_one_value(result: UncertaintyResult) -> bool:
    return result.info.task == "regression" and "pred" in result.columns


def _list_score_names(result: UncertaintyResult) -> list[str]:
    if _has_one_class(result):
        return ["novelty", "error_prob"]
    return ["novelty", "expected_error"] if _has_one_value(result) else ["novelty"]


def _describe_missing_errors(result: UncertaintyResult, rows: Tensor) -> str:
    if "error" not in result.columns:
        return "the validation set has no labels"
    errors = result.error[rows]
    if not _has_one_class(result):
        return f"{int(errors.isfinite().sum())} validation samples have labels, and {MIN_SAMPLE_COUNT} are needed"
    return (
        f"the {len(rows):,} validation samples that it is fitted on have {int((errors > 0).sum()):,} wrong and "
        f"{int((errors == 0).sum()):,} correct predictions, and {MIN_OUTCOME_COUNT} of each are needed"
    )


def _add_scores(result: UncertaintyResult, scores: Columns, absence_reason: str) -> UncertaintyResult:
    absent_names = [name for name in _list_score_names(result) if name not in scores and absence_reason]
    sentences = tuple(f"`{name}` is absent because {absence_reason}." for name in absent_names)
    summary = dict(result.summary)
    if "error_prob" in scores and "error" in result.columns and not result.info.adaptive:
        is_labelled = ~result.error.isnan()
        outcomes = count_outcomes(scores["error_prob"][is_labelled], result.error[is_labelled] == 0)
        if outcomes.sum(0).all():
            summary["error_prob_auroc"] = float(diagnostics.compute_error_auroc(outcomes))
        if outcomes.sum() > 1:
            summary["error_prob_aurc"] = float(diagnostics.compute_aurc(outcomes))
    info = replace(result.info, absent_scores=sentences)
    return replace(result, columns={**result.columns, **scores}, summary=summary, info=info)
