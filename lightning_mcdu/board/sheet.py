"""Write selected samples as a sheet that ``LabellingProject.read_sheet`` accepts."""

from lightning_mcdu.active.labelling.csv_sheet import render_csv_sheet
from lightning_mcdu.active.labelling.rows import Pick
from lightning_mcdu.board.contents import read_contents
from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.presentation import describe_prediction
from lightning_mcdu.board.storage import Array
from lightning_mcdu.errors import MCDropoutError


def render_sheet(export: ExportView, rows: Array) -> bytes:
    """Return a CSV file with one line for each of ``rows``, in their order."""
    if not len(rows):
        raise MCDropoutError("The selection is empty, so there is no sheet to download.")
    ids = export.read_ids()
    columns = {
        name: export.read_array(name)[rows].tolist() for name in ("pred", "confidence") if name in export.columns
    }
    contents, _ = read_contents(export, export.read_array("index")[rows])
    picks = []
    for position, row in enumerate(rows.tolist()):
        values: dict[str, float] = {name: column[position] for name, column in columns.items()}
        confidence = round(values["confidence"], 3) if "confidence" in values else None
        suggestion = describe_prediction(export, values)["pred"]
        picks.append(Pick(str(ids[row]), suggestion, confidence, (contents[position].text or "",)))
    return render_csv_sheet(picks)
