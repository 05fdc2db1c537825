"""Collect 200 labels for a directory of images, with a pretrained backbone. Each run is one round.

    python examples/label_a_folder.py IMAGES LABELS CLASS CLASS ...

Fill in the ``label`` column of the sheet that it names, save it under that name as CSV, .xlsx or .ods, and run it
again. Images may be added between rounds. The labels and sheets are stored in the directory LABELS. It needs timm,
which downloads a ResNet-18.
"""

import sys
from pathlib import Path

import lightning as L
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_mcdu import LabellingProject, estimate_uncertainty

LABEL_BUDGET, PICKS, EPOCHS = 200, 50, 8
IMAGE_SIZE = 64  # pixels. That is quick on a CPU; for photographs, 224 is more accurate.


class Classifier(L.LightningModule):
    """A frozen backbone and a new linear head."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.backbone = (
            timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).requires_grad_(False).eval()
        )
        self.head = nn.Sequential(nn.Dropout(0.25), nn.Linear(self.backbone.num_features, num_classes))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.head.parameters(), 1e-2)


class ImageDataset(Dataset):
    """The images in a directory and its subdirectories."""

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory)
        files = (path for path in self.directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        self.names = sorted(path.relative_to(directory) for path in files)
        self.transform = timm.data.create_transform(IMAGE_SIZE, crop_pct=1)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.directory / self.names[index]).convert("RGB"))

    def __len__(self) -> int:
        return len(self.names)


def main(image_directory: str, label_directory: str, *class_names: str) -> None:
    images, model = ImageDataset(image_directory), Classifier(len(class_names))
    project = LabellingProject(label_directory, images, images.names, class_names)
    for sheet in sorted(project.folder.glob("round-*"), key=lambda path: path.stat().st_mtime):
        if sheet.suffix in (".csv", ".xlsx", ".ods"):
            project.read_sheet(sheet)
    if len(project.labelled):
        L.Trainer(max_epochs=EPOCHS, devices=1).fit(model, DataLoader(project.labelled, 16, shuffle=True))
    if len(project.labelled) < LABEL_BUDGET and len(project.unlabelled):
        result = estimate_uncertainty(model, project.unlabelled, acquisition="coverage", num_picks=PICKS)
        print("Fill in", project.write_sheet(result))
    print(project.status())


if __name__ == "__main__":
    L.seed_everything(0)  # so a run without new labels picks the same samples, and names the same sheet
    main(*sys.argv[1:])
