"""Write sheets as CSV, and read the rows of a CSV file or a worksheet."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lightning_mcdu.active.labelling.rows import Pick, Row, compute_key, format_cell, get_text_field
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.reporting.spreadsheet import render_csv

Cell = str | float  # only a workbook has numbers

_DELIMITERS = ",;\t|"
_MAX_HEADER_LENGTH = 100_000


class Table(NamedTuple):
    """The records below a header."""

    header: list[str]  # in lower case
    header_location: str
    records: list[tuple[str, Sequence[Cell]]]  # each with its location
    delimiter: str | None = None  # None for a worksheet


def render_csv_sheet(picks: Sequence[Pick]) -> bytes:
    """Return a CSV file with one row for each pick, and an empty ``label`` column."""
    ids, suggestions, confidences, texts = zip(*picks, strict=True)
    text_columns = filter(any, zip(*texts, strict=True))
    previews = {get_text_field(position, "preview"): cells for position, cells in enumerate(text_columns)}
    table: dict[str, Sequence[object]] = {"id": ids, **previews, "label": [""] * len(ids)}
    table["suggestion"] = list(map(format_cell, suggestions))
    table["confidence"] = ["" if confidence is None else str(confidence) for confidence in confidences]
    table["key"] = list(map(compute_key, ids))
    return render_csv(table, multiline_columns=previews)


def parse_csv(text: str) -> Table:
    """Parse a CSV file. Title lines may precede its header."""
    lines = io.StringIO(text, newline="").readlines()
    header_index, delimiter, header = _find_header(lines)
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    records: list[tuple[str, Sequence[Cell]]] = []
    previous_limit = csv.field_size_limit(2**31 - 1)  # a preview may be a whole document
    try:
        for row_number, record in enumerate(reader, header_index + 2):
            records.append((f"row {row_number}", record))
    except csv.Error as error:
        row_number = header_index + 2 + len(records)
        raise MCDropoutError(f"Row {row_number} is not valid CSV ({error}). Check its quotation marks.") from error
    finally:
        csv.field_size_limit(previous_limit)
    return Table(header, f"row {header_index + 1}", records, delimiter)


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line index, delimiter and column names of the header."""
    for line_index, line in enumerate(lines):
        if len(line) > _MAX_HEADER_LENGTH or "\0" in line or "id" not in line.casefold():
            continue
        for delimiter in _DELIMITERS:
            header = normalize_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if is_header(header):
                return line_index, delimiter, header
    raise MCDropoutError(
        'No row names the columns `id` and `label`. Keep the sheet\'s heading row, and save it as "CSV UTF-8" or pass '
        "its `encoding`."
    )


def normalize_header(record: Iterable[Cell]) -> list[str]:
    """Return the column names in ``record``, in lower case."""
    return [str(cell).strip(" \t\r\n\xa0\ufeff").casefold() for cell in record]


def is_header(names: Sequence[str]) -> bool:
    """Return whether these are the column names of a sheet or of a Label Studio export."""
    return "annotation_id" in names or {"id", "label"} <= set(names) or {"sample_id", "label"} <= set(names)


def iterate_records(table: Table) -> Iterator[tuple[str, Sequence[Cell]]]:
    """Yield the records of ``table``, without the headers that concatenated sheets repeat."""
    return (item for item in table.records if normalize_header(item[1]) != table.header)


def read_rows(table: Table, label_may_have_delimiter: bool) -> list[Row]:
    """Return the rows of a sheet that have a label.

    Args:
        table: The sheet.
        label_may_have_delimiter: Whether a label, such as "1,5" or "cat;dog", is split in two if it has no quotes.
    """
    header = table.header
    for name in ("id", "label", "key"):
        if header.count(name) > 1 or (name != "key" and name not in header):
            raise MCDropoutError(
                f"{table.header_location.capitalize()} must name one column `{name}`; it names {header.count(name)}."
            )
    rows = []
    for location, record in iterate_records(table):
        cells = dict(zip(header, record, strict=False))
        label = cells.get("label", "")
        if not str(label).strip():
            continue
        if label_may_have_delimiter and table.delimiter and any(str(cell).strip() for cell in record[len(header) :]):
            raise MCDropoutError(
                f"{location.capitalize()} has more cells than the header. Put a label that contains "
                f"{table.delimiter!r} in quotation marks."
            )
        rows.append(Row(location, convert_to_text(cells.get("id", "")), label, str(cells.get("key", ""))))
    return rows


def convert_to_text(cell: Cell) -> str:
    """Return ``cell`` as text, and a whole number without a decimal point."""
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")
