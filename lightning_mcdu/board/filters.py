"""Select the rows of an export by class, outcome, id and position in the plot."""

import re
from dataclasses import dataclass

import numpy as np

from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.storage import Array
from lightning_mcdu.board.texts import TextColumn


@dataclass(frozen=True)
class Filters:
    """Conditions on samples. ``None`` accepts all.

    Attributes:
        target: The index of the labelled class.
        pred: The index of the predicted class.
        is_wrong: Whether the prediction has an error. A sample without a label matches neither value.
        id: A part of a text id, or integer ids separated by commas or spaces.
    """

    target: int | None = None
    pred: int | None = None
    is_wrong: bool | None = None
    id: str | None = None

    def compute_mask(self, export: ExportView) -> Array:
        """Return whether each row meets all conditions, ``[samples]``."""
        mask = np.ones(export.sample_count, bool)
        for name, label in (("target", self.target), ("pred", self.pred)):
            if label is not None:
                mask &= _read_optional_column(export, name) == label
        if self.is_wrong is not None:
            error = _read_optional_column(export, "error")
            mask &= error > 0 if self.is_wrong else error == 0
        if self.id:
            mask &= _search_ids(export.read_ids(), self.id)
        return mask


def _read_optional_column(export: ExportView, name: str) -> Array:
    return export.read_array(name) if name in export.columns else np.full(export.sample_count, np.nan)


def _search_ids(ids: Array | TextColumn, query: str) -> Array:
    if isinstance(ids, TextColumn):
        return ids.search(query)
    numbers = [int(word) for word in re.split(r"[,\s]+", query) if re.fullmatch(r"-?\d{1,19}", word)]
    return np.isin(ids, np.array([number for number in numbers if -(2**63) <= number < 2**63], np.int64))
