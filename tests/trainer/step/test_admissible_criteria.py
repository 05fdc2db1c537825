"""Terms that are lowest where two tensors agree, although the one is no prediction of the other."""

from itertools import product

import pytest
import torch
import transformers
from tiny_runs import StepModule, call_seeded, make_dataset, make_loader, make_mlp, validate
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import functional as metrics

from lightning_mcdu import MCDropoutError
from lightning_mcdu.trainer.step import matching
from lightning_mcdu.trainer.step.probes import Probe

X, Y = make_dataset().tensors
VALUES = X[:, 0] + X[:, 1]
BITS = (Y > 0).float()


def assert_regression_of(result, prediction, target):
    assert [output.info.task for output in result.outputs.values()] == ["regression"]
    assert result.summary["dropout_off_rmse"] == pytest.approx(F.mse_loss(prediction, target).sqrt().item(), rel=1e-5)
    assert result.epistemic_variance.min() > 0


def compute_critic_loss(module, z, y):
    score = module.other(z[:, None])
    return F.binary_cross_entropy_with_logits(score, torch.ones_like(score))


SIDE_TERMS = {
    "correlation": lambda m, z, y: metrics.pearson_corrcoef(z, y),
    "difference of means": lambda m, z, y: F.mse_loss(z.mean(0, keepdim=True), y.mean(0, keepdim=True)),
    "ranking": lambda m, z, y: F.binary_cross_entropy_with_logits(z[:, None] - z, (y[:, None] > y).float()),
    "direction": lambda m, z, y: F.softplus(-z * y.sign()).mean(),
    "critic": compute_critic_loss,
}


@pytest.mark.parametrize("case", SIDE_TERMS)
def test_a_side_term_of_a_regression_is_no_output(case):
    def compute_loss(module, x, y):
        z = module(x)[:, 0]
        return SIDE_TERMS[case](module, z, y) + ((z - y).square() * y.isfinite()).mean()

    module = StepModule(make_mlp(1), compute_loss)
    result = validate(module, make_loader(TensorDataset(X, VALUES)))["val"]
    assert_regression_of(result, module.eval()(X)[:, 0], VALUES)


@pytest.mark.parametrize("counts", [BITS, 3.0 * Y])
def test_a_poisson_rate_below_1_is_a_regression(counts):
    net = make_mlp(1, nn.Softplus())
    nn.init.constant_(net[2].bias, -4)
    assert net.eval()(X).max() < 1
    module = StepModule(net, lambda m, x, y: F.poisson_nll_loss(m(x)[:, 0], y, log_input=False))
    result = validate(module, make_loader(TensorDataset(X, counts)))["val"]
    assert_regression_of(result, net.eval()(X)[:, 0], counts)


LOG_RATE_LOSSES = {
    "Poisson": F.poisson_nll_loss,
    "hand-written Poisson": lambda z, y: (z.exp() - y * z).mean(),
    "Tweedie": lambda z, y: (2 * y * (-0.5 * z).exp() + 2 * (0.5 * z).exp()).mean(),
}


@pytest.mark.parametrize("counts", [BITS, 3.0 * Y])
@pytest.mark.parametrize("case", LOG_RATE_LOSSES)
def test_a_logarithm_of_a_rate_is_scored_as_the_rate(case, counts):
    module = StepModule(make_mlp(1), lambda m, x, y: LOG_RATE_LOSSES[case](m(x)[:, 0], y))
    result = validate(module, make_loader(TensorDataset(X, counts)))["val"]
    assert_regression_of(result, module.eval()(X)[:, 0].exp(), counts)


def test_a_task_of_classes_overrides_a_regression_and_finds_its_own_head():
    net = make_mlp(1, nn.Sigmoid())
    module = StepModule(net, lambda m, x, y: F.mse_loss(m(x)[:, 0], y))
    result = validate(module, make_loader(TensorDataset(X, VALUES.sigmoid())), task="binary")["val"]
    assert result.info.head == "probs"


def test_a_loss_that_is_constant_for_one_sample_masks_no_label():
    def compute_loss(module, x, y):
        z = module(x)[:, 0]
        covariance = ((z - z.mean()) * (y - y.mean())).mean()
        return -covariance / (z.var(correction=0) + y.var(correction=0) + (z.mean() - y.mean()).square())

    module = StepModule(make_mlp(1), compute_loss)
    result = validate(module, make_loader(TensorDataset(X, VALUES), 10))["val"]
    assert_regression_of(result, module.eval()(X)[:, 0], VALUES)


def compute_centre_loss(module, x, y):
    logits = module(x)
    return F.cross_entropy(logits, y) + (module.net[0](x)[:, :3] - module.net[2].weight[y, :3]).square().mean()


def evaluate_with_attack(module, x, y):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        loss = F.cross_entropy(module(x), y)
        (gradient,) = torch.autograd.grad(loss, x)
    module.log("robust_accuracy", (module(x + gradient.sign()).argmax(1) == y).float().mean())
    return loss.detach()


@pytest.mark.parametrize("evaluate", [compute_centre_loss, evaluate_with_attack])
def test_learnt_centres_and_an_attack_add_no_output(evaluate):
    module = StepModule(make_mlp(), compute_centre_loss, evaluate)
    [result] = validate(module, options={"inference_mode": False})["val"].outputs.values()
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(X), Y).item(), rel=1e-5)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_mlp()

    def forward(self, x, labels=None):
        logits = self.layers(x)
        return {"logits": logits, "loss": None if labels is None else F.cross_entropy(logits, labels)}


def test_a_model_that_computes_its_loss_in_training_only():
    module = StepModule(Tagger(), lambda m, x, y: m.net(x, y)["loss"], lambda m, x, y: m.net(x)["logits"].argmax(1))
    summary = validate(module)["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(module.net.eval()(X, Y)["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("values", [VALUES, VALUES.sigmoid()])
def test_thresholded_labels_stay_classes_beside_an_error_of_the_probabilities(values):
    def compute_loss(module, x, y):
        z = module(x)[:, 0]
        labels = (y > 0.5).float()
        return F.l1_loss(z.sigmoid(), labels if values is VALUES else y) + F.binary_cross_entropy_with_logits(z, labels)

    result = validate(StepModule(make_mlp(1), compute_loss), make_loader(TensorDataset(X, values)))["val"]
    assert (result.info.task, result.target.tolist()) == ("binary", (values > 0.5).tolist())


def test_a_penalty_on_a_residual_does_not_hide_the_forecast():
    def compute_loss(module, x, y):
        residual = module(x)[:, 0]
        return ((x[:, 0] + residual - y).square() + 0.01 * residual.abs()).mean()

    module = StepModule(make_mlp(1), compute_loss)
    result = validate(module, make_loader(TensorDataset(X, VALUES)))["val"]
    assert_regression_of(result, X[:, 0] + module.eval()(X)[:, 0], VALUES)


def test_a_similarity_of_images_is_no_loss_of_classes():
    def compute_loss(module, x, y):
        z = module(x)
        return F.mse_loss(z, y) - 2 * (z * y).sum() / (z.square() + y.square()).sum()

    images = X.sigmoid()
    module = StepModule(make_mlp(4, nn.Sigmoid()), compute_loss)
    assert_regression_of(validate(module, make_loader(TensorDataset(X, images)))["val"], module.eval()(X), images)


def test_a_learnt_scale_near_1_belongs_to_the_target():
    module = StepModule(make_mlp(1), lambda m, x, y: F.mse_loss(m(x)[:, 0], y * m.scale))
    result = validate(module, make_loader(TensorDataset(X, VALUES)))["val"]
    assert_regression_of(result, module.eval()(X)[:, 0], 1.005 * VALUES)


class InstanceNormaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([2.0]))

    def forward(self, series, fits):
        if fits:
            self.mean = series.mean(1, keepdim=True)
        return self.gain * (series - self.mean)


def test_a_target_is_normalised_with_the_statistics_of_its_own_batch():
    def predict(module, series):
        return module(module.other(series[:, :4], True)), module.other(series[:, 4:], False)

    series = torch.cat([X, VALUES[:, None]], 1)
    module = StepModule(make_mlp(1), lambda m, series: F.mse_loss(*predict(m, series)))
    module.other = InstanceNormaliser()
    results = validate(module, make_loader(TensorDataset(series)), probes={"probe": TensorDataset(series)})
    for result in results.values():
        assert_regression_of(result, *predict(module.eval(), series))


def compute_contrastive_loss(module, x, y):
    distance = F.pairwise_distance(0.1 * module(x), 0.1 * module(x.flip(1)))
    return ((1 - y) * distance.square() + y * (2 - distance).relu().square()).mean()


def compute_mixture_loss(module, x, y):
    weights, means, scales = module(x).chunk(3, 1)
    return -(weights.log_softmax(1) + Normal(means, scales.exp()).log_prob(y[:, None])).logsumexp(1).mean()


def compute_evidential_loss(module, x, y):
    evidence = 1 + F.softplus(module(x))
    return (F.one_hot(y, 9) * (evidence.sum(1, keepdim=True).digamma() - evidence.digamma())).sum(1).mean()


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (compute_contrastive_loss, BITS),
        (lambda m, x, y: -F.cosine_similarity(m(x), y).mean(), X.repeat(1, 3)[:, :9]),
        (compute_mixture_loss, VALUES),
        (compute_evidential_loss, Y),
    ],
)
def test_distances_mixture_weights_and_evidence_are_not_taken_for_class_scores(loss, target):
    with pytest.raises(MCDropoutError, match=r"no loss or metric.*forward_fn"):
        validate(StepModule(make_mlp(9), loss), make_loader(TensorDataset(X, target)))


def test_a_metric_of_what_a_plain_loss_explains_is_not_searched(monkeypatch):
    def evaluate(module, x, y):
        logits = module(x)
        return metrics.calibration_error(logits, y, "multiclass", num_classes=3) + F.cross_entropy(logits, y)

    probes, verify = [], Probe.verify
    monkeypatch.setattr(Probe, "verify", lambda probe: probes.append(probe) or verify(probe))
    assert validate(StepModule(make_mlp(), evaluate))["val"].target.equal(Y)
    assert len(probes) < 10


def test_the_windows_behind_predicted_classes_are_not_searched(monkeypatch):
    def evaluate(module, inputs, labels):
        merged = torch.zeros(len(inputs), 6, 3)
        windows = [(row, slice(start, start + 3)) for row, start in product(range(len(inputs)), range(4))]
        for window, logits in zip(windows, module(torch.stack([inputs[each] for each in windows])), strict=True):
            merged[window] += logits
        overlaps = [(each.argmax(1) == label).sum() / 6 for each, label in zip(merged, labels, strict=True)]
        return torch.stack(overlaps).mean()

    hypotheses = []
    verify = matching.verify_criterion
    monkeypatch.setattr(matching, "verify_criterion", lambda each: hypotheses.append(each) or verify(each))
    dataset = call_seeded(lambda: TensorDataset(torch.randn(4, 6, 4), torch.randint(3, (4, 6))))
    module = StepModule(make_mlp(), lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y), evaluate)
    assert len(validate(module, make_loader(dataset))["val"]) == 4
    assert 0 < len(hypotheses) < 100


def test_only_mask_tokens_count_in_a_pool_if_validation_labels_no_others():
    def compute_loss(module, tokens, words):
        return F.cross_entropy(module(tokens)[tokens == 0], words[tokens == 0])

    words = call_seeded(lambda: torch.randint(1, 30, (16, 6)))
    tokens = words.scatter(1, torch.arange(16)[:, None] % 6, 0)
    module = StepModule(call_seeded(lambda: nn.Sequential(nn.Embedding(30, 4), make_mlp(30))), compute_loss)
    results = validate(module, make_loader(TensorDataset(tokens, words)), pool=tokens)
    torch.testing.assert_close(results["pool"].bald, results["val"].bald)


def generate_tokens(module, tokens):
    return module.net.generate(tokens[:, :2], max_new_tokens=3, pad_token_id=0).sum()


def decode_greedily(module, tokens):
    for _ in range(2):
        tokens = torch.cat([tokens, module.net(tokens, use_cache=False).logits[:, -1:].argmax(2)], 1)
    return tokens.sum()


@pytest.mark.parametrize("evaluate", [generate_tokens, decode_greedily])
def test_a_step_that_only_decodes_is_scored_by_the_training_loss(evaluate):
    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    net = call_seeded(lambda: transformers.GPT2LMHeadModel(config))
    tokens = call_seeded(lambda: torch.randint(1, 12, (6, 5)))
    module = StepModule(net, lambda m, tokens: m.net(tokens, labels=tokens).loss, evaluate)
    result = validate(module, make_loader(TensorDataset(tokens), 3), num_passes=3)["val"]
    assert result.summary["dropout_off_nll"] == pytest.approx(net.eval()(tokens, labels=tokens).loss.item(), rel=1e-4)
    assert result.bald.min() > 0


def test_a_deviance_of_small_rates_under_a_mask_is_a_regression():
    def compute_loss(module, x, y, mask):
        rate = module(x)
        return ((torch.xlogy(y, y) - torch.xlogy(y, rate) - y + rate) * mask).sum()

    net = make_mlp(1, nn.Softplus())
    nn.init.constant_(net[2].bias, -4)
    counts, mask = 2.0 * Y[:, None], X[:, 3:] > 0
    result = validate(StepModule(net, compute_loss), make_loader(TensorDataset(X, counts, mask)))["val"]
    assert result.summary["dropout_off_rmse"] == pytest.approx(
        (net.eval()(X) - counts)[mask].square().mean().item() ** 0.5
    )


def test_halves_of_a_loss_for_each_column_are_one_output():
    def compute_loss(module, x, y):
        probs, loss = module(x), 0
        for column in range(3):
            loss = loss - (0.7 * y[:, column] * probs[:, column].log()).mean()
            loss = loss - (0.3 * (1 - y[:, column]) * (1 - probs[:, column]).log()).mean()
        return loss

    module, labels = StepModule(make_mlp(3, nn.Sigmoid()), compute_loss), (X[:, :3] > 0).float()
    summary = validate(module, make_loader(TensorDataset(X, labels)))["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(
        F.binary_cross_entropy(module.eval()(X), labels).item(), rel=1e-4
    )


def evaluate_hard_dice(module, x, y):
    predicted, labelled = (module(x).argmax(1) == 1).float(), (y == 1).float()
    return 2 * (predicted * labelled).sum() / (predicted.sum() + labelled.sum() + 1)


def evaluate_errors(module, x, y):
    logits = module(x)
    losses = F.cross_entropy(logits, y, reduction="none")
    module.errors = [losses[row].item() for row in (logits.argmax(1) != y).nonzero()[:, 0].tolist()]


@pytest.mark.parametrize("evaluate", [evaluate_hard_dice, evaluate_errors])
def test_decisions_are_neither_the_prediction_nor_a_mask(evaluate):
    module = StepModule(make_mlp(), lambda m, x, y: F.cross_entropy(m(x), y), evaluate)
    [result] = validate(module)["val"].outputs.values()
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(X), Y).item(), rel=1e-5)


@pytest.mark.parametrize(("make_mask", "missing"), [(torch.sign, 0), (lambda y: (y + 1).clamp(max=1), -1)])
def test_arithmetic_on_the_labels_can_be_a_mask(make_mask, missing):
    ratings = (Y + 1.0).where(X[:, 3] > 0, missing)
    module = StepModule(make_mlp(1), lambda m, x, y: ((m(x)[:, 0] - y) * make_mask(y)).square().sum())
    summary = validate(module, make_loader(TensorDataset(X, ratings)))["val"].summary
    errors = (module.eval()(X)[:, 0] - ratings)[ratings > 0]
    assert summary["dropout_off_rmse"] == pytest.approx(errors.square().mean().sqrt().item())


def test_cached_logits_of_a_teacher_are_neither_an_output_nor_the_labels():
    def compute_loss(module, x, teacher, y):
        logits = module(x)
        soft_loss = F.kl_div((logits / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
        return 4 * soft_loss + 0.1 * F.cross_entropy(logits, y)

    def evaluate(module, x, teacher, y):
        classes = module(x).argmax(1)
        return (classes == teacher.argmax(1)).float().mean() + (classes == y).float().mean()

    module = StepModule(make_mlp(), compute_loss, evaluate)
    [result] = validate(module, make_loader(TensorDataset(X, X[:, 1:], Y)))["val"].outputs.values()
    assert result.summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(X), Y).item(), rel=1e-5)
