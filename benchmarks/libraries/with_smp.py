"""segmentation-models-pytorch: normalisation inside ``forward``, its own Dice loss, and counts kept for each step."""

import lightning as L
import segmentation_models_pytorch as smp
import torch
from torch.utils.data import DataLoader

from benchmarks.libraries.case import Case, expand_binary_logit, make_blobs, make_fit_fn


class Segmenter(L.LightningModule):
    def __init__(self, mode, classes):
        super().__init__()
        sizes = {"decoder_pyramid_channels": 32, "decoder_segmentation_channels": 32}
        self.model = smp.FPN("tu-resnet10t", encoder_weights=None, classes=classes, **sizes)
        self.register_buffer("mean", torch.full((1, 3, 1, 1), 128.0))
        self.register_buffer("std", torch.full((1, 3, 1, 1), 40.0))
        self.mode, self.loss_fn = mode, smp.losses.DiceLoss(mode, from_logits=True)
        self.counts = []

    def forward(self, image):
        return self.model((image - self.mean) / self.std)

    def training_step(self, batch, batch_idx):
        return self.loss_fn(self.forward(batch["image"]), batch["mask"])

    def validation_step(self, batch, batch_idx):
        logits, mask = self.forward(batch["image"]), batch["mask"]
        loss = self.loss_fn(logits, mask)
        if self.mode == "binary":
            counts = smp.metrics.get_stats((logits.sigmoid() > 0.5).long(), mask.long(), mode="binary")
        else:
            counts = smp.metrics.get_stats(logits.softmax(1).argmax(1), mask, mode="multiclass", num_classes=3)
        self.counts.append(counts)
        return loss

    def on_validation_epoch_end(self):
        counts = map(torch.cat, zip(*self.counts, strict=True))
        self.log("val_iou", smp.metrics.iou_score(*counts, reduction="micro"))
        self.counts.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-4)


def make_segmenter_case(module, make_mask, predict):
    images, masks = make_blobs(64, 3, 32, 32)
    rows = [{"image": 128 + 40 * image, "mask": make_mask(mask)} for image, mask in zip(images, masks, strict=True)]
    fit = make_fit_fn(module, DataLoader(rows[:48], 8, shuffle=True), DataLoader(rows[48:], 8), epochs=6)
    return Case(fit, predict, [{"image": row["image"]} for row in rows[48:]])


def make_binary_case():
    def predict(module, batch):
        return expand_binary_logit(module(batch["image"])), batch["mask"].long()

    return make_segmenter_case(Segmenter("binary", 1), lambda mask: (mask == 0).float()[None], predict)


def make_multiclass_case():
    def predict(module, batch):
        return module(batch["image"]).movedim(1, -1), batch["mask"]

    return make_segmenter_case(Segmenter("multiclass", 3), lambda mask: mask, predict)


CASES = {"`FPN`, binary `DiceLoss`": make_binary_case, "`FPN`, multiclass `DiceLoss`": make_multiclass_case}
