"""The policies of GPUs, run on the CPU, and the kinds of masks."""

from dataclasses import replace

import pytest
import torch
from sampling_tools import collect_passes, make_sampler, sample_with_info
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import build_case

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.policy import POLICIES


@pytest.fixture
def use_cuda_policy(monkeypatch):
    def set_policy(peak=0):
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: peak + 100)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
        monkeypatch.setitem(POLICIES, "cpu", POLICIES["cuda"])

    return set_policy


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket.__name__, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["cuda", "other"])
@pytest.mark.parametrize("name", ["unet", "lstm", "timm drop path"])
def test_every_policy_gives_the_same_outputs(name, kind, monkeypatch):
    model, inputs = build_case(name)
    expected, cpu_info = sample_with_info(model, inputs)
    monkeypatch.setitem(POLICIES, "cpu", replace(POLICIES[kind], spare_memory=lambda _: 0))
    outputs, info = sample_with_info(model, inputs)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    assert (info.path, info.masks, info.fallbacks) == (cpu_info.path, "per sample", ())


def test_cuda_policy_uses_the_fused_attention_kernel_unless_masks_are_requested(use_cuda_policy, monkeypatch):
    use_cuda_policy()
    model, inputs = build_case("encoder")
    assert [sample_with_info(model, inputs, masks=kind)[1].masks for kind in ("shared", "per_sample")] == [
        "shared",
        "per sample",
    ]
    sampler = make_sampler(model, inputs)
    with torch.profiler.profile() as profile:
        collect_passes(sampler, inputs)
    assert [event.name for event in profile.events()].count("aten::scaled_dot_product_attention") == 2
    assert sample_with_info(model, inputs)[1].masks == "native"


def test_native_noise_never_uses_the_dropout_inside_a_recurrent_kernel():
    model, inputs = build_case("lstm")
    sampler = make_sampler(model, inputs, "native")
    with torch.profiler.profile(record_shapes=True) as profile:
        collect_passes(sampler, inputs)
    arguments = [event.concrete_inputs for event in profile.events() if event.name == "aten::lstm"]
    assert [tuple(inputs_of_call[4:7]) for inputs_of_call in arguments] == [
        (1, 0.0, False)
    ] * 3  # layers, rate, training


@pytest.mark.parametrize("name", ["dropout", "encoder", "lstm", "timm drop path"])
def test_cached_plan_needs_no_device_synchronisation(name, use_cuda_policy, monkeypatch):
    use_cuda_policy()
    model, inputs = build_case(name)
    sample_with_info(model, inputs)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with OperationRecorder() as recorder:
        sampler = make_sampler(model, inputs)
        collect_passes(sampler, inputs, prefix_cache=sampler.predict_without_noise(inputs, 5)[1])
    assert len(recorder.calls) > 10
    assert not {"_local_scalar_dense", "is_nonzero", "nonzero", "equal"} & {name for name, _ in recorder.calls}


def test_cuda_policy_joins_more_batches_with_more_spare_memory(use_cuda_policy):
    model, inputs = build_case("dropout")
    should_join = []
    for peak in (0, 2**32):
        use_cuda_policy(peak)
        should_join.append(make_sampler(model, inputs).should_join_batches(2 * 10**6, 30))
    assert should_join == [False, True]


def test_native_noise_is_seeded_and_restores_the_generator():
    model, inputs = build_case("dropout")
    sampler, state = make_sampler(model, inputs, "native"), torch.get_rng_state()
    first = collect_passes(sampler, inputs)
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert collect_passes(sampler, inputs).equal(first)
    assert not collect_passes(sampler, inputs, index=range(5, 10)).equal(first)


@pytest.mark.parametrize("name", ["dropout", "unet", "timm attention", "timm drop path"])
def test_shared_masks_give_equal_inputs_equal_outputs(name):
    model, (x,) = build_case(name)
    batch_outputs = collect_passes(make_sampler(model, (x,), "shared"), (x[[0, 3, 1, 3]],))
    single_outputs = collect_passes(make_sampler(model, (x[3:4],), "shared"), (x[3:4],), index=[77])
    torch.testing.assert_close(batch_outputs[:, [1, 3]], single_outputs.expand(-1, 2, -1), atol=1e-4, rtol=1e-4)
    assert single_outputs.std(0).mean() > 1e-3


@pytest.mark.parametrize("name", ["packed gru", "scripted", "numpy noise"])
def test_unsupported_shared_masks_raise(name):
    with pytest.raises(MCDropoutError, match="Shared masks"):
        make_sampler(*build_case(name), "shared")


def test_deterministic_model_accepts_shared_masks():
    outputs = sample_with_info(nn.Linear(6, 3), (torch.randn(4, 6),), masks="shared")[0]
    assert outputs.equal(outputs[:1].expand(7, 4, 3))
