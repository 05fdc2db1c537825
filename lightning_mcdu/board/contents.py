"""Read the thumbnails, texts and maps of samples."""

import json
import logging
import posixpath
import struct
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lightning_mcdu.board.exports import ExportView, find_sorted_rows
from lightning_mcdu.board.storage import Array, ArrayFile
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.reporting.export import MAPS_DIRECTORY
from lightning_mcdu.reporting.sample_store import (
    LINK_FILE,
    STORE_FORMAT_VERSION,
    Content,
    decode_content,
    format_file_name,
    get_store_directory,
)

_MAP_NAMES = ("pred", "aleatoric", "epistemic")

_log = logging.getLogger(__name__)


def read_contents(export: ExportView, index: Array) -> tuple[list[Content], str | None]:
    """Return the content of each sample in ``index`` and, if the dataset's store is unreadable, the cause."""
    stored: dict[int, Content] = {}
    warning = None
    try:
        stored.update(_read_store(export.primary, index))
    except (MCDropoutError, OSError, struct.error) as error:
        warning = f"Some thumbnails or texts could not be read. {describe_error(error)}"
    texts = _read_previews(export)
    images = _read_gallery(export, "image")
    contents = []
    for sample in index.tolist():
        image, text = stored.get(sample, Content())
        if image is None and sample in images:
            image = np.moveaxis(images[sample], 0, -1)
        contents.append(Content(image, texts.get(sample, text)))
    return contents, warning


def _read_store(export: ExportView, index: Array) -> Iterator[tuple[int, Content]]:
    storage = export.storage
    directory = get_store_directory(posixpath.dirname(export.directory))
    slices_by_shard = defaultdict(list)
    for name in _read_table_names(export):
        table = ArrayFile(storage, directory, name)
        rows = find_sorted_rows(table.read_array("index"), index)
        locations = table.read_array("location")[rows[rows >= 0]]
        for sample, (shard, start, stop) in zip(index[rows >= 0].tolist(), locations.tolist(), strict=True):
            slices_by_shard[shard].append((sample, start, stop))
    for shard, slices in slices_by_shard.items():
        arrays = ArrayFile(storage, directory, format_file_name("shard", shard))
        with arrays.open() as file:
            for sample, start, stop in slices:
                yield sample, decode_content(arrays.read_rows(file, "data", start, stop).tobytes())


def _read_table_names(export: ExportView) -> list[str]:
    try:
        with export.storage.open_file(export.directory, LINK_FILE) as file:
            link = json.load(file)
            names = list(map(posixpath.basename, link["tables"]))
            is_newer = link["format_version"] > STORE_FORMAT_VERSION
    except FileNotFoundError:  # the export has no stored samples
        return []
    if is_newer:
        raise MCDropoutError("They have a newer format. Upgrade lightning_mcdu.")
    return names


def _read_previews(export: ExportView) -> dict[int, str]:
    if "preview_index" not in export.scores.checksums:
        return {}
    return dict(zip(export.read_array("preview_index").tolist(), export.read_texts("preview"), strict=False))


def _read_gallery(export: ExportView, layer: str) -> dict[int, Array]:
    if f"gallery/{layer}" not in export.scores.checksums:
        return {}
    index = export.read_array("picks" if export.info.gallery_ranking == "picks" else "queue").tolist()
    return dict(zip(index, export.read_array(f"gallery/{layer}"), strict=False))


def read_maps(export: ExportView, index: int) -> dict[str, Array]:
    """Return a sample's ``pred``, ``aleatoric`` and ``epistemic`` maps: at full size, from the gallery, or none."""
    if export.has_maps:
        try:
            arrays = ArrayFile(export.storage, f"{export.directory}/{MAPS_DIRECTORY}", f"{index}.npz")
            return {name: arrays.read_array(name) for name in _MAP_NAMES if name in arrays.checksums}
        except FileNotFoundError:  # users may delete the maps to save space
            _log.info("The export %r has no maps of sample %d.", export.directory, index)
    layers = {name: _read_gallery(export, name) for name in _MAP_NAMES}
    return {name: maps[index] for name, maps in layers.items() if index in maps}
