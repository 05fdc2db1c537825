"""`add_dropout` against plain softmax, on models that were trained without dropout.

    python -m benchmarks.added_dropout

It needs mlxtend, timm and Debian's dataset-fashion-mnist. Each score's AUROC is for finding the errors on held-out
samples, and for distinguishing those samples from the other dataset's.
"""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import pools
from benchmarks.embedded_sets import load_resnet_features
from benchmarks.image_sets import load_fashion_mnist, load_mnist
from benchmarks.timing import print_table
from lightning_mcdu import estimate_uncertainty

SEEDS, RATE, TRAIN_SIZE, TEST_SIZE = range(5), 0.2, 2000, 1000


def train_perceptron(x, y):
    return pools.train_network(x, y, dropout=0)


def train_linear_head(x, y):
    return pools.train_network(x, y, pretrained=True, dropout=0)


def train_cnn(x, y):
    model = nn.Sequential(
        nn.Unflatten(1, (1, pools.SIDE, pools.SIDE)),
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(6):
        for inputs, labels in DataLoader(TensorDataset(x, y), 64, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model.eval()


def measure_aurocs(train, inputs, labels, ood_inputs, seed):
    """Return ``error_auroc`` of softmax and of the passes, then the OOD AUROC of softmax, entropy and BALD."""
    torch.manual_seed(seed)
    train_rows, held_out = torch.randperm(len(inputs))[: TRAIN_SIZE + TEST_SIZE].split(TRAIN_SIZE)
    model = train(inputs[train_rows], labels[train_rows])
    in_distribution, out_of_distribution = (
        estimate_uncertainty(model, data, add_dropout=RATE, seed=seed, batch_size=500, progress=False)
        for data in (TensorDataset(inputs[held_out], labels[held_out]), ood_inputs[:TEST_SIZE])
    )
    is_ood = [0] * len(in_distribution) + [1] * len(out_of_distribution)
    with torch.no_grad():
        plain = torch.distributions.Categorical(
            logits=model(torch.cat([inputs[held_out], ood_inputs[:TEST_SIZE]])).double()
        )
    added = (
        torch.cat([in_distribution.columns[name], out_of_distribution.columns[name]])
        for name in ("predictive_entropy", "bald")
    )
    ood = [roc_auc_score(is_ood, scores) for scores in (plain.entropy(), *added)]
    return [in_distribution.summary["dropout_off_error_auroc"], in_distribution.summary["error_auroc"], *ood]


def format_cells(runs):
    """Format the mean of plain softmax, and the others as differences from it with their standard errors."""
    runs = np.array(runs)
    differences = (runs[:, 1] - runs[:, 0], runs[:, 3] - runs[:, 2], runs[:, 4] - runs[:, 2])
    error, *ood = (f"{values.mean():+.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}" for values in differences)
    return f"{runs[:, 0].mean():.3f}", error, f"{runs[:, 2].mean():.3f}", *ood


def main():
    (digits, digit_labels), (clothes, clothes_labels) = load_mnist(pools.SIDE), load_fashion_mnist("test", pools.SIDE)
    digits, clothes = digits.flatten(1), clothes.flatten(1)
    features = (*load_resnet_features("fashion", 6000), load_resnet_features("mnist", 1000)[0])
    cases = {
        "MLP, MNIST": (train_perceptron, digits, digit_labels, clothes),
        "MLP, Fashion-MNIST": (train_perceptron, clothes, clothes_labels, digits[::5]),
        "CNN, MNIST": (train_cnn, digits, digit_labels, clothes),
        "ResNet-18 features, Fashion-MNIST": (train_linear_head, *features),
    }
    headings = ("Model", "Errors: softmax", "Errors: added", "OOD: softmax", "OOD: added, entropy", "OOD: added, BALD")
    print_table(
        headings,
        ([name, *format_cells([measure_aurocs(*case, seed) for seed in SEEDS])] for name, case in cases.items()),
    )


if __name__ == "__main__":
    main()
