"""A validation step whose only use of the labels is an accuracy or another metric."""

import pytest
import torch
from tiny_runs import Classifier, call_seeded, make_loader, make_mlp, validate
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAUROC

X, Y, MASK = call_seeded(lambda: (3 * torch.randn(12, 5, 4), torch.randint(3, (12, 5)), torch.rand(12, 5) < 0.6))
MASK[:4] = True  # the first batch shows no padding
ALL = torch.ones_like(MASK)

# An accuracy of the predicted classes, the labels and the mask, and the labels that it counts.
ACCURACIES = {
    "conjunction": (lambda p, y, m: ((p == y) & m).sum() / m.sum(), MASK),
    "product": (lambda p, y, m: (p.eq(y).float() * m.float()).sum() / m.sum(), MASK),
    "selection": (lambda p, y, m: (p == y)[m].float().mean(), MASK),
    "fill": (lambda p, y, m: (p != y).masked_fill(~m, False).long().sum(1).sum() / m.sum(), MASK),
    "padding class": (lambda p, y, m: (p == y).view(-1).masked_select(y.view(-1) != 0).float().mean(), Y != 0),
    "slice": (lambda p, y, m: (p == y)[:, 1:].float().mean(), ALL & (torch.arange(5) > 0)),
    "each class": (lambda p, y, m: sum((p == y)[y == label].float().mean() for label in range(3)), ALL),
    "recall": (lambda p, y, m: (p == y)[y == 1].float().mean(), ALL),
    "group before the total": (lambda p, y, m: (p[m] == y[m]).float().mean() + (p == y).float().mean(), ALL),
    "F1 score": (lambda p, y, m: ((p == y) & (y != 0)).sum() / ((p != 0).sum() + (y != 0).sum()), ALL),
    "selected by the prediction": (lambda p, y, m: ((p == y) & (p > 0)).float().mean(), ALL),
    "exact match": (lambda p, y, m: (p == y).all(1).float().mean(), ALL),
}


@pytest.mark.parametrize("case", ACCURACIES)
def test_only_the_labels_that_it_counts_are_scored(case):
    compute_accuracy, is_counted = ACCURACIES[case]

    class Tagger(Classifier):
        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]).mT, batch[1])

        def validation_step(self, batch):
            self.log("accuracy", compute_accuracy(self(batch[0]).argmax(-1), *batch[1:]))

    data = TensorDataset(X, Y, MASK)
    expected = F.cross_entropy(make_mlp().eval()(X)[is_counted], Y[is_counted]).item()
    for result in validate(Tagger(), make_loader(data, 4), probes={"probe": data}).values():
        assert result.summary["dropout_off_nll"] == pytest.approx(expected, rel=1e-5)


SPLIT_STEPS = {
    "accuracy": lambda m, z, y, mask: m.log("accuracy", (z.argmax(-1)[mask] == y[mask]).float().mean()),
    "metric": lambda m, z, y, mask: m.auroc.update(z[mask].softmax(-1), y[mask]),
    "collection": lambda m, z, y, mask: m.losses.append((z[mask].numpy(), y[mask].numpy())),
}


@pytest.mark.parametrize("case", SPLIT_STEPS)
def test_the_mask_of_validation_stands_for_that_of_training(case):
    class NodeClassifier(Classifier):
        def training_step(self, batch):
            x, y, training_mask, _ = batch
            return F.cross_entropy(self(x)[training_mask], y[training_mask])

        def validation_step(self, batch):
            x, y, _, validation_mask = batch
            SPLIT_STEPS[case](self, self(x), y, validation_mask)

    module, mask = NodeClassifier(), MASK & (torch.arange(5) > 0)
    module.auroc = MulticlassAUROC(3)
    summary = validate(module, make_loader(TensorDataset(X, Y, ~mask, mask), 4))["val"].summary
    assert summary["dropout_off_nll"] == pytest.approx(F.cross_entropy(module.eval()(X)[mask], Y[mask]).item())
