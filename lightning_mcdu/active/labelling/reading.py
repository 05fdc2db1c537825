"""Read the rows of a completed sheet, in any supported file format."""

import zipfile
from pathlib import Path

from lightning_mcdu.active.labelling.csv_sheet import parse_csv, read_rows
from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.label_studio_exports import parse_json_export, read_export_rows, read_table_export
from lightning_mcdu.active.labelling.rows import Row
from lightning_mcdu.active.labelling.schemas import Schema, find_ambiguous_numbers, truncate_list
from lightning_mcdu.active.labelling.workbook import read_workbook
from lightning_mcdu.errors import MCDropoutError

MAX_WORKBOOK_BYTES = 20 * 10**6
MAX_TEXT_BYTES = 500 * 10**6

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_file(path: Path, encoding: str, control: str, ids: IdIndex, schema: Schema) -> list[Row]:
    """Return the rows of ``path`` that have a label. The arguments are those of ``read_sheet`` and its project."""
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES or zipfile.is_zipfile(path)
    max_bytes = MAX_WORKBOOK_BYTES if is_workbook else MAX_TEXT_BYTES
    if (size := path.stat().st_size) > max_bytes:
        raise MCDropoutError(
            f"The file is too large: it has {size / 1e6:,.0f} MB, and the limit for its format is "
            f"{max_bytes / 1e6:.0f} MB. Split it into several files."
        )
    if is_workbook:
        tables = read_workbook(path)
    else:
        # Undecodable bytes are harmless in other columns. In an id or a label, they are reported.
        text = path.read_bytes().decode(encoding, errors="replace").removeprefix("\ufeff")
        is_storage_file = not path.suffix and text.lstrip().startswith(("{", "["))
        if path.suffix.lower() == ".json" or is_storage_file:
            return read_export_rows(parse_json_export(text), ids, control)
        tables = [parse_csv(text)]
    rows = []
    for table in tables:
        if "annotation_id" in table.header:
            rows += read_export_rows(read_table_export(table), ids, control)
        else:
            rows += read_rows(table, label_may_have_delimiter=schema.task != "multiclass")
    if schema.task == "regression":
        check_numbers(rows, tables[0].delimiter)
    return rows


def check_numbers(rows: list[Row], delimiter: str | None) -> None:
    """Raise for a label whose point or comma may separate thousands. Locales with a decimal comma delimit by ";"."""
    ambiguous = find_ambiguous_numbers((row.label for row in rows), None if delimiter == ";" else ".")
    if locations := [f"{row.location}: {row.label!r}" for row in rows if row.label in ambiguous]:
        raise MCDropoutError(
            "The separator in these numbers may be for decimals or for thousands. For decimals add a zero at the end, "
            f"and for thousands remove it: {'; '.join(truncate_list(locations))}."
        )
