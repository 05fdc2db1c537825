"""Find the runs and their datasets under TensorBoard's log directories."""

import logging
import posixpath
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from time import monotonic
from typing import NamedTuple
from urllib.parse import unquote

from lightning_mcdu.board.exports import ArrayCache
from lightning_mcdu.board.series import Series
from lightning_mcdu.board.storage import Entry, Storage
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.reporting.lineage import EXPORT_NAME, get_natural_sort_key

_CACHED_ARRAY_COUNT = 64
_MAX_PROBED_DIRECTORY_COUNT = 500
_SCAN_INTERVAL_FACTOR = 10  # a scan is reused for this multiple of its duration

_log = logging.getLogger(__name__)


class DatasetEntry(NamedTuple):
    """A directory of exports. Requests refer to it by ``key``, which is never used as a path."""

    key: str
    run: str
    name: str
    modified: float


class Catalog:
    """The datasets under ``roots``, which maps a prefix for run names to a path or fsspec URL."""

    def __init__(self, roots: Mapping[str, str]) -> None:
        self._storages = {prefix: Storage(root) for prefix, root in roots.items()}
        self._cache = ArrayCache(_CACHED_ARRAY_COUNT)
        self._series: dict[str, Series] = {}
        self._datasets: list[DatasetEntry] = []
        self._expiry_time = 0.0
        self._lock = threading.Lock()

    def may_have_exports(self) -> bool:
        """Return whether there is an export. A tree that is too large to search quickly counts as having one."""
        for storage in self._storages.values():
            listings = enumerate(islice(_walk_directories(storage), _MAX_PROBED_DIRECTORY_COUNT), 1)
            for count, (path, entries) in listings:
                if count == _MAX_PROBED_DIRECTORY_COUNT or _get_dataset_path(path, entries) is not None:
                    return True
        return False

    def list_datasets(self) -> list[DatasetEntry]:
        """Return the datasets, ordered by run and name."""
        with self._lock:
            if (start_time := monotonic()) >= self._expiry_time:
                datasets = (dataset for prefix in self._storages for dataset in self._scan_root(prefix))
                self._datasets = sorted(datasets, key=lambda each: (get_natural_sort_key(each.run), each.name))
                self._expiry_time = monotonic() + _SCAN_INTERVAL_FACTOR * (monotonic() - start_time)
            return self._datasets

    def get_series(self, key: str) -> Series:
        """Return the exports of the dataset ``key``. Raise ``MCDropoutError`` if there is no such dataset."""
        if key not in self._series:  # it may be newer than the latest scan
            self._expiry_time = 0.0
            self.list_datasets()
        if key not in self._series:
            raise MCDropoutError(f"The log directory has no set {key!r}.")
        return self._series[key]

    def _scan_root(self, prefix: str) -> Iterator[DatasetEntry]:
        storage = self._storages[prefix]
        modified_times: dict[str, float] = {}
        for listed_path, entries in _walk_directories(storage):
            if (path := _get_dataset_path(listed_path, entries)) is not None:
                modified_times[path] = max(modified_times.get(path, 0.0), *(entry.modified for entry in entries))
        for path, modified in modified_times.items():
            directory = posixpath.join(storage.root, path).rstrip("/")
            key = posixpath.join(prefix, path) or "."
            self._series.setdefault(key, Series(storage, self._cache, directory))
            run = posixpath.join(prefix, posixpath.dirname(path)).rstrip("/").removesuffix("/mcdu")
            yield DatasetEntry(key, run or ".", unquote(posixpath.basename(directory)), modified)


def _walk_directories(storage: Storage) -> Iterator[tuple[str, list[Entry]]]:
    """Yield each directory's relative path and listing, breadth first. Exports are not searched."""
    pending = deque([""])
    while pending:
        path = pending.popleft()
        try:
            entries = storage.list_directory(posixpath.join(storage.root, path).rstrip("/") or "/")
        except (MCDropoutError, OSError) as error:
            _log.info("The directory %r was skipped (%s).", path, describe_error(error))
            continue
        yield path, entries
        if not _is_export(entries):
            names = (entry.name for entry in entries if entry.is_directory and not EXPORT_NAME.fullmatch(entry.name))
            pending.extend(posixpath.join(path, name) for name in names)


def _get_dataset_path(path: str, entries: list[Entry]) -> str | None:
    """Return ``path`` if it holds exports, its parent if it is an export, and otherwise ``None``."""
    if _is_export(entries):
        return posixpath.dirname(path) if path else None
    return path if any(entry.is_directory and EXPORT_NAME.fullmatch(entry.name) for entry in entries) else None


def _is_export(entries: list[Entry]) -> bool:
    return {"meta.json", "scores.npz"} <= {entry.name for entry in entries if not entry.is_directory}
