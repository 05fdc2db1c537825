"""torchgeo's own tasks, with a datamodule that normalises each batch after its transfer."""

import timm
import torch
from torchgeo.datamodules import NonGeoDataModule
from torchgeo.datasets import NonGeoDataset
from torchgeo.trainers import ClassificationTask, SemanticSegmentationTask

from benchmarks.libraries.case import NO_LABEL, Case, make_blobs, make_trainer

MEAN, STD, NO_DATA = 1200.0, 400.0, 0


class Tiles(NonGeoDataset):
    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["image"])

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()}


class TilesDataModule(NonGeoDataModule):
    mean, std = torch.tensor(MEAN), torch.tensor(STD)

    def __init__(self, train, val):
        super().__init__(Tiles, batch_size=8)
        self.splits = train, val

    def setup(self, stage):
        self.train_dataset, self.val_dataset = self.splits


def make_tiles_case(task, make_tiles, predict):
    train, val = make_tiles(48), make_tiles(24)

    def fit(callbacks):
        datamodule = TilesDataModule(train, val)
        make_trainer(callbacks, epochs=3).fit(task, datamodule=datamodule)
        return task, datamodule.val_dataloader()

    return Case(fit, predict, Tiles(image=val.columns["image"]))


class ClassificationWithDropout(ClassificationTask):
    def configure_models(self):
        self.model = timm.create_model("resnet10t", num_classes=self.hparams["num_classes"], drop_rate=0.5)


def make_classification_case():
    def make_tiles(count):
        image, _ = make_blobs(count, 3, 32, 32)
        return Tiles(image=MEAN + STD * image, label=image.mean((2, 3)).argmax(1))

    def predict(task, batch):
        return task((batch["image"] - MEAN) / STD), batch["label"]

    return make_tiles_case(ClassificationWithDropout(num_classes=3), make_tiles, predict)


def make_segmentation_case():
    def make_tiles(count):
        image, mask = make_blobs(count, 3, 32, 32)
        mask = (mask + 1).index_fill(1, torch.arange(6), NO_DATA)
        return Tiles(image=MEAN + STD * image, mask=mask)

    def predict(task, batch):
        mask = batch["mask"]
        return task((batch["image"] - MEAN) / STD).movedim(1, -1), mask.masked_fill(mask == NO_DATA, NO_LABEL)

    task = SemanticSegmentationTask("deeplabv3+", "tu-resnet10t", num_classes=4, ignore_index=NO_DATA)
    return make_tiles_case(task, make_tiles, predict)


CASES = {
    "`ClassificationTask`": make_classification_case,
    "`SemanticSegmentationTask`, `ignore_index=0`": make_segmentation_case,
}
