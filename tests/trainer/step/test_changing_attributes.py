"""The passes of a batch see the attributes that the step's call saw, also if they have changed since."""

import pytest
import torch
from tiny_runs import Classifier, call_seeded, make_loader, make_mlp, validate
from torch import nn
from torch.nn import functional as F


class Scaled(Classifier):
    """Its dropout is negligible, so that each pass must give the step's own loss."""

    scale = 1.0

    def __init__(self):
        super().__init__(make_mlp())
        for layer in self.modules():
            layer.p = 1e-7
        self.register_buffer("offset", torch.zeros(3))
        self.options, self.sample_losses = {"sign": 1}, []

    def forward(self, x):
        return self.options["sign"] * self.scale * self.net(x) + self.offset

    def before_call(self, x, batch_idx):
        pass

    def after_call(self, logits):
        pass

    def validation_step(self, batch, batch_idx):
        self.before_call(batch[0], batch_idx)
        logits = self(batch[0])
        self.after_call(logits)
        self.sample_losses.append(F.cross_entropy(logits, batch[1], reduction="none"))


class SetInHook(Scaled):
    def on_validation_batch_start(self, batch, batch_idx):
        self.scale = 3.0 * batch_idx


class TensorSetInStep(Scaled):
    def before_call(self, x, batch_idx):
        self.scale = 5 * x[0, 0]


class DictChangedInStep(Scaled):
    def before_call(self, x, batch_idx):
        self.options["sign"] *= -2


class BufferUpdatedInPlace(Scaled):
    def after_call(self, logits):
        self.offset.add_(5 * logits.mean(0) % 1)


class StateSetByStep(Scaled):
    def after_call(self, logits):
        self.scale = 9 * logits.mean(0)


class StateSetByForward(Scaled):
    def forward(self, x):
        logits = super().forward(x)
        self.offset = 3 * logits[-1].roll(1)
        return logits


class SelectedHead(nn.ModuleList):
    index = 0

    def forward(self, x):
        return 4 * self[self.index](x)


class HeadSelectedInHook(Scaled):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(self.net, SelectedHead([nn.Linear(3, 3), nn.Linear(3, 3)]))

    def on_validation_batch_start(self, batch, batch_idx):
        self.net[1].index = batch_idx % 2


@pytest.mark.parametrize(
    "module_class",
    [
        SetInHook,
        TensorSetInStep,
        DictChangedInStep,
        BufferUpdatedInPlace,
        StateSetByStep,
        StateSetByForward,
        HeadSelectedInHook,
    ],
)
def test_each_pass_gives_the_loss_of_the_step(module_class):
    module = call_seeded(module_class)
    summary = validate(module, make_loader())["val"].summary
    expected = torch.cat(module.sample_losses).mean().item()
    assert (summary["nll"], summary["dropout_off_nll"]) == pytest.approx((expected, expected), rel=1e-4)
