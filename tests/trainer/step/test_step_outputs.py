"""Several outputs, predicted variances, margins, and what a step's own loss cannot tell."""

from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
import transformers
from tiny_runs import (
    Classifier,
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
from torch.distributions import Laplace, Normal
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError
from lightning_mcdu.trainer.step.graph import StepGraph

X, Y = make_dataset().tensors
VALUES = X[:, :1] + 1

pytestmark = pytest.mark.filterwarnings("ignore:MC dropout scores . outputs")


class StepModule(Classifier):
    """Trains with `loss(module, *batch)`. It validates with `evaluate`, by default the same."""

    def __init__(self, loss, evaluate=None, net=None, **submodules):
        super().__init__(net, lambda module, batch: (evaluate or loss)(module, *batch))
        self.loss = loss
        for name, submodule in submodules.items():
            self.add_module(name, submodule)

    def training_step(self, batch):
        return self.loss(self, *batch)


def compute_cross_entropy(module, x, y):
    return F.cross_entropy(module(x), y)


def make_two_task_module():
    def compute_loss(module, x, y, values):
        return F.mse_loss(module.price(x), values) + compute_cross_entropy(module, x, y)

    return StepModule(compute_loss, price=make_mlp(1, seed=1))


def test_each_output_is_scored_and_logged():
    module, callback = make_two_task_module(), make_callback(pool=X)
    [logged] = make_trainer(callback).validate(module, make_loader(TensorDataset(X, Y, VALUES)), verbose=False)
    outputs = callback.results["val"].outputs
    assert list(outputs) == list(callback.results["pool"].outputs) == ["net", "price"]
    torch.testing.assert_close(outputs["net"].bald, estimate(make_mlp()).bald)
    expected_rmse = F.mse_loss(module.eval().price(X), VALUES).sqrt().item()
    assert logged["mcdu/val/price/dropout_off_rmse"] == pytest.approx(expected_rmse)


@pytest.mark.parametrize("task", ["regression", {"price": "regression"}])
def test_task_selects_the_primary_output(task):
    result = validate(make_two_task_module(), make_loader(TensorDataset(X, Y, VALUES)), task=task)["val"]
    assert [(name, each.info.task) for name, each in result.outputs.items()] == [
        ("price", "regression"),
        ("net", "multiclass"),
    ]


def test_task_with_an_unknown_output_name_lists_the_names():
    with pytest.raises(MCDropoutError, match=r"\['cost'\].*\['net', 'price'\]"):
        validate(make_two_task_module(), make_loader(TensorDataset(X, Y, VALUES)), task={"cost": "regression"})


@pytest.mark.parametrize("case", ["lower weight", "frozen", "no accuracy"])
def test_the_primary_output_is_the_trained_main_one(case):
    def compute_loss(module, x, y):
        other_loss = F.cross_entropy(module.other(x), y)
        logits = module(x)
        if case == "no accuracy":
            module.log("accuracy", (logits.argmax(1) == y).float().mean())
        return (0.4 if case == "lower weight" else 1) * other_loss + F.cross_entropy(logits, y)

    module = StepModule(compute_loss, other=make_mlp(seed=1).requires_grad_(case != "frozen"))
    assert list(validate(module)["val"].outputs) == ["net", "other"]


def compute_inline_nll(output, y):
    return (output[:, 1:] + (y - output[:, :1]).square() * (-output[:, 1:]).exp()).mean()


# A loss of the output `[samples, 2]`, and the variance that it implies for the second column.
LIKELIHOODS = {
    "log-variance": (compute_inline_nll, torch.exp),
    "inverse deviation": (
        lambda z, y: (((y - z[:, :1]) * z[:, 1:].abs()).square() / 2 - z[:, 1:].abs().log()).mean(),
        lambda s: s**-2,
    ),
    "two means": (
        lambda z, y: z[:, 1].mean() + ((y - z[:, :1]) / z[:, 1:].exp()).square().mean() / 2,
        lambda s: (2 * s).exp(),
    ),
    "Normal": (lambda z, y: -Normal(z[:, :1], F.softplus(z[:, 1:])).log_prob(y).sum(), lambda s: F.softplus(s) ** 2),
    "Laplace": (lambda z, y: -Laplace(z[:, :1], z[:, 1:].exp()).log_prob(y).mean(), lambda s: 2 * (2 * s).exp()),
    "gaussian_nll_loss": (lambda z, y: F.gaussian_nll_loss(z[:, 0], y[:, 0], z[:, 1].exp()), torch.exp),
}


@pytest.mark.parametrize("validates_with_error", [False, True])
@pytest.mark.parametrize("case", LIKELIHOODS)
def test_a_predicted_variance_is_kept(case, validates_with_error):
    likelihood, convert = LIKELIHOODS[case]
    evaluate = (lambda m, x, y: F.l1_loss(m(x)[:, :1], y)) if validates_with_error else None
    module = StepModule(lambda m, x, y: likelihood(m(x), y), evaluate, make_mlp(2))
    module.net[1].p = 1e-9
    for result in validate(module, make_loader(TensorDataset(X, VALUES)), pool=X).values():
        torch.testing.assert_close(result.aleatoric_variance, convert(module.eval()(X)[:, 1]), rtol=1e-4, atol=1e-5)


class AngularMargin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(call_seeded(lambda: torch.randn(3, 8)))

    def compute_cosines(self, embeddings):
        return F.linear(F.normalize(embeddings), F.normalize(self.weight))

    def forward(self, embeddings, labels):
        cosines = self.compute_cosines(embeddings)
        return 8 * torch.where(F.one_hot(labels, 3).bool(), (cosines.acos() + 0.5).cos(), cosines)


class MarginModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.margin = make_mlp(8), AngularMargin()

    def forward(self, x, labels):
        return self.margin(self.body(x), labels)


def compute_cosine_accuracy(module, x, y):
    return (module.net.margin.compute_cosines(module.net.body(x)).argmax(1) == y).float().mean()


@pytest.mark.parametrize("evaluate", [None, compute_cosine_accuracy])
def test_a_margin_head_keeps_its_scale_and_loses_its_margin(evaluate):
    module = StepModule(lambda m, x, y: F.cross_entropy(m.net(x, y), y), evaluate, MarginModel())
    results = validate(module, pool=X)
    expected = estimate(module, forward_fn=lambda m, b: 8 * m.net.margin.compute_cosines(m.net.body(b[0])))
    assert_results_close(results["val"], expected, 1e-4)
    torch.testing.assert_close(results["pool"].bald, expected.bald)


def test_random_draws_of_the_step_keep_their_values_in_all_passes():
    def compute_denoising_loss(module, x, _):
        noise = torch.randn_like(x)
        return F.mse_loss(module(x + noise), noise)

    module = StepModule(compute_denoising_loss, net=make_mlp(4))
    module.net[1].p = 1e-9
    summary = validate(module)["val"].summary
    assert summary["epistemic_variance"] < 1e-9
    assert summary["rmse"] ** 2 == pytest.approx(np.average(module.losses, weights=[8, 8, 5]), rel=1e-4)


def test_a_loop_of_passes_in_the_step_counts_as_one_pass():
    def evaluate(module, x, y):
        module.net[1].train()
        probs = torch.stack([module(x).softmax(1) for _ in range(10)]).mean(0)
        module.net[1].eval()
        return F.nll_loss(probs.log(), y)

    assert_results_close(validate(StepModule(compute_cross_entropy, evaluate))["val"], estimate(make_mlp()), 1e-4)


@pytest.mark.parametrize("dropout", [F.dropout, torch.dropout, partial(F.dropout, inplace=True)])
def test_functional_dropout_in_the_step_is_switched_on(dropout):
    def compute_loss(module, x, y):
        return F.cross_entropy(module.net[2](dropout(module.net[0](x), 0.4, module.training)), y)

    bald = validate(StepModule(compute_loss), num_passes=200)["val"].bald
    torch.testing.assert_close(bald.mean(), estimate(make_mlp(), num_passes=200).bald.mean(), rtol=0.15, atol=0)


def test_a_skip_connection_around_a_dropout_module_gets_no_noise():
    def compute_loss(module, x, y):
        hidden = module.net[0](x)
        dropped = module.net[1](hidden)
        return F.cross_entropy(module.net[2](hidden) + 0 * module.net[2](dropped), y)

    assert validate(StepModule(compute_loss))["val"].summary.get("bald", 0) < 1e-6


def test_two_logits_are_scored_where_a_metric_gets_one():
    module = StepModule(compute_cross_entropy, lambda m, x, y: m.auroc.update(m(x)[:, 1], y), make_mlp(2))
    module.auroc, data = torchmetrics.classification.BinaryAUROC(), TensorDataset(X, (Y > 0).long())
    assert_results_close(validate(module, make_loader(data))["val"], estimate(make_mlp(2), data))


def test_labels_that_training_mixes_are_not_used_for_a_step_that_only_collects():
    def compute_mixup_loss(module, x, y):
        order = torch.randperm(len(x))
        target = 0.3 * F.one_hot(y, 3) + 0.7 * F.one_hot(y[order], 3)
        return F.cross_entropy(module(0.3 * x + 0.7 * x[order]), target)

    with pytest.warns(UserWarning, match="no target"):
        result = validate(StepModule(compute_mixup_loss, lambda m, x, y: m(x)))["val"]
    assert result.target is None
    torch.testing.assert_close(result.bald, estimate(make_mlp()).bald)


def test_q_values_are_a_regression():
    module = StepModule(lambda m, x, action, reward: F.mse_loss(m(x).gather(1, action[:, None]), reward))
    assert validate(module, make_loader(TensorDataset(X, Y, VALUES)))["val"].info.task == "regression"


PREDICT_STEPS = {
    "array": lambda m, x: m(x).softmax(1).numpy(),
    "list": lambda m, x: m(x).argmax(1).tolist(),
    "percentages": lambda m, x: 100 * m(x).softmax(1),
    "with embeddings": lambda m, x: {"embedding": (hidden := m.net[:2](x)), "logits": m.net[2](hidden)},
    "a result of passes": lambda m, x: torch.stack([m.train()(x) for _ in range(3)]).std(0),
}


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("case", PREDICT_STEPS)
def test_predict_scores_the_prediction_of_the_loss_whatever_it_returns(case, is_fitted):
    class Predictor(Classifier):
        def predict_step(self, batch):
            return PREDICT_STEPS[case](self, batch)

    module, callback = Predictor(), make_callback()
    (fit(module, callback) if is_fitted else make_trainer(callback)).predict(module, make_loader(X))
    torch.testing.assert_close(callback.results["predict"].bald, estimate(module.eval(), X).bald)


def test_tokens_that_validation_never_labels_do_not_count_in_a_pool():
    words = call_seeded(lambda: torch.randint(2, 9, (16, 4)))
    tokens = F.pad(words, (1, 0), value=1)
    data = TensorDataset(tokens, F.pad(words % 3, (1, 0), value=-100))
    net = call_seeded(lambda: nn.Sequential(nn.Embedding(9, 4), make_mlp()))
    module = StepModule(lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y), net=net)
    results = validate(module, DataLoader(data, 8), pool=tokens)
    torch.testing.assert_close(results["pool"].bald, results["val"].bald)


def test_an_attribute_that_the_step_sets_around_its_call_holds_in_the_passes():
    class Scale(nn.Module):
        factor = 1.0

        def forward(self, x):
            return self.factor * x

    def evaluate(module, x, y):
        module.net[3].factor = 3.0
        logits = module(x)
        module.net[3].factor = 1.0
        return F.cross_entropy(logits, y)

    results = validate(StepModule(compute_cross_entropy, evaluate, make_mlp(3, Scale())), pool=X)
    for result in results.values():
        torch.testing.assert_close(result.bald, estimate(make_mlp(), temperature=1 / 3).bald)


def make_language_model():
    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    return call_seeded(lambda: transformers.GPT2LMHeadModel(config))


def test_decoding_in_the_step_is_unchanged_and_not_recorded(monkeypatch):
    def evaluate(module, batch):
        texts.append(module.net.generate(**batch, max_new_tokens=20, do_sample=False, pad_token_id=0))
        return module.net(**batch, labels=batch["input_ids"]).loss

    def count_calls(graph, *args, **kwargs):
        call_counts.append(sum(node.calls_module and node.caller is None for node in graph.nodes))
        return release_data(graph, *args, **kwargs)

    texts, call_counts, release_data = [], [], StepGraph.release_data
    monkeypatch.setattr(StepGraph, "release_data", count_calls)
    tokens = call_seeded(lambda: torch.randint(1, 12, (6, 5)))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    module = Classifier(make_language_model(), evaluate)
    make_trainer().validate(module, DataLoader(rows, 3), verbose=False)
    validate(module, DataLoader(rows, 3))
    assert torch.cat(texts[:2]).equal(torch.cat(texts[2:]))
    results = validate(module, DataLoader(rows, 3), pool=rows)
    assert results["val"].summary["dropout_off_nll"] == pytest.approx(np.mean(module.losses), rel=1e-4)
    assert len(results["pool"]) == 6
    assert max(call_counts) == 2
