"""A result selects a threshold, and can be pickled, moved and returned from ``predict_step``."""

import pickle
from dataclasses import replace

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_mcdu import MCDropoutError, MCDropoutUncertainty, UncertaintyResult, estimate_uncertainty, load_result


def score_outputs(outputs, target=None, **settings):
    metric = MCDropoutUncertainty(**settings)
    metric.update(outputs, target)
    return metric.result()


@pytest.fixture(scope="module")
def result():
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(3000, 4, generator=generator)
    target = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    target[::3] = -100
    return score_outputs(logits + 0.1 * torch.randn(5, 3000, 4, generator=generator), target, head="logits")


def test_a_threshold_counts_only_the_labelled_samples(result, tmp_path):
    threshold, labelled = result.threshold(0.05), result.target != -100
    accepted = (result.confidence >= threshold.confidence)[labelled]
    assert threshold.coverage == accepted.double().mean()
    assert 0.02 < (result.pred != result.target)[labelled][accepted].double().mean() < 0.05
    assert result.threshold(0.05, confidence=0.9999).coverage < threshold.coverage < result.threshold(0.1).coverage
    assert load_result(result.save(tmp_path / "val")).threshold(0.05) == threshold


def test_threshold_raises_with_the_cause_if_no_guarantee_is_possible(result):
    outputs = torch.zeros(2, 400, 3)
    rejected = {
        "without labels": score_outputs(outputs, head="logits"),
        "regression": score_outputs(outputs[..., 0], torch.ones(400), task="regression"),
        "multilabel": score_outputs(outputs, torch.ones(400, 3), task="multilabel", head="logits"),
        "training set": replace(result, info=replace(result.info, role="train")),
        "adaptive": replace(result, info=replace(result.info, adaptive=True)),
    }
    for cause, rejected_result in rejected.items():
        with pytest.raises(MCDropoutError, match=cause):
            rejected_result.threshold(0.1)


def test_a_result_can_be_pickled_and_moved(result):
    assert pickle.loads(pickle.dumps(result)) == result
    assert result.to("meta").bald.is_meta
    assert not result.bald.is_meta


@pytest.mark.parametrize("wrap", [lambda result: result, lambda result: {"scores": [result]}], ids=["bare", "nested"])
def test_predict_step_can_return_a_result(wrap):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3))

        def predict_step(self, batch):
            return wrap(estimate_uncertainty(self.net, batch, 4))

    model, inputs = Module(), torch.randn(6, 4)
    trainer = L.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    expected = [estimate_uncertainty(model.net, batch, 4) for batch in inputs.split(3)]
    for returned, result in zip(trainer.predict(model, DataLoader(inputs, 3)), expected, strict=True):
        returned = returned if isinstance(returned, UncertaintyResult) else returned["scores"][0]
        torch.testing.assert_close(returned.columns, result.columns)
