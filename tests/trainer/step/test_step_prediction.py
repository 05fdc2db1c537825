"""The prediction and the target are those that the step hands to its loss or metric."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torchmetrics
from tiny_runs import (
    Classifier,
    SampleDataset,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    validate,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_mcdu import MCDropoutError

X, Y = make_dataset().tensors


def make_module(step, net=None):
    module = Classifier(net, step)
    module.head, module.teacher = call_seeded(lambda: nn.Linear(3, 3)), make_mlp(seed=1)
    module.norm, module.scale = nn.BatchNorm1d(4), nn.Parameter(torch.tensor(0.3))
    module.norm.running_mean += 2
    module.register_buffer("prototypes", call_seeded(lambda: torch.randn(3, 3)))
    module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    module.both = torchmetrics.MetricCollection(
        [module.accuracy.clone(), torchmetrics.F1Score("multiclass", num_classes=3)]
    )
    module.unregistered = {"val": module.accuracy.clone()}
    return module


def swapped_weights(m, x):
    own, m.net[2].weight.data = m.net[2].weight.data, -m.net[2].weight.data
    output = m(x)
    m.net[2].weight.data = own
    return output


def edited_through_a_view(m, x):
    output = m(x)
    output[:, 0].mul_(3)
    return output


def filled_window_by_window(m, x):
    output = torch.zeros(len(x), 3)
    for scale, columns in ((1, slice(2)), (2, slice(1, 3))):
        output[:, columns].add_(m(scale * x)[:, columns])
    return output


PREDICTIONS = {
    "forward": lambda m, x: m(x),
    "forward, called by name": lambda m, x: m.forward(x),
    "a submodule": lambda m, x: m.teacher(x),
    "normalised": lambda m, x: m((x - 1) / 2),
    "normalised in place": lambda m, x: m(x.div_(2)),
    "an input norm": lambda m, x: m(m.norm(x)),
    "a head": lambda m, x: m.head(m(x).relu()),
    "prototypes": lambda m, x: F.normalize(m(x)) @ m.prototypes,
    "a learnt temperature": lambda m, x: m(x) / m.scale,
    "a temperature in place": lambda m, x: m(x).div_(0.2),
    "edited through a view": edited_through_a_view,
    "two views": lambda m, x: m(x) + m(-x),
    "swapped weights": swapped_weights,
    "filled window by window": filled_window_by_window,
}


@pytest.mark.parametrize("case", PREDICTIONS)
def test_the_input_of_the_loss_is_scored_in_every_set(case):
    predict = PREDICTIONS[case]
    model = make_module(lambda m, b: F.cross_entropy(predict(m, b[0]), b[1], reduction="sum"))
    results = validate(model, pool=X, probes={"labelled": make_dataset()})
    expected = estimate(model.eval(), forward_fn=lambda m, b: predict(m, b[0]))
    assert results["val"].summary["dropout_off_nll"] == pytest.approx(sum(model.losses) / 21, rel=1e-4)
    assert results["val"].info.watched == "the input of `cross_entropy` in `validation_step`"
    assert_results_close(results["val"], expected)
    assert_results_close(results["labelled"], expected)
    torch.testing.assert_close(results["pool"].bald, expected.bald)


class SmoothedLoss(nn.Module):
    def forward(self, logits, labels):
        return -(logits.log_softmax(1) * (0.9 * F.one_hot(labels, 3) + 0.1 / 3)).sum()


CRITERIA = {
    "cross_entropy": lambda m, z, y: nn.CrossEntropyLoss()(input=z, target=y),
    "cross_entropy of one-hot rows": lambda m, z, y: F.cross_entropy(z, torch.zeros_like(z).scatter_(1, y[:, None], 1)),
    "nll_loss": lambda m, z, y: F.nll_loss(z.log_softmax(1), y),
    "SmoothedLoss": lambda m, z, y: SmoothedLoss()(z, y),
    "MulticlassAccuracy": lambda m, z, y: m.accuracy(z.softmax(1), y),
    "MulticlassAccuracy by keyword": lambda m, z, y: m.accuracy.update(target=y, preds=z),
    "MulticlassAccuracy of an argmax": lambda m, z, y: m.accuracy.update(z.argmax(1), y),
    "MulticlassAccuracy in a collection": lambda m, z, y: m.both.update(z, y),
    "MulticlassAccuracy in a dict": lambda m, z, y: m.unregistered["val"](z, y),
    "argmax": lambda m, z, y: (z.argmax(dim=-1) == y).float().mean(),
    "cross_entropy after a metric": lambda m, z, y: m.accuracy(z.softmax(1), y) + F.cross_entropy(z, y),
}


@pytest.mark.filterwarnings("error:MC dropout")
@pytest.mark.parametrize("case", CRITERIA)
def test_each_kind_of_loss_and_metric(case):
    model = make_module(lambda m, b: CRITERIA[case](m, m(b[0] / 2), b[1]))
    result = validate(model)["val"]
    expected = f"the input of `{case.split()[0]}` in `validation_step`"
    if case.startswith(("MulticlassAccuracy", "argmax")):
        expected = "the prediction of the loss of `training_step`, in `validation_step`"
    assert result.info.watched == expected
    assert_results_close(result, estimate(model, TensorDataset(X / 2, Y)), 1e-4)


@pytest.mark.parametrize("case", ["forward", "a submodule", "normalised", "two views", "prototypes"])
def test_the_step_does_not_run_again_for_the_passes_or_a_pool(case):
    calls = []
    validate(make_module(lambda m, b: calls.append(1) or F.cross_entropy(PREDICTIONS[case](m, b[0]), b[1])), pool=X)
    assert len(calls) == 3


def test_a_step_that_changes_its_way_between_batches():
    def predict(m, x):
        return m(x / 2) if (x[:, 0] == X[-1, 0]).any() else m(x)

    model = Classifier(step=lambda m, b: F.cross_entropy(predict(m, b[0]), b[1]))
    result = validate(model, make_loader(batch_size=1))["val"]
    torch.testing.assert_close(result.dropout_off_confidence[-1], make_mlp().eval()(X[-1] / 2).softmax(0).max())
    assert result.confidence[-1] < estimate(make_mlp()).confidence[-1] - 0.01
    torch.testing.assert_close(result.bald[:-1], estimate(make_mlp()).bald[:-1])


def test_preprocessing_that_is_the_identity_at_first():
    class Fitted(Classifier):
        def on_train_start(self):
            self.mean += 2

    model = Fitted(step=lambda m, b: F.cross_entropy(m(b[0] - m.mean), b[1]))
    model.register_buffer("mean", torch.zeros(4))
    fit(model, callback := make_callback())
    assert_results_close(callback.results["val"], estimate(model, TensorDataset(X - 2, Y)))


def test_a_compiled_model_is_not_compiled_again():
    def run(*callbacks):
        torch.compiler.reset()
        graphs = []
        net = torch.compile(make_mlp(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        make_trainer(*callbacks).validate(
            Classifier(net, lambda m, b: F.cross_entropy(m(b[0] / 2), b[1])), make_loader(), verbose=False
        )
        return len(graphs)

    callback = make_callback()
    assert run(callback) == run()
    assert_results_close(callback.results["val"], estimate(make_mlp(), TensorDataset(X / 2, Y)))


@dataclass
class Fields:
    species: torch.Tensor
    features: torch.Tensor


Pair = namedtuple("Pair", ["species", "features"])


@pytest.mark.parametrize("kind", [Fields, Pair, SimpleNamespace])
def test_any_batch(kind):
    def collate(rows):
        x, y = default_collate(rows)
        return kind(species=y + 1, features=x)

    model = Classifier(step=lambda m, b: F.cross_entropy(m(b.features), b.species - 1))
    results = validate(
        model,
        make_loader(SampleDataset(), collate_fn=collate),
        pool=SampleDataset(),
        probes={"bare": X, "labelled": SampleDataset()},
    )
    for name in ("val", "labelled"):
        assert_results_close(results[name], estimate(make_mlp()))
    for name in ("pool", "bare"):
        torch.testing.assert_close(results[name].bald, results["val"].bald)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("step", [None, lambda m, b: F.cross_entropy((m(b[0]) * 1).as_subclass(torch.Tensor), b[1])])
def test_a_tensor_subclass_stays_out_of_the_result(step):
    result = validate(
        Classifier(step=step), make_loader(TensorDataset(X.as_subclass(Subclass), Y.as_subclass(Subclass)))
    )["val"]
    assert {type(column) for column in (*result.columns.values(), result.queue, result.id)} == {torch.Tensor}
    assert_results_close(result, estimate(make_mlp()))


@pytest.mark.parametrize("batching", [{"batch_size": None}, {"batch_size": 1, "collate_fn": lambda one: one[0]}])
def test_the_evaluated_nodes_of_one_graph_are_the_samples(batching):
    def step(m, graph):
        return F.cross_entropy(m(graph["x"] + graph["x"].roll(1, 0))[graph["val"]], graph["y"][graph["val"]])

    graph = {"x": X, "y": Y, "val": torch.arange(21) % 3 == 1}
    result = validate(model := Classifier(step=step), DataLoader([graph], **batching))["val"]
    assert result.index.tolist() == list(range(1, 21, 3))
    assert result.target.equal(Y[1::3])
    assert result.summary["dropout_off_nll"] == pytest.approx(model.losses[0], rel=1e-4)


def test_a_prediction_that_needs_the_labels_serves_no_pool():
    model = Classifier(step=lambda m, b: F.cross_entropy(m(b[0] + b[1][:, None]), b[1]))
    with pytest.warns(UserWarning, match="depends on the labels"):
        validate(model)
    with pytest.raises(MCDropoutError, match=r"depends on the labels.*forward_fn"):
        (run := make_trainer(make_callback(pool=X))).fit(model, make_loader(), make_loader())
    assert run.global_step == 0


def test_a_metric_without_the_margin_is_preferred_to_a_loss_with_it():
    def step(m, b):
        logits = m(b[0])
        return F.cross_entropy(logits - F.one_hot(b[1], 3), b[1]) + m.accuracy(logits, b[1])

    assert_results_close(validate(make_module(step), pool=X)["val"], estimate(make_mlp()))


@pytest.mark.parametrize(
    "shape", [lambda x, y, at: (x, y + 50), lambda x, y, at: (x, "unknown"), lambda x, y, at: {"x": x}]
)
def test_a_pool_s_labels_are_not_read(shape):
    def step(m, b):
        assert b[1].max() < 3
        return F.cross_entropy(m(b[0] / 2).type_as(b[0])[b[1] >= 0], b[1][b[1] >= 0])

    result = validate(Classifier(step=step), pool=make_loader(SampleDataset(shape=shape)))["pool"]
    torch.testing.assert_close(result.bald, estimate(make_mlp(), X / 2).bald)
    assert result.target is None


BY_HAND = {
    "stores its output": lambda m, b: m(b[0]).softmax(1),
    "gathers": lambda m, b: -m(b[0]).log_softmax(1).gather(1, b[1][:, None]).mean(),
    "indexes": lambda m, b: -m.net(b[0]).log_softmax(1)[torch.arange(len(b[1])), b[1]].mean(),
    "calls a function": lambda m, b: torchmetrics.functional.accuracy(m(b[0]), b[1], "multiclass", num_classes=3),
}


@pytest.mark.parametrize("case", BY_HAND)
def test_a_step_without_a_loss_function_is_scored(case):
    assert_results_close(validate(Classifier(step=BY_HAND[case]))["val"], estimate(make_mlp()))


@pytest.mark.parametrize("case", ["normalised", "a head", "a learnt temperature", "two views", "swapped weights"])
def test_a_hand_written_loss_gives_the_prediction_that_it_evaluates(case):
    model = make_module(lambda m, b: PREDICTIONS[case](m, b[0]).log_softmax(1).gather(1, b[1][:, None]))
    result = validate(model)["val"]
    assert result.info.watched == "the input of a hand-written loss in `validation_step`"
    assert_results_close(result, estimate(model.eval(), forward_fn=lambda m, b: PREDICTIONS[case](m, b[0])))


@pytest.mark.parametrize("case", ["normalised", "two views", "swapped weights"])
def test_a_step_that_only_returns_outputs_keeps_its_own_inputs_and_weights(case):
    model = make_module(lambda m, b: PREDICTIONS[case](m, b[0]))
    model.validation_step = lambda batch, batch_idx: model.step(model, batch)
    result = validate(model)["val"]
    expected = estimate(model.eval(), forward_fn=lambda m, b: PREDICTIONS[case](m, b[0]))
    torch.testing.assert_close(result.bald, expected.bald)


def test_once_training_runs_a_step_without_a_prediction_is_skipped():
    model = Classifier(step=lambda m, b: m.net[0](b[0]) if m.current_epoch else m(b[0]))
    with pytest.warns(UserWarning, match="skipped the set 'val'.*forward_fn"):
        run = fit(model, callback := make_callback(), max_epochs=2)
    assert callback.results["val"].info.epoch == 0
    assert "mcdu/val/bald" not in run.callback_metrics


class Doubling(nn.Module):
    def forward(self, x):
        return x if self.training else 2 * x


def test_the_passes_start_from_the_flags_of_validation():
    class Hooked(Classifier):
        def on_validation_start(self):
            self.net[0].train()

    result = validate(Hooked(nn.Sequential(Doubling(), make_mlp())), pool=X)
    expected = estimate(nn.Sequential(nn.Identity(), make_mlp()))
    assert_results_close(result["val"], expected)
    torch.testing.assert_close(result["pool"].bald, expected.bald)


def test_flags_are_read_once_the_model_is_configured():
    class Late(Classifier):
        def configure_model(self):
            self.net = nn.Sequential(make_mlp(4).eval(), make_mlp())

    assert [site.module for site in validate(Late())["val"].info.sites] == ["net.1.1"]


def test_without_validation_a_step_that_augments_is_refused():
    class Augmenting(Classifier):
        validation_step = L.LightningModule.validation_step

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0] + torch.randn(4)), batch[1])

    with pytest.raises(MCDropoutError, match=r"augments.*forward_fn"):
        fit(Augmenting(), make_callback(pool=X), val=())
