"""The section of the report that says which score to use, and how to correct the calibration."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_mcdu.functional.significance import (
    MAX_GROUP_SIZE,
    MIN_GROUP_SIZE,
    Floats,
    ScoreComparison,
    compare_scores,
    compute_critical_z,
)
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.calibration import assess_intervals, assess_temperature
from lightning_mcdu.reporting.layout import format_entry, format_table
from lightning_mcdu.reporting.terms import filter_defined_columns, get_task_terms

# The rows of a probe's table `shift_tests`, in the order in which exports store them.
SHIFT_SCORES = (
    "novelty",
    "bald",
    "predictive_entropy",
    "dropout_off_entropy",
    "dropout_off_confidence",
    "epistemic_variance",
    "predictive_variance",
)
_ERROR_SCORES = (  # the earlier one wins a tie
    "dropout_off_confidence",
    "error_prob",
    "confidence",
    "predictive_entropy",
    "bald",
    "predictive_variance",
    "aleatoric_variance",
    "epistemic_variance",
    "novelty",
)
_DESCENDING_SCORES = ("confidence", "dropout_off_confidence")  # a low value marks an error
_LARGE_ERROR_QUANTILE = 0.75


def describe_advice(record: Record) -> Iterator[str]:
    """Yield the best score for errors and for unfamiliar inputs, the calibration, and why any score is absent."""
    lines = [
        *_describe_error_scores(record),
        *_describe_shift_scores(record),
        *format_entry("Calibration", assess_temperature(record)),
        *format_entry("Intervals", assess_intervals(record)),
    ]
    for reason in record.info.absent_scores:
        lines += format_entry("Absent", reason)
    if lines:
        yield "Advice"
        yield from lines


def _get_oriented_scores(record: Record, names: Sequence[str]) -> dict[str, Floats]:
    """Return those of the columns ``names`` that are defined, with the sign that makes a higher value less certain."""
    scores = {name: record.columns[name].numpy() for name in filter_defined_columns(record, names)}
    return {name: -values if name in _DESCENDING_SCORES else values for name, values in scores.items()}


def compute_shift_tests(probe: Record, validation: Sequence[Record]) -> Tensor:
    """Return the table ``shift_tests``: how well each score separates ``probe`` from the ``validation`` sets."""
    scores_by_set = [_get_oriented_scores(record, SHIFT_SCORES) for record in (probe, *validation)]
    names = [name for name in SHIFT_SCORES if all(name in scores for scores in scores_by_set)]
    joined = {name: np.concatenate([scores[name] for scores in scores_by_set]) for name in names}
    is_probe = np.arange(len(probe) + sum(map(len, validation))) < len(probe)
    return torch.from_numpy(compare_scores(joined, is_probe).to_table(SHIFT_SCORES))


def read_shift_tests(record: Record) -> ScoreComparison | None:
    """Return the tests that separate a probe from the validation data, if ``record`` has them."""
    table = record.tables.get("shift_tests")
    return None if table is None else ScoreComparison.from_table(table.numpy(), SHIFT_SCORES)


def _describe_error_scores(record: Record) -> Iterator[str]:
    scores = _get_oriented_scores(record, _ERROR_SCORES)
    if "error" not in record.columns or record.info.adaptive or len(scores) < 2:
        return
    errors = record.error.numpy()
    if not (is_labelled := ~np.isnan(errors)).all():
        errors = errors[is_labelled]
        scores = {name: values[is_labelled] for name, values in scores.items()}
    is_positive, subject = _select_errors(record, errors)
    yield from _describe_comparison(record, "Find errors", subject, compare_scores(scores, is_positive))


def _select_errors(record: Record, errors: Floats) -> tuple[NDArray[np.bool_], str]:
    """Return a mask of the samples that a score should find, and a description of them."""
    if record.target is not None and get_task_terms(record).has_classes:
        is_wrong = errors > 0
        return is_wrong, f"the {is_wrong.sum():,} wrong predictions"
    threshold = np.quantile(errors, _LARGE_ERROR_QUANTILE, method="lower") if len(errors) else math.inf
    is_large = errors > threshold if (errors > threshold).any() else errors == threshold
    return is_large, f"the {is_large.sum():,} samples with the largest error"


def _describe_shift_scores(record: Record) -> Iterator[str]:
    if (comparison := read_shift_tests(record)) is not None:
        yield from _describe_comparison(record, "Find shift", "these samples among those of validation", comparison)


def _describe_comparison(record: Record, label: str, subject: str, comparison: ScoreComparison) -> Iterator[str]:
    """Yield a verdict on which score finds ``subject`` best, and a table of all scores."""
    names, aurocs, z_scores = comparison
    if not names or np.isnan(z_scores).any():
        needed = f"at least {MIN_GROUP_SIZE} such samples and {MIN_GROUP_SIZE} others"
        yield from format_entry(label, f"No verdict on which score finds {subject}: a test needs {needed}.")
        return
    order = np.argsort(-aurocs, kind="stable").tolist()
    best = order[0]
    # The best score is selected by the data, so the level is divided among all scores, and among all pairs of them.
    is_informative = z_scores[best, best] > compute_critical_z(len(names))
    is_worse = z_scores[best] > compute_critical_z(max(math.comb(len(names), 2), 1))
    ties = [names[row] for row in order[1:] if not is_worse[row]]
    baselines = [name for name in names if _is_softmax(record, name)]
    if is_informative:
        verdict = _recommend_score(names[best], subject, ties, baselines, len(names))
    else:
        verdict = f"No score is shown to find {subject} better than chance."
    if len(record) > MAX_GROUP_SIZE:
        verdict += f" The tests use at most {MAX_GROUP_SIZE:,} samples of each group."
    yield from format_entry(label, verdict)
    table = {
        "score": [f"{names[row]} (softmax)" if names[row] in baselines else names[row] for row in order],
        "AUROC": [f"{aurocs[row]:.4f}" for row in order],
    }
    if len(names) > 1:
        outcomes = ["too close to tell" if names[row] in ties else "worse" for row in order[1:]]
        table["paired with the first"] = ["", *outcomes]
    yield from format_table(table, indent_to_label=True)


def _is_softmax(record: Record, name: str) -> bool:
    """Return whether the score ``name`` needs only one plain forward pass."""
    return name.startswith("dropout_off_") or (not record.stochastic and name in ("confidence", "predictive_entropy"))


def _recommend_score(best: str, subject: str, ties: Sequence[str], baselines: Sequence[str], num_scores: int) -> str:
    """Return a sentence on the score ``best``. ``ties`` are the scores that it is not significantly better than."""
    if num_scores == 1:
        return f"`{best}` finds {subject} better than chance."
    if best in baselines:
        return f"No score finds {subject} better than plain softmax."
    if not ties:
        return f"Use `{best}`: it finds {subject} BEST."
    if any(name in baselines for name in ties):
        return f"`{best}` ranks first in finding {subject}, but is not shown to be better than plain softmax."
    if baselines:
        return f"Use `{best}`: it ranks first in finding {subject}, and is BETTER than plain softmax."
    return f"`{best}` ranks first in finding {subject}, but is not shown to be better than `{ties[0]}`."
