"""Summarize the progress of a labelling project."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning_mcdu.active.labelling.log import Log, Sheet
from lightning_mcdu.active.labelling.rows import SKIP, Value
from lightning_mcdu.active.labelling.schemas import Schema
from lightning_mcdu.active.labelling.stopping import Advice, Evidence, recommend_stopping
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.reporting.cells import escape_text


@dataclass(frozen=True)
class RoundStatus:
    """The labels and sheets of one round. For regression, a difference is the MSE as a fraction of the variance."""

    number: int  #: 0 for labels that were added before the first sheet
    labels: dict[str, int]  #: by class name, and "skip"; a corrected label counts with its latest value
    waiting: int  #: samples on its sheets that have no label yet
    changed: float | None  #: the fraction of pool predictions that differ from the previous round's
    agreement: float | None  #: the fraction of its labels that the model that picked them had predicted
    validation: dict[str, float]  #: the "accuracy" or "rmse" of that model, if it was validated


@dataclass(frozen=True, repr=False)
class Status:
    """Counts of a project's samples, its rounds, and whether to stop. It prints as a table."""

    labelled: int
    skipped: int
    unlabelled: int
    absent: int  #: labels that are kept for ids which the dataset no longer has
    rounds: tuple[RoundStatus, ...]
    should_stop: bool
    recommendation: str  #: "Stop" or "Continue", and the reason

    def __repr__(self) -> str:
        counts = f"{self.labelled:,} labelled, {self.skipped:,} skipped, {self.unlabelled:,} unlabelled"
        if self.absent:
            counts += f"; {self.absent:,} more labels are kept for ids that the dataset no longer has"
        if not self.rounds:
            return counts
        table = [["round", *(str(status.number) for status in self.rounds), "total"]]
        for name in self.rounds[0].labels:
            by_round = [status.labels[name] for status in self.rounds]
            table.append([escape_text(name), *map(str, by_round), str(sum(by_round))])
        table.append(["not yet labelled", *(str(status.waiting) for status in self.rounds), ""])
        table.append(_format_row("agreement on picks", [status.agreement for status in self.rounds], ".1%"))
        for name, spec in (("accuracy", ".1%"), ("rmse", ".3g")):
            scores = [status.validation.get(name) for status in self.rounds]
            if any(score is not None for score in scores):
                table.append(_format_row(f"validation {name}", scores, spec))
        table.append(_format_row("predictions changed", [status.changed for status in self.rounds], ".1%"))
        width = max(len(row[0]) for row in table)
        lines = (name.ljust(width) + "".join(f" {cell:>7}" for cell in cells) for name, *cells in table)
        return "\n".join([counts, self.recommendation, *map(str.rstrip, lines)])


def _format_row(heading: str, values: Sequence[float | None], spec: str) -> list[str]:
    return [heading, *("-" if value is None else format(value, spec) for value in values), ""]


def compute_status(log: Log, labels: Mapping[str, Value], ids: Collection[str], schema: Schema) -> Status:
    """Compute the status from ``log`` and from ``labels``, the current label of each sample in ``ids``."""
    labels_by_round: dict[int, dict[str, Value]] = {sheet.round: {} for sheet in log.sheets}
    for sample_id, history in log.history.items():
        round_labels = labels_by_round.setdefault(history[0].round, {})
        if sample_id in labels:
            round_labels[sample_id] = labels[sample_id]
    values = [label for label in labels.values() if label != SKIP]
    rounds = []
    evidence = []
    training_count = 0
    for number, round_labels in sorted(labels_by_round.items()):
        sheets = [sheet for sheet in log.sheets if sheet.round == number]
        picked_ids = {sample_id for sheet in sheets for sample_id in sheet.picks}
        pending_count = sum(sample_id in ids and sample_id not in labels for sample_id in picked_ids)
        counts = Counter(name for label in round_labels.values() for name in schema.list_classes(label))
        by_class = {name: counts[name] for name in (*(schema.class_names or schema.list_classes(0.0)), SKIP)}
        pairs = _pair_with_suggestions(sheets, round_labels, schema)
        difference = schema.compute_difference(pairs, values)
        agreement = None if difference is None else 1 - difference
        changed = sheets[-1].changed if sheets else None
        validation = next((sheet.validation for sheet in reversed(sheets) if sheet.validation), {})
        rounds.append(RoundStatus(number, by_class, pending_count, changed, agreement, validation))
        are_hard = all(sheet.acquisition != "random" for sheet in sheets)
        error = 1 - validation["accuracy"] if "accuracy" in validation else validation.get("rmse")
        evidence.append(Evidence(training_count, pairs, are_hard, changed, error))
        training_count += len(round_labels) - counts[SKIP]
    unlabelled_count = len(ids) - len(labels)
    advice = Advice(True, "no sample is left")
    if unlabelled_count:
        advice = recommend_stopping(evidence, len(values), schema.task == "regression")
    return Status(
        labelled=len(values),
        skipped=len(labels) - len(values),
        unlabelled=unlabelled_count,
        absent=len(log.history) - len(labels),
        rounds=tuple(rounds),
        should_stop=advice.should_stop,
        recommendation=f"{'Stop' if advice.should_stop else 'Continue'}: {advice.reason}.",
    )


def _pair_with_suggestions(
    sheets: Sequence[Sheet], labels: Mapping[str, Value], schema: Schema
) -> list[tuple[Value, Value]]:
    """Return the suggestion and the label of each pick of ``sheets`` that has both."""
    suggestions: dict[str, Value] = {}
    for sheet in sheets:
        suggestions.update(zip(sheet.picks, sheet.suggestions or (), strict=False))
    pairs = []
    for sample_id, suggestion in suggestions.items():
        if labels.get(sample_id, SKIP) != SKIP:
            with suppress(MCDropoutError):  # a suggestion of a class that was removed stays as it is, and is wrong
                suggestion = schema.parse(suggestion)
            pairs.append((suggestion, labels[sample_id]))
    return pairs
