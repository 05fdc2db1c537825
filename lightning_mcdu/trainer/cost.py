"""Measuring the fraction of a ``fit`` that scoring takes, and the settings that would reduce it."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from lightning_mcdu.trainer.namespaces import Trainer

_MIN_RUN_SECONDS = 60  # in a shorter run, the trials that plan the passes may take most of the time
_TARGET_FRACTION = 0.1
_MIN_ADVISED_SAMPLE_COUNT = 50  # fewer give no `novelty` or `error_prob`, and a summary that is mostly noise


class CostMonitor:
    """Divides the time since its creation into that of scoring and the rest."""

    def __init__(self, trainer: Trainer, every_n_epochs: int) -> None:
        self._trainer = trainer
        self._every_n_epochs = every_n_epochs
        self._start_time = perf_counter()
        self._scoring_seconds = 0.0
        self._has_advised = False

    @contextmanager
    def measure_scoring(self, is_trial: bool) -> Iterator[None]:
        """Count the time in this context as scoring. That of a trial, which no setting reduces, is not counted."""
        start_time = perf_counter()
        yield
        seconds = perf_counter() - start_time
        if is_trial:
            self._start_time += seconds
        else:
            self._scoring_seconds += seconds

    def take_advice(self, sample_counts: Sequence[int], is_monitored: bool) -> str | None:
        """Return a message the first time that scoring has taken more than half of the time.

        Args:
            sample_counts: The number of samples of each dataset in the latest evaluation.
            is_monitored: Whether a logged score is monitored, which rules out ``every_n_epochs``.
        """
        run_seconds = perf_counter() - self._start_time
        is_expensive = run_seconds >= _MIN_RUN_SECONDS and self._scoring_seconds > run_seconds / 2
        if self._has_advised or not (is_expensive and any(sample_counts)):
            return None
        self._has_advised = True
        target_seconds = (run_seconds - self._scoring_seconds) * _TARGET_FRACTION / (1 - _TARGET_FRACTION)
        work_fraction = target_seconds / self._scoring_seconds
        settings = []
        if (max_samples := _find_max_samples(sample_counts, work_fraction)) >= _MIN_ADVISED_SAMPLE_COUNT:
            settings.append(f"max_samples={max_samples}")
        if not is_monitored and (every_n_epochs := self._find_every_n_epochs(work_fraction)):
            settings.append(f"every_n_epochs={every_n_epochs}")
        remedy = "To reduce that, lower `num_passes` or raise the Trainer's `check_val_every_n_epoch`."
        if settings:
            remedy = f"To bring that to about {_TARGET_FRACTION:.0%}, pass {' or '.join(settings)}."
        fraction = self._scoring_seconds / run_seconds
        return f"MC dropout has taken {fraction:.0%} of this run's {run_seconds:.0f} seconds. {remedy}"

    def _find_every_n_epochs(self, work_fraction: float) -> int | None:
        """Return the interval that leaves ``work_fraction`` of the evaluations, unless the run is shorter than it."""
        validation_interval = self._trainer.check_val_every_n_epoch or 1
        scoring_interval = math.lcm(self._every_n_epochs, validation_interval)
        if not work_fraction:
            return None
        interval = math.ceil(scoring_interval / work_fraction / validation_interval) * validation_interval
        max_epochs = self._trainer.max_epochs
        return None if max_epochs is not None and 0 <= max_epochs < interval else interval


def _find_max_samples(sample_counts: Sequence[int], work_fraction: float) -> int:
    """Return the largest limit for each dataset that leaves at most ``work_fraction`` of all samples."""

    def count_samples(limit: int) -> int:
        return sum(min(count, limit) for count in sample_counts)

    limits = range(1, max(sample_counts) + 1)
    return bisect_right(limits, work_fraction * sum(sample_counts), key=count_samples)
