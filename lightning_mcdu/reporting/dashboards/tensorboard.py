"""Log histograms, Markdown, images and the layout of the Custom Scalars tab to TensorBoard."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import override

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.record import Record
from lightning_mcdu.reporting.cells import compute_histogram, format_ranking_table
from lightning_mcdu.reporting.dashboards.base import Dashboard, Pictures, get_histogram_values, get_rankings
from lightning_mcdu.reporting.directories import open_filesystem, write_files
from lightning_mcdu.reporting.terms import get_task_terms

_CHARTS_FILE = ".mcdu-charts.json"
# The summary keys that share a chart, by its title. A `dropout_off_` key is the baseline: one plain forward pass.
_BASELINE_CHARTS = {
    "AUROC of errors": ("error_prob_auroc", "error_auroc", "dropout_off_error_auroc"),
    "AURC": ("error_prob_aurc", "aurc"),
    "AUROC of shift": ("novelty_auroc", "ood_auroc", "dropout_off_ood_auroc"),
    "accuracy": ("accuracy", "dropout_off_accuracy"),
    "NLL": ("nll", "dropout_off_nll"),
    "ECE": ("ece", "dropout_off_ece"),
    "RMSE": ("rmse", "dropout_off_rmse"),
}
_MAX_ROWS = 100
_CELL_WIDTH = 200
# A table wider than its card wraps even its numbers, so long cells are wrapped explicitly.
_LINE_WIDTHS = {"id": 30, "preview": 50}
_DEFAULT_LINE_WIDTH = 16
_MARKUP = re.compile(r"[!&*<>\[\\\]_`|#]")


class TensorBoardDashboard(Dashboard):
    """The logger's ``experiment`` is a ``SummaryWriter`` of torch or tensorboardX."""

    @override
    def write(self, key: str, record: Record, report: str, step: int) -> None:
        writer = self.logger.experiment
        tag = self.prefix + key
        # Prepare everything first: once the writer's thread has events, it competes for the GIL.
        histograms = {name: _get_histogram_arguments(values) for name, values in get_histogram_values(record).items()}
        texts = {name: _format_markdown_table(record, index) for name, index in get_rankings(record).items()}
        # Nothing on a line can end an indented block, whereas three backticks end a fenced one.
        texts["report"] = "    " + report.replace("\n", "\n    ")
        for name, arguments in histograms.items():  # a tag holds one kind of data, and `<tag>/<score>` is the scalar's
            writer.add_histogram_raw(f"{tag}/histogram/{name}", *arguments, step)
        for name, text in texts.items():
            writer.add_text(f"{tag}/{name}", text, step)
        charts = {title: keys for title, keys in _select_charts(tag, record).items() if title not in self._registered}
        if charts:
            self._registered.update(charts)
            self._add_charts(tag, charts)

    @override
    def write_pictures(self, key: str, pictures: Pictures, step: int) -> None:
        writer = self.logger.experiment
        for name, pixels in pictures.items():
            writer.add_image(f"{self.prefix}{key}/picture/{name}", pixels, step, dataformats="HWC")
        writer.flush()

    def _add_charts(self, tag: str, keys_by_title: Mapping[str, Sequence[str]]) -> None:
        """TensorBoard shows only a run's last layout, so a file lists the charts of other callbacks and processes."""
        fs, path = open_filesystem(f"{self.logger.log_dir}/{_CHARTS_FILE}")
        charts = json.loads(fs.cat_file(path)) if fs.exists(path) else {}
        for title, keys in keys_by_title.items():
            charts[title] = ["Multiline", [f"^{re.escape(tag)}/{key}$" for key in keys]]
        layout: dict[str, dict[str, object]] = defaultdict(dict)
        for title, chart in charts.items():
            has_baseline = title.rpartition(": ")[2] in _BASELINE_CHARTS
            category = (
                "Scores and their softmax baselines" if has_baseline else "Total, aleatoric and epistemic uncertainty"
            )
            layout[category][title] = chart
        self.logger.experiment.add_custom_scalars(layout)
        write_files(self.logger.log_dir, [(_CHARTS_FILE, json.dumps(charts).encode())])


def _select_charts(tag: str, record: Record) -> dict[str, Sequence[str]]:
    """Return the summary keys of each chart that ``record`` has several lines for, by title."""
    charts: dict[str, Sequence[str]] = {tag: get_task_terms(record).parts} if len(record) else {}
    for title, keys in _BASELINE_CHARTS.items():
        if sum(key in record.summary for key in keys) > 1:
            charts[f"{tag}: {title}"] = keys
    return charts


def _get_histogram_arguments(values: NDArray[np.float64]) -> tuple[object, ...]:
    """Return the arguments of ``add_histogram_raw``. ``add_histogram`` is slow, and its bins widen exponentially."""
    counts, edges = compute_histogram(values)
    return edges[0], edges[-1], len(values), values.sum(), values @ values, edges[1:], counts


def _format_markdown_table(record: Record, index: Tensor) -> str:
    scores = ("confidence", *get_task_terms(record).ranked_scores, "error_prob", "novelty")
    table = format_ranking_table(record, index[:_MAX_ROWS], scores, _CELL_WIDTH, _CELL_WIDTH, _CELL_WIDTH)
    columns = [
        [_escape_markup(heading), "---", *_format_cells(cells, _LINE_WIDTHS.get(heading, _DEFAULT_LINE_WIDTH))]
        for heading, cells in table.items()
    ]
    text = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return text + (f"\n\nThe first {_MAX_ROWS} of {len(index):,}." if len(index) > _MAX_ROWS else "")


def _format_cells(texts: list[str], width: int) -> list[str]:
    if max(map(len, texts)) <= width and not _MARKUP.search("".join(texts)):  # as in any column of numbers
        return texts
    return [_format_cell(text, width) for text in texts]


def _format_cell(text: str, width: int) -> str:
    if len(text) <= width or text.isdigit():
        return _escape_markup(text)
    return "<br>".join(map(_escape_markup, textwrap.wrap(text, width, drop_whitespace=False)))


def _escape_markup(text: str) -> str:
    """Replace markup with character references, which are literal in both Markdown and HTML, unlike backslashes."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)
