"""A network trained on three clusters is certain in their cores, and uncertain between them and on its errors.

Run ``python examples/three_clusters.py``. It prints a report for each of the three groups.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutUncertaintyCallback, UncertaintyResult

CENTRES = torch.tensor([[-3.0, -2.0], [3.0, -2.0], [0.0, 3.2]])
EPOCHS = 30


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.25), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
        )

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.net(points)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-3)


def make_clusters(per_class: int, drift: float = 0.0) -> TensorDataset:
    """Return points of each class, shifted by the fraction ``drift`` towards the next class's centre."""
    labels = torch.arange(3).repeat_interleave(per_class)
    centres = torch.lerp(CENTRES[labels], CENTRES[(labels + 1) % 3], drift)
    return TensorDataset(centres + torch.empty_like(centres).uniform_(-0.35, 0.35), labels)


def train_and_score(seed: int) -> dict[str, UncertaintyResult]:
    L.seed_everything(seed)
    train, val = make_clusters(60), make_clusters(26) + make_clusters(6, drift=0.6)
    cores = make_clusters(12).tensors[0]
    band = torch.stack([torch.linspace(-2, 2, 24), torch.full((24,), 0.4)], 1)

    callback = MCDropoutUncertaintyCallback(40, top_k=5, probes={"cores": cores, "band": band}, every_n_epochs=EPOCHS)
    trainer = L.Trainer(max_epochs=EPOCHS, callbacks=[callback], log_every_n_steps=6, enable_progress_bar=False)
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(val, 96))
    return callback.results


def main() -> None:
    results = train_and_score(seed=0)
    groups = {"cores": "Cluster cores", "band": "A band between the clusters", "val": "Labelled points, some astray"}
    for name, title in groups.items():
        print(f"\n=== {title} ===\n\n{results[name].report()}")
    cores, band, val = (results[name].summary for name in groups)
    print(f"\nMean BALD is {band['bald'] / cores['bald']:.1f} times as high on the band as in the cores.")
    print(f"Mean entropy is {val['entropy_incorrect']:.3f} on errors and {val['entropy_correct']:.3f} on the rest.")


if __name__ == "__main__":
    main()
