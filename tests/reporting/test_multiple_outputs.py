"""Every output of a multi-task result is saved, loaded, compared, moved and reported."""

import json
import pickle
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from scored_sets import SPECIAL_TEXTS, add_run_info, make_result, replace_info

from lightning_mcdu import MCDropoutError, UncertaintyResult, load_history, load_result
from lightning_mcdu.reporting.directories import reserve_directory
from lightning_mcdu.reporting.export import complete_export
from lightning_mcdu.reporting.maps import MapStore

RELEASED_EXPORT = Path(__file__).parents[1] / "fixtures" / "v2" / "export_with_maps"


def combine_outputs(outputs):
    primary, *others = (replace_info(output, output_name=name) for name, output in outputs.items())
    return replace(primary, secondary_outputs={output.info.output_name: output for output in others})


@pytest.fixture(scope="module")
def result():
    segmentation = replace(make_result("segmentation", 6), maps=MapStore.create_temporary())
    segmentation.maps.write(segmentation.index, {"pred": torch.arange(24).view(6, 2, 2)})
    return combine_outputs(
        {"species": add_run_info(make_result(size=6)), "age": make_result("regression", 6), "mask": segmentation}
    )


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_output_is_loaded_with_its_maps(result, is_remote, tmp_path):
    loaded = load_result(result.save(f"memory://{uuid.uuid4().hex}" if is_remote else tmp_path / "export"))
    assert loaded == result
    assert [output.info.output_name for output in loaded.outputs.values()] == ["species", "age", "mask"]
    assert isinstance(loaded.outputs["age"], UncertaintyResult)
    assert loaded.outputs["mask"].maps[3]["pred"].tolist() == [[4, 5], [6, 7]]
    assert loaded.report() == result.report()


def test_a_reserved_directory_gets_every_output(result, tmp_path):
    directory = reserve_directory(str(tmp_path / "export"))
    complete_export(result, directory, result.report())
    assert load_result(directory) == result


def test_only_an_export_with_several_outputs_has_version_3(result, tmp_path):
    export = Path(result.save(tmp_path / "several"))
    meta = json.loads((export / "meta.json").read_text())
    assert (meta["format_version"], meta["outputs"]) == (3, ["species", "age", "mask"])
    assert load_result(export / "outputs/1-age") == result.outputs["age"]

    single = replace_info(load_result(RELEASED_EXPORT), output_name="mask")
    export = Path(single.save(tmp_path / "single"))
    assert load_result(export) == single
    meta, released_meta = (json.loads((path / "meta.json").read_text()) for path in (export, RELEASED_EXPORT))
    assert meta.keys() == released_meta.keys()
    assert meta["format_version"] == 2
    assert "output_name" not in meta["settings"]


def test_arbitrary_output_names_round_trip_inside_the_export(tmp_path):
    names = [*SPECIAL_TEXTS, "..", "../../up", "/root", "a", "A", "CON", "x" * 300, "x" * 301]
    result = combine_outputs(dict.fromkeys(names, make_result(size=2)))
    export = Path(result.save(tmp_path / "export"))
    assert list(load_result(export).outputs) == names
    assert len({path.name.lower() for path in export.glob("outputs/*")}) == len(names) - 1
    assert len(list(tmp_path.rglob("meta.json"))) == len(list(export.glob("outputs/*/meta.json"))) + 1
    assert all(line.isprintable() and len(line) <= 100 for line in result.report().split("\n"))


def test_a_failure_in_a_secondary_output_leaves_no_export(result, tmp_path, monkeypatch):
    write_file = LocalFileSystem.pipe_file

    def fail_in_last_output(fs, path, content):
        if path.endswith("2-mask/meta.json"):
            raise OSError("No space left on device")
        write_file(fs, path, content)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", fail_in_last_output)
    with pytest.raises(OSError, match="No space"):
        result.save(tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_a_missing_output_is_an_error(result, tmp_path):
    export = Path(result.save(tmp_path / "export"))
    (export / "outputs/1-age/scores.npz").unlink()
    with pytest.raises(FileNotFoundError, match=r"1-age' is not a complete export"):
        load_result(export)


@pytest.mark.parametrize("outputs", [[], "ab", ["species", 1], ["species", "age", "age"]])
def test_an_invalid_list_of_outputs_is_an_error(result, outputs, tmp_path):
    meta = Path(result.save(tmp_path / "export"), "meta.json")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"outputs": outputs}))
    with pytest.raises(MCDropoutError, match="is damaged"):
        load_result(meta.parent)


def test_equality_pickling_and_moving_cover_every_output(result):
    assert pickle.loads(pickle.dumps(result)) == result
    assert result != replace_info(result, output_name="breed")
    assert result != replace(result, secondary_outputs={})
    assert result != combine_outputs({**result.outputs, "age": make_result("regression", 7)})
    assert all(output.index.is_meta and output.queue.is_meta for output in result.to("meta").outputs.values())


def test_the_report_has_a_section_for_each_output(result):
    primary, age, mask = result.report().split("\n\n")[:3]
    assert "'species' (multiclass), the primary one of 3" in primary
    assert age.startswith("Secondary output 'age' (regression)")
    assert f"{result.outputs['age'].summary['rmse']:.4f}" in age
    assert f"{result.outputs['mask'].summary['accuracy']:.2%} of 180 pixels" in mask


def test_a_history_follows_any_output(result, tmp_path):
    for step in (10, 20):
        result.save(tmp_path / f"epoch=0-step={step}")
    history = load_history(tmp_path, output="age")
    assert history.steps.tolist() == [10, 20]
    assert history.epistemic_variance.equal(result.outputs["age"].epistemic_variance.expand(2, -1))
    assert load_history(tmp_path, output="species").bald.equal(load_history(tmp_path).bald)
    with pytest.raises(MCDropoutError, match=r"no output 'height'.*'species', 'age', 'mask'"):
        load_history(tmp_path, output="height")
