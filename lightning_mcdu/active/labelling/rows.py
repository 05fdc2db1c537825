"""The format-independent records that are written to a sheet and read from one."""

import hashlib
from datetime import datetime
from typing import NamedTuple

SKIP = "skip"
NO_CLASS = "none"  # the cell of a multilabel sample to which no class applies

Value = str | tuple[str, ...] | float  # a class name or SKIP; the class names of a multilabel sample; a number


def compute_checksum(content: bytes) -> str:
    """Return a short checksum of ``content``."""
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def compute_key(sample_id: str) -> str:
    """Return a second identifier for a sample, which no spreadsheet parses as a number or a date."""
    return f"k{compute_checksum(sample_id.encode(errors='backslashreplace'))}"


class Pick(NamedTuple):
    """A sample to be labelled."""

    id: str
    suggestion: Value | None  # the prediction
    confidence: float | None
    texts: tuple[str, ...]  # what the annotator reads, the main text first


class Row(NamedTuple):
    """A label as an annotator entered it. ``match_rows`` gives its id and label their canonical spelling."""

    location: str  # for messages, such as "row 4"
    id: str
    label: Value
    key: str = ""
    time: datetime | None = None  # when the label was last changed, if the file records it
    annotator: str | None = None


def format_cell(value: Value | None) -> str | float | None:
    """Return ``value`` as a cell that ``Schema.parse`` reads."""
    return ("; ".join(value) or NO_CLASS) if isinstance(value, tuple) else value


def get_text_field(position: int, first_name: str) -> str:
    """Return the column name of a pick's text at ``position``: "preview", "preview_2" and so on."""
    return f"{first_name}_{position + 1}" if position else first_name
