"""The torchmetrics metric."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.errors import MCDropoutError, check_count
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.metric import inputs
from lightning_mcdu.metric.batch import PendingBatch, ScoredBatch
from lightning_mcdu.metric.duplicates import DuplicateFinder
from lightning_mcdu.metric.migration import extend_tallies, migrate_v1_state
from lightning_mcdu.metric.results import DistinctSamples
from lightning_mcdu.metric.state import STATE_NAMES, State, gather_states, merge_states, pack_bytes
from lightning_mcdu.record import RunInfo
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.sampling.torchscript import exclude_from_scripting
from lightning_mcdu.tasks import TaskName, get_task_type
from lightning_mcdu.tasks.base import ClassNames, Columns, Reduction
from lightning_mcdu.tasks.scorer import Faults, ScorerInputs, merge_faults

MapWriter = Callable[[Tensor, Mapping[str, Tensor]], None]


class MCDropoutUncertainty(Metric):
    """Computes uncertainty scores from stochastic passes. Stores a few numbers per sample, and never the passes.

    The state takes under 100 bytes for each sample, besides ids, previews and ``probs``. If the passes do not fit in
    memory, give :meth:`update` an iterator of chunks. Its running sums then take 10 bytes for each class of each
    element, and 8 for each element.

    In a LightningModule, call ``self.log_dict(metric.compute())`` and ``metric.reset()`` at the end of the epoch.
    Lightning cannot log the metric object itself, because it has several values. A ``MetricCollection`` of these
    metrics works the same way, but its ``plot`` fails, and it cannot include metrics that take ``[batch, ...]``.

    A repeated ``index`` counts once. In tasks with many elements, ranks may share only their last eight samples, as a
    distributed sampler's padding does, or all of them. Otherwise the binned diagnostics are omitted, with a warning.

    Args:
        task: ``None`` reads ``[passes, batch, classes]`` as multiclass and ``[passes, batch]`` as binary.
        head: Whether ``preds`` holds ``"logits"``, ``"probs"`` or ``"log_probs"``. Contradicting values raise.
        temperature: Logits become ``softmax(z / T)``; probabilities become ``p ** (1 / T)``, renormalised.
        reduction: How the scores of a sample's labels, pixels or tokens are reduced to one.
        top_k: The length of the result's queue.
        num_picks: The length of the result's picks; ``None`` for ``top_k``.
        ignore_index: The target value that marks a missing label.
        class_names: The name of each class, for the report.
        keep_predictions: Store the mean probabilities as the column ``probs``, for tasks without pixels or tokens.
        validate_args: With ``False``, ``update`` never synchronises with the device. An out-of-range label then counts
            as missing and is listed in the result, and other invalid values raise only in ``raise_faults``.
        map_writer: For tasks with pixels or tokens, ``update`` calls it with each batch's ``index`` and its full-size
            ``pred``, ``aleatoric`` and ``epistemic`` maps, each ``[batch, ...]``.
        kwargs: See :class:`torchmetrics.Metric`.

    Raises:
        MCDropoutError: If an argument is invalid.

    Example:
        >>> metric = MCDropoutUncertainty()
        >>> metric.update(torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]))  # two passes that disagree on one sample
        >>> metric.compute()["bald"]
        tensor(0.6931)
    """

    is_differentiable = False
    full_state_update = False
    truncates_previews = True

    settings: Tensor

    def __init__(
        self,
        task: TaskName | None = None,
        head: Head = "probs",
        temperature: float = 1.0,
        *,
        reduction: Reduction = "mean",
        top_k: int = 10,
        num_picks: int | None = None,
        ignore_index: int = -100,
        class_names: ClassNames | None = None,
        keep_predictions: bool = False,
        validate_args: bool = True,
        map_writer: MapWriter | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.task = get_task_type(task)(head, temperature, reduction, ignore_index, class_names)
        self.top_k = check_count("top_k", top_k, 0)
        self.num_picks = self.top_k if num_picks is None else check_count("num_picks", num_picks, 0)
        self.keep_predictions = keep_predictions
        self.validate_args = validate_args
        self.map_writer = map_writer
        # A MetricCollection merges metrics whose states are close after one batch. This hash prevents a wrong merge.
        settings = repr((task, head, float(temperature), reduction, ignore_index, bool(keep_predictions))).encode()
        self.add_state("settings", pack_bytes(hashlib.sha256(settings).digest()[:8]), dist_reduce_fx="max")
        for name in STATE_NAMES:
            self.add_state(name, [], dist_reduce_fx="cat")
        self._clear_local_state()

    def _clear_local_state(self) -> None:
        """Reset the attributes that are neither synchronised nor saved."""
        self._duplicate_finder = DuplicateFinder()
        self._faults: Faults = {}
        self._label_faults: Faults = {}
        self._renumber: bool | Tensor = False

    def _get_state(self) -> State:
        return State(*(getattr(self, name) for name in STATE_NAMES))

    def _set_state(self, state: State) -> None:
        for name, chunks in vars(state).items():
            setattr(self, name, chunks)

    @override
    def update(
        self,
        preds: Any,
        target: Tensor | None = None,
        index: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        dropout_off: Any = None,
        ids: Tensor | Sequence[str] | None = None,
        images: Tensor | None = None,
        previews: Sequence[str] | None = None,
    ) -> None:
        """Score one batch. If that raises, the state is unchanged.

        Args:
            preds: ``[passes, batch, ...]``. For regression also a ``(mean, variance)`` pair of those, or a ``Normal``.
                Alternatively, an iterator of chunks ``[some passes, batch, ...]``, each in the form that
                ``task.extract_prediction`` returns.
            target: ``[batch, ...]``.
            index: Each sample's index in its dataset; a duplicate counts once. ``None``: in order of arrival.
                It is read on the CPU, so pass it there to avoid a device synchronisation.
            attention_mask: For tokens, 0 at padding.
            dropout_off: The prediction without dropout, ``[batch, ...]``, in the same form as ``preds``.
            ids: An integer or a string that identifies each sample.
            images: ``[batch, channels, (depth,) height, width]``, for the result's gallery.
            previews: A text for each sample, of which 200 characters are stored.

        Raises:
            MCDropoutError: If a shape does not fit the task or earlier batches or, with ``validate_args``, if a value
                is invalid.
        """
        if not isinstance(preds, ScoredBatch):
            preds = self._score_batch(
                preds, target, index, attention_mask, dropout_off=dropout_off, ids=ids, images=images, previews=previews
            )
        if preds is None:
            return
        if self.map_writer is not None and preds.scores.maps:
            self.map_writer(preds.index, preds.scores.maps)
        preds.add_to_state(self._get_state(), self.top_k)
        if not self.validate_args:
            merge_faults(self._faults, preds.scores.faults)
            merge_faults(self._label_faults, preds.scores.label_faults)

    @exclude_from_scripting
    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state.

        Args:
            args: The positional arguments of :meth:`update`.
            kwargs: Its keyword arguments.

        Returns:
            The summary of this batch alone, as scalar tensors.

        Raises:
            MCDropoutError: As :meth:`update` does.
        """
        # torchmetrics' implementation loses the state if a batch raises, and copies the whole state for each batch.
        with torch.no_grad():
            batch = self._score_batch(*args, **kwargs)
        batch_state = batch.to_state() if batch else State()
        if batch:
            # Create new lists, since a MetricCollection's members share theirs.
            self._set_state(merge_states([self._get_state()]))
            self.update(batch)
        if self.dist_sync_on_step and self.distributed_available_fn():
            batch_state = self._gather_state(batch_state, self.dist_sync_fn or gather_all_tensors, self.process_group)
        self._forward_cache: Any = self._compute_summary(batch_state)
        return self._forward_cache

    def _score_batch(self, preds: Any, *args: Any, dropout_off: Any = None, **kwargs: Any) -> ScoredBatch | None:
        """Validate and score the arguments of ``update``. Return ``None`` for an empty batch."""
        if not isinstance(preds, Iterator):
            dropout_off = None if dropout_off is None else self.task.extract_prediction(dropout_off)
            batch = self.begin_batch(
                self.task.extract_prediction(preds), *args, dropout_off=dropout_off, is_last=True, **kwargs
            )
            return batch.finish() if batch else None
        batch = self.begin_batch(next(preds, []), *args, dropout_off=dropout_off, **kwargs)
        if batch is None:
            return None
        for chunk in preds:
            batch.add_chunk(chunk)
            del chunk  # free it before the next one is computed
        return batch.finish()

    def begin_batch(
        self,
        chunk: Any,
        target: Any = None,
        index: Any = None,
        attention_mask: Any = None,
        *,
        dropout_off: Any = None,
        ids: Any = None,
        images: Any = None,
        previews: Any = None,
        is_last: bool = False,
    ) -> PendingBatch | None:
        """Start a batch whose chunks of passes the caller pushes, so that several metrics can share one stream.

        Args:
            chunk: The first passes, ``[some passes, batch, ...]``. It and ``dropout_off`` are in the form that
                ``task.extract_prediction`` returns. The other per-sample arguments are those of ``update``.
            is_last: Whether ``chunk`` holds all passes.

        Returns:
            The batch, or ``None`` if it has no samples. Call its ``add_chunk``, then ``update(batch.finish())``.

        Raises:
            MCDropoutError: If a shape does not fit the task or earlier batches.
        """
        state = self._get_state()
        outputs = inputs.read_passes(chunk)
        metadata = inputs.create_metadata(outputs.shape[1], index, state)
        target = inputs.read_per_sample("target", target, outputs)
        dropout_off = inputs.read_dropout_off(dropout_off, outputs)
        images = inputs.read_images(images, outputs)
        if not len(metadata):
            return None
        text_entries = inputs.pack_ids_and_previews(metadata, ids, previews, self.truncates_previews)
        duplicates = tally_indices = None
        num_tallies = 1
        needs_tally = self.task.needs_tally(outputs)
        if needs_tally or images is not None:
            duplicates = self._duplicate_finder.find_duplicates(state, metadata, self.sync_on_compute)
            if needs_tally and target is not None and duplicates.tally_indices.any():
                num_tallies = int(duplicates.tally_indices.max()) + 1
                tally_indices = to_device(torch.from_numpy(duplicates.tally_indices), outputs.device)
        scorer_inputs = ScorerInputs(
            target,
            None if attention_mask is None else inputs.to_plain_tensor(attention_mask, outputs.device),
            dropout_off,
            tally_indices,
            num_tallies,
            strict_mask=self.validate_args,
            keep_probs=self.keep_predictions,
            keep_maps=self.map_writer is not None,
            keep_image_maps=self.top_k > 0,
        )

        scorer = self.task.create_scorer(outputs, scorer_inputs)
        inputs.check_num_outputs(scorer.num_outputs, state.read_layout(self.task)[1])
        scorer.add(outputs, is_last)

        def finish() -> ScoredBatch:
            scores = scorer.finish()
            if self.validate_args:
                _raise_first_fault(scores.label_faults | scores.faults)
            metadata["passes"] = scorer.num_passes
            metadata["has_dropout_off"] = dropout_off is not None
            return ScoredBatch(self.task, metadata, scores, text_entries, images, duplicates)

        return PendingBatch(lambda chunk: scorer.add(inputs.read_passes(chunk)), finish)

    def raise_faults(self, labels: bool = False) -> None:
        """Run this rank's checks that ``validate_args=False`` deferred. This synchronises with the device.

        Args:
            labels: Also raise for an out-of-range label.

        Raises:
            MCDropoutError: If a batch since the last ``reset`` had an invalid value.
        """
        _raise_first_fault(self._label_faults | self._faults if labels else self._faults)

    @override
    def compute(self) -> dict[str, Tensor]:
        """Summarise the samples of all ranks.

        Returns:
            The result's ``summary``, as scalar tensors.
        """
        return self._compute_summary(self._get_state())

    def _compute_summary(self, state: State) -> dict[str, Tensor]:
        samples = DistinctSamples(state, self.task, renumber=False)
        summary = samples.compute_result(RunInfo(), 0, 0, with_paired_errors=False).summary
        values = torch.tensor(list(summary.values()), dtype=torch.float32, device=self.device)
        return dict(zip(summary, values, strict=True))

    def result(self, info: RunInfo | None = None, *, renumber: bool | Tensor = False) -> UncertaintyResult:
        """Compute the scores of every sample. Like ``compute``, this must be called on all ranks.

        Args:
            info: How the passes were made. The fields that follow from the task and the scores are overwritten.
            renumber: Number the samples from 0, because their indices only define an order. A tensor has the
                sorted indices to number, so that a sample that was left out keeps its number.

        Returns:
            The per-sample scores, the summary and the rankings, on the CPU.

        Raises:
            MCDropoutError: If the ranks scored different tasks or numbers of classes.
        """
        self._renumber = renumber
        return self._gather_samples().compute_result(info or RunInfo(), self.top_k, self.num_picks)

    def get_previews(self, index: Tensor) -> dict[int, str]:
        """Look up the previews of samples. This must be called on all ranks.

        Args:
            index: The samples, numbered as in the latest ``result``.

        Returns:
            The preview of each of them that has one, by ``index``.
        """
        return self._gather_samples().read_previews(index)

    def get_local_columns(self) -> Columns:
        """Read this rank's stored scores, without communicating with other ranks.

        Returns:
            The task's columns, ``index`` and ``passes``, with one row per distinct sample, non-finite ones included.
        """
        return DistinctSamples(replace(self._get_state(), tallies=[]), self.task, renumber=False).read_columns()

    def _gather_samples(self) -> DistinctSamples:
        with self.sync_context(self.dist_sync_fn, self.process_group, should_sync=self.sync_on_compute):
            state = self._get_state()
        return DistinctSamples(state, self.task, self._renumber)

    @override
    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        # torchmetrics gathers each state by itself, and for an empty one sends float32, which corrupts the others.
        self._set_state(self._gather_state(self._get_state(), dist_sync_fn, process_group or self.process_group))

    def _gather_state(self, state: State, dist_sync_fn: Callable[..., Any], process_group: Any) -> State:
        return gather_states(state, lambda data: dist_sync_fn(data.to(self.device), group=process_group))

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the samples of another metric.

        Args:
            incoming_state: An ``MCDropoutUncertainty``, or its ``metric_state``.

        Raises:
            MCDropoutError: If it has another type, other settings or another number of classes.
        """
        incoming: Any = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        if not isinstance(incoming, Mapping) or not {"settings", *STATE_NAMES} <= incoming.keys():
            raise MCDropoutError(f"Expected an MCDropoutUncertainty or its state; got {type(incoming_state).__name__}.")
        if incoming["settings"].tolist() != self.settings.tolist():
            raise MCDropoutError(
                "Only metrics with the same `task`, `head`, `temperature`, `reduction`, `ignore_index` and "
                "`keep_predictions` can be merged."
            )
        incoming_samples = extend_tallies(State(*(incoming[name] for name in STATE_NAMES)), self.task)
        merged = merge_states([incoming_samples, self._get_state()])
        merged.read_layout(self.task)  # raises for another number of classes
        self._set_state(merged)
        self._computed = None
        self._update_count += bool(incoming["rows"])

    @override
    def reset(self) -> None:
        super().reset()
        self._clear_local_state()

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}width" in state_dict:  # saved by version 0.1
            rows, tallies, width, _ = (state_dict.pop(prefix + key) for key in ("rows", "tallies", "width", "settings"))
            self._set_state(migrate_v1_state(self.task, rows, tallies, int(width)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._set_state(extend_tallies(self._get_state(), self.task))

    @override
    def set_dtype(self, dst_type: str | torch.dtype) -> MCDropoutUncertainty:
        """Do nothing: the state holds bits, which a cast would destroy."""
        return self

    @override
    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot summaries as any torchmetrics metric does. ``result().plot()`` draws the per-sample charts.

        Args:
            val: What ``compute`` or ``forward`` returned, or a list of those. ``None``: the current summary, without
                its counts, which would dominate the axis.
            ax: The matplotlib axes to draw in.

        Returns:
            The figure and its axes.
        """
        if val is None:
            val = {name: value for name, value in self.compute().items() if not name.startswith("num_")}
        return self._plot(val, ax)


def _raise_first_fault(faults: Faults) -> None:
    for message, applies in faults.items():
        if applies:
            raise MCDropoutError(message)
