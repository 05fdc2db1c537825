"""The labelling loop from the annotator's side. Each call of `open_project` simulates a new process."""

import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import (
    ActivePool,
    LabellingProject,
    MCDropoutError,
    MCDropoutUncertaintyCallback,
    estimate_uncertainty,
    load_result,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLASSES = ["cat", "Dog", "sea bird"]
IDS = [f"img {number}.png" for number in range(12)]
INPUTS = torch.eye(3).repeat(4, 1) + torch.arange(12)[:, None] / 100  # sample i is of class i % 3


@pytest.fixture
def open_project(tmp_path):
    def open_project(rows=range(12), ids=IDS, classes=CLASSES):
        return LabellingProject(tmp_path / "project", INPUTS[list(rows)], [ids[row] for row in rows], classes)

    return open_project


def make_result(project, picks, weight=None):
    """Return a real result for the pool, with these ``picks``. The model is correct unless ``weight`` is given."""
    model = nn.Sequential(nn.Dropout(0.01), nn.Linear(3, 3, bias=False))
    model[1].weight.data = 9 * (torch.eye(3) if weight is None else weight)
    result = estimate_uncertainty(model, project.unlabelled, 5, acquisition="random")
    return replace(result, picks=torch.tensor(picks))


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_sheet(path, labels, output_path=None, transform_id=str):
    rows = [
        row | {"id": transform_id(row["id"]), "label": label}
        for row, label in zip(read_rows(path), labels, strict=True)
    ]
    with open(output_path or path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return output_path or path


def get_labels(project):
    pairs = zip(project.labelled.indices, project.labelled, strict=True)
    return {project.ids[index]: project.class_names[sample[-1]] for index, sample in pairs}


def read_log(project):
    return (project.folder / "labels.jsonl").read_bytes()


def test_a_sheet_round_trip_labels_the_picks(open_project):
    project = open_project()
    sheet = project.write_sheet(make_result(project, [4, 0, 2, 7]))
    cells = [(row["id"], row["label"], row["suggestion"]) for row in read_rows(sheet)]
    assert cells == [(IDS[number], "", CLASSES[number % 3]) for number in (4, 0, 2, 7)]
    assert open_project().read_sheet(fill_sheet(sheet, [" DOG ", "Skip", "Sea  Bird", ""])) == 3

    project = open_project()
    assert get_labels(project) == {IDS[4]: "Dog", IDS[2]: "sea bird"}
    assert project.unlabelled.indices == [1, 3, *range(5, 12)]
    assert project.unlabelled[0].equal(INPUTS[1])
    inputs, targets = next(iter(DataLoader(project.labelled, 2)))
    assert (inputs.equal(INPUTS[[4, 2]]), targets.tolist()) == (True, [1, 2])
    before = read_log(project)
    assert (project.read_sheet(sheet), read_log(project)) == (0, before)


@pytest.mark.parametrize(
    ("sample", "expected"), [("text", ("text", 1)), (("a", "b"), ("a", "b", 1)), ({"x": 3}, {"x": 3, "label": 1})]
)
def test_the_class_index_is_appended_to_the_sample(tmp_path, sample, expected):
    project = LabellingProject(tmp_path, ["augmented"], torch.tensor([7]), {1: "b", 0: "a"}, scoring_dataset=[sample])
    assert project.unlabelled[0] == sample
    project = LabellingProject(tmp_path, [sample], [7], ["a", "b"])
    project.label({7: "b"})
    assert project.labelled[0] == expected


def test_labels_and_saved_results_follow_ids_when_files_change(open_project, tmp_path):
    project = open_project(range(8))
    project.label({IDS[0]: "cat", IDS[1]: "dog"})
    saved = make_result(project, [5, 6, 7, 2]).save(tmp_path / "result")
    project.label({IDS[2]: "skip"})

    project = open_project([11, 7, 5, 2, 1])
    sheet = project.write_sheet(load_result(saved))
    assert [(row["id"], row["suggestion"]) for row in read_rows(sheet)] == [(IDS[5], "sea bird"), (IDS[7], "Dog")]
    project = open_project([7, 1])
    project.read_sheet(fill_sheet(sheet, ["cat", "dog"]))
    assert get_labels(project) == {IDS[1]: "Dog", IDS[7]: "Dog"}
    assert project.status().absent == 3

    project = open_project(classes=["fox", "DOG", "cat"])
    assert get_labels(project) == {IDS[0]: "cat", IDS[1]: "DOG", IDS[5]: "cat", IDS[7]: "DOG"}
    with pytest.raises(MCDropoutError, match="'cat', which is not in `class_names`"):
        open_project(classes=["fox", "dog"])


def test_incompatible_results_are_rejected_or_give_no_suggestions(open_project):
    project = open_project()
    with pytest.raises(MCDropoutError, match="other data"):
        project.write_sheet(make_result(ActivePool(INPUTS.flip(0)), [1]))
    result = make_result(project, [1])
    with pytest.warns(UserWarning, match="no suggestions"):
        sheet = project.write_sheet(replace(result, info=replace(result.info, class_names=("dog", "cat", "x"))))
    assert read_rows(sheet)[0]["suggestion"] == ""
    project.label({IDS[1]: "cat"})
    with pytest.raises(MCDropoutError, match="no pick that still needs a label"):
        project.write_sheet(result)
    with pytest.raises(MCDropoutError, match="needs the labels themselves"):
        project.label(result)


def test_rerun_neither_overwrites_a_sheet_nor_starts_a_round(open_project):
    project = open_project()
    first = fill_sheet(project.write_sheet(make_result(project, [0, 1])), ["cat", ""])
    half_filled = first.read_bytes()
    assert open_project().write_sheet(make_result(project, [0, 1])) == first
    assert open_project().write_sheet(make_result(project, [2, 3])).name == "round-001-v1.csv"
    assert first.read_bytes() == half_filled
    assert [(item.number, item.waiting, item.changed) for item in project.status().rounds] == [(1, 4, None)]


def test_status_counts_labels_by_round_and_changed_predictions(open_project):
    project = open_project(range(9))
    project.read_sheet(fill_sheet(project.write_sheet(make_result(project, [0, 1, 2])), ["cat", "cat", "skip"]))
    project = open_project(range(11, -1, -1))
    no_bird_weight = torch.diag(torch.tensor([1.0, 1, -1]))
    project.read_sheet(fill_sheet(project.write_sheet(make_result(project, [0, 1], no_bird_weight)), ["sea bird", ""]))
    project.label({IDS[1]: "dog"})
    status = open_project().status()
    assert [list(item.labels.values()) for item in status.rounds] == [[1, 1, 0, 1], [0, 0, 1, 0]]
    assert [item.changed for item in status.rounds] == [None, 2 / 6]  # of samples 3 to 8
    lines = [line.split() for line in str(status).splitlines()]
    assert " ".join(lines[0]) == "3 labelled, 1 skipped, 8 unlabelled"
    assert ["Dog", "1", "0", "1"] in lines
    assert lines[-1] == ["predictions", "changed", "-", "33.3%"]


def test_corrections_keep_the_earlier_value_and_old_sheets_do_not_undo_them(open_project, tmp_path):
    project = open_project()
    sheet = fill_sheet(project.write_sheet(make_result(project, [0])), ["cat"])
    confirmed, corrected = tmp_path / "confirmed.csv", tmp_path / "corrected.csv"
    confirmed.write_text(f"id,label\n{IDS[0]},cat\n{IDS[1]},dog")
    corrected.write_text(f"id,label\n{IDS[0]},dog")
    assert [project.read_sheet(path) for path in (sheet, confirmed, corrected, sheet, confirmed)] == [1, 1, 1, 0, 0]
    for old in (sheet, confirmed):
        with pytest.warns(UserWarning, match="corrected since.*row 2"):
            project.read_sheet(shutil.copy(old, tmp_path / "copy.csv"))
    assert get_labels(open_project())[IDS[0]] == "Dog"
    entries = map(json.loads, read_log(project).splitlines())
    assert [entry["label"] for entry in entries if entry.get("id") == IDS[0]] == ["cat", "cat", "Dog"]

    for label in ("skip", "cat", "Dog"):  # editing a cell counts, even back to what it was
        project.read_sheet(fill_sheet(sheet, [label]))
        assert get_labels(project).get(IDS[0], "skip") == label
    project.label({IDS[0]: "cat"})
    assert (project.read_sheet(sheet), project.read_sheet(corrected), get_labels(project)[IDS[0]]) == (0, 0, "cat")


@pytest.mark.parametrize(
    "text",
    [
        "id;label\r\nimg 0.png;cat\r\nimg 1.png;dog\r\n",
        'sep=;\nRound 1, to label;;\n\n;"Label";note; ID \n;cat;"a\nb";img 0.png\n;;;\n;DOG;;img 1.png \n2 rows',
        "\ufefflabel\tid\rcat\timg 0.png\rlabel\tid\rdog\timg 1.png\rCat\timg 0.png",
        'id, label, note\n"img 0.png", "cat"\nimg 1.png, dog, gr\udcfcn\nimg 2.png',
    ],
    ids=["semicolons", "title and other columns", "pasted together", "typed"],
)
def test_csv_dialects_give_the_same_labels(open_project, tmp_path, text):
    (tmp_path / "sheet.csv").write_bytes(text.encode(errors="surrogateescape"))
    project = open_project()
    project.read_sheet(tmp_path / "sheet.csv")
    assert get_labels(project) == {IDS[0]: "cat", IDS[1]: "Dog"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("img 1.png,fox", "row 5: 'fox' is not a class"),
        ("img 1.png,1", "row 5: '1' is not a class"),
        ("img 99.png,cat", "row 5: 'img 99.png' is not the id"),
        (",cat", "row 5: '' is not the id"),
        ("img 0.png,dog", "row 5: 'img 0.png' is 'Dog', but 'cat' in row 3"),
        ('img 1.png,dog,"note\nimg 2.png,dog', "Row 5 is not valid CSV"),
        ("img 1.png,d\udcf6g", "CSV UTF-8"),
    ],
)
def test_an_invalid_row_is_reported_and_no_label_is_imported(open_project, tmp_path, rows, message):
    project = open_project()
    project.label({IDS[5]: "cat"})
    before = read_log(project)
    (tmp_path / "bad.csv").write_bytes(f"Title\nid,label\nimg 0.png,cat\n\n{rows}".encode(errors="surrogateescape"))
    with pytest.raises(MCDropoutError, match=message):
        project.read_sheet(tmp_path / "bad.csv")
    assert (read_log(project), get_labels(project)) == (before, {IDS[5]: "cat"})


@pytest.mark.parametrize(
    "content",
    [b"", b"id,class\nimg 0.png,cat", b"id,label,label\nimg 0.png,,cat", b"PK\3\4\0label", b"label" * 50_000],
    ids=["empty", "renamed", "twice", "workbook", "one long line"],
)
def test_a_file_without_id_and_label_columns_is_rejected(open_project, tmp_path, content):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(MCDropoutError, match="`label`"):
        open_project().read_sheet(tmp_path / "bad.csv")


def test_ids_reformatted_by_a_spreadsheet_are_matched(open_project):
    saved_as = {"007": "7", "7": "7", "1e5": "1.00E+05", "12345678901234567891": "1,23457E+19", "1000": "1.000"}
    saved_as |= {"2024-03-01": "01/03/2024", "SEPT2": "02-Sep", "true": "TRUE", "=1+1": "'=1+1", "-5": "-5"}
    saved_as |= {"é\n;@.png": "\ufffd\\n;'@.png", "\udce9.png": "\\udce9.png"}
    ids = list(saved_as)
    project = open_project(ids=ids, classes=["=a", "01", "2"])
    sheet = project.write_sheet(make_result(project, range(12)))
    assert [cell for row in read_rows(sheet) for cell in row.values() if cell.startswith(tuple("=+-@"))] == []
    cells = iter(saved_as.values())
    project.read_sheet(fill_sheet(sheet, ["'=A", "1", "2.0"] * 4, transform_id=lambda _: next(cells)))
    expected = {item: project.class_names[number % 3] for number, item in enumerate(ids)}
    assert get_labels(open_project(ids=ids, classes=project.class_names)) == expected


def test_an_edited_id_overrides_the_key(open_project, tmp_path):
    project = open_project(ids=range(12))
    sheet = project.write_sheet(make_result(project, [3]))
    with pytest.raises(MCDropoutError, match="row 2: '33' is not the id"):
        project.read_sheet(fill_sheet(sheet, ["cat"], tmp_path / "typo.csv", lambda _: "33"))
    project.read_sheet(fill_sheet(sheet, ["cat"], transform_id=lambda _: "4"))
    assert get_labels(project) == {"4": "cat"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_names": ["a", "A"]}, "'A' cannot be distinguished from the class 'a'"),
        ({"class_names": ["a", "Skip"]}, "skips a sample"),
        ({"class_names": ["a", " "]}, "an empty cell"),
        ({"class_names": {"a", "b"}}, "must be a sequence"),
        ({"class_names": ["a"]}, "at least two"),
        ({"ids": IDS[:3]}, "each of the 12 samples"),
        ({"ids": ["1", *range(1, 12)]}, "2 samples have the id '1'"),
        ({"folder": "memory://labels"}, "not a URL"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, settings, message):
    with pytest.raises((MCDropoutError, TypeError), match=message):
        LabellingProject(**{"folder": tmp_path, "dataset": INPUTS, "ids": IDS, "class_names": CLASSES} | settings)


def test_concurrent_writes_lose_no_label(open_project):
    projects = [open_project() for _ in IDS]
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda project, item: project.label({item: "cat"}), projects, IDS))
    assert get_labels(open_project()) == dict.fromkeys(IDS, "cat")


def test_persistent_workers_see_a_correction(open_project):
    project = open_project()
    project.label({IDS[0]: "cat"})
    loader = DataLoader(project.labelled, num_workers=1, persistent_workers=True)
    assert [int(target) for _, target in loader] == [0]
    project.label({IDS[0]: "dog"})
    assert [int(target) for _, target in loader] == [1]


def test_a_failed_write_leaves_the_labels_unchanged(open_project, monkeypatch):
    project = open_project()
    project.label({IDS[0]: "cat"})
    before = read_log(project)

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        project.label({IDS[1]: "dog"})
    assert (read_log(project), get_labels(project)) == (before, {IDS[0]: "cat"})
    assert not list(project.folder.glob(".partial*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 3}', "Upgrade"),
        ('{"format_version": 1}\n{"kind": "la', "Line 2 .* damaged"),
        ("", "Line 1"),
    ],
)
def test_a_newer_or_corrupt_label_file_is_not_modified(open_project, content, message):
    project = open_project()
    (project.folder / "labels.jsonl").write_text(content)
    with pytest.raises(MCDropoutError, match=message):
        project.label({IDS[0]: "cat"})
    assert read_log(project) == content.encode()


def test_a_label_file_of_version_1_loads_completely(open_project, tmp_path):
    shutil.copytree(FIXTURES / "labels_v1", tmp_path / "project")
    project = open_project()
    assert get_labels(project) == {IDS[9]: "cat", IDS[0]: "cat", IDS[1]: "Dog", IDS[5]: "sea bird"}
    assert [(item.number, item.changed) for item in project.status().rounds] == [(0, None), (1, None), (2, 0.375)]
    assert (project.status().skipped, project.read_sheet(project.folder / "round-001.csv")) == (1, 0)


def test_label_studio_tasks_name_the_file_and_the_suggestion(open_project):
    project = open_project()
    tasks = project.write_sheet(make_result(project, [1, 2, 3, 4, 5]), format="label_studio")
    exported = json.loads((FIXTURES / "label_studio" / "export.json").read_text())
    for actual, expected in zip(json.loads(tasks.read_text()), exported, strict=True):
        assert actual["data"] == expected["data"]
        assert actual["predictions"][0]["result"] == expected["predictions"][0]["result"]
    assert exported[0]["data"]["image"] == "/data/local-files/?d=img%201.png"
    assert tasks.with_suffix(".xml").read_text() == (FIXTURES / "label_studio" / "config.xml").read_text()
    assert project.read_sheet(tasks) == 0  # suggestions are not labels


@pytest.mark.parametrize("name", ["export.json", "export-min.json", "export.csv"])
def test_label_studio_export_formats_give_the_same_labels(open_project, name):
    """Of five tasks, one was labelled twice alike, one skipped by its label, one cancelled and one never opened."""
    project = open_project()
    project.read_sheet(FIXTURES / "label_studio" / name)
    assert get_labels(project) == {IDS[1]: "Dog", IDS[2]: "cat"}
    assert project.unlabelled.indices == [0, *range(4, 12)]


def test_conflicting_annotations_need_a_ground_truth(open_project, tmp_path):
    tasks, path = json.loads((FIXTURES / "label_studio" / "export.json").read_text())[:1], tmp_path / "export.json"
    tasks[0]["annotations"][1]["result"][0]["value"]["choices"] = ["cat"]
    path.write_text(json.dumps(tasks))
    project = open_project()
    with pytest.raises(MCDropoutError, match=r"task 101: 'img 1\.png' is 'cat', but 'Dog'"):
        project.read_sheet(path)
    tasks[0]["annotations"][1]["ground_truth"] = True
    path.write_text(json.dumps(tasks))
    project.read_sheet(path)
    assert get_labels(project) == {IDS[1]: "cat"}
    path.write_text('[{"id": 3, "annotation_id": 1, "label": "cat"}]')
    with pytest.raises(MCDropoutError, match="Task 3 is not as Label Studio exports"):
        project.read_sheet(path)


def test_the_callback_scores_a_project_and_checkpoints_do_not_roll_it_back(tmp_path):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 3))

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(epochs, checkpoint=None):
        callback = MCDropoutUncertaintyCallback(pool=project, num_picks=3)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
        trainer = L.Trainer(max_epochs=epochs, callbacks=[callback], default_root_dir=tmp_path, **quiet)
        trainer.fit(Module(), DataLoader(project.labelled, 4), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return callback.results["pool"]

    project = LabellingProject(tmp_path / "project", TensorDataset(INPUTS), IDS, CLASSES)
    project.label({IDS[0]: "cat", IDS[1]: "dog", IDS[2]: "skip"})
    result = train(1)
    assert [row["id"] for row in read_rows(project.write_sheet(result))] == [IDS[index] for index in result.picks]
    project.label({IDS[1]: "skip"})
    assert train(2, tmp_path / "last.ckpt").index.tolist() == list(range(3, 12))
    assert get_labels(project) == {IDS[0]: "cat"}
