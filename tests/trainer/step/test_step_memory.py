"""Analysing a step must not make copies of a large prediction."""

import pytest
import torch
from tiny_runs import Classifier, make_loader, validate
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_mcdu.trainer.step import layout, parts

LOSSES = {
    "flattened": lambda logits, labels: cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "transposed": lambda logits, labels: cross_entropy(logits.transpose(1, 2), labels),
    "shifted": lambda logits, labels: cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
}


@pytest.mark.parametrize("case", LOSSES)
def test_logits_are_traced_without_a_probe_of_their_size(monkeypatch, case):
    class LanguageModel(Classifier):
        def validation_step(self, batch):
            self.log("loss", LOSSES[case](self.net(batch[0]), batch[1]))

    probe_sizes = []
    compute_gradient = parts.compute_gradient
    decode_samples = layout.decode_samples

    def record_gradient(function, tensor, weights):
        probe_sizes.append(tensor.numel())
        return compute_gradient(function, tensor, weights)

    def record_codes(codes, size):
        probe_sizes.append(codes.untyped_storage().nbytes() // codes.element_size())
        return decode_samples(codes, size)

    monkeypatch.setattr(parts, "compute_gradient", record_gradient)
    monkeypatch.setattr(layout, "decode_samples", record_codes)
    model = LanguageModel()
    model.net = nn.Sequential(nn.Embedding(100, 4), nn.Dropout(), nn.Linear(4, 100))
    result = validate(model, make_loader(TensorDataset(*torch.randint(100, (2, 8, 6)))))["val"]
    assert (result.info.task, len(result)) == ("tokens", 8)
    assert max(probe_sizes, default=0) <= 8 * 6
