"""State outside the modules' own attributes is restored at a bounded cost, also under concurrent calls."""

import copy
import importlib.util
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric
from zoo import Custom, make_mlp_around, make_rows, script_model

from lightning_mcdu import rng, sample_passes
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.sampling.state import snapshots
from lightning_mcdu.sampling.state.modules import preserve_module_state


@dataclass
class Meter:
    count: object = 0


@dataclass(slots=True)
class SlottedMeter:
    count: int = 0


def increment(meter):
    meter.count += 1
    return meter.count


HOLDERS = {
    "namespace": (lambda: SimpleNamespace(count=0), increment),
    "slots": (SlottedMeter, increment),
    "tensor in a meter": (lambda: Meter(torch.zeros(())), increment),
    "array in a meter": (lambda: Meter(np.zeros(1)), lambda meter: increment(meter).item()),
    "meter in a tuple": (lambda: (Meter(),), lambda held: increment(held[0])),
    "dict of deques": (lambda: {"a": {"b": deque()}}, lambda held: held["a"]["b"].append(0) or len(held["a"]["b"])),
    "meter in a frozendict": (lambda: frozendict(a=Meter()), lambda held: increment(held["a"])),
    "tensor in a tuple": (lambda: (torch.zeros(()),), lambda held: held[0].add_(1)),
    "tensor in a frozendict": (lambda: frozendict(a=torch.zeros(())), lambda held: held["a"].add_(1)),
    "tensor in a deque": (lambda: deque([torch.zeros(())]), lambda held: held[0].add_(1)),
    "tensor in slots": (lambda: SlottedMeter(torch.zeros(())), increment),
    "tensors in a long list": (lambda: [torch.zeros(()) for _ in range(20)], lambda held: held[0].add_(1)),
    "large tensor in a dict": (lambda: {"a": torch.zeros(2**20 + 1)}, lambda held: held["a"][0].add_(1)),
    "counter": (Counter, lambda held: held.update("a") or held["a"]),
    "long list": (lambda: [0] * 10_000, lambda held: held.append(0) or len(held) - 10_000),
    "metric in a dict": (lambda: {"a": SumMetric()}, lambda held: held["a"].update(1.0) or held["a"].compute()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_held_state_is_restored_between_and_after_passes(name):
    make, advance = HOLDERS[name]
    model = Custom(lambda m, x: m.drop(x) * advance(m.held), drop=nn.Dropout(), held=make())
    assert sample_passes(model, torch.ones(4, 6), 100).unique().tolist() == [0, 2]
    assert advance(model.held) == 1


@pytest.mark.parametrize("name", HOLDERS)
def test_state_held_by_a_base_class_is_restored_between_and_after_passes(name):
    make, advance = HOLDERS[name]

    class Base(Custom):
        held = make()

    class Model(Base):
        pass

    model = Model(lambda m, x: m.drop(x) * advance(m.held), drop=nn.Dropout())
    assert sample_passes(model, torch.ones(4, 6), 10).unique().tolist() == [0, 2]
    assert advance(Base.held) == 1


@pytest.mark.parametrize("make_count", [int, partial(torch.zeros, ())], ids=["int", "tensor"])
def test_class_attributes_are_restored_between_and_after_passes(make_count):
    class Model(Custom):
        count = make_count()

    def forward(model, inputs):
        Model.was_called = True
        return model.drop(inputs) * increment(Model)

    assert sample_passes(Model(forward, drop=nn.Dropout()), torch.ones(4, 6), 10).unique().tolist() == [0, 2]
    assert Model.count == 0
    assert not hasattr(Model, "was_called")


CALL_COUNT = 0
SCHEDULE = {"step": 0}


def advance_globals():
    global CALL_COUNT, WAS_CALLED
    CALL_COUNT += 1
    SCHEDULE["step"] += 1
    WAS_CALLED = True
    return CALL_COUNT * SCHEDULE["step"]


def test_global_variables_are_restored_between_and_after_passes():
    class Model(nn.Dropout):
        def forward(self, inputs):
            return super().forward(inputs) * advance_globals()

    assert sample_passes(Model(), torch.ones(4, 6), 10).unique().tolist() == [0, 2]
    assert (CALL_COUNT, SCHEDULE) == (0, {"step": 0})
    assert "WAS_CALLED" not in globals()


def test_data_and_objects_that_threads_share_are_not_searched():
    dataset, shared = TensorDataset(torch.ones(2)), SimpleNamespace(lock=threading.Lock(), count=0)
    dataset.count = 0
    with preserve_module_state(Custom(None, held=[dataset, shared])):
        increment(dataset), increment(shared)
    assert (dataset.count, shared.count) == (1, 1)


def test_write_to_a_weight_in_a_helper_function_is_undone():
    def overwrite(weight):
        weight.data[0] = 7

    def forward(self, x):
        if x.max() > 50:
            overwrite(self.scale)
        return x * self.scale

    model = nn.Sequential(Custom(forward, scale=nn.Parameter(torch.ones(6))), nn.Dropout())
    sample_passes(model, torch.ones(5, 6))
    assert sample_passes(model, torch.full((5, 6), 99.0)).max() == 2 * 7 * 99
    assert model[0].scale.tolist() == [1] * 6


def test_every_excluded_type_that_is_installed_exists():
    for qualified_name in (*snapshots._EXCLUDED_TYPES, *snapshots._RESOURCE_TYPES, *rng._EXCLUDED_TYPES):
        module_name, _, class_name = qualified_name.rpartition(".")
        if importlib.util.find_spec(module_name.partition(".")[0]):
            assert isinstance(getattr(importlib.import_module(module_name), class_name), type)


def test_the_search_is_bounded():
    chain = [Meter()]
    for _ in range(5000):
        chain.append(Meter(chain[-1]))
    with preserve_module_state(Custom(None, held=chain[-1])):
        chain[-1].count = chain[0].count = "written"
    assert (chain[-1].count is chain[-2], chain[0].count) == (True, "written")


class RestartingCodebook(nn.Module):
    """Only an outlier makes it write to its weights and its buffer."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.ones(6))
        self.register_buffer("restarts", torch.zeros(()))

    def forward(self, x):
        if x.max() > 50:
            self.codes.data[0] = 7
            self.restarts += 1
        return x * self.codes


def test_a_write_that_the_trials_did_not_cause_is_undone():
    model, (x,) = nn.Sequential(RestartingCodebook(), nn.Dropout()), make_rows()
    before = copy.deepcopy(model.state_dict())
    sample_passes(model, x)
    x[1, 0] = 99
    assert sample_passes(model, x)[:, 1, 0].max() == 2 * 7 * 99
    torch.testing.assert_close(model.state_dict(), before)


def test_later_batches_copy_no_buffer_but_see_new_values():
    class Operations(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten.clone.default
            return func(*args, **(kwargs or {}))

    model = nn.Sequential(nn.BatchNorm1d(6), nn.Identity())
    model[1].register_buffer("restarts", torch.zeros(()))
    adapter, counts = ModelAdapter(model, model, "test", False), []
    for batch in range(4):
        if batch == 2:
            model[1].restarts += 1
        with Operations() as operations, adapter.enable_noise(NoiseConfig(), 0):
            assert model[1].restarts == (batch >= 2)
        counts.append(operations.count)
    assert counts == [1, 0, 1, 0]


def test_concurrent_calls_match_a_single_call():
    def make():
        pause = Custom(lambda m, x: time.sleep(0.0005) or x)
        return make_mlp_around(nn.Sequential(pause, nn.RReLU(), nn.Dropout()))

    models, (x,) = [make().eval(), make()], make_rows()
    expected, state = [sample_passes(model, x, 4) for model in models], torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda number: sample_passes(models[number % 2], x, 4), range(16)))
    assert all(passes.equal(expected[number % 2]) for number, passes in enumerate(results))
    assert [{module.training for module in model.modules()} for model in models] == [{False}, {True}]
    assert torch.get_rng_state().equal(state)


def test_the_caller_gets_gradients_after_passes_under_autocast():
    model, (x,) = make_mlp_around(nn.Dropout()), make_rows()
    with torch.autocast("cpu"):
        sample_passes(model, x)
        model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_cudnn_is_off_where_it_would_draw_recurrent_dropout():
    model, enabled = script_model(nn.Sequential(nn.GRU(4, 4, 2, dropout=0.5)), None)[0], []
    for flags in (frozenset(), frozenset("0")):
        with ModelAdapter(model, model, "test", False).enable_noise(NoiseConfig(flags), 0):
            enabled.append(torch.backends.cudnn.enabled)
    assert [*enabled, torch.backends.cudnn.enabled] == [True, False, True]


def test_a_full_memory_bank_keeps_its_items():
    model = nn.Identity()
    model.bank = deque(range(5000), maxlen=5000)
    with preserve_module_state(model):
        model.bank.append(-1)
    assert list(model.bank) == list(range(5000))


def test_write_to_a_nan_buffer_is_detected():
    model = nn.Identity()
    model.register_buffer("mean", torch.full((2,), torch.nan))
    with preserve_module_state(model) as state:
        assert state.find_written_tensors() == set()
        model.mean.fill_(1)
        assert state.find_written_tensors() == {"mean"}
