"""Tiny models, data and Trainers that the tests of the callback share."""

import random

import lightning as L
import pytest
import torch
from scipy import special, stats
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_mcdu import MCDropoutUncertaintyCallback, estimate_uncertainty, sample_passes

PASS_COUNT = 6
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def call_seeded(make, seed=0):
    """What ``make`` returns under a fixed seed."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return make()


def make_mlp(outputs=3, *tail, seed=0):
    return call_seeded(lambda: nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.4), nn.Linear(16, outputs), *tail), seed)


def make_dataset(count=21, seed=0):
    inputs = call_seeded(lambda: 3 * torch.randn(count, 4), seed)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def make_loader(data=None, batch_size=8, **options):
    return DataLoader(make_dataset() if data is None else data, batch_size, **options)


class SampleDataset(Dataset):
    """``make_dataset`` sample by sample, each as ``shape(inputs, label, position)`` makes it."""

    def __init__(self, count=21, shape=None):
        self.points, self.shape, self.loads = make_dataset(count), shape, []

    def __len__(self):
        return len(self.points)

    def __getitem__(self, position):
        self.loads.append(position)
        return self.shape(*self.points[position], position) if self.shape else self.points[position]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[position] for position in range(len(self.data)))


class BucketSampler(torch.utils.data.Sampler):
    """A batch sampler that shuffles its lists in place and counts epochs."""

    def __init__(self):
        self.buckets, self.epoch = [list(range(start, 21, 3)) for start in range(3)], 0

    def __iter__(self):
        self.epoch += 1
        for bucket in self.buckets:
            random.Random(self.epoch).shuffle(bucket)
        random.shuffle(self.buckets)
        return iter(self.buckets)

    def __len__(self):
        return 3


class Classifier(L.LightningModule):
    """``step(module, batch)`` replaces the body of the validation step."""

    def __init__(self, net=None, step=None):
        super().__init__()
        self.net, self.step, self.losses = make_mlp() if net is None else net, step, []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx=0, dataloader_idx=0):
        loss = self.step(self, batch) if self.step else cross_entropy(self(batch[0]), batch[1])
        if loss is not None:
            self.losses.append(float(loss.sum()))
            self.log("val_loss", loss.sum(), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class StepModule(Classifier):
    """Trains with `loss(module, *batch)`. It validates with `evaluate`, by default the same."""

    def __init__(self, net, loss, evaluate=None):
        super().__init__(net, lambda module, batch: (evaluate or loss)(module, *batch))
        self.loss = loss
        self.other = call_seeded(lambda: nn.Linear(1, 1))
        self.scale = nn.Parameter(torch.tensor(1.005))

    def training_step(self, batch):
        return self.loss(self, *batch)


def noop_step(module, batch):
    """A step for batches that the default one cannot read."""


def make_callback(num_passes=PASS_COUNT, **settings):
    return MCDropoutUncertaintyCallback(num_passes, **settings)


def make_trainer(*callbacks, **options):
    return L.Trainer(**QUIET | {"max_epochs": 1, "accelerator": "cpu", "callbacks": list(callbacks)} | options)


def fit(model, *callbacks, train=None, val=None, ckpt_path=None, **options):
    """``val=()`` trains without validation."""
    run = make_trainer(*callbacks, **options)
    val = make_loader() if val is None else None if val == () else val
    run.fit(model, make_loader() if train is None else train, val, ckpt_path=ckpt_path)
    return run


def validate(model, data=None, options=None, **settings):
    """The results of one validation."""
    callback = make_callback(**settings)
    make_trainer(callback, **options or {}).validate(model, make_loader() if data is None else data, verbose=False)
    return callback.results


def _wrapped(model):
    """Masks depend on the layers' names."""
    return Classifier(model) if isinstance(model, nn.Sequential) else model


def sample_reference_passes(net, inputs):
    return sample_passes(_wrapped(net), inputs, PASS_COUNT)


def estimate(model, data=None, num_passes=PASS_COUNT, **settings):
    return estimate_uncertainty(_wrapped(model), make_dataset() if data is None else data, num_passes, **settings)


def compute_reference_scores(net, inputs, temperature=1.0):
    """The scores by SciPy, in float64."""
    probs = special.softmax(sample_reference_passes(net, inputs).double().numpy() / temperature, -1)
    total, aleatoric = stats.entropy(probs.mean(0), axis=-1), stats.entropy(probs, axis=-1).mean(0)
    return {
        "predictive_entropy": total,
        "expected_entropy": aleatoric,
        "bald": total - aleatoric,
        "confidence": probs.mean(0).max(-1),
        "pred": probs.mean(0).argmax(-1),
    }


def assert_results_close(result, expected, tolerance=2e-5):
    assert len(expected)
    close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
    # Validation sets and probes are always compared with dropout off; other sets only if they have labels.
    extra = "dropout_off_" if "dropout_off_entropy" not in expected.columns else "no such prefix"
    columns = {name: column for name, column in result.columns.items() if not name.startswith(extra)}
    torch.testing.assert_close(columns, dict(expected.columns), **close)
    summary, expected_summary = (
        {
            key: value
            for key, value in each.summary.items()
            if not key.startswith(("seconds", extra)) and "ood_" not in key
        }
        for each in (result, expected)
    )
    assert summary == pytest.approx(expected_summary, abs=tolerance, rel=tolerance), (summary, expected_summary)
