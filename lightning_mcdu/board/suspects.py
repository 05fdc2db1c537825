"""Score the labels of an export by the validations up to it, within a bounded amount of reading."""

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.matching import match_rows, take_matched
from lightning_mcdu.board.series import Series
from lightning_mcdu.board.storage import Array
from lightning_mcdu.board.timeline import iterate_outputs, log_skipped_export, select_evenly
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.reporting.terms import get_task_terms
from lightning_mcdu.reporting.wrong_labels import discount_hard_classes, uses_excess_loss

_MAX_VALIDATION_COUNT = 32
_MAX_VALUE_COUNT = 6_000_000  # of each column, over all validations


def score_suspects(series: Series, export: ExportView) -> Array:
    """Return the loss by which ``History.suspects`` ranks each row, ``[samples]``. It is NaN without a label."""
    lineage = series.list_lineage(export)
    earlier = lineage[: lineage.index(export.primary) + 1]
    count = min(_MAX_VALIDATION_COUNT, _MAX_VALUE_COUNT // max(export.sample_count, 1))
    loss_sums = np.zeros(export.sample_count)
    counts = np.zeros(export.sample_count)
    for other in iterate_outputs(select_evenly(earlier, count), export):
        try:
            losses = _read_losses(export, other)
        except (MCDropoutError, OSError) as error:
            log_skipped_export(other, error)
            continue
        is_scored = ~np.isnan(losses)
        loss_sums += np.where(is_scored, losses, 0)
        counts += is_scored
    loss = loss_sums / np.where(np.isnan(export.read_array(get_loss_column(export))), np.nan, counts)
    if get_task_terms(export).has_classes and "target" in export.columns:
        return discount_hard_classes(loss, export.read_array("target"))
    return loss


def get_loss_column(export: ExportView) -> str:
    """Return the name of the column from which a label's loss is computed."""
    return "target_prob" if get_task_terms(export).has_classes else "error"


def _read_losses(export: ExportView, other: ExportView) -> Array:
    """Return the losses in ``other`` for the rows of ``export``, with NaN where the label was another."""
    if (name := get_loss_column(export)) not in other.columns:
        return np.full(export.sample_count, np.nan)
    rows = match_rows(export, other)
    values = take_matched(other.scores.read_array(name), rows)
    has_targets = "target" in export.columns and "target" in other.columns
    if has_targets and not (export.has_same_ids(other) and _has_same_targets(export, other)):
        values[take_matched(other.scores.read_array("target"), rows) != export.read_array("target")] = np.nan
    if name == "error":
        return values
    losses: Array = -np.log(values.clip(min=np.finfo(np.float32).tiny))
    if uses_excess_loss(other.info.task, other.info.reduction):
        losses -= take_matched(other.scores.read_array("predictive_entropy"), rows)
    return losses


def _has_same_targets(export: ExportView, other: ExportView) -> bool:
    return export.scores.checksums["target"] == other.scores.checksums["target"]
