"""Image classifiers as users write them, against a loop in plain torch."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from user_step_reference import (
    Expected,
    UserModule,
    assert_scored_correctly,
    draw_label,
    make_cnn,
    to_two_logits,
)


class ImageClassifier(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_cnn(4)

    def make_sample(self):
        return torch.randn(3, 8, 8), draw_label(4)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(batch[0]), batch[1])]


class TimmWithSmoothing(ImageClassifier):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = timm.models.VisionTransformer(
            img_size=8, patch_size=4, num_classes=4, embed_dim=16, depth=1, num_heads=2, drop_rate=0.3
        )

    def compute_loss(self, batch):
        images, labels = batch
        log_probs = F.log_softmax(self(images), dim=-1)
        nll = -log_probs.gather(dim=-1, index=labels.unsqueeze(1)).squeeze(1)
        return (0.9 * nll - 0.1 * log_probs.mean(dim=-1)).mean()

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).softmax(1).cpu().numpy()


class MixupWithTopK(ImageClassifier):
    input_fields = (0,)

    def training_step(self, batch, batch_idx):
        x, y = batch
        weight = torch.distributions.Beta(2.0, 2.0).sample().item()
        order = torch.randperm(len(x))
        logits = self(weight * x + (1 - weight) * x[order])
        return weight * F.cross_entropy(logits, y) + (1 - weight) * F.cross_entropy(logits, y[order])

    def validation_step(self, batch, batch_idx):
        x, y = batch
        top = self(x).topk(2, 1, True, True)[1].t()
        correct = top.eq(y.view(1, -1).expand_as(top))
        for k in (1, 2):
            self.log(f"acc{k}", correct[:k].reshape(-1).float().sum(0) * 100 / len(y))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(1).tolist()


class FlipAveraging(ImageClassifier):
    def validation_step(self, batch, batch_idx):
        x, y = batch
        probabilities = (self(x).softmax(1) + self(x.flip(-1)).softmax(1)) / 2
        self.log("val_loss", F.nll_loss(probabilities.log(), y))

    def compute_expected(self, batch):
        x, y = batch
        return [Expected("multiclass", (self.net(x).softmax(1) + self.net(x.flip(3)).softmax(1)).log(), y)]


class FiveCrops(ImageClassifier):
    def make_sample(self):
        return torch.randn(5, 3, 8, 8), draw_label(4)

    def compute_loss(self, batch):
        crops, labels = batch
        size, crop_count, channels, height, width = crops.size()
        logits = self(crops.view(-1, channels, height, width))
        return F.cross_entropy(logits.view(size, crop_count, -1).mean(1), labels)

    def compute_expected(self, batch):
        return [Expected("multiclass", sum(self.net(crop) for crop in batch[0].unbind(1)) / 5, batch[1])]


class MixedPrecisionBytes(ImageClassifier):
    input_fields = ("image",)
    precision = "bf16-mixed"
    tolerance = 5e-3

    def make_sample(self):
        return {"image": torch.randint(256, (8, 8, 3), dtype=torch.uint8), "label": draw_label(4)}

    def preprocess_images(self, images):
        return (images.permute(0, 3, 1, 2).contiguous().float() / 255 - 0.45) / 0.22

    def compute_loss(self, batch):
        return F.cross_entropy(self(self.preprocess_images(batch["image"])), batch["label"])

    def predict_step(self, batch, batch_idx):
        return self(self.preprocess_images(batch["image"])).float().softmax(-1)

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(self.preprocess_images(batch["image"])), batch["label"])]


class Distillation(ImageClassifier):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.teacher = make_cnn(4).requires_grad_(False).eval()

    def compute_loss(self, batch):
        x, y = batch
        with torch.no_grad():
            teacher_logits = self.teacher(x)
        logits = self(x)
        soft = F.kl_div(F.log_softmax(logits / 4, 1), F.softmax(teacher_logits / 4, 1), reduction="batchmean")
        return 0.7 * 16 * soft + 0.3 * F.cross_entropy(logits, y)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class EmaCopy(ImageClassifier):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.ema = timm.utils.ModelEmaV2(self.net, decay=0.8)

    def on_before_zero_grad(self, optimizer):
        self.ema.update(self.net)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.ema.module(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.ema.module(batch[0])

    def compute_expected(self, batch):
        return [Expected("multiclass", self.ema.module(batch[0]), batch[1])]


class ArcFace(ImageClassifier):
    def __init__(self):
        super().__init__()
        self.net = make_cnn(10)
        self.centres = nn.Parameter(torch.randn(4, 10))

    def compute_loss(self, batch):
        x, y = batch
        cosine = F.linear(F.normalize(self(x)), F.normalize(self.centres))
        sine = torch.sqrt((1 - cosine.pow(2)).clamp(1e-7, 1))
        phi = torch.where(cosine > -0.877, cosine * 0.877 - sine * 0.479, cosine - 0.24)
        one_hot = torch.zeros_like(cosine).scatter_(1, y.view(-1, 1), 1)
        return F.cross_entropy(16 * (one_hot * phi + (1 - one_hot) * cosine), y)

    def compute_expected(self, batch):
        return [Expected("multiclass", 16 * F.normalize(self.net(batch[0])) @ F.normalize(self.centres).T, batch[1])]


class GraphemeHeads(UserModule):
    input_fields = ("image",)

    def __init__(self):
        super().__init__()
        self.net = make_cnn(12)

    def make_sample(self):
        return {"image": torch.randn(3, 8, 8), "labels": torch.stack([draw_label(5), draw_label(4), draw_label(3)])}

    def compute_loss(self, batch):
        root, vowel, consonant = torch.split(self(batch["image"]), [5, 4, 3], dim=1)
        y = batch["labels"]
        loss = 2 * F.cross_entropy(root, y[:, 0]) + F.cross_entropy(vowel, y[:, 1])
        return loss + 0.5 * F.cross_entropy(consonant, y[:, 2])

    def predict_step(self, batch, batch_idx):
        return [logits.argmax(1) for logits in torch.split(self(batch["image"]), [5, 4, 3], dim=1)]

    def compute_expected(self, batch):
        heads = self.net(batch["image"]).split([5, 4, 3], 1)
        return [Expected("multiclass", logits, batch["labels"][:, index]) for index, logits in enumerate(heads)]


class AsymmetricMultilabel(ImageClassifier):
    def make_sample(self):
        return torch.randn(3, 8, 8), torch.randint(2, (4,)).float()

    def compute_loss(self, batch):
        x, y = batch
        positive = torch.sigmoid(self(x))
        negative = (1 - positive + 0.05).clamp(max=1)
        loss = y * torch.log(positive.clamp(min=1e-8)) + (1 - y) * torch.log(negative.clamp(min=1e-8))
        weight = torch.pow(1 - positive * y - negative * (1 - y), y + 4 * (1 - y))
        return -(loss * weight).sum()

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self.net(batch[0])), batch[1])]


class UncertainFindings(AsymmetricMultilabel):
    def make_sample(self):
        findings = torch.randint(-1, 2, (4,)).float()
        findings[draw_label(4)] = 1
        return torch.randn(3, 8, 8), findings

    def compute_loss(self, batch):
        x, y = batch
        known = y >= 0
        loss = F.binary_cross_entropy_with_logits(self(x), y.clamp(min=0), reduction="none")
        return (loss * known).sum() / known.sum()

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self.net(batch[0])), batch[1], batch[1] >= 0)]


@pytest.mark.parametrize(
    "module_class",
    [
        TimmWithSmoothing,
        MixupWithTopK,
        FlipAveraging,
        FiveCrops,
        MixedPrecisionBytes,
        Distillation,
        EmaCopy,
        ArcFace,
        GraphemeHeads,
        AsymmetricMultilabel,
        UncertainFindings,
    ],
)
def test_scores_match_reference(module_class):
    assert_scored_correctly(module_class)
