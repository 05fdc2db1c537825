"""The activations before the first draw are recorded in the caller's own call, and the passes reuse them."""

import pytest
import torch
from sampling_tools import collect_passes, force_executors, make_sampler, shrink_calls
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from zoo import Custom, build_case, call_model, make_mlp_around

from lightning_mcdu.batch_tree import join_batches
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling import plan_cache


def make_convolutional_case():
    def forward(self, x):
        x = F.relu(self.first(x), inplace=False)
        return self.head(self.pool(self.act(self.second(self.act(x)))).flatten(1))

    torch.manual_seed(0)
    parts = {"first": nn.Conv2d(1, 4, 3), "second": nn.Conv2d(4, 6, 3), "act": nn.ReLU(inplace=True)}
    head = nn.Sequential(nn.Dropout(inplace=True), nn.Linear(6, 3))
    return Custom(forward, **parts, pool=nn.AdaptiveAvgPool2d(1), head=head).eval(), (torch.randn(5, 1, 8, 8),)


def make_siamese_case():
    """Return a model that calls one encoder twice, and its inputs."""
    model = Custom(lambda m, a, b: m.head(m.encoder(a) - m.encoder(b)), encoder=nn.Conv1d(6, 6, 1))
    model.head = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(6, 3))
    return model.eval(), (torch.randn(5, 6, 1), torch.randn(5, 6, 1))


def count_convolution_flops(function):
    """Return the result of `function`, and the FLOPs of its convolutions."""
    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_flop_counts().get("Global", {}).get(torch.ops.aten.convolution, 0)


def record_step(sampler, step):
    with torch.inference_mode(), sampler.record_prefix() as cache:
        output = step()
    return output, cache


@pytest.mark.parametrize("path", ["vectorised", "stacked", "loop"])
@pytest.mark.parametrize("make", [make_convolutional_case, make_siamese_case])
def test_passes_skip_the_prefix_and_give_the_same_outputs(make, path, monkeypatch):
    force_executors(monkeypatch, path)
    model, inputs = make()
    sampler = make_sampler(model, inputs)
    output, cache = record_step(sampler, lambda: model(*inputs))
    assert output.equal(model(*inputs))
    expected = collect_passes(sampler, inputs)
    collect_passes(sampler, inputs, prefix_cache=cache)  # checks the cache on one sample
    outputs, flops = count_convolution_flops(lambda: collect_passes(sampler, inputs, prefix_cache=cache))
    torch.testing.assert_close(outputs, expected)
    assert (flops, sampler.describe(RunInfo()).path, sampler.describe(RunInfo()).fallbacks) == (0, path, ())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", ["unet", "timm drop_rate", "timm drop path", "bert sdpa"])
def test_cached_prefix_preserves_the_outputs_of_zoo_models(name):
    model, inputs = build_case(name)
    sampler = make_sampler(model, inputs)
    cache = record_step(sampler, lambda: call_model(model, inputs))[1]
    assert cache
    torch.testing.assert_close(
        collect_passes(sampler, inputs, prefix_cache=cache), collect_passes(sampler, inputs), atol=1e-4, rtol=0
    )
    assert sampler.describe(RunInfo()).fallbacks == ()


def test_only_live_outputs_are_cached_and_caches_can_be_joined():
    model, (x,) = make_convolutional_case()
    sampler = make_sampler(model, (x,))
    cache = join_batches([record_step(sampler, lambda part=part: model(part))[1] for part in x.split(3)])
    assert sum(value.numel() for value in cache.values()) == 5 * 6
    torch.testing.assert_close(collect_passes(sampler, (x,), prefix_cache=cache), collect_passes(sampler, (x,)))
    assert sampler.describe(RunInfo()).fallbacks == ()


@pytest.mark.parametrize(
    "step", [lambda m, x: m(x.flip(-1)), lambda m, x: m(x.flip(-1)) + m(x), lambda m, x: m(x[:2]), lambda m, x: x]
)
def test_a_step_that_does_something_else_is_not_reused(step):
    model, (x,) = make_convolutional_case()
    sampler = make_sampler(model, (x,))
    cache = record_step(sampler, lambda: step(model, x))[1]
    torch.testing.assert_close(collect_passes(sampler, (x,), prefix_cache=cache), collect_passes(sampler, (x,)))


def test_a_hook_that_changes_a_recorded_output_acts_once():
    model, inputs = make_siamese_case()
    model.encoder.register_forward_hook(lambda _, args, output: output.mul_(2))
    sampler = make_sampler(model, inputs)
    cache = record_step(sampler, lambda: model(*inputs))[1]
    assert cache
    torch.testing.assert_close(collect_passes(sampler, inputs, prefix_cache=cache), collect_passes(sampler, inputs))


def test_recording_keeps_the_fused_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    model, x = nn.Sequential(layer, nn.Dropout(), nn.Linear(8, 3)).eval(), torch.randn(4, 5, 8)
    sampler = make_sampler(model, (x,))
    with torch.profiler.profile() as profile:
        cache = record_step(sampler, lambda: model(x))[1]
    assert cache
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_a_compiled_model_is_not_recorded():
    model, inputs = make_convolutional_case()
    model.compile(backend="eager")
    with make_sampler(model, inputs).record_prefix():
        assert not any("forward" in vars(module) for module in model.modules())


def test_activation_that_where_selects_only_for_rare_samples_is_cached():
    def forward(self, x):
        early = self.first(x)
        return self.head(self.second(early).where(x[:, :1] < 50, early))

    model, x = (
        Custom(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 6), head=make_mlp_around(nn.Dropout())),
        torch.randn(9, 6),
    )
    model.head = model.head[2:3]
    sampler = make_sampler(model.eval(), (x,))
    x[3, 0] = 99
    outputs = collect_passes(sampler, (x,), prefix_cache=sampler.predict_without_noise((x,), 9)[1])
    torch.testing.assert_close(outputs, collect_passes(sampler, (x,)))
    assert sampler.describe(RunInfo()).fallbacks == ()


READERS = {
    "argmax": lambda scores: scores.argmax(1, keepdim=True),
    "comparison": lambda scores: scores[:, :1] > 100,
    "top k": lambda scores: scores.topk(1).indices,
    "nan_to_num": lambda scores: scores[:, :1].nan_to_num().relu(),
    "list": lambda scores: torch.tensor([[left < right] for left, right in scores.tolist()]),
    "numpy": lambda scores: torch.from_numpy(scores.detach().numpy().argmax(1))[:, None],
    "item": lambda scores: torch.tensor([[row[0].item() > 0] for row in scores]),
    "write to another tensor": lambda scores: torch.zeros(len(scores), 1).copy_(scores[:, :1]) > 100,
}


def make_router(forward):
    """Return a model whose router scores the second class higher only for the outlier of the inputs, and the inputs."""
    torch.manual_seed(0)
    model = Custom(forward, router=nn.Linear(6, 2), body=nn.Linear(6, 2), dropout=nn.Dropout()).eval()
    model.router.weight.data = torch.tensor([[0.0, 3, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]])
    model.router.bias.data = torch.tensor([9.0, -9.0])
    inputs = torch.randn(9, 6)
    inputs[3, :2] = torch.tensor([999.0, 99.0])
    return model, (inputs,)


def assert_cached_passes_match(sampler, inputs):
    cache = sampler.predict_without_noise(inputs, 9)[1]
    assert cache
    torch.testing.assert_close(collect_passes(sampler, inputs, prefix_cache=cache), collect_passes(sampler, inputs))


@pytest.mark.parametrize("reader", READERS)
def test_activation_is_cached_if_any_operation_reads_it(reader):
    model, inputs = make_router(lambda m, x: READERS[reader](m.router(x)) + m.dropout(m.body(x)))
    sampler = make_sampler(model, inputs)
    assert_cached_passes_match(sampler, inputs)
    assert not any("reuse" in reason for reason in sampler.describe(RunInfo()).fallbacks)


def test_outputs_that_share_a_storage_do_not_make_all_outputs_cached():
    def forward(self, x):
        left, right = self.second(self.first(x)).chunk(2, 1)
        return self.dropout(self.identity(left) * right)

    layers = {"first": nn.Linear(6, 50), "second": nn.Linear(50, 4), "identity": nn.Identity()}
    model, inputs = Custom(forward, **layers, dropout=nn.Dropout()).eval(), (torch.randn(9, 6),)
    sampler = make_sampler(model, inputs)
    assert_cached_passes_match(sampler, inputs)
    assert sum(value.numel() for value in sampler.predict_without_noise(inputs, 9)[1].values()) == 9 * (4 + 2)


@pytest.mark.parametrize("reader", [*READERS, "returned"])
@pytest.mark.parametrize("is_read_early", [False, True])
def test_reading_an_uncached_activation_in_a_rare_branch_falls_back(reader, is_read_early):
    def forward(self, x):
        is_rare = x.max() > 50
        read = READERS.get(reader, lambda scores: scores)
        scores = self.router(x)
        offset = read(scores) if is_rare and is_read_early else 0
        output = self.dropout(self.body(x))
        if is_rare and not is_read_early:
            offset = read(scores)
        return offset if is_rare and reader == "returned" else output + offset

    model, inputs = make_router(forward)
    sampler = make_sampler(model, (torch.randn(9, 6),))
    assert_cached_passes_match(sampler, inputs)
    assert any("not cached" in reason for reason in sampler.describe(RunInfo()).fallbacks)


def test_inputs_that_only_the_prefix_reads_are_not_copied():
    model, inputs = make_convolutional_case()
    sampler = make_sampler(model, inputs)
    cache = record_step(sampler, lambda: model(*inputs))[1]
    collect_passes(sampler, inputs, prefix_cache=cache)
    input_strides = []
    model.register_forward_pre_hook(lambda _, arguments: input_strides.append(arguments[0].stride()))
    collect_passes(sampler, inputs, prefix_cache=cache)
    assert input_strides == [(0, 0, 0, 0)]


@pytest.mark.parametrize("is_in_place", [False, True])
def test_reading_the_inputs_in_a_rare_branch_falls_back(is_in_place):
    def forward(self, x):
        features = self.encoder(x)
        if features.abs().max() > 50:
            features = features + (x.mul_(2) if is_in_place else 2 * x)
        return self.head(features)

    model = Custom(forward, encoder=nn.Linear(6, 6), head=nn.Sequential(nn.Dropout(), nn.Linear(6, 3))).eval()
    sampler = make_sampler(model, (torch.randn(5, 6),))
    assert not sampler.plan.prefix.reads_inputs
    inputs = (1000 * torch.randn(5, 6),)
    expected = collect_passes(sampler, inputs)
    cache = sampler.predict_without_noise(inputs, 5)[1]
    torch.testing.assert_close(collect_passes(sampler, inputs, prefix_cache=cache), expected)
    assert "was not cached" in sampler.describe(RunInfo()).fallbacks[0]


def test_prediction_without_noise_and_passes_run_the_prefix_once(monkeypatch):
    shrink_calls(monkeypatch, 2000)
    model, inputs = make_convolutional_case()
    sampler = make_sampler(model, inputs)
    expected, plain = count_convolution_flops(lambda: model(*inputs))
    (output, cache), flops = count_convolution_flops(lambda: sampler.predict_without_noise(inputs, 5))
    torch.testing.assert_close(output, expected)
    assert (flops, count_convolution_flops(lambda: collect_passes(sampler, inputs, prefix_cache=cache))[1]) == (
        plain,
        0,
    )


def test_loop_records_its_own_prefix(monkeypatch):
    force_executors(monkeypatch)
    model, inputs = make_convolutional_case()
    sampler = make_sampler(model, inputs)
    assert (
        count_convolution_flops(lambda: collect_passes(sampler, inputs))[1]
        == count_convolution_flops(lambda: model(*inputs))[1]
    )


def test_check_of_a_cached_plan_skips_a_deep_prefix_and_finds_a_new_site():
    schedule = {"rate": 0.0}
    late = Custom(lambda m, x: F.dropout(x, schedule["rate"], m.training))
    prefix_layers = nn.Sequential(
        *(nn.Conv1d(6, 6, 1, bias=False) for _ in range(16)), nn.Flatten(), nn.LayerNorm(6, 0)
    )
    model, inputs = nn.Sequential(prefix_layers, nn.Dropout(), late).eval(), (torch.randn(5, 6, 1),)
    sampler, costs = make_sampler(model, inputs, is_volatile=True), []
    for validation in range(5):
        schedule["rate"] = 0.2 * (validation == 4)
        cache = record_step(sampler, lambda: model(*inputs))[1]
        sampler, flops = count_convolution_flops(
            lambda cache=cache: make_sampler(model, inputs, prefix_cache=cache, is_volatile=True)
        )
        collect_passes(sampler, inputs, prefix_cache=cache)
        costs.append(flops)
    assert costs[2:4] == [0, 0]
    assert len(sampler.describe(RunInfo()).sites) == 2


def test_trials_on_a_branch_that_starts_at_zero_are_repeated_once_it_has_grown(monkeypatch):
    def forward(self, x):
        early = self.first(x)
        F.dropout(early, 0.5, self.training, inplace=True)
        return self.drop(x) + self.scale * early

    planned_scales, make_plan = [], plan_cache.make_plan
    monkeypatch.setattr(plan_cache, "make_plan", lambda *args: planned_scales.append(scale) or make_plan(*args))
    model = Custom(forward, first=nn.Linear(6, 6), drop=nn.Dropout(), scale=nn.Parameter(torch.zeros(6))).eval()
    for scale in (0.0, 0.0, 0.5, 0.6, 0.7):
        model.scale.data.fill_(scale)
        make_sampler(model, (torch.randn(5, 6),), is_volatile=True)
    assert planned_scales == [0.0, 0.5]
