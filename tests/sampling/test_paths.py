"""Every executor reproduces the outputs of the loop, or falls back to it."""

import gc
import weakref

import pytest
import torch
from sampling_tools import EXPECTED_PATHS, force_executors, sample_with_info, shrink_calls
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from zoo import BATCH, ZOO, Custom, build_case, get_run_info, make_mlp_around, make_rows

from lightning_mcdu import estimate_uncertainty, sample_passes
from lightning_mcdu.sampling import internals, plan_cache, sampler
from lightning_mcdu.sampling.executors import chunking

PER_SAMPLE_MODELS = [
    name for name, case in ZOO.items() if case.masks == "per sample" and EXPECTED_PATHS[name] != "loop"
]
UNSTACKABLE_MODELS = ("dropped weights", "stochastic depth by batch")  # one draw serves all samples


@pytest.mark.parametrize("name", PER_SAMPLE_MODELS)
def test_executors_and_chunk_sizes_match_the_loop(name, monkeypatch):
    model, inputs = build_case(name)
    fast, fast_info = sample_with_info(model, inputs)
    monkeypatch.setattr(sampler, "choose_chunk_sizes", lambda *_: chunking.ChunkSizes(2, 3, 2))
    chunked, chunked_info = sample_with_info(model, inputs)
    force_executors(monkeypatch, "stacked", channels_last=True)
    stacked, stacked_info = sample_with_info(model, inputs)
    monkeypatch.undo()
    force_executors(monkeypatch)
    plain, plain_info = sample_with_info(model, inputs)
    assert fast_info.path == EXPECTED_PATHS[name]
    assert (chunked_info.path, plain_info.path) == (fast_info.path, "loop")
    assert stacked_info.path == ("loop" if name in UNSTACKABLE_MODELS else "stacked")
    for outputs in (fast, chunked, stacked):
        torch.testing.assert_close(outputs, plain, atol=1e-4, rtol=1e-4)


def test_rejected_executor_reports_the_reason():
    info = sample_with_info(*build_case("in place, result unused"))[1]
    assert info.fallbacks == ("vectorised: it gave other numbers than the plain loop in a trial",)
    assert sample_with_info(*build_case("dropout"))[1].fallbacks == ()


def test_prefix_runs_once_for_all_passes():
    batch_sizes = []
    model = nn.Sequential(Custom(lambda _, x: batch_sizes.append(len(x)) or x), make_mlp_around(nn.Dropout()))
    sample_passes(model, torch.randn(40, 6))
    batch_sizes.clear()
    sample_passes(model, torch.randn(40, 6))
    assert batch_sizes == [40]


def test_branch_missed_by_the_trials_falls_back_to_the_loop(monkeypatch):
    def forward(self, x):
        out = self.net(x)
        return out.where(x[:, :1] < 50, 2 * out) if x.max() > 50 and out.sum() < 1e9 else out

    model, x = Custom(forward, net=make_mlp_around(nn.Dropout())), torch.randn(12, 6)
    x[9, 0] = 99
    result = estimate_uncertainty(model, x, batch_size=1)
    force_executors(monkeypatch)
    assert result.info.path == "loop"
    assert [reason.split(":")[0] for reason in result.info.fallbacks] == ["vectorised"]
    torch.testing.assert_close(result.bald, estimate_uncertainty(model, x, batch_size=1).bald)


@pytest.mark.parametrize("mix_samples", [lambda x: x - x.mean(0), lambda x: F.batch_norm(x, None, None, training=True)])
def test_dependent_samples_are_not_split(mix_samples, monkeypatch):
    shrink_calls(monkeypatch)
    model, x = Custom(lambda m, x: m.drop(mix_samples(x)), drop=nn.Dropout()), torch.randn(40, 6)
    outputs = sample_passes(model, x, 4)
    torch.testing.assert_close(outputs, 2 * mix_samples(x) * (outputs != 0))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("mix_samples", [lambda x: x / x.abs().max(), lambda x: x - x.mean()])
def test_small_batches_of_dependent_samples_are_not_joined(mix_samples, size):
    model, x = Custom(lambda m, x: mix_samples(x) + 0 * m.drop(x), drop=nn.Dropout()), torch.randn(12, 6)
    expected = torch.cat([mix_samples(part) for part in x.split(size)]).softmax(1).amax(1)
    torch.testing.assert_close(estimate_uncertainty(model, x, batch_size=size).confidence, expected)


@pytest.mark.parametrize("first", [nn.Identity(), nn.Dropout()])
@pytest.mark.parametrize("edit", [lambda m, x: F.dropout(x, 0.5, m.training, True), lambda m, x: x.mul_(m.drop(x))])
def test_in_place_update_with_a_small_effect_is_preserved(edit, first, monkeypatch):
    def forward(self, x):
        branch = self.first(x.sin())
        edit(self, branch)
        return (self.last(x) + 0.01 * branch).half()

    model, x = Custom(forward, first=first, drop=nn.Dropout(), last=nn.Dropout()), torch.randn(9, 6)
    fast = sample_passes(model, x)
    force_executors(monkeypatch)
    assert fast.equal(sample_passes(model, x))


def test_leading_time_axis_is_not_treated_as_the_sample_axis():
    torch.manual_seed(0)
    model = Custom(lambda m, x: m.drop(m.rnn(x)[0][-1]), rnn=nn.GRU(4, 8), drop=nn.Dropout())
    for x in (torch.randn(5, 5, 4), torch.randn(7, 3, 4)):
        outputs = sample_passes(model, x, 4)
        torch.testing.assert_close(outputs, 2 * model.rnn(x)[0][-1].detach() * (outputs != 0))


def test_interleaved_samples_get_per_batch_masks():
    def forward(self, x):
        return self.drop(x.T.reshape(-1, 1)).view(6, -1).T

    assert get_run_info(Custom(forward, drop=nn.Dropout()), make_rows()).masks == "per batch"


@pytest.mark.parametrize("size", [1, 2, 7])
def test_squeezed_output_keeps_its_batch_axis(size, monkeypatch):
    shrink_calls(monkeypatch)
    model = Custom(lambda m, x: m.net(x).squeeze(), net=make_mlp_around(nn.Dropout()))
    assert sample_passes(model, torch.randn(size, 6), 4).shape == (4, size, 3)


def test_model_state_is_reset_between_passes():
    def forward(self, x):
        self.calls += 1
        self.last = self.drop(x) * self.calls + self.last
        return self.last

    model = Custom(forward, drop=nn.Dropout(), last=torch.zeros(()))
    model.register_buffer("calls", torch.zeros(()))
    assert sample_passes(model, torch.ones(BATCH, 6), 100).unique().tolist() == [0, 2]


def test_changed_weights_and_rates_invalidate_caches():
    model, (x,) = build_case("unet")
    before = sample_passes(model, x, 4)
    model.up.weight.data.mul_(2)
    model.up.bias.data.mul_(2)
    torch.testing.assert_close(sample_passes(model, x, 4), 2 * before)
    model.middle[0].p = 0.0
    with pytest.warns(UserWarning, match="no stochastic layers"):
        torch.testing.assert_close(sample_passes(model, x, 4), model(x).expand(4, -1, -1))


def test_plan_verified_on_a_zero_head_is_invalidated():
    model, inputs = build_case("in place, result unused")
    weight = model[3].weight.detach().clone()
    nn.init.zeros_(model[3].weight)
    sample_passes(model, inputs)
    with torch.no_grad():
        model[3].weight.copy_(weight)
    assert sample_passes(model, inputs).std(0).min() > 0.01


def test_weight_change_without_a_version_increment_is_detected():
    model = Custom(
        lambda m, x: m.fc(F.dropout(x, 0.5, m.training)) * (1 if m.training else 3), fc=nn.Linear(6, 3, bias=False)
    )
    (x,) = make_rows()
    model.fc.weight.data.zero_()
    sample_passes(model.eval(), x)
    model.fc.weight.data.normal_()  # as a fused optimiser does
    torch.testing.assert_close(sample_passes(model, x).mean(0), model(x))


def test_identical_passes_fail_verification_in_half_precision():
    def forward(self, x):
        noise = self.drop(x)
        return (x + 0.01 * (x + 0 * noise if internals.is_mapped(noise) else noise)).half()

    assert get_run_info(Custom(forward, drop=nn.Dropout()), make_rows()).path == "stacked"


def test_trials_are_repeated_only_when_a_new_site_appears(monkeypatch):
    planned_steps, schedule = [], {"rate": 0.0}
    make_plan = plan_cache.make_plan
    monkeypatch.setattr(plan_cache, "make_plan", lambda *args: planned_steps.append(step) or make_plan(*args))
    late_dropout = Custom(lambda m, x: F.dropout(x, schedule["rate"], m.training))
    model = make_mlp_around(nn.Sequential(nn.Dropout(), late_dropout))
    for step in range(9):
        schedule["rate"] = 0.2 * (step >= 7)
        nn.init.normal_(model[0].weight)
        assert len(estimate_uncertainty(model, torch.randn(9, 6)).info.sites) == 1 + (step >= 7)
    assert planned_steps == [0, 7]


def test_small_batches_are_joined():
    model, x, sizes = make_mlp_around(nn.Dropout()), torch.randn(50, 6), []
    model.insert(0, Custom(lambda _, x: sizes.append(len(x)) or x))
    expected = estimate_uncertainty(model, x, batch_size=50)
    sizes.clear()
    data = [(row, 0, f"{number}.png") for number, row in enumerate(x)]
    result = estimate_uncertainty(model, torch.utils.data.DataLoader(data, 4), id_fn=lambda batch: batch[2])
    assert sizes[-1] >= 46
    assert result.id == tuple(name for *_, name in data)
    torch.testing.assert_close(result.bald, expected.bald)


def test_cached_plan_holds_no_reference_to_the_model():
    model = make_mlp_around(nn.Dropout())
    estimate_uncertainty(model, torch.randn(4, 6))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_largest_tensor_does_not_grow_with_num_passes():
    class LargestTensorRecorder(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    model, x = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Dropout(), nn.Conv2d(16, 4, 1)), torch.randn(4, 1, 64, 64)
    sizes = []
    for passes in (64, 640):
        with LargestTensorRecorder() as recorder:
            estimate_uncertainty(model, x, passes, task="segmentation")
        sizes.append(recorder.size)
    assert sizes[1] <= sizes[0] <= 2**25


@pytest.mark.parametrize(("size", "has_late_dropout"), [(1, False), (2, True), (4, False)])
def test_calls_do_not_exceed_the_batch_under_a_small_memory_budget(size, has_late_dropout, monkeypatch):
    shrink_calls(monkeypatch)
    element_counts = []

    def record_size(x):
        mapped = internals.is_mapped(x)
        element_counts.append((internals.unwrap_mapped(x)[0] if mapped else x).numel())
        return x[:, :3]

    parts = [
        nn.Linear(6, 500),
        nn.Dropout(0.0 if has_late_dropout else 0.5),
        Custom(lambda _, x: record_size(x)),
        nn.Dropout(),
    ]
    info = get_run_info(nn.Sequential(*parts), (torch.randn(size, 6),))
    assert max(element_counts) == size * 500
    assert info.path == ("loop" if size == 1 else "vectorised")


def test_long_attention_matches_the_fused_kernel_on_average():
    torch.manual_seed(0)
    x = torch.randn(1, 1, 600, 4)
    model = Custom(lambda m, x: F.scaled_dot_product_attention(x, x, x, None, 0.25 * m.training, True))
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    torch.testing.assert_close(sample_passes(model, x, 4).mean(0), expected)  # each weight is dropped exactly once


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, "autocast"])
@pytest.mark.parametrize("name", ["dropout", "unet", "encoder"])
def test_other_precisions_keep_the_masks_and_the_executor(name, dtype):
    model, inputs = build_case(name)
    expected = sample_passes(model, inputs)
    if dtype != "autocast":
        model, inputs = model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        outputs, path = sample_passes(model, inputs), get_run_info(model, inputs).path
    assert path == "vectorised"
    assert (outputs - expected).std() < 0.1 * expected.std(0).mean()


def test_tuple_output_returns_a_tuple():
    model = Custom(lambda m, x: (m.net(x), x[:, 0]), net=make_mlp_around(nn.Dropout()))
    x = torch.randn(4, 6)
    first, second = sample_passes(model, x, 3)
    assert first.shape == (3, 4, 3)
    assert second.equal(x[:, 0].expand(3, 4))


def test_skip_connection_is_convolved_once_for_all_passes():
    def forward(self, x):
        return self.conv(torch.cat([self.drop(x), x], 1))

    model = Custom(forward, drop=nn.Dropout(), conv=nn.Conv2d(8, 2, 3)).eval()
    x = torch.randn(4, 4, 8, 8)
    sample_passes(model, x, 9)
    with FlopCounterMode(display=False) as plain_counter:
        model(x)
    with FlopCounterMode(display=False) as passes_counter:
        sample_passes(model, x, 9)
    assert passes_counter.get_total_flops() == (9 + 1) * plain_counter.get_total_flops() / 2


def test_a_rejection_that_does_not_depend_on_the_layout_is_reported_once():
    class Branching(torch.nn.Sequential):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return outputs if outputs.max() < 1e6 else -outputs

    model = Branching(torch.nn.Conv2d(1, 4, 3), torch.nn.Dropout(), torch.nn.Flatten(), torch.nn.Linear(16, 3))
    fallbacks = estimate_uncertainty(model, torch.randn(6, 1, 4, 4)).info.fallbacks
    assert [fallback.partition(":")[0] for fallback in fallbacks] == ["vectorised"]
