"""From a Lightning checkpoint to an exported file and a served request.

    python examples/serving.py

With arguments it is a LightningCLI, which scores that checkpoint on new data:

    python examples/serving.py predict --ckpt_path digits.ckpt --data.path new_images.pt \
        --trainer.callbacks+=lightning_mcdu.MCDropoutUncertaintyCallback
"""

import sys

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_mcdu import MCDropoutPredictor


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


class ImageFile(L.LightningDataModule):
    """A tensor of images in a file."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def predict_dataloader(self) -> DataLoader:
        return DataLoader(torch.load(self.path), batch_size=256)


def main() -> None:
    L.seed_everything(0)
    digits = load_digits()
    dataset = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
    train, held_out, new = random_split(dataset, [300, 1200, 297])
    trainer = L.Trainer(max_epochs=6, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True))
    trainer.save_checkpoint("digits.ckpt")
    images, labels = dataset[new.indices]
    torch.save(images, "new_images.pt")

    # Calibrate on samples that training never saw, and export.
    model = Classifier.load_from_checkpoint("digits.ckpt", map_location="cpu")
    predictor = MCDropoutPredictor(model).calibrate(held_out, coverage=0.95, max_error=0.03)
    program = torch.export.export(predictor, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, "digits.pt2")

    # The server needs only torch and that file.
    serve = torch.export.load("digits.pt2").module()
    for name, image in {"A digit": images[0], "Noise": torch.rand(64)}.items():
        answer = {key: values[0] for key, values in serve(image[None]).items()}
        print(
            f"{name}: {answer['pred']} of the set {answer['prediction_set'].nonzero()[:, 0].tolist()}, wrong with a "
            f"probability of {answer['error_prob']:.1%}, novelty {answer['novelty']:.1f}"
        )
    answers = serve(images)
    is_accepted = answers["is_accepted"]
    coverage = answers["prediction_set"].gather(1, labels[:, None]).float().mean()
    error = (answers["pred"] != labels)[is_accepted].float().mean()
    print(f"The sets hold {coverage:.1%} of the labels. {is_accepted.float().mean():.1%} accepted, {error:.1%} wrong.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        LightningCLI(Classifier, ImageFile)
    else:
        main()
