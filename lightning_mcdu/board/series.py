"""The exports of one dataset of one run: one for each validation."""

from typing import NamedTuple

from lightning_mcdu.board.exports import ArrayCache, ExportView
from lightning_mcdu.board.storage import Entry, Storage
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.reporting.lineage import EXPORT_NAME, get_natural_sort_key, select_latest_training


class Validation(NamedTuple):
    """An export or, if it cannot be opened, the cause. ``modified`` changes when a file is added to it."""

    name: str
    modified: float
    export: ExportView | None
    error: str | None = None


class Series:
    """The exports in ``directory``. It may be used by several threads, while a run adds exports."""

    def __init__(self, storage: Storage, cache: ArrayCache, directory: str) -> None:
        self._storage = storage
        self._cache = cache
        self._directory = directory
        self._validations: dict[str, Validation] = {}

    def list_validations(self) -> list[Validation]:
        """Return the complete exports, ordered by the start of their ``fit`` and then by name."""
        entries = (entry for entry in self._storage.list_directory(self._directory) if entry.is_directory)
        validations = list(filter(None, map(self._open_validation, entries)))
        self._validations = {validation.name: validation for validation in validations}
        start_times = {each.name: each.export.info.fit_started for each in validations if each.export}
        last_start = max(filter(None, start_times.values()), default="")
        return sorted(validations, key=lambda each: (start_times.get(each.name) or last_start, _get_name_key(each)))

    def _open_validation(self, entry: Entry) -> Validation | None:
        known = self._validations.get(entry.name)
        if known and known.export and known.modified == entry.modified:
            return known
        try:
            export = ExportView(self._storage, self._cache, f"{self._directory}/{entry.name}")
        except FileNotFoundError:  # it is still being written, or is not an export
            return None
        except (MCDropoutError, OSError) as error:
            return Validation(entry.name, entry.modified, None, describe_error(error))
        return Validation(entry.name, entry.modified, export)

    def get_export(self, name: str) -> ExportView:
        """Return the export in the subdirectory ``name``. Raise ``MCDropoutError`` if it is absent or damaged."""
        if name not in self._validations:
            self.list_validations()
        if (validation := self._validations.get(name)) is None:
            raise MCDropoutError(f"The set has no validation {name!r}.")
        if validation.export is None:
            raise MCDropoutError(validation.error)
        return validation.export

    def list_lineage(self, export: ExportView) -> list[ExportView]:
        """Return the primary exports of the training run of ``export``, one for each step, in ascending order."""
        primary = export.primary
        if primary.info.step is None:
            return [primary]
        exports = {each.export.directory: each.export for each in self.list_validations() if each.export}
        start_time = primary.info.fit_started or ""
        candidates = [
            (directory, each.info)
            for directory, each in exports.items()
            if each.info.step is not None
            and each.info.task == primary.info.task
            and (each.info.fit_started or "") <= start_time
        ]
        lineage = [exports[directory] for directory, _ in select_latest_training(candidates, warns=False)]
        by_step = {(each.info.step or 0, each.info.epoch or 0): each for each in (*lineage, primary)}
        return [by_step[key] for key in sorted(by_step)]


def _get_name_key(validation: Validation) -> tuple[int, list[str | int]]:
    match = EXPORT_NAME.fullmatch(validation.name)
    return int(match[2]) if match else 0, get_natural_sort_key(validation.name)
