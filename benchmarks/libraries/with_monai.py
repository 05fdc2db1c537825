"""MONAI: dictionary transforms, batches of ``MetaTensor``, a Dice loss and sliding-window inference."""

import lightning as L
import torch
from monai import transforms
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import DenseNet, UNet

from benchmarks.libraries.case import Case, make_blobs, make_fit_fn

WINDOW = (16, 16, 16)


class VolumeSegmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self._model = UNet(3, 3, 3, channels=(8, 16), strides=(2,), num_res_units=1, norm="batch", dropout=0.1)
        self.loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
        self.post_pred = transforms.AsDiscrete(argmax=True, to_onehot=3)
        self.post_label = transforms.AsDiscrete(to_onehot=3)
        self.dice_metric = DiceMetric(include_background=False)

    def forward(self, x):
        return self._model(x)

    def training_step(self, batch, batch_idx):
        return self.loss_function(self.forward(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        images, labels = batch["image"], batch["label"]
        outputs = sliding_window_inference(images, WINDOW, 4, self.forward)
        self.log("val_loss", self.loss_function(outputs, labels), batch_size=len(images))
        self.dice_metric(
            y_pred=[self.post_pred(item) for item in decollate_batch(outputs)],
            y=[self.post_label(item) for item in decollate_batch(labels)],
        )

    def on_validation_epoch_end(self):
        self.log("val_dice", self.dice_metric.aggregate().item())
        self.dice_metric.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def make_segmentation_case():
    images, masks = make_blobs(12, 3, 24, 16, 16)
    scans = [{"image": image, "label": mask[None].float()} for image, mask in zip(images, masks, strict=True)]
    keys = ["image", "label"]
    prepare = transforms.Compose([transforms.EnsureTyped(keys, allow_missing_keys=True)])
    crop = transforms.RandSpatialCropSamplesd(keys, WINDOW, num_samples=2).set_random_state(0)
    train = DataLoader(Dataset(scans[:8], transforms.Compose([prepare, crop]).set_random_state(0)), batch_size=2)
    val = DataLoader(Dataset(scans[8:], prepare), batch_size=1)

    def predict(module, batch):
        logits = sliding_window_inference(batch["image"], WINDOW, 4, module)
        return logits.movedim(1, -1), batch["label"][:, 0].long()

    pool = Dataset([{"image": scan["image"]} for scan in scans[8:]], prepare)
    return Case(make_fit_fn(VolumeSegmenter(), train, val, epochs=3), predict, pool)


class SliceClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = DenseNet(2, 3, 3, init_features=8, growth_rate=8, block_config=(2, 2), dropout_prob=0.2)
        self.loss_function = torch.nn.CrossEntropyLoss()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.loss_function(self(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch["label"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def make_classification_case():
    images, _ = make_blobs(144, 3, 16, 16)
    slices = [{"image": image, "label": int(image.mean((1, 2)).argmax())} for image in images]
    prepare = transforms.Compose([transforms.EnsureTyped("image"), transforms.ScaleIntensityd("image")])
    train, val = (DataLoader(Dataset(part, prepare), batch_size=16) for part in (slices[:96], slices[96:]))
    pool = Dataset([{"image": item["image"]} for item in slices[96:]], prepare)
    fit = make_fit_fn(SliceClassifier(), train, val, epochs=12)
    return Case(fit, lambda module, batch: (module(batch["image"]), batch["label"]), pool)


CASES = {
    "3D `UNet`, `DiceCELoss`, sliding windows": make_segmentation_case,
    "`DenseNet` classifier": make_classification_case,
}
