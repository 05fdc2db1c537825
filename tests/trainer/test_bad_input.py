"""Errors come early and name the remedy. Warnings come once."""

import lightning as L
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
    noop_step,
)
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import sample_passes

X, Y = make_dataset().tensors


@pytest.mark.parametrize(
    "settings",
    [
        {"num_passes": 0},
        {"temperature": 0},
        {"head": "softmax"},
        {"task": "ranking"},
        {"top_k": -1},
        {"num_picks": 1.5},
        {"acquisition": "best"},
        {"acquisition": "entropy", "task": "regression"},
        {"adaptive": True, "acquisition": "batch_bald"},
        {"max_samples": 0},
        {"add_dropout": 1.0},
        {"masks": "own"},
        {"masks": "native", "acquisition": "batch_bald"},
        {"preview_fn": "text"},
        {"batch_size": 0},
        {"layers": []},
        {"forward_fn": "forward"},
        {"every_n_epochs": 0},
        {"name": "a/b"},
        {"pool": iter([X])},
        {"pool": "pool.csv"},
        {"probes": [X]},
        {"probes": {"../up": X}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_bad_arguments_raise_at_construction(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        make_callback(**settings)


class NoForward(Classifier):
    forward = L.LightningModule.forward


class Pair(nn.Module):
    def forward(self, x):
        return x, x


CASES = {
    "no forward": (NoForward, None, {}, "no `forward`.*forward_fn"),
    "three tensors": (Classifier, TensorDataset(X, X, Y), {}, "3 items.*forward_fn"),
    "other keys": (
        Classifier,
        SampleDataset(shape=lambda x, y, index: {"a": x, "b": x}),
        {},
        r"\['a', 'b'\].*forward_fn",
    ),
    "failing call": (Classifier, TensorDataset(X[:, :2], Y), {}, "RuntimeError.*forward_fn"),
    "tuple output": (lambda: Classifier(make_mlp(3, Pair())), None, {}, "got a tuple.*forward_fn"),
    "more rows": (lambda: Classifier(make_mlp(3, nn.Flatten(0, 1))), None, {}, "one row for each"),
    "label range": (Classifier, TensorDataset(X, Y + 1), {}, "from 0 to 2"),
    "tokens": (Classifier, TensorDataset(X[:, None].expand(-1, 5, -1), Y), {}, "`task`"),
    "real targets": (lambda: Classifier(make_mlp(1)), TensorDataset(X, X[:, 0]), {}, "`task`"),
    "wrong head": (Classifier, None, {"head": "probs"}, "contradict head"),
    "class names": (Classifier, None, {"class_names": ["a"]}, "class_names"),
    "layers": (Classifier, None, {"layers": "missing"}, "missing"),
    "ids": (Classifier, None, {"id_fn": lambda batch: "one"}, "id_fn"),
    "pool": (Classifier, None, {"pool": [{"a": "text"}] * 3}, "set 'pool'.*forward_fn"),
    "probe": (Classifier, None, {"probes": {"ood": TensorDataset(X, Y + 5)}}, "set 'ood'.*from 0 to 2"),
    "layout": (Classifier, None, {"pool": X[:3], "forward_fn": lambda m, b: m(b[0])}, "2 classes here, but 3"),
    "forward_fn of a batch": (Classifier, None, {"forward_fn": lambda batch: batch}, r"forward_fn\(model, batch\)"),
    "forward_fn on a pool": (
        Classifier,
        None,
        {"pool": TensorDataset(X), "forward_fn": lambda model, batch: model(batch[-2])},
        "set 'pool': `forward_fn` failed.*1 items.*IndexError",
    ),
    "id_fn on a pool": (
        Classifier,
        None,
        {"pool": TensorDataset(X), "id_fn": lambda b: b[1]},
        "'pool': `id_fn` failed",
    ),
    "target_fn": (
        Classifier,
        SampleDataset(shape=lambda x, y, index: {"x": x, "class": y}),
        {"target_fn": lambda batch: batch["kind"]},
        r"`target_fn` failed.*\['x', 'class'\].*KeyError: 'kind'",
    ),
    "rule": (Classifier, None, {"pool": X, "acquisition": lambda result: result.bald[1:]}, "one priority"),
    "adaptive stream": (Classifier, None, {"pool": Stream(X), "adaptive": True}, "not a stream"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_sanity_check_raises(case):
    make_model, data, settings, message = CASES[case]
    model, run = make_model(), make_trainer(make_callback(**settings))
    model.step, model.training_step = noop_step, lambda batch: pytest.fail("trained") if model.training else None
    with pytest.raises(ValueError, match=message):
        run.fit(model, make_loader(), make_loader(data))
    assert run.global_step == 0


@pytest.mark.parametrize("sanity_steps", [2, 0])
def test_after_an_error_the_model_can_be_trained_with_its_dropout(sanity_steps):
    model = Classifier()
    model.net[0].eval()
    flags = [module.training for module in model.modules()]
    with pytest.raises(ValueError, match="contradict head"):
        fit(model, make_callback(head="probs"), num_sanity_val_steps=sanity_steps)
    assert [module.training for module in model.modules()] == flags


def test_the_model_s_own_error_names_the_set():
    with pytest.raises((RuntimeError, ValueError), match=r"In the set 'narrow'.*shapes"):
        fit(Classifier(), make_callback(probes={"narrow": X[:, :2]}))


def test_a_bad_label_in_a_later_batch_raises():
    with pytest.raises(ValueError, match="from 0 to 2"):
        estimate(make_mlp(), TensorDataset(X, torch.cat([Y[:-1], torch.tensor([3])])), batch_size=4)


def test_the_sanity_check_publishes_nothing(tmp_path):
    callback = make_callback(pool=X)
    recorded = []
    recorder = lambda run, _: recorded.extend([*callback.results, *run.callback_metrics, *tmp_path.iterdir()])  # noqa: E731
    fit(Classifier(), callback, L.pytorch.callbacks.LambdaCallback(on_train_start=recorder))
    assert recorded == []
    assert set(callback.results) == {"val", "pool"}


@pytest.mark.parametrize(
    ("message", "net", "data", "settings"),
    [
        ("no stochastic layers", nn.Linear(4, 3), None, {"pool": X}),
        (r"no target.*\['x', 'class'\]", None, SampleDataset(shape=lambda x, y, index: {"x": x, "class": y}), {}),
        ("no pool", None, None, {"acquisition": "entropy"}),
    ],
)
def test_warnings_come_once(message, net, data, settings):
    with pytest.warns(UserWarning, match=message) as caught:
        fit(Classifier(net, noop_step), make_callback(**settings), val=make_loader(data), max_epochs=2)
    assert sum("MC dropout" in str(each.message) for each in caught) == 1


def test_without_dropout_there_is_no_bald_or_queue_but_a_pool_gets_picks():
    with pytest.warns(UserWarning, match="no stochastic layers"):
        run = fit(Classifier(nn.Linear(4, 3)), callback := make_callback(pool=X, probes={"ood": X}))
    assert "mcdu/val/accuracy" in run.callback_metrics
    assert not [key for key in run.callback_metrics if "bald" in key or "/ood_" in key]
    assert not any(len(result.queue) for result in callback.results.values())
    assert [len(callback.results[name].picks) for name in ("val", "ood", "pool")] == [0, 0, 10]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate(make_mlp, X), "`model`"),
        (lambda: estimate(make_mlp(), (X, Y)), "TensorDataset"),
        (lambda: estimate(make_mlp(), {"x": X}), r"\[batch\]"),
        (lambda: estimate(make_mlp(), list(X)), "list was read as batches.*`DataLoader`"),
        (lambda: estimate(make_mlp(), 3), "got a int"),
        (lambda: estimate(make_mlp(), X, acquisition="epig"), "`validation`"),
        (lambda: estimate(make_mlp(), X, acquisition="epig", validation=X[:0]), "it is empty"),
        (lambda: sample_passes(make_mlp(), X[:0]), "at least one sample"),
        (lambda: make_callback(probes={"val": X}), "name of another set"),
        (
            lambda: fit(Classifier(), make_callback(probes={"val_1": X}), val=[make_loader(), make_loader()]),
            "name of a validation",
        ),
    ],
)
def test_bad_calls_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
