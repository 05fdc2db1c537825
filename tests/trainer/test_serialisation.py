"""The module, the strategy and the Trainer can be pickled and copied in every hook in which Lightning allows it."""

import copy
import pickle
from functools import partial

import lightning as L
from tiny_runs import Classifier, fit, make_callback, make_dataset, make_loader

HOOK_NAMES = [name for name in dir(L.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


class Serialiser(L.Callback):
    """Records the hook, the object, the method and the outcome of each serialisation."""

    def __init__(self):
        self.outcomes = set()
        for name in HOOK_NAMES:
            setattr(self, name, partial(self.serialise, name))

    def __reduce__(self):
        return Serialiser, ()

    def serialise(self, hook_name, trainer, module, *_, **__):
        for name, value in (("module", module), ("strategy", trainer.strategy), ("trainer", trainer)):
            for method in (pickle.dumps, copy.deepcopy) if name == "module" else (pickle.dumps,):
                try:
                    method(value)
                except Exception as error:
                    self.outcomes.add((hook_name, name, method.__name__, type(error).__name__))
                else:
                    self.outcomes.add((hook_name, name, method.__name__, "ok"))


def test_the_callback_changes_no_outcome_of_serialisation():
    def record_outcomes(*callbacks):
        serialiser = Serialiser()
        loader = make_loader(make_dataset(4), shuffle=True)
        fit(Classifier(), *callbacks, serialiser, train=loader, val=loader)
        return serialiser.outcomes

    expected = record_outcomes()
    assert ("on_train_end", "strategy", "dumps", "ok") in expected
    assert ("setup", "trainer", "dumps", "ok") in expected
    assert record_outcomes(make_callback(pool=make_dataset(4))) == expected
