"""The entries of a label file, and their state in memory. docs/exports.md describes the format."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.rows import Value, compute_key


def _make_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def decode_value(value: Any) -> Value:
    """Return the label that JSON stored as ``value``."""
    if not isinstance(value, str | int | float | list | tuple):
        raise TypeError(f"a label must be a string, a number or a list; got {value!r}")
    return tuple(map(str, value)) if isinstance(value, list) else value


@dataclass
class Label:
    """The entry of one label. A correction is a further entry."""

    id: str
    label: Value
    round: int  # 0 before the first sheet
    sheet: str | None = None  # the file that it was read from
    digest: str | None = None  # the checksum of all labels in that file when it was read
    time: str = field(default_factory=_make_timestamp)
    decided: str | None = None  # the annotation's time, or else that of the file or the call; None in format 1
    annotator: str | None = None

    def __post_init__(self) -> None:
        self.label = decode_value(self.label)


@dataclass
class Sheet:
    """The entry of one written sheet."""

    file: str
    round: int
    changed: float | None  # how much the pool's predictions differ from the previous round's
    picks: list[str]
    time: str = field(default_factory=_make_timestamp)
    suggestions: list[Value] | None = None  # the prediction of each pick
    validation: dict[str, float] | None = None  # "accuracy" or "rmse" of the model that picked
    acquisition: str | None = None  # the rule that picked
    model_version: str | None = None  # of Label Studio predictions

    def __post_init__(self) -> None:
        self.suggestions = None if self.suggestions is None else list(map(decode_value, self.suggestions))


@dataclass
class Import:
    """The entry that follows the labels of one file. With them, it gives the file's contents at that time."""

    sheet: str
    digest: str
    modified: str  # the file's modification time
    unused: dict[str, Value]  # by id, the new or changed cells that gave no `Label`
    removed: list[str]  # the ids whose cells the file no longer has
    time: str = field(default_factory=_make_timestamp)

    def __post_init__(self) -> None:
        self.unused = {sample_id: decode_value(label) for sample_id, label in self.unused.items()}


Entry = Label | Sheet | Import


@dataclass
class FileState:
    """What a file held when it was last read."""

    cells: dict[str, Value] = field(default_factory=dict)
    digest: str | None = None
    modified: str | None = None


class Log:
    """Indices of a label file's entries, which ``add`` updates in constant time. Ids are resolved by ``ids``.

    Attributes:
        history: Each id's labels, oldest first. The last one is current.
        sheets: The written sheets, oldest first.
        round_by_id: The last round that picked each id.
        id_by_key: The id of each key on those sheets.
        files: By name, the files that were read.
        ids_by_version: By file name and digest, the ids whose labels were read together.
        labelled_ids: The id of each ``Label``, oldest first.
    """

    def __init__(self, ids: IdIndex) -> None:
        self.history: dict[str, list[Label]] = {}
        self.sheets: list[Sheet] = []
        self.round_by_id: dict[str, int] = {}
        self.id_by_key: dict[str, str] = {}
        self.files: dict[str, FileState] = {}
        self.ids_by_version: dict[tuple[str | None, str | None], set[str]] = {}
        self.labelled_ids: list[str] = []
        self._ids = ids
        self._has_new_labels = False  # since the last sheet

    @property
    def latest_round(self) -> int:
        """The round of the last sheet, or 0."""
        return self.sheets[-1].round if self.sheets else 0

    @property
    def next_round(self) -> int:
        """The round of a new sheet: the next one if a label has changed since the last sheet."""
        return self.latest_round + (self._has_new_labels or not self.sheets)

    def add(self, entry: Entry) -> None:
        """Index the next entry."""
        if isinstance(entry, Label):
            self._add_label(entry)
        elif isinstance(entry, Sheet):
            self._add_sheet(entry)
        else:
            self._add_import(entry)

    def _add_label(self, entry: Label) -> None:
        sample_id = self._ids.register(entry.id)
        history = self.history.setdefault(sample_id, [])
        self._has_new_labels |= not history or history[-1].label != entry.label
        history.append(entry)
        self.labelled_ids.append(sample_id)
        if entry.sheet is not None:
            state = self.files.setdefault(entry.sheet, FileState())
            state.cells[sample_id] = entry.label
            state.digest = entry.digest
            self.ids_by_version.setdefault((entry.sheet, entry.digest), set()).add(sample_id)

    def _add_sheet(self, entry: Sheet) -> None:
        keys = list(map(compute_key, entry.picks))  # of the ids as they were written
        entry.picks = list(map(self._ids.register, entry.picks))
        self.id_by_key.update(zip(keys, entry.picks, strict=True))
        self.round_by_id.update(dict.fromkeys(entry.picks, entry.round))
        self.sheets.append(entry)
        self._has_new_labels = False

    def _add_import(self, entry: Import) -> None:
        state = self.files.setdefault(entry.sheet, FileState())
        state.digest = entry.digest
        state.modified = entry.modified
        state.cells.update({self._ids.register(sample_id): label for sample_id, label in entry.unused.items()})
        for sample_id in entry.removed:
            state.cells.pop(self._ids.resolve(sample_id), None)
