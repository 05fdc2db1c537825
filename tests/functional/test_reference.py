"""The reference of `novelty` and `error_prob`, against naive refits, SciPy and scikit-learn."""

import io

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

from lightning_mcdu import MCDropoutError
from lightning_mcdu.functional.distances import (
    ABSENT,
    compute_group_distances,
    fit_gaussians,
    group_points,
    project_embeddings,
)
from lightning_mcdu.functional.expected_error import Estimates, apply_expected_error, fit_expected_error
from lightning_mcdu.functional.logistic import fit_logistic
from lightning_mcdu.functional.reference import (
    MAX_FIT_COUNT,
    Predictions,
    apply_reference,
    fit_reference,
    select_fit_rows,
)


def make_samples(count, seed=0, class_count=4):
    """Return embeddings of clusters, predictions of which a fifth are random, and the labels."""
    centres = torch.randn(class_count, 200, generator=torch.Generator().manual_seed(99))
    torch.manual_seed(seed)
    target = torch.randint(class_count, (count,))
    wide = centres[target] + torch.randn(count, 200)
    pred = target.where(torch.rand(count) < 0.8, torch.randint(class_count, (count,)))
    return [wide, wide[:, :6].relu()], Predictions(pred, torch.rand(count, 2)), target


def select_samples(predictions, rows):
    return Predictions(predictions.pred[rows], predictions.confidences[rows])


@pytest.mark.parametrize("class_count", [1, 3, 400])
def test_groups_give_the_distance_to_the_nearest_point_of_each_class(class_count):
    torch.manual_seed(0)
    points = torch.randn(1, 500, 6)
    labels = (class_count * torch.rand(500) ** 3).long()
    queries = torch.randn(1, 9, 6)
    grouped_points, group_labels = group_points(points, labels)
    distances = compute_group_distances(queries, grouped_points, len(group_labels))[0]
    assert grouped_points.shape[1] <= 500 * 9 / 8
    for label in labels.unique():
        expected = cdist(queries[0], points[0, labels == label], "sqeuclidean").min(1)
        np.testing.assert_allclose(distances[:, group_labels == label].amin(1), expected, atol=1e-4)


def test_leave_one_out_distances_equal_those_of_a_refit():
    torch.manual_seed(0)
    features = torch.randn(1, 60, 5, dtype=torch.float64) @ torch.randn(5, 5, dtype=torch.float64)
    classes = torch.cat([torch.arange(59) % 3, torch.tensor([3])])
    _, distances = fit_gaussians(features, classes, 5, torch.full((60,), True))
    points, labels = features[0].numpy(), classes.numpy()

    def compute_scatter(is_included):
        groups = [points[is_included & (labels == label)] for label in range(3)]
        residuals = np.concatenate([group - group.mean(0) for group in groups])
        return residuals.T @ residuals / 56, np.stack([group.mean(0) for group in groups])

    ridge = (0.1 * np.trace(compute_scatter(np.full(60, True))[0]) / 5 + 1e-8) * np.eye(5)
    for row in range(60):
        scatter, means = compute_scatter(np.arange(60) != row)
        expected = cdist(points[row : row + 1], means, "mahalanobis", VI=np.linalg.inv(scatter + ridge))[0] ** 2
        np.testing.assert_allclose(distances[0, row, :3], expected, rtol=1e-6)
    assert (distances[0, :, 4] > ABSENT / 2).all()
    assert (distances[0, :, 3] > ABSENT / 2).tolist() == [False] * 59 + [True]


def test_logistic_regression_equals_scikit_learn():
    torch.manual_seed(0)
    inputs = torch.randn(2, 300, 3) * torch.tensor([1, 10, 0.1]) + 5
    outcomes = inputs[0, :, 0] + torch.randn(300) > 5.5
    is_included = torch.rand(2, 300) < 0.7
    weights, intercepts = fit_logistic(inputs, outcomes, is_included)
    for problem, mask in enumerate(is_included):
        values = inputs[problem, mask].double()
        standardised = (values - values.mean(0)) / values.std(0, correction=0)
        expected = LogisticRegression(tol=1e-9).fit(standardised, outcomes[mask]).predict_proba(standardised)[:, 1]
        probs = (inputs[problem, mask] @ weights[problem] + intercepts[problem]).sigmoid()
        np.testing.assert_allclose(probs, expected, atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 4, 150])
def test_a_fold_is_scored_by_a_reference_of_the_other_folds(class_count):
    embeddings, predictions, target = make_samples(500, class_count=class_count)
    features = project_embeddings(embeddings)
    target[::7] = -100
    _, scores = fit_reference(features, predictions, target)
    is_in_fold = torch.arange(500) % 5 == 2
    reference, _ = fit_reference(features[~is_in_fold], select_samples(predictions, ~is_in_fold), target[~is_in_fold])
    expected = apply_reference(reference, features[is_in_fold], select_samples(predictions, is_in_fold))
    assert set(expected) == {"novelty", "error_prob"}
    torch.testing.assert_close({name: score[is_in_fold] for name, score in scores.items()}, expected, atol=1e-3, rtol=0)


def test_scores_are_standardised_and_calibrated_on_new_samples():
    embeddings, predictions, target = make_samples(1500)
    reference, _ = fit_reference(project_embeddings(embeddings), predictions, target)
    embeddings, predictions, target = make_samples(3000, seed=1)
    scores = apply_reference(reference, project_embeddings(embeddings), predictions)
    is_error = predictions.pred != target
    assert float(scores["novelty"].mean()) == pytest.approx(0, abs=0.1)
    assert float(scores["novelty"].std()) == pytest.approx(1, abs=0.1)
    assert float(scores["error_prob"].mean()) == pytest.approx(float(is_error.float().mean()), abs=0.01)
    assert roc_auc_score(is_error, scores["error_prob"]) > 0.99  # the confidences are noise
    scaled = apply_reference(reference, project_embeddings([10 * embedding for embedding in embeddings]))
    assert scaled["novelty"].median() > 3


def test_too_few_samples_raise_and_too_few_errors_omit_error_prob():
    embeddings, predictions, _ = make_samples(50)
    features = project_embeddings(embeddings)
    with pytest.raises(MCDropoutError, match="at least 50 samples; got 49"):
        fit_reference(features[:49])
    for error_count, has_error_prob in ((9, False), (10, True), (40, True), (41, False)):
        target = predictions.pred + (torch.arange(50) < error_count)
        reference, scores = fit_reference(features, predictions, target)
        assert ("error_prob" in scores) == has_error_prob
        assert scores.keys() == apply_reference(reference, features, predictions).keys()


@pytest.mark.parametrize("value", [0.0, 1.0, 1e30, torch.nan, torch.inf])
@pytest.mark.parametrize("class_count", [1, 3, 100])
def test_degenerate_embeddings_give_finite_scores(value, class_count):
    features = project_embeddings([torch.full((100, 1), value), torch.full((100, 300), value)])
    target = torch.arange(100) % class_count
    predictions = Predictions(target + (torch.arange(100) < 30), torch.ones(100, 1))
    reference, scores = fit_reference(features, predictions, target)
    new_scores = apply_reference(reference, features + 1, predictions)
    assert torch.stack([*scores.values(), *new_scores.values()]).isfinite().all()


def test_the_sketch_preserves_distances():
    torch.manual_seed(0)
    embeddings = torch.randn(50, 2048).relu()
    features = project_embeddings([embeddings])[:, 0]
    ratios = torch.pdist(features[:, :-1] * features[:, -1:].exp()) / torch.pdist(embeddings)
    norm_ratios = features[:, -1].exp() / embeddings.norm(dim=1)
    assert 0.7 < ratios.min() < ratios.max() < 1.3
    assert 0.7 < norm_ratios.min() < norm_ratios.max() < 1.3


def test_the_fitted_samples_are_bounded_and_do_not_depend_on_the_order():
    index = torch.arange(20_000)
    shuffled = index[torch.randperm(20_000)]
    selected = index[select_fit_rows(index)]
    assert len(selected) == MAX_FIT_COUNT
    assert selected.equal(shuffled[select_fit_rows(shuffled)])
    assert float(selected.float().mean()) == pytest.approx(10_000, abs=400)


@pytest.mark.parametrize("unit", [1.0, 1e6, 1e-6])
def test_a_fold_s_expected_error_is_from_the_other_folds_in_any_unit(unit):
    torch.manual_seed(0)
    features = torch.randn(200, 2, 3)
    pred, variance = torch.randn(200), torch.rand(200)
    target = pred + torch.randn(200) * features[:, 0, 0].exp()
    _, scores = fit_expected_error(features, Estimates(unit * pred, unit**2 * variance), unit * target)
    rows = torch.arange(200) % 5 == 1
    reference, _ = fit_expected_error(features[~rows], Estimates(pred[~rows], variance[~rows]), target[~rows])
    expected = apply_expected_error(reference, features[rows], Estimates(pred[rows], variance[rows]))
    torch.testing.assert_close(scores[rows] / unit, expected, rtol=1e-3, atol=0)


def test_a_perfect_regression_expects_no_error():
    zeros = torch.zeros(50)
    _, scores = fit_expected_error(torch.ones(50, 1, 2), Estimates(zeros, zeros), zeros)
    assert scores.max() < 1e-12


class Scorer(nn.Module):
    def __init__(self, reference):
        super().__init__()
        for name, tensor in reference.items():
            self.register_buffer(name, tensor)

    def forward(self, wide, narrow, pred, confidences):
        return apply_reference(
            dict(self.named_buffers()), project_embeddings([wide, narrow]), Predictions(pred, confidences)
        )


def test_a_saved_reference_can_be_exported_and_compiled():
    embeddings, predictions, target = make_samples(100)
    file = io.BytesIO()
    torch.save(fit_reference(project_embeddings(embeddings), predictions, target)[0], file)
    scorer = Scorer(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    shapes = [{0: torch.export.Dim("batch")}] * 4
    exported = torch.export.export(scorer, (*embeddings, *predictions), dynamic_shapes=shapes).module()
    embeddings, predictions, _ = make_samples(7, seed=1)
    expected = scorer(*embeddings, *predictions)
    torch.testing.assert_close(exported(*embeddings, *predictions), expected)
    compiled = torch.compile(scorer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*embeddings, *predictions), expected)
