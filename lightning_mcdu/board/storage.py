"""Read-only access to the files under one directory, and to parts of ``.npz`` files."""

import io
import math
import os
import posixpath
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.reporting.export import open_export_file

Array = NDArray[Any]

_ZIP_LOCAL_HEADER = struct.Struct("<26x2H")  # the lengths of the member's name and of its extra field
_NPY_PREFIX = struct.Struct("<6xBxH")  # the major version, and in version 1 the length of the header


class Entry(NamedTuple):
    """An item of a directory listing. ``modified`` is 0 on filesystems without modification times."""

    name: str
    is_directory: bool
    modified: float


class Storage:
    """The files under ``root``, a path or fsspec URL. A symbolic link that leads outside of it is refused."""

    def __init__(self, root: str) -> None:
        fs, path = url_to_fs(root)
        self._is_local = isinstance(fs, LocalFileSystem)
        self.root = Path(os.path.realpath(path)).as_posix() if self._is_local else root.rstrip("/")

    def check_location(self, location: str) -> None:
        """Raise ``MCDropoutError`` unless ``location`` resolves to a path under the root."""
        resolved = Path(os.path.realpath(location)).as_posix() if self._is_local else location
        if not f"{resolved}/".startswith(f"{self.root.rstrip('/')}/"):
            raise MCDropoutError(f"{location!r} is outside the log directory, so it is not served.")

    def list_directory(self, directory: str) -> list[Entry]:
        """List ``directory`` without its hidden items. A link to a directory counts as a file."""
        self.check_location(directory)
        fs, path = url_to_fs(directory)
        fs.invalidate_cache(path)
        entries = []
        for item in fs.ls(path, detail=True):
            name = posixpath.basename(item["name"].rstrip("/"))
            is_directory = item["type"] == "directory" and not item.get("islink")
            if not name.startswith(".") and item["name"].rstrip("/") != path.rstrip("/"):
                entries.append(Entry(name, is_directory, item.get("mtime") or 0.0))
        return entries

    @contextmanager
    def open_file(self, directory: str, name: str) -> Iterator[IO[bytes]]:
        """Open a file. Errors are those of ``read_export``."""
        self.check_location(f"{directory}/{name}")
        with open_export_file(directory, name) as file:
            yield file


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int | None  # of the first row in the file; None if rows cannot be read separately


class ArrayFile:
    """An ``.npz`` file, of which single arrays or rows can be read. Nothing is unpickled.

    Attributes:
        checksums: The CRC-32 of each array, by name.
    """

    def __init__(self, storage: Storage, directory: str, name: str) -> None:
        self._storage = storage
        self._location = directory, name
        self._layouts: dict[str, _Layout] = {}
        with self.open() as file, zipfile.ZipFile(file) as archive:
            self._members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        self.checksums = {name: member.CRC for name, member in self._members.items()}

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, for ``get_shape`` and ``read_rows``."""
        with self._storage.open_file(*self._location) as file:
            yield file

    def read_array(self, name: str) -> Array:
        """Read the array ``name``, and verify its checksum."""
        with self.open() as file, zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as member:
            array: Array = np.lib.format.read_array(member, allow_pickle=False)
            return array

    def get_shape(self, file: IO[bytes], name: str) -> tuple[int, ...]:
        """Return the shape of the array ``name``."""
        return self._get_layout(file, name).shape

    def read_rows(self, file: IO[bytes], name: str, start: int, stop: int) -> Array:
        """Return ``array[start:stop]`` without reading the other rows."""
        shape, dtype, offset = self._get_layout(file, name)
        if not 0 <= start <= stop <= shape[0]:
            raise MCDropoutError(f"the array {name!r} has {shape[0]} rows, so it lacks the rows {start}:{stop}")
        if offset is None:
            return self.read_array(name)[start:stop]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        file.seek(offset + start * row_bytes)
        return np.frombuffer(file.read((stop - start) * row_bytes), dtype).reshape(stop - start, *shape[1:])

    def _get_layout(self, file: IO[bytes], name: str) -> _Layout:
        if name not in self._layouts:
            self._layouts[name] = self._read_layout(file, name)
        return self._layouts[name]

    def _read_layout(self, file: IO[bytes], name: str) -> _Layout:
        member = self._members[name]
        if member.compress_type == zipfile.ZIP_STORED:
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))), os.SEEK_CUR)
            version, header_length = _NPY_PREFIX.unpack(prefix := file.read(_NPY_PREFIX.size))
            if version == 1:
                shape, is_column_major, dtype = _parse_npy_header(prefix[-2:] + file.read(header_length))
                return _Layout(shape, dtype, None if is_column_major else file.tell())
        array = self.read_array(name)
        return _Layout(array.shape, array.dtype, None)


@lru_cache(256)  # parsing is slow, and the exports of one dataset have the same headers
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
