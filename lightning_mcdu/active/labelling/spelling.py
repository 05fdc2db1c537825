"""Recognize names and numbers in the spellings that people and spreadsheets give them."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from decimal import Decimal

from lightning_mcdu.reporting.spreadsheet import escape_cell

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,4})?", re.IGNORECASE)


def normalize_text(text: str) -> str:
    """Normalize the letter case, whitespace and Unicode form of ``text``."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_cell(text: str) -> str:
    """Normalize ``text``, whether or not it has the apostrophes that prevent formulas."""
    return normalize_text(escape_cell(text.strip())).lstrip("'")


def parse_decimal(text: str) -> Decimal | None:
    """Parse a number with a decimal point or comma and no thousands separator, or return ``None``."""
    text = text.strip()
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


class NameMatcher:
    """Matches a cell to one of ``names``: exactly, or after escaping, normalization or number formatting."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._unindexed = list(self._names)  # indexed at the first inexact cell
        self._names_by_spelling: dict[Hashable, set[str]] = {}

    def add(self, name: str) -> None:
        """Add a name."""
        if name not in self._names:
            self._names.add(name)
            self._unindexed.append(name)

    def find(self, cell: str) -> str | None:
        """Return the name that matches ``cell``, or ``None`` unless there is exactly one."""
        if cell in self._names:
            return cell
        index = self._names_by_spelling
        while self._unindexed:
            name = self._unindexed.pop()
            for spelling in {normalize_cell(name), parse_decimal(name)} - {None}:
                index.setdefault(spelling, set()).add(name)
        matches = index.get(normalize_cell(cell)) or index.get(parse_decimal(cell), set())
        return next(iter(matches)) if len(matches) == 1 else None
