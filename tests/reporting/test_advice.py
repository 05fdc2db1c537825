"""The report's verdicts: each finds an effect that is there, and rarely claims one that is not."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scored_sets import make_result, replace_info, score_passes
from sklearn.metrics import jaccard_score, roc_auc_score
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_mcdu import MCDropoutUncertainty, load_result
from lightning_mcdu.reporting import advice, calibration, comparison, verdict
from lightning_mcdu.reporting.cells import format_class_names
from lightning_mcdu.tasks import paired, scorer

NUM_TRIALS = 100
MAX_CLAIMS = 10  # a test at the 5% level exceeds this in 1% of all seeds


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def get_advice(result):
    return " ".join(" ".join(advice.describe_advice(result)).split())


def add_columns(result, **columns):
    return replace(result, columns={**result.columns, **columns})


def score_with_dropout_off(preds, target, dropout_off, task=None):
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(preds, target, dropout_off=dropout_off)
    return metric.result()


def sample_labels(logits):
    return torch.distributions.Categorical(logits=logits).sample()


def make_ranked_result(**separations):
    """Return a result whose scores have the given mean on its errors, in standard deviations, and 0 by default."""
    result = make_result(size=300)
    names = ("error_prob", "confidence", "predictive_entropy", "bald", "dropout_off_confidence")
    shared_noise = torch.randn(300)

    def draw_scores(name):
        values = separations.get(name, 0) * result.error + 0.8 * shared_noise + 0.6 * torch.randn(300)
        return (-values if "confidence" in name else values).sigmoid()

    while True:
        yield add_columns(result, **{name: draw_scores(name) for name in names})
        shared_noise = torch.randn(300)


def describe_error_scores(result):
    return " ".join(" ".join(advice._describe_error_scores(result)).split())


@pytest.mark.parametrize(
    ("separations", "expected"),
    [
        ({"error_prob": 2}, "Use `error_prob`: it finds the 2"),
        ({"error_prob": 2, "bald": 2}, "and is BETTER than plain softmax"),
        ({"error_prob": 1.1, "dropout_off_confidence": 1}, "plain softmax"),
        ({"dropout_off_confidence": 2}, "wrong predictions better than plain softmax"),
        ({}, "better than chance"),
    ],
)
def test_the_best_score_for_errors_is_named(separations, expected):
    result = next(make_ranked_result(**separations))
    text = describe_error_scores(result)
    assert expected in text
    assert f"error_prob {roc_auc_score(result.error, result.error_prob):.4f}" in text
    assert f"(softmax) {roc_auc_score(result.error, -result.dropout_off_confidence):.4f}" in text


def test_equally_good_scores_are_rarely_told_apart():
    names = ("error_prob", "confidence", "predictive_entropy", "bald", "dropout_off_confidence")
    useful, useless = make_ranked_result(**dict.fromkeys(names, 1)), make_ranked_result()
    assert sum("worse" in describe_error_scores(next(useful)) for _ in range(NUM_TRIALS)) <= MAX_CLAIMS
    assert sum("than chance" not in describe_error_scores(next(useless)) for _ in range(NUM_TRIALS)) <= MAX_CLAIMS


def test_few_errors_get_no_verdict():
    result = score_passes(torch.linspace(0.1, 5, 100)[None], (torch.arange(100) > 2).long())
    assert "No verdict on which score finds the 3 wrong predictions" in get_advice(result)
    assert "No temperature is fitted" in get_advice(result)


def test_an_absent_score_is_explained():
    result = replace_info(make_result("unlabelled"), absent_scores=("`error_prob` needs more errors.",))
    assert get_advice(result) == "Advice Absent `error_prob` needs more errors."


def test_the_best_score_for_a_shift_is_named_and_exported(tmp_path):
    validation = add_columns(make_result(size=200), novelty=torch.randn(200), dropout_off_entropy=torch.rand(200))
    probe = add_columns(make_result(size=100), novelty=torch.randn(100) + 3, dropout_off_entropy=torch.rand(100))
    probe = replace(
        probe, tables={"shift_tests": advice.compute_shift_tests(probe, [validation])}, summary={"num_samples": 100}
    )
    text = get_advice(load_result(probe.save(tmp_path / "probe")))
    expected = roc_auc_score(np.arange(300) < 100, torch.cat([probe.novelty, validation.novelty]))
    assert "Use `novelty`: it finds these samples among those of validation BEST" in text
    assert float(re.search(r"novelty (0\.\d+)", text.split("Find shift")[1])[1]) == pytest.approx(expected, abs=1e-4)


def test_the_likeliest_errors_and_the_most_novel_samples_follow_the_queue():
    novelty = torch.arange(40.0).where(torch.arange(40) < 39, torch.nan)
    result = add_columns(make_result(top_k=3), error_prob=torch.linspace(1, 0, 40), novelty=novelty)
    sections = result.report().split("\n\n")[2:5]
    assert [section.split(":")[0] for section in sections] == ["Queue", "Likeliest errors", "Most novel"]
    indices = [[int(line.split()[1]) for line in section.splitlines()[3:]] for section in sections[1:]]
    assert indices == [[0, 3, 6], [114, 111, 108]]


def test_an_entropy_that_is_unrelated_to_the_errors_is_rarely_called_related():
    """In each image all pixels are right or all are wrong, and they share one entropy."""
    num_claims = 0
    for _ in range(NUM_TRIALS):
        logits = torch.rand(1, 30, 1, 1).expand(1, 30, 6, 6)
        target = (torch.rand(30, 1, 1) > 0.3).expand(30, 6, 6).long()
        num_claims += not verdict.assess_entropy(score_passes(logits, target, "segmentation")).startswith("No evidence")
    assert num_claims <= MAX_CLAIMS


def test_a_calibrated_regression_of_constant_noise_rarely_gets_a_claim():
    variance_claims = interval_claims = 0
    for _ in range(NUM_TRIALS):
        variance = 1 + 0.01 * torch.rand(1, 150)
        result = score_passes((torch.zeros(1, 150), variance), torch.randn(150), "regression")
        variance_claims += not verdict.assess_variance(result).startswith("No evidence")
        interval_claims += "too " in calibration.assess_intervals(result)
    assert max(variance_claims, interval_claims) <= MAX_CLAIMS


@pytest.mark.parametrize("shape", [(4000,), (500, 8)])
def test_the_interval_factor_gives_the_nominal_coverage(shape):
    """The noise has heavy tails, so the factor does not follow from the RMSE."""
    deviation = torch.rand(shape) + 0.1
    target = 3 * deviation * torch.distributions.StudentT(3).sample(shape)
    target.view(-1)[::7] = torch.nan
    result = score_passes((torch.zeros(1, *shape), deviation.square()[None]), target, "regression")
    factor = calibration.compute_interval_factor(result)
    assert factor == pytest.approx(np.nanquantile((target / deviation).abs(), 0.95) / stats.norm.isf(0.025), rel=0.01)
    assert f"too narrow. To cover 95%, multiply their width (the standard deviation) by {factor:.3g}" in get_advice(
        result
    )


@pytest.mark.parametrize("shape", [(40,), (40, 3)])
def test_no_factor_widens_an_interval_of_zero_width(shape):
    assert "No factor" in get_advice(score_passes(torch.zeros(2, *shape), torch.ones(shape), "regression"))


def test_a_repeated_sample_counts_once_in_the_error_ratios():
    preds, target = torch.randn(5, 30, 4), torch.randn(30, 4)
    metric = MCDropoutUncertainty("regression")
    for index in (torch.arange(20), torch.arange(15, 30), torch.tensor([3, 3])):
        metric.update(preds[:, index], target[index], index)
    expected = score_passes(preds, target, "regression").tables["error_ratios"]
    assert metric.result().tables["error_ratios"].equal(expected)


@pytest.mark.parametrize("scale", [0.5, 1.5, 3])
@pytest.mark.parametrize(
    ("task", "num_classes"), [(None, 2), (None, 10), (None, 300), ("tokens", 10), ("multilabel", 2)]
)
def test_the_temperature_is_near_that_of_exact_scaling(task, num_classes, scale):
    logits = 4 * torch.randn(3000, num_classes)
    target = sample_labels(logits)
    logits *= scale
    if task == "multilabel":
        result = score_passes(logits.diff().view(1, -1, 6), target.view(-1, 6), task)
    else:
        shape = (-1, 6) if task else (3000,)
        result = score_passes(logits.view(1, *shape, num_classes), target.view(shape), task)
    fit = calibration.fit_record_temperature(result)
    exact = optimize.minimize_scalar(
        lambda value: float(nn.functional.cross_entropy(logits / value, target)), bounds=(0.1, 10)
    ).x
    assert fit.temperature == pytest.approx(exact, rel=0.1)
    exact_ece = multiclass_calibration_error((logits / exact).softmax(1), target, num_classes)
    assert fit.ece == pytest.approx(float(exact_ece), abs=0.025)
    assert ("OVERCONFIDENT" if scale > 1 else "UNDERCONFIDENT") in get_advice(result)


def test_confidence_that_rounds_to_one_still_gets_its_temperature():
    logits = 2 * torch.randn(4000)
    result = score_passes(12 * logits[None], logits.sigmoid().bernoulli())
    assert (result.confidence == 1).float().mean() > 0.3
    assert calibration.fit_record_temperature(result).temperature == pytest.approx(12, rel=0.1)


def test_confidence_that_is_unrelated_to_the_labels_gets_no_temperature():
    result = score_passes(torch.full((1, 100), 2.0), (torch.arange(100) < 40).long())
    assert "No temperature from 0.02 to 50 fits" in get_advice(result)


def test_equally_good_and_calibrated_predictions_rarely_get_a_claim():
    names = ("accuracy", "nll", "ece", "error_auroc")
    num_claims = dict.fromkeys(("temperature", *names), 0)
    for _ in range(NUM_TRIALS):
        logits = 3 * torch.randn(200, 5)
        target = sample_labels(logits)
        num_claims["temperature"] += "CONFIDENT" in calibration.assess_temperature(score_passes(logits[None], target))
        first, second = logits + 0.5 * torch.randn(2, 200, 5)
        lines = comparison.describe_comparison(score_with_dropout_off(first[None], target, second))
        for line in list(lines)[3:]:
            num_claims[line.split()[0]] += "too small" not in line
    assert max(num_claims.values()) <= MAX_CLAIMS


def test_the_paired_test_finds_a_small_consistent_difference():
    logits = 3 * torch.randn(1000, 5)
    target = sample_labels(logits)
    result = score_with_dropout_off(logits[None], target, logits - 0.02 * nn.functional.one_hot(target))
    assert re.search(r"nll +\S+ +\S+ +averaged", result.report())
    unpaired = replace(result, tables={name: result.tables[name] for name in ("reliability", "by_class")})
    assert re.search(r"nll +\S+ +\S+ +difference too small", unpaired.report())


def test_a_rounding_difference_is_no_verdict():
    means = torch.randn(1000) + 3
    result = score_with_dropout_off(means[None] * (1 + 1e-6), torch.zeros(1000), means, "regression")
    assert "difference too small to tell" in result.report()


def test_paired_errors_of_a_large_set_come_from_a_subset(monkeypatch):
    logits = 3 * torch.randn(8000, 5)
    arguments = logits[None], sample_labels(logits), 1.5 * logits + torch.randn(8000, 5)
    expected = score_with_dropout_off(*arguments).tables["dropout_off_errors"]
    monkeypatch.setattr(paired, "_MAX_SAMPLES", 2000)
    torch.testing.assert_close(
        score_with_dropout_off(*arguments).tables["dropout_off_errors"], expected, rtol=0.2, atol=0
    )


def test_paired_errors_match_the_bootstrap():
    target = torch.randn(400)
    first, second = target + torch.randn(400) + 0.3 * torch.randn(2, 400)
    result = score_with_dropout_off(first[None], target, second, "regression")
    errors = (first - target).numpy(), (second - target).numpy()

    def compute_difference(left, right, axis):
        return np.sqrt((left**2).mean(axis)) - np.sqrt((right**2).mean(axis))

    expected = stats.bootstrap(errors, compute_difference, n_resamples=1000, paired=True, method="basic", rng=0)
    assert float(result.tables["dropout_off_errors"][-1]) == pytest.approx(expected.standard_error, rel=0.1)


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
def test_iou_matches_scikit_learn(task, monkeypatch):
    monkeypatch.setattr(scorer, "_CPU_BLOCK_SIZE", 1000)  # several blocks a sample
    logits = torch.randn(1, 5, 4, 8, 8)
    noisy_logits = logits[0] + torch.randn(5, 4, 8, 8)
    if task == "segmentation":
        target = noisy_logits.argmax(1)
        expected = jaccard_score(target[:, 1:].flatten(), logits[0].argmax(1)[:, 1:].flatten(), average=None)
        target[:, 0] = -100
    else:
        target = (noisy_logits > 0).long()
        expected = jaccard_score(
            *(masks.movedim(1, -1).flatten(0, 2) for masks in (target, logits[0] > 0)), average=None
        )
    result = score_passes(logits, target, task)
    intersection, union = result.tables["overlap"].T
    np.testing.assert_allclose(intersection / union, expected)
    table = result.report().split("IoU  H[tot]")[1].splitlines()[2:6]
    assert [line.split()[3] for line in table] == [f"{value:.3f}" for value in expected]


def test_a_high_pixel_accuracy_does_not_hide_a_missed_class():
    target = torch.zeros(4, 10, 10, dtype=torch.long)
    target[:, 0, :5] = 1
    logits = torch.tensor([3.0, 0, 0]).view(3, 1, 1).expand(2, 4, 3, 10, 10)
    report = score_passes(logits, target, "segmentation", class_names=["road", "pole", "sky"]).report()
    assert "0.475 on average over 2 classes. The lowest is 0.000, of 'pole'." in report.split("\n\n")[0]


@pytest.mark.parametrize(
    "names",
    [
        ["transfer_fee_to_card_charged", "transfer_fee_to_bank_charged", "cat"],
        ["a" * 30 + middle + "z" * 30 for middle in ("1" * 20 + "x", "1" * 20 + "y", "2" * 21)],
        ["same", "same", "long " * 9, "long " * 9, "long " * 10],
        ["two\nlines", r"two\nlines"],
    ],
)
def test_shortened_class_names_stay_distinct(names):
    cells = format_class_names(replace_info(make_result(), class_names=tuple(names)), range(len(names)), 13)
    assert len(set(cells)) == len(names)
    assert max(map(len, cells)) <= 13
    assert [cell[:3] for cell in cells] == [name[:3] for name in names]
