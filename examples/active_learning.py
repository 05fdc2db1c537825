"""Train, pick, label and retrain on scikit-learn's 8 x 8 digits, with the default rule and with random picks.

Run ``python examples/active_learning.py``. It writes the learning curves to ``active_learning.png``.
"""

import logging
import warnings

import lightning as L
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_mcdu import ActivePool, MCDropoutUncertaintyCallback

PICKS, EPOCHS = 20, 60
OUTPUT_PATH = "active_learning.png"


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.net(pixels)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-2)


def compute_learning_curve(acquisition: str | None, seed: int, rounds: int) -> list[float]:
    """Return the test accuracy of a new model in each round. The first has ``PICKS`` random labels."""
    L.seed_everything(seed, verbose=False)
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    dataset, test = random_split(TensorDataset(pixels, labels), [1200, 597])
    pool = ActivePool(dataset, labelled=range(PICKS))

    accuracies = []
    for _ in range(rounds):
        callback = MCDropoutUncertaintyCallback(
            pool=pool.unlabelled, acquisition=acquisition, num_picks=PICKS, every_n_epochs=EPOCHS
        )
        trainer = L.Trainer(
            max_epochs=EPOCHS,
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        model = Classifier()
        trainer.fit(model, DataLoader(pool.labelled, 256, shuffle=True))
        predicted = model.eval()(pixels[test.indices]).argmax(1)
        accuracies.append((predicted == labels[test.indices]).float().mean().item())

        # The digits all have labels already. With your own data, send the picks to an annotator here.
        pool.label(callback.results["pool"])
    return accuracies


def main(seeds: int = 3, rounds: int = 8) -> None:
    counts = [PICKS * (round_index + 1) for round_index in range(rounds)]
    print(f"{'Labels':12}", *(f"{count:6}" for count in counts))
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, acquisition in {"default rule": None, "random picks": "random"}.items():
        curves = 100 * torch.tensor([compute_learning_curve(acquisition, seed, rounds) for seed in range(seeds)])
        print(name, *(f"{accuracy:5.1f}%" for accuracy in curves.mean(0)))
        axes.plot(counts, curves.mean(0), marker="o", label=name)
        axes.fill_between(counts, curves.amin(0), curves.amax(0), alpha=0.2)
    axes.set(title=f"Digits: mean and range of {seeds} seeds", xlabel="Labels", ylabel="Test accuracy (%)")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(OUTPUT_PATH, dpi=110)
    print(f"Wrote {OUTPUT_PATH}. Each round's picks.csv is under mcdu/pool.")


if __name__ == "__main__":
    # Otherwise each of the many Trainers prints the same hints.
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning[.]")
    main()
