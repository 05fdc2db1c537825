import math
import re

import pytest
import torch
from serving_tools import assert_outputs_close, draw_classes, make_mlp, train_classifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError, MCDropoutPredictor, estimate_uncertainty


@pytest.fixture(scope="module")
def predictor():
    return MCDropoutPredictor(train_classifier(), 8)


class GaussianRegressor(nn.Module):
    """Predicts two values. The noise of both grows with the last input."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.05)
        self.mean = nn.Linear(3, 2)

    def forward(self, inputs):
        return self.mean(self.drop(inputs)), inputs[:, 2:].exp().square()

    def draw_samples(self, sample_count):
        inputs = torch.randn(sample_count, 3)
        with torch.no_grad():
            return inputs, self.mean(inputs) + torch.tensor([1, 5]) * inputs[:, 2:].exp() * torch.randn(sample_count, 2)


def test_scores_equal_those_of_estimate_uncertainty(calibrated_predictor):
    inputs = draw_classes(50, seed=2).tensors[0]
    outputs = calibrated_predictor(inputs)
    temperature = calibrated_predictor.temperature
    result = estimate_uncertainty(calibrated_predictor.model, inputs, masks="shared", temperature=temperature)
    assert temperature != 1
    assert list(outputs) == [
        *("pred", "probs", "predictive_entropy", "bald", "novelty", "error_prob", "prediction_set", "is_accepted")
    ]
    for name in ("pred", "predictive_entropy", "bald"):
        torch.testing.assert_close(outputs[name], getattr(result, name), atol=1e-5, rtol=0)
    torch.testing.assert_close(outputs["probs"].amax(1), result.confidence)


def test_error_prob_is_calibrated_and_accepted_predictions_meet_max_error(calibrated_predictor):
    inputs, labels = draw_classes(5000, seed=2).tensors
    outputs = calibrated_predictor(inputs)
    errors = (outputs["pred"] != labels).float()
    assert errors.mean() > 0.1 > errors[outputs["is_accepted"]].mean()
    assert outputs["is_accepted"].float().mean() > 0.6
    assert float(outputs["error_prob"].mean()) == pytest.approx(float(errors.mean()), abs=0.03)
    assert calibrated_predictor(inputs - 8)["novelty"].median() > outputs["novelty"].quantile(0.99)


def test_sets_have_the_stated_coverage_over_small_calibration_sets(predictor):
    inputs, labels = draw_classes(1000, seed=2).tensors
    coverages = []
    for seed in range(10, 18):
        sets = predictor.calibrate(draw_classes(200, seed), 0.8)(inputs)["prediction_set"]
        coverages.append(sets[torch.arange(1000), labels].float().mean())
    assert float(torch.stack(coverages).mean()) == pytest.approx(0.8, abs=0.03)


def test_per_class_covers_the_rare_class(predictor):
    inputs, labels = draw_classes(4000, seed=2).tensors
    coverages = {}
    for per_class in (False, True):
        sets = predictor.calibrate(draw_classes(3000, seed=3), per_class=per_class)(inputs)["prediction_set"]
        coverages[per_class] = [float(sets[labels == label, label].float().mean()) for label in range(3)]
    assert coverages[False][2] < 0.8
    assert coverages[True] == pytest.approx([0.9] * 3, abs=0.05)


def test_a_single_logit_gets_sets_of_two_classes():
    torch.manual_seed(0)
    inputs = 2 * torch.randn(3000, 1)
    labels = torch.bernoulli(inputs.sigmoid())
    with pytest.warns(UserWarning, match="no `novelty`"):
        predictor = MCDropoutPredictor(nn.Dropout(0.1)).calibrate(TensorDataset(inputs[:1000], labels[:1000]))
    outputs = predictor(inputs[1000:])
    assert outputs["prediction_set"].shape == (2000, 2)
    assert outputs["prediction_set"].gather(1, labels[1000:].long()).float().mean() == pytest.approx(0.9, abs=0.03)
    torch.testing.assert_close(outputs["error_prob"], 1 - outputs["probs"].amax(1))


def test_intervals_cover_each_output_and_follow_the_variance():
    torch.manual_seed(0)
    model = GaussianRegressor()
    inputs, targets = model.draw_samples(2000)
    targets[::3, 1] = math.nan
    predictor = MCDropoutPredictor(model, 8, task="regression").calibrate(TensorDataset(inputs, targets), 0.95)
    inputs, targets = model.draw_samples(4000)
    outputs = predictor(inputs)
    is_covered = (outputs["lower"] <= targets) & (targets <= outputs["upper"])
    assert is_covered.float().mean(0).tolist() == pytest.approx([0.95, 0.95], abs=0.02)
    widths = outputs["upper"] - outputs["lower"]
    assert (widths[inputs[:, 2] > 1].mean(0) > 5 * widths[inputs[:, 2] < -1].mean(0)).all()
    assert (widths.mean(0) < 2 * (targets - outputs["pred"]).abs().quantile(0.95, 0)).all()  # a constant width
    result = estimate_uncertainty(model, inputs[:20], 8, task="regression", masks="shared")
    torch.testing.assert_close(outputs["epistemic_variance"][:20].mean(1), result.epistemic_variance)
    exported = torch.export.export(predictor, (inputs[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_outputs_close(exported.module()(inputs), outputs)


@pytest.mark.filterwarnings("ignore:The predictor keeps a temperature")
@pytest.mark.parametrize("keywords", [{"coverage": 0.9}, {"coverage": 0.995}, {"max_error": 0.02}], ids=str)
def test_too_few_samples_raise_with_the_exact_number_needed(predictor, keywords):
    inputs = 4 * torch.eye(4)[torch.arange(400) % 2] + torch.linspace(0, 0.1, 400)[:, None]
    labels = predictor(inputs)["pred"]
    with pytest.raises(MCDropoutError, match=r"needs at least \d+ labelled samples; got 20") as error:
        predictor.calibrate(TensorDataset(inputs[:20], labels[:20]), **keywords)
    count = int(re.search(r"at least (\d+)", str(error.value))[1])
    predictor.calibrate(TensorDataset(inputs[:count], labels[:count]), **keywords)
    labels[0] = -100
    with pytest.raises(MCDropoutError, match=f"at least {count} labelled samples; got {count - 1}"):
        predictor.calibrate(TensorDataset(inputs[:count], labels[:count]), **keywords)


def test_a_failed_calibration_leaves_the_previous_one(predictor):
    data = draw_classes(200, seed=4)
    inputs, labels = data.tensors
    expected = predictor.calibrate(data)(inputs)
    failures = {
        r"needs 49 labels of each class.*class 2 has": (data, {"per_class": True, "coverage": 0.98}),
        "`coverage` must be a number between": (data, {"coverage": 90}),
        "`data` needs labels": (inputs, {}),
        "Labels must be whole numbers from 0 to 2": (TensorDataset(inputs, labels + 1), {}),
        "NaN for 1 of the 200": (TensorDataset(inputs.index_fill(0, torch.tensor(9), math.nan), labels), {}),
        "No threshold guarantees": (data, {"max_error": 0.025}),
        "got 0": (DataLoader(TensorDataset(inputs, torch.full_like(labels, -100)), 64), {}),
    }
    for message, (bad_data, keywords) in failures.items():
        with pytest.raises(MCDropoutError, match=message):
            predictor.calibrate(bad_data, **keywords)
    assert_outputs_close(predictor(inputs), expected)
    assert_outputs_close(predictor.calibrate(list(DataLoader(data, 7)))(inputs), expected)


def test_a_non_finite_request_is_not_accepted_and_excludes_no_class(calibrated_predictor):
    outputs = calibrated_predictor(torch.full((1, 4), math.nan))
    assert outputs["prediction_set"].all()
    assert not outputs["is_accepted"].any()


def test_unsupported_keywords_raise_before_any_work():
    with pytest.raises(MCDropoutError, match="`task` must be one of"):
        MCDropoutPredictor(make_mlp(), task="segmentation")
    with pytest.raises(MCDropoutError, match="need classes"):
        MCDropoutPredictor(make_mlp(), task="regression").calibrate(None, max_error=0.1)
