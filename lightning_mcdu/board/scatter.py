"""The plot of aleatoric against epistemic uncertainty. It is binned, so its size does not depend on the dataset's."""

from typing import Any

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.storage import Array
from lightning_mcdu.reporting.terms import get_task_terms

_BIN_COUNT = 100  # on each axis

Box = tuple[float, float, float, float]  # the minimum and maximum of x, and then of y


def get_axis_names(export: ExportView) -> tuple[str, str] | None:
    """Return the columns for x and y. A regression without a predicted variance has its prediction or error on x."""
    _, aleatoric, epistemic = get_task_terms(export).parts
    x_name = next((name for name in (aleatoric, "pred", "error") if name in export.columns), None)
    return (x_name, epistemic) if x_name and epistemic in export.score_names else None


def compute_box_mask(export: ExportView, box: Box) -> Array:
    """Return whether each row is in ``box``, ``[samples]``. Without a plot, all are."""
    if (names := get_axis_names(export)) is None:
        return np.ones(export.sample_count, bool)
    x, y = map(export.read_array, names)
    return (x >= box[0]) & (x <= box[1]) & (y >= box[2]) & (y <= box[3])


def bin_samples(export: ExportView, rows: Array) -> dict[str, Any] | None:
    """Return the axes, which span all samples, and ``[x bin, y bin, count, error count]`` for the bins of ``rows``."""
    if (names := get_axis_names(export)) is None:
        return None
    columns = [export.read_array(name) for name in names]
    is_finite = np.isfinite(columns[0]) & np.isfinite(columns[1])
    if not is_finite.any():
        return None
    is_selected = np.zeros(export.sample_count, bool)
    is_selected[rows] = True
    is_selected &= is_finite
    axes = []
    bins = []
    for name, column in zip(names, columns, strict=True):
        finite_values = column[is_finite]
        low = float(finite_values.min())
        if 0 < low < 0.1 * finite_values.max():
            low = 0.0
        span = float(finite_values.max()) - low or 1.0
        axes.append({"name": name, "min": low, "max": low + span})
        bins.append(((column[is_selected] - low) / span * _BIN_COUNT).astype(np.intp).clip(0, _BIN_COUNT - 1))
    cells = bins[0] * _BIN_COUNT + bins[1]
    counts = np.bincount(cells, minlength=_BIN_COUNT**2)
    marks_errors = get_task_terms(export).has_classes and {"pred", "error"} <= {*export.columns}
    wrong_cells = cells[export.read_array("error")[is_selected] > 0] if marks_errors else cells[:0]
    error_counts = np.bincount(wrong_cells, minlength=_BIN_COUNT**2)
    occupied = np.flatnonzero(counts)
    table = np.column_stack([*np.divmod(occupied, _BIN_COUNT), counts[occupied], error_counts[occupied]])
    return {"x": axes[0], "y": axes[1], "bin_count": _BIN_COUNT, "bins": table.tolist(), "marks_errors": marks_errors}
