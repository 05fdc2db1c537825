"""The pools of the active-learning benchmarks, and the small networks that are trained on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.embedded_sets import load_banking77, load_resnet_features
from benchmarks.image_sets import load_fashion_mnist, load_mnist

SIDE, POOL_SIZE = 14, 3000
NAMES = (
    "MNIST",
    "Fashion-MNIST",
    "Fashion-MNIST, ResNet-18",
    "Banking77, MiniLM",
    "MNIST, rare classes",
    "MNIST, a third junk",
)


class Pool(NamedTuple):
    inputs: Tensor  # [samples, features]
    labels: Tensor
    test: tuple[Tensor, Tensor]
    pretrained: bool  # the inputs are a backbone's features, and only a linear head is trained
    classes: int
    budget: int  # the number of random labels whose accuracy is to be reached


def load_dataset(name, banking_directory):
    """Return all inputs and labels from which the pool ``name`` and its test set are drawn."""
    if "ResNet" in name:
        return load_resnet_features("fashion", 6000)
    if "Banking77" in name:
        features, labels = load_banking77(str(banking_directory), 6000)
        return features * features.shape[1] ** 0.5, labels
    images, labels = load_fashion_mnist("test", SIDE) if "Fashion" in name else load_mnist(SIDE)
    return images.flatten(1), labels


def split_dataset(name, inputs, labels, seed):
    """Draw a test set of 2,000 samples (1,000 for rare classes) and a pool of 3,000 (about 2,200)."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(inputs), generator=generator)
    test, pool = order[:5000].tensor_split([1000 if "rare" in name else 2000])
    x, y, classes = inputs[pool], labels[pool], int(labels.max()) + 1
    if "rare" in name:  # half of the classes keep a tenth of their samples; the test set stays balanced
        is_rare = torch.isin(y, torch.randperm(classes, generator=generator)[: classes // 2])
        is_kept = ~is_rare | (torch.rand(len(y), generator=generator) < 0.1)
        x, y = x[is_kept], y[is_kept]
    if "junk" in name:  # uniform noise and shuffled pixels, with arbitrary labels
        sixth = POOL_SIZE // 6
        noise = torch.rand(2 * sixth, x.shape[1], generator=generator)
        x[:sixth] = noise[:sixth]
        x[sixth : 2 * sixth] = x[sixth : 2 * sixth].gather(1, noise[sixth:].argsort(1))
        y[: 2 * sixth] = torch.randint(classes, (2 * sixth,), generator=generator)
    pretrained = "ResNet" in name or "MiniLM" in name
    return Pool(x, y, (inputs[test], labels[test]), pretrained, classes, 600 if classes > 10 else 300)


def train_network(x, y, classes=10, pretrained=False, dropout=0.5):
    """Return a new network after 100 full-batch steps, unless ``x`` is empty. Its last two layers are the head."""
    backbone = [] if pretrained else [nn.Linear(x.shape[1], 128), nn.ReLU()]
    head = [nn.Dropout(dropout) if dropout else nn.Identity(), nn.Linear(x.shape[1] if pretrained else 128, classes)]
    model = nn.Sequential(*backbone, *head)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-4, fused=True)
    for _ in range(100 if len(x) else 0):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()
