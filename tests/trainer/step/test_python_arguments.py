"""Python numbers and strings that a step takes from its batch reach the passes of that batch."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
import pytest
import torch
from tiny_runs import Classifier, call_seeded, make_dataset, make_mlp, validate
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, default_collate

X, Y = make_dataset().tensors


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.net = nn.GRU(1, 4, batch_first=True), make_mlp()

    def forward(self, x, lengths):
        packed = pack_padded_sequence(9 * x[..., None], lengths, batch_first=True, enforce_sorted=False)
        return self.net(self.gru(packed)[1][0])


@dataclass
class Options:
    name: str
    weights: torch.Tensor = X[:7]


class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_mlp()

    def forward(self, x, sign):
        sign = sign() if callable(sign) else sign
        is_negative = str(getattr(sign, "name", sign)) in ("negative", "True", "-1", "(-1, 0)")
        return -self.net(x) if is_negative else self.net(x)


def validate_samples(net, samples, convert):
    def collate(samples):
        x, y, extra = default_collate(samples)
        return x, y, convert(extra)

    module = Classifier(net, lambda m, b: F.cross_entropy(m.net(b[0], b[2]), b[1]))
    return validate(module, DataLoader(samples, 7, collate_fn=collate), num_passes=300)["val"]


def test_lengths_in_a_list():
    net, samples = call_seeded(Packed), list(zip(X, Y, torch.arange(21) % 4 + 1, strict=True))
    result, expected = (validate_samples(net, samples, convert) for convert in (torch.Tensor.tolist, torch.clone))
    torch.testing.assert_close(result.confidence, expected.confidence, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "signs",
    [
        ("positive", "negative"),
        (False, True),
        (lambda: "positive", lambda: "negative"),
        (2, -1),
        ((2, 0), (-1, 0)),
        (np.int64(2), np.int64(-1)),
        tuple(Enum("Sign", "positive negative")),
        (Options("positive"), Options("negative")),
    ],
)
def test_a_constant_of_each_batch(signs):
    net, is_negative = call_seeded(Signed), torch.arange(21) // 7 == 1
    result = validate_samples(net, list(zip(X, Y, is_negative, strict=True)), lambda flags: signs[int(flags[0])])
    passes = call_seeded(lambda: net.train().net(X.expand(3000, -1, -1)).detach())
    expected = torch.where(is_negative[:, None], -passes, passes).softmax(2).mean(0).amax(1)
    torch.testing.assert_close(result.confidence.float(), expected, rtol=0, atol=0.015)
