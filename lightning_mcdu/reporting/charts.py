"""The charts. Each function draws one on the given axes."""

from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from lightning_mcdu.functional.diagnostics import COVERAGE_LEVELS
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.terms import get_element_name, get_task_terms, has_uncertainty

Chart = Callable[[Axes, Record], None]

_MAX_POINTS = {".": 1500, "x": 300}  # by marker; errors are drawn on top, and must not cover the other points
_BLUE, _RED, _GREY = "#0072b2", "#d55e00", "#888888"


def select_charts(record: Record) -> dict[str, Chart]:
    """Return the charts for which ``record`` has the data, by name."""
    charts: dict[str, Chart] = {}
    if not len(record) or record.info.adaptive:
        return charts
    if "risk_coverage" in record.tables and has_uncertainty(record):
        charts["reliability"] = _draw_reliability if "reliability" in record.tables else _draw_interval_coverage
        charts["risk_coverage"] = _draw_risk_coverage
    if record.stochastic and get_task_terms(record).parts[1] in record.columns:
        charts["decomposition"] = _draw_decomposition
    return charts


def _draw_reliability(axes: Axes, record: Record) -> None:
    count, confidence, correct = record.tables["reliability"].T
    edges = torch.linspace(0, 1, len(count) + 1)
    is_nonempty = count > 0
    label = f"share of {get_element_name(record)}"
    axes.stairs(count / count.sum(), edges, fill=True, color=_GREY, alpha=0.3, label=label)
    _draw_calibration_curve(axes, (confidence / count)[is_nonempty], (correct / count)[is_nonempty], "accuracy")
    _label_axes(axes, f"Reliability (ECE {record.summary['ece']:.3f})", "confidence", "accuracy")


def _draw_interval_coverage(axes: Axes, record: Record) -> None:
    observed = torch.tensor([record.summary[f"coverage_{level}"] for level in COVERAGE_LEVELS])
    _draw_calibration_curve(axes, torch.tensor(COVERAGE_LEVELS) / 100, observed, "observed")
    _label_axes(axes, "Coverage of the intervals", "nominal coverage", "observed coverage")


def _draw_calibration_curve(axes: Axes, nominal: Tensor, observed: Tensor, label: str) -> None:
    axes.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1, label="ideal")
    axes.plot(nominal, observed, "o-", color=_BLUE, markersize=4, clip_on=False, label=label)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _draw_risk_coverage(axes: Axes, record: Record) -> None:
    curve = record.tables["risk_coverage"]
    coverage, risk = torch.cat([curve[:1], curve]).T
    coverage[0] = 0  # many predictions may tie for the highest confidence
    terms = get_task_terms(record)
    axes.plot(coverage, risk, "o-", color=_BLUE, markersize=4, markevery=[-1], clip_on=False, label=terms.risk_order)
    axes.plot([0, 1], [float(risk[-1])] * 2, "--", color=_GREY, linewidth=1, label="in random order")
    axes.set(xlim=(0, 1), ylim=(0, 1.1 * float(risk.nan_to_num(0, 0).max()) or 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter((lambda rate, _: f"{100 * rate:.3g}%") if terms.has_classes else _format_tick)
    aurc_suffix = f" (AURC {record.summary['aurc']:.3f})" if "aurc" in record.summary else ""
    _label_axes(axes, f"Risk against coverage{aurc_suffix}", f"share of {get_element_name(record)} kept", terms.risk)


def _draw_decomposition(axes: Axes, record: Record) -> None:
    terms = get_task_terms(record)
    aleatoric = record.columns[terms.parts[1]]
    for label, mask, marker, colour in _group_points(record):
        if len(rows := mask.nonzero()[:, 0]):
            subsample = rows[:: -(-len(rows) // _MAX_POINTS[marker])]
            count = f"{len(rows):,}" if len(subsample) == len(rows) else f"{len(subsample):,} of {len(rows):,}"
            points = aleatoric[subsample], record.epistemic[subsample]
            depth = 1 if colour == _GREY else 2  # samples without a label must not hide the errors
            axes.plot(*points, marker, color=colour, markersize=5, alpha=0.75, zorder=depth, label=f"{label} ({count})")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_format_tick)
    _label_axes(axes, "Aleatoric against epistemic", f"aleatoric {terms.unit}", f"epistemic {terms.unit}")


def _group_points(record: Record) -> list[tuple[str, Tensor, str, str]]:
    """Return the label, sample mask, marker and colour of each group of points."""
    if "error" not in record.columns:
        return [("samples", torch.ones(len(record), dtype=torch.bool), ".", _BLUE)]
    error = record.error
    if record.target is not None and get_task_terms(record).has_classes:
        low_label, high_label = "correct", "incorrect"
        threshold = torch.tensor(0)
    else:
        low_label, high_label = "others", "largest errors"
        threshold = error.nanquantile(0.9, interpolation="lower")
    return [
        (low_label, error <= threshold, ".", _BLUE),
        (high_label, error > threshold, "x", _RED),
        ("no label", error.isnan(), ".", _GREY),
    ]


def _format_tick(tick: float, _: object) -> str:
    """Format a tick as 2.5e-5 instead of 2.5e-05, which would overlap the axis label."""
    return f"{tick:.4g}".replace("e-0", "e-").replace("e+0", "e")


def _label_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """Add the title, labels and legend at fixed coordinates outside the data, since automatic layout is slow."""
    axes.set_title(title, x=0.43, y=1.14, fontsize=12)
    axes.set_xlabel(x_label, fontsize=11)
    axes.set_ylabel(y_label, fontsize=11)
    axes.xaxis.set_label_coords(0.5, -0.15)
    axes.yaxis.set_label_coords(-0.185, 0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    font_size = min(10, 520 / sum(map(len, axes.get_legend_handles_labels()[1])))  # so that it fits on one line
    spacing = {"borderaxespad": 0, "columnspacing": 1, "handletextpad": 0.4, "handlelength": 1.4}
    axes.legend(loc="lower center", bbox_to_anchor=(0.43, 1), ncols=3, frameon=False, fontsize=font_size, **spacing)
