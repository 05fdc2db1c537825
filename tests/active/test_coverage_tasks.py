"""The coverage rule for multilabel, regression, segmentation, tokens and several outputs."""

import lightning as L
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from lightning_mcdu import ActivePool, MCDropoutUncertaintyCallback, estimate_uncertainty
from lightning_mcdu.active import coverage, variance_reduction
from lightning_mcdu.active.variance_reduction import VarianceReduction


def make_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


CLUSTER = torch.arange(5).repeat_interleave(12)
POINTS = make_normal(5, 16, seed=1)[CLUSTER] + 0.1 * make_normal(60, 16)


def make_case(task, dropout=0.2):
    """Return a model whose embeddings are its inputs, and inputs in five clusters."""
    torch.manual_seed(0)
    if task == "segmentation":
        return nn.Sequential(nn.Dropout(dropout), nn.Conv2d(16, 3, 1)), POINTS[..., None, None].repeat(1, 1, 2, 2)
    inputs = POINTS[:, None].repeat(1, 4, 1) if task == "tokens" else POINTS
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(16, 3)), inputs


def pick_samples(model, data, task, count, **options):
    return estimate_uncertainty(model, data, 8, task=task, acquisition="coverage", num_picks=count, **options).picks


@pytest.mark.parametrize("dropout", [0.2, 0.0])
@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation", "tokens"])
@pytest.mark.filterwarnings("ignore:MC dropout found no stochastic layers")
def test_each_unlabelled_cluster_gets_a_pick(task, dropout):
    model, inputs = make_case(task, dropout)
    picks = pick_samples(model, ActivePool(inputs, [0, 1, 24, 25]).unlabelled, task, 3)
    assert sorted(CLUSTER[picks].tolist()) == [1, 3, 4]


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_case("regression")[0]

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_the_callback_covers_what_the_training_data_does_not(tmp_path):
    callback = MCDropoutUncertaintyCallback(8, pool=POINTS, num_picks=2, export_dir=tmp_path)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **options)
    trainer.fit(Regressor(), DataLoader(TensorDataset(POINTS[:36:3], POINTS[:36:3, :3]), 6))
    result = callback.results["pool"]
    assert (result.info.task, result.info.acquisition) == ("regression", "coverage")
    assert sorted(CLUSTER[result.picks].tolist()) == [3, 4]


def test_a_secondary_output_directs_the_picks_of_a_regression():
    def predict(model, batch):
        outputs = model(batch)
        is_uncertain = (batch - POINTS[36:48].mean(0)).norm(dim=1, keepdim=True) < 1
        return {"size": outputs[:, 0] * 0, "kind": outputs * is_uncertain}

    tasks = {"size": "regression", "kind": "multiclass"}
    picks = pick_samples(make_case("regression")[0], ActivePool(POINTS, [0]).unlabelled, tasks, 1, forward_fn=predict)
    assert CLUSTER[picks].tolist() == [3]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_case("tokens")[0]

    def forward(self, words, attention_mask):
        return self.net(words)


@pytest.mark.parametrize("long_cluster", [1, 4])
def test_sequences_with_more_uncertain_tokens_come_first(long_cluster):
    mask = torch.arange(4) < torch.where(long_cluster == CLUSTER, 4, 1)[:, None]
    pool = ActivePool(StackDataset(words=make_case("tokens")[1], attention_mask=mask), [0])
    assert CLUSTER[pick_samples(Tagger(), pool.unlabelled, "tokens", 1, batch_size=7)].tolist() == [long_cluster]


def compute_weighted_variance(points, weight, labelled):
    """Return the weighted sum of the posterior variances at ``points``, by scikit-learn."""
    kernel = RBF((variance_reduction._KERNEL_SCALE / 2) ** 0.5)
    process = GaussianProcessRegressor(kernel, alpha=variance_reduction._NOISE_VARIANCE, optimizer=None)
    _, deviations = process.fit(labelled.numpy(), [0] * len(labelled)).predict(points.numpy(), return_std=True)
    return float(weight.numpy() @ deviations**2)


def test_the_gains_match_a_gaussian_process():
    points = make_normal(12, 3).double()
    labelled = make_normal(4, 3, seed=1).double()
    weight = make_normal(12, seed=2).abs().double()
    search = VarianceReduction(points, weight, labelled, 4)
    for position in (5, 0, 7):
        before = compute_weighted_variance(points, weight, labelled)
        after = [compute_weighted_variance(points, weight, torch.cat([labelled, point[None]])) for point in points]
        assert search.compute_gains().tolist() == pytest.approx([before - each for each in after])
        search.add_label(position)
        labelled = torch.cat([labelled, points[position, None]])


def test_of_many_labelled_samples_the_nearest_count(monkeypatch):
    monkeypatch.setattr(variance_reduction, "_LABELLED_CHUNK_SIZE", 7)
    points = make_normal(5, 3)
    labelled = make_normal(40, 3, seed=1)
    nearest = labelled[torch.cdist(points, labelled).argmin(1).unique()]
    gains, expected = (
        VarianceReduction(points, torch.ones(5), each, 5).compute_gains() for each in (labelled, nearest)
    )
    torch.testing.assert_close(gains, expected)


def test_a_large_regression_pool_gives_near_duplicates_one_pick(monkeypatch):
    monkeypatch.setattr(coverage, "_SUBSET_SIZE", 32)
    cluster = torch.cat([torch.zeros(80, dtype=torch.long), torch.arange(1, 21)])
    inputs = make_normal(21, 16)[cluster] + 0.001 * make_normal(100, 16, seed=1)
    assert len(cluster[pick_samples(make_case("regression")[0], inputs, "regression", 21)].unique()) == 21


@pytest.mark.parametrize("inputs", [torch.zeros(6, 16), POINTS[:1], torch.cat([POINTS[:5], 1e12 * POINTS[[9, 9]]])])
def test_degenerate_embeddings_of_a_regression_give_distinct_picks(inputs):
    picks = pick_samples(make_case("regression")[0], inputs, "regression", 9, labelled=1e12 * POINTS[[9, 9, 9]])
    assert sorted(picks.tolist()) == list(range(len(inputs)))
