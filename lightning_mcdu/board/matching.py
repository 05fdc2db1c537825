"""Find the samples of one export in another one."""

import numpy as np

from lightning_mcdu.board.exports import ExportView, find_sorted_rows
from lightning_mcdu.board.storage import Array
from lightning_mcdu.board.texts import TextColumn


def have_shared_index(first: ExportView, second: ExportView) -> bool:
    """Return whether an ``index`` is known to denote the same sample in both exports."""
    if not (first.info.indexed and second.info.indexed):
        return False
    if first.info.source or second.info.source:
        return first.info.source == second.info.source
    is_same_fit = first.info.fit_started is not None and first.info.fit_started == second.info.fit_started
    return is_same_fit and first.info.name == second.info.name and first.info.num_available == second.info.num_available


def match_rows(export: ExportView, other: ExportView) -> Array:
    """Return, for each row of ``export``, its row in ``other``. It is -1 if the id is absent or ambiguous."""
    if export.has_same_ids(other):
        return np.arange(export.sample_count)
    ids = export.read_ids()
    if isinstance(ids, TextColumn) and have_shared_index(export, other):  # faster than hashing the ids
        return other.find_rows(export.read_array("index"))
    other_ids = other.read_ids()
    if isinstance(ids, TextColumn) and isinstance(other_ids, TextColumn):
        ids = np.fromiter(map(hash, ids), np.int64, len(ids))
        other_ids = np.fromiter(map(hash, other_ids), np.int64, len(other_ids))
    if isinstance(ids, TextColumn) or isinstance(other_ids, TextColumn):  # only one of them was given an `id_fn`
        is_same_dataset = export.info.num_available == other.info.num_available is not None
        return other.find_rows(export.read_array("index")) if is_same_dataset else np.full(len(ids), -1)
    return _match_unique_values(ids, other_ids)


def _match_unique_values(values: Array, other_values: Array) -> Array:
    distinct, first_rows, counts = np.unique(other_values, return_index=True, return_counts=True)
    unique_rows = np.append(np.where(counts == 1, first_rows, -1), -1)
    order = np.argsort(values)  # searching for sorted values is several times faster
    rows = np.empty(len(values), np.int64)
    rows[order] = unique_rows[find_sorted_rows(distinct, values[order])]
    return rows


def is_match_cheap(export: ExportView, other: ExportView) -> bool:
    """Return whether ``match_row`` reads only a few bytes of ``other``."""
    return export.has_same_ids(other) or have_shared_index(export, other)


def match_row(export: ExportView, row: int, other: ExportView) -> int:
    """Like ``match_rows``, for one ``row``."""
    if export.has_same_ids(other):
        return row
    ids = export.read_ids()
    if have_shared_index(export, other):
        other_row = other.seek_row(int(export.read_array("index")[row]))
        if other_row < 0 or isinstance(ids, TextColumn) or "id" not in other.scores.checksums:
            return other_row
        # The indices of a `Subset` may have been changed in place.
        return other_row if other.read_row(other_row, ["id"])["id"] == ids[row] else -1
    other_ids = other.read_ids()
    if isinstance(ids, TextColumn) and isinstance(other_ids, TextColumn):
        rows = other_ids.find(ids[row])
        return int(rows[0]) if len(rows) == 1 else -1
    return int(match_rows(export, other)[row])


def take_matched(column: Array, rows: Array) -> Array:
    """Return ``column[rows]`` as floats, with NaN where ``rows`` is -1."""
    padded: Array = np.append(column.astype(np.result_type(column, np.float32)), np.float32("nan"))
    return padded.take(rows)
