import csv
import io
import json
import math
import os
import pickle
import subprocess
import sys
import uuid
import zlib
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from fsspec.core import url_to_fs
from fsspec.implementations.memory import MemoryFileSystem
from scored_sets import RESULT_KINDS, SPECIAL_TEXTS, add_gallery, add_run_info, make_result, make_special_text_result

from lightning_mcdu import load_result
from lightning_mcdu.reporting import directories
from lightning_mcdu.reporting.export import read_columns, read_meta

FILES = ["meta.json", "picks.csv", "report.txt", "scores.npz"]


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    """A directory whose name contains glob characters, which must not be expanded."""
    return f"{tmp_path if request.param == 'local' else f'memory://{uuid.uuid4().hex}'}/run[1]"


@pytest.fixture
def export(tmp_path):
    return Path(make_result().save(tmp_path / "export"))


def list_directory(url):
    fs, path = url_to_fs(url)
    return sorted(name.rsplit("/", 1)[1] for name in fs.ls(path, detail=False)) if fs.exists(path) else []


def export_picks(result, tmp_path):
    with open(Path(result.save(tmp_path / "export"), "picks.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def edit_meta(export, **changes):
    meta = export / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | changes))


def edit_scores(export, **changes):
    """Replace arrays in scores.npz, and update the checksum."""
    buffer = io.BytesIO()
    with np.load(export / "scores.npz") as arrays:
        np.savez(buffer, **{**arrays, **changes})
    (export / "scores.npz").write_bytes(buffer.getvalue())
    edit_meta(export, scores_crc32=zlib.crc32(buffer.getvalue()))


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_round_trip(kind, root):
    result = make_result(kind)
    result = add_run_info(result, sites=result.info.sites) if kind == "no_dropout" else add_run_info(result)
    if kind == "segmentation":
        result = add_gallery(result, maps=True)
    location = result.save(f"{root}/val/epoch=2-step=300")
    assert location == f"{root}/val/epoch=2-step=300"
    assert (list_directory(f"{root}/val"), list_directory(location)) == (["epoch=2-step=300"], FILES)
    assert load_result(location) == result
    assert load_result(location).report() == result.report()


def test_files_can_be_read_without_the_package(tmp_path):
    result = add_run_info(make_result(class_names=["w", "x", "y", "z"]))
    result = replace(result, summary={**result.summary, "nll": math.inf})
    picks, export = export_picks(result, tmp_path), tmp_path / "export"
    assert list(picks[0])[:3] == ["rank", "index", "id"]
    assert [(int(row["rank"]), int(row["index"])) for row in picks] == list(enumerate(result.picks.tolist(), 1))
    rows = result.picks // 3
    assert [float(row["bald"]) for row in picks] == pytest.approx(result.bald[rows].tolist(), rel=1e-6)
    assert [row["pred_name"] for row in picks] == ["wxyz"[label] for label in result.pred[rows]]
    with np.load(export / "scores.npz") as arrays:
        assert all(np.array_equal(arrays[name], column) for name, column in result.columns.items())
    meta = json.loads((export / "meta.json").read_text(), parse_constant=pytest.fail)
    assert (meta["format_version"], meta["settings"]["seed"], meta["summary"]["nll"]) == (2, 77, "inf")
    assert (export / "report.txt").read_text("utf-8") == result.report() + "\n"
    assert load_result(export) == result


def test_read_columns_selects_columns_including_probs(root):
    result = make_result()
    result = replace(result, columns={**result.columns, "probs": torch.rand(40, 4)})
    location = result.save(root)
    assert load_result(location) == result
    assert read_meta(location)["summary"] == result.summary
    expected = {"bald": result.bald, "probs": result.probs}
    torch.testing.assert_close(read_columns(location, ["bald", "absent", "probs"]), expected, rtol=0, atol=0)


def test_read_columns_validates_only_the_requested_columns(export):
    scores = (export / "scores.npz").read_bytes()
    (export / "scores.npz").write_bytes(scores.replace(make_result().bald.numpy().tobytes(), bytes(160)))
    assert read_columns(str(export), ["index"])["index"].equal(make_result().index)
    with pytest.raises(ValueError, match="is damaged"):
        read_columns(str(export), ["bald"])


def test_missing_targets_are_empty_cells(tmp_path):
    picks = export_picks(make_result("partly_labelled", top_k=40), tmp_path)
    assert {(int(row["index"]) % 2, row["target"] == "", row["error"] == "") for row in picks} == {
        (0, True, True),
        (1, False, False),
    }


def test_arbitrary_ids_and_class_names_round_trip(root):
    loaded = load_result(make_special_text_result().save(root))
    assert loaded.id == loaded.info.class_names == tuple(loaded.previews.values()) == SPECIAL_TEXTS


def test_huge_integer_ids_keep_every_digit(tmp_path):
    result = replace(make_result(), id=2**63 - 1 - torch.arange(40))
    assert [int(row["id"]) for row in export_picks(result, tmp_path)] == result.id[result.picks // 3].tolist()
    assert load_result(tmp_path / "export").id.tolist() == result.id.tolist()


def test_no_cell_of_the_picks_is_a_formula(tmp_path):
    picks = export_picks(make_special_text_result(), tmp_path)
    escaped = ["'=1+1", '\'+cmd|" /C calc"!A0', "'-2+3", "' @SUM(A1)", r"\t=1", "a;'=1", "'\uff1d1", 'a,"b"']
    escaped += [r"two\nlines\r# title", r"nul\x00", "", "猫 é 🙂", r"file\udcff"]
    for column in ("id", "preview", "pred_name", "target_name"):
        assert [row[column] for row in picks] == [*escaped, *SPECIAL_TEXTS[len(escaped) :]]


def test_export_never_overwrites_another(root):
    results = [make_result(size=size) for size in (5, 6, 7)]
    locations = [result.save(f"{root}/e/") for result in results]
    assert locations == [f"{root}/e", f"{root}/e-v1", f"{root}/e-v2"]
    assert [load_result(location) for location in locations] == results


def test_existing_empty_directory_or_file_gets_a_version_suffix(tmp_path):
    (tmp_path / "e").mkdir()
    (tmp_path / "e-v1").write_text("mine")
    assert Path(make_result().save(tmp_path / "e")).name == "e-v2"
    assert (list_directory(str(tmp_path / "e")), (tmp_path / "e-v1").read_text()) == ([], "mine")


def test_concurrent_export_to_the_same_name_gets_the_next_suffix(tmp_path, monkeypatch):
    rename, competing_result = os.rename, make_result(size=5)

    def rename_after_competitor(source, target):
        monkeypatch.undo()
        competing_result.save(target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_after_competitor)
    assert Path(make_result().save(tmp_path / "e")).name == "e-v1"
    assert load_result(tmp_path / "e") == competing_result


def test_remote_files_are_written_to_final_paths_with_meta_last(monkeypatch):
    written, write = [], MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *args: written.append(args[1]) or write(*args))
    monkeypatch.setattr(MemoryFileSystem, "cp_file", fsspec.AbstractFileSystem.cp_file)
    name, result = uuid.uuid4().hex, replace(make_result("segmentation"), maps={3: {"pred": torch.ones(5, 6)}})
    assert load_result(result.save(f"memory://{name}")) == result
    assert sorted(written) == [f"/{name}/{file}" for file in ["maps/3.npz", *FILES]]
    assert written[-1].endswith("meta.json")


@pytest.mark.parametrize("failing", ["3.npz", "scores.npz", "meta.json", "renaming"])
def test_failed_write_leaves_no_files(root, failing, monkeypatch):
    filesystem = type(url_to_fs(root)[0])
    if failing == "renaming" and filesystem is MemoryFileSystem:
        failing = "report.txt"
    owner, name = (os, "rename") if failing == "renaming" else (filesystem, "pipe_file")
    original = getattr(owner, name)

    def raise_disk_full(*args):
        if owner is os or args[1].endswith(failing):
            raise OSError(28, "No space left on device")
        original(*args)

    monkeypatch.setattr(owner, name, raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        replace(make_result(), maps={index: {"pred": torch.ones(2)} for index in (0, 3)}).save(f"{root}/e")
    assert list_directory(root) == []


# The writer's module alone, because importing torch would take most of the test's time.
STALLED_EXPORT = """
import pickle, runpy, sys
from fsspec.implementations.local import LocalFileSystem

def stall(fs, path, content, write=LocalFileSystem.pipe_file):
    if path.endswith(sys.argv[3]):
        write(fs, path, content[:10])
        print("stalled", flush=True)
        sys.stdin.read()
    write(fs, path, content)

LocalFileSystem.pipe_file = stall
runpy.run_path(sys.argv[1])["write_directory"](sys.argv[2], pickle.load(sys.stdin.buffer))
"""


@pytest.mark.parametrize("during", ["scores.npz", "meta.json"])
def test_a_kill_leaves_no_partial_export(export, tmp_path, during):
    target = tmp_path / "val" / "e"
    command = [sys.executable, "-c", STALLED_EXPORT, directories.__file__, str(target), during]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pickle.dumps([(name, (export / name).read_bytes()) for name in reversed(FILES)]))
        process.stdin.flush()
        assert process.stdout.readline().strip() == b"stalled"
        process.kill()
        process.wait()
    (leftover,) = list_directory(str(target.parent))
    assert leftover.startswith(".partial-")
    assert load_result(make_result().save(target)) == load_result(target) == make_result()


@pytest.mark.parametrize(
    "damage",
    [
        lambda export: (export / "scores.npz").write_bytes((export / "scores.npz").read_bytes()[:500]),
        lambda export: os.replace(Path(make_result("binary").save(export), "scores.npz"), export / "scores.npz"),
        lambda export: (export / "meta.json").write_text('{"format_version": 1, "sett'),
        lambda export: (export / "meta.json").write_bytes(b"\xff\x00\xfe"),
        lambda export: (export / "meta.json").write_text("[]"),
        lambda export: edit_meta(export, format_version="one"),
        lambda export: edit_meta(export, settings={}),
        lambda export: edit_meta(export, summary={"num_samples": 3}),
        lambda export: edit_scores(export, bald=np.zeros(3)),
        lambda export: edit_scores(export, picks=np.array([1])),
    ],
)
def test_damaged_export_raises(export, damage):
    damage(export)
    with pytest.raises(ValueError, match=r"export in '.*export' is damaged"):
        load_result(export)


def test_newer_format_raises(export):
    edit_meta(export, format_version=4)
    (export / "scores.npz").unlink()
    with pytest.raises(ValueError, match=r"newer format version 4.*Upgrade"):
        load_result(export)


@pytest.mark.parametrize("missing", ["meta.json", "scores.npz"])
def test_incomplete_export_raises(export, missing):
    (export / missing).unlink()
    with pytest.raises(FileNotFoundError, match=f"not a complete export: it has no {missing}"):
        load_result(export)


@pytest.mark.parametrize("whole_file", [False, True])
def test_nothing_is_unpickled(export, whole_file):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(export / "ran"),)

    if whole_file:
        (export / "scores.npz").write_bytes(content := pickle.dumps(Payload()))
        edit_meta(export, scores_crc32=zlib.crc32(content))
    else:
        edit_scores(export, id=np.array([Payload()]))
    with pytest.raises(ValueError, match=r"damaged.*pickle"):
        load_result(export)
    assert not (export / "ran").exists()


def test_picks_csv_lists_the_picks_and_not_the_queue(tmp_path):
    result = make_result()
    picks = result.queue.flip(0)[:2]
    rows = export_picks(replace(result, picks=picks), tmp_path)
    assert [int(row["index"]) for row in rows] == picks.tolist()
