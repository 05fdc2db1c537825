"""The locations of a Trainer's exports, and the map stores inside them that all ranks write to."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import override
from urllib.parse import quote

from torch import Tensor

from lightning_mcdu.reporting.directories import remove_directory
from lightning_mcdu.reporting.export import MAPS_DIRECTORY, get_output_directory
from lightning_mcdu.reporting.maps import MapStore
from lightning_mcdu.trainer.logger_keys import encode_name
from lightning_mcdu.trainer.namespaces import Trainer, get_classes

_MAX_FILE_NAME_LENGTH = 255


def get_run_directory(trainer: Trainer) -> str:
    """Return the directory in which ``ModelCheckpoint`` puts "checkpoints". Only rank 0 knows it."""
    logger = trainer.logger
    if logger is None:
        return trainer.default_root_dir
    if isinstance(logger, get_classes("loggers", "TensorBoardLogger", "CSVLogger")):
        return str(logger.log_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return f"{os.fspath(logger.save_dir or trainer.default_root_dir)}/{logger.name}/{version}"


def format_dataset_path(export_dir: str, dataset_name: str) -> str:
    """Return the directory for all exports of one dataset."""
    directory_name = quote(dataset_name, safe=" =+,", errors="surrogatepass")
    if len(directory_name) > _MAX_FILE_NAME_LENGTH:
        directory_name = encode_name(dataset_name)
    return f"{export_dir}/{directory_name}"


def format_export_path(export_dir: str, dataset_name: str, epoch: int | None, step: int | None) -> str:
    """Return the directory for one dataset at one validation."""
    return f"{format_dataset_path(export_dir, dataset_name)}/epoch={epoch}-step={step}"


class ExportedMaps(MapStore):
    """The maps in the reserved directory of an export. If they cannot be written, the dataset is still scored.

    Args:
        export_path: The export's directory.
        guard: Returns a context that converts an error to a warning.
    """

    def __init__(self, export_path: str, guard: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(f"{export_path}/{MAPS_DIRECTORY}")
        self.export_path = export_path
        self._guard = guard

    def open_secondary(self, output_names: Sequence[str], name: str) -> ExportedMaps:
        """Return the store of the secondary output ``name`` in the same export."""
        return ExportedMaps(get_output_directory(self.export_path, output_names, name), self._guard)

    @override
    def write(self, index: Tensor, maps: Mapping[str, Tensor]) -> None:
        with self._guard():
            super().write(index, maps)

    @override
    def renumber(self, old: Tensor, new: Tensor) -> None:
        with self._guard():
            try:
                super().renumber(old, new)
            except Exception:  # some maps would be under another sample's index
                super().discard()
                raise

    @override
    def discard(self) -> None:
        with self._guard():
            remove_directory(self.export_path)


def open_output_maps(primary_maps: MapStore, output_names: Sequence[str], name: str) -> MapStore:
    """Return the store of the output ``name``, beside that of the primary output."""
    if name == output_names[0]:
        return primary_maps
    if isinstance(primary_maps, ExportedMaps):
        return primary_maps.open_secondary(output_names, name)
    return MapStore.create_temporary()
