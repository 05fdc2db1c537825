"""The diagnostics against scikit-learn, torchmetrics and plain loops."""

import numpy as np
import pytest
import torch
from naive_scores import assert_close, compute_probabilities, compute_result, make_inputs
from scipy import stats
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_mcdu.functional import diagnostics


@pytest.mark.parametrize("layout", ["multiclass", "binary", "multilabel", "2d", "one channel", "tokens"])
def test_classification_diagnostics(layout):
    task, logits, target = make_inputs(layout, samples=400)
    result = compute_result(logits, target, task)
    probs = compute_probabilities(layout, logits)
    probs = probs.reshape(-1, *probs.shape[2:])
    mean, labels, classes = probs.mean(1), target.flatten().numpy(), probs.shape[2]
    wrong, entropy = mean.argmax(1) != labels, stats.entropy(mean, axis=1)
    bald = entropy - stats.entropy(probs, axis=2).mean(1)
    coverage = np.arange(1, len(wrong) + 1) / len(wrong)
    risk = wrong[np.argsort(-mean.max(1))].cumsum() / np.arange(1, len(wrong) + 1)

    rank_tolerance = {"multiclass": 1e-6, "binary": 5e-5}.get(
        task, 3e-4
    )  # float32 ties entropies near ln 2; the rest bin
    assert_close(result.summary["error_auroc"], metrics.roc_auc_score(wrong, entropy), rank_tolerance)
    assert_close(result.summary["aurc"], metrics.auc(coverage, risk) / (1 - coverage[0]), rank_tolerance)
    assert_close(result.summary["ece"], multiclass_calibration_error(torch.tensor(mean), target.flatten(), classes))
    assert_close(result.summary["nll"], metrics.log_loss(labels, mean))
    assert_close(result.summary["brier"], np.square(mean - np.eye(classes)[labels]).sum(1).mean())

    curve = result.tables["risk_coverage"].numpy()
    assert_close(curve[:, 1], risk[np.rint(curve[:, 0] * len(risk)).astype(int) - 1])
    assert curve[-1, 0] == 1
    rows = np.tile(np.arange(5), 400) if task == "multilabel" else labels
    by_class = [np.bincount(rows, weights) for weights in (None, ~wrong, entropy, bald)]
    assert_close(result.tables["by_class"].T, by_class, rtol=1e-6)
    bins = (mean.max(1) * 15).astype(int)
    assert_close(result.tables["reliability"].T, [np.bincount(bins, w, 15) for w in (None, mean.max(1), ~wrong)], 1e-4)


@pytest.mark.parametrize(("centre", "spread"), [(0, 0.1), (8, 2)], ids=["low confidence", "high confidence"])
def test_bins_resolve_concentrated_scores(centre, spread):
    torch.manual_seed(0)
    uncertainty = torch.rand(2000)
    logits, target = centre + spread * (1 - uncertainty), (torch.rand(2000) > uncertainty).long()
    exact, binned = compute_result(logits[None], target), compute_result(logits[None, None], target[None], "tokens")
    for name in ("error_auroc", "aurc"):
        assert_close(binned.summary[name], exact.summary[name], 2e-3)


def test_errors_are_uniform_within_tied_scores():
    probs = torch.tensor([0.9] * 4 + [0.6] * 2)[None]
    target = torch.tensor([0, 1, 1, 1, 0, 1])
    summary = compute_result(probs, target, head="probs").summary
    assert_close(summary["error_auroc"], metrics.roc_auc_score(1 - target, -probs[0]))
    risk = np.cumsum([0.25] * 4 + [0.5] * 2) / np.arange(1, 7)
    assert_close(summary["aurc"], metrics.auc(np.linspace(0, 1, 6), risk))
    assert compute_result(probs.flip(1), target.flip(0), head="probs").summary == pytest.approx(summary)


@pytest.mark.parametrize(("label", "absent"), [(1, "entropy_incorrect"), (0, "entropy_correct")])
def test_undefined_values_are_absent_rather_than_nan(label, absent):
    summary = compute_result(torch.ones(2, 1), torch.tensor([label])).summary
    assert not {absent, "error_auroc", "aurc"} & summary.keys()
    assert np.isfinite(list(summary.values())).all()


@pytest.mark.parametrize(("logit", "nll"), [(60, 60), (110, 87.3365), (1e4, 87.3365)])
def test_confidently_wrong_prediction_has_a_bounded_nll(logit, nll):
    assert_close(compute_result(torch.full((2, 1), float(logit)), torch.tensor([0])).summary["nll"], nll, 1e-4)


@pytest.mark.parametrize("with_variance", [False, True])
def test_regression_diagnostics(with_variance):
    torch.manual_seed(0)
    means, variances, target = torch.randn(8, 300, 2), torch.rand(8, 300, 2), torch.randn(300, 2)
    target[::7, 0] = torch.nan
    result = compute_result((means, variances) if with_variance else means, target, "regression")
    is_labelled = target.isfinite()
    mean, total = (
        means.mean(0)[is_labelled],
        (means.var(0, correction=0) + with_variance * variances.mean(0))[is_labelled],
    )
    rmse = metrics.mean_squared_error(target[is_labelled], mean) ** 0.5
    assert_close(result.summary["rmse"], rmse)
    assert_close(result.tables["risk_coverage"][-1], [1, rmse])
    assert_close(result.tables["risk_coverage"][0, 1], _compute_lowest_variance_rmse(result, is_labelled.sum(1)))
    for level in (50, 80, 95):
        low, high = stats.norm.interval(level / 100, mean, total.sqrt())
        inside = (low <= target[is_labelled].numpy()) & (target[is_labelled].numpy() <= high)
        assert_close(result.summary[f"coverage_{level}"], inside.mean())


def _compute_lowest_variance_rmse(result, counts):
    order = result.columns.get("predictive_variance", result.epistemic_variance).argsort()
    first = order[counts[order].cumsum(0) <= result.tables["risk_coverage"][0, 0] * counts.sum() + 0.5]
    return ((result.error[first].square() * counts[first]).sum() / counts[first].sum()).sqrt()


@pytest.mark.parametrize("sizes", [(300, 200), (7, 20), (1, 1)])
@pytest.mark.parametrize("shape", [torch.exp, torch.round, lambda z: (10 * z).exp(), torch.zeros_like])
def test_ood_scores(shape, sizes):
    torch.manual_seed(0)
    inside, outside = shape(torch.randn(sizes[0])), shape(torch.randn(sizes[1]) + 1)
    truth, scores = np.repeat([0, 1], sizes), torch.cat([inside, outside])
    false_positive_rate, recall, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)
    expected = metrics.roc_auc_score(truth, scores), false_positive_rate[recall >= 0.95][0]
    assert_close(diagnostics.compute_ood_scores(inside, outside), expected)


def test_ood_scores_need_both_sets():
    with pytest.raises(ValueError, match="Both sets"):
        diagnostics.compute_ood_scores(torch.ones(3), torch.ones(0))
