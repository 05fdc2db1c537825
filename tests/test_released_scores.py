"""The scores are those that release 0.1.0 gave for the same passes, and for the same model and seed.

The fixture is what running this file wrote with that release installed. It is never rewritten.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutUncertainty, MCDropoutUncertaintyCallback, estimate_uncertainty

FIXTURE = Path(__file__).parent / "fixtures" / "v1" / "scores.jsonl"
TRAINER_OPTIONS = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
PASSES, SAMPLES = 8, 12


def make_normal(*shape, seed=0):
    """NumPy promises that this generator's numbers never change."""
    return torch.from_numpy(np.random.RandomState(seed).randn(*shape)).float()


def make_passes(*shape):
    return 2 * make_normal(SAMPLES, *shape) + make_normal(PASSES, SAMPLES, *shape, seed=1)


def make_labels(classes, *shape):
    """Classes, with -100 for the missing labels."""
    target = torch.from_numpy(np.random.RandomState(2).randint(classes, size=(SAMPLES, *shape))).long()
    return target.masked_fill(make_normal(SAMPLES, *shape, seed=3) > 1.2, -100)


def score_with_metric(task, preds, target, attention_mask=None, head="logits", **keywords):
    metric = MCDropoutUncertainty(task, head, top_k=4, **keywords)
    metric.update(preds, target, attention_mask=attention_mask)
    return metric.result()


class Module(L.LightningModule):
    def __init__(self, net, loss=nn.functional.cross_entropy):
        super().__init__()
        self.net, self.loss = net, loss
        for seed, weight in enumerate(self.parameters(), 10):
            weight.data = 0.5 * make_normal(*weight.shape, seed=seed)

    def forward(self, x):
        return self.net(x)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]))


def build_mlp():
    net = nn.Sequential(
        nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 8), nn.Dropout(0.1), nn.Linear(8, 3)
    )
    return Module(net), TensorDataset(make_normal(SAMPLES, 4), make_labels(3)), None


def build_segmenter():
    net = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Dropout2d(0.25), nn.Conv2d(6, 3, 1))
    return Module(net), TensorDataset(make_normal(SAMPLES, 1, 4, 4), make_labels(3, 4, 4)), "segmentation"


def build_tagger():
    net = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True), nn.Linear(8, 3))
    module = Module(net, lambda logits, target: nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten()))
    return module, TensorDataset(make_normal(SAMPLES, 5, 8), make_labels(3, 5)), "tokens"


def build_regressor():
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))
    return (
        Module(net, nn.functional.mse_loss),
        TensorDataset(make_normal(SAMPLES, 4), make_normal(SAMPLES, 1)),
        "regression",
    )


def score_with_estimate(build, **keywords):
    module, data, task = build()
    return estimate_uncertainty(module, data, PASSES, task=task, top_k=4, **keywords)


def score_with_callback(build):
    module, data, task = build()
    with tempfile.TemporaryDirectory() as directory:
        callback = MCDropoutUncertaintyCallback(PASSES, task=task, top_k=4, export_dir=directory)
        L.Trainer(callbacks=[callback], **TRAINER_OPTIONS).validate(module, DataLoader(data, 5), verbose=False)
    return callback.results["val"]


MODELS = {"mlp": build_mlp, "segmenter": build_segmenter, "tagger": build_tagger, "regressor": build_regressor}
RULES = ("bald", "power_bald", "margin_bald", "batch_bald", "entropy", "margin", "variation_ratio", "random")
CASES = {
    "multiclass": partial(score_with_metric, "multiclass", make_passes(3), make_labels(3), temperature=1.5),
    "probabilities": partial(
        score_with_metric, None, make_passes(3).softmax(2), make_labels(3), head="probs", temperature=2
    ),
    "soft targets": partial(
        score_with_metric, "multiclass", make_passes(3), make_normal(SAMPLES, 3, seed=4).softmax(1)
    ),
    "binary": partial(score_with_metric, "binary", make_passes(), make_labels(2)),
    "multilabel": partial(score_with_metric, "multilabel", make_passes(4), make_labels(2, 4), reduction="sum"),
    "segmentation": partial(
        score_with_metric, "segmentation", make_passes(3, 4, 4), make_labels(3, 4, 4), reduction="max"
    ),
    "tokens": partial(
        score_with_metric, "tokens", make_passes(5, 3), make_labels(3, 5), make_normal(SAMPLES, 5, seed=5) < 1
    ),
    "regression": partial(score_with_metric, "regression", make_passes(2), make_normal(SAMPLES, 2, seed=6)),
    "variances": partial(
        score_with_metric, "regression", (make_passes(), make_passes().abs()), make_normal(SAMPLES, seed=6)
    ),
    **{f"estimate {name}": partial(score_with_estimate, build) for name, build in MODELS.items()},
    **{f"callback {name}": partial(score_with_callback, build) for name, build in MODELS.items()},
    **{f"pool {rule}": partial(score_with_estimate, build_mlp, acquisition=rule, seed=7) for rule in RULES},
}


def flatten_result(result):
    tensors = {**result.columns, "queue": result.queue, "picks": result.picks}
    values_by_name = {name: tensor.tolist() for name, tensor in tensors.items()}
    return values_by_name | {f"summary/{name}": value for name, value in result.summary.items() if name != "seconds"}


@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_those_of_release_0_1(case):
    expected = dict(map(json.loads, FIXTURE.read_text().splitlines()))[case]
    actual = flatten_result(CASES[case]())
    assert expected.keys() <= actual.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-6, err_msg=name)


if __name__ == "__main__":
    with FIXTURE.open("x") as file:
        for case, run in CASES.items():
            rounded = json.loads(
                json.dumps(flatten_result(run())), parse_float=lambda text: float(f"{float(text):.7g}")
            )
            print(json.dumps([case, rounded]), file=file)
