"""Two real CPU ranks. All DDP scenarios share one launch."""

import pickle
import random
from pathlib import Path

import detectors
import pytest
import torch
from launching import TIMEOUT, find_free_port, launch_ranks, set_up_rank
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import DDPStrategy
from tiny_runs import (
    Classifier,
    SampleDataset,
    Stream,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    noop_step,
    validate,
)
from torch import nn
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset

from lightning_mcdu import ActivePool, LabellingProject, load_result

X = make_dataset().tensors[0]
IMAGES = call_seeded(lambda: torch.rand(14, 1, 8, 8))
UNREADABLE = (2, 7, 8, 10)  # 2 and 10 have the same position in their shards
MONITORED = [f"mcdu/val/{key}" for key in ("bald", "accuracy", "confidence", "nll", "num_samples")]


def _make_segmentation_case():
    net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(0.3), nn.Conv2d(4, 3, 1))
    return Classifier(net, noop_step), make_loader(
        TensorDataset(torch.randn(5, 1, 4, 4), torch.randint(3, (5, 4, 4))), 2
    )


class _Centring(Classifier):
    """Its `forward` averages over the ranks, as a moving codebook does."""

    def forward(self, x):
        logits = self.net(x)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(centre := logits.detach().mean(0))
            torch.distributed.all_gather([torch.empty_like(centre) for _ in range(2)], centre)
        return logits


def _sum_over_ranks(module, batch):
    torch.distributed.all_reduce(logits := module(batch[0]))
    return logits


def _make_named_case():
    return Classifier(), make_loader(SampleDataset(7, lambda x, y, index: (x, y, f"{index}.png")), 2)


def _make_default_case(data=None, **options):
    return lambda: (Classifier(), make_loader(data, 4, **options))


def _make_detection_case():
    return detectors.DetectorModule(detectors.build_torchvision_detector("RetinaNet")), detectors.make_loader(count=3)


def _predict_two_outputs(model, batch):
    logits = model(batch if isinstance(batch, torch.Tensor) else batch[0])
    return {"kind": logits, "sign": logits[:, 0]}


SINGLE_RANK_CASES = {
    "odd sizes": (
        _make_default_case(),
        {"pool": make_dataset(13, 1), "probes": {"far": make_loader(make_dataset(7, 2), 2, shuffle=True)}},
    ),
    "collectives in forward": (lambda: (_Centring(), make_loader(batch_size=4)), {"pool": X[:1]}),
    "empty shards": (_make_default_case(make_dataset(1)), {"pool": X[:1], "probes": {"none": X[:0]}}),
    "custom sampler": (_make_default_case(sampler=SubsetRandomSampler(range(0, 21, 3))), {}),
    "max_samples": (_make_default_case(), {"max_samples": 7, "pool": X}),
    "active pool": (_make_default_case(), {"pool": ActivePool(make_dataset(), [2, 3])}),
    "batch_bald": (_make_default_case(), {"pool": X, "acquisition": "batch_bald", "num_picks": 3}),
    "batch_bald, empty shard": (_make_default_case(), {"pool": X[:2], "acquisition": "batch_bald"}),
    "epig": (_make_default_case(), {"pool": make_dataset(13, 1), "acquisition": "epig"}),
    "own rule": (_make_default_case(), {"pool": X, "acquisition": lambda result: torch.rand(len(result))}),
    "stream": (_make_default_case(Stream(make_dataset())), {"pool": Stream(X)}),
    "ids": (_make_named_case, {"id_fn": lambda batch: batch[2]}),
    "segmentation": (lambda: call_seeded(_make_segmentation_case), {"task": "segmentation", "top_k": 3}),
    "segmentation pool": (
        lambda: call_seeded(_make_segmentation_case),
        {"task": "segmentation", "pool": IMAGES, "acquisition": "power_bald", "batch_size": 3},
    ),
    "segmentation pool, empty shard": (
        lambda: call_seeded(_make_segmentation_case),
        {"task": "segmentation", "pool": IMAGES[:1]},
    ),
    "regression pool": (
        lambda: (Classifier(step=noop_step), make_loader(TensorDataset(X, X[:, :3]), 4)),
        {"task": "regression", "pool": ActivePool(make_dataset(30, 1), [2, 3, 11])},
    ),
    "detection": (
        _make_detection_case,
        {"add_dropout": 0.2, "pool": detectors.make_loader(count=3), "probes": {"one": detectors.make_loader(count=1)}},
    ),
    "several outputs": (_make_default_case(), {"pool": make_dataset(13, 1), "forward_fn": _predict_two_outputs}),
    "reference": (
        _make_default_case(make_dataset(81, 1)),
        {"pool": make_dataset(13, 2), "probes": {"one": X[:1] + 30}},
    ),
    "reference, stream": (_make_default_case(Stream(make_dataset(81, 1))), {"pool": Stream(X)}),
    "several outputs, empty shard": (_make_default_case(make_dataset(1)), {"forward_fn": _predict_two_outputs}),
}


def _make_ddp_options(**options):
    return {"strategy": DDPStrategy(timeout=TIMEOUT), "devices": 2} | options


def _train(scored, rank):
    torch.manual_seed(rank)
    random.seed(rank)
    model, callbacks = (
        Classifier(),
        [make_callback(pool=X, export_dir="fit"), *(EarlyStopping(key) for key in MONITORED)],
    )
    val = make_loader(batch_size=2, sampler=SubsetRandomSampler(range(21)))
    run = fit(model, *callbacks * scored, val=val, max_epochs=2, **_make_ddp_options())
    return (model.state_dict(), model.losses), callbacks[0].results, dict(run.callback_metrics)


def _fail_on_second_rank(rank):
    """The pool cannot be found in the second epoch, and the model fails on it in the third."""

    class Flaky(Classifier):
        def pool_dataloader(self):
            if rank and self.current_epoch == 1:
                raise OSError("no such share")
            return make_loader(X + 1000)

        def forward(self, x):
            if rank and self.current_epoch == 2 and x.max() > 500:
                raise RuntimeError("a bad kernel")
            return self.net(x)

        def on_train_epoch_end(self):
            scored.append(tuple(f"mcdu/{name}/bald" in self.trainer.callback_metrics for name in ("pool", "val")))

    scored = []
    fit(Flaky(), make_callback(), max_epochs=4, **_make_ddp_options())
    return scored


def _fail_to_embed_on_second_rank(rank):
    """Return the results after a fault while features are stored, and after one in the fit."""
    results = {}
    for target in ("feature_store.project_embeddings", "reference.fit_reference"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if rank:
                monkeypatch.setattr(f"lightning_mcdu.scoring.{target}", None)
            results[target] = validate(Classifier(), make_loader(make_dataset(81)), _make_ddp_options())["val"]
    return results


def _predict_from_checkpoint():
    """Each rank trains its own running statistics."""
    data = make_loader(make_dataset(81))
    callback = make_callback(probes={"new": X})
    fit(Classifier(make_mlp(3, nn.BatchNorm1d(3))), callback, val=data, **_make_ddp_options()).save_checkpoint("ckpt")
    new_callback = make_callback()
    trainer = make_trainer(new_callback, **_make_ddp_options())
    trainer.predict(Classifier(make_mlp(3, nn.BatchNorm1d(3))), make_loader(X), ckpt_path="ckpt")
    return callback.results | new_callback.results


def _label_on_first_rank(rank):
    """The labelled samples that each kind of pool has in ``fit``, and the error for a directory that is not shared."""
    pool, ids = ActivePool(make_dataset(), [2]), list(map(str, range(21)))
    shared, private = (
        LabellingProject(directory, X, ids, ["a", "b", "c"]) for directory in ("labels", f"labels {rank}")
    )
    torch.distributed.barrier()
    if rank == 0:
        pool.label(range(10, 19))
        for project in (shared, private):
            project.label(dict.fromkeys(ids[:9], "b"))
    for each in (pool, shared):
        fit(Classifier(), make_callback(pool=each), train=make_loader(each.labelled, 2), **_make_ddp_options())
    with pytest.raises(ValueError, match="storage that they share"):
        fit(Classifier(), make_callback(pool=private), train=make_loader(private.labelled, 2), **_make_ddp_options())
    return pool.labelled.indices, shared.labelled.indices


class _UnreadableSamples(SampleDataset):
    """The samples ``start:stop``, each with its position among all 21. Those at ``UNREADABLE`` raise."""

    def __init__(self, start, stop):
        super().__init__()
        self.positions = range(start, stop)

    def __len__(self):
        return len(self.positions)

    def __getitem__(self, position):
        position = self.positions[position]
        if position in UNREADABLE:
            raise OSError(f"sample {position} is truncated")
        return *self.points[position], position


class _ResumableStream(Stream):
    def __iter__(self):
        return map(self.data.__getitem__, range(len(self.data)))

    def __len__(self):
        return len(self.data)


def _score_unreadable_pools(rank):
    shard = _UnreadableSamples(rank * 8, 8 + rank * 13)
    pools = {
        "sharded stream": _ResumableStream(shard),
        "replicated stream": _ResumableStream(_UnreadableSamples(0, 21)),
        "private dataset": shard,
    }
    settings = {"id_fn": lambda batch: batch[-1], "acquisition": "coverage"}
    return {
        name: validate(Classifier(), None, _make_ddp_options(), pool=make_loader(pool, 3), **settings)["pool"]
        for name, pool in pools.items()
    }


def _get_error_message(model, **settings):
    try:
        validate(model, options=_make_ddp_options(), **settings)
    except ValueError as error:
        return str(error)


def _run_rank(rank, port, directory):
    set_up_rank(port, directory, LOCAL_RANK=rank)
    shared_results = {
        case: validate(*make_case(), _make_ddp_options(), **settings)
        for case, (make_case, settings) in SINGLE_RANK_CASES.items()
    }
    shared_results["unsharded"] = validate(
        Classifier(), make_loader(batch_size=4), _make_ddp_options(use_distributed_sampler=False)
    )
    private = Subset(make_dataset(), range(rank * 8, 8 + rank * 13))
    shared_results["own data"] = validate(
        Classifier(), make_loader(Stream(private)), _make_ddp_options(), probes={"own": private}
    )
    shared_results["adaptive"] = validate(
        Classifier(), None, _make_ddp_options(), pool=make_dataset(400), adaptive=True, num_passes=30, top_k=3
    )
    fit(Classifier(), callback := make_callback(pool=X), val=(), **_make_ddp_options())
    shared_results["pool only"] = callback.results
    validate(Classifier(), None, _make_ddp_options(), pool=(pool := SampleDataset()), batch_size=4)
    model = Classifier()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    refusals = [_get_error_message(model), _get_error_message(Classifier(), pool=private, adaptive=True)]
    refusals.append(_get_error_message(Classifier(), forward_fn=_sum_over_ranks))
    local = {"loads": pool.loads, "refusals": refusals, "scored": _train(True, rank), "plain": _train(False, rank)}
    local["failing"] = _fail_on_second_rank(rank)
    local["labelled"] = _label_on_first_rank(rank)
    shared_results["embedding faults"] = _fail_to_embed_on_second_rank(rank)
    shared_results["checkpoint"] = _predict_from_checkpoint()
    shared_results["own pool"] = validate(Classifier(), None, _make_ddp_options(), pool=private)
    shared_results["own images"] = validate(
        *call_seeded(_make_segmentation_case), _make_ddp_options(), task="segmentation", pool=IMAGES.split(9)[rank]
    )
    shared_results["unreadable"] = _score_unreadable_pools(rank)
    Path(f"{rank}.pickle").write_bytes(pickle.dumps((shared_results, local)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    launch_ranks(_run_rank, find_free_port(), directory, count=2)
    shared_results, local = zip(
        *(pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(2)), strict=True
    )
    return shared_results, local, directory


def test_all_ranks_hold_the_same_results(ranks):
    first, second = ranks[0]
    assert first == second
    assert len(first["pool only"]["pool"]) == 21


@pytest.mark.parametrize("case", SINGLE_RANK_CASES)
def test_two_ranks_give_the_results_of_one(case, ranks):
    make_case, settings = SINGLE_RANK_CASES[case]
    for name, expected in validate(*make_case(), **settings).items():
        result = ranks[0][0][case][name]
        assert len(result) == len(expected)
        assert list(result.outputs) == list(expected.outputs)
        for output_name, expected_output in expected.outputs.items() if len(expected) else ():
            assert_results_close(result.outputs[output_name], expected_output)
        assert (result.picks.tolist(), list(result.id)) == (expected.picks.tolist(), list(expected.id))
        assert result.summary.get("ood_auroc") == expected.summary.get("ood_auroc")
        torch.testing.assert_close(
            (result.tables, result.gallery), (expected.tables, expected.gallery), atol=1e-4, rtol=0
        )


def test_data_that_lightning_does_not_shard(ranks):
    shared_results = ranks[0][0]
    assert_results_close(shared_results["unsharded"]["val"], estimate(make_mlp()))
    for result in shared_results["own data"].values():
        assert not result.info.indexed
        assert result.target.tolist() == make_dataset().tensors[1].tolist()


def test_the_pool_is_sharded(ranks):
    first, second = (local["loads"] for local in ranks[1])
    compared = len(set(first) & set(second))  # a few samples tell that the ranks hold one dataset
    assert compared <= 4
    first, second = first[compared:], second[compared:]
    assert sorted(first + second) == list(range(21))
    assert abs(len(first) - len(second)) <= 4


def test_a_failure_on_one_rank_skips_the_set_on_both(ranks):
    for local in ranks[1]:
        assert local["failing"] == [(True, True), (False, True), (False, True), (True, True)]


def test_the_reference_is_shared_and_saved(ranks):
    shared_results = ranks[0][0]
    for case in ("reference", "reference, stream"):
        assert all("error_prob" in result.columns for result in shared_results[case].values())
    results = shared_results["checkpoint"]
    torch.testing.assert_close(results["predict"].novelty, results["new"].novelty, atol=1e-4, rtol=0)


def test_a_fault_in_the_reference_on_one_rank_leaves_the_other_scores(ranks):
    for result in ranks[0][0]["embedding faults"].values():
        assert len(result.bald) == 81
        assert ["TypeError" in sentence for sentence in result.info.absent_scores] == [True, True]


def test_picks_from_each_rank_s_own_pool_are_numbered_as_its_result(ranks):
    result = ranks[0][0]["own pool"]["pool"]
    assert result.index.tolist() == list(range(21))
    assert len(set(result.picks.tolist()) & set(range(21))) == 10


@pytest.mark.parametrize("name", ["sharded stream", "replicated stream", "private dataset"])
def test_unreadable_samples_keep_their_numbers(name, ranks):
    result = ranks[0][0]["unreadable"][name]
    assert result.index.tolist() == result.id.tolist() == [index for index in range(21) if index not in UNREADABLE]
    assert result.info.unreadable == UNREADABLE
    assert len(set(result.picks.tolist()) & set(result.index.tolist())) == 10


@pytest.mark.parametrize("case", ["segmentation pool", "own images"])
def test_the_gallery_shows_the_picks_of_both_ranks(case, ranks):
    result = ranks[0][0][case]["pool"]
    images = IMAGES[result.picks] - IMAGES[result.picks].amin((1, 2, 3), keepdim=True)
    expected = 255 * images / images.amax((1, 2, 3), keepdim=True)
    torch.testing.assert_close(result.gallery["image"][:, :1].float(), expected, atol=0.51, rtol=0)
    torch.testing.assert_close(result.gallery["epistemic"].mean((1, 2)), result.bald[result.picks])


def test_labels_that_one_rank_took_reach_both(ranks):
    for local in ranks[1]:
        assert local["labelled"] == ([2, *range(10, 19)], list(range(9)))


def test_adaptive_picks_have_all_passes(ranks):
    result = ranks[0][0]["adaptive"]["pool"]
    assert len(result) == 400
    assert result.summary["passes"] < 15
    torch.testing.assert_close(
        result.bald[result.picks], estimate(make_mlp(), make_dataset(400), 90).bald[result.picks]
    )


def test_fit_is_unharmed_logs_alike_and_exports_once(ranks):
    for local in ranks[1]:
        (trained, results, logged), (plain, *_) = local["scored"], local["plain"]
        torch.testing.assert_close(trained, plain, rtol=0, atol=0)
        assert "`cross_entropy`" in results["val"].info.watched
        for key, value in results["val"].summary.items():
            assert float(logged[f"mcdu/val/{key}"]) == pytest.approx(value)
        directories = sorted((ranks[2] / "fit/val").iterdir())
        assert [directory.name for directory in directories] == ["epoch=0-step=2", "epoch=1-step=4"]
        assert load_result(directories[-1]) == results["val"]


def test_refusals_come_on_both_ranks(ranks):
    for local in ranks[1]:
        assert "allow_zero_length" in local["refusals"][0]
        assert "needs one dataset" in local["refusals"][1]
        assert "depends on a collective call" in local["refusals"][2]


def test_ddp_spawn(monkeypatch):
    for name in ("MASTER_PORT", "CUDA_MODULE_LOADING"):  # which the launcher sets
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    strategy = DDPStrategy(start_method="spawn", timeout=TIMEOUT)
    run = fit(model := Classifier(), make_callback(pool=ActivePool(make_dataset(), [2])), strategy=strategy, devices=2)
    [directory] = Path("mcdu/val").iterdir()
    assert_results_close(load_result(directory), estimate(model))
    assert run.callback_metrics["mcdu/pool/num_samples"] == 20
