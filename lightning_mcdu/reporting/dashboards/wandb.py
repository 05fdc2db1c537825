"""Log histograms, tables, the HTML report and images to Weights & Biases."""

import html
from typing import Any, override

import numpy as np
lazy import wandb

from lightning_mcdu.record import Record
from lightning_mcdu.reporting.cells import compute_histogram
from lightning_mcdu.reporting.dashboards.base import (
    Dashboard,
    Pictures,
    build_json_table,
    get_histogram_values,
    get_rankings,
)


class WandbDashboard(Dashboard):
    """Logs through the logger's ``log_metrics``, which adds its prefix and the Trainer's step."""

    @override
    def write(self, key: str, record: Record, report: str, step: int) -> None:
        media: dict[str, Any] = {f"{key}/report": wandb.Html(f"<pre>{html.escape(report)}</pre>")}
        for name, values in get_histogram_values(record).items():
            counts, edges = compute_histogram(values)
            media[f"{key}/histogram/{name}"] = wandb.Histogram(np_histogram=(np.array(counts), np.array(edges)))
        for name, index in get_rankings(record).items():
            media[f"{key}/{name}"] = wandb.Table(**build_json_table(record, index))
        self.logger.log_metrics(media, step)

    @override
    def write_pictures(self, key: str, pictures: Pictures, step: int) -> None:
        if pictures:
            images = {f"{key}/picture/{name}": wandb.Image(pixels) for name, pixels in pictures.items()}
            self.logger.log_metrics(images, step)
