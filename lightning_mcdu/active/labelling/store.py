"""The files in which a project stores its labels and rounds. docs/exports.md describes the format."""

import io
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.log import Entry, Import, Label, Log, Sheet, decode_value
from lightning_mcdu.active.labelling.rows import Value
from lightning_mcdu.errors import MCDropoutError, describe_error

FORMAT_VERSION = 2

_ENTRY_TYPES = {"label": Label, "sheet": Sheet, "import": Import}
_KIND_NAMES = {entry_type: name for name, entry_type in _ENTRY_TYPES.items()}


class Store:
    """A project's directory. The label file is only appended to, so links to it stay valid.

    Lines that were parsed once are not read again, unless the file was changed in another way.
    """

    def __init__(self, directory: Path, ids: IdIndex) -> None:
        self.directory = directory
        self.label_file = directory / "labels.jsonl"
        self._ids = ids
        self._reset()

    def _reset(self) -> None:
        self._log = Log(self._ids)
        self._version = FORMAT_VERSION
        self._offset = 0  # the number of parsed bytes
        self._line_count = 0
        self._last_line = b""
        self._stat: os.stat_result | None = None

    @contextmanager
    def lock_log(self) -> Iterator[Log]:
        """Lock the label file and yield its log. Raise ``MCDropoutError`` if it is corrupt or of a newer format."""
        self.directory.mkdir(parents=True, exist_ok=True)
        target = self.label_file.resolve()  # projects that link to one file share its lock
        if self.label_file.is_symlink() and not target.exists():
            raise MCDropoutError(f"{self.label_file} links to {target}, which does not exist. Restore it or the link.")
        with FileLock(target.with_name(".lock")) if os.access(target.parent, os.W_OK) else nullcontext():
            self._read_new_lines()
            yield self._log

    def append(self, entries: Sequence[Entry]) -> None:
        """Save ``entries`` and add them to the log, within ``lock_log``. After an error, none is saved."""
        if not entries:
            return
        content = b"".join(encode_json({"kind": _KIND_NAMES[type(entry)], **vars(entry)}) for entry in entries)
        if self._stat is None:
            write_atomically(self.label_file, encode_json({"format_version": FORMAT_VERSION}) + content)
        else:
            if self._version < FORMAT_VERSION:
                self._upgrade_header()
            if self._stat.st_size > self._offset:  # the partial line of an interrupted write
                os.truncate(self.label_file, self._offset)
            self._append_bytes(content if self._last_line.endswith(b"\n") else b"\n" + content)
        self._read_new_lines()

    def _upgrade_header(self) -> None:
        """Overwrite the version's digit. All lines of an earlier format are valid in the current one."""
        with self.label_file.open("r+b") as file:
            header = file.readline()
            file.seek(0)
            file.write(re.sub(rb'("format_version"\s*:\s*)\d', rb"\g<1>%d" % FORMAT_VERSION, header))
        self._version = FORMAT_VERSION

    def _append_bytes(self, content: bytes) -> None:
        with self.label_file.open("ab", buffering=0) as file:
            start = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(start)
                raise

    def _read_new_lines(self) -> None:
        if not self.label_file.exists():
            if self._stat is not None:
                self._reset()
            return
        with self.label_file.open("rb") as file:
            stat = os.fstat(file.fileno())
            if self._stat is not None and _get_signature(stat) == _get_signature(self._stat):
                return
            if self._stat is not None and not self._was_appended_to(file, self._stat, stat):
                self._reset()
            file.seek(self._offset)
            lines = io.BytesIO(file.read(stat.st_size - self._offset)).readlines()
        try:
            for line in lines if lines or self._line_count else [b""]:
                self._parse_line(line)
        except BaseException:
            self._reset()
            raise
        self._stat = stat

    def _was_appended_to(self, file: BinaryIO, previous: os.stat_result, current: os.stat_result) -> bool:
        if current.st_ino != previous.st_ino or current.st_size <= previous.st_size:
            return False
        file.seek(self._offset - len(self._last_line))
        return file.read(len(self._last_line)) == self._last_line

    def _parse_line(self, line: bytes) -> None:
        try:
            if not self._line_count:
                self._version = int(json.loads(line)["format_version"])
            elif line.strip():
                fields = json.loads(line)
                self._log.add(_ENTRY_TYPES[fields.pop("kind")](**fields))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            location = f"Line {self._line_count + 1} of {self.label_file}"
            is_partial = isinstance(error, ValueError) and not line.endswith(b"\n")
            if is_partial and self._line_count and self._version > 1:  # format 1 was never appended to
                warnings.warn(
                    f"{location} is incomplete, as after an interrupted write, and is discarded: {line[:200]!r}. Read "
                    "the last sheet again.",
                    stacklevel=2,
                )
                return
            raise MCDropoutError(
                f"{location} is damaged ({describe_error(error)}). Repair it in a text editor, or restore the file "
                "from a backup."
            ) from error
        if self._version > FORMAT_VERSION:
            raise MCDropoutError(
                f"{self.label_file} has a newer format version than {FORMAT_VERSION}, the latest that this "
                "lightning_mcdu reads. Upgrade the package."
            )
        self._offset += len(line)
        self._line_count += 1
        self._last_line = line

    def save_ids(self, fingerprint: str, ids: Sequence[str]) -> None:
        """Save this order of the samples, so that its results can be read after the dataset has changed."""
        if not (path := self._get_cache_path("ids", fingerprint)).exists():
            write_atomically(path, encode_json(ids))

    def load_ids(self, fingerprint: str | None) -> list[str] | None:
        """Return the ids that were saved under ``fingerprint``, or ``None``."""
        path = self._get_cache_path("ids", fingerprint)
        return list(map(self._ids.resolve, json.loads(path.read_bytes()))) if path.exists() else None

    def save_predictions(self, round_number: int, predictions: Mapping[str, Value]) -> None:
        """Save the prediction of each id. Only the next round reads them."""
        write_atomically(self._get_cache_path("predictions", round_number), encode_json(predictions))
        self._get_cache_path("predictions", round_number - 2).unlink(missing_ok=True)

    def load_predictions(self, round_number: int) -> dict[str, Value]:
        """Return the predictions that were saved in this round, if any."""
        path = self._get_cache_path("predictions", round_number)
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        return {self._ids.resolve(sample_id): decode_value(value) for sample_id, value in saved.items()}

    def _get_cache_path(self, kind: str, name: object) -> Path:
        return self.directory / ".cache" / f"{kind}-{name}.json"


def _get_signature(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def encode_json(value: object, indent: int | None = None) -> bytes:
    """Encode ``value`` as UTF-8 JSON. The lone surrogates of an undecodable file name become JSON escapes."""
    return f"{json.dumps(value, ensure_ascii=False, indent=indent)}\n".encode(errors="backslashreplace")


def write_atomically(path: Path, content: bytes) -> None:
    """Write ``content`` so that a crash leaves either the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
