"""Helpers that run a sampler directly or override its choices, and the expected executor of each model of the zoo."""

from dataclasses import replace

import numpy as np
import torch
from zoo import ZOO, call_model

from lightning_mcdu.batch_tree import count_samples
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling import plan_cache, planning
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.executors.registry import EXECUTORS, ExecutionPath
from lightning_mcdu.sampling.policy import POLICIES
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions

EXPECTED_PATHS = {name: case.path for name, case in ZOO.items()} | {
    "bart": "vectorised",
    "timm drop path": "branching",
    "stochastic depth by row": "branching",
}


def make_sampler(model, inputs, masks=None, prefix_cache=None, is_volatile=False):
    adapter = ModelAdapter(model, lambda batch: call_model(model, batch), "tests", is_volatile)
    return Sampler(adapter, inputs, count_samples(inputs), SamplingOptions(0, masks=masks), prefix_cache)


def collect_passes(sampler, inputs, passes=7, prefix_cache=None, index=None):
    """Return the outputs as `[passes, samples, ...]`."""
    index = np.arange(count_samples(inputs)) if index is None else np.array(index)
    with sampler.run_passes(inputs, index, passes, prefix_cache) as blocks:
        return torch.cat([torch.cat(list(block.chunks)) for block in blocks], 1)


def sample_with_info(model, inputs, passes=7, masks=None):
    """Return the outputs and their `RunInfo`."""
    sampler = make_sampler(model, inputs, masks)
    return collect_passes(sampler, inputs, passes), sampler.describe(RunInfo())


def force_executors(monkeypatch, *executor_names, channels_last=False):
    """Discard all plans, and try only the named executors before the loop."""
    plan_cache._PLANS.clear()
    executor_types = {executor_type.name: executor_type for executor_type in EXECUTORS}
    paths = [ExecutionPath(executor_types[name](), channels_last) for name in executor_names]
    monkeypatch.setattr(planning, "propose_paths", lambda *_: paths)


def shrink_calls(monkeypatch, size=64):
    """Set every size of the CPU's policy to `size` bytes, so that tiny models are split into many calls."""
    sizes = dict.fromkeys(("target_tensor_bytes", "max_tensor_bytes", "chunk_bytes", "min_work_bytes"), size)
    monkeypatch.setitem(POLICIES, "cpu", replace(POLICIES["cpu"], **sizes))
