"""Track which samples of a dataset are in its store, and link each export to them."""

import posixpath
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_mcdu.board.exports import ArrayCache, find_sorted_rows
from lightning_mcdu.board.lists import find_leading_samples
from lightning_mcdu.board.series import Series
from lightning_mcdu.board.storage import Storage
from lightning_mcdu.record import Record, select_ids
from lightning_mcdu.reporting.sample_store import Location, SampleStore, get_store_directory

ARCHIVE_ACTION = "store thumbnails and texts for TensorBoard"

SampleLoader = Callable[[list[int]], Mapping[int, bytes]]  # returns the encoded content of the samples, by `index`


class _Reload(NamedTuple):
    load_samples: SampleLoader
    leading_count: int


class SampleArchive:
    """The stored samples of one dataset during one call of the Trainer. Every rank has one.

    Args:
        directory: The directory of the dataset's exports, or ``None`` on a rank that does not write.

    Attributes:
        captured_ids: By ``index``, the id of each sample that need not be captured again. It is equal on all ranks.
        captured_bytes: The number of bytes that this rank has captured from the current dataset.
    """

    def __init__(self, directory: str | None) -> None:
        self.captured_ids: dict[int, int | str] = {}
        self.captured_bytes = 0
        self._directory = directory
        self._store = SampleStore(get_store_directory(directory)) if directory else None
        self._data_identity: object = None
        self._locations: dict[int, Location] = {}
        self._reloaded: dict[tuple[int, int | str], Location] = {}  # by index and id
        self._reload: _Reload | None = None

    def begin_validation(self, data_identity: object) -> None:
        """Clear the samples unless ``data_identity`` is that of the previous validation. ``None`` never is."""
        self._reload = None
        if data_identity is None or data_identity != self._data_identity:
            self.captured_ids = {}
            self.captured_bytes = 0
            self._locations = {}
            self._reloaded = {}
        self._data_identity = data_identity

    def add_samples(self, result: Record, samples: Mapping[int, bytes]) -> None:
        """Store the ``samples`` that all ranks captured for ``result``, by ``index``."""
        if not result.info.indexed:
            self._data_identity = None
        for index, sample_id in _get_ids(result, [*self.captured_ids, *samples]).items():
            if self.captured_ids.setdefault(index, sample_id) != sample_id:  # the dataset was changed in place
                self._locations.pop(index, None)
                self._data_identity = None
        if self._store and samples:
            self._locations |= self._store.add_samples(samples)

    def enable_reloading(self, load_samples: SampleLoader, leading_count: int) -> None:
        """Let the next ``link_export`` load the first ``leading_count`` samples of each list, if they are missing."""
        self._reload = _Reload(load_samples, leading_count) if self._store else None

    def link_export(self, result: Record, export_path: str) -> None:
        """Make the export of ``result`` refer to the stored samples."""
        if self._store is None:
            return
        tables = [self._locations]
        try:
            tables.append(self._store_leading_samples(result, export_path))
        finally:
            self._store.link_export(export_path, tables)

    @cached_property
    def _series(self) -> Series:
        storage = Storage(str(self._directory))
        return Series(storage, ArrayCache(0), storage.root)

    def _store_leading_samples(self, result: Record, export_path: str) -> dict[int, Location]:
        """Return the locations of the leading samples of the tab's lists that exceeded the budget."""
        reload, self._reload = self._reload, None
        if not (reload and self._store) or len(_get_ids(result, list(self._locations))) == len(result):
            return {}
        export = self._series.get_export(posixpath.basename(export_path))
        leading = find_leading_samples(self._series, export, reload.leading_count)
        ids = _get_ids(result, sorted(leading - self._locations.keys()))
        if missing := [index for index, sample_id in ids.items() if (index, sample_id) not in self._reloaded]:
            added = self._store.add_samples(reload.load_samples(missing), ignores_budget=True)
            self._reloaded |= {(index, ids[index]): location for index, location in added.items()}
        return {key[0]: self._reloaded[key] for key in ids.items() if key in self._reloaded}


def _get_ids(result: Record, index: list[int]) -> dict[int, int | str]:
    """Return the id of each sample in ``index`` that ``result`` has."""
    if not index:
        return {}
    rows = find_sorted_rows(result.index.numpy(), np.array(index))
    rows = rows[rows >= 0]
    return dict(zip(result.index.numpy()[rows].tolist(), select_ids(result, rows), strict=True))
