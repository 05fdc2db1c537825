"""Sheets that were saved as workbooks. LibreOffice 7.4 converted the files in ``workbooks`` from their CSV file."""

import shutil
import sys
import zipfile
from types import SimpleNamespace
from xml.sax.saxutils import escape

import pytest
import python_calamine
from labelling_helpers import FIXTURES, get_targets, open_project, read_records

from lightning_mcdu import MCDropoutError
from lightning_mcdu.active.labelling import reading, workbook

pytestmark = pytest.mark.usefixtures("use_temporary_directory")

WORKBOOKS = FIXTURES / "workbooks"


def render_cell(value):
    if isinstance(value, str):
        return f'<table:table-cell office:value-type="string"><text:p>{escape(value)}</text:p></table:table-cell>'
    return f'<table:table-cell office:value-type="float" office:value="{value}"/>'


def write_workbook(**worksheets):
    tables = []
    for name, rows in worksheets.items():
        content = "".join(f"<table:table-row>{''.join(map(render_cell, row))}</table:table-row>" for row in rows)
        tables.append(f'<table:table table:name="{name}">{content}</table:table>')
    with zipfile.ZipFile("sheet.ods", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{''.join(tables)}</office:spreadsheet>")
    return "sheet.ods"


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx", "sheet.ods"])
def test_a_workbook_gives_the_labels_of_its_csv_file(name):
    ids = [record["id"] for record in read_records(WORKBOOKS / "sheet.csv")]
    project = open_project(ids)
    project.read_sheet(WORKBOOKS / name)
    assert get_targets(project) == {sample_id: index % 3 for index, sample_id in enumerate(ids)}


def test_every_worksheet_with_a_header_is_read_and_numeric_cells_are_exact():
    path = write_workbook(
        notes=[["Weights in kg"]],
        empty=[],
        first=[["Round 1"], [""], ["Label", "ID"], [1.234, 7], ["", 8], [0, 9]],
        second=[["id", "label"], ["10", "2,5"]],
    )
    project = open_project([7, 8, 9, 10], task="regression")
    project.read_sheet(path)
    assert get_targets(project) == pytest.approx({"7": 1.234, "9": 0, "10": 2.5})


def test_numeric_cells_match_class_names():
    project = open_project(class_names=[1, 2, 10], task="multilabel")
    project.read_sheet(write_workbook(sheet=[["id", "label"], ["a.png", 10], ["b.png", "1;2"]]))
    assert get_targets(project) == {"a.png": [0, 0, 1], "b.png": [1, 1, 0]}


def test_an_error_names_the_worksheet_and_the_row():
    path = write_workbook(ann=[["id", "label"], ["a.png", "cat"]], bob=[["Title"], ["id", "label"], ["a.png", "dog"]])
    with pytest.raises(MCDropoutError, match=r"row 3 of 'bob'.* but 'cat' in row 2 of 'ann'"):
        open_project().read_sheet(path)
    with pytest.raises(MCDropoutError, match="No worksheet"):
        open_project().read_sheet(write_workbook(sheet=[["id", "class"]]))


def test_a_truncated_workbook_is_refused(tmp_path):
    (tmp_path / "sheet.xlsx").write_bytes((WORKBOOKS / "sheet.xlsx").read_bytes()[:2000])
    with pytest.raises(MCDropoutError, match=r"cannot be read as an \.xlsx or \.ods workbook"):
        open_project().read_sheet("sheet.xlsx")


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (reading, "MAX_TEXT_BYTES", "sheet.csv"),
        (reading, "MAX_WORKBOOK_BYTES", "sheet.xlsx"),
        (workbook, "MAX_UNPACKED_BYTES", "sheet.ods"),
        (workbook, "MAX_CELL_COUNT", "sheet.xlsx"),
    ],
)
def test_a_file_past_a_limit_is_refused(module, limit, name, monkeypatch):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(MCDropoutError, match="too large"):
        open_project().read_sheet(WORKBOOKS / name)


def copy_with_replacement(name, member_name, old, new):
    with zipfile.ZipFile(WORKBOOKS / name) as source, zipfile.ZipFile(name, "w") as target:
        for member in source.infolist():
            content = source.read(member).decode("latin-1")
            if member.filename == member_name:
                assert old in content
                content = content.replace(old, new + old)
            target.writestr(member, content.encode("latin-1"))
    return name


def append_xlsx_cell(row, column, content):
    cell = f'<row r="{row}"><c r="{column}{row}">{content}</c></row>'
    return copy_with_replacement("sheet.xlsx", "xl/worksheets/sheet1.xml", "</sheetData>", cell)


def append_ods_cell(cell):
    rows = (
        '<table:table-row table:number-rows-repeated="99986"><table:table-cell/></table:table-row>'
        f'<table:table-row><table:table-cell table:number-columns-repeated="999"/>{cell}</table:table-row>'
    )
    return copy_with_replacement("sheet.ods", "content.xml", "</table:table>", rows)


def test_a_distant_value_is_refused_before_its_worksheet_is_allocated(monkeypatch):
    monkeypatch.setattr(python_calamine, "CalamineWorkbook", SimpleNamespace(from_filelike=None))
    for path in (append_xlsx_cell(100_000, "ALL", "<v>1</v>"), append_ods_cell(render_cell(1))):
        with pytest.raises(MCDropoutError, match="spans 100,000 rows and 1,000 columns"):
            open_project().read_sheet(path)


def test_a_distant_empty_cell_does_not_count():
    ids = [record["id"] for record in read_records(WORKBOOKS / "sheet.csv")]
    for path in (append_xlsx_cell(100_000, "ALL", ""), append_ods_cell("<table:table-cell/>")):
        project = open_project(ids)
        project.read_sheet(path)
        assert len(get_targets(project)) == len(ids)
        shutil.rmtree(project.folder)


def test_the_cell_limit_applies_to_all_worksheets_together(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_CELL_COUNT", 4)
    rows = [["id", "label"], ["a.png", "cat"]]
    assert open_project().read_sheet(write_workbook(first=rows)) == 1
    with pytest.raises(MCDropoutError, match="too large: the worksheet 'second'"):
        open_project().read_sheet(write_workbook(first=rows, second=rows))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(MCDropoutError, match='extra "workbooks"'):
        open_project().read_sheet(shutil.copy(WORKBOOKS / "sheet.xlsx", "without_suffix"))
