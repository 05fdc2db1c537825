"""Validation steps whose metrics read a prediction in another way than the training loss does."""

import pytest
import torch
import torchmetrics
from tiny_runs import validate
from torch.nn import functional as F
from user_step_reference import (
    Expected,
    UserModule,
    assert_scored_correctly,
    draw_label,
    make_loader,
    make_mlp,
    make_samples,
    make_segmenter,
    to_two_logits,
)


class MaskedLossAndPlainError(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 5)

    def make_sample(self):
        mask = torch.arange(5) < torch.randint(1, 6, ())
        return torch.randn(6), (3 + torch.randn(5)) * mask, mask

    def compute_error(self, prediction, batch):
        return ((prediction - batch[1]).abs() * batch[2]).sum() / batch[2].sum()

    def compute_loss(self, batch):
        return self.compute_error(self(batch[0]), batch)

    def validation_step(self, batch, batch_idx):
        prediction = self(batch[0])
        self.log_dict({"loss": self.compute_error(prediction, batch), "mse": F.mse_loss(prediction, batch[1])})

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1], batch[2])]


class ZerosAreMissing(MaskedLossAndPlainError):
    def compute_error(self, prediction, batch):
        return F.l1_loss(prediction[batch[1] != 0], batch[1][batch[1] != 0])


class PlainLossAndGroupError(ZerosAreMissing):
    def compute_loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1])]


class SparseTrainingLabels(MaskedLossAndPlainError):
    def make_sample(self):
        x, _, mask = super().make_sample()
        return x, torch.randn(5), mask

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1])]


class IgnoredClassAndPlainLoss(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_segmenter(4)

    def make_sample(self):
        return torch.randn(3, 6, 6), torch.randint(4, (6, 6))

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=0)

    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        self.log_dict({"all": F.cross_entropy(logits, labels), "loss": F.cross_entropy(logits, labels, ignore_index=0)})

    def compute_expected(self, batch):
        return [Expected("segmentation", self(batch[0]).movedim(1, -1), batch[1], batch[1] != 0)]


@pytest.mark.parametrize(
    "module_class",
    [MaskedLossAndPlainError, ZerosAreMissing, PlainLossAndGroupError, SparseTrainingLabels, IgnoredClassAndPlainLoss],
)
def test_placeholders_that_training_masks_are_no_labels(module_class):
    assert_scored_correctly(module_class)


class OneAgainstAll(UserModule):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net, self.accuracy = make_mlp(6, 4), torchmetrics.Accuracy("multiclass", num_classes=4)

    def make_sample(self):
        return torch.randn(6), draw_label(4)

    def compute_loss(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), F.one_hot(batch[1], 4).float())

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(batch[0]), batch[1])]


class SigmoidsInForward(OneAgainstAll):
    def forward(self, x):
        return self.net(x).sigmoid()

    def compute_loss(self, batch):
        return F.binary_cross_entropy(self(batch[0]), F.one_hot(batch[1], 4).float())

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.compute_loss(batch))
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


class MaskedOneAgainstAll(IgnoredClassAndPlainLoss):
    def compute_loss(self, batch):
        one_hot = F.one_hot(batch[1], 4).movedim(-1, 1).float()
        losses = F.binary_cross_entropy_with_logits(self(batch[0]), one_hot, reduction="none")
        return (losses * (batch[1] != 0)[:, None]).mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.compute_loss(batch))
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


class StoredLabelsStartOneHot(OneAgainstAll):
    sample_count = 0

    def make_sample(self):
        self.sample_count += 1
        labels = F.one_hot(draw_label(4), 4) if self.sample_count < 20 else torch.rand(4) > 0.5
        return torch.randn(6), labels.float()

    def compute_loss(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1].argmax(1))

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self.net(batch[0])), batch[1])]


@pytest.mark.parametrize(
    "module_class", [OneAgainstAll, SigmoidsInForward, MaskedOneAgainstAll, StoredLabelsStartOneHot]
)
def test_sigmoids_are_exclusive_classes_if_the_labels_and_the_accuracy_say_so(module_class):
    assert_scored_correctly(module_class)


def test_the_multilabel_task_keeps_sigmoids_independent():
    module = OneAgainstAll().eval()
    samples = make_samples(module)
    inputs, labels = module.collate(samples)
    summary = validate(module, make_loader(module, samples), task="multilabel")["val"].summary
    expected = ((module(inputs) > 0) == F.one_hot(labels, 4)).float().mean()
    assert summary["dropout_off_accuracy"] == pytest.approx(expected.item())


class Correlation(UserModule):
    def __init__(self):
        super().__init__()
        self.net, self.correlation = make_mlp(6, 8), torchmetrics.PearsonCorrCoef()

    def make_sample(self):
        return torch.randn(6), torch.randn(6), torch.rand(())

    def compute_similarity(self, batch):
        return F.cosine_similarity(self(batch[0]), self(batch[1]))

    def compute_loss(self, batch):
        return F.mse_loss(self.compute_similarity(batch), batch[2])

    def validation_step(self, batch, batch_idx):
        self.correlation.update(self.compute_similarity(batch), batch[2])

    def compute_expected(self, batch):
        return [Expected("regression", self.compute_similarity(batch), batch[2])]


def test_a_correlation_with_labels_between_0_and_1_is_no_loss_of_classes():
    assert_scored_correctly(Correlation)
