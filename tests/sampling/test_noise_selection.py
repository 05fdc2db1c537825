"""Augmentation and unused heads stay disabled, unusual sites are enabled, and unusual operations work."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import flex_attention
from zoo import Custom, get_run_info, make_mlp_around, make_rows, script_model

from lightning_mcdu import sample_passes
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.search import discover_noise
from lightning_mcdu.sampling.noise.interception import NoiseConfig


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_train_only_layer(function):
    return Custom(lambda m, x: function(x) if m.training else x)


def get_module_names(sites):
    return [site.module for site in sites]


def compute_spread_ratio(model, x, selected_rows=slice(None)):
    """Return the spread of the passes relative to that of a loop in train mode with frozen norm layers."""
    actual = sample_passes(model.eval(), x, 128)[:, selected_rows]
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm1d)
    with torch.no_grad():
        expected = torch.stack([model(x) for _ in range(128)])[:, selected_rows]
    assert (actual.mean(0) - expected.mean(0)).abs().mean() < 0.25 * expected.std(0).mean()
    return (actual.std(0).mean() / expected.std(0).mean()).item()


AUGMENTATIONS = {
    "additive noise": lambda x: x + torch.randn_like(x),
    "brightness": lambda x: x * (0.5 + torch.rand(len(x), 1)),
    "flip of each sample": lambda x: torch.where(torch.rand(len(x), 1) < 0.5, x.flip(1), x),
    "flip of the batch": lambda x: x.flip(1) if torch.rand(()) < 0.5 else x,
    "shift": lambda x: x.roll(int(torch.randint(1, 4, ())), 1),
    "cutout": lambda x: x * (torch.arange(6) > 6 * torch.rand(len(x), 1)),
    "python": lambda x: x * random.uniform(0.5, 1.5),
    "numpy": lambda x: x + x.new_tensor(np.random.randn(*x.shape)),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_is_off_and_listed_until_layers_names_it(name):
    body, (x,) = make_mlp_around(nn.Dropout()), make_rows()
    model = nn.Sequential(make_train_only_layer(AUGMENTATIONS[name]), body)
    info = get_run_info(model, (x,))
    assert (get_module_names(info.sites), get_module_names(info.augmentation), info.blocked) == (["1.2"], ["0"], ())
    torch.testing.assert_close(sample_passes(model, x, 8).mean(0), body.eval()(x))
    info = get_run_info(model, (x,), layers="0")
    assert (get_module_names(info.sites), info.augmentation) == (["0"], ())


@pytest.mark.parametrize("name", ["additive noise", "flip of each sample", "shift", "python"])
def test_augmentation_and_dropout_in_one_module(name):
    def forward(self, x):
        x = AUGMENTATIONS[name](x) if self.training else x
        return F.dropout(self.layer(x), 0.5, self.training)

    model, (x,) = Custom(forward, layer=nn.Linear(6, 3)), make_rows()
    passes = sample_passes(model, x, 8)
    torch.testing.assert_close(passes, 2 * model.layer(x) * (passes != 0))
    assert passes.std(0).min() > 0


def test_augmentation_of_a_second_view_and_in_torchscript():
    model = Custom(lambda m, x: m.body(x) + m.body(m.jitter(x)), body=make_mlp_around(nn.Dropout()), jitter=Jitter())
    assert get_module_names(get_run_info(model, make_rows()).augmentation) == ["jitter"]
    info = get_run_info(*script_model(nn.Sequential(Jitter(), nn.Dropout(), nn.Linear(6, 3)), make_rows()))
    assert (get_module_names(info.sites), get_module_names(info.augmentation)) == (["1"], ["0"])


class Jitter(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def apply_noisy_weights(self, x):
    return F.linear(x, self.weight + 0.1 * torch.randn_like(self.weight) if self.training else self.weight)


@pytest.mark.parametrize(
    "first",
    [
        nn.AlphaDropout(0.3),
        make_train_only_layer(lambda x: x * (torch.rand_like(x) > 0.3) / 0.7),
        make_train_only_layer(lambda x: x.masked_fill(torch.empty_like(x).bernoulli_(0.2).bool(), 0)),
        make_train_only_layer(lambda x: x * (1 + 0.3 * torch.randn_like(x))),
        Custom(apply_noisy_weights, weight=nn.Parameter(torch.eye(6))),
        make_train_only_layer(lambda x: x * x.new_tensor(np.random.binomial(1, 0.5, x.shape) * 2)),
        Custom(lambda m, x: apply_custom_dropout(x, 0.4 * m.training)),
    ],
    ids=[
        "module",
        "mask from rand",
        "masked fill",
        "gaussian",
        "noise on the first weights",
        "numpy mask",
        "custom operator",
    ],
)
def test_dropout_on_the_inputs_is_not_augmentation(first):
    info = get_run_info(nn.Sequential(first, nn.Linear(6, 3)), make_rows())
    assert (get_module_names(info.sites), info.augmentation) == (["0"], ())


@pytest.mark.parametrize("class_name", ["Jitter", "DropJitter"])
@pytest.mark.parametrize("name", ["additive noise", "numpy"])
def test_class_name_does_not_turn_augmentation_into_dropout(name, class_name):
    layer = type(
        class_name, (nn.Module,), {"forward": lambda self, x: AUGMENTATIONS[name](x) if self.training else x}
    )()
    info = get_run_info(nn.Sequential(layer, make_mlp_around(nn.Dropout())), make_rows())
    assert (get_module_names(info.sites), get_module_names(info.augmentation)) == (["1.2"], ["0"])


def test_selecting_input_columns_by_a_random_mask_is_dropout():
    select_columns = make_train_only_layer(lambda x: x[:, torch.rand(6) > 0.3])
    model = nn.Sequential(select_columns, Custom(lambda m, x: x.sum(1, keepdim=True)), nn.Linear(1, 3))
    info = get_run_info(model, make_rows())
    assert (get_module_names(info.sites), info.augmentation) == (["0"], ())


@pytest.mark.parametrize("noise", [nn.Dropout(), nn.RReLU(), Jitter(), Custom(lambda m, x: F.dropout(x, 0.5, True))])
@pytest.mark.parametrize(("rate", "expected"), [(0.0, []), (0.5, ["main.2"])])
def test_a_site_that_cannot_reach_the_output_does_not_count(noise, rate, expected):
    model = Custom(
        lambda m, x: (m.side(x), m.main(x))[1], main=make_mlp_around(nn.Dropout(rate)), side=make_mlp_around(noise)
    )
    assert get_module_names(get_run_info(model, make_rows()).sites) == expected


def write_through_a_view(self, x):
    out = torch.zeros(len(x), 4)
    out[:, 1:] = self.net(x)
    return out


@pytest.mark.parametrize("forward", [write_through_a_view, lambda m, x: torch.tensor(m.net(x).tolist())])
def test_a_site_that_reaches_the_output_indirectly_counts(forward):
    assert get_module_names(get_run_info(Custom(forward, net=make_mlp_around(nn.Dropout())), make_rows()).sites) == [
        "net.2"
    ]


class RareExpert(nn.Module):
    def forward(self, x):
        selected_rows = x[:, 0] > 5
        if selected_rows.any():
            x = x.clone()
            x[selected_rows] = F.dropout(x[selected_rows], 0.5, self.training)
        return x


def test_functional_dropout_in_a_branch_that_few_samples_take():
    model, x = nn.Sequential(RareExpert(), nn.Linear(6, 8), nn.Dropout(0.01)), torch.randn(12, 6)
    x[3:5, 0] = 6
    assert compute_spread_ratio(model, x, slice(3, 5)) == pytest.approx(1, abs=0.15)


class NormWithDropout(nn.BatchNorm1d):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def regularise(values, is_enabled):
    return F.dropout(values, 0.5, is_enabled)


class NormWithHelper(nn.BatchNorm1d):
    def forward(self, x):
        return regularise(super().forward(x), self.training)


def make_hooked_norm(hook):
    norm = nn.BatchNorm1d(8)
    norm.register_forward_hook(hook)
    return norm


@pytest.mark.parametrize(
    "norm",
    [
        make_hooked_norm(lambda norm, _, out: F.dropout(out, 0.5, norm.training)),
        make_hooked_norm(lambda norm, _, out: F.dropout(out) if norm.training else out),
        NormWithDropout(8),
        NormWithHelper(8),
    ],
)
def test_dropout_on_a_norm_layer_fires_and_the_statistics_stay_frozen(norm):
    model, (x,) = nn.Sequential(nn.Linear(6, 8), norm).eval(), make_rows()
    passes = sample_passes(model, x, 8)
    torch.testing.assert_close(passes, 2 * model(x) * (passes != 0))
    assert passes.std(0).min() > 0


@torch.library.custom_op("lightning_mcdu_tests::custom_dropout", mutates_args=())
def apply_custom_dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    return F.dropout(values, rate).clone()


def draw_outside_the_dispatcher(self, x):
    """Draw from the global generator in another thread, which no mode intercepts."""
    with ThreadPoolExecutor(1) as thread:
        return x * thread.submit(F.dropout, torch.ones(x.shape), 0.4, self.training).result()


def draw_from_own_generator(self, x):
    return x + x.new_tensor(self.generator.normal(size=x.shape)) if self.training else x


@pytest.mark.parametrize(
    "layer",
    [
        Custom(lambda m, x: apply_custom_dropout(x, 0.4 * m.training)),
        Custom(draw_from_own_generator, generator=np.random.default_rng(0)),
        Custom(draw_outside_the_dispatcher),
    ],
    ids=["custom operator", "own generator", "extension"],
)
def test_noise_without_a_handler_is_enabled(layer):
    assert compute_spread_ratio(make_mlp_around(layer), make_rows()[0]) == pytest.approx(1, abs=0.15)


class LockedDropout(nn.Module):
    """Draws a mask when it has none, in the given modes."""

    def __init__(self, modes, as_buffer):
        super().__init__()
        self.modes = modes
        (self.register_buffer if as_buffer else self.__setattr__)("mask", None)

    def forward(self, x):
        if self.training not in self.modes:
            return F.dropout(x, 0.5, self.training)
        if self.mask is None:
            self.mask = 2 * x.new_empty(x.shape[1]).bernoulli_(0.5)
        return x * self.mask


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize(("modes", "as_buffer"), [([True], False), ([False], False), ([True, False], True)])
def test_cached_mask_is_redrawn_in_each_pass(modes, as_buffer, called_before):
    layer, (x,) = LockedDropout(modes, as_buffer), make_rows()
    model = nn.Sequential(nn.Linear(6, 16), layer).train(modes[0])
    if called_before:
        model(x)
    cached_mask = layer.mask
    passes = sample_passes(model, x, 40)
    torch.testing.assert_close(passes, 2 * model[0](x) * (passes != 0))
    assert passes.std(0).min() > 0
    assert layer.mask is cached_mask


def test_mask_cached_in_a_dict_is_redrawn():
    def forward(self, x):
        return x * self.masks.setdefault(len(x), F.dropout(torch.ones_like(x)))

    model, x = Custom(forward, masks={}).eval(), torch.ones(4, 6)
    cached_mask = model(x)
    assert sample_passes(model, x, 40).std(0).min() > 0
    assert model(x).equal(cached_mask)


def test_cached_mask_is_redrawn_whatever_its_function_is_called():
    def forward(self, x):
        if self.mask is None:
            self.mask = regularise(torch.ones(6), True)
        return x * self.mask

    torch.manual_seed(1)
    model = Custom(forward, mask=None).eval()
    model(torch.ones(4, 6))
    assert sample_passes(model, torch.ones(4, 6), 40).std(0).min() > 0


def test_a_fixed_mask_is_not_cleared():
    def forward(self, x):
        return F.dropout(x if self.mask is None else x * self.mask, 0.5, self.training)

    assert sample_passes(Custom(forward, mask=torch.arange(6) < 3), make_rows())[..., 3:].count_nonzero() == 0


def test_modules_that_validation_keeps_in_train_mode_are_the_baseline():
    scale = Custom(lambda m, x: x if m.training else 100 * x)
    model, (x,) = nn.Sequential(scale, nn.Linear(6, 3), nn.Dropout(), Jitter(), nn.Dropout()).eval(), make_rows()
    adapter = ModelAdapter(model, model, "test", False, frozenset(["0", "2", "3"]))
    baseline = adapter.trace(x, NoiseConfig())
    torch.testing.assert_close(baseline.output, model[1](x))
    discovery = discover_noise(adapter, x, baseline, None, ["2"])
    assert get_module_names(draw.site for draw in adapter.trace(x, discovery.noise_config).draws) == ["2", "3", "4"]
    assert discovery.blocked == ()


def make_attention(mask=None):
    return Custom(lambda m, q, v: F.scaled_dot_product_attention(q, q.flip(-1), v, mask, 0.25 * m.training)).eval()


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 6.0), (torch.float16, 200.0)])
@pytest.mark.parametrize("autocast", [False, True])
def test_attention_in_half_precision_with_left_padding(dtype, size, autocast):
    inputs, fill = (size + torch.randn(3, 2, 8, 32), torch.randn(3, 2, 8, 32)), torch.finfo().min
    mask = torch.full((8, 8), fill).triu(1).index_fill(1, torch.arange(2), fill)
    if not autocast:
        inputs, mask = tuple(part.to(dtype) for part in inputs), mask.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        passes, expected = sample_passes(make_attention(mask), inputs, 4), make_attention(mask)(*inputs)
    assert passes.dtype == dtype
    torch.testing.assert_close(passes.float().mean(0), expected.float(), atol=0.04, rtol=0.04)


def make_causal_forward(bias):
    return lambda m, x: F.scaled_dot_product_attention(x[:, :, :2], x, x, bias, 0.3 * m.training)


def make_nested_forward(layout):
    def forward(self, x):
        parts = [sample[0, : 2 + (number % 2)] for number, sample in enumerate(x)]
        return self.drop(torch.nested.as_nested_tensor(parts, layout=layout)).to_padded_tensor(0.0)

    return forward


OPERATIONS = {
    "flex_attention": lambda m, x: flex_attention(m.drop(x), x, x),
    "after cond": lambda m, x: m.drop(torch.cond(x.sum() < 1e9, torch.sin, torch.cos, (x,))),
    "inside cond": lambda m, x: torch.cond(x.sum() < 1e9, lambda x: m.drop(x) + 1, lambda x: x + 1, (x,)),
    "causal, lower right": make_causal_forward(causal_lower_right(2, 4)),
    "causal, upper left": make_causal_forward(causal_upper_left(2, 4)),
    "nested": make_nested_forward(torch.strided),
    "jagged": make_nested_forward(torch.jagged),
    "vmap, different": lambda m, x: torch.vmap(m.drop, 2, 2, randomness="different")(x).sum(2),
    "vmap, same": lambda m, x: torch.vmap(m.drop, 2, 2, randomness="same")(x + 2).sum(2),
    "complex noise": lambda m, x: (x + m.training * torch.randn_like(x * 1j)).abs() if m.training else x.abs(),
    "complex dropout": lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.drop(torch.ones(9))),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OPERATIONS)
def test_unusual_operations_match_a_loop(name):
    model = nn.Sequential(nn.Linear(16, 16), Custom(OPERATIONS[name], drop=nn.Dropout(0.3)), nn.Flatten())
    assert compute_spread_ratio(model, torch.randn(4, 1, 4, 16)) == pytest.approx(1, abs=0.12)


def test_causal_bias_created_during_the_call_raises():
    model = Custom(lambda m, x: make_causal_forward(causal_lower_right(2, 4))(m, x))
    with pytest.raises(MCDropoutError, match="CausalBias"):
        sample_passes(model, torch.randn(4, 1, 4, 16))


class TensorSubclass(torch.Tensor):
    """A subclass whose operations return the subclass, as those of medical imaging libraries do."""


def test_a_tensor_subclass_as_the_input():
    model, (x,) = nn.Sequential(Jitter(), make_mlp_around(nn.Dropout()), nn.Softmax(1)), make_rows()
    info = get_run_info(model, (x.as_subclass(TensorSubclass),))
    assert (get_module_names(info.sites), get_module_names(info.augmentation), info.head) == (["1.2"], ["0"], "probs")
    torch.testing.assert_close(
        sample_passes(model, x.as_subclass(TensorSubclass)).as_subclass(torch.Tensor), sample_passes(model, x)
    )
