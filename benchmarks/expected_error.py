"""Compare a regression's ``expected_error`` with its epistemic variance, as rankings of the absolute errors.

    python -m benchmarks.expected_error

It needs what ``benchmarks.scores`` needs. A table's target is one of its columns, and MNIST's is the digit's value.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.image_sets import load_mnist
from benchmarks.score_setups import load_table
from benchmarks.scores import compute_excess_aurc, print_table
from lightning_mcdu import estimate_uncertainty

SEEDS = range(1000, 1003)  # the rule was chosen on seed 0
TARGET_COLUMNS = {"satimage": 17, "letter": 7, "magic": 0}
SPLIT_SIZES = (2000, 1000, 2000)


def load_datasets():
    for name, column in TARGET_COLUMNS.items():
        table, _ = load_table(name)
        yield name, table[:, torch.arange(table.shape[1]) != column], table[:, column, None]
    images, labels = load_mnist(14)
    yield "MNIST", images.flatten(1), (labels[:, None] - 4.5) / 3


def measure_run(inputs, targets, seed):
    """Return the excess AURC of each score, the mean error and the mean expected error."""
    torch.manual_seed(seed)
    train, validation, test = torch.randperm(len(inputs))[: sum(SPLIT_SIZES)].split(SPLIT_SIZES)
    model = nn.Sequential(
        *(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for rows in train[torch.randint(len(train), (500, 64))]:
        optimizer.zero_grad()
        F.mse_loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    test_set, validation_set = (TensorDataset(inputs[rows], targets[rows]) for rows in (test, validation))
    result = estimate_uncertainty(model, test_set, task="regression", validation=validation_set, batch_size=500)
    errors = result.error.numpy()
    areas = [compute_excess_aurc(scores.numpy(), errors) for scores in (result.epistemic, result.expected_error)]
    return *areas, errors.mean(), float(result.expected_error.mean())


def main():
    rows = {}
    for name, inputs, targets in load_datasets():
        variance_area, area, *means = np.mean([measure_run(inputs, targets, seed) for seed in SEEDS], 0)
        rows[name] = [area / variance_area, *means]
    print_table("expected_error", ("Excess AURC, as a ratio to the variance's", "Mean error", "Mean expected"), rows)


if __name__ == "__main__":
    main()
