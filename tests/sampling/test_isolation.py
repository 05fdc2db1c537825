"""The model, its inputs and all random state are as before, also after an exception."""

import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from zoo import WEIGHT_DROPS, Custom, make_mlp_around, make_rows, make_weight_drop_case, script_model

from lightning_mcdu import sample_passes


def forward_with_side_effects(self, x):
    x.mul_(2)
    self.seen.append(len(x))
    self.cache["last"] = self.latest = x
    self.count += 1
    x = x + self.table(torch.tensor([0])) + self.numpy.normal() + torch.rand((), generator=self.generator)
    out = self.net(x + random.random() + np.random.rand())
    self.countdown()
    return out


def make_stateful_model(countdown):
    layers = [
        nn.BatchNorm1d(16),
        parametrizations.spectral_norm(nn.Linear(16, 16)),
        nn.utils.spectral_norm(nn.Linear(16, 16)),
        torch.ao.quantization.FakeQuantize(),
        nn.Dropout(),
    ]
    state = {"seen": [], "cache": {}, "count": torch.zeros(()), "countdown": countdown}
    state |= {"numpy": np.random.default_rng(0), "generator": torch.Generator()}
    model = Custom(
        forward_with_side_effects,
        net=make_mlp_around(nn.Sequential(*layers)),
        table=nn.Embedding(2, 6, max_norm=0.1),
        **state,
    )
    model.net[0].eval()
    return model


def take_snapshot(model, x):
    tensors = [x, model.count, model.generator.get_state(), torch.get_rng_state(), *model.state_dict().values()]
    return copy.deepcopy(
        [
            [tensor.tolist() for tensor in tensors],
            [(module.training, list(vars(module))) for module in model.modules()],
            [id(buffer) for buffer in model.buffers()],
            (model.seen, model.cache, model.numpy.bit_generator.state),
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
            (torch.is_grad_enabled(), torch.overrides.has_torch_function((x,))),
        ]
    )


@pytest.mark.parametrize("interrupted_at", [None, 1, 4, 60])
def test_model_inputs_and_generators_are_unchanged(interrupted_at):
    calls = iter(range(1, 1000))

    def countdown():
        if next(calls) == interrupted_at:
            raise KeyboardInterrupt

    model, x = make_stateful_model(countdown), torch.randn(4, 6)
    before = take_snapshot(model, x)
    if interrupted_at:
        with pytest.raises(KeyboardInterrupt):
            sample_passes(model, x, 64)
    else:
        outputs = sample_passes(model, x)
        assert outputs.std(0).min() > 0
        assert not outputs.requires_grad
        assert outputs.equal(sample_passes(model, x))
    assert take_snapshot(model, x) == before
    assert all(weight.grad is None for weight in model.parameters())


def test_an_overridden_train_is_never_called():
    class Merging(nn.Linear):
        def train(self, mode=True):
            raise AssertionError

    assert (
        sample_passes(make_mlp_around(nn.Sequential(nn.Dropout(), Merging(16, 16))), torch.randn(4, 6)).std(0).min() > 0
    )


def test_training_works_after_passes_in_inference_mode():
    model = make_mlp_around(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()))
    with torch.inference_mode():
        sample_passes(model, torch.randn(4, 6))
    model(torch.randn(4, 6)).sum().backward()
    assert model[0].weight.grad is not None


def make_moving_centre_case(when):
    def forward(self, x):
        if when(self):
            self.centre.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
        return x - self.centre

    return make_mlp_around(
        nn.Sequential(Custom(forward, centre=nn.Parameter(torch.ones(16))), nn.Dropout())
    ), make_rows()


@pytest.mark.parametrize(
    ("make", "variant"),
    [
        *((make_weight_drop_case, assign) for assign in WEIGHT_DROPS.values()),
        (make_moving_centre_case, lambda module: module.training),
        (make_moving_centre_case, lambda module: True),
    ],
)
def test_writes_to_weights_are_undone(make, variant):
    model, inputs = make(variant)

    def describe_weights():
        return [(id(weight), weight.data_ptr(), weight.tolist()) for weight in model.parameters()]

    before = describe_weights()
    assert sample_passes(model, inputs).equal(sample_passes(model, inputs))
    assert describe_weights() == before


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_dict_that_a_hook_fills_is_read_by_the_passes_and_restored(kind):
    store, net, (x,) = kind(), make_mlp_around(nn.Dropout()), make_rows()
    net[2].register_forward_hook(lambda _, inputs, output: store.update(features=output))
    model = Custom(lambda m, x: (m.net(x), m.store["features"])[1], net=net, store=store).eval()
    features = model(x).detach()
    original = store["features"]
    outputs = sample_passes(model, x)
    torch.testing.assert_close(outputs, 2 * features * (outputs != 0))
    assert store["features"] is original


def test_a_list_does_not_grow_from_pass_to_pass():
    model = Custom(lambda m, x: m.seen.append(0) or m.drop(x) * len(m.seen), drop=nn.Dropout(), seen=[])
    assert sample_passes(model, torch.ones(4, 6), 100).unique().tolist() == [0, 2]


def test_a_scripted_model_keeps_its_flags():
    model, inputs = script_model(make_mlp_around(nn.Dropout()), make_rows())
    for training in (True, False):
        sample_passes(model.train(training), inputs)
        assert {module.training for module in model.modules()} == {training}


def test_training_has_gradients_after_passes_in_the_same_autocast_context():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))
    inputs = torch.ones(4, 6)
    with torch.autocast("cpu", torch.bfloat16):
        sample_passes(model, inputs, 3)
        model(inputs).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
