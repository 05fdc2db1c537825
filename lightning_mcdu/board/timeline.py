"""Follow samples through the validations of a training run."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.matching import is_match_cheap, match_row
from lightning_mcdu.board.series import Series
from lightning_mcdu.errors import MCDropoutError, describe_error

_MAX_VALIDATION_COUNT = 200  # a chart is hardly wider, in pixels
_MAX_SEARCHED_ID_COUNT = 4_000_000  # over all exports whose samples are numbered differently

_log = logging.getLogger(__name__)


def iterate_outputs(primaries: Sequence[ExportView], export: ExportView) -> Iterator[ExportView]:
    """Yield the output of each of ``primaries`` that corresponds to ``export``. Unreadable ones are skipped."""
    names = export.primary.output_names
    name = next(name for name in names if export.primary.select_output(name) is export) if len(names) > 1 else None
    for primary in primaries:
        try:
            output = primary.select_output(name)
            if output.columns:
                yield output
        except (MCDropoutError, OSError) as error:
            log_skipped_export(primary, error)


def log_skipped_export(export: ExportView, error: Exception) -> None:
    """Record why ``export`` is left out of a view that combines several exports."""
    _log.warning("The export %r was skipped (%s).", export.directory, describe_error(error))


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most ``max_count`` evenly spaced ``items``, always with the last one."""
    positions = np.linspace(len(items) - 1, 0, min(len(items), max(max_count, 1))).round().astype(int)
    return [items[position] for position in positions[::-1]]


def read_timeline(series: Series, export: ExportView, row: int) -> list[tuple[ExportView, dict[str, Any]]]:
    """Return exports of the training run that have the sample in ``row`` of ``export``, and its values there."""
    lineage = series.list_lineage(export)
    selected = {*select_evenly(lineage, _MAX_VALIDATION_COUNT), export.primary}
    outputs = list(iterate_outputs([each for each in lineage if each in selected], export))
    renumbered = [other for other in outputs if not is_match_cheap(export, other)]
    omitted = {*renumbered} - {*select_evenly(renumbered, _MAX_SEARCHED_ID_COUNT // export.sample_count)}
    timeline = []
    for other in outputs:
        try:
            if other not in omitted and (other_row := match_row(export, row, other)) >= 0:
                timeline.append((other, other.read_row(other_row)))
        except (MCDropoutError, OSError) as error:
            log_skipped_export(other, error)
    return timeline
