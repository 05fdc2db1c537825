"""Compare the samples of an export with those of a baseline: another validation or run."""

from functools import cached_property, partial

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.lists import Ranking, SampleList, get_default_score, sort_rows
from lightning_mcdu.board.matching import match_rows, take_matched
from lightning_mcdu.board.storage import Array
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.reporting.terms import get_task_terms


class Comparison:
    """The changes from ``baseline`` to ``export``.

    Attributes:
        baseline_rows: For each row of ``export``, its row in ``baseline`` or -1.
        score_names: The measures of uncertainty that both exports have, the default one first.
    """

    def __init__(self, export: ExportView, baseline: ExportView) -> None:
        if export.info.task != baseline.info.task:
            raise MCDropoutError(f"A {export.info.task} result cannot be compared with a {baseline.info.task} one.")
        self.export = export
        self.baseline = baseline
        self.baseline_rows = match_rows(export, baseline)
        candidates = dict.fromkeys([get_default_score(export), *get_task_terms(export).parts, "novelty", "error_prob"])
        self.score_names = [name for name in candidates if name in export.score_names and name in baseline.score_names]

    def compute_change(self, name: str) -> Array:
        """Return the column ``name`` less its baseline, ``[samples]``. It is NaN for unmatched samples."""
        change: Array = self.export.read_array(name) - take_matched(self.baseline.read_array(name), self.baseline_rows)
        return change

    @cached_property
    def _error_change(self) -> Array | None:
        return self.compute_change("error") if "error" in {*self.export.columns} & {*self.baseline.columns} else None

    def find_lists(self, score_name: str | None) -> dict[str, tuple[SampleList, int]]:
        """Return each list of changed samples and its length, by key. ``score_name`` measures uncertainty."""
        if not self.score_names:
            name = "error"
        else:
            name = score_name if score_name in self.score_names else self.score_names[0]
        lists = {}

        def add_list(key: str, title: str, description: str, mask: Array, column: str, sign: int) -> None:
            rank = partial(self._rank_changes, mask, column, sign)
            lists[key] = SampleList(title, description, rank), int(np.count_nonzero(mask))

        if self.score_names:
            change = self.compute_change(name)
            add_list("rose", "More uncertain", "The largest rise first.", change > 0, name, 1)
            add_list("fell", "Less uncertain", "The largest fall first.", change < 0, name, -1)
        if (errors := self._error_change) is None:
            return lists
        if get_task_terms(self.export).has_classes and "pred" in self.export.columns:
            add_list("worse", "Became wrong", "Right in the baseline, and wrong here.", errors > 0, name, 1)
            add_list("better", "Became right", "Wrong in the baseline, and right here.", errors < 0, name, -1)
        else:
            add_list("worse", "Larger error", "The largest rise first.", errors > 0, "error", 1)
            add_list("better", "Smaller error", "The largest fall first.", errors < 0, "error", -1)
        return lists

    def _rank_changes(self, mask: Array, name: str, sign: int) -> Ranking:
        rows = np.flatnonzero(mask)
        return Ranking(rows[sort_rows(sign * self.compute_change(name)[rows])], name, self.export.read_array(name))
