"""How many of 200 flipped labels among 4,000 each ranking puts in its top 200.

    python -m benchmarks.wrong_labels

`history.suspects()` comes from one training. cleanlab ranks out-of-sample probabilities, from five trainings of the
same network. It needs cleanlab, mlxtend and Debian's dataset-fashion-mnist.
"""

import logging
import tempfile
import warnings

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.image_sets import load_fashion_mnist, load_mnist
from lightning_mcdu import MCDropoutUncertaintyCallback, load_history

SEEDS, SAMPLES, FLIPPED, FOLDS, EPOCHS = range(5), 4000, 200, 5, 15
QUIET_OPTIONS = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def train_classifier(images, labels, *callbacks):
    model, loader = Classifier(), DataLoader(TensorDataset(images, labels), 128, shuffle=True)
    L.Trainer(max_epochs=EPOCHS, callbacks=list(callbacks), accelerator="cpu", **QUIET_OPTIONS).fit(model, loader)
    return model.eval()


def rank_by_history(images, labels):
    with tempfile.TemporaryDirectory() as directory:
        probes = {"train": TensorDataset(images, labels)}
        train_classifier(images, labels, MCDropoutUncertaintyCallback(probes=probes, export_dir=directory))
        history = load_history(f"{directory}/train")
        return {
            "history.suspects()": history.suspects(),
            "last target_prob": history.index[history.target_prob[-1].argsort()],
            "last BALD (the queue)": history.index[history.bald[-1].argsort(descending=True)],
        }


def rank_by_cleanlab(images, labels):
    from cleanlab.rank import get_label_quality_scores

    probs, folds = torch.empty(len(labels), 10), torch.arange(len(labels)) % FOLDS
    for held_out in (folds == fold for fold in range(FOLDS)):
        probs[held_out] = train_classifier(images[~held_out], labels[~held_out])(images[held_out]).softmax(1).detach()
    return {
        f"cleanlab {method}": get_label_quality_scores(labels.numpy(), probs.numpy(), method=method).argsort()
        for method in ("self_confidence", "normalized_margin")
    }


def count_detected_labels(images, labels, seed):
    """Count the flipped labels that each ranking finds. A flipped label is uniform over the nine other classes."""
    L.seed_everything(seed, verbose=False)
    rows = torch.randperm(len(labels))[:SAMPLES]
    images, labels, flipped = images[rows], labels[rows], torch.randperm(SAMPLES)[:FLIPPED]
    labels[flipped] = (labels[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10
    rankings = rank_by_history(images, labels) | rank_by_cleanlab(images, labels)
    return {name: int(np.isin(ranking[:FLIPPED], flipped).sum()) for name, ranking in rankings.items()}


def main():
    for name, (images, labels) in {"MNIST": load_mnist(14), "Fashion-MNIST": load_fashion_mnist("test", 14)}.items():
        runs = [count_detected_labels(images, labels, seed) for seed in SEEDS]
        for ranking in runs[0]:
            detected_counts = [run[ranking] for run in runs]
            print(f"{name:14} {ranking:27} {np.mean(detected_counts):5.1f} {detected_counts}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # otherwise each of the many Trainers prints the same hints
    warnings.filterwarnings("ignore", module="lightning[.]")
    main()
