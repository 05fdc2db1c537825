"""The latest decision on a sample counts, and the label file loses nothing."""

import json
import os
import pickle
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
from labelling_helpers import FIXTURES, fill_copy, get_targets, open_project, score_pool, write_file

from lightning_mcdu import MCDropoutError

pytestmark = [pytest.mark.usefixtures("use_temporary_directory"), pytest.mark.filterwarnings("error::UserWarning")]


CAT, DOG, FOX = range(3)
LABEL_FILE = Path("project/labels.jsonl")


def read_typed_sheet(name, age_seconds=0, **labels):
    lines = [f"{stem}.png,{label}" for stem, label in labels.items()]
    return open_project().read_sheet(write_file(name, "\n".join(["id,label", *lines]), age_seconds))


@pytest.mark.parametrize("name", ["first.csv", "second.csv"])
@pytest.mark.parametrize("b", ["cat", "fox"])
def test_an_extended_sheet_does_not_revert_a_correction(name, b):
    read_typed_sheet("first.csv", a="cat", b="cat")
    open_project().label({"a.png": "dog"})
    with pytest.warns(UserWarning, match="corrected since|disagrees") as caught:
        read_typed_sheet(name, a="cat", b=b, c="fox")
    assert "corrected since" in str(caught[0].message)
    assert open_project().read_sheet(name) == 0  # without a further warning
    assert get_targets(open_project()) == {"a.png": DOG, "b.png": {"cat": CAT, "fox": FOX}[b], "c.png": FOX}


def test_a_reused_file_name_does_not_hide_a_correction():
    read_typed_sheet("fixes.csv", a="dog", b="dog")
    open_project().label({"a.png": "cat"})
    with pytest.warns(UserWarning, match="replaces them"):
        assert read_typed_sheet("fixes.csv", a="dog", c="fox", d="fox") == 3
    read_typed_sheet("fixes.csv", b="cat")
    open_project().label({"c.png": "cat"})
    with pytest.warns(UserWarning, match="replaces them"):
        read_typed_sheet("fixes.csv", c="fox")
    assert get_targets(open_project()) == {"a.png": DOG, "b.png": CAT, "c.png": FOX, "d.png": FOX}


def test_a_file_that_is_saved_again_with_an_outdated_label_is_reported():
    read_typed_sheet("fixes.csv", age_seconds=10, a="dog")
    open_project().label({"a.png": "cat"})
    assert open_project().read_sheet("fixes.csv") == 0
    with pytest.warns(UserWarning, match="corrected since"):
        assert read_typed_sheet("fixes.csv", a="dog") == 0


def test_a_sheet_that_was_saved_before_a_decision_does_not_overrule_it():
    read_typed_sheet("newer.csv", age_seconds=3600, a="dog")
    open_project().label({"b.png": "dog"})
    with pytest.warns(UserWarning, match=r"2 label\(s\) that were corrected since"):
        read_typed_sheet("older.csv", age_seconds=7200, a="cat", b="cat", c="cat")
    assert get_targets(open_project()) == {"a.png": DOG, "b.png": DOG, "c.png": CAT}


def test_annotators_who_disagree_are_reported():
    project = open_project()
    sheet = project.write_sheet(score_pool(project))
    project.read_sheet(fill_copy(sheet, "ann.csv", ["cat", "fox"]))
    fill_copy(sheet, "bob.csv", ["dog", "fox"])
    with pytest.warns(UserWarning, match=r"1 earlier label.*'a\.png' is 'dog', but 'cat' in .*ann\.csv"):
        assert project.read_sheet("bob.csv") == 1
    assert [project.read_sheet(name) for name in ("ann.csv", "bob.csv")] == [0, 0]
    assert get_targets(project) == {"a.png": DOG, "b.png": FOX}


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_labels_sheets_and_results_survive_a_change_of_normal_form(forms):
    before, after = ([unicodedata.normalize(form, name) for name in ("é.png", "É.png", "ガ.png")] for form in forms)
    project = open_project(before)
    project.label({before[0]: "cat"})
    result = score_pool(project)
    sheet = project.write_sheet(result)
    project = open_project(after)
    assert project.write_sheet(result) == sheet
    project.read_sheet(fill_copy(sheet, "filled.csv", ["dog", "fox"], ids=[before[1], "?.png"]))
    assert get_targets(project) == dict(zip(after, [CAT, DOG, FOX], strict=True))
    assert project.status().absent == 0


def test_ids_that_differ_only_in_normal_form_stay_distinct():
    ids = [unicodedata.normalize(form, "é.png") for form in ("NFC", "NFD")]
    open_project(ids).label(dict(zip(ids, ["cat", "dog"], strict=True)))
    assert get_targets(open_project(ids)) == dict(zip(ids, [CAT, DOG], strict=True))


def test_the_key_identifies_an_id_that_a_spreadsheet_destroyed():
    saved_ids = {"149e9677": "1.79769313486232E+308", "12e999": "#NUM!", "10%": "0.1", "0.1": "0,1", "3/4": "45355"}
    saved_ids |= {"1,000": "1000", "1000": "1,000", "01/03/2024": "03/01/2024", "03/01/2024": "01/03/2024"}
    saved_ids |= {"-x": "#NAME?", "1 1/2": "1.5", "café": "cafÃ©", "(5)": "-5", "12:30": "12:30:00 PM", "wide": ""}
    project = open_project(list(saved_ids))
    with pytest.warns(UserWarning, match="nothing but ids"):
        sheet = project.write_sheet(score_pool(project))
    project.read_sheet(fill_copy(sheet, "filled.csv", ["cat", "dog", "fox"] * 5, saved_ids.values()))
    assert get_targets(project) == {sample_id: index % 3 for index, sample_id in enumerate(saved_ids)}


def test_a_mistyped_id_is_not_matched_by_its_key():
    project = open_project(["img 3.png", "img 4.png"])
    sheet = project.write_sheet(score_pool(project))
    with pytest.raises(MCDropoutError, match=r"'img 44\.png' is not the id"):
        project.read_sheet(fill_copy(sheet, "filled.csv", ["cat"], ["img 44.png"]))


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_a_linked_label_file_stays_linked(make_link, tmp_path):
    write_file("shared.jsonl", '{"format_version": 1}\n{"kind": "label", "id": "a.png", "label": "cat", "round": 0}')
    for directory in ("first", "second"):
        os.mkdir(directory)
        make_link(tmp_path / "shared.jsonl", f"{directory}/labels.jsonl")
    first, second = open_project(directory="first"), open_project(directory="second")
    first.label({"b.png": "dog"})
    second.label({"c.png": "fox"})
    assert Path("first/labels.jsonl").samefile("shared.jsonl")
    assert get_targets(second) == get_targets(open_project(directory="first")) == {"a.png": 0, "b.png": 1, "c.png": 2}


def test_a_broken_link_is_not_read_as_no_labels():
    os.mkdir("project")
    LABEL_FILE.symlink_to("../unmounted/labels.jsonl")
    with pytest.raises(MCDropoutError, match="does not exist"):
        open_project()


def test_one_label_takes_the_same_number_of_steps_in_any_project():
    def count_steps(label_count):
        ids = [f"{number}.png" for number in range(label_count + 1)]
        project = open_project(ids, directory=str(label_count))
        project.label(dict.fromkeys(ids[1:], "cat"))
        events = []

        def trace_package(frame, event, _):
            if "lightning_mcdu" in frame.f_globals.get("__name__", ""):
                events.append(event)
                return trace_package

        previous = sys.gettrace()
        sys.settrace(trace_package)
        try:
            project.label({ids[0]: "dog"})
            assert (len(project.labelled), len(project.unlabelled)) == (label_count + 1, 0)
        finally:
            sys.settrace(previous)
        return len(events)

    assert count_steps(20) == count_steps(2000) > 0


def test_an_interrupted_write_loses_only_its_partial_line():
    open_project().label({"a.png": "cat", "b.png": "dog"})
    LABEL_FILE.write_bytes(LABEL_FILE.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="Line 3 .* is incomplete"):
        project = open_project()
    project.label({"c.png": "fox"})
    assert get_targets(open_project()) == get_targets(project) == {"a.png": CAT, "c.png": FOX}


def test_an_open_project_follows_an_edited_or_restored_label_file():
    project = open_project()
    project.label({"a.png": "cat"})
    backup = LABEL_FILE.read_text()
    project.label({"b.png": "dog"})
    LABEL_FILE.write_text(backup.replace("cat", "fox"))
    project.label({"c.png": "cat"})
    assert (get_targets(project), project.unlabelled.indices) == ({"a.png": FOX, "c.png": CAT}, [1, 3])


def test_the_order_of_the_labelled_samples_is_the_same_in_every_process():
    project = open_project()
    for labels in ({"c.png": "skip"}, {"a.png": "cat"}, {"b.png": "dog"}, {"c.png": "fox"}, {"a.png": "skip"}):
        project.label(labels)
    assert project.labelled.indices == open_project().labelled.indices == [2, 1]
    assert pickle.loads(pickle.dumps(project)).labelled_for_scoring.indices == [2, 0, 1]


def test_format_1_is_unchanged_until_a_label_is_added_and_keeps_its_lines():
    shutil.copytree(FIXTURES / "labels_v1", "project")
    original = LABEL_FILE.read_bytes()
    ids = [f"img {number}.png" for number in range(12)]
    project = open_project(ids, ["cat", "Dog", "sea bird"])
    assert (project.read_sheet("project/round-001.csv"), LABEL_FILE.read_bytes()) == (0, original)
    expected = get_targets(project) | {ids[3]: 1}
    project.label({ids[3]: "dog"})
    header, *lines, _ = LABEL_FILE.read_bytes().splitlines()
    assert (json.loads(header), lines) == ({"format_version": 2}, original.splitlines()[1:])
    with pytest.warns(UserWarning, match="corrected since"):
        project.read_sheet(shutil.copy("project/round-001.csv", "copy.csv"))
    assert get_targets(open_project(ids, project.class_names)) == expected


def test_a_label_file_of_version_2_loads_completely():
    shutil.copytree(FIXTURES / "labels_v2", "project")
    project = open_project(task="multilabel")
    assert get_targets(project) == {"a.png": [1, 0, 0], "b.png": [0, 1, 1], "c.png": [0, 0, 0]}
    status = project.status()
    assert [(item.agreement, item.validation) for item in status.rounds] == [(pytest.approx(1 / 3), {"accuracy": 1})]
    assert status.skipped == 1
    with pytest.warns(UserWarning, match=r"corrected since.*'b\.png' is 'dog', but 'dog; fox'"):
        assert project.read_sheet(shutil.copy("project/round-001.csv", "copy.csv")) == 0
