"""Write a record as a directory of files, and read it back. docs/exports.md describes the format."""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import IO, Any

lazy import torch
lazy from torch import Tensor

from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.record import Record, RunInfo, Site
from lightning_mcdu.reporting.cells import get_ranking_values
from lightning_mcdu.reporting.coco import COCO_FILE_NAME, render_coco
from lightning_mcdu.reporting.directories import Files, open_filesystem, write_directory, write_files
from lightning_mcdu.reporting.spreadsheet import render_csv
lazy from lightning_mcdu.reporting.arrays import decode_npz, encode_npz, encode_texts, pop_texts
lazy from lightning_mcdu.reporting.maps import MapStore, encode_map_files
lazy from lightning_mcdu.reporting.text import render_report

FORMAT_VERSION = 3
MAPS_DIRECTORY = "maps"
_PREVIOUS_FORMAT_VERSION = 2  # an export has the lowest version that can hold it
_MAX_SLUG_LENGTH = 40
_REQUIRED_SETTINGS = {"task", "num_passes"}
NON_COLUMN_ARRAYS = ("queue", "picks", "id_text", "id_lengths", "preview_index", "preview_text", "preview_lengths")


def write_export(record: Record, directory: str, report: str | None = None) -> str:
    """Write ``record`` to a path or fsspec URL, and return the location. An existing name gets ``-v1``, ``-v2``, ...

    ``report`` is the record's text report, if the caller has already rendered it.
    """
    return write_directory(directory, chain(_encode_maps(record), _encode_files(record, report)))


def complete_export(record: Record, directory: str, report: str) -> None:
    """Add the remaining files to a reserved ``directory`` that already holds the maps of the primary output."""
    write_files(directory, _encode_files(record, report))


def read_export[R: Record](directory: str, record_type: type[R]) -> R:
    """Read an export with all its outputs. Nothing is unpickled, and maps are read on access.

    Raises:
        FileNotFoundError: If ``directory`` holds no export, or an incomplete one.
        MCDropoutError: If the export is damaged, or of a newer format.
    """
    meta = read_meta(directory)
    with open_export_file(directory, "scores.npz") as file:
        scores = file.read()
        if zlib.crc32(scores) != meta["scores_crc32"]:
            raise MCDropoutError("scores.npz is not the file that was written with this meta.json")
        record = _decode_record(meta, decode_npz(io.BytesIO(scores)), directory, record_type)
    secondary_outputs = {}
    for name in meta["outputs"][1:]:
        output = read_export(get_output_directory(directory, meta["outputs"], name), record_type)
        secondary_outputs[name] = replace(output, info=replace(output.info, output_name=name))
    return replace(record, secondary_outputs=secondary_outputs)


def read_meta(directory: str) -> dict[str, Any]:
    """Return the validated meta.json, with ``settings`` as a ``RunInfo``. Raises what ``read_export`` raises."""
    with open_export_file(directory, "meta.json") as file:
        meta = json.load(file)
        if (version := meta["format_version"]) <= FORMAT_VERSION:
            return _decode_meta(meta)
    raise MCDropoutError(
        f"The export in {directory!r} has the newer format version {version}, and this lightning_mcdu reads up to "
        f"{FORMAT_VERSION}. Upgrade the package."
    )


def read_columns(directory: str, names: Iterable[str]) -> dict[str, Tensor]:
    """Read only the columns in ``names`` that the export has, each ``[samples, ...]`` and ordered by ``index``."""
    with open_export_file(directory, "scores.npz") as file:
        return decode_npz(file, (name for name in names if name not in NON_COLUMN_ARRAYS))


def read_ids(directory: str) -> Sequence[int | str]:
    """Read only the sample ids of an export, ordered by ``index``."""
    with open_export_file(directory, "scores.npz") as file:
        arrays = decode_npz(file, ["id", "id_text", "id_lengths"])
        return arrays["id"].tolist() if "id" in arrays else pop_texts("id", arrays)


def get_output_directory(directory: str, output_names: Sequence[str], name: str) -> str:
    """Return the location of the output ``name`` in the export ``directory``, whose outputs are ``output_names``."""
    if name not in output_names:
        raise MCDropoutError(f"The export in {directory!r} has no output {name!r}; its outputs are {output_names}.")
    index = output_names.index(name)
    return f"{directory.rstrip('/')}/{_format_output_path(index, name)}" if index else directory


def _format_output_path(index: int, name: str) -> str:
    """Return a path that is valid on every filesystem. ``index`` makes it unique, and meta.json has the exact name."""
    slug = re.sub(r"\W", "_", name[:_MAX_SLUG_LENGTH], flags=re.ASCII)
    return f"outputs/{index}-{slug}"


@contextmanager
def open_export_file(directory: str, name: str) -> Iterator[IO[bytes]]:
    """Open one file of an export, and report any error in decoding it as a damaged export."""
    fs, path = open_filesystem(directory)
    try:
        with fs.open(f"{path.rstrip('/')}/{name}", "rb") as file:
            yield file
    except FileNotFoundError, NotADirectoryError:
        raise FileNotFoundError(
            f"{directory!r} is not a complete export: it has no {name}. Pass the directory that holds meta.json and "
            "scores.npz, such as <export_dir>/val/epoch=0-step=100."
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MCDropoutError(f"The export in {directory!r} is damaged ({describe_error(error)}).") from error


def _encode_maps(record: Record) -> Files:
    return ((f"{MAPS_DIRECTORY}/{name}", content) for name, content in encode_map_files(record.maps))


def _encode_files(record: Record, report: str | None) -> Files:
    """Yield every file except the primary output's maps. meta.json is last, since it marks an export as complete."""
    for index, (name, output) in enumerate(record.secondary_outputs.items(), 1):
        for path, content in chain(_encode_maps(output), _encode_files(output, None)):
            yield f"{_format_output_path(index, name)}/{path}", content
    scores = encode_npz(_encode_tensors(record))
    settings = {key: value for key, value in vars(record.info).items() if key != "output_name"}
    if not record.info.absent_scores:
        del settings["absent_scores"]
    needs_latest_version = record.secondary_outputs or record.info.absent_scores or "novelty" in record.columns
    meta = {
        "format_version": FORMAT_VERSION if needs_latest_version else _PREVIOUS_FORMAT_VERSION,
        "settings": settings,
        # JSON has no NaN or infinity.
        "summary": {key: value if math.isfinite(value) else str(value) for key, value in record.summary.items()},
        "scores_crc32": zlib.crc32(scores),
        "num_maps": len(record.maps),
    }
    if record.secondary_outputs:
        meta["outputs"] = list(record.outputs)
    yield "scores.npz", scores
    yield "picks.csv", render_csv(get_ranking_values(record, record.picks))
    if record.detections:
        yield COCO_FILE_NAME, render_coco(record)
    yield "report.txt", f"{render_report(record) if report is None else report}\n".encode()
    yield "meta.json", f"{json.dumps(meta, indent=2, allow_nan=False, default=vars)}\n".encode()


def _encode_tensors(record: Record) -> dict[str, Tensor]:
    tensors = {**record.columns, "queue": record.queue, "picks": record.picks}
    tensors |= {f"tables/{name}": table for name, table in record.tables.items()}
    tensors |= {f"gallery/{name}": images for name, images in record.gallery.items()}
    tensors |= encode_texts("id", record.id) if isinstance(record.id, tuple) else {"id": record.id}
    if record.previews:
        tensors["preview_index"] = torch.tensor(list(record.previews))
        tensors |= encode_texts("preview", list(record.previews.values()))
    return tensors


def _decode_record[R: Record](
    meta: dict[str, Any], tensors: dict[str, Tensor], directory: str, record_type: type[R]
) -> R:
    groups: dict[str, dict[str, Tensor]] = {"": {}, "tables": {}, "gallery": {}}
    for key, tensor in tensors.items():
        group, _, name = key.rpartition("/")
        groups[group][name] = tensor
    columns = groups[""]
    queue = columns.pop("queue")
    picks = columns.pop("picks")
    ids = columns.pop("id") if "id" in columns else pop_texts("id", columns)
    previews = {}
    if "preview_index" in columns:
        previews = dict(zip(columns.pop("preview_index").tolist(), pop_texts("preview", columns), strict=True))
    summary = meta["summary"]
    if any(len(column) != len(ids) for column in columns.values()) or summary["num_samples"] != len(ids):
        raise MCDropoutError("its columns, ids and summary differ in the number of samples")
    if not torch.isin(torch.cat([queue, picks]), columns["index"]).all():
        raise MCDropoutError("its queue or picks contain indices that are not in the `index` column")
    maps = MapStore(f"{directory.rstrip('/')}/{MAPS_DIRECTORY}") if meta.get("num_maps") else {}
    return record_type(
        meta["settings"], columns, summary, queue, picks, ids, groups["tables"], groups["gallery"], previews, maps
    )


def _decode_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Validate meta.json, and restore the tuples, sites and non-finite numbers that JSON cannot represent."""
    summary = {key: value if isinstance(value, int) else float(value) for key, value in meta["summary"].items()}
    if "num_samples" not in summary or "scores_crc32" not in meta:
        raise MCDropoutError("meta.json lacks `num_samples` or `scores_crc32`")
    if missing := _REQUIRED_SETTINGS - meta["settings"].keys():
        raise MCDropoutError(f"its settings lack {' and '.join(sorted(missing))}")
    outputs = meta.get("outputs", [RunInfo.output_name])
    if outputs != list(dict.fromkeys(map(str, outputs))):
        raise MCDropoutError(f"`outputs` must be a list of distinct strings; got {outputs!r}")
    sequences: dict[str, Any] = {
        key: tuple(Site(**item) if isinstance(item, dict) else item for item in value)
        for key, value in meta["settings"].items()
        if isinstance(value, list)
    }
    info = RunInfo(**meta["settings"] | sequences, output_name=outputs[0])
    return meta | {"settings": info, "summary": summary, "outputs": outputs}
