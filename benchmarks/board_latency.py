"""The latency of the TensorBoard tab: ``python -m benchmarks.board_latency [samples [validations]]``.

The default is a million samples and 500 validations, once with integer ids and once with file names as ids. Three real
exports are written, and the others are hard links to them, so the files are always in the page cache. Each request goes
to a plugin that has served only what a user must do before it. The times exclude HTTP and the browser.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from benchmarks.timing import measure_seconds, print_table
from lightning_mcdu import MCDropoutUncertainty
from lightning_mcdu.board.plugin import UncertaintyPlugin

DISTINCT_EXPORT_COUNT = 3
OPENING = [("sets", {}), ("validations", {}), ("overview", {}), ("samples", {})]
BASELINE = {"baseline": "epoch=0-step=0", "list": "rose"}
ACTIONS = {
    "Turn to page 1,000": [("samples", {"page": 999})],
    "Sort by another score": [("samples", {"sort": "margin"})],
    "Filter by class, outcome and box": [("samples", {"target": 1, "outcome": "wrong", "box": "0.2,1,0.1,1"})],
    "Search the ids": [("samples", {"id": "123"})],
    "List the suspected labels": [("samples", {"list": "suspects"})],
    "Open a sample's history": [("sample", {"index": 7})],
    "Compare two validations": [("overview", BASELINE), ("samples", BASELINE)],
}
START_SCRIPT = """
import time
import tensorboard.default
start = time.perf_counter()
from lightning_mcdu.board.plugin import UncertaintyPlugin
UncertaintyPlugin(None).get_plugin_apps()
print(time.perf_counter() - start)
"""


def write_exports(directory, sample_count, validation_count):
    """Write the datasets "integer" and "text", which differ only in their ids."""
    torch.manual_seed(0)
    target = torch.randint(3, (sample_count,))
    names = tuple(f"images/validation/{index:07}.png" for index in range(sample_count))
    for step in range(DISTINCT_EXPORT_COUNT):
        metric = MCDropoutUncertainty(head="logits")
        metric.update(torch.randn(2, sample_count, 3), target)
        result = metric.result()
        result.save(directory / f"integer/epoch=0-step={step}")
        replace(result, id=names).save(directory / f"text/epoch=0-step={step}")
    for dataset in directory.iterdir():
        for step in range(DISTINCT_EXPORT_COUNT, validation_count):
            original = dataset / f"epoch=0-step={step % DISTINCT_EXPORT_COUNT}"
            shutil.copytree(original, dataset / f"epoch=0-step={step}", copy_function=os.link)


def send_requests(applications, defaults, requests):
    for route, parameters in requests:
        response = Client(applications[f"/{route}"]).get(query_string=defaults | parameters)
        assert response.status_code == 200, response.text


def measure_action(directory, defaults, preceding_requests, requests):
    applications = UncertaintyPlugin(TBContext(logdir=str(directory))).get_plugin_apps()
    send_requests(applications, defaults, preceding_requests)
    return measure_seconds(partial(send_requests, applications, defaults, requests))


def main(sample_count=1_000_000, validation_count=500):
    start_seconds = float(subprocess.check_output([sys.executable, "-c", START_SCRIPT], stderr=subprocess.DEVNULL))
    print(f"The plugin adds {1000 * start_seconds:.0f} ms to TensorBoard's start.")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_exports(directory, sample_count, validation_count)
        defaults = {"validation": f"epoch=0-step={validation_count - 1}", "list": "queue"}
        cases = {"Open the tab": ([], OPENING)} | {title: (OPENING, requests) for title, requests in ACTIONS.items()}
        rows = []
        for title, case in cases.items():
            times = [measure_action(directory, defaults | {"set": key}, *case) for key in ("integer", "text")]
            rows.append([title, *(f"{1000 * seconds:.0f}" for seconds in times)])
        print_table(["Action", "Integer ids, ms", "Text ids, ms"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
