"""Recommend whether to label another round. ``benchmarks/stopping.py`` checks the rules against learning curves."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lightning_mcdu.active.labelling.rows import Value

_MIN_WINDOW_COUNT = 100  # the latest rounds are judged together, until they have this many new labels
_MIN_WINDOW_FRACTION = 0.2  # and this fraction of all labels, so that small rounds do not look like a plateau
_MIN_AGREEMENT = 0.85
_MAX_CHANGE = 0.03
_MAX_PLATEAU_GAIN = 0.05  # the relative fall of the validation error while the labels doubled
_MIN_RISING_GAIN = 0.2  # the same, within the window
_SMOOTHING_ROUND_COUNT = 3


class Evidence(NamedTuple):
    """What one round shows about the model that picked it."""

    training_count: int  # the labels of earlier rounds
    pairs: list[tuple[Value, Value]]  # the suggestion and the label of each labelled pick
    picks_are_hard: bool  # they were picked by uncertainty, and not at random
    changed: float | None
    validation_error: float | None


class Advice(NamedTuple):
    """A recommendation, with its reason."""

    should_stop: bool
    reason: str


def recommend_stopping(rounds: Sequence[Evidence], label_count: int, is_regression: bool = False) -> Advice:
    """Return the advice after ``rounds``, oldest first, which gave ``label_count`` labels."""
    rounds = [evidence for evidence in rounds if evidence.training_count]  # an untrained model shows nothing
    window = _select_window(rounds, max(_MIN_WINDOW_COUNT, _MIN_WINDOW_FRACTION * label_count))
    if not window:
        return Advice(False, "too few fresh labels have tested a trained model to tell")
    errors = [evidence.validation_error for evidence in window if evidence.validation_error is not None]
    if errors and errors[-1] < (1 - _MIN_RISING_GAIN) * errors[0]:
        return Advice(False, "the validation score is still improving")
    changes = [evidence.changed for evidence in window if evidence.changed is not None]
    # A flat validation score is likely to be noise if it is an RMSE, or while many predictions change in each round.
    if not is_regression and sum(changes) <= _MAX_CHANGE * len(changes) and _has_validation_plateau(rounds):
        return Advice(True, "doubling the labels has hardly improved the validation score")
    pairs = [pair for evidence in window for pair in evidence.pairs]
    if len({suggestion for suggestion, _ in pairs}) == 1:
        return Advice(False, "the model predicted the same label for all of the latest picks")
    if not is_regression and all(evidence.picks_are_hard for evidence in window) and _predicts_picks(pairs):
        agreement = statistics.fmean(suggestion == label for suggestion, label in pairs)
        return Advice(True, f"the model already predicted {agreement:.0%} of the last {len(pairs)} picks")
    if len(changes) == len(window) and sum(changes) <= _MAX_CHANGE:
        return Advice(True, "the latest rounds have hardly changed the model's predictions")
    return Advice(False, "the latest labels still correct the model")


def _select_window(rounds: Sequence[Evidence], min_count: float) -> Sequence[Evidence]:
    """Return the fewest latest rounds with ``min_count`` new labels, or none."""
    count = 0
    for start in reversed(range(len(rounds))):
        count += len(rounds[start].pairs)
        if count >= min_count:
            return rounds[start:]
    return []


def _predicts_picks(pairs: Sequence[tuple[Value, Value]]) -> bool:
    """Return whether the suggestions were mostly right, with at most half the errors of the majority label."""
    error_count = sum(suggestion != label for suggestion, label in pairs)
    baseline_error_count = len(pairs) - max(Counter(label for _, label in pairs).values())
    return error_count <= min((1 - _MIN_AGREEMENT) * len(pairs), baseline_error_count / 2)


def _has_validation_plateau(rounds: Sequence[Evidence]) -> bool:
    scored = [(each.training_count, each.validation_error) for each in rounds if each.validation_error is not None]
    recent = scored[-_SMOOTHING_ROUND_COUNT:]
    earlier = [error for count, error in scored[:-_SMOOTHING_ROUND_COUNT] if 2 * count <= recent[-1][0]]
    if len(earlier) < _SMOOTHING_ROUND_COUNT or rounds[-1].validation_error is None:
        return False
    earlier_error = statistics.fmean(earlier[-_SMOOTHING_ROUND_COUNT:])
    return statistics.fmean(error for _, error in recent) >= (1 - _MAX_PLATEAU_GAIN) * earlier_error
