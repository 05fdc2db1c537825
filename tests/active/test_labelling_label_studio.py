"""Label Studio's tasks and exports. A server of version 1.23.2 wrote the files in ``label_studio_server``."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest
import torch
from labelling_helpers import FIXTURES, get_targets, make_model, open_project, score_pool, write_file

from lightning_mcdu import MCDropoutError

pytestmark = [pytest.mark.usefixtures("use_temporary_directory"), pytest.mark.filterwarnings("error::UserWarning")]


SERVER_FILES = FIXTURES / "label_studio_server"
SERVER_IDS = ["img0.png", "img8.png", "é 9.png", "img10.png"]
URL_PREFIX = "/data/local-files/?d=images/"
CAT, DOG, FOX = range(3)


def make_task(sample_id, time=None, annotator=1, **answers):
    """Return a task with one annotation. An integer ``time`` counts minutes from a fixed date."""
    if isinstance(time, int):
        time = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=time)
    results = [{"from_name": name, "value": {"choices": [choice]}} for name, choice in answers.items()]
    annotation = {"result": results, "completed_by": annotator, "updated_at": time and time.isoformat()}
    return {"data": {"sample_id": sample_id}, "annotations": [annotation]}


def read_export(*tasks, name="export.json", **options):
    return open_project().read_sheet(write_file(name, json.dumps(tasks)), **options)


@pytest.mark.parametrize("suffix", [".json", "-min.json", ".csv"])
@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("multilabel", "multilabel", [[0, 1, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1]]),
        ("regression", "regression", [None, 0, None, -2.375]),
        ("source", "multiclass", [DOG, None, CAT, None]),  # source storage made these tasks, which hold only a URL
    ],
)
def test_exports_of_a_real_server_are_read(name, task, expected, suffix):
    project = open_project(SERVER_IDS, task=task)
    project.read_sheet(SERVER_FILES / f"{name}{suffix}")
    assert list(map(get_targets(project).get, SERVER_IDS)) == expected
    assert project.status().skipped == (task == "regression")
    assert project.read_sheet(SERVER_FILES / f"{name}.json") == 0


def test_a_file_of_target_storage_is_read():
    project = open_project(SERVER_IDS)
    project.read_sheet(SERVER_FILES / "1")
    assert get_targets(project) == {"img10.png": FOX}


@pytest.mark.parametrize("names", [("1.json", "2.json", "3.json"), ("export.json",) * 3])
def test_an_annotation_that_is_changed_back_counts(names):
    for time, (name, label) in enumerate(zip(names, ["cat", "dog", "cat"], strict=True)):
        assert read_export(make_task("a.png", time, label=label), name=name) == 1
    with pytest.warns(UserWarning, match="corrected since"):
        assert read_export(make_task("a.png", 1, label="dog"), name="old.json") == 0
    assert get_targets(open_project()) == {"a.png": CAT}


def test_annotations_and_calls_are_ordered_by_their_time():
    open_project().label({"a.png": "dog"})
    with pytest.warns(UserWarning, match="corrected since"):
        assert read_export(make_task("a.png", 0, label="cat")) == 0
    assert read_export(make_task("a.png", datetime.now(UTC), label="cat")) == 1


def test_a_server_whose_clock_is_ahead_does_not_revert_a_correction():
    task = make_task("a.png", datetime.now(UTC) + timedelta(hours=1), label="cat")
    read_export(task)
    open_project().label({"a.png": "dog"})
    with pytest.warns(UserWarning, match="corrected since"):
        assert read_export(task, name="later.json") == 0


def test_the_latest_annotation_of_one_annotator_counts_and_two_annotators_are_reported():
    read_export(make_task("a.png", 2, label="dog"), make_task("a.png", 1, label="cat"))
    assert get_targets(open_project()) == {"a.png": DOG}
    with pytest.raises(MCDropoutError, match="is 'fox', but 'dog'"):
        read_export(make_task("a.png", 2, label="dog"), make_task("a.png", 3, annotator=2, label="fox"))
    with pytest.warns(UserWarning, match=r"disagrees.*annotator 1"):
        assert read_export(make_task("a.png", 3, annotator=2, label="fox")) == 1


def test_an_answer_to_another_question_is_not_a_label():
    with pytest.raises(MCDropoutError, match=r"\['background'\].*`control`"):
        read_export(make_task("a.png", background="cat"))
    with pytest.warns(UserWarning, match="1 annotation.* no answer .* task 1"):
        read_export(make_task("a.png", background="cat"), make_task("b.png", background="cat", label="dog"))
    assert get_targets(open_project()) == {"b.png": DOG}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("export.json", json.dumps([make_task("a.png", Animal="dog")])),
        ("export.json", json.dumps([{"sample_id": "a.png", "annotation_id": 1, "Animal": "dog"}])),
        ("export.csv", "annotation_id,id,sample_id,Animal\n1,1,a.png,dog"),
    ],
)
def test_a_renamed_control_is_refused_until_it_is_named(name, text):
    project = open_project()
    with pytest.raises(MCDropoutError, match=r"(?i)animal.*pass its name as `control`"):
        project.read_sheet(write_file(name, text))
    project.read_sheet(name, control="Animal")
    assert get_targets(project) == {"a.png": DOG}


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([{"image": "/data/upload/1/0f3a-a.png", "label": "cat"}], "no `sample_id`"),
        ([{"text": "a.png", "label": "cat"}], "no `sample_id`"),
        ([{"image": "s3://x/a.png", "label": "cat"}, {"image": "s3://y/b.png", "label": "cat"}], "different prefixes"),
        ([{"sample_id": "a.png", "label": [{"x": 1, "rectanglelabels": ["cat"]}]}], "rectanglelabels"),
        ([{"sample_id": "a.png", "label": {"choices": ["cat", "dog"]}}], "not a single class"),
        ([{"result": [], "task": 7}], "not as Label Studio exports"),
        ([{"a.png": "cat"}], "no answer to the control"),
    ],
)
def test_an_export_that_cannot_be_read_is_refused_with_the_cause(tasks, message):
    with pytest.raises(MCDropoutError, match=message):
        read_export(*tasks)


@pytest.mark.parametrize(
    ("task", "weight", "control", "suggestion"),
    [
        ("multilabel", [[9.0, 0, 0], [0, 0, 0], [9, 0, 0]], "Choices[@choice='multiple']", {"choices": ["cat", "fox"]}),
        ("regression", [[2.5, 0, 0]], "Number", {"number": 1.5}),
    ],
)
def test_the_form_and_the_suggestion_fit_the_task(task, weight, control, suggestion):
    project = open_project(task=task)
    result = score_pool(project, make_model(torch.tensor(weight), -1))
    path = project.write_sheet(result, "label_studio", url_prefix=URL_PREFIX)
    assert ElementTree.parse(path.with_suffix(".xml")).find(control).get("name") == "label"
    assert json.loads(path.read_text())[0]["predictions"][0]["result"][0]["value"] == suggestion


@pytest.mark.parametrize("starts_in_format_1", [False, True])
def test_all_rounds_have_the_model_version_of_the_first(starts_in_format_1):
    project = open_project()
    versions = set()
    if starts_in_format_1:
        entry = {"kind": "sheet", "file": "round-001.json", "round": 1, "changed": None, "picks": ["d.png"]}
        write_file("project/labels.jsonl", f'{{"format_version": 1}}\n{json.dumps(entry)}\n')
        versions.add("round 1")
    for sample_id in ("a.png", "b.png"):
        project.label({sample_id: "cat"})
        path = project.write_sheet(score_pool(project), "label_studio", url_prefix=URL_PREFIX)
        versions.add(json.loads(path.read_text())[0]["predictions"][0]["model_version"])
    assert len(versions) == 1


def test_images_that_would_not_be_displayed_get_a_warning_and_a_new_prefix_a_new_file():
    project = open_project()
    result = score_pool(project)
    with pytest.warns(UserWarning, match="document root"):
        first = project.write_sheet(result, "label_studio")
    second = project.write_sheet(result, "label_studio", url_prefix=URL_PREFIX)
    assert json.loads(second.read_text())[0]["data"]["image"] == f"{URL_PREFIX}a.png"
    assert first != second == project.write_sheet(result, "label_studio", url_prefix=URL_PREFIX)
    shutil.rmtree("project")
    project = open_project(["scans/a.tif"])
    with pytest.warns(UserWarning, match="TIFF"):
        project.write_sheet(score_pool(project), "label_studio")
