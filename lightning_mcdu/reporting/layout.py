"""Lay out fixed-width paragraphs and tables."""

import re
import textwrap
from functools import lru_cache

from lightning_mcdu.reporting.cells import Table, escape_text

REPORT_WIDTH = 100
_LABEL_WIDTH = 13
_TEXT_CELL = re.compile(r"^-?[^-\d\n]", re.MULTILINE)


def wrap_paragraph(text: str, indent: str = "") -> tuple[str, ...]:
    """Wrap ``text`` into lines. The first starts with ``indent``, and the others with as many spaces."""
    line = indent + escape_text(text)
    return (line,) if len(line) <= REPORT_WIDTH else _wrap_lines(escape_text(text), indent)


@lru_cache(256)  # wrapping is slow, and most long paragraphs are the same in every report
def _wrap_lines(text: str, indent: str) -> tuple[str, ...]:
    hanging_indent = " " * len(indent)
    wrapper = textwrap.TextWrapper(REPORT_WIDTH, indent, hanging_indent, break_on_hyphens=False)
    return tuple(wrapper.wrap(text))


def format_labelled_line(label: str, text: str) -> str:
    """Return ``label`` and ``text`` on one line, without wrapping."""
    return f"  {label:<{_LABEL_WIDTH}} {escape_text(text)}"


def format_entry(label: str, text: str) -> tuple[str, ...]:
    """Return the wrapped lines of ``text``, to the right of ``label``. An empty ``text`` has none."""
    return wrap_paragraph(text, format_labelled_line(label, "")) if text else ()


def format_table(table: Table, indent_to_label: bool = False) -> list[str]:
    """Return the lines of ``table`` under underlined headings. Text is left-aligned, and numbers right-aligned."""
    widths = [max(map(len, [heading, *cells])) for heading, cells in table.items()]
    alignments = ["<" if _TEXT_CELL.search("\n".join(cells)) else ">" for cells in table.values()]
    row_format = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
    row_format = (format_labelled_line("", "") if indent_to_label else "  ") + row_format
    rules = ["-" * width if heading else "" for heading, width in zip(table, widths, strict=True)]
    return [row_format.format(*cells).rstrip() for cells in (table, rules, *zip(*table.values(), strict=True))]
