"""A regression whose epistemic band widens away from its data, while its aleatoric band follows the noise.

Run ``python examples/regression.py``. It writes ``regression.png``.
"""

import lightning as L
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutUncertaintyCallback, UncertaintyResult

DATA_LIMIT = 2.0  # the data lie between -DATA_LIMIT and DATA_LIMIT
GRID = torch.linspace(-3 * DATA_LIMIT, 3 * DATA_LIMIT, 241)
OUTPUT_PATH = "regression.png"


class Regressor(L.LightningModule):
    """Returning a ``Normal`` gives the callback the noise too. A tensor of means gives the epistemic part alone."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 2)
        )

    def forward(self, x: torch.Tensor) -> Normal:
        mean, scale = self.net(x[:, None]).unbind(1)
        return Normal(mean, 0.01 + scale.sigmoid())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return -self(batch[0]).log_prob(batch[1]).mean()

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", -self(batch[0]).log_prob(batch[1]).mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-3)


def make_noisy_sine(count: int) -> TensorDataset:
    """Return samples of a sine whose noise increases with ``x``."""
    x = torch.empty(count).uniform_(-DATA_LIMIT, DATA_LIMIT)
    return TensorDataset(x, (1.5 * x).sin() + (0.2 + 0.075 * x) * torch.randn(count))


def train_and_score(seed: int = 0, epochs: int = 60) -> tuple[TensorDataset, dict[str, UncertaintyResult]]:
    L.seed_everything(seed)
    train, val = make_noisy_sine(512), make_noisy_sine(256)
    callback = MCDropoutUncertaintyCallback(100, task="regression", probes={"grid": GRID}, every_n_epochs=10)
    trainer = L.Trainer(max_epochs=epochs, callbacks=[callback], log_every_n_steps=8)
    trainer.fit(Regressor(), DataLoader(train, 64, shuffle=True), DataLoader(val, 256))
    return train, callback.results


def plot_uncertainty(train: TensorDataset, grid: UncertaintyResult) -> None:
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    epistemic, aleatoric = grid.epistemic_variance.sqrt(), grid.aleatoric_variance.sqrt()
    upper.scatter(*train.tensors, s=4, color="grey", label="training data")
    upper.plot(GRID, grid.pred, color="black", label="mean of the passes")
    upper.fill_between(GRID, grid.pred - 2 * epistemic, grid.pred + 2 * epistemic, alpha=0.4, label="epistemic, ± 2 sd")
    upper.set(title="The passes part ways where there is no data", ylabel="y")
    lower.plot(GRID, epistemic, label="epistemic")
    lower.plot(GRID, aleatoric, label="aleatoric")
    lower.axvspan(-DATA_LIMIT, DATA_LIMIT, color="grey", alpha=0.15, label="range of the data")
    lower.set(xlabel="x", ylabel="Standard deviation")
    upper.legend()
    lower.legend()
    figure.savefig(OUTPUT_PATH, dpi=110)


def main(epochs: int = 60) -> None:
    train, results = train_and_score(epochs=epochs)
    print(results["val"].report())
    epistemic_std = results["grid"].epistemic_variance.sqrt()
    near, far = epistemic_std[GRID.abs() <= DATA_LIMIT].mean(), epistemic_std[GRID.abs() >= 2 * DATA_LIMIT].mean()
    print(f"\nEpistemic standard deviation: {near:.3f} among the data, {far:.3f} far from them.")
    plot_uncertainty(train, results["grid"])
    print(f"Wrote {OUTPUT_PATH}")


if __name__ == "__main__":
    main()
