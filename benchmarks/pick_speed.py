"""The time that `coverage` takes to pick: on a million samples, and compared with scikit-activeml's rules on 3,000.

    python -m benchmarks.pick_speed

It needs scikit-activeml, mlxtend and Linux, and takes about a minute. The passes are not timed.
"""

import re
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks import pools
from benchmarks.peer_rules import PEERS, select_with_peer
from benchmarks.timing import measure_best_times, measure_seconds, print_table
from lightning_mcdu import MCDropoutUncertainty
from lightning_mcdu.active import Round, find_rule
from lightning_mcdu.tasks.classification import Multiclass

RULE = find_rule("coverage", Multiclass())
BATCH_SIZE = 250


def make_result(logits):
    metric = MCDropoutUncertainty(head="logits")
    for batch in logits.split(10_000):
        metric.update(batch.expand(2, -1, -1))
    return metric.result()


def select_by_coverage(result, embed, labelled, count):
    """Run the whole rule. ``embed`` returns the embeddings of a batch of indices."""
    collector = RULE.create_collector(None)
    for index in result.index.split(BATCH_SIZE):
        collector.add(index, None, embed(index))
    for index in torch.arange(len(labelled)).split(BATCH_SIZE):
        collector.add_labelled(labelled[index], index)
    return RULE.pick(result, count, Round(0, 0, result.index), [collector.cpu()])


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure_large_pool(samples, width):
    """Time 100 picks with 20,000 labels. The embeddings mix 5,000 random ones, and their generation is not timed."""
    base_embeddings, labelled = torch.randn(5000, width).relu(), torch.randn(20_000, width).relu()
    result, generation_times = make_result(3 * torch.randn(samples, 10)), []

    def embed(index):
        batch = []
        generation_times.append(
            measure_seconds(lambda: batch.append(base_embeddings[index % 5000].add_(base_embeddings[index % 4999])))
        )
        return batch[0]

    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak memory
    before = read_memory_megabytes("VmRSS")
    elapsed = measure_seconds(lambda: select_by_coverage(result, embed, labelled, 100)) - sum(generation_times)
    return f"{samples:,}", width, f"{elapsed:.1f}", f"{read_memory_megabytes('VmHWM') - before:.0f}"


def compare_with_peers():
    """Time 30 picks from the MNIST pool, of which 150 samples are labelled."""
    data, labelled_indices = pools.split_dataset("MNIST", *pools.load_dataset("MNIST", None), seed=0), list(range(150))
    model = pools.train_network(data.inputs[labelled_indices], data.labels[labelled_indices]).requires_grad_(False)

    def run_coverage():
        embeddings = model[:-1](data.inputs)
        pool = embeddings[len(labelled_indices) :]
        select_by_coverage(make_result(model[-1](pool)), pool.__getitem__, embeddings[labelled_indices], 30)

    peers = {
        peer: partial(
            select_with_peer, peer, model, data.inputs, labelled_indices, data.labels[labelled_indices], 30, 0
        )
        for peer in PEERS
    }
    return measure_best_times({"coverage": run_coverage} | peers)


def main():
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} thread(s)")
    sizes = ((1_000_000, 2048), (1_000_000, 128), (100_000, 2048))
    with get_context("spawn").Pool(1, maxtasksperchild=1) as processes:  # so that no freed memory is used again
        print_table(
            ("Samples", "Features", "Seconds", "Peak MB"), processes.starmap(measure_large_pool, sizes, chunksize=1)
        )
    print_table(("Rule", "Seconds"), ((name, f"{elapsed:.2f}") for name, elapsed in compare_with_peers().items()))


if __name__ == "__main__":
    main()
