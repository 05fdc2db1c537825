"""Store each sample's thumbnail and text once for a dataset. docs/exports.md describes the format."""

import hashlib
import io
import json
import posixpath
import struct
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from fsspec.core import url_to_fs
from numpy.typing import NDArray

from lightning_mcdu.reporting.directories import write_files
from lightning_mcdu.reporting.export import open_export_file

LINK_FILE = "samples.json"
STORE_FORMAT_VERSION = 1
BUDGET_BYTES = 64 * 2**20
MIN_CHARGED_BYTES = 1024  # for each sample, which also bounds the number of samples
_IMAGE_SHAPE = struct.Struct("<3H")


class Content(NamedTuple):
    """What is shown of one sample. ``image`` is ``[height, width, 1 or 3]``."""

    image: NDArray[np.uint8] | None = None
    text: str | None = None


class Location(NamedTuple):
    """The bytes ``start:stop`` of the array ``data`` in a shard."""

    shard: int
    start: int
    stop: int


def encode_content(content: Content) -> bytes:
    """Return the image's shape, its pixels, and the text in UTF-8."""
    image = np.zeros((0, 0, 0), np.uint8) if content.image is None else content.image
    return _IMAGE_SHAPE.pack(*image.shape) + image.tobytes() + (content.text or "").encode("utf-8", "surrogatepass")


def decode_content(data: bytes) -> Content:
    """Invert ``encode_content``."""
    shape = _IMAGE_SHAPE.unpack_from(data)
    image = np.frombuffer(data, np.uint8, int(np.prod(shape)), _IMAGE_SHAPE.size).reshape(shape)
    text = data[_IMAGE_SHAPE.size + image.size :].decode("utf-8", "surrogatepass")
    return Content(image if image.size else None, text or None)


def get_store_directory(dataset_directory: str) -> str:
    """Return the location of the store for the exports in ``dataset_directory``."""
    parent, _, name = dataset_directory.rstrip("/").rpartition("/")
    return f"{parent}/.samples/{name}"


def format_file_name(kind: str, checksum: int) -> str:
    """Return the name of a ``"shard"`` or a ``"table"``."""
    return f"{kind}-{checksum:016x}.npz"


class SampleStore:
    """Writes the store in ``directory``. Files are named by their checksum, so none is changed or written twice."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._written_names: set[str] = set()

    @cached_property
    def _locations(self) -> dict[int, Location]:
        """The location of each stored sample, by the checksum of its content."""
        fs, path = url_to_fs(self._directory)
        fs.invalidate_cache(path)
        locations: dict[int, Location] = {}
        for name in map(posixpath.basename, fs.ls(path, detail=False) if fs.exists(path) else []):
            if name.startswith("shard-"):
                shard = int(name.removeprefix("shard-").removesuffix(".npz"), 16)
                with open_export_file(self._directory, name) as file, np.load(file, allow_pickle=False) as arrays:
                    locations |= _index_shard(shard, arrays["checksum"].tolist(), arrays["length"].tolist())
        return locations

    def add_samples(self, samples: Mapping[int, bytes], ignores_budget: bool = False) -> dict[int, Location]:
        """Write the contents that are new, and return the location of each sample that the store then has.

        Args:
            samples: The result of ``encode_content``, by ``index``.
            ignores_budget: Whether to write them even if the store exceeds ``BUDGET_BYTES``.
        """
        checksums = {index: _compute_checksum(data) for index, data in samples.items()}
        used_bytes = sum(max(stop - start, MIN_CHARGED_BYTES) for _, start, stop in self._locations.values())
        new_contents: dict[int, bytes] = {}
        for index, checksum in checksums.items():
            if checksum not in self._locations and checksum not in new_contents:
                used_bytes += max(len(samples[index]), MIN_CHARGED_BYTES)
                if ignores_budget or used_bytes <= BUDGET_BYTES:
                    new_contents[checksum] = samples[index]
        if new_contents:
            lengths = list(map(len, new_contents.values()))
            data = np.frombuffer(b"".join(new_contents.values()), np.uint8)
            shard = self._write_arrays("shard", checksum=list(new_contents), length=lengths, data=data)
            self._locations.update(_index_shard(shard, new_contents, lengths))
        return {index: self._locations[key] for index, key in checksums.items() if key in self._locations}

    def link_export(self, export_directory: str, tables: Iterable[Mapping[int, Location]]) -> None:
        """Make an export refer to ``tables``, each of which maps ``index`` to a location."""
        names = []
        for table in filter(None, tables):
            index = sorted(table)
            checksum = self._write_arrays("table", index=index, location=[table[each] for each in index])
            names.append(format_file_name("table", checksum))
        if names:
            link = {"format_version": STORE_FORMAT_VERSION, "tables": names}
            write_files(export_directory, [(LINK_FILE, json.dumps(link).encode())])

    def _write_arrays(self, kind: str, **arrays: Any) -> int:
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        checksum = _compute_checksum(buffer.getvalue())
        if (name := format_file_name(kind, checksum)) not in self._written_names:
            write_files(self._directory, [(name, buffer.getvalue())])
            self._written_names.add(name)
        return checksum


def _index_shard(shard: int, checksums: Iterable[int], lengths: list[int]) -> dict[int, Location]:
    entries = zip(checksums, lengths, np.cumsum(lengths).tolist(), strict=True)
    return {checksum: Location(shard, stop - length, stop) for checksum, length, stop in entries}


def _compute_checksum(data: bytes) -> int:
    """Return 63 bits, which fit in an int64."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1
