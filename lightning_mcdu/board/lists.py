"""The ranked lists of samples: the queue, the picks, likely errors, novel samples and suspected labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.series import Series
from lightning_mcdu.board.storage import Array
from lightning_mcdu.board.suspects import get_loss_column, score_suspects
from lightning_mcdu.reporting.terms import get_task_terms

_MAX_INT32 = 2**31 - 1


class Ranking(NamedTuple):
    """``rows`` of an export, best first, and the score ``[samples]`` that is shown with each."""

    rows: Array
    score_name: str | None = None
    scores: Array | None = None


class SampleList(NamedTuple):
    """A list's texts, and the function that computes it."""

    title: str
    description: str
    rank: Callable[[], Ranking]


def sort_rows(values: Array, descending: bool = True) -> Array:
    """Return the rows in the order of ``values``, with NaN last and ties in ascending order.

    Values are compared as float32. Sorting integers that hold a value and its row is much faster than a stable
    ``argsort``.

    Example:
        >>> sort_rows(np.array([0.0, np.nan, -np.inf, 2.0, -0.0, -1.0])).tolist()
        [3, 0, 4, 5, 2, 1]
    """
    signed = values.astype(np.float32) * (-1 if descending else 1) + 0.0  # the sum turns -0.0 into 0.0
    bits = signed.view(np.int32)
    keys = np.where(bits < 0, bits ^ _MAX_INT32, bits).astype(np.int64)
    keys[np.isnan(signed)] = _MAX_INT32
    rows: Array = np.sort(keys << 32 | np.arange(len(keys))) & _MAX_INT32
    return rows


def rank_by_scores(name: str, scores: Array) -> Ranking:
    """Rank the rows whose score is not NaN, highest first."""
    return Ranking(sort_rows(scores)[: np.count_nonzero(~np.isnan(scores))], name, scores)


def get_default_score(export: ExportView) -> str | None:
    """Return the epistemic score or, for a model without stochastic layers, the total uncertainty if it has one."""
    total, _, epistemic = get_task_terms(export).parts
    return next((name for name in (epistemic, total) if name in export.score_names), None)


def find_lists(series: Series, export: ExportView) -> dict[str, SampleList]:
    """Return the lists that ``export`` has the data for, by key."""
    lists = {}
    name = get_default_score(export)

    def rank_by_column(column: str) -> Ranking:
        return rank_by_scores(column, export.read_array(column))

    def add_default_score(rows: Array) -> Ranking:
        return Ranking(rows, name, export.read_array(name) if name else None)

    if name and export.stochastic:
        description = f"Highest {get_task_terms(export).epistemic_name} first: where the passes disagree most."
        lists["queue"] = SampleList("Queue", description, lambda: add_default_score(_rank_queue(export, name)))
    picks = export.read_array("picks")
    if len(picks) and (export.info.role == "pool" or export.info.acquisition):
        description = "The samples to label next, best first."
        lists["picks"] = SampleList("Picks", description, lambda: add_default_score(_find_scored_rows(export, picks)))
    if "error_prob" in export.columns:
        description = "The predictions that are most likely to be wrong."
        lists["errors"] = SampleList("Likely errors", description, lambda: rank_by_column("error_prob"))
    if "novelty" in export.columns:
        description = "The samples that are least like the validation data."
        lists["novel"] = SampleList("Novel samples", description, lambda: rank_by_column("novelty"))
    if get_loss_column(export) in export.columns:
        description = "The labels that the model has contradicted most, up to this validation."
        lists["suspects"] = SampleList(
            "Suspected labels", description, lambda: rank_by_scores("suspicion", score_suspects(series, export))
        )
    lists["all"] = SampleList(
        "All", "Every sample, in the order of the dataset.", lambda: add_default_score(np.arange(export.sample_count))
    )
    return lists


def _find_scored_rows(export: ExportView, index: Array) -> Array:
    rows = export.find_rows(index)
    return rows[rows >= 0]


def _rank_queue(export: ExportView, score_name: str) -> Array:
    """Return the stored queue, and then the other rows. Scores from more adaptive passes precede the rest."""
    queue = _find_scored_rows(export, export.read_array("queue"))
    rows = sort_rows(export.read_array(score_name))
    if export.info.adaptive:
        rows = rows[sort_rows(export.read_array("passes")[rows])]
    return np.concatenate([queue, rows[~np.isin(rows, queue, kind="table")]])


def find_leading_samples(series: Series, export: ExportView, count: int) -> set[int]:
    """Return the ``index`` of all picks and of the first ``count`` samples of each other list, for all outputs."""
    leading: set[int] = set()
    for output in map(export.select_output, export.output_names):
        index = output.read_array("index")
        for key, sample_list in find_lists(series, output).items():
            leading.update(index[sample_list.rank().rows[: None if key == "picks" else count]].tolist())
    return leading
