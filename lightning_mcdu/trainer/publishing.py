"""Publishing of results to the Trainer's monitors, to its loggers and to files. No failure here stops training."""

import math
import posixpath
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from lightning_mcdu.errors import describe_error
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.dashboards import DASHBOARDS, Dashboard, Pictures, render_images
from lightning_mcdu.reporting.directories import reserve_directory
from lightning_mcdu.reporting.export import complete_export, write_export
from lightning_mcdu.reporting.maps import MapStore
from lightning_mcdu.reporting.text import render_report
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.checks import find_monitored_keys
from lightning_mcdu.trainer.export_paths import ExportedMaps, format_dataset_path, format_export_path, get_run_directory
from lightning_mcdu.trainer.logger_keys import KeyPrefixes
from lightning_mcdu.trainer.namespaces import Trainer, get_classes
from lightning_mcdu.trainer.sample_archive import ARCHIVE_ACTION, SampleArchive

_MAX_DRAWING_FRACTION = 0.02  # of the duration of `fit`
_MISSING_MAPS = (
    "MC dropout's export lacks the maps of some samples. Each rank writes its own, so on several machines `export_dir` "
    "must be on storage that they share."
)


def _needs_portable_keys(logger: object) -> bool:
    return isinstance(logger, get_classes("loggers", "MLFlowLogger"))


class Publisher:
    """Serves one call of ``fit``, ``validate``, ``test`` or ``predict``. All ranks must create it.

    It holds the Trainer weakly, because a result's maps refer to the publisher and may outlive the run.
    """

    def __init__(self, trainer: Trainer, name: str, export_dir: str | None) -> None:
        self.name = name
        self._is_rank_zero = trainer.is_global_zero
        self._trainer = weakref.proxy(trainer)
        self._warned_topics: set[str] = set()
        self._export_dir = export_dir
        if not export_dir and not internals.get_fast_dev_run(trainer) and self._is_rank_zero:
            with self.guard("find the run's directory"):
                self._export_dir = posixpath.join(get_run_directory(trainer), name)
        self._reserved_maps: dict[str, ExportedMaps] = {}  # by dataset name, on rank 0, since the last `publish`
        self._archives: dict[str, SampleArchive] = {}  # by dataset name
        self._logged_keys: set[str] = set()
        self._dashboards: dict[int, Dashboard] = {}  # by the id of their logger
        self._text_prefixes = KeyPrefixes(name, is_portable=False)  # monitors and most loggers use these
        self._portable_prefixes = KeyPrefixes(name, is_portable=True)
        self._portable_keys: dict[str, str] = {}  # of the scalars, by text key
        self._pending_scalars: Mapping[str, float] = {}  # those that the Trainer will not log itself
        self._pending_outputs: list[tuple[dict[str, Tensor], dict[str, Tensor]]] = []  # a loop's dict, and additions
        self._pending_reports: list[tuple[Record, str]] = []
        self._pending_pictures: tuple[list[Record], int] | None = None  # the results and their step
        self._start_time = perf_counter()
        self._drawing_seconds = 0.0

    def warn(self, message: str) -> None:
        """Warn once, on rank 0."""
        if self._is_rank_zero:
            self._warn_once(message, message)

    def open_maps(self, dataset_name: str, epoch: int | None, step: int | None) -> MapStore:
        """Return the store in the dataset's next export to which each rank writes its maps. All ranks must call it."""
        export_path = None
        if self._export_dir and self._is_rank_zero and not self._trainer.sanity_checking:
            with self.guard(f"export to {self._export_dir!r}"):
                export_path = reserve_directory(format_export_path(self._export_dir, dataset_name, epoch, step))
        export_path = self._trainer.strategy.broadcast(export_path)
        if not export_path:
            return MapStore.create_temporary()
        maps = ExportedMaps(export_path, partial(self.guard, "write the maps"))
        if self._is_rank_zero:
            self._reserved_maps[dataset_name] = maps
        return maps

    def get_archive(self, dataset_name: str) -> SampleArchive:
        """Return the archive of the dataset's thumbnails and texts. It writes only on rank 0."""
        if dataset_name not in self._archives:
            directory = None
            if self._export_dir and self._is_rank_zero:
                directory = format_dataset_path(self._export_dir, dataset_name)
            self._archives[dataset_name] = SampleArchive(directory)
        return self._archives[dataset_name]

    def publish(self, results: Sequence[Record], skipped_names: Sequence[str] = (), in_hook: bool = True) -> None:
        """Log the scalars and write the exports. ``write`` sends the reports to the loggers.

        Args:
            results: One for each dataset that was scored.
            skipped_names: The datasets that could not be scored in this evaluation.
            in_hook: Whether this is the end of a validation, test or training epoch. If not, all is written at once.
        """
        if self._trainer.sanity_checking:
            return
        self.write()
        with self.guard("log its scalars"):
            self._log_scalars(results, skipped_names, in_hook)
        reserved_maps, self._reserved_maps = self._reserved_maps, {}
        for result in results if self._is_rank_zero else ():
            report = ""
            with self.guard("render its report"):
                report = render_report(result)
            self._pending_reports.append((result, report))
            self._export(result, report, reserved_maps.pop(str(result.info.name), None))
        for maps in reserved_maps.values():  # of the datasets that failed
            maps.discard()
        if not in_hook:
            self.write()
            self.write_pictures()

    def write(self) -> None:
        """Send the pending scalars and reports to the loggers, at the step of the Trainer's epoch-end scalars.

        During ``fit``, pictures are postponed while they would exceed their fraction of the time.
        """
        trainer = self._trainer
        scalars, self._pending_scalars = self._pending_scalars, {}
        reports, self._pending_reports = self._pending_reports, []
        while self._pending_outputs:
            loop_outputs, additions = self._pending_outputs.pop()
            loop_outputs.update(additions)
        if not (scalars or reports) or not trainer.loggers:
            return
        step = trainer.global_step
        if not trainer.predicting:
            with self.guard("find the loggers' step"):
                step = internals.get_logged_step(trainer)
        for logger in trainer.loggers if scalars else ():
            with self.guard(f"write to {type(logger).__name__}"):
                renamed_keys = self._portable_keys if _needs_portable_keys(logger) else {}
                logger.log_metrics({renamed_keys.get(key, key): value for key, value in scalars.items()}, step)
                logger.save()
        for logger_name, dashboard in self._find_dashboards():
            for result, report in reports:
                for key, output in self._get_prefixes(dashboard.logger).get_outputs_by_prefix(result).items():
                    with self.guard(f"write to {logger_name}"):
                        dashboard.write(key, output, report if output is result else render_report(output), step)
        self._pending_pictures = [result for result, _ in reports], step
        drawing_budget_seconds = _MAX_DRAWING_FRACTION * (perf_counter() - self._start_time)
        if trainer.state.fn != "fit" or self._drawing_seconds <= drawing_budget_seconds:
            self.write_pictures()

    def write_pictures(self) -> None:
        """Send the pictures of the latest results to the loggers, if they are still pending."""
        if not self._pending_pictures:
            return
        results, step = self._pending_pictures
        self._pending_pictures = None
        start = perf_counter()
        dashboards = list(self._find_dashboards())
        for result in results if dashboards else ():
            pictures: list[Pictures] = []  # of each output
            for output in result.outputs.values():
                pictures.append({})
                with self.guard("draw its pictures"):
                    pictures[-1] = render_images(output)
            for logger_name, dashboard in dashboards:
                keys = self._get_prefixes(dashboard.logger).get_outputs_by_prefix(result)
                for key, output_pictures in zip(keys, pictures, strict=True):
                    with self.guard(f"write to {logger_name}"):
                        dashboard.write_pictures(key, output_pictures, step)
        self._drawing_seconds += perf_counter() - start

    def _get_prefixes(self, logger: object) -> KeyPrefixes:
        return self._portable_prefixes if _needs_portable_keys(logger) else self._text_prefixes

    def _collect_scalars(self, results: Sequence[Record]) -> dict[str, float]:
        """Return the summaries by text key, and store the portable keys that differ from those."""
        scalars: dict[str, float] = {}
        for result in results:
            outputs = self._text_prefixes.get_outputs_by_prefix(result)
            portable_prefixes = self._portable_prefixes.get_outputs_by_prefix(result)
            for (prefix, output), portable_prefix in zip(outputs.items(), portable_prefixes, strict=True):
                scalars |= {f"{prefix}/{name}": value for name, value in output.summary.items()}
                if portable_prefix != prefix:
                    self._portable_keys |= {f"{prefix}/{name}": f"{portable_prefix}/{name}" for name in output.summary}
        return scalars

    def _log_scalars(self, results: Sequence[Record], skipped_names: Sequence[str], in_hook: bool) -> None:
        """Log the summaries on all ranks. A monitored key that is undefined this time gets NaN, not its last value."""
        trainer = self._trainer
        scalars = self._collect_scalars(results)
        for key in find_monitored_keys(trainer, self.name):
            skipped_name = next((name for name in skipped_names if key.startswith(f"{self.name}/{name}/")), None)
            if key in self._logged_keys or skipped_name:
                scalars.setdefault(key, math.nan)
            if skipped_name and (portable_key := self._portable_prefixes.convert_key(skipped_name, key)) != key:
                self._portable_keys[key] = portable_key
        values = torch.tensor(list(scalars.values()), dtype=torch.float32, device="cpu")
        tensors = dict(zip(scalars, values.unbind(), strict=True))
        internals.replace_metrics(trainer, self._logged_keys, tensors)
        self._logged_keys.update(scalars)
        if in_hook and trainer.evaluating:
            withheld_keys = self._add_loop_outputs(tensors)
            scalars = {key: scalars[key] for key in withheld_keys}
        if scalars and self._is_rank_zero:
            # At the end of `fit`, `current_epoch` has already been incremented.
            epochs = (result.info.epoch for result in results if result.info.epoch is not None)
            self._pending_scalars = {**scalars, "epoch": next(epochs, trainer.current_epoch)}

    def _add_loop_outputs(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Add ``tensors`` to what the loop logs and returns, and return the keys that it must not log.

        The Trainer sends the same keys to all loggers, and an error in one would end the run. So a key that a logger
        may reject is logged by ``write``, and only then added to what the loop returns.
        """
        text_loggers = get_classes("loggers", "TensorBoardLogger", "CSVLogger")
        accepts_text = all(isinstance(logger, text_loggers) for logger in self._trainer.loggers)
        withheld = {key: value for key, value in tensors.items() if key in self._portable_keys and not accepts_text}
        accepted = {key: value for key, value in tensors.items() if key not in withheld}
        loop_outputs = internals.add_evaluation_outputs(self._trainer, accepted)
        self._pending_outputs = [(outputs, withheld) for outputs in loop_outputs]
        return list(withheld)

    def _export(self, result: Record, report: str, reserved_maps: ExportedMaps | None) -> None:
        if not self._export_dir:
            return
        info = result.info
        with self.guard(f"export to {self._export_dir!r}"):
            if reserved_maps is None:
                export_path = format_export_path(self._export_dir, str(info.name), info.epoch, info.step)
                export_path = write_export(result, export_path, report)
            else:
                export_path = reserved_maps.export_path
                complete_export(result, export_path, report)
                outputs = [output for output in result.outputs.values() if isinstance(output.maps, MapStore)]
                if any(len(output.maps) < len(output) for output in outputs):
                    self.warn(_MISSING_MAPS)
            with self.guard(ARCHIVE_ACTION):
                self.get_archive(str(info.name)).link_export(result, export_path)

    def _find_dashboards(self) -> Iterator[tuple[str, Dashboard]]:
        """Yield the class name and the dashboard of each logger that accepts more than scalars."""
        for logger in self._trainer.loggers:
            for logger_name, dashboard_type in DASHBOARDS.items():
                if not isinstance(logger, get_classes("loggers", logger_name)):
                    continue
                if id(logger) not in self._dashboards:
                    with self.guard(f"write to {logger_name}"):
                        self._dashboards[id(logger)] = dashboard_type(logger, internals.get_logger_prefix(logger))
                if dashboard := self._dashboards.get(id(logger)):
                    yield logger_name, dashboard

    def _warn_once(self, message: str, topic: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warnings.warn(message, stacklevel=4)

    @contextmanager
    def guard(self, action: str) -> Iterator[None]:
        """Convert any exception to one warning for each ``action``, on the rank where it occurs."""
        try:
            yield
        except Exception as error:
            self._warn_once(f"MC dropout could not {action}: {describe_error(error)}. The run continues.", action)
