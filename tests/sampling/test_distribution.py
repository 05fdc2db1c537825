"""The passes have the distribution of the model in train mode with its normalisation frozen."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from sampling_tools import EXPECTED_PATHS, force_executors, sample_with_info
from zoo import ZOO, build_case, call_model, get_run_info

from lightning_mcdu import sample_passes
from lightning_mcdu.batch_tree import clone_batch, map_leaves

PASSES = 500
NATIVE_CASES = [
    *((name, "vectorised") for name in ("dropout", "on the input, in place", "dropout2d", "gaussian noise", "lstm")),
    *((name, "vectorised") for name in ("attention", "sdpa with dead rows", "sdpa causal, grouped")),
    ("sdpa with dead rows", "stacked"),
    ("dropout2d", "loop"),
    ("stochastic depth by row", "branching"),
]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@torch.no_grad()
def sample_in_train_mode(model, inputs):
    random.seed(0)
    np.random.seed(0)
    for module in model.modules():
        module.training = not hasattr(module, "running_mean")
    return torch.stack([call_model(model, clone_batch(inputs)) for _ in range(PASSES)])


@cache
def sample_reference(name, device):
    """The cases with the package's masks and with native noise share this."""
    model, inputs = build_case(name)
    return sample_in_train_mode(model.to(device), move_inputs(inputs, device)).cpu()


def move_inputs(inputs, device):
    return map_leaves(inputs, lambda _, leaf: leaf.to(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ZOO)
def test_mean_and_spread_match_train_mode(name, device):
    model, inputs = build_case(name)
    actual = sample_passes(model.to(device), move_inputs(inputs, device), PASSES).cpu()
    assert_same_distribution(actual, sample_reference(name, device))


@pytest.mark.parametrize(("name", "path"), NATIVE_CASES)
def test_native_noise_matches_train_mode(name, path, monkeypatch):
    model, inputs = build_case(name)
    if path != EXPECTED_PATHS[name]:
        force_executors(monkeypatch, path)
    actual, info = sample_with_info(model, inputs, PASSES, masks="native")
    assert (info.path, info.masks, info.fallbacks) == (path, "native", ())
    assert_same_distribution(actual, sample_reference(name, "cpu"))


def assert_same_distribution(actual, expected):
    spread = expected.std(0)
    assert spread.mean() > 1e-3
    assert ((actual.mean(0) - expected.mean(0)).abs() <= 5 * spread * (2 / PASSES) ** 0.5 + 1e-5).all()
    assert actual.std(0).mean() / spread.mean() == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("name", ZOO)
def test_each_model_gets_the_expected_executor_and_masks(name):
    info = get_run_info(*build_case(name))
    assert info.path == EXPECTED_PATHS[name]
    assert (info.masks, info.blocked) == (ZOO[name].masks, ())
    assert info.sites
