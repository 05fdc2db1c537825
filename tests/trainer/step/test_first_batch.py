"""The step is analysed on its first batch, which may be tiny, or have one label throughout."""

import pytest
import torch
from tiny_runs import StepModule, call_seeded, make_loader, make_mlp, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

X, UNIFORM = call_seeded(lambda: (3 * torch.randn(17, 4), torch.rand(17, 3)))
IS_LATER = (torch.arange(17) >= 8)[:, None]
BITS = ((UNIFORM > 0.5) & IS_LATER).float()
LOGITS = make_mlp().eval()(X).detach()


def validate_loss(compute_loss, *columns, batch_size=8, net=None, **settings):
    module = StepModule(net or make_mlp(), compute_loss)
    return validate(module, make_loader(TensorDataset(X, *columns), batch_size), **settings)["val"]


def compute_asymmetric_loss(z, y):
    positive, negative = z.sigmoid(), (1.05 - z.sigmoid()).clamp(max=1)
    return -(y * positive.clamp(min=1e-8).log() + (1 - y) * negative.clamp(min=1e-8).log()).sum()


@pytest.mark.parametrize(
    "compute_loss",
    [compute_asymmetric_loss, lambda z, y: F.binary_cross_entropy_with_logits(z, 0.9 * y + 0.05)],
    ids=["asymmetric", "smoothed"],
)
def test_no_positive_label(compute_loss):
    result = validate_loss(lambda m, x, y: compute_loss(m(x), y), BITS)
    expected = F.binary_cross_entropy_with_logits(LOGITS, BITS).item()
    assert result.summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)


def test_zero_targets_of_a_bounded_regression():
    result = validate_loss(lambda m, x, y: F.mse_loss(m(x).sigmoid(), y), UNIFORM * IS_LATER)
    expected = F.mse_loss(LOGITS.sigmoid(), UNIFORM * IS_LATER).sqrt().item()
    assert result.summary["dropout_off_rmse"] == pytest.approx(expected, rel=1e-5)


def test_no_label_for_one_task():
    def compute_loss(module, x, classes, target, mask):
        output = module(x)
        return F.cross_entropy(output[:, :2], classes) + (mask * (output[:, 2] - target) ** 2).sum()

    result = validate_loss(compute_loss, (X[:, 0] > 0).long(), X[:, 1], IS_LATER[:, 0].float())
    _, regression = result.outputs.values()
    expected = F.mse_loss(LOGITS[8:, 2], X[8:, 1]).sqrt().item()
    assert regression.summary["dropout_off_rmse"] == pytest.approx(expected, rel=1e-5)


def test_a_single_prediction_below_one_is_no_probability():
    net = call_seeded(lambda: nn.Sequential(make_mlp(1), nn.Softplus()))
    nn.init.constant_(net[0][-1].bias, -3)
    counts = (5 * UNIFORM[:, :1]).round() * IS_LATER
    result = validate_loss(lambda m, x, y: F.poisson_nll_loss(m(x), y, log_input=False), counts, batch_size=1, net=net)
    assert result.summary["dropout_off_rmse"] == pytest.approx(
        F.mse_loss(net.eval()(X), counts).sqrt().item(), rel=1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("order", ["kept", "reversed"])
def test_a_step_that_indexes_its_rows_scores_each_sample(batch_size, order):
    def compute_loss(module, x, y, key):
        rows = key.argsort()
        return F.cross_entropy(module(x)[rows], y[rows])

    labels, key = UNIFORM.argmax(1), torch.arange(17.0) * (1 if order == "kept" else -1)
    result = validate_loss(compute_loss, labels, key, batch_size=batch_size)
    expected = validate_loss(lambda m, x, y: F.cross_entropy(m(x), y), labels)
    torch.testing.assert_close(result.dropout_off_entropy, expected.dropout_off_entropy)
    assert result.summary["dropout_off_nll"] == pytest.approx(expected.summary["dropout_off_nll"], rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_step_that_sorts_and_restores_its_rows_scores_each_sample(batch_size):
    def compute_loss(module, x, y):
        rows = x[:, 0].argsort()
        return F.cross_entropy(module(x[rows])[rows.argsort()], y)

    labels = UNIFORM.argmax(1)
    result = validate_loss(compute_loss, labels, batch_size=batch_size, num_passes=200)
    expected = validate_loss(lambda m, x, y: F.cross_entropy(m(x), y), labels, num_passes=200)
    torch.testing.assert_close(result.dropout_off_entropy, expected.dropout_off_entropy)
    torch.testing.assert_close(result.confidence, expected.confidence, atol=0.05, rtol=0)
