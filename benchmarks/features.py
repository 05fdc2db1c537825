"""Time and memory of each feature, small and large: ``python -m benchmarks.features``. Linux only."""

import logging
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import make_mlp
from benchmarks.timing import measure_best_times, measure_seconds, print_table
from lightning_mcdu import (
    MCDropoutUncertainty,
    MCDropoutUncertaintyCallback,
    estimate_uncertainty,
    fit_temperature,
    load_history,
    load_result,
    sample_passes,
)
from lightning_mcdu.reporting.dashboards import DASHBOARDS, render_images

RULES = (
    "coverage",
    "bald",
    "power_bald",
    "margin_bald",
    "entropy",
    "margin",
    "variation_ratio",
    "random",
    "batch_bald",
    "epig",
)


def make_dataset(count):
    return TensorDataset(torch.randn(count, 20), torch.randint(10, (count,)))


def draw_labels(model, inputs):
    """Return a dataset whose labels follow the model's logits, so that a best temperature exists."""
    return TensorDataset(inputs, torch.distributions.Categorical(logits=5 * model.eval()(inputs)).sample())


def read_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_scaling(count, passes):
    """Measure one job. Call this in a new process, so that the peak memory is the job's."""
    model, data = make_mlp(20, 64, 10), make_dataset(count)
    estimate_uncertainty(model, make_dataset(8))
    before, results = read_peak_megabytes(), []
    time = measure_seconds(lambda: results.append(estimate_uncertainty(model, data, passes, progress=False)))
    result_bytes = sum(column.nbytes for column in (*results[0].columns.values(), results[0].id))
    return f"{count:,}", passes, f"{time:.2f}", f"{read_peak_megabytes() - before:.0f}", f"{result_bytes / count:.0f}"


def measure_milliseconds(jobs):
    return [f"{time * 1e3:,.1f}" for time in measure_best_times(jobs, 2).values()]


def time_publishing(count):
    result = estimate_uncertainty(make_mlp(20, 64, 10), make_dataset(count), progress=False)
    with tempfile.TemporaryDirectory() as directory:
        board, report = DASHBOARDS["TensorBoardLogger"](TensorBoardLogger(directory), ""), result.report()
        saved = result.save(f"{directory}/export")
        jobs = {
            "report": result.report,
            "tensorboard": lambda: board.write("val", result, report, 0),
            "export": lambda: result.save(tempfile.mkdtemp(dir=directory) + "/export"),
            "load": lambda: load_result(saved),
            "pictures": lambda: board.write_pictures("val", render_images(result), 0),
        }
        return f"{count:,}", *measure_milliseconds(jobs)


class Module(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def validation_step(self, batch):
        self.loss(self.net(batch[0]), batch[1])


def time_task(task, model, loss, sample, target, counts):
    """Time one task. The callback's time is what it adds to ``validate``, including the export."""

    def time_jobs(count):
        inputs, labels, size = torch.randn(count, *sample), torch.randint(2, (count, *target)), max(2, counts[0] // 2)
        loader = DataLoader(TensorDataset(inputs, labels), size)
        batches = list(loader)
        passes = sample_passes(model, batches[0][0])

        def run_metric():
            scores = MCDropoutUncertainty(task, "logits")
            for _ in batches:
                scores.update(passes, batches[0][1])
            scores.result()

        with tempfile.TemporaryDirectory() as directory:
            module, quiet_options = Module(model, loss), {"logger": False, "enable_progress_bar": False}
            plain_trainer, callback_trainer = (
                L.Trainer(accelerator="cpu", callbacks=callbacks, **quiet_options)
                for callbacks in ([], [MCDropoutUncertaintyCallback(export_dir=directory)])
            )
            jobs = {
                "estimate": lambda: estimate_uncertainty(model, loader, task=task, progress=False),
                "sample": lambda: [sample_passes(model, x) for x, _ in batches],
                "metric": run_metric,
                "watched": lambda: callback_trainer.validate(module, loader, verbose=False),
                "plain": lambda: plain_trainer.validate(module, loader, verbose=False),
            }
            *others, with_callback, without_callback = measure_best_times(jobs, 2).values()
        return *others, with_callback - without_callback

    cells = (f"{small * 1e3:,.0f} / {large * 1e3:,.0f}" for small, large in zip(*map(time_jobs, counts), strict=True))
    return f"`{task}`", " / ".join(f"{n:,}" for n in counts), *cells


def time_options():
    model, sets = make_mlp(20, 64, 10), {count: make_dataset(count) for count in (500, 50_000)}
    options = [{}, {"keep_predictions": True}, {"add_dropout": 0.2}, {"masks": "shared"}, {"masks": "native"}]
    for keywords in options:
        job = partial(estimate_uncertainty, model, progress=False, **keywords)
        name = "".join(f"`{key}={value!r}`" for key, value in keywords.items()) or "Defaults"
        yield name, *measure_milliseconds({count: partial(job, data) for count, data in sets.items()})
    job = partial(fit_temperature, model, progress=False)
    jobs = {count: partial(job, draw_labels(model, data.tensors[0])) for count, data in sets.items()}
    yield "`fit_temperature`", *measure_milliseconds(jobs)
    inputs = (data.tensors[0] for data in sets.values())
    results = [estimate_uncertainty(model, TensorDataset(x, model.eval()(x).argmax(1)), progress=False) for x in inputs]
    yield "`threshold`", *measure_milliseconds({len(result): partial(result.threshold, 0.1) for result in results})
    with tempfile.TemporaryDirectory() as directory:
        for result, step in product(results, range(20)):
            stamped = replace(result, info=replace(result.info, epoch=step, step=step))
            stamped.save(f"{directory}/{len(result)}/epoch={step}-step={step}")
        jobs = {count: lambda count=count: load_history(f"{directory}/{count}").suspects() for count in sets}
        yield "`suspects` of 20 validations", *measure_milliseconds(jobs)


def time_rule(rule):
    model, validation = make_mlp(20, 64, 10), torch.randn(500, 20)

    def make_job(pool):
        return lambda: estimate_uncertainty(model, pool, acquisition=rule, validation=validation, progress=False)

    return f"`{rule}`", *measure_milliseconds({count: make_job(torch.randn(count, 20)) for count in (500, 50_000)})


def time_import():
    code = "import time; a = time.time(); import lightning; b = time.time(); import lightning_mcdu"
    runs = [subprocess.check_output([sys.executable, "-c", f"{code}; print(b - a, time.time() - b)"]) for _ in range(3)]
    return [f"{min(map(float, times)):.2f}" for times in zip(*(run.split() for run in runs), strict=True)]


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    sizes = [(100_000, 30), (1_000_000, 30), (100_000, 300)]
    rows = []
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(measure_scaling, *size).result())
    print_table(["Samples", "Passes", "Seconds", "Peak MB", "Bytes kept a sample"], rows)
    headings = ["Samples", "Report", "TensorBoard", "Export", "`load_result`", "Pictures"]
    print_table(headings, map(time_publishing, (300, 100_000, 1_000_000)))
    pixels = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Dropout2d(), nn.Conv2d(16, 5, 1))
    tasks = [
        ("multiclass", make_mlp(20, 64, 10), cross_entropy, (20,), (), (500, 50_000)),
        ("binary", make_mlp(20, 64, 1), lambda z, y: bce(z[:, 0], y.float()), (20,), (), (500, 50_000)),
        ("multilabel", make_mlp(20, 64, 10), lambda z, y: bce(z, y.float()), (20,), (10,), (500, 50_000)),
        ("regression", make_mlp(20, 64, 1), lambda z, y: mse_loss(z[:, 0], y.float()), (20,), (), (500, 50_000)),
        ("tokens", make_mlp(20, 64, 10), lambda z, y: cross_entropy(z.transpose(1, 2), y), (50, 20), (50,), (10, 1000)),
        ("segmentation", pixels, cross_entropy, (3, 50, 50), (50, 50), (2, 200)),
    ]
    headings = ["Task", "Samples", "`estimate_uncertainty`", "`sample_passes`", "Metric", "Callback"]
    print_table(headings, (time_task(*task) for task in tasks))
    print_table(["Option", "500 samples", "50,000"], time_options())
    print_table(["Rule", "500 samples", "50,000"], map(time_rule, RULES))
    print_table(["`import lightning`, s", "Then `import lightning_mcdu`, s"], [time_import()])


if __name__ == "__main__":
    main()
