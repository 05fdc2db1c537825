"""Match the rows of a completed sheet to sample ids and labels."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.rows import Row
from lightning_mcdu.active.labelling.schemas import Schema, truncate_list
from lightning_mcdu.errors import MCDropoutError


def match_rows(rows: Sequence[Row], ids: IdIndex, id_by_key: Mapping[str, str], schema: Schema) -> list[Row]:
    """Return one row for each sample, with its id and label in canonical spelling.

    Raises:
        MCDropoutError: If a row has an unknown id or an invalid label, or contradicts another row. It names those rows.
    """
    rows_by_id: dict[str, list[Row]] = {}
    errors = []
    for row in rows:
        key = row.key.strip().casefold()
        keyed_id = (id_by_key.get(key) or ids.id_by_key.get(key)) if key else None
        sample_id = ids.find(row.id, keyed_id)
        if sample_id is None:
            errors.append(f"{row.location}: {row.id!r} is not the id of one of the project's samples")
            continue
        try:
            rows_by_id.setdefault(sample_id, []).append(row._replace(id=sample_id, label=schema.parse(row.label)))
        except MCDropoutError as error:
            errors.append(f"{row.location}: {error}")
    matched = []
    for sample_rows in filter(None, rows_by_id.values()):
        first, *others = _drop_revised_rows(sample_rows)
        for row in others:
            if row.label != first.label:
                errors.append(f"{row.location}: {row.id!r} is {row.label!r}, but {first.label!r} in {first.location}")
            elif row.time and first.time and row.time > first.time:
                first = row
        matched.append(first)
    if errors:
        lines = [f"{schema.hint} Correct these, and try again:", *truncate_list(errors)]
        if any("\ufffd" in error for error in errors):
            lines.append('Some letters could not be read: save the sheet as "CSV UTF-8", or pass its `encoding`.')
        raise MCDropoutError("\n".join(lines))
    return matched


def _drop_revised_rows(rows: list[Row]) -> list[Row]:
    """Keep the latest of each annotator's ``rows``, which are of one sample."""
    latest_times: dict[str, datetime] = {}
    for row in rows:
        if row.time and row.annotator:
            latest_times[row.annotator] = max(row.time, latest_times.get(row.annotator, row.time))
    return [row for row in rows if not row.time or latest_times.get(row.annotator or "", row.time) == row.time]
