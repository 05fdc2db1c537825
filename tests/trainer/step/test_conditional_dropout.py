"""Dropout that a step's own code applies only in train mode."""

import pytest
import torch
from tiny_runs import Classifier, call_seeded, fit, make_callback, make_dataset, validate
from torch import nn
from torch.nn import functional as F

X, Y = make_dataset().tensors


class Layers(nn.Module):
    """Its methods are called by the step, so that no call of a module hides their code."""

    def __init__(self):
        super().__init__()
        self.first, self.second = call_seeded(lambda: (nn.Linear(4, 16), nn.Linear(16, 3)))
        self.dropout = nn.Dropout(0.4)

    def predict_always(self, x):
        hidden = self.first(x)
        return self.second(F.dropout(hidden, 0.4, self.training) + hidden)

    def predict_with_function(self, x):
        hidden = self.first(x)
        return self.second((F.dropout(hidden, 0.4) if self.training else hidden) + hidden)

    def predict_with_noise(self, x):
        if self.training:
            x = x + torch.randn_like(x)
        hidden = shortcut = self.first(x)
        if self.training:
            hidden = F.dropout(hidden, 0.4)
        return self.second(hidden + shortcut)

    def predict_with_layer(self, x):
        hidden = shortcut = self.first(x)
        if self.training:
            hidden = self.dropout(hidden)
        return self.second(hidden - 3 * hidden + 3 * hidden + shortcut)

    def forward(self, x, y):
        return F.cross_entropy(self.predict_with_function(x), y)


STEPS = {
    "function": lambda m, b: F.cross_entropy(m.net.predict_with_function(b[0]), b[1]),
    "beside augmentation": lambda m, b: F.cross_entropy(m.net.predict_with_noise(b[0]), b[1]),
    "layer": lambda m, b: F.cross_entropy(m.net.predict_with_layer(b[0]), b[1]),
    "in a module that returns the loss": lambda m, b: m.net(*b),
}


def make_module(step):
    class Module(Classifier):
        def validation_step(self, batch):
            self.log("loss", step(self, batch))

    return Module(Layers())


@pytest.mark.parametrize("case", STEPS)
def test_it_gives_the_scores_of_dropout_that_takes_the_mode_flag(case):
    reference = make_module(lambda m, b: F.cross_entropy(m.net.predict_always(b[0]), b[1]))
    expected = validate(reference, num_passes=1000)["val"]
    results = validate(make_module(STEPS[case]), num_passes=1000, pool=X)
    for result in results.values():
        assert [site.rate for site in result.info.sites] == [0.4]
        torch.testing.assert_close(result.bald, expected.bald, rtol=0.15, atol=0)
    assert results["val"].summary["dropout_off_nll"] == pytest.approx(expected.summary["dropout_off_nll"])


def test_what_follows_the_model_in_the_step_runs_only_in_the_trainer_s_calls():
    class Shared(Classifier):
        def training_step(self, batch):
            hidden = self.net[0](batch[0])
            if self.training:
                hidden = F.dropout(hidden, 0.3)
            logits = self.net[2](hidden)
            calls.append((self.training, logits.tolist()))
            return F.cross_entropy(logits, batch[1])

        validation_step = training_step

    calls = []
    call_seeded(lambda: fit(Shared(), max_epochs=2))
    expected, calls = calls, []
    callback = make_callback()
    call_seeded(lambda: fit(Shared(), callback, max_epochs=2))
    assert calls == expected
    assert [site.rate for site in callback.results["val"].info.sites] == [0.3]
