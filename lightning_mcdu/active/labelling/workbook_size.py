"""Count the cells that the worksheets of an .xlsx or .ods workbook span, without allocating them."""

import re
from typing import IO
from xml.parsers import expat

from lightning_mcdu.errors import MCDropoutError

_CELL_REFERENCE = re.compile(r"([A-Z]{1,7})(\d{1,10})", re.ASCII | re.IGNORECASE)
_XLSX_VALUE_TAGS = ("v", "is", "f")


class CellCounter:
    """Raises ``MCDropoutError`` once the worksheets span more than ``max_count`` cells in total.

    A worksheet spans the cells from A1 to the last row and the last column that have a value.
    """

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._count = 0

    def add_document(self, file: IO[bytes], name: str) -> None:
        """Count the cells in ``file``, the XML member ``name`` of the workbook's archive."""
        self._start_worksheet(name)
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._read_element
        parser.ParseFile(file)

    def _start_worksheet(self, name: str) -> None:
        self._name = name
        self._row = self._column = 0  # the number of the current cell, from 1
        self._height = self._width = 0

    def _read_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "row":  # .xlsx
                self._row = _read_number(attributes, "r", self._row + 1)
                self._column = 0
            case "c":
                self._column += 1
                if reference := _CELL_REFERENCE.fullmatch(attributes.get("r", "")):
                    self._column = _parse_column(reference[1])
                    self._row = int(reference[2])
            case name if name in _XLSX_VALUE_TAGS:
                self._add_value()
            case "table" if "table:name" in attributes:  # .ods
                self._start_worksheet(attributes["table:name"])
            case "table-row":
                self._row += _read_number(attributes, "table:number-rows-repeated", 1)
                self._column = 0
            case "table-cell" | "covered-table-cell":
                self._column += _read_number(attributes, "table:number-columns-repeated", 1)
                if any(key.startswith("office:") or key == "table:formula" for key in attributes):
                    self._add_value()

    def _add_value(self) -> None:
        self._count -= self._height * self._width
        self._height = max(self._height, self._row)
        self._width = max(self._width, self._column)
        self._count += self._height * self._width
        if self._count > self._max_count:
            raise MCDropoutError(
                f"The workbook is too large: the worksheet {self._name!r} spans {self._height:,} rows and "
                f"{self._width:,} columns, and the limit is {self._max_count:,} cells in all worksheets. Delete the "
                "cells outside the table."
            )


def _read_number(attributes: dict[str, str], key: str, default: int) -> int:
    text = attributes.get(key, "")
    return int(text) if re.fullmatch(r"\d{1,20}", text, re.ASCII) else default


def _parse_column(letters: str) -> int:
    """Return the number of the column ``letters``: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
