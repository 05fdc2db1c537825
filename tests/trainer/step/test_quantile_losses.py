"""Of the quantiles that one loss compares with the same labels, the median is scored."""

import pytest
import torch
from torch.nn import functional as F
from user_step_reference import Expected, UserModule, assert_scored_correctly, fit_module, make_mlp, make_samples

from lightning_mcdu import MCDropoutError


def compute_pinball_loss(errors, quantiles):
    return torch.max(quantiles * errors, (quantiles - 1) * errors)


class QuantilesLast(UserModule):
    input_fields = (0,)
    quantiles = (0.1, 0.25, 0.5, 0.9)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 20)

    def make_sample(self):
        return torch.randn(6), torch.randn(5), torch.arange(5) < torch.randint(1, 6, ())

    def forward(self, x):
        return self.net(x).view(-1, 5, 4)

    def compute_loss(self, batch):
        return compute_pinball_loss(batch[1][..., None] - self(batch[0]), torch.tensor(self.quantiles)).mean()

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0])[..., 2], batch[1])]


class MaskedQuantilesFirst(QuantilesLast):
    input_fields = None

    def compute_loss(self, batch):
        x, targets, mask = batch
        losses = compute_pinball_loss(targets[:, None] - self(x).mT, torch.tensor(self.quantiles)[:, None])
        return (losses.sum(1) * mask).sum() / mask.sum()

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0])[..., 2], batch[1], batch[2])]


class HuberQuantiles(QuantilesLast):
    def compute_loss(self, batch):
        forecast = self(batch[0])
        targets = batch[1][..., None].expand_as(forecast)
        weights = (torch.tensor(self.quantiles) - (targets < forecast).float()).abs()
        return (weights * F.smooth_l1_loss(forecast, targets, reduction="none")).mean()


class CollectedQuantiles(QuantilesLast):
    def validation_step(self, batch, batch_idx):
        self.last_batch = self(batch[0]), batch[1]


@pytest.mark.parametrize("module_class", [QuantilesLast, MaskedQuantilesFirst, HuberQuantiles, CollectedQuantiles])
def test_the_median_is_scored(module_class):
    assert_scored_correctly(module_class)


def test_quantiles_without_a_median_are_refused():
    module = QuantilesLast()
    module.quantiles = (0.1, 0.4, 0.6, 0.9)
    with pytest.raises(MCDropoutError, match="forward_fn"):
        fit_module(module, make_samples(module))
