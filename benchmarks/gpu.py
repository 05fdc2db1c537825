"""Thirty passes on a CUDA device against plain torch baselines: ``python -m benchmarks.gpu [filter ...]``.

The baselines run the model in train mode with its normalisation frozen. The data is on the device beforehand.
"""

import copy
import logging
import sys
import warnings
from functools import partial

import torch
from torch import nn

from benchmarks.models import Bert, Case, Recurrent, UNet, make_cnn, make_mlp, make_resnet, make_timm_factory
from benchmarks.overhead import time_validation
from benchmarks.timing import DEVICE, compute_bald, measure_best_times, measure_seconds, print_table
from lightning_mcdu import estimate_uncertainty, sample_passes

PASSES = 30
IMAGE = 3, 224, 224
FLOAT32 = [
    Case("MLP 784-512-256-10", 2, lambda: make_mlp(784, 512, 256, 10), (784,), 51_200, 512),
    Case("CNN, dense dropout", 2, lambda: make_cnn((1, 32, 64), 28), (1, 28, 28), 10_240, 256),
    Case("LSTM", 1, lambda: Recurrent(nn.LSTM, 256), 128, 1024, 128),
]
BFLOAT16 = [
    Case("ResNet-50, dropout head", 10, lambda: make_resnet("resnet50"), IMAGE, 256, 64),
    Case("ViT-S, drop path", 2, make_timm_factory("vit_small_patch16_224", drop_path_rate=0.1), IMAGE, 256, 64),
    Case("ConvNeXt-T, drop path", 2, make_timm_factory("convnext_tiny", drop_path_rate=0.1), IMAGE, 128, 64),
    Case("BERT, 6 layers, 256 tokens", 1, lambda: Bert(768, 6), 256, 128, 32),
    Case("U-Net, dropout throughout", 1, lambda: UNet(32, True), (3, 192, 192), 32, 8, "segmentation"),
]


def run_stacked(net, copies, x):
    """Return ``[passes, batch, ...]``, from calls that each stack ``copies`` copies of the batch."""
    repeated = x.expand(copies, *x.shape).flatten(0, 1)
    return torch.cat([net(repeated) for _ in range(PASSES // copies)]).unflatten(0, (PASSES, -1))


class CapturedGraph:
    """One call of the model, captured as a CUDA graph."""

    def __init__(self, net, x):
        self.input, self.graph = x.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = net(self.input)

    def __call__(self, x):
        self.input.copy_(x)
        self.graph.replay()
        return self.output.clone()


def make_baselines(model, x):
    net = copy.deepcopy(model).train()
    for module in net.modules():
        module.training &= not hasattr(module, "running_mean")
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    net(x)  # a graph cannot capture the libraries' lazy initialization
    stacked = {f"{copies} passes stacked": partial(run_stacked, net, copies) for copies in (5, PASSES)}
    graph = {"CUDA graph": partial(run_stacked, CapturedGraph(net, x), 1)} if x.is_cuda else {}
    return stacked | graph | {"loop": partial(run_stacked, net, 1)}


def measure_case(case, use_bfloat16):
    torch.manual_seed(0)
    model, inputs = case.build().eval().to(DEVICE), case.make_inputs().to(DEVICE)
    batches = inputs.split(case.batch_size)

    def make_job(batches, passes):
        return lambda: torch.cat([compute_bald(passes(x).float()) for x in batches]).cpu()

    def run_estimate():
        return estimate_uncertainty(model, inputs, task=case.task, batch_size=case.batch_size, progress=False)

    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, use_bfloat16):
        baselines = make_baselines(model, batches[0])
        trial_times = measure_best_times({name: make_job(batches[:1], passes) for name, passes in baselines.items()}, 1)
        best, first = min(trial_times, key=trial_times.get), measure_seconds(run_estimate)
        jobs = {name: make_job(batches, baselines[name]) for name in (best, "loop")}
        jobs |= {"estimate": run_estimate, "sample": make_job(batches, partial(sample_passes, model))}
        times = measure_best_times(jobs | {"forward": lambda: [model(x) for x in batches]}, 2)
    del baselines, jobs
    _, added = time_validation(model, inputs, case.batch_size, 5, precision="bf16-mixed" if use_bfloat16 else 32)
    return (
        *(case.name, f"{case.count:,} / {case.batch_size}", f"{times['loop'] * 1e3:,.0f}"),
        *(best, f"{times[best] * 1e3:,.0f}", f"{case.target:g}"),
        *(f"{times[best] / own_seconds:.2f}" for own_seconds in (times["estimate"], times["sample"], added)),
        *(f"{times['estimate'] / times['forward']:.1f}", f"{first - times['estimate']:.1f}"),
    )


def main(*name_filters):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    estimate_uncertainty(make_mlp(4, 4, 4).to(DEVICE), torch.ones(4, 4))  # torch's own lazy imports
    headings = ["Model", "Samples / batch", "Loop, ms", "Best baseline", "Its ms", "Target", "`estimate_uncertainty`"]
    headings += ["`sample_passes`", "Callback", "Plain passes", "Trials, s"]
    cases = [case for case in FLOAT32 + BFLOAT16 if any(part in case.name for part in name_filters or [""])]
    print_table(headings, (measure_case(case, case in BFLOAT16) for case in cases))


if __name__ == "__main__":
    main(*sys.argv[1:])
