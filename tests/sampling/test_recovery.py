"""A call that is too large for the memory or the model is retried in parts, and its size is not used again."""

import pytest
import torch
from sampling_tools import collect_passes, force_executors, make_sampler, sample_with_info
from torch import nn
from zoo import Custom, make_mlp_around

from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling import internals
from lightning_mcdu.sampling.limits import is_out_of_memory

ERRORS = [torch.OutOfMemoryError(), MemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")]


def make_limited_model(rows, error):
    """Return a model that raises `error` on more than `rows` rows over all passes, and the list of its failures."""
    failures = []

    def forward(self, x):
        x = self.net(x)
        row_count = (internals.unwrap_mapped(x)[0] if internals.is_mapped(x) else x).numel() // 3
        if row_count > rows:
            failures.append(row_count)
            raise error
        return x

    torch.manual_seed(0)
    return Custom(forward, net=make_mlp_around(nn.Dropout())), failures


def test_cpu_allocation_failure_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize(("rows", "error"), [(2, ERRORS[0]), (3, ERRORS[1]), (7, ERRORS[2]), (40, ERRORS[0])])
def test_back_off_preserves_the_outputs_and_caches_the_limit(rows, error):
    inputs = (torch.randn(16, 6),)
    expected = sample_with_info(make_limited_model(10**6, error)[0], inputs)[0]
    model, failures = make_limited_model(rows, error)
    outputs, info = sample_with_info(model, inputs)
    torch.testing.assert_close(outputs, expected)
    assert any(type(error).__name__ in reason for reason in info.fallbacks)
    assert info.path == ("vectorised" if rows > 6 else "loop")

    failure_count = len(failures)
    model.net[2].p = 0.3  # invalidates the plan
    sampler = make_sampler(model, inputs)
    assert collect_passes(sampler, inputs).shape == (7, 16, 3)
    torch.testing.assert_close(sampler.predict_without_noise(inputs, 16)[0], model.net.eval()(*inputs))
    assert len(failures) == failure_count


def test_back_off_reaches_one_sample_and_one_pass():
    model, inputs = make_limited_model(1, ERRORS[0])[0], (torch.randn(5, 6),)
    outputs = sample_with_info(model, inputs, 30)[0]
    torch.testing.assert_close(outputs.mean(0), model.net.eval()(*inputs))  # each unit is dropped in half the passes
    assert outputs.std(0).min() > 0.01


def test_error_is_raised_if_the_smallest_call_fails():
    with pytest.raises(MemoryError):
        sample_with_info(make_limited_model(0, ERRORS[1])[0], (torch.randn(5, 6),))


def test_dependent_samples_are_not_split_to_save_memory():
    model = nn.Sequential(Custom(lambda _, x: x - x.mean(0)), make_limited_model(8, ERRORS[0])[0])
    with pytest.raises(torch.OutOfMemoryError, match="cannot be run apart"):
        sample_with_info(model, (torch.randn(16, 6),))


@pytest.mark.parametrize("path", ["vectorised", "stacked"])
@pytest.mark.parametrize("overflow_behaviour", ["raises", "drops rows"])
def test_model_with_a_maximum_batch_size_is_limited_to_it(overflow_behaviour, path, monkeypatch):
    sizes = []

    def forward(self, x):
        sizes.append(len(x))
        return self.net(x + torch.zeros(8, 6)[: len(x)] if overflow_behaviour == "raises" else x[:8])

    force_executors(monkeypatch, path)
    model, x = Custom(forward, net=make_mlp_around(nn.Dropout())), torch.randn(24, 6)
    sampler = make_sampler(model, (x[:8],))
    joined = collect_passes(sampler, (x,))
    info = sampler.describe(RunInfo())
    assert (info.path, len(info.fallbacks)) == (path, 1)

    sizes.clear()
    second_sampler = make_sampler(model, (x[:8],))
    torch.testing.assert_close(collect_passes(second_sampler, (x[8:16],), index=range(8, 16)), joined[:, 8:16])
    torch.testing.assert_close(collect_passes(second_sampler, (x,)), joined)
    assert max(sizes) <= 8


def test_model_error_does_not_disable_the_executor():
    def forward(self, x):
        if x.max() > 50:
            raise ValueError("out of range")
        return self.net(x)

    x = torch.randn(24, 6)
    sampler = make_sampler(Custom(forward, net=make_mlp_around(nn.Dropout())), (x[:8],))
    with pytest.raises(ValueError, match="out of range"):
        collect_passes(sampler, (100 * x,))
    collect_passes(sampler, (x,))
    info = sampler.describe(RunInfo())
    assert (info.path, info.fallbacks) == ("vectorised", ())


def test_out_of_memory_in_the_verification_of_dependent_samples_falls_back_to_the_loop():
    def make_model(max_rows):
        return nn.Sequential(Custom(lambda _, x: x - x.mean(0)), make_limited_model(max_rows, ERRORS[0])[0])

    inputs = (torch.randn(16, 6),)
    outputs, info = sample_with_info(make_model(16), inputs)
    assert info.path == "loop"
    torch.testing.assert_close(outputs, sample_with_info(make_model(10**6), inputs)[0])
