"""Write CSV files that are safe to open in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Collection, Mapping, Sequence

from lightning_mcdu.reporting.cells import escape_text

# Also after a semicolon, where Excel starts a new cell in many locales. The last four characters are full-width forms.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def escape_cell(text: str) -> str:
    """Return ``text`` on one line, with an apostrophe wherever a spreadsheet would start a formula.

    Example:
        >>> escape_cell("=1+1")
        "'=1+1"
    """
    return _FORMULA_START.sub(r"\1'", escape_text(text))


def _escape_lines(text: str) -> str:
    """Like ``escape_cell``, but keep line breaks and tabs. A spreadsheet may start a cell after either."""
    parts = re.split(r"(\r\n|[\r\n\t])", text)
    parts[::2] = map(escape_cell, parts[::2])
    return "".join(parts)


def render_csv(table: Mapping[str, Sequence[object]], multiline_columns: Collection[str] = ()) -> bytes:
    """Encode the columns of ``table`` as CSV. The byte order mark makes Excel read it as UTF-8.

    Args:
        table: The cells of each column, by heading.
        multiline_columns: The headings of the text columns that keep their line breaks.
    """
    columns = (
        [_escape_lines(str(cell)) for cell in cells] if name in multiline_columns else map(_format_cell, cells)
        for name, cells in table.items()
    )
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(table)
    writer.writerows(zip(*columns, strict=True))
    return text.getvalue().encode("utf-8-sig")


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    return escape_cell(value) if isinstance(value, str) else value
