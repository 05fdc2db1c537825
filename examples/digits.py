"""Train a small network on scikit-learn's 8 x 8 digits, and monitor its uncertainty."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_mcdu import MCDropoutUncertaintyCallback


class Classifier(L.LightningModule):
    """An ordinary module, with no reference to the callback."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(16 * 8 * 8, 64),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(64, 10),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main() -> None:
    L.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, val, unlabelled = random_split(TensorDataset(images, torch.tensor(digits.target)), [500, 400, 897])

    callback = MCDropoutUncertaintyCallback(pool=unlabelled, probes={"noise": torch.rand(200, 1, 8, 8)})
    trainer = L.Trainer(
        max_epochs=20,
        callbacks=[callback],
        log_every_n_steps=8,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(val, 128))

    print(callback.results["val"].findings())
    val_summary = callback.results["val"].summary
    noise_summary = callback.results["noise"].summary
    print(
        f"\nAUROC of finding errors: {val_summary['error_prob_auroc']:.3f} by error_prob, "
        f"{val_summary['dropout_off_error_auroc']:.3f} by softmax entropy.\n"
        f"AUROC of telling noise from digits: {noise_summary['novelty_auroc']:.3f} by novelty, "
        f"{noise_summary['ood_auroc']:.3f} by BALD, {noise_summary['dropout_off_ood_auroc']:.3f} by softmax entropy."
    )
    pool = callback.results["pool"]
    print(f"Digits to label next: {pool.id[pool.rows(pool.picks)].tolist()}")
    print(f"The full reports are in {trainer.log_dir}/mcdu.")
    print("To browse the samples, run: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
