"""The time and memory that ``novelty`` and ``error_prob`` add, at 2,048 features and 1,000 classes.

    python -m benchmarks.score_cost [--samples 1000000]

The model is a small head on such features, with two passes, so that the scores are a large part of the time.
"""

import argparse
import resource
from time import perf_counter

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_mcdu import estimate_uncertainty

FEATURE_COUNT = 2048
CLASS_COUNT = 1000
BATCH_SIZE = 500
NOISE_ROW_COUNT = 4999


class Clusters(Dataset):
    """Noisy class centres, which are computed for each batch so that the data takes no memory."""

    def __init__(self, sample_count):
        self.sample_count = sample_count
        self.centres = torch.randn(CLASS_COUNT, FEATURE_COUNT)
        self.noise = 2 * torch.randn(NOISE_ROW_COUNT, FEATURE_COUNT)

    def __len__(self):
        return self.sample_count

    def __getitems__(self, positions):
        index = torch.tensor(positions)
        labels = index % CLASS_COUNT
        return self.centres[labels] + self.noise[index % NOISE_ROW_COUNT], labels


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=50_000)
    sample_count = parser.parse_args().samples
    torch.manual_seed(0)
    dataset = Clusters(sample_count)
    loader = DataLoader(dataset, BATCH_SIZE, collate_fn=tuple)
    body = [nn.Linear(FEATURE_COUNT, FEATURE_COUNT // 16), nn.Linear(FEATURE_COUNT // 16, FEATURE_COUNT)]
    model = nn.Sequential(*body, nn.Dropout(0.2), nn.Linear(FEATURE_COUNT, CLASS_COUNT)).requires_grad_(False)
    means = model[:2](dataset.centres)  # the head predicts the class of the nearest one
    model[-1].weight.copy_(means / 10)
    model[-1].bias.copy_(-means.square().sum(1) / 20)
    for name, validation in (("Without the scores", None), ("With them", loader)):
        start = perf_counter()
        result = estimate_uncertainty(model, loader, 2, validation=validation, progress=False)
        microseconds = (perf_counter() - start) / sample_count * 1e6
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name}: {microseconds:.0f} µs a sample; the process's peak so far is {peak_megabytes:.0f} MB")
    print(f"Accuracy {result.summary['accuracy']:.3f}, error_prob_auroc {result.summary['error_prob_auroc']:.3f}")


if __name__ == "__main__":
    main()
