"""One output of an export, whose arrays are read on demand."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lightning_mcdu.board.storage import Array, ArrayFile, Storage
from lightning_mcdu.board.texts import TextColumn
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import RunInfo
from lightning_mcdu.reporting.export import NON_COLUMN_ARRAYS, get_output_directory, read_meta
from lightning_mcdu.reporting.lineage import apply_export_name
from lightning_mcdu.reporting.terms import filter_defined_columns

_ID_ARRAYS = ("id", "id_text", "id_lengths")


class ArrayCache:
    """Holds the ``size`` most recently used arrays of all exports."""

    def __init__(self, size: int) -> None:
        self.read_array = lru_cache(size)(ArrayFile.read_array)
        self.read_texts = lru_cache(size // 16)(self._read_texts)

    @staticmethod
    def _read_texts(file: ArrayFile, name: str) -> TextColumn:
        return TextColumn(file.read_array(f"{name}_text"), file.read_array(f"{name}_lengths"))


class ExportView:
    """The export in ``directory``. Rows are in the order of its ``index`` column.

    Attributes:
        primary: The export of the primary output, which may be this one.
        output_names: The names of all outputs, the primary one first.

    Raises:
        FileNotFoundError: If the export is incomplete.
        MCDropoutError: If it is damaged, or of a newer format. Reading an array may raise these too.
    """

    def __init__(self, storage: Storage, cache: ArrayCache, directory: str, primary: ExportView | None = None) -> None:
        storage.check_location(f"{directory}/meta.json")
        meta = read_meta(directory)
        self.storage = storage
        self.directory = directory
        self.primary = self if primary is None else primary
        self.info: RunInfo = apply_export_name(meta["settings"], self.primary.directory)
        self.stochastic = self.info.sites != ()
        self.sample_count = int(meta["summary"]["num_samples"])
        self.output_names: list[str] = meta["outputs"]
        self.has_maps = bool(meta.get("num_maps"))
        self._cache = cache
        self._outputs = {self.output_names[0]: self}

    @cached_property
    def scores(self) -> ArrayFile:
        """The file scores.npz."""
        return ArrayFile(self.storage, self.directory, "scores.npz")

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns with one number for each sample."""
        excluded = (*NON_COLUMN_ARRAYS, "id")
        with self.scores.open() as file:
            names = [name for name in self.scores.checksums if "/" not in name and name not in excluded]
            shapes = {name: self.scores.get_shape(file, name) for name in names}
            if "index" not in shapes or any(shape[0] != self.sample_count for shape in shapes.values()):
                raise MCDropoutError("its columns and summary differ in the number of samples")
        return [name for name, shape in shapes.items() if len(shape) == 1]

    @property
    def score_names(self) -> list[str]:
        """The columns that are meaningful scores, which excludes identifiers and labels."""
        excluded = {"index", "pred", "target"} if self.info.adaptive else {"index", "pred", "target", "passes"}
        return filter_defined_columns(self, [name for name in self.columns if name not in excluded])

    def select_output(self, name: str | None) -> ExportView:
        """Return the output ``name`` of the primary export. ``None``: the primary output."""
        if name is None:
            return self
        if name not in self._outputs:
            directory = get_output_directory(self.directory, self.output_names, name)
            self._outputs[name] = ExportView(self.storage, self._cache, directory, self)
        return self._outputs[name]

    def read_array(self, name: str) -> Array:
        """Return a column, or another array of scores.npz. It is shared, so it must not be modified."""
        return self._cache.read_array(self.scores, name)

    def read_texts(self, name: str) -> TextColumn:
        """Return the strings ``"id"`` or ``"preview"``."""
        return self._cache.read_texts(self.scores, name)

    def read_ids(self) -> Array | TextColumn:
        """Return the integer or text id of each row."""
        return self.read_array("id") if "id" in self.scores.checksums else self.read_texts("id")

    def find_rows(self, index: Array) -> Array:
        """Return the row of each value of ``index``, or -1 if that sample was not scored."""
        return find_sorted_rows(self.read_array("index"), index)

    def has_same_ids(self, other: ExportView) -> bool:
        """Return whether both exports have the same id in every row, without reading the ids."""
        return all(self.scores.checksums.get(name) == other.scores.checksums.get(name) for name in _ID_ARRAYS)

    def seek_row(self, index: int) -> int:
        """Like ``find_rows`` for one sample, but without reading the whole column."""
        with self.scores.open() as file:

            def read_index(row: int) -> int:
                return int(self.scores.read_rows(file, "index", row, row + 1)[0])

            row = bisect_left(range(self.sample_count), index, key=read_index)
            return row if row < self.sample_count and read_index(row) == index else -1

    def read_row(self, row: int, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the values in ``row`` of the arrays ``names``, by default all columns, without reading other rows."""
        names = names or self.columns
        with self.scores.open() as file:
            return {name: self.scores.read_rows(file, name, row, row + 1).item() for name in names}


def find_sorted_rows(sorted_values: Array, values: Array) -> Array:
    """Return the row in ``sorted_values`` of each of ``values``, or -1 for those that are absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    rows = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[rows] == values, rows, -1)
