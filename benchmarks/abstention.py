"""The violation rate and coverage of abstention thresholds, over random splits of held-out images.

    python -m benchmarks.abstention

One network is trained on 20,000 images of Fashion-MNIST, and scores the other 40,000 of that split. Each trial
selects a threshold on a subset of those. It is evaluated on an equally large subset, as a user would check it, and on
all remaining images, which approximates its true error.
It needs scipy and Debian's dataset-fashion-mnist.
"""

import math

import numpy as np
import torch
from scipy.stats import binom
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.image_sets import load_fashion_mnist
from lightning_mcdu import MCDropoutError, estimate_uncertainty
from lightning_mcdu.functional.abstention import select_threshold

TRAIN_SIZE, TRIAL_COUNT, RISK = 20_000, 1000, 0.05
CASES = [(1000, 0.02), (2000, 0.02), (5000, 0.02), (1000, 0.05), (5000, 0.05)]  # samples, and the target


def score_held_out():
    torch.manual_seed(0)
    images, labels = load_fashion_mnist("train", 14)
    model = nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(TRAIN_SIZE, (2000, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return estimate_uncertainty(model, TensorDataset(images[TRAIN_SIZE:], labels[TRAIN_SIZE:]))


# Each method takes scores and errors, most confident first, and returns how many samples it accepts.
def count_accepted(scores, is_error, target):
    try:
        return round(
            len(scores) * select_threshold(torch.tensor(scores), torch.tensor(is_error), target, 1 - RISK).coverage
        )
    except MCDropoutError:
        return 0


def count_accepted_by_bisection(scores, is_error, target):
    """The binomial bound of Geifman and El-Yaniv, which divides the risk among the steps of a binary search."""
    errors, steps, low, high = is_error.cumsum(), math.ceil(math.log2(len(is_error))), 0, len(is_error)
    for _ in range(steps):
        middle = (low + high + 1) // 2
        low, high = (middle, high) if binom.cdf(errors[middle - 1], middle, target) <= RISK / steps else (low, middle)
    return low


def count_accepted_uncorrected(scores, is_error, target):
    """The binomial bound at every threshold, as if only one had been tried. That guarantees nothing."""
    sizes = np.arange(1, len(is_error) + 1)
    return sizes[binom.cdf(is_error.cumsum(), sizes, target) <= RISK].max(initial=0)


def count_accepted_by_curve(scores, is_error, target):
    """Select the threshold from the empirical risk-coverage curve."""
    sizes = np.arange(1, len(is_error) + 1)
    return sizes[is_error.cumsum() <= target * sizes].max(initial=0)


METHODS = {
    "ours": count_accepted,
    "bisection": count_accepted_by_bisection,
    "uncorrected": count_accepted_uncorrected,
    "curve": count_accepted_by_curve,
}


def run_trial(scores, is_error, size, target, rng):
    """Yield each method's coverage, and whether it violates ``target`` on ``size`` new samples and on all of them."""
    order = rng.permutation(len(scores))
    rows, test_rows = order[:size][np.argsort(-scores[order[:size]])], order[size:]
    for name, method in METHODS.items():
        count = method(scores[rows], is_error[rows], target)
        accepted = scores[test_rows] >= (scores[rows[count - 1]] if count else math.inf)
        excess = accepted * (is_error[test_rows] - target)
        yield name, (accepted.mean(), excess[:size].sum() > 1e-9, excess.sum() > 1e-9)


def main():
    result, rng = score_held_out(), np.random.default_rng(0)
    scores, is_error = result.confidence.numpy(), result.error.bool().numpy()
    print(f"Error without abstaining: {is_error.mean():.1%}")
    print("samples  target  method       coverage  broken on as many  on all others")
    for size, target in CASES:
        runs = [dict(run_trial(scores, is_error, size, target, rng)) for _ in range(TRIAL_COUNT)]
        for method in runs[0]:
            coverage, subset_rate, overall_rate = np.mean([run[method] for run in runs], 0)
            print(f"{size:7} {target:7.0%}  {method:12} {coverage:8.1%} {subset_rate:18.1%} {overall_rate:14.1%}")


if __name__ == "__main__":
    main()
