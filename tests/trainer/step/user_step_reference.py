"""Fit a user's LightningModule with the callback, and compare the results with a loop in plain torch."""

from dataclasses import dataclass

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_mcdu import MCDropoutUncertaintyCallback

SAMPLE_COUNT = 25  # the last batch has one sample
BATCH_SIZE = 8
PASS_COUNT = 40
EPISTEMIC_TOLERANCE = 0.3


@dataclass
class Expected:
    """One output: `prediction` is `[batch, ..., classes]` logits, or regression means shaped like `target`."""

    task: str
    prediction: torch.Tensor
    target: torch.Tensor
    mask: torch.Tensor | None = None
    variance: torch.Tensor | None = None

    def get_mask(self):
        return torch.ones_like(self.target, dtype=torch.bool) if self.mask is None else self.mask.bool()


class UserModule(L.LightningModule):
    """A case defines `make_sample`, `compute_loss` or the steps, and `compute_expected` (primary output first)."""

    input_fields = None  # the indices or keys of an unlabelled sample; None: no pool and no `predict`
    precision = "32-true"
    tolerance = 1e-4
    collate = staticmethod(default_collate)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch), batch_size=BATCH_SIZE)

    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], 0.02)


def make_mlp(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 24), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, output_size))


def make_segmenter(class_count):
    return nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(12, class_count, 1))


def make_cnn(output_size):
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), make_mlp(36, output_size))


def draw_label(class_count):
    return torch.randint(class_count, ())


def to_two_logits(logit):
    return torch.stack([torch.zeros_like(logit), logit], -1)


def drop_labels(sample, input_fields):
    if isinstance(sample, dict):
        return {key: sample[key] for key in input_fields}
    return tuple(sample[index] for index in input_fields)


def make_samples(module):
    return [module.make_sample() for _ in range(SAMPLE_COUNT)]


def make_loader(module, samples, **options):
    return DataLoader(samples, BATCH_SIZE, collate_fn=module.collate, **options)


def fit_module(module, samples, pool=None):
    callback = MCDropoutUncertaintyCallback(num_passes=PASS_COUNT, pool=pool)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        precision=module.precision,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train_loader = make_loader(module, make_samples(module), shuffle=True, drop_last=True)
    trainer.fit(module, train_loader, make_loader(module, samples))
    return trainer, callback


def compute_entropy(probabilities):
    return torch.special.entr(probabilities).sum(-1)


def average_samples(values, mask):
    """Return the mean over samples of each sample's mean over `mask`."""
    sums = values.where(mask, 0).reshape(len(mask), -1).sum(1)
    return (sums / mask.reshape(len(mask), -1).sum(1)).nanmean().item()


@torch.no_grad()
def compute_references(module, samples):
    """Return the task, the exact scores with dropout off and the mean epistemic score of each output."""
    batch = module.collate(samples)
    with torch.autocast("cpu", torch.bfloat16, enabled=module.precision == "bf16-mixed"):
        outputs = module.eval().compute_expected(batch)
        module.train()
        for layer in module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        passes = [module.compute_expected(batch) for _ in range(PASS_COUNT)]
    module.eval()
    return [
        summarise_output(output, torch.stack([one_pass[index].prediction.float() for one_pass in passes]))
        for index, output in enumerate(outputs)
    ]


def summarise_output(output, passes):
    mask = output.get_mask()
    prediction = output.prediction.float()[mask]
    target = output.target[mask]
    if output.task == "regression":
        exact = {"dropout_off_rmse": (prediction - target).square().mean().sqrt().item()}
        loose = {"epistemic_variance": average_samples(passes.var(0, correction=0), mask)}
        if output.variance is not None:
            loose["aleatoric_variance"] = average_samples(output.variance, mask)
        return output.task, exact, loose
    exact = {
        "label_count": len(target),
        "dropout_off_accuracy": (prediction.argmax(-1) == target).float().mean().item(),
        "dropout_off_nll": nn.functional.cross_entropy(prediction, target.long()).item(),
    }
    probabilities = passes.softmax(-1)
    bald = compute_entropy(probabilities.mean(0)) - compute_entropy(probabilities).mean(0)
    return output.task, exact, {"bald": average_samples(bald, mask)}


def assert_matches_reference(result, reference, tolerance, *, labelled):
    task, exact, loose = reference
    summary = dict(result.summary)
    summary["label_count"] = summary.get("num_correct", 0) + summary.get("num_incorrect", 0)
    description = f"dataset {result.info.name!r}, scored {result.info.watched}"
    description += f": expected {reference}, got {result.info.task!r} with {summary}"
    assert result.info.task == task, description
    if labelled:
        assert {key: summary.get(key) for key in exact} == pytest.approx(exact, rel=tolerance), description
    assert {key: summary.get(key) for key in loose} == pytest.approx(loose, rel=EPISTEMIC_TOLERANCE), description


def assert_scored_correctly(module_class):
    torch.manual_seed(0)
    module = module_class()
    samples = make_samples(module)
    pool = None
    if module.input_fields is not None:
        pool = [drop_labels(sample, module.input_fields) for sample in samples]
    trainer, callback = fit_module(module, samples, pool)
    dataset_names = ["val"]
    if pool is not None:
        trainer.predict(module, make_loader(module, pool))
        dataset_names += ["pool", "predict"]
    references = compute_references(module, samples)
    for name in dataset_names:
        results = list(callback.results[name].outputs.values())
        assert len(results) == len(references), (name, list(callback.results[name].outputs))
        for result, reference in zip(results, references, strict=True):
            assert_matches_reference(result, reference, module.tolerance, labelled=name == "val")
