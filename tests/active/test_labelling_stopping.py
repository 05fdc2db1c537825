"""The evidence that ``status`` shows, and its advice on when to stop."""

import lightning as L
import pytest
import torch
from labelling_helpers import CLASS_NAMES, make_model, open_project, score_pool
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError, MCDropoutUncertaintyCallback, estimate_uncertainty
from lightning_mcdu.active.labelling.stopping import Evidence, recommend_stopping

pytestmark = pytest.mark.usefixtures("use_temporary_directory")

IDS = [f"{number}.png" for number in range(400)]


def test_fresh_labels_test_the_model_that_picked_them():
    project = open_project(IDS)
    validation_set = TensorDataset(torch.eye(3).repeat(2, 1)[:4], torch.tensor([0, 1, 2, 1]))
    validation = estimate_uncertainty(make_model(torch.eye(3)), validation_set, 2)
    advice = []
    for start, error_count in ((0, 0), (100, 40), (200, 10)):
        picks = range(start, start + 100)
        project.write_sheet(score_pool(project, picks=picks), validation=validation if start else None)
        project.label({IDS[index]: CLASS_NAMES[(index + (index < start + error_count)) % 3] for index in picks})
        advice.append(open_project(IDS).status().recommendation)
    status = project.status()
    assert [item.agreement for item in status.rounds] == pytest.approx([1, 0.6, 0.9])
    assert ["validation", "accuracy", "-", "75.0%", "75.0%"] in [line.split() for line in str(status).splitlines()]
    assert advice[0] == "Continue: too few fresh labels have tested a trained model to tell."
    assert advice[2] == "Stop: the model already predicted 90% of the last 100 picks."
    assert (status.should_stop, advice[2] in str(status)) == (True, True)
    with pytest.raises(MCDropoutError, match="no accuracy or RMSE"):
        project.write_sheet(score_pool(project), validation=score_pool(project))


def test_validation_data_that_is_scored_with_the_pool_gives_the_validation_score():
    project = open_project(IDS)
    validation_set = TensorDataset(torch.eye(3)[[0, 1, 2, 0] * 25], torch.tensor([0, 1, 2, 1] * 25))
    project.write_sheet(score_pool(project, validation=validation_set))
    assert project.status().rounds[0].validation == {"accuracy": 0.75}


def make_rounds(agreement, changed=0.1, errors=(None,) * 8, picks_are_hard=True, rare_count=50):
    """Return rounds of 100 picks, of which ``rare_count`` are suggested as "b". ``agreement`` are right."""
    suggestions = ["b"] * rare_count + ["a"] * (100 - rare_count)
    pairs = [(name, name if position < agreement else "c") for position, name in enumerate(suggestions)]
    return [Evidence(100 * number, pairs, picks_are_hard, changed, error) for number, error in enumerate(errors)]


@pytest.mark.parametrize(
    ("rounds", "should_stop", "reason"),
    [
        (make_rounds(60), False, "still correct"),
        (make_rounds(90), True, "predicted 90% of the last 200"),
        (make_rounds(90, picks_are_hard=False), False, "still correct"),
        (make_rounds(90, rare_count=2), False, "still correct"),
        (make_rounds(95, changed=0, rare_count=0), False, "same label"),
        (make_rounds(60, changed=0.01), True, "hardly changed"),
        (make_rounds(60, changed=0.02, errors=[0.2] * 8), True, "doubling"),
        (make_rounds(60, errors=[0.2] * 8), False, "still correct"),
        (make_rounds(60, changed=0.02, errors=[0.3 - number / 100 for number in range(8)]), False, "still correct"),
        (make_rounds(90, errors=[0.2] * 7 + [0.1]), False, "still improving"),
    ],
)
def test_the_advice_follows_the_evidence(rounds, should_stop, reason):
    advice = recommend_stopping(rounds, 100 * len(rounds))
    assert advice.should_stop == should_stop
    assert reason in advice.reason


@pytest.mark.parametrize(("changed", "should_stop"), [(0.02, False), (0.01, True)])
def test_a_regression_stops_only_when_its_predictions_have_settled(changed, should_stop):
    advice = recommend_stopping(make_rounds(90, changed, errors=[0.2] * 8), 800, is_regression=True)
    assert advice.should_stop == should_stop


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_the_callback_gives_the_suggestions_and_the_validation_score(task):
    losses = {
        "multiclass": torch.nn.functional.cross_entropy,
        "multilabel": torch.nn.functional.binary_cross_entropy_with_logits,
        "regression": lambda outputs, targets: torch.nn.functional.mse_loss(outputs[:, 0], targets),
    }

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = (
                make_model(torch.tensor([[1.0, 2, 3]])) if task == "regression" else make_model(9 * torch.eye(3), -4)
            )

        def validation_step(self, batch):
            self.log("loss", losses[task](self.net(batch[0]), batch[1]))

    project = open_project(IDS[:9], task=task)
    labels = [1, 2, 3] if task == "regression" else CLASS_NAMES
    project.label(dict(zip(IDS, labels, strict=False)))
    callback = MCDropoutUncertaintyCallback(num_passes=2, pool=project, num_picks=3)
    trainer = L.Trainer(callbacks=[callback], logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.validate(Module(), DataLoader(project.labelled, 3), verbose=False)
    project.write_sheet(callback.results["pool"])
    project.label({IDS[index]: labels[index % 3] for index in callback.results["pool"].picks})
    latest = project.status().rounds[-1]
    assert latest.agreement == pytest.approx(1)
    assert latest.validation == pytest.approx({"rmse": 0} if task == "regression" else {"accuracy": 1}, abs=1e-5)
