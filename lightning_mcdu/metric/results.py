"""Compute a result from the metric's state."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.functional.diagnostics import PAIRED_METRICS
from lightning_mcdu.functional.ranking import find_top_rows
from lightning_mcdu.metric.duplicates import select_distinct_rows
from lightning_mcdu.metric.state import State, concat_on_cpu, unpack_texts
from lightning_mcdu.metric.thumbnails import build_gallery
from lightning_mcdu.record import RunInfo
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.tasks.base import Columns, Summary, Task


class DistinctSamples:
    """A view of a state's samples, deduplicated and ordered by ``index``.

    Args:
        state: The state to read.
        task: The metric's task. The task that is stored in ``state`` takes precedence.
        renumber: Number the samples from 0. That is also done if any sample has no index. A tensor has the
            sorted indices to number, which may include some that the state lacks.
    """

    def __init__(self, state: State, task: Task, renumber: bool | Tensor) -> None:
        self._state = state
        self._metadata = state.read_metadata()
        self._task, self._num_outputs = state.read_layout(task)
        rows, self._tally = select_distinct_rows(state, self._metadata)
        self._is_reordered = rows is not None
        self._rows = np.arange(len(self._metadata)) if rows is None else rows  # each sample's row in the state
        self._is_indexed = bool(self._metadata["has_index"].all()) and not isinstance(renumber, Tensor) and not renumber
        self._index = self._metadata["index"][self._rows] if self._is_indexed else np.arange(len(self._rows))
        if isinstance(renumber, Tensor):
            self._index = np.searchsorted(renumber.numpy(force=True), self._metadata["index"][self._rows])

    def read_columns(self) -> Columns:
        """Return the stored columns, with ``index`` and ``passes``. Samples with non-finite scores are included."""
        columns = self._state.read_columns(self._task)
        if self._is_reordered:
            columns = _index_columns(columns, self._rows)
        passes = self._metadata["passes"][self._rows]
        return {"index": torch.from_numpy(self._index), "passes": torch.from_numpy(passes)} | columns

    def read_previews(self, index: Tensor) -> dict[int, str]:
        """Return the preview of each sample in ``index`` that has one."""
        if not self._state.preview_texts:
            return {}
        requested = index.cpu().numpy()
        requested = requested[np.isin(requested, self._index)]
        rows = self._rows[np.searchsorted(self._index, requested)]
        texts = unpack_texts(self._state.preview_texts, self._metadata["has_preview"], rows)
        return {key: text for key, text in zip(requested.tolist(), texts, strict=True) if text is not None}

    def compute_result(
        self, info: RunInfo, top_k: int, num_picks: int, with_paired_errors: bool = True
    ) -> UncertaintyResult:
        """Exclude the samples with non-finite scores, and summarise and rank the others."""
        stored = self.read_columns()
        is_finite = stored[self._task.finite_column].isfinite().numpy()
        max_passes = int(self._metadata["passes"].max(initial=0))
        info = replace(
            info,
            **self._task.get_info_fields(self._num_outputs),
            num_passes=info.num_passes or max_passes,
            num_non_finite=int((~is_finite).sum()),
            invalid_labels=tuple(
                stored["index"][stored["num_invalid"] > 0].tolist() if "num_invalid" in stored else ()
            ),
            indexed=info.indexed and self._is_indexed,
        )
        rows = self._rows[is_finite]
        if info.num_non_finite:
            stored = _index_columns(stored, is_finite)
        columns, values, tables = self._summarise_columns(stored, rows)
        if with_paired_errors and info.sites != () and any(f"dropout_off_{name}" in values for name in PAIRED_METRICS):
            errors = self._task.estimate_paired_errors(stored)
            ordered_errors = [errors.get(name, -1) for name in PAIRED_METRICS]
            tables["dropout_off_errors"] = torch.tensor(ordered_errors, dtype=torch.float64, device="cpu")
        index = columns["index"]
        score = columns[self._task.epistemic_columns[0]]

        num_ranked = max(top_k, num_picks)
        if info.sites == ():
            num_ranked = 0
            values = {name: value for name, value in values.items() if name not in self._task.epistemic_columns}
        if info.adaptive:  # scores from few passes bias a mean, and are too noisy to rank by
            values = {"passes": float(columns["passes"].double().mean().nan_to_num())}
            tables = {}
            candidates = (columns["passes"] == max_passes).nonzero()[:, 0]
            ranking = candidates[find_top_rows(score[candidates], num_ranked)]
        else:
            ranking = find_top_rows(score, num_ranked)
        excluded = {"num_non_finite": info.num_non_finite, "num_invalid_labels": len(info.invalid_labels)}
        summary = {"num_samples": float(len(index))} | values
        summary |= {name: float(count) for name, count in excluded.items() if count}

        queue_rows = ranking[:top_k]
        stored_index = torch.from_numpy(self._metadata["index"][rows[queue_rows.numpy()]])
        gallery = build_gallery(self._state.thumbnails, stored_index, score[queue_rows])
        queue, picks = index[queue_rows], index[ranking[:num_picks]]
        ids = self._read_ids(rows, index)
        return UncertaintyResult(info, columns, summary, queue, picks, ids, tables, gallery, self.read_previews(queue))

    def _summarise_columns(self, stored: Columns, rows: NDArray[np.int64]) -> tuple[Columns, Summary, Columns]:
        """Return the result's columns, summary values and tables, from ``stored``, the state's columns at ``rows``."""
        columns, values, tables = self._task.summarise(stored, self._tally, self._num_outputs)
        has_dropout_off = torch.from_numpy(self._metadata["has_dropout_off"][rows])
        if has_dropout_off.any():
            off_columns, off_values = self._task.summarise_dropout_off(stored, self._tally, self._num_outputs)
            columns |= {name: column.where(has_dropout_off, torch.nan) for name, column in off_columns.items()}
            values |= off_values if has_dropout_off.all() else {}
        # Clone, so that the result does not retain the intermediate columns that share their storage.
        columns = {"index": stored["index"]} | {name: column.clone() for name, column in columns.items()}
        columns |= {name: stored[name] for name in ("passes", "probs") if name in stored}
        return columns, values if len(rows) else {}, tables

    def _read_ids(self, rows: NDArray[np.int64], index: Tensor) -> Tensor | tuple[str, ...]:
        """Return the ids of the samples at ``rows`` of the state. A missing id defaults to the sample's ``index``."""
        ids = index
        if self._state.number_ids:
            has_id = self._metadata["has_number_id"]
            stored_ids = concat_on_cpu(self._state.number_ids)[torch.from_numpy(has_id.cumsum()[rows] - 1)]
            ids = stored_ids.where(torch.from_numpy(has_id[rows]), index)
        if not self._state.text_ids:
            return ids
        texts = unpack_texts(self._state.text_ids, self._metadata["has_text_id"], rows)
        return tuple(str(number) if text is None else text for text, number in zip(texts, ids.tolist(), strict=True))


def _index_columns(columns: Columns, rows: NDArray[np.int64] | NDArray[np.bool_]) -> Columns:
    return {name: column[torch.from_numpy(rows)] for name, column in columns.items()}
