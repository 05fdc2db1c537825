"""Thirty passes, from data to per-sample BALD, against the fastest peer: ``python -m benchmarks.speed [filter ...]``.

The peers are not among the package's extras: ``pip install structlog einops pandas seaborn rich`` and
``pip install --no-deps --ignore-requires-python baal==2.1.0 torch-uncertainty==0.13.0``. They declare older versions of
Python, but run on this one.
"""

import copy
import logging
import sys
import warnings

import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from baal.modelwrapper import ModelWrapper, TrainingArgs
from torch_uncertainty.methods import mc_dropout
from torch_uncertainty.metrics import MutualInformation

from benchmarks.models import HELD_OUT, TUNED
from benchmarks.overhead import time_validation
from benchmarks.timing import DEVICE, compute_bald, measure_best_times, measure_seconds, print_table
from lightning_mcdu import MCDropoutUncertainty, estimate_uncertainty, sample_passes

PASSES = 30


def make_peers(model):
    """Return a function for each peer, which maps a batch to ``[passes, batch, classes, ...]``."""
    looped = copy.deepcopy(model)
    for module in looped.modules():
        module.training = "Dropout" in type(module).__name__
    peers = {"plain loop": lambda x: torch.stack([looped(x) for _ in range(PASSES)])}
    for name, replicate in (("baal, cached", False), ("baal, replicated", True)):
        patched = MCDropoutModule(copy.deepcopy(model))
        patched = patched if replicate else MCCachingModule(patched)
        wrapper = ModelWrapper(patched.eval(), TrainingArgs(replicate_in_memory=replicate, use_cuda=False))
        peers[name] = lambda x, wrapper=wrapper: wrapper.predict_on_batch(x, PASSES).movedim(-1, 0)
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in model.modules()):
        del peers["baal, cached"]  # it raises
    for on_batch in (False, True):
        wrapped = mc_dropout(copy.deepcopy(model), PASSES, on_batch=on_batch).eval()
        name = "torch-uncertainty, on_batch" if on_batch else "torch-uncertainty"
        peers[name] = lambda x, net=wrapped: net(x).unflatten(0, (PASSES, -1))
    return peers


def measure_model(case):
    torch.manual_seed(0)
    model, inputs = case.build().eval().to(DEVICE), case.make_inputs()
    batches = inputs.split(case.batch_size)

    def make_job(passes, batches=batches):
        return torch.no_grad()(lambda: torch.cat([compute_bald(passes(x.to(DEVICE))) for x in batches]).cpu())

    def run_estimate():
        return estimate_uncertainty(model, inputs, task=case.task, batch_size=case.batch_size, progress=False)

    peer_jobs = make_peers(model)
    trial_times = measure_best_times({name: make_job(passes, batches[:1]) for name, passes in peer_jobs.items()}, 1)
    fastest_peers = [
        name
        for name in sorted(trial_times, key=trial_times.get)[:2]
        if trial_times[name] < 1.3 * min(trial_times.values())
    ]
    peer_jobs = {name: make_job(peer_jobs[name]) for name in fastest_peers}
    first = measure_seconds(run_estimate)
    own_jobs = {"estimate": run_estimate, "sample": make_job(lambda x: sample_passes(model, x))}
    times = measure_best_times(
        peer_jobs | own_jobs | {"forward": torch.no_grad()(lambda: [model(x.to(DEVICE)) for x in batches])}, 2
    )
    _, added = time_validation(model, inputs, case.batch_size, 4 if times["estimate"] > 0.3 else 12)
    peer = min(peer_jobs, key=times.get)
    ratios = (times[peer] / own_seconds for own_seconds in (times["estimate"], times["sample"], added))
    return (
        *(case.name, f"{case.count:,} / {case.batch_size}", peer, f"{times[peer] * 1e3:,.1f}", f"{case.target:g}"),
        *(f"{ratio:.2f}" for ratio in ratios),
        *(f"{times['estimate'] / times['forward']:.2f}", f"{(first - times['estimate']) * 1e3:,.0f}"),
    )


def measure_metric(classes, batch_size, count):
    probs = torch.randn(PASSES, count, classes, device=DEVICE).softmax(-1).split(batch_size, 1)
    own_batches, peer_batches = (
        [item.contiguous() for item in probs],
        [item.transpose(0, 1).contiguous() for item in probs],
    )

    def run_metric(metric, batches):
        for batch in batches:
            metric.update(batch)
        return metric.compute()

    times = measure_best_times(
        {
            "theirs": lambda: run_metric(MutualInformation().to(DEVICE), peer_batches),
            "ours": lambda: run_metric(MCDropoutUncertainty().to(DEVICE), own_batches),
        }
    )
    return (
        classes,
        f"{count:,} / {batch_size}",
        f"{times['theirs'] * 1e3:,.1f}",
        f"{times['theirs'] / times['ours']:.2f}",
    )


def main(*name_filters):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__}, {DEVICE}, {torch.get_num_threads()} threads")
    estimate_uncertainty(torch.nn.Dropout(), torch.ones(4, 4, device=DEVICE))  # torch's own lazy imports
    headings = ["Model", "Samples / batch", "Best peer", "Its ms", "Target", "`estimate_uncertainty`"]
    headings += ["`sample_passes`", "Callback", "Plain passes", "Trials, ms"]
    for cases in (TUNED, HELD_OUT):
        print_table(
            headings, (measure_model(case) for case in cases if any(part in case.name for part in name_filters or [""]))
        )
    if not name_filters or "metric" in name_filters:
        sizes = [(classes, batch_size, 8192) for classes in (10, 100, 1000) for batch_size in (256, 2048)]
        print_table(
            ["Classes", "Samples / batch", "`MutualInformation`, ms", "Metric"],
            (measure_metric(*item) for item in sizes),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
