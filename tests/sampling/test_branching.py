"""Under stochastic depth, a pass runs only from the block where it first differs, and matches the loop."""

import pytest
import timm
import torch
import transformers
from sampling_tools import collect_passes, force_executors, make_sampler, sample_with_info
from timm.models._efficientnet_builder import decode_arch_def
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import convnext
from torchvision.ops import StochasticDepth
from zoo import Custom

from lightning_mcdu.record import RunInfo

IMAGE_MODELS = {
    "vit": lambda: timm.models.VisionTransformer(
        16, 8, num_classes=3, embed_dim=8, depth=4, num_heads=2, drop_path_rate=0.3, drop_rate=0.2
    ),
    "swin": lambda: timm.models.SwinTransformer(
        16, 2, num_classes=3, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4, drop_path_rate=0.3
    ),
    "efficientnet": lambda: timm.models.EfficientNet(
        decode_arch_def([["ir_r4_k3_s1_e2_c8"]]), 3, 8, stem_size=8, drop_path_rate=0.3, drop_rate=0.2
    ),
    "torchvision convnext": lambda: convnext.ConvNeXt(
        [convnext.CNBlockConfig(4, 8, 2), convnext.CNBlockConfig(8, None, 2)], 0.3, 1.0, 3
    ),
}


def make_residual_blocks(count, rate, inner=nn.Identity):
    def make_block():
        parts = {"fc": nn.Linear(6, 6), "depth": StochasticDepth(rate, "row"), "inner": inner()}
        return Custom(lambda m, x: x + m.inner(m.depth(m.fc(x).tanh())), **parts)

    return [make_block() for _ in range(count)]


def assert_matches_loop(model, inputs, path, monkeypatch, passes=12):
    outputs, info = sample_with_info(model.eval(), inputs, passes)
    force_executors(monkeypatch)
    expected = sample_with_info(model, inputs, passes)[0]
    assert info.path == path
    assert (outputs - expected).abs().max() < 1e-3 * expected.std(0).mean()
    return info


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_models_match_the_loop(name, monkeypatch):
    torch.manual_seed(0)
    info = assert_matches_loop(IMAGE_MODELS[name](), (torch.randn(4, 3, 16, 16),), "branching", monkeypatch)
    assert info.fallbacks == ()


@pytest.mark.parametrize("size", [1, 5])
def test_later_dropout_and_several_pass_groups_match_the_loop(size, monkeypatch):
    model = nn.Sequential(*make_residual_blocks(3, 0.2), *make_residual_blocks(2, 0.2, nn.Dropout))
    assert_matches_loop(model, (torch.randn(size, 6),), "branching", monkeypatch, 70)


MASKS = {
    "floor": lambda u: torch.floor(u + 0.8),
    "floor in place": lambda u: (0.8 + u).floor_(),
    "below": lambda u: u < 0.8,
    "above": lambda u: torch.ge(u, 0.2),
}
NON_MASKS = {
    "rounded": lambda u: (u + 0.01).round(),
    "shifted twice": lambda u: (u + 0.4 + 0.5).floor(),
    "scaled in place": lambda u: u.mul_(1.05) < 0.99,
    "read again": lambda u: (u < 0.8) * u,
    "two thresholds": lambda u: (u < 0.99) * (u > 0.01),
}


@pytest.mark.parametrize("name", MASKS | NON_MASKS)
def test_only_thresholded_uniform_noise_is_branched(name, monkeypatch):
    def forward_block(m, x):
        return x + m.depth(m.fc(x).tanh())

    def forward_depth(m, x):
        return x * (MASKS | NON_MASKS)[name](torch.rand(len(x), 1)) if m.training else x

    model = nn.Sequential(
        nn.Linear(6, 6), *(Custom(forward_block, fc=nn.Linear(6, 6), depth=Custom(forward_depth)) for _ in range(3))
    )
    assert_matches_loop(model, (torch.randn(40, 6),), "branching" if name in MASKS else "vectorised", monkeypatch)


def test_hugging_face_model_matches_the_loop(monkeypatch):
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[2, 2], drop_path_rate=0.3)
    config.layer_scale_init_value, config.initializer_range = 1.0, 0.3
    net = transformers.ConvNextForImageClassification(config)
    model = Custom(lambda m, x: m.net(x).logits, net=net)
    assert_matches_loop(model, (torch.randn(4, 3, 16, 16),), "branching", monkeypatch)


def test_draw_in_a_nested_module_is_assigned_to_the_enclosing_block(monkeypatch):
    def make_block():
        return Custom(lambda m, x: x + m.branch(x), branch=nn.Sequential(nn.Linear(6, 6), StochasticDepth(0.1, "row")))

    assert_matches_loop(nn.Sequential(make_block(), make_block()), (torch.randn(5, 6),), "branching", monkeypatch)


def test_skip_connection_around_the_blocks_is_detected_at_a_low_drop_rate(monkeypatch):
    blocks = nn.ModuleList(make_residual_blocks(2, 0.01))
    model = Custom(lambda m, x, y: m.blocks[1](m.blocks[0](x)) + y, blocks=blocks)
    monkeypatch.setattr("lightning_mcdu.sampling.executors.branching._MAX_BLOCK_LEVELS", 1)
    inputs = torch.randn(40, 6), torch.randn(40, 6)
    assert make_sampler(model, inputs).plan.path.executor.name == "vectorised"
    assert assert_matches_loop(model, inputs, "vectorised", monkeypatch).fallbacks[0].startswith("branching: ")


def test_thirty_passes_cost_fewer_flops_than_twelve_plain_calls():
    blocks = [make_residual_blocks(1, 0.1 * depth / 11)[0] for depth in range(12)]
    model, inputs = nn.Sequential(*blocks).eval(), (torch.randn(32, 6),)
    sampler, flops = make_sampler(model, inputs), []
    for function in (lambda: model(*inputs), lambda: collect_passes(sampler, inputs, 30)):
        with FlopCounterMode(display=False) as counter:
            function()
        flops.append(counter.get_total_flops())
    assert flops[0] < flops[1] < 12 * flops[0]
    assert sampler.describe(RunInfo()).path == "branching"
