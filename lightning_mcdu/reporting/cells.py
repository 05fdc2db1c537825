"""Format users' text, numbers and samples as table cells, for all output formats."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from torch import Tensor

from lightning_mcdu.record import Record, select_ids
from lightning_mcdu.reporting.terms import HEADINGS, filter_defined_columns, get_class_name, get_task_terms

Table = dict[str, list[str]]  # the cells of each column, by heading

# Control characters, line separators, changes of writing direction, and surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: str, width: int | None = None) -> str:
    """Escape the unprintable characters of ``text``, and elide its middle if it is longer than ``width``."""
    if not text.isprintable():
        text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    if width is None or len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[head + 3 - width :]}"


def format_class_names(record: Record, labels: Sequence[int | None], width: int) -> list[str]:
    """Return the name of each class in ``labels``, in at most ``width`` characters. ``None`` becomes a dash."""
    if not record.info.class_names:
        return ["-" if label is None else str(label) for label in labels]
    names = _shorten_distinctly(tuple(record.info.class_names), width)
    return ["-" if label is None else names[label] for label in labels]


@lru_cache(16)
def _shorten_distinctly(names: tuple[str, ...], width: int) -> tuple[str, ...]:
    """Shorten ``names`` so that no two are equal: by showing where they first differ or, failing that, their index."""
    shortened = [escape_text(name, width) for name in names]
    groups = defaultdict(list)
    for index, name in enumerate(shortened):
        groups[name].append(index)
    for indices in (indices for indices in groups.values() if len(indices) > 1):
        full_names = [escape_text(names[index]) for index in indices]
        start = _count_common_characters(min(full_names), max(full_names))
        for index, name in zip(indices, full_names, strict=True):
            if len(name) > width:
                shortened[index] = f"{name[:3]}...{name[min(start, len(name) - width + 6) :]}"[:width]
    counts = Counter(shortened)
    suffixes = {index: f"#{index}" for index, name in enumerate(shortened) if counts[name] > 1}
    for index, suffix in suffixes.items():
        shortened[index] = shortened[index][: width - len(suffix)] + suffix
    return tuple(shortened)


def _count_common_characters(first: str, second: str) -> int:
    """Return the length of the common prefix."""
    return next(
        (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), len(first)
    )


def truncate_preview(text: str, width: int) -> str:
    """Truncate ``text`` to ``width`` characters on one line. Line breaks and tabs become spaces."""
    text = escape_text(" ".join(text.split()))
    return text if len(text) <= width else f"{text[: width - 3]}..."


def format_numbers(values: Sequence[float]) -> list[str]:
    """Format all ``values`` in the notation that suits the largest. NaN becomes a dash."""
    largest = max(map(abs, filter(math.isfinite, values)), default=0)
    spec = ".4f" if largest < 1000 else ".1f"
    if 0 < largest < 0.005 or largest >= 1e7:
        spec = ".2e"
    return ["-" if math.isnan(value) else f"{value:{spec}}" for value in values]


def format_number(value: float) -> str:
    """Format one value."""
    return format_numbers([value])[0]


def compute_histogram(values: NDArray[np.float64], num_bins: int = 30) -> tuple[list[int], list[float]]:
    """Return the counts and edges of equal bins over the range of finite ``values``. Equal values get one bin."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return [len(values)], [low, high]
    bin_indices = ((values - low) * (num_bins / (high - low))).astype(np.intp)  # a few times faster than np.histogram
    counts = np.bincount(np.minimum(bin_indices, num_bins - 1), minlength=num_bins)
    return counts.tolist(), [*(low + (high - low) / num_bins * edge for edge in range(num_bins)), high]


def get_ranking_values(record: Record, index: Tensor) -> dict[str, list[Any]]:
    """Return the unformatted columns of the samples ``index``: identifiers, then scores. A missing target is None."""
    rows = record.index.numpy().searchsorted(index.numpy())  # NumPy indexes small arrays several times faster
    names = filter_defined_columns(record, [name for name, column in record.columns.items() if column.ndim == 1])
    scores = {name: record.columns[name].numpy()[rows].tolist() for name in names}
    if "target" in scores:
        pairs = zip(scores["target"], scores["error"], strict=True)
        scores["target"] = [None if math.isnan(error) else target for target, error in pairs]
    table = {"rank": list(range(1, len(rows) + 1)), "index": scores["index"], "id": select_ids(record, rows)}
    if record.previews:
        table["preview"] = [record.previews.get(sample, "") for sample in scores["index"]]
    for name in filter_defined_columns(record, ("pred", "target")):
        table[name] = scores[name]
        if record.info.class_names:
            table[f"{name}_name"] = [None if label is None else get_class_name(record, label) for label in scores[name]]
    return table | scores


def format_ranking_table(
    record: Record, index: Tensor, scores: Sequence[str], id_width: int, preview_width: int, name_width: int
) -> Table:
    """Format the identifiers, predictions, targets and ``scores`` of the samples ``index``."""
    values = get_ranking_values(record, index)
    table = {name: list(map(str, values[name])) for name in ("rank", "index")}
    if values["id"] != values["index"]:
        table["id"] = [escape_text(str(value), id_width) for value in values["id"]]
    if record.previews:
        table["preview"] = [truncate_preview(text, preview_width) for text in values["preview"]]
    for name in filter_defined_columns(record, ("pred", "target")):
        if get_task_terms(record).has_classes:
            table[name] = format_class_names(record, values[name], name_width)
        else:
            table[name] = format_numbers([math.nan if value is None else value for value in values[name]])
    if "error" in values and "target" not in values:
        table["error"] = format_numbers(values["error"])
    for name in filter_defined_columns(record, scores):
        if name == "flip_rate":
            table[HEADINGS[name]] = [f"{fraction:.1%}" for fraction in values[name]]
        elif name == "num_boxes":
            table[HEADINGS[name]] = list(map(str, values[name]))
        else:
            table[HEADINGS.get(name, name)] = format_numbers(values[name])
    if record.info.adaptive:
        table["passes"] = list(map(str, values["passes"]))
    return table
