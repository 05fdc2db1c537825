"""The advice on expensive scoring, with a clock that only training steps and scored samples advance."""

import re
import warnings

import pytest
from lightning.pytorch.callbacks import EarlyStopping
from tiny_runs import Classifier, fit, make_callback, make_dataset, make_loader

from lightning_mcdu.trainer import cost


class Clock:
    def __init__(self, epoch_seconds, sample_seconds):
        self.epoch_seconds = epoch_seconds
        self.sample_seconds = sample_seconds
        self.training_seconds = 0
        self.scoring_seconds = 0

    def get_time(self):
        return self.training_seconds + self.scoring_seconds


@pytest.fixture
def fit_with_clock(monkeypatch):
    """Return a function that trains, and returns the advice and the fraction of the time that scoring took."""

    def run(epoch_seconds, sample_seconds, *callbacks, options=(), **settings):
        class TimedClassifier(Classifier):
            def on_train_epoch_start(self):
                clock.training_seconds += epoch_seconds

        def read_ids(batch):
            clock.scoring_seconds += sample_seconds * len(batch[0])
            return batch[1].tolist()

        clock = Clock(epoch_seconds, sample_seconds)
        monkeypatch.setattr(cost, "perf_counter", clock.get_time)
        data = {"train": make_loader(make_dataset(2)), "val": make_loader(make_dataset(900), 900)}
        callback = make_callback(2, id_fn=read_ids, probes={"few": make_dataset(100)}, **settings)
        with warnings.catch_warnings(record=True, action="always") as records:
            fit(TimedClassifier(), callback, *callbacks, **data | {"max_epochs": 2} | dict(options))
        messages = [str(record.message) for record in records if "has taken" in str(record.message)]
        return messages, clock.scoring_seconds / clock.get_time()

    return run


class StopAfterEpoch(EarlyStopping):
    """Ends a long run early, without monitoring a score."""

    def __init__(self):
        super().__init__("val_loss", patience=0, min_delta=1e9)


def test_advice_is_given_once_and_brings_the_fraction_to_a_tenth(fit_with_clock):
    [message], _ = fit_with_clock(950, 1, StopAfterEpoch(), options={"max_epochs": 100})
    assert "51% of this run's 1950 seconds" in message
    assert message.endswith("pass max_samples=52 or every_n_epochs=10.")
    options = {"max_epochs": 10, "num_sanity_val_steps": 0, "limit_train_batches": 1}
    for name, value in re.findall(r"(\w+)=(\d+)", message):
        messages, fraction = fit_with_clock(950, 1, options=options, **{name: int(value)})
        assert not messages
        assert fraction == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("epoch_seconds", "sample_seconds"), [(1010, 1), (0.1, 0.005)], ids=["cheap", "short"])
def test_cheap_or_short_run_gets_no_advice(epoch_seconds, sample_seconds, fit_with_clock):
    assert fit_with_clock(epoch_seconds, sample_seconds)[0] == []


def test_interval_is_a_multiple_of_that_of_validation(fit_with_clock):
    [message], _ = fit_with_clock(350, 1, StopAfterEpoch(), options={"max_epochs": -1, "check_val_every_n_epoch": 2})
    assert message.endswith("every_n_epochs=26.")  # 1000 of every 10100 seconds


def test_interval_is_not_advised_where_it_cannot_be_used(fit_with_clock):
    monitor = EarlyStopping("mcdu/val/bald", patience=0, min_delta=1e9)
    for callbacks, max_epochs in (([monitor], 100), ([], 2)):
        [message], _ = fit_with_clock(950, 1, *callbacks, options={"max_epochs": max_epochs})
        assert message.endswith("pass max_samples=52.")


def test_max_samples_is_not_advised_if_too_few_would_remain(fit_with_clock):
    [message], _ = fit_with_clock(100, 1)
    assert message.endswith(
        "seconds. To reduce that, lower `num_passes` or raise the Trainer's `check_val_every_n_epoch`."
    )
