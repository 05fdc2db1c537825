"""A small U-Net learns discs and squares, and is then shown rounded squares, which are neither.

Run ``python examples/segmentation.py``. It writes the most uncertain images and their maps to ``segmentation.png``.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutUncertaintyCallback, UncertaintyResult

IMAGE_SIZE = 32
OUTPUT_PATH = "segmentation.png"


def make_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.top = make_block(1, 8)
        self.middle = make_block(8, 16, stride=2)
        self.bottom = nn.Sequential(make_block(16, 32, 2), make_block(32, 32), nn.Dropout2d(0.3), make_block(32, 16))
        self.up_middle = nn.Sequential(make_block(16 + 16, 16), nn.Dropout2d(0.1))
        self.up_top = nn.Sequential(make_block(16 + 8, 8), nn.Conv2d(8, 3, 1))
        self.double_size = nn.Upsample(scale_factor=2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        top = self.top(images)
        middle = self.middle(top)
        middle = self.up_middle(torch.cat([middle, self.double_size(self.bottom(middle))], 1))
        return self.up_top(torch.cat([top, self.double_size(middle)], 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), prog_bar=True)

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[torch.optim.lr_scheduler.LRScheduler]]:
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def make_shapes(powers: torch.Tensor) -> TensorDataset:
    """Return noisy images and masks of ``|x|^p + |y|^p < 1``: a disc for ``p = 2``, and a square for a high ``p``."""
    p = powers[:, None, None]
    row, column = torch.empty(2, *p.shape).uniform_(10, IMAGE_SIZE - 10)
    radius = torch.empty(p.shape).uniform_(5, 9)
    y, x = (torch.arange(IMAGE_SIZE)[:, None] - row) / radius, (torch.arange(IMAGE_SIZE) - column) / radius
    inside = x.abs() ** p + y.abs() ** p < 1
    return TensorDataset((inside + 0.35 * torch.randn(inside.shape))[:, None], inside * torch.where(p == 2, 1, 2))


def train_and_score(samples: int = 512, epochs: int = 10, seed: int = 0) -> dict[str, UncertaintyResult]:
    L.seed_everything(seed)
    train, val = (make_shapes(torch.tensor([2, 40]).repeat(count // 2)) for count in (samples, samples // 8))
    rounded, _ = make_shapes(torch.full((samples // 16,), 4)).tensors

    callback = MCDropoutUncertaintyCallback(
        num_passes=20,
        task="segmentation",
        class_names=["background", "disc", "square"],
        top_k=4,
        probes={"rounded": rounded},
        every_n_epochs=2,
    )
    trainer = L.Trainer(max_epochs=epochs, callbacks=[callback], log_every_n_steps=8)
    trainer.fit(UNet(), DataLoader(train, 16, shuffle=True), DataLoader(val, 32))
    return callback.results


def main(samples: int = 512, epochs: int = 10) -> None:
    results = train_and_score(samples, epochs)
    val, rounded = results["val"], results["rounded"]
    print(val.report())
    print(f"\nMean BALD on discs and squares: {val.summary['bald']:.4f}")
    print(f"Mean BALD on rounded squares:   {rounded.summary['bald']:.4f}")
    rounded.plot().savefig(OUTPUT_PATH)
    print(f"Wrote {OUTPUT_PATH}. For the maps of each set, run:\n\n    tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
