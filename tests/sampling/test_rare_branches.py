"""In a branch that the trials did not take, noise is enabled and nothing else changes."""

import copy
import random

import pytest
import torch
from sampling_tools import collect_passes, make_sampler
from torch import nn
from torch.nn import functional as F
from zoo import Custom

from lightning_mcdu.record import RunInfo


def perturb(values, is_enabled):
    return F.dropout(values, 0.5, is_enabled)


def perturb_for(module, values):
    return perturb(values, module.training)


def move_statistics(module, values):
    if module.training:
        module.centre += 1
        module.scale.data += 1
    return module.scale * values - module.centre


def require_eval_mode(module, values):
    assert not module.training
    return values


NOISE = {
    "flag passed to a helper": lambda m, x: perturb(x, m.training),
    "module passed to a helper": perturb_for,
    "guarded dropout": lambda m, x: perturb(x, True) if m.training else x,
    "normal noise": lambda m, x: x + torch.randn_like(x) if m.training else x,
    "mask from uniform noise": lambda m, x: x * (torch.rand_like(x) > 0.5) if m.training else x,
    "python noise": lambda m, x: x * random.random() if m.training else x,
}
OTHER_EFFECTS = {
    "scale in train mode": lambda m, x: 2 * x if m.training else x,
    "softmax in eval mode": lambda m, x: x if m.training else x.softmax(-1),
    "scale and dropout": lambda m, x: perturb(2 * x, True) if m.training else x,
    "state": move_statistics,
    "error": require_eval_mode,
}
CONDITIONS = {
    "tensor value": lambda x: x.max() > 50,
    "list value": lambda x: max(x.flatten().tolist()) > 50,
    "selected rows": lambda x: len(x[x > 50]) > 0,
    "shape": lambda x: x.shape[1] > 6,
}


def make_model(branch, condition, last_layer):
    """Return a model that calls `branch` if `condition` holds, a batch that does not meet it, and one that does."""
    layer = Custom(lambda m, x: branch(m, x) if condition(x) else x, scale=nn.Parameter(torch.ones(())))
    layer.register_buffer("centre", torch.zeros(()))
    torch.manual_seed(0)
    return nn.Sequential(layer, last_layer).eval(), (torch.rand(4, 6),), (51 + torch.rand(4, 7),)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("noise", NOISE)
def test_noise_in_a_rare_branch_is_enabled(noise, condition):
    model, common_batch, rare_batch = make_model(NOISE[noise], CONDITIONS[condition], nn.Identity())
    sampler = make_sampler(model, common_batch)
    assert collect_passes(sampler, rare_batch, 8).std(0).min() > 0
    assert collect_passes(sampler, common_batch, 8).std(0).max() == 0
    assert sampler.describe(RunInfo()).fallbacks == ()


@pytest.mark.parametrize("rate", [0.0, 0.5])
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("effect", OTHER_EFFECTS)
def test_flag_with_another_effect_in_a_rare_branch_stays_off(effect, condition, rate):
    model, common_batch, rare_batch = make_model(OTHER_EFFECTS[effect], CONDITIONS[condition], nn.Dropout(rate))
    state = copy.deepcopy(model.state_dict())
    sampler = make_sampler(model, common_batch)
    outputs = collect_passes(sampler, rare_batch, 8)
    torch.testing.assert_close(model.state_dict(), state)
    torch.testing.assert_close(outputs, model(*rare_batch) * (outputs != 0) / (1 - rate))
    assert (outputs != 0).float().mean() == 1 - rate
    assert any("train mode of '0'" in reason for reason in sampler.describe(RunInfo()).fallbacks)


def test_batches_that_cannot_take_another_branch_are_checked_once_for_each_shape():
    calls = []
    layer = Custom(lambda m, x: calls.append(0) or F.dropout(x, 0.0, m.training))
    sampler = make_sampler(nn.Sequential(layer, nn.Dropout()), (torch.ones(4, 6),))
    call_counts = []
    for width in (6, 7, 7):
        calls.clear()
        collect_passes(sampler, (torch.ones(4, width),))
        call_counts.append(len(calls))
    assert call_counts == [1, 3, 1]
