"""The loss tells the task, and what it is given is traced back to the samples."""

import pytest
import torch
import torchmetrics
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
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_mcdu import MCDropoutError

X, Y = make_dataset().tensors
TOKENS, TAGS = call_seeded(lambda: (torch.randn(9, 5, 4), torch.randint(3, (9, 5))))
IMAGES, MASKS = call_seeded(lambda: (torch.randn(9, 4, 5, 6), torch.randint(3, (9, 5, 6))))


def make_pixel_net(outputs):
    return call_seeded(lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.Dropout(0.3), nn.Conv2d(8, outputs, 1)))


def ce(logits, target, **options):
    return F.cross_entropy(logits, target, reduction="sum", **options)


def bce(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target.float(), reduction="sum")


# The network, its inputs and targets; a summed loss of the output and the target; the task; the labels that count.
CASES = {
    "tokens flattened": (make_mlp, TOKENS, TAGS, lambda z, y: ce(z.view(-1, 3), y.view(-1)), "tokens", 45),
    "tokens transposed": (make_mlp, TOKENS, TAGS, lambda z, y: ce(z.transpose(1, 2), y), "tokens", 45),
    "tokens masked": (make_mlp, TOKENS, TAGS, lambda z, y: ce(z[y > 0], y[y > 0]), "tokens", int((TAGS > 0).sum())),
    "tokens shifted": (
        *(make_mlp, TOKENS, TAGS),
        *(lambda z, y: ce(z[..., :-1, :].contiguous().view(-1, 3), y[..., 1:].reshape(-1)), "tokens", 36),
    ),
    "tokens flattened, then scaled": (
        make_mlp,
        TOKENS,
        TAGS,
        lambda z, y: ce(z.flatten(0, 1) / 2, y.flatten()),
        "tokens",
        45,
    ),
    "tokens flattened, then masked": (
        *(make_mlp, TOKENS, TAGS),
        *(lambda z, y: ce(z.view(-1, 3)[y.view(-1) < 2], y[y < 2]), "tokens", int((TAGS < 2).sum())),
    ),
    "the last token": (make_mlp, TOKENS, TAGS[:, 0], lambda z, y: ce(z[torch.arange(len(y)), y], y), "multiclass", 9),
    "one position, squeezed": (make_mlp, X[:, None], Y, lambda z, y: ce(z.squeeze(1), y), "multiclass", 21),
    "one pixel, flattened": (
        *(lambda: make_pixel_net(3), X[:, :, None, None], Y),
        *(lambda z, y: ce(z.flatten(1), y), "multiclass", 21),
    ),
    "rows masked": (make_mlp, X, Y, lambda z, y: ce(z[y != 1], y[y != 1]), "multiclass", int((Y != 1).sum())),
    "rows reordered": (make_mlp, X, Y, lambda z, y: ce(z[y.argsort()], y[y.argsort()]), "multiclass", 21),
    "soft targets": (make_mlp, X, X[:, :3].softmax(1), ce, "multiclass", 21),
    "pixels": (lambda: make_pixel_net(3), IMAGES, MASKS, ce, "segmentation", 270),
    "pixels ignored": (
        *(lambda: make_pixel_net(3), IMAGES, MASKS),
        *(lambda z, y: ce(z, y, ignore_index=0), "segmentation", int((MASKS > 0).sum())),
    ),
    "pixels flattened": (
        *(lambda: make_pixel_net(3), IMAGES, MASKS),
        *(lambda z, y: ce(z.permute(0, 2, 3, 1).reshape(-1, 3), y.flatten()), "segmentation", 270),
    ),
    "one logit a pixel": (
        lambda: make_pixel_net(1),
        IMAGES,
        MASKS > 0,
        lambda z, y: bce(z.squeeze(1), y),
        "segmentation",
        270,
    ),
    "overlapping masks": (lambda: make_pixel_net(4), IMAGES, IMAGES > 0, bce, "multilabel", 1080),
    "one logit": (lambda: make_mlp(1), X, Y > 0, lambda z, y: bce(z.view(-1), y), "binary", 21),
    "one logit, squeezed": (lambda: make_mlp(1), X, Y > 0, lambda z, y: bce(z.squeeze(), y.squeeze()), "binary", 21),
    "labels": (lambda: make_mlp(4), X, X > 0, bce, "multilabel", 84),
    "labels missing": (
        *(lambda: make_mlp(4), X, (X > 0).float().where(X.abs() > 1, torch.nan)),
        *(lambda z, y: bce(z[~y.isnan()], y[~y.isnan()]), "multilabel", int((X.abs() > 1).sum())),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_s_own_loss_is_found_again(case):
    make, inputs, target, loss, task, count = CASES[case]
    model = Classifier(make(), lambda m, b: loss(m(b[0]), b[1]))
    pool = {} if case == "the last token" else {"pool": inputs}
    results = validate(model, make_loader(TensorDataset(inputs, target), 4), **pool)
    summary = results["val"].summary
    assert summary["num_correct"] + summary["num_incorrect"] == count
    assert summary["dropout_off_nll"] == pytest.approx(sum(model.losses) / count, rel=1e-4)
    for result in results.values():
        assert (result.info.task, result.info.indexed, len(result)) == (task, True, len(inputs))
        assert result.bald.min() > 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, z, y: F.mse_loss(y, z[:, 0]),
        lambda m, z, y: F.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp()),
        lambda m, z, y: m.error(z[:, 0], y),
    ],
)
def test_a_regressor_with_targets_of_0_and_1_is_no_classifier(loss):
    model, target = Classifier(make_mlp(2), lambda m, b: loss(m, m(b[0]), b[1])), (Y > 0).float()
    model.error = torchmetrics.MeanAbsoluteError()
    result = validate(model, make_loader(TensorDataset(X, target)))["val"]
    rmse = (model.net.eval()(X)[:, 0] - target).square().mean().sqrt()
    assert (result.info.task, result.summary["dropout_off_rmse"]) == ("regression", pytest.approx(rmse.item()))


def test_a_returned_normal_keeps_its_variance():
    class Gaussian(nn.Module):
        def forward(self, z):
            return torch.distributions.Normal(z[:, 0], z[:, 1].exp())

    model = Classifier(make_mlp(2, Gaussian()), lambda m, b: -m(b[0]).log_prob(b[1]).mean())
    result = validate(model, make_loader(TensorDataset(X, X[:, 0])))["val"]
    assert result.aleatoric_variance.min() > 0
    assert result.target.equal(X[:, 0])


def test_quantiles_are_passed_over_for_the_point_forecast():
    class QuantileLoss(nn.Module):
        def forward(self, quantiles, target):
            return (quantiles - target[..., None]).abs().mean()

    def step(m, b):
        quantiles = m(b[0])
        return QuantileLoss()(quantiles, b[1]) + F.l1_loss(quantiles[..., 1], b[1])

    result = validate(Classifier(step=step), make_loader(TensorDataset(TOKENS, TOKENS[..., 0])))["val"]
    assert (result.info.task, result.info.watched.split("`")[1]) == ("regression", "l1_loss")


def test_a_mask_that_a_metric_is_given_marks_missing_labels():
    class MaskedError(torchmetrics.MeanSquaredError):
        def update(self, preds, target, mask):
            super().update(preds[mask], target[mask])

    model = Classifier(make_mlp(4), lambda m, b: m.metric.update(m(b[0]), b[1].nan_to_num(), b[1].isfinite()))
    model.metric, target = MaskedError(), CASES["labels missing"][2]
    summary = validate(model, make_loader(TensorDataset(X, target)))["val"].summary
    errors = (make_mlp(4).eval()(X) - target)[target.isfinite()]
    assert summary["dropout_off_rmse"] == pytest.approx(errors.square().mean().sqrt().item())


def test_a_given_keyword_wins():
    model = Classifier(make_pixel_net(3), lambda m, b: ce(m(b[0]), b[1], ignore_index=0))
    result = validate(model, make_loader(TensorDataset(IMAGES, MASKS)), ignore_index=2)["val"]
    assert result.tables["by_class"][:, 0].tolist() == [(MASKS == 0).sum(), (MASKS == 1).sum(), 0]


def test_probabilities_that_go_into_cross_entropy_are_scored_as_probabilities():
    result = validate(Classifier(make_mlp(3, nn.Softmax(1))))["val"]
    assert result.info.head == "probs"
    assert_results_close(result, estimate(make_mlp()), 1e-4)


def test_without_validation_the_training_step_tells_the_task():
    class Regressor(Classifier):
        def training_step(self, batch):
            return F.mse_loss(self(batch[0] / 2)[:, 0], batch[1].float())

    fit(model := Regressor(make_mlp(1), lambda m, b: None), callback := make_callback(pool=X, num_passes=200), val=())
    assert callback.results["pool"].info.task == "regression"
    torch.testing.assert_close(callback.results["pool"].pred, model.eval()(X / 2)[:, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_language_models_give_their_own_loss(kind):
    import transformers

    ids = call_seeded(lambda: torch.randint(2, 12, (6, 5)))
    mask = (torch.arange(5) < torch.tensor([5, 3, 4, 2, 5, 3])[:, None]).long()
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        net, labels, count = transformers.GPT2LMHeadModel(config), ids.where(mask > 0, -100), int(mask.sum()) - 6
    else:
        sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        net = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        labels, count = ids.flip(0), 30
    rows = [{"input_ids": a, "attention_mask": b, "labels": c} for a, b, c in zip(ids, mask, labels, strict=True)]
    model = Classifier(net, lambda m, b: m.net(**b).loss)
    summary = validate(model, make_loader(rows, 6), num_passes=2)["val"].summary
    assert (summary["num_samples"], summary["num_correct"] + summary["num_incorrect"]) == (6, count)
    assert summary["dropout_off_nll"] == pytest.approx(model.losses[0], rel=1e-4)


def test_padding_that_the_step_masks_after_the_loss_does_not_count():
    def step(m, b):
        losses = F.cross_entropy(m(b["x"])[:, :-1].transpose(1, 2), b["y"][:, 1:], reduction="none")
        return losses * b["attention_mask"][:, 1:]

    rows = [{"x": x, "y": y, "attention_mask": (torch.arange(5) < 3).long()} for x, y in zip(TOKENS, TAGS, strict=True)]
    summary = validate(model := Classifier(step=step), make_loader(rows))["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(sum(model.losses) / 18, rel=1e-4)


def sorted_first(m, x, y):
    order = x[:, 0].argsort()
    return ce(m(x[order]), torch.stack([y, y], 1).index_select(0, order)[:, 1])


def sorted_then_converted(convert):
    def step(m, x, y):
        order = x[:, 0].argsort()
        return ce(m(x[order]), convert((y + 1)[order]))

    return step


def sorted_and_put_back(m, x, y):
    order = x[:, 0].argsort()
    return ce(m(x[order])[order.argsort()], y)


def time_first(m, x, y):
    return ce(m(x.transpose(0, 1)).reshape(-1, 3), y.t().reshape(-1))


@pytest.mark.parametrize(
    ("step", "inputs", "target", "size"),
    [
        (sorted_first, X, Y, 5),
        (sorted_then_converted(lambda y: y - 1), X, Y, 5),
        (sorted_then_converted(lambda y: (2 * y.float() - 2).div(2).clamp(0, 2).long()), X, Y, 5),
        (sorted_then_converted(lambda y: torch.where(y > 0, y - 1, 0)), X, Y, 5),
        (sorted_then_converted(lambda y: torch.tensor([0, 0, 1, 2])[y]), X, Y, 5),
        (sorted_and_put_back, X, Y, 5),
        (time_first, TOKENS, TAGS, 4),
        (time_first, TOKENS, TAGS, 5),  # as many samples as tokens
    ],
)
def test_scores_belong_to_their_samples_in_whatever_order_the_step_puts_them(step, inputs, target, size):
    data = make_loader(TensorDataset(inputs, target), size)
    plain = Classifier(step=lambda m, b: ce(m(b[0]).flatten(0, -2), b[1].flatten()))
    found, expected = (
        validate(model, data, pool=inputs, num_passes=300)
        for model in (Classifier(step=lambda m, b: step(m, *b)), plain)
    )
    assert found["val"].summary["dropout_off_nll"] == pytest.approx(expected["val"].summary["dropout_off_nll"])
    for name, result in found.items():
        assert (result.info.task, result.index.tolist()) == (expected[name].info.task, list(range(len(inputs))))
        torch.testing.assert_close(result.predictive_entropy, expected[name].predictive_entropy, atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("reduce", "counted"),
    [
        (lambda losses, y: losses[y > 0].sum(), TAGS > 0),
        (lambda losses, y: (losses.view(-1) * (y > 0).float().view(-1)).sum(), TAGS > 0),
        (lambda losses, y: losses.mul_(y > 0).sum(), TAGS > 0),
        (lambda losses, y: losses[y > 0].sum() + losses[y == 0].sum(), TAGS >= 0),
        (lambda losses, y: 0 * losses[y > 0].sum() + losses.sum(), TAGS >= 0),
    ],
)
def test_targets_whose_losses_the_step_masks_do_not_count(reduce, counted):
    model = Classifier(step=lambda m, b: reduce(F.cross_entropy(m(b[0]).mT, b[1], reduction="none"), b[1]))
    data = TensorDataset(TOKENS, TAGS)
    nll = F.cross_entropy(model.net.eval()(TOKENS)[counted], TAGS[counted]).item()
    for result in validate(model, make_loader(data, 4), probes={"labelled": data}).values():
        assert result.summary["num_correct"] + result.summary["num_incorrect"] == counted.sum()
        assert result.summary["dropout_off_nll"] == pytest.approx(nll, rel=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: nn.TripletMarginLoss()(z, z, z),
        lambda z, y: F.cosine_embedding_loss(z, z, y.sign()),
        lambda z, y: nn.PoissonNLLLoss()(z, y[:, None].float()),
        lambda z, y: ce(z @ z.T, torch.arange(len(y))),
        lambda z, y: ce(z @ z.T, F.normalize((y[:, None] == y).float(), 1)),
        lambda z, y: bce(z @ z.T, y[:, None] == y),
        lambda z, y: -((z[:, 0] - z[:, 0].logcumsumexp(0)) * (y > 0)).sum(),
        lambda z, y: -(z.log_softmax(1).gather(1, z.argmax(1, keepdim=True))).mean(),
    ],
)
def test_embeddings_log_rates_and_hazards_are_not_taken_for_the_prediction(loss):
    class Module(Classifier):
        def training_step(self, batch):
            return self.step(self, batch)

    model = Module(step=lambda m, b: loss(m(b[0]), b[1]))
    with pytest.raises(MCDropoutError, match="forward_fn"):
        validate(model)
    assert len(validate(model, forward_fn=lambda m, b: m(b[0]))["val"]) == 21


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda z, y: (torch.max(z, 1)[1] == y).float().mean(),
        lambda z, y: F.mse_loss(z.softmax(1), F.one_hot(y, 3).float()) + ce(z, y),
    ],
)
def test_a_classifier_is_known_by_the_indices_of_max_and_beside_a_brier_score(evaluate):
    model = Classifier(step=lambda m, b: evaluate(-m(b[0] / 2), b[1]))
    nll = F.cross_entropy(-model.net.eval()(X / 2), Y).item()
    assert validate(model)["val"].summary["dropout_off_nll"] == pytest.approx(nll, rel=1e-4)


def test_perplexity_has_its_classes_last_also_with_as_many_tokens():
    model = Classifier(step=lambda m, b: m.metric(m(b[0]), b[1]))
    model.metric = torchmetrics.text.Perplexity()
    summary = validate(model, make_loader(TensorDataset(TOKENS[:, :3], TAGS[:, :3]), 9))["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(torch.tensor(model.losses[0]).log().item(), rel=1e-4)


def test_a_metric_may_take_its_target_paired_with_weights():
    class PairedMAE(torchmetrics.MeanAbsoluteError):
        def update(self, preds, target):
            super().update(preds, target[0])

    model = Classifier(make_mlp(1), lambda m, b: m.metric.update(2 * m(b[0])[:, 0], (b[1], None)))
    model.metric, rmse = PairedMAE(), (2 * model.net.eval()(X)[:, 0] - X[:, 0]).square().mean().sqrt().item()
    assert validate(model, make_loader(TensorDataset(X, X[:, 0])))["val"].summary["dropout_off_rmse"] == pytest.approx(
        rmse
    )


def test_predict_scores_the_tokens_that_validation_does_however_it_returns_them():
    class Tagger(Classifier):
        def predict_step(self, batch):
            return self(batch[0]).view(-1, 3).log_softmax(1) / 1

    model, callback = Tagger(step=lambda m, b: ce(m(b[0]).view(-1, 3), b[1].view(-1))), make_callback()
    run, data = make_trainer(callback), make_loader(TensorDataset(TOKENS, TAGS))
    run.validate(model, data, verbose=False)
    run.predict(model, data)
    result = callback.results["predict"]
    assert (result.info.task, result.info.num_classes, len(result)) == ("tokens", 3, 9)


@pytest.mark.parametrize("is_sigmoid_in_model", [False, True])
def test_a_dice_loss_that_is_written_as_a_distance_is_a_segmentation(is_sigmoid_in_model):
    class Segmenter(Classifier):
        def validation_step(self, batch):
            probs = self.net(batch[0]) if is_sigmoid_in_model else self.net(batch[0]).sigmoid()
            self.log("loss", (probs - batch[1]).abs().sum() / (probs + batch[1]).sum())

    torch.manual_seed(0)
    model = Segmenter()
    model.net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Dropout(), torch.nn.Conv2d(4, 1, 3, padding=1))
    images = torch.randn(8, 3, 6, 6)
    masks = (images[:, :1] > 0).float()
    expected = ((model.eval().net(images) > 0) == masks).float().mean()
    model.net.extend([torch.nn.Sigmoid()] if is_sigmoid_in_model else [])
    result = validate(model, make_loader(torch.utils.data.TensorDataset(images, masks)))["val"]
    assert result.info.task == "segmentation"
    assert result.summary["dropout_off_accuracy"] == pytest.approx(float(expected))
