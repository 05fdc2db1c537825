"""The package's masks are ordinary dropout in each pass, stratified over the passes, and tied to the samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from zoo import Custom, build_case

from lightning_mcdu import estimate_uncertainty, sample_passes


def sample_masks(rate, shape, passes=30, **keywords):
    return sample_passes(nn.Dropout(rate), torch.ones(shape), passes, **keywords) != 0


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.25, 0.5, 0.9, 1.0])
def test_each_unit_and_each_pass_has_the_dropout_rate(rate):
    dropped = (~sample_masks(rate, (64, 1500))).float()
    assert ((dropped.sum(0) - 30 * rate).abs() < 1).all()
    assert ((dropped.mean((1, 2)) - rate).abs() < 0.015).all()
    assert dropped.mean() == pytest.approx(rate, abs=1e-3)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("lag", [1, 2, 7])
def test_neighbours_are_independent(axis, lag):
    centred = sample_masks(0.5, (32, 16, 40)).float() - 0.5
    assert (centred * centred.roll(lag, axis)).mean().abs() * 4 < 0.01


def test_sites_seeds_and_groups_of_passes_are_independent():
    twice = Custom(lambda m, x: m.drop(m.drop(x)), drop=nn.Dropout())
    assert (sample_passes(twice, torch.ones(64, 200)) != 0).float().mean() == pytest.approx(0.25, abs=0.01)
    first, second = sample_masks(0.5, (64, 200), 128).chunk(2)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.01)
    assert (
        sample_masks(0.5, (64, 200), seed=1) == sample_masks(0.5, (64, 200), seed=2)
    ).float().mean() == pytest.approx(0.5, abs=0.01)


def test_the_blocks_of_a_long_attention_are_independent():
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], dropout_p=0.5 * self.training)

    first, second = (sample_passes(Custom(forward), torch.ones(2, 1024, 1)) != 0).chunk(2, 2)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.05)


def test_native_draws_differ_between_batches():
    result = estimate_uncertainty(nn.RReLU(0.0, 1.0), -5 * torch.ones(8, 3), batch_size=4)
    assert len(result.bald.unique()) == 8


def test_masks_do_not_depend_on_padding():
    assert sample_masks(0.5, (4, 9, 1100))[:, :, :5, :700].equal(sample_masks(0.5, (4, 5, 700)))


def test_the_mean_has_half_the_error_of_independent_masks():
    model, _ = build_case("dropout")
    x = torch.randn(200, 6)
    exact = sample_passes(model, x, 3000, seed=0).softmax(-1).mean(0)
    stratified = sample_passes(model, x).softmax(-1).mean(0)
    with torch.no_grad():
        independent = model.train()(x.expand(30, -1, -1)).softmax(-1).mean(0)
    assert (stratified - exact).norm() < 0.5 * (independent - exact).norm()


@pytest.mark.parametrize("name", ["dropout", "unet", "dropout2d", "timm attention", "timm drop path"])
def test_scores_do_not_depend_on_batch_size_or_order(name):
    model, (example,) = build_case(name)
    data = torch.utils.data.TensorDataset(torch.randn(13, *example.shape[1:]))
    expected = estimate_uncertainty(model, data, 8).bald
    for size in (1, 4):
        shuffled = torch.utils.data.DataLoader(data, size, shuffle=True)
        torch.testing.assert_close(estimate_uncertainty(model, shuffled, 8).bald, expected, atol=1e-5, rtol=1e-3)
