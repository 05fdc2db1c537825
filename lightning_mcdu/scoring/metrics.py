"""The consumer that reduces the passes of one output to its result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast, override

import torch
from torch import Tensor

from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.metric.batch import PendingBatch
from lightning_mcdu.metric.thumbnails import letterbox_images
from lightning_mcdu.record import RunInfo
from lightning_mcdu.reporting.maps import MapStore
from lightning_mcdu.reporting.rankings import find_rankings
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, Requirements, SampleBlock
from lightning_mcdu.scoring.detection.collector import BoxCollector
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks import TaskName
from lightning_mcdu.tasks.base import Columns, Task
from lightning_mcdu.tasks.classification import AutoTask
from lightning_mcdu.tasks.detection import Detection


def make_metric(task: Task, **options: Any) -> MCDropoutUncertainty:
    """Build a metric for ``task`` that does not synchronise ranks. ``options`` are further keywords of the metric."""
    return MCDropoutUncertainty(
        None if isinstance(task, AutoTask) else cast(TaskName, task.name),
        task.head,
        task.temperature,
        reduction=task.reduction,
        ignore_index=task.ignore_index,
        class_names=task.class_names,
        sync_on_compute=False,
        **options,
    )


class MetricConsumer(BatchConsumer):
    """Streams the passes of the output ``name`` into an ``MCDropoutUncertainty``.

    Args:
        maps: Where to write the full-size maps, if they are kept.
        compares_dropout_off: Whether the result also describes the prediction without noise.
        is_for_sheet: Whether to keep what a labelling sheet needs: whole previews, and multilabel probabilities.
    """

    def __init__(
        self,
        name: str,
        task: Task,
        settings: Settings,
        device: torch.device,
        maps: MapStore | None,
        compares_dropout_off: bool,
        is_for_sheet: bool = False,
    ) -> None:
        self.requirements = Requirements(dropout_off=compares_dropout_off)
        self.task = task
        self._name = name
        self._maps = maps
        self._metric = make_metric(
            task,
            top_k=settings.top_k,
            num_picks=settings.pick_count,
            keep_predictions=settings.keep_predictions or (is_for_sheet and task.name == "multilabel"),
            validate_args=False,
        ).to(device)
        self._metric.truncates_previews = not is_for_sheet
        self._metric.map_writer = None if self._maps is None else self._maps.write
        self._box_collector = BoxCollector() if isinstance(task, Detection) else None
        self._open_block: SampleBlock | None = None
        self._pending: PendingBatch | None = None

    @override
    def add_chunk(self, block: SampleBlock, chunk: Mapping[str, Tensor]) -> None:
        name = self._name
        if self._pending and block is self._open_block:
            self._pending.add_chunk(chunk[name])
            return
        self._open_block = block
        images = block.images
        if self._box_collector and images is not None:
            images = letterbox_images(images)
        self._pending = self._metric.begin_batch(
            chunk[name],
            block.targets.get(name),
            block.index,
            block.padding_masks.get(name),
            dropout_off=block.dropout_off[name] if self.requirements.dropout_off else None,
            ids=block.ids,
            images=images,
            previews=block.previews,
        )

    @override
    def update(self, block: SampleBlock) -> None:
        if self._pending:
            scored = self._pending.finish()
            self._metric.update(scored)
            if self._box_collector:
                self._box_collector.add(block, int(scored.metadata["passes"][0]), scored.scores.boxes)
        self._open_block = self._pending = None

    def raise_faults(self, include_labels: bool) -> None:
        """Raise for invalid outputs so far and, with ``include_labels``, for labels out of range."""
        self._metric.raise_faults(labels=include_labels)

    def get_local_columns(self) -> Columns:
        """Return the per-sample columns of this rank, with ``index`` and ``passes``."""
        return self._metric.get_local_columns()

    def compute_result(self, info: RunInfo, context: MergeContext) -> UncertaintyResult:
        """Merge the ranks into the result of this output. All ranks must call this."""
        if context.is_duplicate:
            self._metric.reset()
        self._metric.sync_on_compute = context.ranks.size > 1
        provisional_index = context.provisional_index
        result = self._metric.result(info, renumber=False if provisional_index is None else provisional_index)
        if self._box_collector:
            result = self._box_collector.add_to_result(result, context)
        if self._maps is None:
            return result
        if context.ranks.rank == 0 and provisional_index is not None:
            self._maps.renumber(provisional_index, context.renumber(provisional_index))
        if context.ranks.rank == 0 and result.info.num_non_finite:
            self._maps.renumber(result.index, result.index)  # removes the maps of the samples that were left out
        return replace(result, maps=self._maps)

    def add_pick_previews(self, result: UncertaintyResult) -> UncertaintyResult:
        """Return ``result`` with previews for its picks and rankings, besides its queue. All ranks must call this."""
        index = torch.cat([result.picks, *(ranking.samples for ranking in find_rankings(result))])
        if not self._metric.sync_on_compute and index.equal(result.queue):
            return result
        return replace(result, previews={**result.previews, **self._metric.get_previews(index)})
