"""Convert scores, labels, images, maps and reports to the JSON values that the page shows."""

import base64
import io
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from PIL import Image  # a requirement of TensorBoard

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.storage import Array
from lightning_mcdu.reporting.cells import escape_text
from lightning_mcdu.reporting.terms import get_class_name, get_task_terms

_MAX_MAP_SIDE = 256
_MAX_TOKEN_COUNT = 4096
_MAX_NAMED_CLASS_COUNT = 4096
# As `reporting.layout` writes them: a label with its indented lines, and a table's underlined heading with its rows.
_REPORT_ENTRY = re.compile(r"^  (\S.{12}) (.*(?:\n {16}.*)*)", re.MULTILINE)
_REPORT_TABLE = re.compile(r"\n.*\n +--[- ]*(?:\n.*)*")


def encode_number(value: float) -> float | None:
    """Return ``value``, or ``None`` if JSON cannot represent it."""
    return value if math.isfinite(value) else None


def format_class(export: ExportView, label: int) -> str:
    """Return the printable name of the class ``label``, or its index if it has none."""
    has_name = 0 <= label < len(export.info.class_names or ())
    return escape_text(get_class_name(export, label)) if has_name else str(label)


def describe_prediction(export: ExportView, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``pred``, ``target`` and ``is_wrong`` of the sample with ``values``. Each may be ``None``."""
    has_classes = get_task_terms(export).has_classes
    has_label = not math.isnan(values.get("error", math.nan))
    description: dict[str, Any] = {"pred": None, "target": None, "is_wrong": None}
    for name in ("pred", "target") if has_label else ("pred",):
        if name in values:
            description[name] = format_class(export, int(values[name])) if has_classes else f"{values[name]:.4g}"
    if has_classes and has_label and "pred" in values:
        description["is_wrong"] = values["error"] > 0
    return description


def list_classes(export: ExportView, column: str) -> list[tuple[int, str]]:
    """Return the index and name of each class that occurs in ``column``, which is ``pred`` or ``target``."""
    if not get_task_terms(export).has_classes or column not in export.columns:
        return []
    labels = export.read_array(column)
    if column == "target":
        labels = labels[~np.isnan(export.read_array("error"))]
    return [(label, format_class(export, label)) for label in np.flatnonzero(np.bincount(labels.astype(int))).tolist()]


def encode_image(image: Array | None) -> str | None:
    """Return a data URL for ``image``, which is ``[height, width, 1 or 3]``."""
    if image is None:
        return None
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(buffer, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_maps(export: ExportView, maps: Mapping[str, Array]) -> dict[str, Any] | None:
    """Return the maps as flat lists: the first tokens, or a subsampled image. A volume gives its middle slice."""
    if not maps:
        return None
    layers = {}
    for name, layer in maps.items():
        while layer.ndim > 2:
            layer = layer[len(layer) // 2]
        stride = math.ceil(max(*layer.shape, 1) / _MAX_MAP_SIDE)
        layers[name] = layer[::stride, ::stride] if layer.ndim == 2 else layer.reshape(-1)[:_MAX_TOKEN_COUNT]
    first_class = get_task_terms(export).first_class_in_maps
    labels, counts = np.unique(layers.get("pred", np.zeros(0)).astype(int), return_counts=True)
    frequent_labels = labels[np.argsort(-counts)[:_MAX_NAMED_CLASS_COUNT]].tolist()
    classes = [
        (label, format_class(export, label - first_class) if label >= first_class else "none")
        for label in frequent_labels
    ]
    values = {name: np.nan_to_num(layer.astype(float)).round(6).ravel().tolist() for name, layer in layers.items()}
    return {"shape": next(iter(layers.values())).shape, "layers": values, "classes": classes}


def parse_findings(report: str) -> list[tuple[str, str]]:
    """Return the label and the text of each entry in the findings and the advice of ``report``, without tables.

    Example:
        >>> parse_findings("Title\\n  Accuracy      90% of\\n                10 samples.\\n\\nDetails")
        [('Accuracy', '90% of 10 samples.')]
    """
    findings, *sections = report.split("\n\n")
    advice = (section for section in sections if section.startswith("Advice\n"))
    entries = []
    for label, body in _REPORT_ENTRY.findall("\n".join([findings, *advice])):
        text = " ".join(_REPORT_TABLE.sub("", body).split())
        if not text.endswith(":"):  # otherwise it only introduces a table
            entries.append((label.strip(), text))
    return entries
