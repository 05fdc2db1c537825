"""The cross-tab of uncertainty against correctness, and the diagnostics that are computed from it.

The diagnostics read float64 tables over the labelled elements of a dataset:

- ``by_entropy``: (correct, wrong) counts, by ascending entropy.
- ``reliability``: (count, summed confidence, correct count) for each confidence bin.
- ``by_confidence``: (correct, wrong) counts, by descending confidence.
- ``by_class``: (count, correct count, summed entropy, summed BALD) for each class.
- ``by_log_odds``: (log-odds of the confidence, correct count, wrong count) for each occupied bin. Binned tallies only.
- ``overlap``: (intersection, union) of the predictions and the targets of each class. Binned tallies only.

The predictions without dropout have only the first two.
"""

import math
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mcdu.functional import diagnostics
from lightning_mcdu.functional.diagnostics import CALIBRATION_BINS, RANK_BINS
from lightning_mcdu.tasks.base import Columns, Summary

FIXED_POINT_SCALE = 2**24  # binned sums are integers, whose sum is the same on every device and in any order
_MERGED_RANK_BINS = 8  # in each row of `by_log_odds`


class Predictions(NamedTuple):
    """The predictions for some elements."""

    probs: Tensor  # [classes, elements]; the other fields are [elements]
    pred: Tensor
    confidence: Tensor
    entropy: Tensor


def compute_exact_tables(entropy: Tensor, confidence: Tensor, is_correct: Tensor) -> Columns:
    """Return ``by_entropy``, with a row for each distinct score, and ``reliability``. Arguments are ``[samples]``."""
    values = torch.stack([torch.ones_like(confidence), confidence, is_correct], 1)
    reliability = sum_by_row(diagnostics.compute_calibration_bins(confidence), values, CALIBRATION_BINS)
    return {"by_entropy": count_outcomes(entropy, is_correct), "reliability": reliability}


def count_outcomes(scores: Tensor, is_correct: Tensor) -> Tensor:
    """Return (correct, wrong) counts for each distinct non-negative float32 score, in ascending order."""
    # The bits of non-negative floats sort like the floats, and torch sorts integers much faster.
    distinct, ranks = scores.view(torch.int32).unique(return_inverse=True)
    return torch.bincount(2 * ranks + ~is_correct, minlength=2 * len(distinct)).view(-1, 2).double()


def sum_by_row(rows: Tensor, values: Tensor, num_rows: int) -> Tensor:
    """Sum ``values``, ``[elements, columns]``, into their ``rows`` of ``[num_rows, columns]``."""
    values = values.double()
    return values.new_zeros(num_rows, values.shape[1]).scatter_add_(0, rows[:, None].expand_as(values), values)


def get_tally_layout(num_outputs: int) -> dict[str, int]:
    """Return the length of each table in a binned tally. A bin or class has two entries: correct, then wrong."""
    num_bins = {"by_entropy": RANK_BINS, "by_calibration_bin": CALIBRATION_BINS, "confidence": CALIBRATION_BINS}
    num_bins |= {f"dropout_off_{name}": count for name, count in num_bins.items()}
    num_bins |= {"by_confidence": RANK_BINS} | dict.fromkeys(("by_class", "entropy", "bald", "by_pred"), num_outputs)
    num_bins["without_pred"] = 1  # not 0 if the tally includes a state of an earlier version, which lacks `by_pred`
    return {name: 2 * count for name, count in num_bins.items()}


class BinnedTally:
    """Tables of a constant size, for tasks with too many elements to store.

    Attributes:
        counts: ``[tallies, entries]``, int64. Any rows can be summed, and ``read_binned_tables`` reads the sum.
    """

    def __init__(self, num_tallies: int, num_outputs: int, num_classes: int, device: torch.device) -> None:
        lengths = get_tally_layout(num_outputs)
        self._num_outputs = num_outputs
        self._num_classes = num_classes
        self._offsets = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        self.counts = torch.zeros(num_tallies, sum(lengths.values()), dtype=torch.int64, device=device)

    @cached_property
    def pending(self) -> BinnedTally:
        """The tally of one sample that is scored in several blocks."""
        return BinnedTally(1, self._num_outputs, self._num_classes, self.counts.device)

    def flush_pending(self, tally_index: Tensor | None, is_counted: Tensor) -> None:
        """Add ``pending`` to the tally ``tally_index`` if ``is_counted``, and clear it. Both arguments are ``[1]``."""
        tally_index = self.counts.new_zeros(1) if tally_index is None else tally_index
        self.counts.index_add_(0, tally_index, self.pending.counts * is_counted)
        self.pending.counts.zero_()

    def add(
        self,
        tally_indices: Tensor | None,
        is_counted: Tensor,
        classes: Tensor,
        label_rows: Tensor | None,
        averaged: Predictions,
        dropout_off: Predictions | None,
        bald: Tensor,
    ) -> None:
        """Add the elements in the mask ``is_counted``, ``[samples, elements]``. The other element axes are flat.

        The tables by class have a row for each class or, with ``label_rows``, for each label of a multilabel task.
        """
        rows_are_labels = label_rows is not None
        weight = is_counted.flatten().long()
        offset: Tensor | int = 0
        if tally_indices is not None:
            offset = (tally_indices[:, None] * self.counts.shape[1]).expand_as(is_counted).flatten()

        def add_to_table(name: str, entries: Tensor, values: Tensor | None = None) -> None:
            amounts = weight if values is None else (values * FIXED_POINT_SCALE).round_().long().mul_(weight)
            self.counts.view(-1)[self._offsets[name] :].scatter_add_(0, entries, amounts)

        def add_predictions(prefix: str, predictions: Predictions) -> Tensor:
            outcome = (predictions.pred != classes).long().add_(offset)
            ranks = diagnostics.compute_rank_bins(predictions.entropy / math.log(self._num_classes))
            add_to_table(f"{prefix}by_entropy", outcome.add(ranks, alpha=2))
            entries = outcome.add(diagnostics.compute_calibration_bins(predictions.confidence), alpha=2)
            add_to_table(f"{prefix}by_calibration_bin", entries)
            add_to_table(f"{prefix}confidence", entries, predictions.confidence)
            return outcome

        if dropout_off:
            add_predictions("dropout_off_", dropout_off)
        outcome = add_predictions("", averaged)
        uncertainty = (1 - averaged.confidence) / (1 - 1 / self._num_classes)  # 1 for uniform probabilities
        add_to_table("by_confidence", outcome.add(diagnostics.compute_rank_bins(uncertainty), alpha=2))
        entries = outcome.add(classes if label_rows is None else label_rows, alpha=2)
        add_to_table("by_class", entries)
        add_to_table("entropy", entries, averaged.entropy)
        add_to_table("bald", entries, bald)
        if rows_are_labels:
            weight.mul_(averaged.pred)  # only the positive predictions count
        add_to_table("by_pred", entries if rows_are_labels else outcome.add_(averaged.pred, alpha=2))


def read_binned_tables(counts: Tensor, num_outputs: int, dropout_off: bool, rows_are_labels: bool) -> Columns:
    """Read one row of ``BinnedTally.counts``, for the averaged predictions or for those without dropout."""
    lengths = get_tally_layout(num_outputs)
    pairs = dict(zip(lengths, counts.double().view(-1, 2).split([size // 2 for size in lengths.values()]), strict=True))
    prefix = "dropout_off_" if dropout_off else ""
    bins = pairs[f"{prefix}by_calibration_bin"]
    confidence = pairs[f"{prefix}confidence"].sum(1) / FIXED_POINT_SCALE
    reliability = torch.stack([bins.sum(1), confidence, bins[:, 0]], 1)
    tables = {"by_entropy": pairs[f"{prefix}by_entropy"], "reliability": reliability}
    if dropout_off:
        return tables
    sums = (pairs[name].sum(1) / FIXED_POINT_SCALE for name in ("entropy", "bald"))
    by_class = torch.stack([pairs["by_class"].sum(1), pairs["by_class"][:, 0], *sums], 1)
    tables |= {"by_confidence": pairs["by_confidence"], "by_class": by_class}
    tables["by_log_odds"] = _read_log_odds(pairs["by_confidence"], 2 if rows_are_labels else num_outputs)
    true_positives, false_positives = pairs["by_pred"].T
    # For a label, each wrong element is a false positive or a false negative. For a class, it is a false negative.
    wrong = pairs["by_class"][:, 1] if rows_are_labels else pairs["by_class"][:, 1] + false_positives
    if not pairs["without_pred"].any():
        tables["overlap"] = torch.stack([true_positives, true_positives + wrong], 1)
    return tables


def _read_log_odds(by_confidence: Tensor, num_classes: int) -> Tensor:
    """Convert the binned table ``by_confidence`` to ``by_log_odds``."""
    outcomes = by_confidence.view(-1, _MERGED_RANK_BINS, 2).sum(1)
    rows = outcomes.any(1).nonzero()[:, 0]
    uncertainty = diagnostics.convert_rank_bins((rows.double() + 0.5) * _MERGED_RANK_BINS)
    return torch.column_stack([-(uncertainty * (1 - 1 / num_classes)).logit(), outcomes[rows]])


def compute_crosstab(stored: Columns) -> Summary:
    """Return the summary values that follow from each sample's sums over its labelled elements."""
    names = ("num_labelled", "num_correct", "entropy_correct", "entropy_incorrect", "nll", "brier")
    sums = torch.stack([stored[name].double() for name in names]).sum(1)
    num_labelled, num_correct, entropy_correct, entropy_incorrect, nll, brier = sums.tolist()
    num_incorrect = num_labelled - num_correct
    summary = {"accuracy": num_correct / num_labelled, "num_correct": num_correct, "num_incorrect": num_incorrect}
    if num_correct:
        summary["entropy_correct"] = entropy_correct / num_correct
    if num_incorrect:
        summary["entropy_incorrect"] = entropy_incorrect / num_incorrect
    return summary | {"nll": nll / num_labelled, "brier": brier / num_labelled}


def compute_diagnostics(tables: Columns) -> tuple[Summary, Columns]:
    """Return the summary values that follow from ``tables``, which may be empty, and the tables of the result."""
    if not tables or not tables["reliability"].any():
        return {}, {}
    num_labelled, _, num_correct = tables["reliability"].sum(0).tolist()
    summary = {}
    if 0 < num_correct < num_labelled:
        summary["error_auroc"] = float(diagnostics.compute_error_auroc(tables["by_entropy"]))
    summary["ece"] = float(diagnostics.compute_ece(tables["reliability"]))
    if (outcomes := tables.get("by_confidence")) is None:
        return summary, {}
    if num_labelled > 1:
        summary["aurc"] = float(diagnostics.compute_aurc(outcomes))
    curve = diagnostics.compute_risk_coverage(outcomes.sum(1), outcomes[:, 1])
    published = {name: tables[name] for name in ("by_class", "by_log_odds", "overlap") if name in tables}
    return summary, {"reliability": tables["reliability"], "risk_coverage": curve} | published
