"""Store each sample's full-size maps in files, so that memory does not grow with the dataset."""

import io
import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.record import have_equal_values
from lightning_mcdu.reporting.arrays import decode_npz, encode_npz
from lightning_mcdu.reporting.directories import Files, open_filesystem, remove_directory, write_files

_FILE_NAME = re.compile(r"(?:^|/)(-?\d+)\.npz$")


class MapStore(Mapping[int, Mapping[str, Tensor]]):
    """The ``pred``, ``aleatoric`` and ``epistemic`` maps of each sample, by ``index``, in ``<directory>/<index>.npz``.

    A file is read when its sample is accessed. Several processes may write to one directory.

    >>> import torch
    >>> maps = MapStore.create_temporary()
    >>> maps.write(torch.tensor([7, 3]), {"epistemic": torch.zeros(2, 480, 640)})
    >>> list(maps), maps[7]["epistemic"].shape
    ([3, 7], torch.Size([480, 640]))
    """

    def __init__(self, directory: str) -> None:
        self._fs, self._path = open_filesystem(directory)
        self.directory: str = self._path if isinstance(self._fs, LocalFileSystem) else directory
        self._is_temporary = False

    @classmethod
    def create_temporary(cls) -> MapStore:
        """Create a store whose files are removed when it is garbage-collected. Its pickle contains the maps."""
        store = cls(tempfile.mkdtemp(prefix="mcdu-maps-"))
        store._is_temporary = True
        weakref.finalize(store, _remove_temporary, store.directory, os.getpid())
        return store

    def write(self, index: Tensor, maps: Mapping[str, Tensor]) -> None:
        """Write the maps of a batch: ``index`` is ``[samples]``, and each map is ``[samples, ...]``."""
        on_cpu = {name: batch.cpu() for name, batch in maps.items()}
        samples = ({name: batch[row] for name, batch in on_cpu.items()} for row in range(len(index)))
        write_files(self.directory, encode_map_files(dict(zip(index.tolist(), samples, strict=True))))

    def renumber(self, old: Tensor, new: Tensor) -> None:
        """Change each index in ``old`` to the one in ``new``, both ``[samples]``. Other samples are removed."""
        new_indices = dict(zip(old.tolist(), new.tolist(), strict=True))
        moved_paths = []
        for index in self:
            if index not in new_indices:
                self._fs.rm_file(self._get_file_path(index))
            elif new_indices[index] != index:  # another sample may still have that name
                moved_paths.append(self._get_file_path(new_indices[index]))
                self._move_file(self._get_file_path(index), f"{moved_paths[-1]}.new")
        for target in moved_paths:
            self._move_file(f"{target}.new", target)

    def discard(self) -> None:
        """Remove all files."""
        remove_directory(self.directory)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Tensor]:
        try:
            return decode_npz(io.BytesIO(self._fs.cat_file(self._get_file_path(index))))
        except FileNotFoundError:
            raise KeyError(f"There are no maps of sample {index} in {self.directory!r}.") from None
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise MCDropoutError(
                f"The file {self._get_file_path(index)!r} is damaged ({describe_error(error)})."
            ) from error

    def __contains__(self, index: object) -> bool:
        return isinstance(index, SupportsIndex) and bool(self._fs.exists(self._get_file_path(index)))

    def __iter__(self) -> Iterator[int]:
        self._fs.invalidate_cache(self._path)  # other ranks may have written since
        paths = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        return iter(sorted(int(match[1]) for match in map(_FILE_NAME.search, paths) if match))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        """Compare the maps, with one sample in memory at a time."""
        return isinstance(other, Mapping) and have_equal_values(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_temporary:
            return _create_temporary_copy, (list(encode_map_files(self)),)
        return MapStore, (self.directory,)

    def __repr__(self) -> str:
        return f"MapStore({self.directory!r})"

    def _get_file_path(self, index: SupportsIndex) -> str:
        """Return the path for ``index``, which may be a scalar tensor such as ``result.queue[0]``."""
        return f"{self._path}/{index.__index__()}.npz"

    def _move_file(self, source: str, target: str) -> None:
        if isinstance(self._fs, LocalFileSystem):
            os.replace(source, target)
        else:  # an object store's asynchronous copy may finish after the source is removed
            self._fs.pipe_file(target, self._fs.cat_file(source))
            self._fs.rm_file(source)


def encode_map_files(maps: Mapping[int, Mapping[str, Tensor]]) -> Files:
    """Lazily encode the file of each sample in ``maps``."""
    return ((f"{index}.npz", encode_npz(sample)) for index, sample in maps.items())


def _create_temporary_copy(files: Files) -> MapStore:
    store = MapStore.create_temporary()
    write_files(store.directory, files)
    return store


def _remove_temporary(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked process has only a copy of the reference
        remove_directory(directory)
