"""Read Label Studio's JSON, JSON-MIN and CSV exports, and the files of its target storage."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from lightning_mcdu.active.labelling.csv_sheet import Table, convert_to_text, iterate_records
from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.label_studio import SKIP_CONTROL_NAME
from lightning_mcdu.active.labelling.rows import SKIP, Row, Value
from lightning_mcdu.active.labelling.schemas import truncate_list
from lightning_mcdu.errors import MCDropoutError, describe_error

# The fields of a flat export that are neither data nor answers, and those that `write_sheet` adds.
_METADATA_FIELDS = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "sample_id", "key"}


class Annotation(NamedTuple):
    """One submitted annotation."""

    location: str
    data: Mapping[str, Any]  # of its task
    answers: Mapping[str, Any]  # by control name; a flat export mixes them with the task's data
    time: datetime | None
    annotator: str | None


def parse_json_export(text: str) -> list[Annotation]:
    """Return the submitted annotations of a JSON or JSON-MIN export, or of a file of target storage."""
    location = "The file"
    annotations: list[Annotation] = []
    try:
        items = json.loads(text)
        items = items if isinstance(items, list) else [items]
        has_annotation_ids = any("annotation_id" in item for item in items)
        for position, item in enumerate(items, 1):
            is_annotation = "result" in item and "task" in item
            task = item["task"] | {"annotations": [item]} if is_annotation else item
            location = f"task {task.get('id', position)}"
            if isinstance(task.get("data"), dict):
                annotations += _read_task(location, task)
            elif task.get("annotation_id") or not has_annotation_ids:
                annotations.append(_read_flat_task(location, task))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise _make_format_error(location, describe_error(error)) from error
    return annotations


def read_table_export(table: Table) -> list[Annotation]:
    """Return the submitted annotations of a CSV export."""
    annotations = []
    for location, record in iterate_records(table):
        task = dict(zip(table.header, map(convert_to_text, record), strict=False))
        if task.get("annotation_id", "").strip():
            annotations.append(_read_flat_task(location, task))
    return annotations


def _read_task(location: str, task: dict[str, Any]) -> Iterator[Annotation]:
    """Yield the annotations of a task of the JSON export. A ground truth overrides the others."""
    annotations = task.get("annotations") or task.get("completions", ())  # the name before Label Studio 1.0
    submitted = [item for item in annotations if not item.get("was_cancelled")]
    for annotation in [item for item in submitted if item.get("ground_truth")] or submitted:
        answers: dict[str, list[Any]] = {}
        for result in annotation["result"]:
            if "from_name" in result:  # a relation has none
                answers.setdefault(result["from_name"], []).append(result["value"])
        time = _parse_time(annotation.get("updated_at"))
        yield Annotation(location, task["data"], answers, time, _parse_annotator(annotation.get("completed_by")))


def _read_flat_task(location: str, task: dict[str, Any]) -> Annotation:
    answers = {name: value for name, value in task.items() if name not in _METADATA_FIELDS and value not in ("", None)}
    return Annotation(
        location, task, answers, _parse_time(task.get("updated_at")), _parse_annotator(task.get("annotator"))
    )


def _parse_time(value: Any) -> datetime | None:
    """Parse an ISO 8601 time with a time zone. Without one, the row is ordered like a sheet's."""
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:  # absent, or reformatted by a spreadsheet
        return None
    return time if time.tzinfo else None


def _parse_annotator(value: Any) -> str | None:
    identifier = value.get("id") if isinstance(value, dict) else value
    return None if identifier in (None, "") else str(identifier)


def read_export_rows(annotations: Sequence[Annotation], ids: IdIndex, control: str) -> list[Row]:
    """Return a row for each annotation that answers ``control``. Answers to other controls are never labels.

    Raises:
        MCDropoutError: If only other controls were answered, or an annotation's sample is unknown.
    """
    rows = []
    unanswered = []
    location_by_prefix: dict[str, str] = {}
    for annotation in annotations:
        label = _read_label(annotation, control)
        if label is None:
            unanswered.append(annotation)
            continue
        data = annotation.data
        if data.get("sample_id", "") != "":
            sample_id = str(data["sample_id"])
        else:
            prefix, sample_id = _identify_by_url(annotation, ids, control)
            location_by_prefix.setdefault(prefix, annotation.location)
        rows.append(Row(annotation.location, sample_id, label, str(data.get("key", "")), *annotation[3:]))
    if len(location_by_prefix) > 1:
        prefixes = truncate_list([f"{prefix!r} in {location}" for prefix, location in location_by_prefix.items()])
        raise MCDropoutError(
            f"The tasks have no `sample_id`, and their URLs have different prefixes: {', '.join(prefixes)}. "
            "Files of the same name in different directories may be different samples, so use relative paths as `ids`."
        )
    if unanswered:
        _report_unanswered(unanswered, control, has_labels=bool(rows))
    return rows


def _report_unanswered(unanswered: Sequence[Annotation], control: str, has_labels: bool) -> None:
    locations = ", ".join(truncate_list([annotation.location for annotation in unanswered]))
    message = f"{len(unanswered)} annotation(s) have no answer to the control {control!r}: {locations}."
    other_names = sorted({name for annotation in unanswered for name in annotation.answers} - {control})
    if other_names:
        message += f" They have {other_names}. If the control was renamed, pass its name as `control`."
        if not has_labels:
            raise MCDropoutError(message)
    warnings.warn(message, stacklevel=5)


def _read_label(annotation: Annotation, control: str) -> Value | None:
    answers = annotation.answers
    if answers.get(SKIP_CONTROL_NAME) and _flatten_answer(answers[SKIP_CONTROL_NAME], annotation.location) == [SKIP]:
        return SKIP
    # The column names of a CSV export are in lower case.
    items = _flatten_answer(answers.get(control, answers.get(control.casefold(), [])), annotation.location)
    if len(items) == 1 and not isinstance(items[0], str):
        return float(items[0])
    return tuple(map(str, items)) or None


def _flatten_answer(answer: Any, location: str) -> list[str | float]:
    """Return the choices or the number of an answer. The flat exports abbreviate one choice to a string."""
    if isinstance(answer, str) and answer.startswith(('{"', '[{"')):  # CSV holds other answers as JSON
        try:
            answer = json.loads(answer)
        except ValueError as error:
            raise _make_format_error(location, describe_error(error)) from error
    if isinstance(answer, list):
        return [item for part in answer for item in _flatten_answer(part, location)]
    if isinstance(answer, dict):
        if answer.keys() not in ({"choices"}, {"number"}, {"rating"}):  # such as a region, or a choice for a region
            raise _make_format_error(location, f"its answer has {list(answer)}, and not only choices or a number")
        return _flatten_answer(list(answer.values()), location)
    return [] if answer is None else [answer]


def _identify_by_url(annotation: Annotation, ids: IdIndex, control: str) -> tuple[str, str]:
    """Return the prefix and the id in the URL of a task that source storage created."""
    urls = [value for name, value in annotation.data.items() if name != control and isinstance(value, str)]
    urls = [url for url in urls if url.startswith("/") or "://" in url[:16]]
    matches = {match for url in urls if (match := ids.split_url(url))}
    if len(matches) != 1:
        cause = f"it has no `sample_id`, and its URLs {urls!r:.200} do not name exactly one of the project's ids"
        raise _make_format_error(annotation.location, cause)
    return matches.pop()


def _make_format_error(location: str, cause: str) -> MCDropoutError:
    return MCDropoutError(
        f"{location.capitalize()} is not as Label Studio exports the tasks of `write_sheet` ({cause}). Import those "
        "tasks, and export the project as JSON, JSON-MIN or CSV."
    )
