"""Projects, results and filled-in sheets for the labelling tests."""

import csv
import os
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from lightning_mcdu import LabellingProject, estimate_uncertainty

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLASS_NAMES = ["cat", "dog", "fox"]
IDS = ["a.png", "b.png", "c.png", "d.png"]


def open_project(ids=IDS, class_names=CLASS_NAMES, task="multiclass", directory="project"):
    """Open a project in the working directory. The input of sample i is one-hot at i % 3."""
    inputs = torch.eye(3)[torch.arange(len(ids)) % 3]
    return LabellingProject(directory, inputs, ids, None if task == "regression" else class_names, task=task)


def make_model(weight, bias=0.0):
    model = nn.Sequential(nn.Dropout(1e-9), nn.Linear(weight.shape[1], len(weight)))
    model[1].weight.data = weight
    model[1].bias.data.fill_(bias)
    return model


def score_pool(project, model=None, picks=None, **options):
    """Return a result that picks ``picks``, or the whole pool. The default model predicts class i % 3."""
    model = make_model(9 * torch.eye(3), -4) if model is None else model
    result = estimate_uncertainty(model, project.unlabelled, 2, acquisition="bald", num_picks=1000, **options)
    return replace(result, picks=result.index if picks is None else torch.tensor(picks))


def write_file(name, text, age_seconds=0):
    path = Path(name)
    path.write_text(text, encoding="utf-8")
    modified = time.time() - age_seconds
    os.utime(path, (modified, modified))
    return path


def read_records(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_copy(sheet, output_path, labels, ids=None):
    """Copy ``sheet`` with ``labels`` in its first rows and, if given, ``ids`` in their place."""
    records = read_records(sheet)
    for column, cells in (("label", labels), ("id", ids or ())):
        for record, cell in zip(records, cells, strict=False):
            record[column] = cell
    with open(output_path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return output_path


def get_targets(project):
    """Return the target of each labelled id, as built-in numbers."""
    pairs = zip(project.labelled.indices, project.labelled, strict=True)
    return {project.ids[index]: torch.as_tensor(sample[-1]).tolist() for index, sample in pairs}
