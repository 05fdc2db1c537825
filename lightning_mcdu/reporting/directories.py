"""Write directories on any fsspec filesystem. None is overwritten, and no partial one appears complete."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

Files = Iterable[tuple[str, bytes]]  # each file's path within the directory, and its content


def open_filesystem(url: str) -> tuple[AbstractFileSystem, str]:
    """Return the filesystem of ``url`` and its path, without cached listings, which miss other processes' files."""
    fs, path = url_to_fs(url)
    fs.invalidate_cache()
    return fs, path


def write_directory(directory: str, files: Files) -> str:
    """Write ``files`` to the first unused name of ``directory``, ``directory-v1``, ..., and return that name.

    A local directory appears atomically. Object stores cannot rename one, and some copy asynchronously, so there
    the files are written to their final paths, in order: the last one should mark the directory as complete.
    """
    fs, path = url_to_fs(directory)
    path = path.rstrip("/")
    is_local = isinstance(fs, LocalFileSystem)
    location = _make_staging_path(path) if is_local else reserve_directory(directory)
    try:
        write_files(location, files, is_staged=is_local)
        # Not fsspec's `mv`, which would move the directory into one that another process has just created.
        return path + _claim_free_suffix(fs, path, lambda target: os.rename(location, target)) if is_local else location
    except BaseException:
        remove_directory(location)
        raise


def reserve_directory(directory: str) -> str:
    """Like ``write_directory``, but leave the directory empty, for ``write_files``."""
    fs, path = open_filesystem(directory)
    path = path.rstrip("/")
    if isinstance(fs, LocalFileSystem):
        return path + _claim_free_suffix(fs, path, fs.makedirs)
    return directory.rstrip("/") + _claim_free_suffix(fs, path, partial(_make_directories, fs))


def write_files(directory: str, files: Files, is_staged: bool = False) -> None:
    """Write ``files`` in order. Each appears atomically, even if two processes write it concurrently.

    With ``is_staged``, ``directory`` has a temporary name, so its files need none.
    """
    fs, path = url_to_fs(directory)
    created_parents = set()
    for name, content in files:
        target = f"{path.rstrip('/')}/{name}"
        if (parent := posixpath.dirname(target)) not in created_parents:
            _make_directories(fs, parent)
            created_parents.add(parent)
        if isinstance(fs, LocalFileSystem) and not is_staged:
            fs.pipe_file(staging := _make_staging_path(target), content)
            os.replace(staging, target)
        else:
            fs.pipe_file(target, content)


def remove_directory(directory: str) -> None:
    """Remove ``directory`` on a best-effort basis, so that cleaning up does not mask the original error."""
    fs, path = url_to_fs(directory)
    if isinstance(fs, LocalFileSystem):
        shutil.rmtree(path, ignore_errors=True)
        return
    with suppress(OSError):  # `fs.rm` would expand wildcards in the path
        fs.invalidate_cache()
        for parent, _, names in reversed(list(fs.walk(path))):
            for name in names:
                fs.rm_file(f"{parent}/{name}")
            with suppress(OSError):  # on object stores, a directory disappears with its last file
                fs.rmdir(parent)


def _make_directories(fs: AbstractFileSystem, path: str) -> None:
    """Create ``path`` and its parents, but never the top level of a remote filesystem, which may be a bucket."""
    segments = path.lstrip("/")
    top_level = path.removesuffix(segments) + segments.partition("/")[0]
    if isinstance(fs, LocalFileSystem) or fs.exists(top_level):
        fs.makedirs(path, exist_ok=True)


def _make_staging_path(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), f".partial-{uuid.uuid4().hex}")


def _claim_free_suffix(fs: AbstractFileSystem, path: str, create: Callable[[str], None]) -> str:
    """Call ``create`` with the first unused name of ``path``, ``path-v1``, ..., and return its suffix."""
    for version in count():
        suffix = f"-v{version}" if version else ""
        if not fs.lexists(target := path + suffix):
            try:
                create(target)
                break
            except OSError:
                fs.invalidate_cache()
                if not fs.lexists(target):  # otherwise another process created it first
                    raise
    return suffix
