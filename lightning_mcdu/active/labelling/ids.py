"""Identify a sample by a stored id, a cell that a spreadsheet rewrote, or a URL."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from urllib.parse import unquote

from lightning_mcdu.active.labelling.rows import compute_key
from lightning_mcdu.active.labelling.spelling import NameMatcher, normalize_cell, parse_decimal
from lightning_mcdu.errors import MCDropoutError

_MONTHS = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|[ety]|ust|[to]?e?m?ber)?"
# Numbers, dates, times, amounts, formulas and booleans, which a spreadsheet saves in its own format.
_CONVERTIBLE = re.compile(rf"([\d\W]|{_MONTHS}|[ap]m|[etz])++|[-=+@].*|true|false", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")


class IdIndex:
    """The ids of a dataset, and those that only the label file has.

    Raises:
        MCDropoutError: If an id is blank or repeated.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        for sample_id, occurrences in Counter(ids).items():
            if occurrences > 1 or not sample_id.strip():
                raise MCDropoutError(
                    f"`ids` must be unique and not blank; {occurrences} samples have the id {sample_id!r}. For files "
                    "in several directories, use their relative paths."
                )
        self.index_by_id = {sample_id: index for index, sample_id in enumerate(ids)}
        self._id_by_composed = {_compose(sample_id): sample_id for sample_id in ids if not sample_id.isascii()}
        self._matcher = NameMatcher(ids)

    def resolve(self, sample_id: str) -> str:
        """Return ``sample_id`` in the Unicode normal form that the dataset uses, or else in NFC."""
        if sample_id in self.index_by_id:
            return sample_id
        composed = _compose(sample_id)
        return self._id_by_composed.get(composed, composed)

    def register(self, stored_id: str) -> str:
        """Resolve an id of the label file, and make it known to ``find`` even if the dataset lacks it."""
        sample_id = self.resolve(stored_id)
        self._matcher.add(sample_id)
        return sample_id

    def find(self, cell: str, keyed_id: str | None = None) -> str | None:
        """Return the id that ``cell`` names, or ``None``. ``keyed_id`` is the id that the row's key names."""
        named_id = self._matcher.find(self.resolve(cell))
        if keyed_id is None or named_id == keyed_id or _was_edited(keyed_id, cell, named_id is not None):
            return named_id
        return keyed_id

    @cached_property
    def id_by_key(self) -> dict[str, str]:
        """The id of each key, for a sheet that this project did not write."""
        return {compute_key(sample_id): sample_id for sample_id in self.index_by_id}

    def split_url(self, url: str) -> tuple[str, str] | None:
        """Split ``url`` into a prefix and the longest id that follows a "/" or "=", or return ``None``."""
        for text in (unquote(url), url):
            for start in (0, *(match.end() for match in re.finditer("[/=]", text))):
                for candidate in (text[start:], f"/{text[start:]}"):
                    if (sample_id := self.resolve(candidate)) in self.index_by_id:
                        return text[:start], sample_id
        return None


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _was_edited(sample_id: str, cell: str, names_other_sample: bool) -> bool:
    """Return whether a person, and not a spreadsheet, changed ``sample_id`` to ``cell``, so that its key is stale."""
    original = normalize_cell(sample_id)
    saved = normalize_cell(cell)
    if original in (saved, re.sub(r"[.,'\s]", "", saved)):  # the second has no thousands separators
        return False
    id_number = parse_decimal(original)
    cell_number = parse_decimal(saved)
    if id_number is not None and cell_number is not None:
        # Rounded to the digits shown, as in 1.23457E+19, or to the 15 digits that spreadsheets keep.
        last_digit = Decimal(1).scaleb(int(cell_number.as_tuple().exponent))
        if abs(id_number - cell_number) <= max(last_digit / 2, abs(id_number).scaleb(-14)):
            return False
        if original.isdigit():
            return True
    has_same_pattern = _DIGITS.sub("0", original) == _DIGITS.sub("0", saved)
    if not _CONVERTIBLE.fullmatch(original):
        return names_other_sample or has_same_pattern
    has_same_numbers = sorted(_DIGITS.findall(original)) == sorted(_DIGITS.findall(saved))  # day and month may swap
    return names_other_sample and (original.isdigit() or (has_same_pattern and not has_same_numbers))
