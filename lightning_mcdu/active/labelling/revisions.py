"""Decide which rows of a file are new decisions, and which repeat labels that were corrected since."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from lightning_mcdu.active.labelling.log import Entry, FileState, Import, Label, Log
from lightning_mcdu.active.labelling.rows import Row, Value, compute_checksum, format_cell
from lightning_mcdu.active.labelling.schemas import Schema, truncate_list
from lightning_mcdu.active.labelling.store import encode_json
from lightning_mcdu.errors import MCDropoutError

_CLOCK_TOLERANCE = timedelta(minutes=1)  # between a file's modification time and another clock


class Revision(NamedTuple):
    """The effect of a file on a log."""

    entries: list[Entry]  # to append
    changed_count: int  # the number of new or corrected labels
    warnings: list[str]


def revise_by_call(log: Log, rows: Sequence[Row], schema: Schema) -> list[Entry]:
    """Return the entries for ``project.label``, which is always the latest decision."""
    now = datetime.now(UTC).isoformat()
    entries: list[Entry] = []
    for row in rows:
        history = log.history.get(row.id)
        if not history or history[-1].sheet is not None or not _is_same_label(history[-1].label, row, schema):
            entries.append(Label(row.id, row.label, log.round_by_id.get(row.id, log.latest_round), decided=now))
    return entries


class FileReviser:
    """Compares the matched ``rows`` of the file ``name``, last saved at ``modified``, with ``log``."""

    def __init__(self, log: Log, rows: Sequence[Row], schema: Schema, name: str, modified: datetime) -> None:
        self._log = log
        self._rows = rows
        self._schema = schema
        self._name = name
        self._modified = modified
        self._ids = {row.id for row in rows}
        self._digest = compute_checksum(encode_json(sorted((row.id, row.label) for row in rows)))
        self._last_read = log.files.get(name, FileState())
        self._has_keys = any(row.key or row.time for row in rows)
        # A typed file with mostly other samples than before is another file under a reused name.
        self._is_same_document = self._has_keys or self._contains_most(set(self._last_read.cells))
        self._is_copy_by_version: dict[tuple[str | None, str | None], bool] = {}

    def revise(self) -> Revision:
        """Return the file's effect."""
        entries: list[Entry] = []
        changed_count = 0
        unused = {}
        outdated = []
        replaced = []
        for row in self._rows:
            history = self._log.history.get(row.id, [])
            is_changed = not history or not self._matches(history[-1].label, row)
            if history and not self._is_new_decision(row, history):
                if row.time is None and not self._matches(self._last_read.cells.get(row.id), row):
                    if is_changed or row.key:
                        unused[row.id] = row.label
                    else:  # a typed file confirms the label, but may be a copy and so does not make it more recent
                        entries.append(replace(self._make_entry(row), decided=history[-1].decided))
                if is_changed:
                    outdated.append(self._describe_conflict(row, history[-1]))
                continue
            if history and is_changed and self._overrules_another_source(row, history):
                replaced.append(self._describe_conflict(row, history[-1]))
            entries.append(self._make_entry(row))
            changed_count += is_changed
        modified = self._modified.isoformat()
        if self._last_read.digest == self._digest and self._last_read.modified in (None, modified):
            outdated = []  # they were reported, or corrected after this version was read
        removed = [] if self._has_keys else sorted(self._last_read.cells.keys() - self._ids)
        if entries or unused or removed or outdated:
            entries.append(Import(self._name, self._digest, modified, unused, removed))
        return Revision(entries, changed_count, self._list_warnings(outdated, replaced))

    def _is_new_decision(self, row: Row, history: list[Label]) -> bool:
        current = history[-1]
        matching = [entry for entry in history if self._matches(entry.label, row)]
        if row.time is not None:
            is_repeated = any(row.time <= _get_latest_time(entry) for entry in matching)
            is_undated = current.decided is None and current.sheet is not None  # format 1 stored when it was read
            return not is_repeated and (
                is_undated or row.time >= datetime.fromisoformat(current.decided or current.time)
            )
        if current.decided or current.sheet is None:
            decided = min(_get_latest_time(current), datetime.fromisoformat(current.time))
            if self._modified + _CLOCK_TOLERANCE < decided:
                return False
        if self._is_same_document and row.id in self._last_read.cells:
            return not self._matches(self._last_read.cells[row.id], row)
        return not any(row.key or self._is_copy_of(entry) for entry in matching)

    def _is_copy_of(self, entry: Label) -> bool:
        """Return whether this file is a copy, possibly edited or extended, of another file that gave ``entry``."""
        if entry.sheet in (None, self._name):
            return False
        version = entry.sheet, entry.digest
        if version not in self._is_copy_by_version:
            self._is_copy_by_version[version] = self._contains_most(self._log.ids_by_version[version])
        return self._is_copy_by_version[version]

    def _contains_most(self, ids: set[str]) -> bool:
        return 2 * len(self._ids & ids) > len(ids)

    def _overrules_another_source(self, row: Row, history: list[Label]) -> bool:
        """Return whether ``row`` may come from another annotator than the current label, or from an old file."""
        current = history[-1]
        if current.sheet is None:
            is_first_entry = not self._is_same_document or row.id not in self._last_read.cells
            is_reverted = any(entry.sheet and self._matches(entry.label, row) for entry in history)
            return row.time is None and is_first_entry and is_reverted
        if row.annotator and current.annotator:
            return row.annotator != current.annotator
        return current.sheet != self._name

    def _matches(self, stored: Value | None, row: Row) -> bool:
        return stored is not None and _is_same_label(stored, row, self._schema)

    def _make_entry(self, row: Row) -> Label:
        round_number = self._log.round_by_id.get(row.id, self._log.latest_round)
        decided = (row.time or self._modified).isoformat()
        return Label(
            row.id, row.label, round_number, self._name, self._digest, decided=decided, annotator=row.annotator
        )

    def _describe_conflict(self, row: Row, current: Label) -> str:
        source = current.sheet or "`project.label`"
        if current.annotator:
            source += f", annotator {current.annotator}"
        return (
            f"{row.location}: {row.id!r} is {format_cell(row.label)!r}, but {format_cell(current.label)!r} in {source}"
        )

    def _list_warnings(self, outdated: list[str], replaced: list[str]) -> list[str]:
        messages = []
        if outdated:
            messages.append(
                f"{self._name} has {len(outdated)} label(s) that were corrected since, and the corrections stay. To go "
                f"back to one, call `project.label({{id: label}})`. {'; '.join(truncate_list(outdated))}."
            )
        if replaced:
            messages.append(
                f"{self._name} disagrees with {len(replaced)} earlier label(s) from another source, and replaces them. "
                "If these are not corrections, decide with `project.label({id: label})`. "
                f"{'; '.join(truncate_list(replaced))}."
            )
        return messages


def _get_latest_time(entry: Label) -> datetime:
    """Return an upper bound on the time of the decision. ``entry.time`` is rounded down to seconds."""
    if entry.decided:
        return datetime.fromisoformat(entry.decided)
    return datetime.fromisoformat(entry.time) + timedelta(seconds=1)


def _is_same_label(stored: Value, row: Row, schema: Schema) -> bool:
    try:
        return stored == row.label or schema.parse_stored(stored) == row.label
    except MCDropoutError:  # its class was removed, so it equals no valid label
        return False
