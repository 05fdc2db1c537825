"""The plugin's answers, against the results that ``load_result`` and ``load_history`` give."""

import csv
import io
import json
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from board_runs import CLASS_NAMES, BoardClient, decode_image, make_result
from tensorboard.plugins.base_plugin import TBContext

from lightning_mcdu import LabellingProject, MCDropoutUncertainty, load_history, load_result
from lightning_mcdu.board.plugin import UncertaintyPlugin
from lightning_mcdu.board.storage import ArrayFile

ROOT = Path(__file__).parents[2]
IDS = tuple(f"{'=é/' if index % 2 else 'plain/'}{index}.png" for index in range(130))
STEPS = (2, 10, 30)


def save_results(directory, results):
    for step, result in zip(STEPS, results, strict=False):
        result.save(f"{directory}/epoch=0-step={step}")
    return results


@pytest.fixture
def results(tmp_path):
    return save_results(tmp_path / "run/mcdu/val", [make_result(step, ids=IDS) for step in STEPS])


@pytest.fixture
def client(tmp_path):
    return BoardClient(tmp_path, set="run/mcdu/val", validation="epoch=0-step=30")


def sort_index(result, scores, mask=True):
    """Return the index of the samples in ``mask``, by descending score."""
    triples = zip(result.index.tolist(), scores.tolist(), torch.as_tensor(mask).expand(len(result)), strict=True)
    return [index for index, _, is_selected in sorted(triples, key=lambda each: -each[1]) if is_selected]


def test_runs_sets_and_validations_are_listed_in_natural_order(tmp_path, client, results):
    assert client.plugin.is_active()
    for run in ("version_10", "version_2"):
        results[0].save(tmp_path / run / "mcdu/far%2Faway/epoch=0-step=1")
    results[0].save(tmp_path / "saved/first")
    (tmp_path / "run/mcdu/val/epoch=1-step=40/maps").mkdir(parents=True)  # still being written
    sets = [(each["run"], each["name"]) for each in client.get_json("sets")["sets"]]
    assert sets == [(".", "saved"), ("run", "val"), ("version_2", "far/away"), ("version_10", "far/away")]
    assert client.list_validation_names() == [f"epoch=0-step={step}" for step in STEPS]


def test_a_directory_without_exports_is_inactive(tmp_path):
    for directory in (tmp_path, tmp_path / "absent"):
        client = BoardClient(directory)
        assert not client.plugin.is_active()
        assert client.get_json("sets") == {"sets": []}


def test_logdir_spec_names_the_runs(tmp_path, results):
    flags = SimpleNamespace(logdir_spec=f"first:{tmp_path},second:{tmp_path / 'run'}")
    client = BoardClient(tmp_path)
    client.applications = UncertaintyPlugin(TBContext(logdir="", flags=flags)).get_plugin_apps()
    assert [each["run"] for each in client.get_json("sets")["sets"]] == ["first/run", "second"]


def test_the_log_directory_may_be_a_url():
    url = f"memory://{uuid.uuid4().hex}"
    *_, result = save_results(f"{url}/val", [make_result(step) for step in STEPS])
    client = BoardClient(url, set="val", validation="epoch=0-step=30")
    assert client.list_index(list="queue") == sort_index(result, result.bald)
    assert len(client.get_json("sample", index=3)["timeline"]) == 3


def test_a_list_is_offered_if_its_column_exists(tmp_path, client, results):
    assert [each["key"] for each in client.get_json("overview")["lists"]] == ["queue", "suspects", "all"]
    result = make_result(0, role="pool")
    columns = {"novelty": result.margin, "error_prob": 1 - result.confidence}
    replace(result, columns=result.columns | columns, picks=torch.tensor([7, 3])).save(tmp_path / "pool/first")
    client.defaults |= {"set": "pool", "validation": "first"}
    assert client.list_index(list="queue") == sort_index(result, result.bald)
    assert client.list_index(list="picks") == [7, 3]
    assert client.list_index(list="novel") == sort_index(result, columns["novelty"])
    assert client.list_index(list="errors") == sort_index(result, columns["error_prob"])
    assert {"novelty", "error_prob", "bald"} <= {*client.get_json("overview")["scores"]}


def test_the_findings_are_sentences_of_the_report(client, results):
    findings = dict(client.get_json("overview")["findings"])
    report = " ".join(results[-1].report().split())
    assert {"Accuracy", "Uncertainty", "Find errors"} <= findings.keys()
    for label, text in findings.items():
        assert f"{label} {text}" in report
        assert text.endswith(".")


@pytest.mark.parametrize(("reduction", "expected"), [("mean", [1, 2, 0]), ("max", [0, 1, 2])])
def test_a_wrong_mask_ranks_above_a_hard_image(tmp_path, client, reduction, expected):
    probs = torch.tensor([0.6, 0.99, 0.99]).view(1, 3, 1, 1, 1).expand(2, 3, 1, 4, 4)
    masks = torch.ones(3, 4, 4, dtype=torch.long)
    masks[1, 0, 0] = 0
    metric = MCDropoutUncertainty("segmentation", "probs", reduction=reduction)
    metric.update(probs, masks)
    save_results(tmp_path / "run/mcdu/val", [metric.result()] * len(STEPS))
    assert load_history(tmp_path / "run/mcdu/val").suspects().tolist() == expected
    assert client.list_index(list="suspects") == expected


def test_suspects_are_those_of_the_history_up_to_the_validation(tmp_path, client, results):
    directory = tmp_path / "run/mcdu/val"
    assert client.list_index(list="suspects") == load_history(directory).suspects().tolist()
    earlier = client.list_index(list="suspects", validation="epoch=0-step=10")
    shutil.rmtree(directory / "epoch=0-step=30")
    assert earlier == load_history(directory).suspects().tolist()


def test_filters_and_sort_orders(client, results):
    result = results[-1]
    is_in_box = (result.expected_entropy >= 0.6) & (result.bald >= 0.1) & (result.bald <= 0.2)
    cases = [
        ({"target": 1}, result.target == 1),
        ({"pred": 2, "outcome": "wrong"}, (result.pred == 2) & (result.target != 2) & (result.target >= 0)),
        ({"outcome": "right"}, result.pred == result.target),
        ({"id": "é/1"}, ["é/1" in each for each in IDS]),
        ({"id": "png="}, False),  # it spans two ids
        ({"box": "0.6,Infinity,0.1,0.2"}, is_in_box),
    ]
    for parameters, mask in cases:
        assert client.list_index(sort="margin", **parameters) == sort_index(result, result.margin, mask), parameters
    assert client.list_index(sort="margin", order="ascending") == sort_index(result, -result.margin)
    for order in ("", "ascending"):
        assert client.list_index(sort="target_prob", order=order)[-13:] == list(range(9, 130, 10))


def test_integer_ids_match_exactly(tmp_path):
    make_result(0, ids=torch.arange(130) + 2**60).save(tmp_path / "val/first")
    client = BoardClient(tmp_path, set="val", validation="first")
    samples = client.list_samples(id=f"{2**60 + 1}, {2**60 + 12} 1 x {10**19 - 1}")
    assert [sample["id"] for sample in samples] == [str(2**60 + 1), str(2**60 + 12)]


def test_the_plot_counts_the_filtered_samples_and_ignores_the_box(client, results):
    result = results[-1]
    plot = client.get_json("samples", pred=0, box="0,0,0,0")["plot"]
    x_bins, y_bins, counts, error_counts = np.array(plot["bins"]).T
    assert error_counts.sum() == ((result.pred == 0) & (result.error == 1)).sum()
    for axis, bins, column in ((plot["x"], x_bins, result.expected_entropy), (plot["y"], y_bins, result.bald)):
        width = (axis["max"] - axis["min"]) / plot["bin_count"]
        centres = np.sort(axis["min"] + (np.repeat(bins, counts) + 0.5) * width)
        np.testing.assert_allclose(centres, column[result.pred == 0].sort().values, atol=0.51 * width)


def test_a_sample_has_its_label_and_its_scores_through_training(client, results):
    sample = client.get_json("sample", index=5)
    assert (sample["id"], sample["target"]) == (IDS[5], CLASS_NAMES[2])
    assert [point["step"] for point in sample["timeline"]] == list(STEPS)
    assert [point["scores"]["bald"] for point in sample["timeline"]] == [each.bald[5].item() for each in results]
    assert [point["pred"] for point in sample["timeline"]] == [CLASS_NAMES[each.pred[5]] for each in results]
    unlabelled = client.get_json("sample", index=9)
    assert (unlabelled["target"], unlabelled["is_wrong"]) == (None, None)


@pytest.mark.parametrize("numbering", ["text ids", "integer ids", "pool"])
def test_samples_are_matched_when_their_rows_differ(tmp_path, client, numbering):
    members = [[5, 6, 7, 8], [8, 4, 5], [4, 7, 9, 5]]
    results = []
    for step, each in zip(STEPS, members, strict=True):
        if numbering == "pool":
            each.sort()
            results.append(make_result(step, each, source="fingerprint"))
        else:
            ids = tuple(IDS[index] for index in each) if numbering == "text ids" else torch.tensor(each)
            results.append(make_result(step, range(len(each)), ids, indexed=False))
    save_results(tmp_path / "run/mcdu/val", results)
    scores = [dict(zip(each, result.bald.tolist(), strict=True)) for each, result in zip(members, results, strict=True)]
    for member, sample in zip(members[2], client.list_samples(baseline="epoch=0-step=2"), strict=True):
        assert ("baseline" in sample and sample["baseline"]["scores"]["bald"]) == scores[0].get(member, False)
        timeline = client.get_json("sample", index=sample["index"])["timeline"]
        assert [point["scores"]["bald"] for point in timeline] == [each[member] for each in scores if member in each]


def test_a_timeline_leaves_out_another_training_in_the_same_directory(tmp_path, client):
    directory = tmp_path / "run/mcdu/val"
    save_results(directory, [make_result(step, fit_started="2026-01", fit_first_step=0) for step in STEPS])
    save_results(directory, [make_result(step + 1, fit_started="2026-02", fit_first_step=0) for step in STEPS[:2]])
    assert client.list_validation_names()[-1] == "epoch=0-step=10-v1"
    for name, expected_steps in (("epoch=0-step=10-v1", [2, 10]), ("epoch=0-step=10", [2, 10, 30])):
        timeline = client.get_json("sample", validation=name, index=0)["timeline"]
        assert [point["step"] for point in timeline] == expected_steps


def test_a_long_timeline_is_thinned_but_keeps_the_chosen_validation(client, results, monkeypatch):
    monkeypatch.setattr("lightning_mcdu.board.timeline._MAX_VALIDATION_COUNT", 2)
    for step, expected_steps in ((30, [2, 30]), (10, [2, 10, 30])):
        timeline = client.get_json("sample", validation=f"epoch=0-step={step}", index=0)["timeline"]
        assert [point["step"] for point in timeline] == expected_steps


def test_two_runs_are_compared(tmp_path, client, results):
    result = results[-1]
    (baseline,) = save_results(tmp_path / "other/val", [make_result(1, ids=IDS)])
    client.defaults |= {"baseline_set": "other/val", "baseline": "epoch=0-step=2"}
    change = result.bald - baseline.bald
    expected = {
        "rose": sort_index(result, change, change > 0),
        "fell": sort_index(result, -change, change < 0),
        "worse": sort_index(result, change, (result.error == 1) & (baseline.error == 0)),
        "better": sort_index(result, -change, (result.error == 0) & (baseline.error == 1)),
    }
    assert {key: client.list_index(list=key) for key in expected} == expected
    counts = {each["key"]: each["count"] for each in client.get_json("overview")["comparison"]["lists"]}
    assert counts == {key: len(index) for key, index in expected.items()}
    change = result.predictive_entropy - baseline.predictive_entropy
    assert client.list_index(list="rose", change="predictive_entropy") == sort_index(result, change, change > 0)


def test_a_secondary_regression_output(tmp_path, client):
    results = []
    for step in STEPS:
        metric = MCDropoutUncertainty("regression")
        metric.update(torch.arange(520.0).view(4, 130).mul(step).sin(), torch.zeros(130))
        results.append(replace(make_result(step), secondary_outputs={"age/years": metric.result()}))
    ages = [result.secondary_outputs["age/years"] for result in save_results(tmp_path / "run/mcdu/val", results)]
    client.defaults["output"] = "age/years"
    assert client.list_index(list="queue") == sort_index(ages[2], ages[2].epistemic_variance)
    timeline = client.get_json("sample", index=4)["timeline"]
    assert [point["scores"]["pred"] for point in timeline] == [each.pred[4].item() for each in ages]
    history = load_history(tmp_path / "run/mcdu/val", output="age/years")
    assert client.list_index(list="suspects") == history.suspects().tolist()
    change = ages[2].error - ages[0].error
    assert client.list_index(list="worse", baseline="epoch=0-step=2") == sort_index(ages[2], change, change > 0)


def test_read_sheet_accepts_the_completed_sheet(tmp_path, client, results):
    selection = {"list": "queue", "outcome": "wrong"}
    rows = list(csv.DictReader(io.StringIO(client.send_request("sheet.csv", **selection).data.decode("utf-8-sig"))))
    index = client.list_index(**selection)
    assert len(index) > client.get_json("samples")["page_size"]
    assert [row["id"].removeprefix("'") for row in rows] == [IDS[each] for each in index]
    assert [cell for row in rows for cell in row.values() if cell.startswith("=")] == []
    with open(tmp_path / "sheet.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": row["suggestion"]} for row in rows)
    project = LabellingProject(tmp_path / "labels", torch.arange(130), IDS, CLASS_NAMES)
    assert project.read_sheet(tmp_path / "sheet.csv") == len(index)
    labels = {int(sample): label for sample, label in project.labelled}
    assert labels == {each: results[-1].pred[each] for each in index}


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/v*/export*")), ids=lambda path: str(path)[-16:])
def test_released_formats_open(path):
    result = load_result(path)
    client = BoardClient(path.parent, set=".", validation=path.name)
    assert client.get_json("overview")["findings"]
    samples = client.list_samples(list="queue")
    assert [sample["index"] for sample in samples] == sort_index(result, result.epistemic)
    for sample, image in zip(samples, result.gallery.get("image", []), strict=False):
        assert decode_image(sample["image"]).equal(image)
    for index, maps in result.maps.items():
        layers = client.get_json("sample", index=index)["maps"]["layers"]
        assert layers["epistemic"] == pytest.approx(maps["epistemic"].flatten().tolist(), abs=1e-6)
        assert layers["pred"] == maps["pred"].flatten().tolist()


@pytest.mark.parametrize("sample_count", [0, 1])
def test_tiny_sets_open(tmp_path, sample_count):
    metric = MCDropoutUncertainty(head="logits")
    metric.update(torch.zeros(2, sample_count, 3))
    save_results(tmp_path / "val", [metric.result()] * 2)
    client = BoardClient(tmp_path, set="val", validation="epoch=0-step=10", baseline="epoch=0-step=2")
    assert client.get_json("overview")["sample_count"] == sample_count
    assert client.list_index() == list(range(sample_count))


DAMAGES = {
    "meta.json": lambda content: content[:50],
    "scores.npz": lambda content: content[: len(content) // 2],
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_export_does_not_break_the_others(tmp_path, client, results, name):
    path = tmp_path / "run/mcdu/val/epoch=0-step=10" / name
    path.write_bytes(DAMAGES[name](path.read_bytes()))
    assert "is damaged" in client.get_error("overview", validation="epoch=0-step=10")
    assert len(client.list_validation_names()) == 3
    assert len(client.list_index(list="suspects")) == 117
    assert [point["step"] for point in client.get_json("sample", index=0)["timeline"]] == [2, 30]


def test_a_newer_format_asks_for_an_upgrade(tmp_path, client, results):
    (tmp_path / "run/mcdu/val/epoch=0-step=30/meta.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade the package" in client.get_error("overview")


def test_invalid_parameters_are_named(client, results):
    for name in ("page", "target", "box", "outcome", "sort", "list"):
        assert f"`{name}`" in client.get_error("samples", **{name: "x"})
    assert "`index` 130" in client.get_error("sample", index=130)
    assert client.get_json("samples", page=99)["page"] == 2


def test_nothing_outside_the_log_directory_is_served(tmp_path):
    outside = Path(make_result(0).save(tmp_path / "outside/val/first"))
    inside = tmp_path / "logs/val"
    for name in ("meta.json", "scores.npz", "report.txt"):
        shutil.copytree(outside, inside / name)
        (inside / name / name).unlink()
        (inside / name / name).symlink_to(outside / name)
    (inside / "linked").symlink_to(outside)
    (tmp_path / "logs/linked").symlink_to(tmp_path / "outside")
    client = BoardClient(tmp_path / "logs", set="val")
    assert [each["key"] for each in client.get_json("sets")["sets"]] == ["val"]
    for name in ("meta.json", "scores.npz"):
        assert "outside the log directory" in client.get_error("samples", validation=name)
    assert "outside the log directory" in client.get_json("overview", validation="report.txt")["report"]
    for name in ("linked", "../../outside/val/first"):
        assert "has no validation" in client.get_error("samples", validation=name)
    for name in ("linked/val", "../outside/val", str(outside.parent)):
        assert "has no set" in client.get_error("samples", set=name, validation="first")


def test_a_timeline_reads_no_whole_column_of_other_validations(client, results, monkeypatch):
    files = set()
    read_array = ArrayFile.read_array
    monkeypatch.setattr(ArrayFile, "read_array", lambda file, name: files.add(file) or read_array(file, name))
    assert len(client.get_json("sample", index=0)["timeline"]) == 3
    assert len(files) == 1


IMPORT_SCRIPT = """
import sys

from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from lightning_mcdu.board.plugin import UncertaintyPlugin

applications = UncertaintyPlugin(TBContext(logdir=sys.argv[1])).get_plugin_apps()
loaded = {name for name in sys.modules if name.startswith("lightning_mcdu.")}
assert loaded == {"lightning_mcdu.board", "lightning_mcdu.board.plugin", "lightning_mcdu.errors"}, loaded
query = "set=run/mcdu/val&validation=epoch=0-step=30&baseline=epoch=0-step=2&list=suspects&index=0"
for route, application in applications.items():
    response = Client(application).get(query_string=query)
    assert response.status_code == 200, (route, response.text)
    assert not {"torch", "lightning", "matplotlib"} & sys.modules.keys(), route
"""


def test_no_route_imports_torch_or_writes(tmp_path, results):
    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    before = list_modification_times()
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, tmp_path], cwd=ROOT, check=True)
    assert list_modification_times() == before
