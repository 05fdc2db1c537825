"""A model's output may be a tuple, list or mapping of tensors with different shapes and dtypes."""

import numpy as np
import pytest
import torch
from sampling_tools import force_executors, shrink_calls
from torch import nn
from torch.nn import functional as F
from torchvision.ops import StochasticDepth
from zoo import Custom, make_mlp_around

from lightning_mcdu.batch_tree import get_by_path, get_tensors
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import RunInfo
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.sampler import Sampler, SamplingOptions


def make_tree_sampler(model, call, x):
    return Sampler(ModelAdapter(model, call, call, False), x, len(x), SamplingOptions(0))


def collect_leaf(sampler, x, path):
    with sampler.run_passes(x, np.arange(len(x)), 5) as blocks:
        return torch.cat([torch.cat([get_by_path(chunk, path) for chunk in block.chunks]) for block in blocks], 1)


def build_tree(logits):
    return {"probs": logits.softmax(1), "extra": (logits[:, 0].double(), [logits > 0]), "absent": None}


@pytest.mark.parametrize("small_calls", [False, True])
@pytest.mark.parametrize("executor", ["branching", "vectorised", "stacked", "loop"])
def test_each_leaf_equals_the_passes_of_that_leaf_alone(executor, small_calls, monkeypatch):
    torch.manual_seed(0)
    block = Custom(lambda m, x: x + m.depth(m.fc(x)), fc=nn.Linear(6, 6), depth=StochasticDepth(0.3, "row"))
    model = nn.Sequential(block, make_mlp_around(nn.Dropout())).eval()
    x = torch.randn(7, 6)
    if executor != "branching":
        force_executors(monkeypatch, executor)
    if small_calls:
        shrink_calls(monkeypatch, 600)
    sampler = make_tree_sampler(model, lambda batch: build_tree(model(batch)), x)

    assert tuple(sampler.plan.output_spec.examples) == (("probs",), ("extra", 0), ("extra", 1, 0))
    assert [sampler.get_output_origin(path) for path in sampler.plan.output_spec.examples] == ["probs", None, None]
    assert sampler.get_output_example(("extra", 0)).dtype == torch.float64
    torch.testing.assert_close(sampler.predict_without_noise(x, 7)[0], build_tree(model(x)))
    for path in sampler.plan.output_spec.examples:
        single = make_tree_sampler(model, lambda batch, path=path: get_by_path(build_tree(model(batch)), path), x)
        torch.testing.assert_close(collect_leaf(sampler, x, path), collect_leaf(single, x, ()))
    assert sampler.describe(RunInfo()).path == executor


def test_a_large_leaf_does_not_hide_wrong_values_in_a_small_leaf():
    def forward(self, x):
        edited = x.sin()
        F.dropout(edited, 0.5, self.training, inplace=True)  # vmap loses this edit
        return 500 * self.drop(x.repeat(1, 20_000)), 1e-4 * edited[:, :2].nan_to_num()

    model = Custom(forward, drop=nn.Dropout())
    assert make_tree_sampler(model, model, torch.randn(4, 6)).describe(RunInfo()).path == "stacked"


@pytest.mark.parametrize("size", [1, 4])
def test_squeezed_leaves_keep_their_batch_axis(size, monkeypatch):
    shrink_calls(monkeypatch)
    model = make_mlp_around(nn.Dropout())
    x = torch.randn(size, 6)
    sampler = make_tree_sampler(model, lambda batch: [model(batch).squeeze(), batch[:, 0].squeeze()], x)
    assert [collect_leaf(sampler, x, path).shape for path in sampler.plan.output_spec.examples] == [
        (5, size, 3),
        (5, size),
    ]
    assert [len(leaf) for leaf in get_tensors(sampler.predict_without_noise(x, size)[0])] == [size, size]


def test_a_leaf_without_a_sample_axis_is_rejected():
    model = make_mlp_around(nn.Dropout())
    with pytest.raises(MCDropoutError, match=r"must be shaped \[samples, ...\]; got \[\[4, 3\], \[\]\]"):
        make_tree_sampler(model, lambda batch: (model(batch), batch.mean()), torch.randn(4, 6))
