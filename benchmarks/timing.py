"""Timing, table output and the baselines' BALD, shared by all benchmarks."""

from time import perf_counter

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_bald(logits):
    """Compute BALD from logits ``[passes, batch, classes, ...]``. The peers use this in place of their slower ones."""
    logs = logits.log_softmax(2)
    probs = logs.exp()
    mean = probs.mean(0)
    return ((probs * logs).sum(2).mean(0) - (mean * mean.clamp_min(1e-30).log()).sum(1)).reshape(len(mean), -1).mean(1)


def read_clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def measure_seconds(job):
    start = read_clock()
    job()
    return read_clock() - start


def measure_best_times(jobs, rounds=3):
    """Return each job's minimum time. Jobs are interleaved, so that all see the same load; fast ones run more often."""
    times = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = read_clock()
            while read_clock() - start < 0.2:
                times[name] = min(times[name], measure_seconds(job))
    return times


def print_table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n|{' --- |' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
