"""Peak memory with and without the callback, where outputs are large: ``python -m benchmarks.memory [filter]``.

Each run has a process of its own. "Gained" is its peak resident memory minus that before the Trainer started.
Linux only.
"""

import logging
import multiprocessing
import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import print_table
from lightning_mcdu import MCDropoutUncertaintyCallback

PASSES = 3  # with outputs this large, a call holds one or two passes however many there are


def make_dense_model(convolution, width, classes):
    return nn.Sequential(
        convolution(1, width, 3, padding=1), nn.ReLU(), nn.Dropout(0.2), convolution(width, classes, 1)
    )


def make_segmentation_case():
    return make_dense_model(nn.Conv2d, 16, 21), torch.randn(16, 1, 384, 384), torch.randint(21, (16, 384, 384)), 8


def make_tiny_case():
    return make_dense_model(nn.Conv2d, 2, 2), torch.randn(4, 1, 8, 8), torch.randint(2, (4, 8, 8)), 4


def make_volume_case(class_count):
    net = make_dense_model(nn.Conv3d, 16, class_count)
    return net, torch.randn(4, 1, 96, 96, 96), torch.randint(class_count, (4, 96, 96, 96)), 2


def make_vocabulary_case():
    net = nn.Sequential(nn.Embedding(50_000, 8), nn.Dropout(0.1), nn.Linear(8, 50_000))
    return net, torch.randint(50_000, (16, 64)), torch.randint(50_000, (16, 64)), 8


CASES = {
    "21 classes, 8 x 384 x 384": (make_segmentation_case, "segmentation"),
    "4 classes, 2 x 96 x 96 x 96": (partial(make_volume_case, 4), "segmentation"),
    "14 classes, 2 x 96 x 96 x 96": (partial(make_volume_case, 14), "segmentation"),
    "50,000 words, 8 x 64 tokens": (make_vocabulary_case, "tokens"),
}


class Module(L.LightningModule):
    def __init__(self, net, task):
        super().__init__()
        self.net, self.task = net, task

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        logits, target = self(batch[0]), batch[1]
        if self.task == "tokens":
            logits, target = logits.flatten(0, 1), target.flatten()
        return functional.cross_entropy(logits, target)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_memory(case, stage, use_callback):
    """Return the process's peak memory, and its increase during the run, in megabytes."""
    torch.manual_seed(0)
    build, task = case
    net, inputs, targets, batch_size = build()
    loader = DataLoader(TensorDataset(inputs, targets), batch_size)
    callbacks = [MCDropoutUncertaintyCallback(PASSES, task=task)] if use_callback else []
    with tempfile.TemporaryDirectory() as directory:
        quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        run_options = {
            "max_epochs": 1,
            "limit_train_batches": 1,
            "num_sanity_val_steps": 0,
            "default_root_dir": directory,
        }
        trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, **quiet_options, **run_options)
        before = read_memory_megabytes("VmRSS")
        if stage == "fit":
            trainer.fit(Module(net, task), loader, loader)
        else:
            trainer.validate(Module(net, task), loader, verbose=False)
    if use_callback and len(callbacks[0].results["val"]) != len(inputs):
        raise RuntimeError("Not all samples were scored.")
    return read_memory_megabytes("VmHWM"), read_memory_megabytes("VmHWM") - before


def measure_case(name, stage):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        (peak, gained), (callback_peak, callback_gain) = (
            pool.apply(measure_memory, (CASES[name], stage, use_callback)) for use_callback in (False, True)
        )
    sizes = (f"{size:,.0f}" for size in (peak, callback_peak, gained, callback_gain))
    return name, stage, *sizes, f"{callback_peak / peak:.2f}", f"{callback_gain / gained:.2f}"


def warm_up():
    """Load the modules that the callback imports on first use, whose memory is independent of the data."""
    torch.set_num_threads(1)  # threads do not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    measure_memory((make_tiny_case, "segmentation"), "validate", True)


def main(name_filter=""):
    warm_up()
    headings = ["Outputs", "Run", "Peak MB", "With callback", "Gained MB", "With callback", "Peak ratio", "Gain ratio"]
    print_table(
        headings, (measure_case(name, stage) for name in CASES if name_filter in name for stage in ("fit", "validate"))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
