"""Add one scored batch to the metric's state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.metric.duplicates import Duplicates, add_tallies
from lightning_mcdu.metric.state import SampleMetadata, State, pack_bytes, pack_layout, pack_rows
from lightning_mcdu.metric.thumbnails import add_thumbnails, drop_stale_thumbnails
from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.scorer import BatchScores


@dataclass(frozen=True)
class ScoredBatch:
    """A batch that is scored and validated, but not yet part of a state."""

    task: Task
    metadata: SampleMetadata
    scores: BatchScores
    text_entries: State  # holds only the ids and previews
    images: Tensor | None
    duplicates: Duplicates | None  # None if neither tallies nor thumbnails need them

    @property
    def index(self) -> Tensor:
        """The index of each sample, on the CPU."""
        return torch.from_numpy(self.metadata["index"].copy())

    def to_state(self) -> State:
        """Return a state that holds only this batch, including the samples that earlier batches had."""
        layout = [pack_layout(self.task, self.scores.num_outputs)]
        if self.scores.tally is None or self.duplicates is None:
            return replace(self._pack_entries(in_tally=False), layout=layout)
        is_first = self.duplicates.is_first
        counts = self.scores.tally[: self.duplicates.num_new_tallies + 1].sum(0, keepdim=True)
        tallies = [torch.from_numpy(is_first.sum(keepdims=True)), counts]
        return replace(self._pack_entries(in_tally=is_first), layout=layout, tallies=tallies)

    def add_to_state(self, state: State, top_k: int) -> None:
        """Update the lists of ``state`` in place, after all steps that could run out of memory."""
        thumbnails = self._merge_thumbnails(state.thumbnails, top_k)
        if self.scores.tally is None or self.duplicates is None or not self.duplicates.num_new_tallies:
            state.append(self._pack_entries(in_tally=False))
        else:
            tallies = add_tallies(state.tallies, self.scores.tally, self.duplicates)
            state.append(self._pack_entries(self.duplicates.is_new))
            state.tallies[:] = tallies
        state.thumbnails[:] = thumbnails
        if not state.layout:
            state.layout.append(pack_layout(self.task, self.scores.num_outputs))

    def _pack_entries(self, in_tally: NDArray[np.bool_] | bool) -> State:
        """Return a state with only the per-sample entries of this batch."""
        self.metadata["in_tally"] = in_tally
        columns = self.scores.columns
        return replace(
            self.text_entries,
            samples=[pack_bytes(self.metadata.tobytes())],
            rows=[pack_rows(self.task, columns)],
            probs=[columns["probs"].view(torch.int32)] if "probs" in columns else [],
        )

    def _merge_thumbnails(self, thumbnails: list[Tensor], top_k: int) -> list[Tensor]:
        maps = self.task.get_image_maps(self.scores.maps)
        if not top_k or self.duplicates is None or (not maps and self.images is None):
            return thumbnails
        num_passes = int(self.metadata["passes"][0])
        score = self.scores.columns[self.task.epistemic_columns[0]].float().nan_to_num(-torch.inf, -torch.inf)
        is_counted = self.duplicates.is_first & (self.duplicates.previous_passes < num_passes)
        if not is_counted.all():
            score = score.where(to_device(torch.from_numpy(is_counted), score.device), -torch.inf)
        if self.duplicates.previous_passes[is_counted].any():
            thumbnails = drop_stale_thumbnails(thumbnails, num_passes)
        index = to_device(self.index, score.device)
        return add_thumbnails(thumbnails, top_k, num_passes, index, score, self.images, maps)


class PendingBatch(NamedTuple):
    """A batch that accepts further chunks of passes. See ``MCDropoutUncertainty.begin_batch``."""

    add_chunk: Callable[[Tensor], None]
    finish: Callable[[], ScoredBatch]
