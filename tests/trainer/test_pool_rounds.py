"""The pool, its picks, and an ``ActivePool`` from round to round."""

import numpy as np
import pytest
import torch
from tiny_runs import (
    Classifier,
    SampleDataset,
    Stream,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    sample_reference_passes,
    validate,
)
from torch.utils.data import TensorDataset

from lightning_mcdu import ActivePool
from lightning_mcdu.active.epig import compute_epig

X, Y = make_dataset().tensors


@pytest.mark.parametrize("shape", [lambda x, y: (x, y), lambda x, y: {"x": x, "labels": y}])
def test_a_pool_s_labels_are_never_read(shape):
    def labels(batch):
        raise AssertionError

    pool = SampleDataset(shape=lambda x, y, index: shape(x, y + 99))
    for settings in ({}, {"target_fn": labels}):
        fit(Classifier(), callback := make_callback(pool=pool, **settings), val=())
        assert callback.results["pool"].target is None
        assert len(callback.results["pool"].picks) == 10


def test_the_module_s_pool_dataloader_is_asked_each_round():
    class Growing(Classifier):
        def pool_dataloader(self):
            return make_loader(make_dataset(5 + self.current_epoch))

    fit(Growing(), callback := make_callback(), max_epochs=2)
    assert len(callback.results["pool"]) == 6
    fit(Growing(), callback := make_callback(pool=X))
    assert len(callback.results["pool"]) == 21


def test_rules_rank_the_pool_only():
    results = validate(Classifier(), pool=X, acquisition=lambda result: -result.bald, num_picks=3, top_k=2)
    ranked = results["pool"].bald.argsort().tolist()
    assert results["pool"].picks.tolist() == ranked[:3]
    assert results["pool"].queue.tolist() == ranked[::-1][:2]
    assert results["val"].picks.tolist() == ranked[::-1][:3]


def test_each_round_draws_afresh():
    def picks(pool, **options):
        fit(Classifier(), callback := make_callback(pool=pool, acquisition="random"), val=(), **options)
        return [each for each in callback.results["pool"].picks.tolist() if each][:9]

    first = picks(ActivePool(make_dataset()))
    assert first == picks(ActivePool(make_dataset()))
    assert first != picks(ActivePool(make_dataset()), max_epochs=2)
    assert first != picks(ActivePool(make_dataset(), [0]))


def test_rounds_exhaust_an_active_pool():
    pool = ActivePool(make_dataset(), [0, 5])
    callback = make_callback(pool=pool.unlabelled, num_picks=8)
    for left in (19, 11, 3, 0):
        fit(model := Classifier(), callback, train=make_loader(pool.labelled))
        result = callback.results["pool"]
        assert result.index.tolist() == result.id.tolist() == pool.unlabelled.indices
        assert (len(result), len(result.picks)) == (left, min(8, left))
        torch.testing.assert_close(result.bald, estimate(model).bald[result.index])
        pool.label(result)


@pytest.mark.parametrize("given", [lambda pool: pool, lambda pool: lambda: make_loader(pool.unlabelled)])
def test_an_active_pool_survives_a_checkpoint(given):
    pool = ActivePool(make_dataset(), range(8))
    run = fit(Classifier(), callback := make_callback(pool=given(pool)), train=make_loader(pool.labelled))
    pool.label(callback.results["pool"])
    run.save_checkpoint("last.ckpt")

    fresh = ActivePool(make_dataset(), range(8))
    callback = make_callback(pool=given(fresh))
    run = fit(Classifier(), callback, train=make_loader(fresh.labelled), ckpt_path="last.ckpt", max_epochs=2)
    assert fresh.labelled.indices == pool.labelled.indices
    assert (run.num_training_batches, len(callback.results["pool"])) == (3, 3)

    fresh.label(callback.results["pool"])
    run.test(Classifier(), make_loader(), "last.ckpt", verbose=False)
    assert len(fresh.labelled) == len(callback.state_dict()["pool"]["labelled"]) == 21

    other = ActivePool(make_dataset(seed=1))
    with pytest.warns(UserWarning, match="other data"):
        make_trainer(make_callback(pool=other)).validate(Classifier(), make_loader(), "last.ckpt", verbose=False)
    assert len(other.labelled) == 0


@pytest.mark.parametrize("rule", ["batch_bald", "epig"])
def test_joint_rules_share_each_sub_network(rule):
    duplicated = torch.cat([X, X])
    result = validate(Classifier(), pool=duplicated, acquisition=rule, num_picks=4)["pool"]
    assert result.info.masks == "shared"
    torch.testing.assert_close(result.bald[:21], result.bald[21:])
    standalone = estimate(make_mlp(), duplicated, acquisition=rule, num_picks=4, validation=X, batch_size=5)
    assert (result.picks % 21).tolist() == (standalone.picks % 21).tolist()


def test_epig_is_against_the_validation_inputs():
    inputs = make_dataset(9, 1).tensors[0]
    pool, val = (
        torch.cat([sample_reference_passes(make_mlp(), row[None]) for row in rows], 1).softmax(2)
        for rows in (inputs, X)
    )
    result = validate(Classifier(), pool=inputs, acquisition="epig", num_picks=9)["pool"]
    assert result.picks.tolist() == compute_epig(pool, val).argsort(descending=True).tolist()
    assert len(estimate(make_mlp(), inputs, acquisition="epig", validation=X * torch.nan).picks) == 0
    with pytest.raises(ValueError, match="no validation loop"):
        fit(Classifier(), make_callback(pool=X, acquisition="epig"), val=())


@pytest.mark.parametrize("rule", ["batch_bald", "epig"])
def test_joint_rules_refuse_noise_that_cannot_be_shared(rule):
    class Noisy(Classifier):
        def forward(self, x):
            return self.net(x + torch.from_numpy(np.random.rand(*x.shape)).float())

    with pytest.raises(ValueError, match="one sub-network"):
        validate(Noisy(), pool=X, acquisition=rule)


@pytest.mark.parametrize("rule", ["bald", None])
def test_adaptive_spends_passes_on_the_contenders(rule):
    inputs = make_dataset(400, 1).tensors[0]
    run = make_trainer(
        callback := make_callback(30, pool=inputs, acquisition=rule, adaptive=True, top_k=3, batch_size=100)
    )
    [logged] = run.validate(Classifier(), make_loader(), verbose=False)
    result, non_adaptive = (
        callback.results["pool"],
        estimate(make_mlp(), inputs, 90, acquisition=rule or "margin_bald", top_k=3),
    )
    assert set(result.passes.tolist()) == {4, 16, 90}
    assert result.summary["passes"] == pytest.approx(float(result.passes.float().mean()))
    assert result.summary["passes"] < 10
    assert {key for key in logged if "/pool/" in key} == {
        f"mcdu/pool/{key}" for key in ("num_samples", "passes", "seconds")
    }
    best = torch.cat([result.picks, result.queue])
    assert (result.passes[best] == 90).all()
    torch.testing.assert_close(result.bald[best], non_adaptive.bald[best])
    assert set(result.picks.tolist()) & set(non_adaptive.picks.tolist())
    assert set(callback.results["val"].passes.tolist()) == {30}


def test_adaptive_gives_a_small_pool_all_its_passes():
    result = estimate(make_mlp(), TensorDataset(X), adaptive=True)
    assert not result.info.adaptive
    assert result.summary["bald"] == pytest.approx(estimate(make_mlp()).summary["bald"])


def test_the_default_rule_needs_no_labelled_samples_if_the_training_data_is_a_stream():
    callbacks = [make_callback(pool=X), make_callback(pool=X, acquisition="margin_bald")]
    for callback in callbacks:
        torch.manual_seed(0)
        fit(Classifier(), callback, train=make_loader(Stream(make_dataset())))
    default, named = (callback.results["pool"] for callback in callbacks)
    assert default.info.acquisition == "margin_bald"
    assert default.picks.equal(named.picks)
    assert default.info.fallbacks == ("labelled samples: the training data is not one dataset with indices",)
    with pytest.warns(UserWarning, match="as if nothing were labelled"):
        fit(Classifier(), make_callback(pool=X, acquisition="coverage"), train=make_loader(Stream(make_dataset())))


@pytest.mark.parametrize("labelled_count", [0, 3])
def test_picks_account_for_training_data_outside_the_active_pool(labelled_count):
    dataset = make_dataset(60)
    callback = make_callback(pool=ActivePool(dataset, labelled=range(labelled_count)), num_picks=8)
    fit(Classifier(), callback, train=make_loader(TensorDataset(*dataset[:45])))
    assert callback.results["pool"].picks.min() >= 45  # the others are copies of training samples
