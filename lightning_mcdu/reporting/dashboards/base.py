"""The dashboard interface, and the data that all dashboards show."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.record import Record
from lightning_mcdu.reporting.cells import escape_text, get_ranking_values
from lightning_mcdu.reporting.rankings import find_rankings
from lightning_mcdu.reporting.terms import filter_defined_columns, get_task_terms
lazy from lightning_mcdu.reporting.figures import render_pictures

Pictures = Mapping[str, NDArray[np.uint8]]  # [height, width, 3] each


class Dashboard(ABC):
    """Writes to one Lightning logger. The ``key`` of each method identifies a dataset, such as "mcdu/val".

    Args:
        logger: The Lightning logger.
        prefix: The prefix that the logger adds to the key of each scalar.
    """

    def __init__(self, logger: Any, prefix: str) -> None:
        self.logger = logger
        self.prefix = prefix
        self._registered: set[str] = set()  # the charts or tables that are already registered with the logger

    @abstractmethod
    def write(self, key: str, record: Record, report: str, step: int) -> None:
        """Write the report, the tables of samples and the histograms."""

    @abstractmethod
    def write_pictures(self, key: str, pictures: Pictures, step: int) -> None:
        """Write the charts and the gallery."""


def render_images(record: Record) -> Pictures:
    """Render the charts and the gallery. Return none if matplotlib is not installed."""
    return render_pictures(record) if find_spec("matplotlib") else {}


def get_histogram_values(record: Record) -> dict[str, NDArray[np.float64]]:
    """Return the finite values for each histogram, ``[samples]``."""
    # Most adaptive scores come from a few passes, and are biased.
    candidates = ("passes",) if record.info.adaptive else (*get_task_terms(record).histograms, "error_prob", "novelty")
    names = filter_defined_columns(record, candidates)
    scores = {name: record.columns[name].numpy().astype(np.float64) for name in names}
    if record.target is not None and "predictive_entropy" in scores:
        error = record.error.numpy()
        scores["entropy_correct"] = scores["predictive_entropy"][error == 0]
        scores["entropy_incorrect"] = scores["predictive_entropy"][error == 1]
    return {name: finite for name, values in scores.items() if len(finite := values[np.isfinite(values)])}


def get_rankings(record: Record) -> dict[str, Tensor]:
    """Return the ``index`` of the samples in each non-empty table: the queue, the rankings and a pool's picks."""
    rankings = {"queue": record.queue} | ({"picks": record.picks} if record.info.role == "pool" else {})
    rankings |= {ranking.key: ranking.samples for ranking in find_rankings(record)}
    return {name: index for name, index in rankings.items() if len(index)}


def build_json_table(record: Record, index: Tensor) -> dict[str, Any]:
    """Return the ``columns`` and ``data`` rows of a table whose numbers stay numeric, so that it can be sorted."""
    values = get_ranking_values(record, index)
    values["id"] = list(map(str, values["id"]))  # a browser would round long integers
    rows = [list(map(_to_json_value, row)) for row in zip(*values.values(), strict=True)]
    return {"columns": list(values), "data": rows}


def _to_json_value(value: object) -> object:
    if isinstance(value, str):
        return escape_text(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
