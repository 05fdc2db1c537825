"""Read the state that earlier versions of the metric saved in a checkpoint, with ``persistent(True)``."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_mcdu.functional.diagnostics import CALIBRATION_BINS, RANK_BINS
from lightning_mcdu.functional.ranking import find_first_occurrences
from lightning_mcdu.metric.state import SAMPLE_DTYPE, State, concat_on_cpu, pack_bytes, pack_layout, pack_rows
from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.crosstab import FIXED_POINT_SCALE, get_tally_layout

_SCORES = "confidence margin predictive_entropy expected_entropy bald top_variance flip_rate nll brier"
# The integer and the float columns of a row, after the two halves of its index and its number of passes.
_SINGLE_LABEL = "pred target num_labelled", _SCORES
_ELEMENTWISE = "num_correct num_labelled", f"{_SCORES} entropy_correct entropy_incorrect"
_REGRESSION = (
    "num_elements num_labelled coverage_50 coverage_80 coverage_95",
    "epistemic_variance aleatoric_variance predictive_variance pred target squared_error",
)
_COLUMNS = {"auto": _SINGLE_LABEL, "multiclass": _SINGLE_LABEL, "binary": _SINGLE_LABEL, "regression": _REGRESSION}


def migrate_v1_state(task: Task, rows: list[Tensor], tallies: list[Tensor], num_outputs: int) -> State:
    """Return the current state for the same samples. Their ``target_prob`` was not stored, and is NaN."""
    if not sum(map(len, rows)):
        return State()
    integers, floats = map(str.split, _COLUMNS.get(task.name, _ELEMENTWISE))
    table = concat_on_cpu(rows).view(-1, 3 + len(integers) + len(floats))
    index = table[:, :2].flatten().clone().view(torch.int64)
    columns = dict(zip(integers + floats, table[:, 3:].T.contiguous(), strict=True))
    columns |= {name: columns[name].view(torch.float32) for name in floats}
    columns["log_target_prob"] = torch.full_like(columns[floats[0]], torch.nan)
    if "pred" in integers:
        columns["num_correct"] = (columns["pred"] == columns["target"]) * columns["num_labelled"]

    metadata = np.zeros(len(table), SAMPLE_DTYPE)
    metadata["passes"] = table[:, 2].numpy()
    metadata["has_index"] = index.numpy() >= 0
    metadata["index"] = index.numpy() if metadata["has_index"].all() else np.arange(len(table))
    state = State(layout=[pack_layout(task, num_outputs)], rows=[pack_rows(task, columns)])
    if sum(map(len, tallies)):
        first_rows = find_first_occurrences(torch.from_numpy(metadata["index"].copy())).numpy()
        metadata["in_tally"][first_rows] = True
        state.tallies = [torch.tensor([len(first_rows)]), _migrate_tally(concat_on_cpu(tallies), num_outputs)[None]]
    state.samples = [pack_bytes(metadata.tobytes())]
    return state


def extend_tallies(state: State, default_task: Task) -> State:
    """Append the tables that the tallies of version 0.2 lack: an empty ``by_pred``, and the flag ``without_pred``."""
    task, num_outputs = state.read_layout(default_task)
    if not task.has_tally:
        return state
    length = sum(get_tally_layout(num_outputs).values())
    tallies = list(state.tallies)
    for index in range(1, len(tallies), 2):
        if num_missing := length - tallies[index].shape[1]:
            tallies[index] = torch.nn.functional.pad(tallies[index], (0, num_missing))
            tallies[index][:, -1] = 1
    return replace(state, tallies=tallies)


def _migrate_tally(tallies: Tensor, num_outputs: int) -> Tensor:
    """Convert each table of (count, correct, sums) to pairs for correct and wrong elements. The bins are unchanged."""
    shapes = (RANK_BINS, 2), (RANK_BINS, 2), (CALIBRATION_BINS, 3), (num_outputs, 4)
    lengths = [rows * columns for rows, columns in shapes]
    parts = tallies.view(-1, sum(lengths)).sum(0).split(lengths)
    by_entropy, by_confidence, reliability, by_class = map(Tensor.view, parts, shapes, strict=True)
    counts = {"by_entropy": by_entropy, "by_confidence": by_confidence}
    for name, (count, correct) in {"by_calibration_bin": reliability.T[::2], "by_class": by_class.T[:2]}.items():
        counts[name] = torch.stack([correct, count - correct], 1)
    sums = {"confidence": reliability[:, 1], "entropy": by_class[:, 2], "bald": by_class[:, 3]}
    tables = {name: pairs // FIXED_POINT_SCALE for name, pairs in counts.items()}
    tables |= {name: torch.stack([values, 0 * values], 1) for name, values in sums.items()}
    tables["without_pred"] = tallies.new_ones(2)
    zeros = {name: tallies.new_zeros(length) for name, length in get_tally_layout(num_outputs).items()}
    return torch.cat([table.flatten() for table in (zeros | tables).values()])
