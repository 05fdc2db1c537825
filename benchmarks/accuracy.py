"""The effect of stratified masks and adaptive passes on accuracy: ``python -m benchmarks.accuracy``."""

import statistics

import torch
from torch import nn

from benchmarks.image_sets import load_fashion_mnist
from benchmarks.models import make_mlp
from benchmarks.timing import measure_best_times, print_table
from lightning_mcdu import estimate_uncertainty, sample_passes

SEEDS = range(5)


class PatchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(112, 32), nn.Linear(7 * 32, 10)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.2, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x.view(-1, 7, 112))).flatten(1))


def train_model(model, images, labels):
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(600):
        rows = torch.randint(len(images), (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model


@torch.no_grad()
def measure_mean_error(name, model, images):
    def average_independent_passes(passes):
        return sum(model(images).softmax(1) for _ in range(passes)) / passes

    exact = average_independent_passes(4000)
    independent_error = statistics.mean(
        float((average_independent_passes(30) - exact).norm(dim=1).mean()) for _ in SEEDS
    )
    means = (sample_passes(model, images, seed=seed).softmax(2).mean(0) for seed in SEEDS)
    stratified_error = statistics.mean(float((mean - exact).norm(dim=1).mean()) for mean in means)
    return name, f"{independent_error:.4f}", f"{stratified_error:.4f}", f"{stratified_error / independent_error:.2f}"


def measure_adaptive_recall(name, model, pool, rule):
    def score_pool(seed, passes=30, adaptive=False):
        options = {"acquisition": rule, "num_picks": 100, "adaptive": adaptive, "progress": False}
        return estimate_uncertainty(model, pool, passes, seed=seed, **options)

    recall = {False: [], True: []}
    for seed in SEEDS[:3]:  # the reference has the same seed, and so the rule's same noise
        reference = set(score_pool(seed, 600).picks.tolist())
        for adaptive, overlaps in recall.items():
            result = score_pool(seed, adaptive=adaptive)
            overlaps.append(len(reference.intersection(result.picks.tolist())))
    times = measure_best_times({False: lambda: score_pool(0), True: lambda: score_pool(0, adaptive=True)})
    recalls = (f"{statistics.mean(overlaps):.0f}%" for overlaps in recall.values())
    return name, f"`{rule}`", *recalls, f"{times[False] / times[True]:.1f}"


def main():
    torch.manual_seed(0)
    images, labels = load_fashion_mnist()
    images = images.flatten(1)
    train, pool = (images[:20_000], labels[:20_000]), images[-10_000:]
    models = {"MLP, one dropout layer": make_mlp(784, 256, 10), "MLP, three": make_mlp(784, 256, 128, 128, 10)}
    models = {
        name: train_model(model, *train) for name, model in (models | {"Transformer layer": PatchTransformer()}).items()
    }
    print_table(
        ["Model", "Independent", "Stratified", "Ratio"],
        (measure_mean_error(*item, pool[:300]) for item in models.items()),
    )
    print_table(
        ["Model", "Rule", "Recall, 30 passes", "Recall, adaptive", "Times faster"],
        (measure_adaptive_recall("MLP, three", models["MLP, three"], pool, rule) for rule in ("bald", "margin_bald")),
    )


if __name__ == "__main__":
    main()
