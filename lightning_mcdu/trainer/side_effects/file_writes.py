"""Discarding what a step writes to files and prints in a call that is not the Trainer's."""

import builtins
import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch


class _FileFilter:
    """Has the replacements of the functions that change files. Each gets the original as its first argument."""

    def __init__(self, is_exempt: Callable[[], bool]) -> None:
        self._is_exempt = is_exempt
        self._caller = os.getpid(), threading.get_ident()
        self._discarded_paths: set[Any] = set()
        self._open_files: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # with the path that each replaces
        self._created_paths: set[Any] = set()
        self._removed_paths: set[Any] = set()  # which still exist

    def call(self, replacement: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``original`` for exempt code and after ``close``, since a module that is imported may keep a patch."""
        is_exempt = (os.getpid(), threading.get_ident()) != self._caller or self._is_exempt()
        return original(*args, **kwargs) if is_exempt else replacement(original, *args, **kwargs)

    def open_file(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Like ``open``. Raises ``FileNotFoundError`` for reading a file whose content was discarded."""
        if isinstance(file, int) or kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        path = os.path.abspath(file)
        if set(mode).isdisjoint("wax"):
            if path in self._discarded_paths:
                raise FileNotFoundError(f"What the step wrote to {path} was discarded.")
            return original(file, mode, *args, **kwargs)
        self._discarded_paths.add(path)
        with tempfile.TemporaryFile() as backing_file:
            temporary_file = original(os.dup(backing_file.fileno()), mode, *args, **kwargs)
        self._open_files[temporary_file] = path
        return temporary_file

    def save_object(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Like ``torch.save``, which opens a path without Python's ``open``."""
        if isinstance(f, str | os.PathLike):
            self._discarded_paths.add(os.path.abspath(f))
        else:
            original(obj, f, *args, **kwargs)

    def rename_path(self, _: Any, src: Any, dst: Any, **__: Any) -> None:
        """Leave both paths as they are. The content of ``src`` may have been discarded."""
        self._discarded_paths.add(os.path.abspath(dst))

    def create_path(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Like ``os.open``. ``close`` removes a new file."""
        is_new = kwargs.get("dir_fd") is None and not os.path.lexists(path)
        result = original(path, *args, **kwargs)
        self._created_paths.update([os.path.abspath(path)] if is_new else [])
        return result

    def make_directory(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Like ``os.mkdir``, which may follow a removal."""
        if os.path.abspath(path) in self._removed_paths:
            self._removed_paths.remove(os.path.abspath(path))
        else:
            self.create_path(original, path, *args, **kwargs)

    def remove_path(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        """Like ``os.remove`` and ``os.rmdir``, but only for a path that was created in this context."""
        if dir_fd is not None:  # as within `shutil.rmtree`
            return
        path = os.path.abspath(path)
        if path in self._created_paths:
            original(path)
        elif path in self._removed_paths and path not in self._discarded_paths:  # a loop would never end
            raise RuntimeError(f"The step removes {path} again, since this call of it removes no file.")
        self._removed_paths.update({path} - self._created_paths)

    def print_text(self, original: Any, *args: Any, file: Any = None, **kwargs: Any) -> None:
        """Like ``print``, but writes nothing to the standard streams."""
        if file not in (None, sys.stdout, sys.stderr):
            original(*args, file=file, **kwargs)

    def close(self) -> None:
        """Stop filtering. A file that stays open, as that of a log handler does, gets its real path from now on."""
        self._is_exempt = lambda: True
        for file, path in list(self._open_files.items()):
            if not file.closed:
                file.flush()
                with open(path, "ab") as real_file:
                    os.dup2(real_file.fileno(), file.fileno(), inheritable=False)
        for path in filter(os.path.isfile, self._created_paths):  # a directory stays, since a cache may hold its name
            os.remove(path)


@contextmanager
def discard_file_writes(is_exempt: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Replace the files that are opened for writing by temporary ones, and rename or remove none of the user's.

    Code that reads such a file raises an ``OSError``.

    Args:
        is_exempt: Whether the caller is other code than the step's, such as a compiler. Other threads always are.
    """
    files = _FileFilter(is_exempt)
    patches: list[tuple[object, tuple[str, ...], Callable[..., Any]]] = [
        (builtins, ("open",), files.open_file),
        (io, ("open",), files.open_file),
        (builtins, ("print",), files.print_text),
        (torch, ("save",), files.save_object),
        (os, ("rename", "replace"), files.rename_path),
        (os, ("open",), files.create_path),
        (os, ("mkdir",), files.make_directory),
        (os, ("remove", "unlink", "rmdir"), files.remove_path),
    ]
    with ExitStack() as stack:
        stack.callback(files.close)
        for module, names, replacement in patches:
            for name in names:
                original = getattr(module, name)
                stack.callback(setattr, module, name, original)
                setattr(module, name, wraps(original)(partial(files.call, replacement, original)))
        yield
