"""Segmentation and depth models as users write them, against a loop in plain torch."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from user_step_reference import (
    Expected,
    UserModule,
    assert_scored_correctly,
    make_segmenter,
    to_two_logits,
)


class BinaryDice(UserModule):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = make_segmenter(1)

    def make_sample(self):
        return torch.randn(3, 6, 6), (torch.rand(1, 6, 6) < 0.3).float()

    def compute_loss(self, batch):
        probabilities = torch.sigmoid(self(batch[0])).view(-1)
        targets = batch[1].view(-1)
        return 1 - (2 * (probabilities * targets).sum() + 1) / (probabilities.sum() + targets.sum() + 1)

    def predict_step(self, batch, batch_idx):
        return (self(batch[0]).sigmoid() > 0.5).to(torch.uint8)

    def compute_expected(self, batch):
        return [Expected("segmentation", to_two_logits(self.net(batch[0])), batch[1])]


class FocalTversky(BinaryDice):
    input_fields = None

    def compute_loss(self, batch):
        p = self(batch[0]).sigmoid()
        y = batch[1]
        true_positives = (p * y).sum((2, 3))
        errors = 0.7 * ((1 - p) * y).sum((2, 3)) + 0.3 * (p * (1 - y)).sum((2, 3))
        return (1 - (true_positives + 1) / (true_positives + errors + 1)).pow(0.75).mean()


class BoundaryWeighted(BinaryDice):
    input_fields = None

    def compute_loss(self, batch):
        images, mask = batch
        logits = self(images)
        weight = 1 + 5 * torch.abs(F.avg_pool2d(mask, 3, stride=1, padding=1) - mask)
        bce = F.binary_cross_entropy_with_logits(logits, mask, reduction="none")
        bce = (weight * bce).sum((2, 3)) / weight.sum((2, 3))
        intersection = (logits.sigmoid() * mask * weight).sum((2, 3))
        union = ((logits.sigmoid() + mask) * weight).sum((2, 3))
        return (bce + 1 - (intersection + 1) / (union - intersection + 1)).mean()


class LovaszHinge(BinaryDice):
    input_fields = None

    def compute_loss(self, batch):
        losses = []
        for logits, labels in zip(self(batch[0]).flatten(1), batch[1].flatten(1), strict=True):
            errors, order = torch.sort(1 - logits * (2 * labels - 1), descending=True)
            truth = labels[order]
            jaccard = 1 - (truth.sum() - truth.cumsum(0)) / (truth.sum() + (1 - truth).cumsum(0))
            jaccard[1:] = jaccard[1:] - jaccard[:-1]
            losses.append(torch.dot(F.relu(errors), jaccard))
        return sum(losses) / len(losses)


class ForegroundDice(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_segmenter(4)

    def make_sample(self):
        return torch.randn(3, 6, 6), torch.randint(4, (6, 6))

    def compute_loss(self, batch):
        probabilities = self(batch[0]).softmax(1)
        loss = 0
        for class_index in range(1, 4):
            p = probabilities[:, class_index]
            y = (batch[1] == class_index).float()
            loss += 1 - (2 * (p * y).sum() + 1e-5) / ((p * p).sum() + (y * y).sum() + 1e-5)
        return loss / 3

    def compute_expected(self, batch):
        return [Expected("segmentation", self.net(batch[0]).movedim(1, -1), batch[1])]


class FocalWithVoid(ForegroundDice):
    def __init__(self):
        super().__init__()
        self.iou = torchmetrics.JaccardIndex("multiclass", num_classes=4, ignore_index=255)

    def make_sample(self):
        return torch.randn(3, 6, 6), torch.randint(4, (12, 12)).masked_fill(torch.rand(12, 12) < 0.2, 255)

    def compute_loss(self, batch):
        x, y = batch
        logits = F.interpolate(self(x), size=y.shape[-2:], mode="bilinear", align_corners=False)
        self.iou.update(logits.argmax(1), y)
        loss = F.cross_entropy(logits, y, ignore_index=255, reduction="none")
        return ((1 - torch.exp(-loss)) ** 2 * loss).mean()

    def compute_expected(self, batch):
        logits = F.interpolate(self.net(batch[0]), (12, 12), mode="bilinear")
        return [Expected("segmentation", logits.movedim(1, -1), batch[1], batch[1] != 255)]


class HardPixelMining(ForegroundDice):
    def compute_loss(self, batch):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none").view(-1)
        return losses.topk(losses.numel() // 4).values.mean()


class MaskedHardPixelMining(ForegroundDice):
    def compute_loss(self, batch):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")[batch[1] != 2]
        return losses[losses >= losses.median()].mean()

    def compute_expected(self, batch):
        return [Expected("segmentation", self.net(batch[0]).movedim(1, -1), batch[1], batch[1] != 2)]


class DeepSupervision(ForegroundDice):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Conv2d(12, 4, 2, stride=2)

    def compute_loss(self, batch):
        x, y = batch
        features = self.net[:3](x)
        coarse_target = F.interpolate(y[:, None].float(), scale_factor=0.5)[:, 0].long()
        loss = 0.4 * F.cross_entropy(self.auxiliary(features), coarse_target)
        return loss + F.cross_entropy(self.net[3](features), y)

    def compute_expected(self, batch):
        coarse = self.auxiliary(self.net[:3](batch[0])).movedim(1, -1)
        return [*super().compute_expected(batch), Expected("segmentation", coarse, batch[1][:, ::2, ::2])]


class SparseDepth(UserModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(make_segmenter(1), nn.Softplus())

    def make_sample(self):
        return torch.randn(3, 6, 6), (1 + torch.rand(1, 6, 6)) * (torch.rand(1, 6, 6) < 0.6)

    def compute_loss(self, batch):
        image, depth = batch
        valid = depth > 0
        return (self(image)[valid] - depth[valid]).abs().mean()

    def compute_expected(self, batch):
        return [Expected("regression", self.net(batch[0]), batch[1], batch[1] > 0)]


@pytest.mark.parametrize(
    "module_class",
    [
        BinaryDice,
        FocalTversky,
        BoundaryWeighted,
        LovaszHinge,
        ForegroundDice,
        FocalWithVoid,
        HardPixelMining,
        MaskedHardPixelMining,
        DeepSupervision,
        SparseDepth,
    ],
)
def test_scores_match_reference(module_class):
    assert_scored_correctly(module_class)
