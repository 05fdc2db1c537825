"""Rounds of picking and labelling, through the public interface."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from lightning_mcdu import ActivePool, estimate_uncertainty, load_result
from lightning_mcdu.active.rules import _RULES


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 3))


@pytest.mark.parametrize("name", [name for name in _RULES if name != "total_entropy"])  # that one needs a detector
def test_rounds_label_every_sample_once_until_the_pool_is_empty(model, name):
    pool = ActivePool(TensorDataset(torch.randn(20, 4)), labelled=[0, 1, 7])
    order = [0, 1, 7]
    for expected in (7, 7, 3, 0):
        result = estimate_uncertainty(
            model, pool.unlabelled, 10, acquisition=name, num_picks=7, validation=torch.randn(5, 4)
        )
        assert len(result.picks) == expected
        pool.label(result)
        order += result.picks.tolist()
    assert pool.labelled.indices == order
    assert sorted(order) == list(range(20))


def test_an_export_labels_the_samples_that_were_scored(model, tmp_path):
    inputs = torch.randn(40, 4)
    inputs[[11, 23]] *= 50  # the passes disagree most on these
    pool = ActivePool(Subset(TensorDataset(inputs), range(39, 0, -2)), labelled=range(5))
    result = estimate_uncertainty(model, pool.unlabelled, acquisition="bald", num_picks=2)
    pool.label(load_result(result.save(tmp_path / "round")))
    assert sorted(result.id[result.rows(result.picks)].tolist()) == [11, 23]
    assert torch.equal(torch.stack([pool.labelled[5][0], pool.labelled[6][0]]), inputs[39 - 2 * result.picks])


def make_clusters():
    """Return six well-separated clusters of 30 inputs, in order."""
    torch.manual_seed(1)
    return (4 * torch.eye(6)).repeat_interleave(30, 0) + 0.2 * torch.randn(180, 6)


@pytest.mark.filterwarnings("ignore:.*stochastic")
@pytest.mark.parametrize("dropout", [nn.Dropout(0.5), nn.Identity()], ids=["dropout", "none"])
def test_an_untrained_model_covers_the_clusters_over_two_rounds(dropout):
    pool = ActivePool(TensorDataset(make_clusters()))
    model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), dropout, nn.Linear(64, 6))
    for _ in range(2):
        pool.label(estimate_uncertainty(model, pool.unlabelled, acquisition="coverage", num_picks=3))
    assert sorted(index // 30 for index in pool.labelled.indices) == list(range(6))


def test_separate_labelled_inputs_give_the_same_picks_for_any_batch_size():
    inputs, model = make_clusters(), nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 6))
    options = {"acquisition": "coverage", "num_picks": 2, "labelled": inputs[:120:5]}
    small, large = (estimate_uncertainty(model, inputs, batch_size=size, **options).picks for size in (16, 180))
    assert sorted((small // 30).tolist()) == [4, 5]
    assert torch.equal(small, large)
