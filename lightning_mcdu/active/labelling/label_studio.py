"""Write sheets as Label Studio tasks, with their labelling configuration."""

import json
import mimetypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from lightning_mcdu.active.labelling.log import Sheet
from lightning_mcdu.active.labelling.rows import NO_CLASS, SKIP, Pick, Value, compute_key, get_text_field
from lightning_mcdu.active.labelling.schemas import Schema
from lightning_mcdu.active.labelling.store import encode_json

LOCAL_FILES_PREFIX = "/data/local-files/?d="
CONTROL_NAME = "label"
SKIP_CONTROL_NAME = "label_skip"  # a number field cannot hold "skip"

_OBJECT_NAME = "sample"
_MODEL_VERSION = "lightning_mcdu"


def get_model_version(sheets: Sequence[Sheet]) -> str:
    """Return the model version of all rounds. A Label Studio project offers only that of its first import."""
    first = next((sheet for sheet in sheets if sheet.file.endswith(".json")), None)
    if first is None:
        return _MODEL_VERSION
    return first.model_version or f"round {first.round}"  # the version of a sheet in format 1


def render_tasks(picks: Sequence[Pick], url_prefix: str, model_version: str) -> bytes:
    """Return a JSON file with one task for each pick, and the suggestion as its pre-annotation."""
    tasks = []
    for pick, fields in zip(picks, _list_fields(picks, url_prefix), strict=True):
        # Not `id`, which the flat exports overwrite with the task's number.
        task: dict[str, Any] = {"data": {**fields, "sample_id": pick.id, "key": compute_key(pick.id)}}
        if pick.suggestion is not None:
            result = {"from_name": CONTROL_NAME, "to_name": _OBJECT_NAME, **_encode_suggestion(pick.suggestion)}
            score = {} if pick.confidence is None else {"score": pick.confidence}
            task["predictions"] = [{"model_version": model_version, **score, "result": [result]}]
        tasks.append(task)
    return encode_json(tasks, indent=2)


def has_same_data(path: Path, content: bytes) -> bool:
    """Return whether the tasks in ``path`` display the same data as those in ``content``."""
    try:
        saved, rendered = ([task["data"] for task in json.loads(each)] for each in (path.read_bytes(), content))
    except ValueError, TypeError, LookupError:  # the file was overwritten, and holds no tasks
        return False
    return saved == rendered


def _encode_suggestion(value: Value) -> dict[str, Any]:
    if isinstance(value, str | tuple):
        choices = [value] if isinstance(value, str) else list(value)
        return {"type": "choices", "value": {"choices": choices or [NO_CLASS]}}
    return {"type": "number", "value": {"number": value}}


def render_config(picks: Sequence[Pick], schema: Schema) -> bytes:
    """Return the XML labelling configuration for the tasks of ``render_tasks``."""
    view = ElementTree.Element("View")
    for position, field in enumerate(_list_fields(picks, "")[0]):
        tag = field.partition("_")[0].title()
        ElementTree.SubElement(view, tag, name=get_text_field(position, _OBJECT_NAME), value=f"${field}")
    if schema.task == "regression":
        ElementTree.SubElement(view, "Number", name=CONTROL_NAME, toName=_OBJECT_NAME, step="any")
        _add_choices(view, SKIP_CONTROL_NAME, [SKIP], choice="single")
    elif schema.task == "multilabel":
        _add_choices(view, CONTROL_NAME, [*schema.class_names, NO_CLASS, SKIP], choice="multiple", required="true")
    else:
        _add_choices(view, CONTROL_NAME, [*schema.class_names, SKIP], choice="single")
    ElementTree.indent(view)
    return f"{ElementTree.tostring(view, encoding='unicode')}\n".encode()


def _add_choices(view: ElementTree.Element, name: str, values: Sequence[str], **attributes: str) -> None:
    choices = ElementTree.SubElement(view, "Choices", {"name": name, "toName": _OBJECT_NAME, **attributes})
    for value in values:
        ElementTree.SubElement(choices, "Choice", value=value)


def _list_fields(picks: Sequence[Pick], url_prefix: str) -> list[dict[str, str]]:
    """Return what each task displays, by field name: the URL of a media file, and the texts."""
    media_type = detect_media_type(picks)
    has_texts = any(text not in ("", pick.id) for pick in picks for text in pick.texts)
    tasks = []
    for pick in picks:
        fields = {}
        if media_type:
            is_url = "://" in pick.id
            fields[media_type] = pick.id if is_url else url_prefix + quote(pick.id.lstrip("/"), errors="replace")
        if has_texts:
            fields |= {get_text_field(position, "text"): text for position, text in enumerate(pick.texts)}
        tasks.append(fields or {"text": pick.id})
    return tasks


def detect_media_type(picks: Sequence[Pick]) -> str | None:
    """Return "image", "audio" or "video" if the ids name such files."""
    types = ((mimetypes.guess_type(pick.id)[0] or "").partition("/")[0] for pick in picks)
    return next((kind for kind in types if kind in ("image", "audio", "video")), None)


def list_display_warnings(picks: Sequence[Pick], url_prefix: str) -> Iterator[str]:
    """Yield the reasons why Label Studio will not display the media files of ``picks``."""
    if detect_media_type(picks) is None:
        return
    if url_prefix == LOCAL_FILES_PREFIX and any("/" not in pick.id for pick in picks):
        yield (
            "Label Studio serves no file that is directly in its document root, so it will not display these samples. "
            f"Make the root the parent of their directory, and pass url_prefix='{LOCAL_FILES_PREFIX}DIRECTORY/'."
        )
    if any(mimetypes.guess_type(pick.id)[0] == "image/tiff" for pick in picks):
        yield "Most browsers do not display TIFF images. Serve PNG or JPEG copies of them under the same ids."
