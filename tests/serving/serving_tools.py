"""Small trained models and their data."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_mlp(output_count=3):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 16), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(16, output_count))


def draw_classes(sample_count, seed):
    """Three overlapping classes, of which the last is rare."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor([0.5, 0.4, 0.1]), sample_count, True, generator=generator)
    return TensorDataset(torch.randn(sample_count, 4, generator=generator) + 2 * torch.eye(4)[labels], labels)


def train_classifier():
    model = make_mlp()
    inputs, labels = draw_classes(500, seed=0).tensors
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def assert_outputs_close(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def select_outputs(outputs, rows):
    return {name: values[rows] for name, values in outputs.items()}
