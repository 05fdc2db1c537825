"""Fit each case with the callback, compare with the loop, and print the table."""

import argparse
import contextlib
import importlib
import importlib.metadata
import itertools
import logging
import os
import statistics
import sys
import tempfile
import traceback

import lightning as L

from benchmarks.libraries.reference import compute_reference_scores
from benchmarks.timing import print_table
from lightning_mcdu import MCDropoutUncertaintyCallback

LIBRARIES = {  # by the name on PyPI
    "torchgeo": "with_torchgeo",
    "monai": "with_monai",
    "torch-geometric": "with_pyg",
    "chemprop": "with_chemprop",
    "segmentation-models-pytorch": "with_smp",
    "pytorch-tabular": "with_tabular",
    "transformers": "with_transformers",
}
HEADINGS = ["Library", "Module", "Accuracy or RMSE", "nll", "BALD or variance", "The same, of a pool", "Agrees"]
LOOPS = 15  # their standard deviation sets the tolerance


def fit_case(make_case, with_pool):
    L.seed_everything(0, verbose=False)
    case = make_case()
    callback = MCDropoutUncertaintyCallback(pool=case.pool) if with_pool else MCDropoutUncertaintyCallback()
    with contextlib.redirect_stdout(sys.stderr):
        module, batches = case.fit([callback])
    return case, module, batches, callback.results


def is_within_tolerance(value, loops):
    """Return whether ``value`` is within four standard deviations of ``loops``, plus 2% for their sampling error."""
    mean = statistics.mean(loops)
    return abs(value - mean) <= 4 * statistics.stdev(loops) + 0.02 * abs(mean)


def compare_with_reference(make_case):
    """Return the cells of one row. Each has the callback's score, then the mean score of the loops."""
    case, module, batches, results = fit_case(make_case, with_pool=False)
    val = results["val"]
    loops = [compute_reference_scores(case, module, batches, val.info.num_passes) for _ in range(LOOPS)]
    names = ("rmse", None, "epistemic_variance") if "rmse" in loops[0] else ("accuracy", "nll", "bald")
    actual, sizes = {name: val.summary[name] for name in names if name}, {len(val.index)}
    if case.pool is not None:  # the same seed gives the same weights, so the same loops serve
        pool = fit_case(make_case, with_pool=True)[-1]["pool"]
        actual["pool"] = pool.summary[names[-1]]
        sizes.add(len(pool.index))
    expected = {name: [loop[name] for loop in loops] for name in actual}
    mismatches = [name for name in actual if not is_within_tolerance(actual[name], expected[name])]
    if sizes != {loops[0]["num_samples"]}:
        mismatches.append("num_samples")
    cells = {name: f"{actual[name]:.3g} / {statistics.mean(expected[name]):.3g}" for name in actual}
    return [
        *(cells.get(name, "") for name in (*names, "pool")),
        f"no: {', '.join(mismatches)}" if mismatches else "yes",
    ]


def measure_library(library, only):
    try:
        title = f"{library} {importlib.metadata.version(library)}"
        cases = importlib.import_module(f"benchmarks.libraries.{LIBRARIES[library]}").CASES
    except ModuleNotFoundError as error:
        yield [library, *[""] * 5, f"{error.name} is not installed"]
        return
    except Exception as error:
        traceback.print_exc()
        yield [library, *[""] * 5, f"no: {type(error).__name__} on import"]
        return
    for name, make_case in cases.items():
        if only.lower() in name.lower():
            try:
                yield [title, name, *compare_with_reference(make_case)]
            except Exception as error:
                traceback.print_exc()
                yield [title, name, *[""] * 4, f"no: {type(error).__name__}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=f"of {', '.join(LIBRARIES)}; default: all")
    parser.add_argument("--only", default="", metavar="TEXT", help="the modules with this in their name")
    arguments = parser.parse_args()
    if unknown := set(arguments.libraries) - set(LIBRARIES):
        parser.error(f"unknown libraries: {', '.join(sorted(unknown))}")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)
    original_directory = os.getcwd()
    all_rows = (row for library in arguments.libraries or LIBRARIES for row in measure_library(library, arguments.only))
    printed, rows = itertools.tee(all_rows)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # for the exports, and the files that the libraries write
        print_table(HEADINGS, printed)
        os.chdir(original_directory)
    return any(row[-1].startswith("no:") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
