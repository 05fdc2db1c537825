"""Read the sheets in .xlsx and .ods workbooks, with python-calamine."""

import datetime
import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.parsers import expat

from lightning_mcdu.active.labelling.csv_sheet import Cell, Table, is_header, normalize_header
from lightning_mcdu.active.labelling.workbook_size import CellCounter
from lightning_mcdu.errors import MCDropoutError, describe_error

MAX_UNPACKED_BYTES = 200 * 10**6
MAX_CELL_COUNT = 10**7


def read_workbook(path: Path) -> list[Table]:
    """Return the table of each worksheet that has a sheet's header.

    Raises:
        MCDropoutError: If there is none, the file is too large or corrupt, or python-calamine is not installed.
    """
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError as error:
        raise MCDropoutError(
            'Reading a workbook needs python-calamine. Install the extra "workbooks", or save the sheet as "CSV UTF-8".'
        ) from error
    try:
        with CalamineWorkbook.from_filelike(_unpack_archive(path)) as workbook:
            worksheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names)
            tables = [table for worksheet in worksheets for table in _read_table(worksheet)]
    except (CalamineError, zipfile.BadZipFile, zlib.error, expat.ExpatError, EOFError, RuntimeError) as error:
        raise MCDropoutError(
            f"The file cannot be read as an .xlsx or .ods workbook ({describe_error(error)}). Save it again in one of "
            "these formats, without a password."
        ) from error
    if not tables:
        raise MCDropoutError("No worksheet of the workbook has a row that names the columns `id` and `label`.")
    return tables


def _unpack_archive(path: Path) -> io.BytesIO:
    """Return an uncompressed copy of the archive's XML members, after checking their size and their number of cells.

    calamine enforces no declared size, and allocates every cell up to a worksheet's last row and column.
    """
    buffer = io.BytesIO()
    counter = CellCounter(MAX_CELL_COUNT)
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(buffer, "w") as unpacked:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise MCDropoutError(
                f"The workbook is too large: it unpacks to {size / 1e6:,.0f} MB, and the limit is "
                f'{MAX_UNPACKED_BYTES / 1e6:.0f} MB. Save the sheet as "CSV UTF-8".'
            )
        for member in archive.infolist():
            is_xml = member.filename.lower().endswith((".xml", ".rels")) and member.file_size > 0
            if is_xml:
                with archive.open(member) as source:
                    counter.add_document(source, member.filename)
            if is_xml or member.filename == "mimetype":
                with archive.open(member) as source, unpacked.open(member.filename, "w") as target:
                    shutil.copyfileobj(source, target)
    buffer.seek(0)
    return buffer


def _read_table(worksheet: Any) -> Iterator[Table]:
    """Yield the records below the header of ``worksheet``, if it has one."""
    first_number = worksheet.start[0] + 1 if worksheet.start else 1
    records = (
        (f"row {number} of {worksheet.name!r}", list(map(_convert_cell, record)))
        for number, record in enumerate(worksheet.to_python(preserve_errors=True), first_number)
    )
    for location, record in records:
        if is_header(header := normalize_header(record)):
            yield Table(header, location, list(records))


def _convert_cell(value: Any) -> Cell:
    if isinstance(value, bool | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return value if isinstance(value, str | float | int) else str(value.value)  # the last is an error, such as #REF!
