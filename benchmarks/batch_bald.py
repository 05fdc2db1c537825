"""BatchBALD against batchbald_redux: the same picks where both are exact, and the time of both.

    python -m benchmarks.batch_bald

It needs batchbald_redux and mlxtend, and takes minutes. Both get the same passes and number of configurations.
"""

import argparse
import contextlib
import io

import torch
from batchbald_redux.batchbald import get_batchbald_batch

from benchmarks.image_sets import load_mnist
from benchmarks.pools import SIDE, train_network
from benchmarks.timing import measure_seconds
from lightning_mcdu.active.batch_bald import BatchBaldCollector, select_batch

PASSES, CLASSES, PICKS, CONFIGURATIONS = 30, 10, 10, 1024


def select_picks(probs, count):
    """Run the whole rule: collect candidates batch by batch, and then select."""
    index, candidates = torch.arange(probs.shape[1]), BatchBaldCollector()
    for rows in index.split(256):
        candidates.add(rows, probs[:, rows])
    candidate_index, passes = BatchBaldCollector.merge([candidates], index)
    return candidate_index[select_batch(passes, count, 0, CONFIGURATIONS)].tolist()


def select_reference_picks(probs, count, dtype=torch.float64):
    log_probs = probs.transpose(0, 1).contiguous().to(dtype).clamp_min(1e-30).log()
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
        return get_batchbald_batch(log_probs, count, CONFIGURATIONS, dtype=dtype).indices


def make_random_passes(samples, classes=CLASSES):
    return (2 * torch.randn(samples, classes) + torch.randn(PASSES, samples, classes)).softmax(-1)


@torch.no_grad()
def make_mnist_passes(samples):
    """Return the passes of a network trained on 100 labels, over noisy MNIST images, with shared masks."""
    images, labels = load_mnist(SIDE)
    images, train_rows = images.flatten(1), torch.randperm(len(images))[:100]
    with torch.enable_grad():
        model = train_network(images[train_rows], labels[train_rows])
    hidden = model[:2](images[torch.arange(samples) % len(images)] + 0.05 * torch.randn(samples, SIDE**2))
    masks = model[2].train()(torch.ones(PASSES, 1, hidden.shape[1]))
    return model[3](hidden * masks).softmax(-1)


def check_picks():
    cases = [(2, 10), (3, 7), (5, 5), (10, 4)]  # classes and picks, with classes ** (picks - 1) <= CONFIGURATIONS
    pools = [(make_random_passes(300, classes), count) for classes, count in cases for _ in range(5)]
    pools.append((make_mnist_passes(1000), 4))
    for probs, count in pools:
        actual, expected = select_picks(probs, count), select_reference_picks(probs, count)
        if actual != expected:
            raise SystemExit(
                f"With {probs.shape[2]} classes this package picked {actual}, and batchbald_redux {expected}."
            )
    print(f"The same picks, in the same order, on all {len(pools)} pools.")


def measure_best_time(repeats, function, *arguments):
    return min(measure_seconds(lambda: function(*arguments)) for _ in range(repeats))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    check_picks()
    print(f"{arguments.samples} samples, {PASSES} passes, {CLASSES} classes, {PICKS} picks, ", end="")
    print(f"{torch.get_num_threads()} thread(s), best of {arguments.repeats}:")
    for name, make_passes in (("random logits", make_random_passes), ("MNIST", make_mnist_passes)):
        probs = make_passes(arguments.samples)
        own_seconds = measure_best_time(arguments.repeats, select_picks, probs, PICKS)
        for dtype in (torch.float64, torch.float32):
            peer_seconds = measure_best_time(arguments.repeats, select_reference_picks, probs, PICKS, dtype)
            speedup = peer_seconds / own_seconds
            print(f"  {name}: {own_seconds:.2f} s; ", end="")
            print(f"batchbald_redux in {dtype}: {peer_seconds:.2f} s, {speedup:.1f} times as long")


if __name__ == "__main__":
    main()
