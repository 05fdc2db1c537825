"""A pool that stores the labels themselves, and exchanges them with annotators through sheets."""

import mimetypes
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, Literal, override

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_mcdu.active.labelling import label_studio
from lightning_mcdu.active.labelling.csv_sheet import render_csv_sheet
from lightning_mcdu.active.labelling.ids import IdIndex
from lightning_mcdu.active.labelling.log import Log, Sheet
from lightning_mcdu.active.labelling.matching import match_rows
from lightning_mcdu.active.labelling.reading import check_numbers, read_file
from lightning_mcdu.active.labelling.revisions import FileReviser, revise_by_call
from lightning_mcdu.active.labelling.rows import SKIP, Pick, Row, Value, compute_checksum
from lightning_mcdu.active.labelling.samples import LabelledDataset, find_placeholder_keys, read_texts
from lightning_mcdu.active.labelling.schemas import check_result_task, make_schema
from lightning_mcdu.active.labelling.status import Status, compute_status
from lightning_mcdu.active.labelling.store import Store, encode_json, write_atomically
from lightning_mcdu.active.labelling.views import MaskedView
from lightning_mcdu.active.pool import ActivePool
from lightning_mcdu.data.views import share_with_workers
from lightning_mcdu.errors import MCDropoutError, check_choice
from lightning_mcdu.record import Record

_SUFFIXES = {"csv": ".csv", "label_studio": ".json"}


class LabellingProject(ActivePool):
    """An ``ActivePool`` of inputs without labels. It writes sheets, and stores their labels by sample id.

    Each round can run in a new process, and samples can be added, removed or reordered between rounds.
    ``unlabelled[i]`` is a sample of the dataset, and ``labelled[i]`` is one with its target appended.

    The target also replaces a placeholder: a tuple's one item that is 0, -1, -100, NaN or ``None`` in 32 evenly spaced
    samples, or a mapping's ``labels``, ``target`` or ``y``. Labels of ids that the dataset no longer has are kept, and
    count again when they return. Several processes may write to a project at once. Under DDP, call ``read_sheet`` on
    any rank between calls of ``fit``.

    The subdirectory ``.cache`` holds the latest predictions and the earlier orders of the ids. Without it, the next
    round has no fraction of changed predictions, and results from before the samples changed are rejected.

    Args:
        folder: A local directory for the labels and the sheets. It is created if it does not exist.
        dataset: All samples, without labels.
        ids: A stable name for each sample, such as its file name. Ids are compared as strings.
        class_names: The names in the order of the model's outputs; not for regression. Labels are stored by name, so
            classes can be added or reordered. Names must differ in more than letter case, and none may be "skip". For
            multilabel, none may be "none" or contain a semicolon.
        task: "multiclass" or "binary", whose target is a class index; "multilabel", whose target is a 0/1 vector; or
            "regression", whose target is one number.
        scoring_dataset: The same samples in the same order, without augmentation, for ``unlabelled`` to read.

    Raises:
        MCDropoutError: If ``folder`` is a URL, ``ids`` or ``class_names`` are ambiguous, there is not one id for each
            sample, or the stored labels are corrupt or include a class that is not in ``class_names``.
        TypeError: If ``ids`` or ``class_names`` is not a sequence, or a dataset has no length or no indices.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     LabellingProject(directory, ["meow", "woof"], ["a", "b"], ["cat", "dog"]).label({"b": "dog"})
        ...     reopened = LabellingProject(directory, ["woof", "meow"], ["b", "a"], ["cat", "dog"])
        >>> list(reopened.labelled), list(reopened.unlabelled)
        ([('woof', 1)], ['meow'])
    """

    ids: tuple[str, ...]
    labelled: MaskedView
    labelled_for_scoring: MaskedView
    unlabelled: MaskedView

    def __init__(
        self,
        folder: str | os.PathLike[str],
        dataset: Dataset[Any],
        ids: Iterable[object],
        class_names: Iterable[object] | Mapping[int, str] | None = None,
        *,
        task: Literal["multiclass", "binary", "multilabel", "regression"] = "multiclass",
        scoring_dataset: Dataset[Any] | None = None,
    ) -> None:
        super().__init__(dataset, scoring_dataset=scoring_dataset)
        if "://" in os.fspath(folder):
            raise MCDropoutError(f"`folder` must be a local or mounted directory, not a URL; got {folder!r}.")
        self.folder = Path(folder).expanduser().resolve()
        self.ids = _convert_to_strings("ids", ids)
        if len(self.ids) != self._size:
            raise MCDropoutError(
                f"`ids` must hold one id for each of the {self._size} samples of `dataset`; it has {len(self.ids)}."
            )
        self._id_index = IdIndex(self.ids)
        self._schema = make_schema(task, _convert_class_names(class_names))
        self.task = self._schema.task
        self.class_names = self._schema.class_names
        self._store = Store(self.folder, self._id_index)
        self._targets = share_with_workers(self._schema.allocate_targets(self._size))
        placeholder_keys = find_placeholder_keys(dataset, self._size, self._schema)
        labelled_dataset = LabelledDataset(dataset, self._targets, self._schema, placeholder_keys)
        self._order: list[int] = []  # the samples with a label, in the order in which they first had one
        self.labelled = MaskedView(self, labelled_dataset, self._size, self._order)
        self.labelled_for_scoring = MaskedView(self, self.scoring_dataset, self._size, self._order)
        self.unlabelled = MaskedView(self, self.scoring_dataset, self._size, None)
        self._applied_log: Log | None = None
        self._applied_count = 0  # the labels of that log that the views reflect
        self.load_state_dict({})
        self._store.save_ids(self.fingerprint, self.ids)

    @cached_property
    @override
    def fingerprint(self) -> str:
        """A hash of all ids, in their order."""
        return compute_checksum(encode_json(self.ids))

    def write_sheet(
        self,
        result: Record,
        format: Literal["csv", "label_studio"] = "csv",
        *,
        url_prefix: str = label_studio.LOCAL_FILES_PREFIX,
        validation: Record | None = None,
    ) -> Path:
        """Write the picks of ``result`` to a sheet for an annotator. An existing file is never replaced.

        Until new labels arrive, further sheets belong to the same round, as in ``round-001-v1.csv``.

        Args:
            result: From scoring ``unlabelled``, in this process or an earlier one.
            format: "csv", or "label_studio" for tasks to import, with their labelling configuration in an XML file.
            url_prefix: For Label Studio, the prefix that turns the id of an image, audio or video file into a URL.
            validation: The same model's result on labelled validation data, for ``status``. It is not needed if
                ``result`` was scored with validation data.

        Returns:
            The path of the new sheet, or of this round's existing sheet with the same picks.

        Raises:
            MCDropoutError: If ``format`` is unknown, or ``result`` is of other data, has no unlabelled pick, or
                predicts labels that the sheet cannot hold, such as masks.
            TypeError: If ``result`` is not a result.

        Example:
            >>> import tempfile
            >>> from lightning_mcdu import estimate_uncertainty
            >>> model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 2))
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     project = LabellingProject(directory, torch.eye(3), ["a", "b", "c"], ["cat", "dog"])
            ...     result = estimate_uncertainty(model, project.unlabelled, acquisition="margin", progress=False)
            ...     project.write_sheet(result).name
            'round-001.csv'
        """
        check_choice("format", format, _SUFFIXES)
        picks, predictions = self._read_result(result)
        validation_scores = _read_validation_scores(result, validation)
        with self._store.lock_log() as log:
            picks = [pick for pick in picks if pick.id not in log.history]
            if not picks:
                raise MCDropoutError(
                    "This result has no pick that still needs a label. Score `project.unlabelled` again, with an "
                    "`acquisition` rule."
                )
            round_number = log.next_round
            ids = [pick.id for pick in picks]
            model_version = None if format == "csv" else label_studio.get_model_version(log.sheets)
            if model_version is None:
                content = render_csv_sheet(picks)
            else:
                content = label_studio.render_tasks(picks, url_prefix, model_version)
            _warn_of_invisible_picks(picks, None if format == "csv" else url_prefix)
            for sheet in log.sheets:
                path = self.folder / sheet.file
                is_same = (sheet.round, sheet.picks, path.suffix) == (round_number, ids, _SUFFIXES[format])
                # A CSV sheet may have been filled in. Tasks are written anew for another `url_prefix`.
                if is_same and path.exists() and (format == "csv" or label_studio.has_same_data(path, content)):
                    return path
            path = self._find_unused_path(log, round_number, _SUFFIXES[format])
            if format == "label_studio":
                write_atomically(path.with_suffix(".xml"), label_studio.render_config(picks, self._schema))
            write_atomically(path, content)
            entry = Sheet(
                path.name,
                round_number,
                changed=self._compare_predictions(self._store.load_predictions(round_number - 1), predictions),
                picks=ids,
                suggestions=[predictions[sample_id] for sample_id in ids] if predictions else None,
                validation=validation_scores,
                acquisition=result.info.acquisition,
                model_version=model_version,
            )
            self._store.save_predictions(round_number, predictions)
            self._store.append([entry])
        return path

    def read_sheet(
        self, path: str | os.PathLike[str], *, encoding: str = "utf-8", control: str = label_studio.CONTROL_NAME
    ) -> int:
        """Import the labels of a sheet or of a Label Studio export.

        A label is a class name in any letter case, several separated by semicolons for multilabel, a number for
        regression, or "skip". Empty cells are ignored. A number such as ``1,234`` is an error unless the file's other
        numbers show what the separator means. Only the columns ``id`` and ``label`` are required, and each worksheet
        that has both is read. A text file may have 500 MB. A workbook may have 20 MB, or 200 MB unpacked, and 10
        million cells in all worksheets together.

        Reading a sheet is idempotent, and the latest decision on a sample counts. A label does not replace the current
        one if its cell is unchanged since the file was last read, if it repeats an old label in a copy of an earlier
        file, or if the file was saved over a minute before the current label was decided. For Label Studio, the
        annotation's ``updated_at`` decides. An outdated label, or one that overrules another source, gets a warning.
        A sheet that was typed by hand counts as an earlier one if it has more than half of its ids.

        A Label Studio task without a ``sample_id``, as a synced storage creates, is matched by the end of its URL.

        Args:
            path: A CSV, .xlsx or .ods sheet; a JSON, JSON-MIN or CSV export; or a file of target storage.
            encoding: The encoding of a text file.
            control: For Label Studio, the name of the control whose answers are the labels.

        Returns:
            The number of labels that were added or corrected.

        Raises:
            MCDropoutError: If the file is too large or cannot be parsed, or a row has an unknown id or class, or
                contradicts another. The message names the rows, and no label is imported.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     project = LabellingProject(directory, ["meow", "woof"], ["a", "b"], ["cat", "dog"])
            ...     sheet = Path(directory, "sheet.csv")
            ...     _ = sheet.write_text("id,label\\nb,Dog")
            ...     project.read_sheet(sheet), project.read_sheet(sheet)
            (1, 0)
        """
        path = Path(path).expanduser().resolve()
        name = (path.relative_to(self.folder) if path.is_relative_to(self.folder) else path).as_posix()
        modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        with self._store.lock_log() as log:
            try:
                rows = read_file(path, encoding, control, self._id_index, self._schema)
                rows = match_rows(rows, self._id_index, log.id_by_key, self._schema)
            except MCDropoutError as error:
                raise MCDropoutError(f"No label was imported from {path}. {error}") from error.__cause__
            revision = FileReviser(log, rows, self._schema, name, modified).revise()
            for message in revision.warnings:  # before saving, since a filter may turn them into errors
                warnings.warn(message, stacklevel=2)
            self._store.append(revision.entries)
            self._update_views(log)
        return revision.changed_count

    @override
    def label(self, picks: Mapping[Any, Any] | Any) -> None:
        """Set or correct labels without a sheet.

        Args:
            picks: A mapping from ids to labels: a class name, a list of them for multilabel, a number for regression,
                or "skip".

        Raises:
            MCDropoutError: If ``picks`` is not a mapping, or has an unknown id or class.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     project = LabellingProject(directory, ["meow", "woof"], ["a", "b"], ["cat", "dog"])
            ...     project.label({"a": "cat", "b": "skip"})
            >>> list(project.labelled), list(project.unlabelled)
            ([('meow', 0)], [])
        """
        if not isinstance(picks, Mapping):
            raise MCDropoutError(
                "A LabellingProject needs the labels themselves. Use `write_sheet(result)` and `read_sheet(path)`, or "
                "pass a mapping from ids to class names."
            )
        labels = (_convert_label(label, self._schema.task) for label in picks.values())
        pairs = zip(_convert_to_strings("ids", picks), labels, strict=True)
        rows = [Row(f"item {number}", *pair) for number, pair in enumerate(pairs, 1)]
        if self.task == "regression":
            check_numbers(rows, None)
        with self._store.lock_log() as log:
            rows = match_rows(rows, self._id_index, {}, self._schema)
            self._store.append(revise_by_call(log, rows, self._schema))
            self._update_views(log)

    def status(self) -> Status:
        """Summarize the stored labels, and recommend whether to stop.

        The recommendation considers the latest rounds that have 100 new labels and a fifth of all labels. Unless the
        validation error fell by a fifth in those rounds, it is to stop if one of these holds:

        - The validation error fell by less than 5% while the labels doubled, and at most 3% of the predictions changed
          per round.
        - The model predicted 85% of the picks, with at most half the errors of guessing the most frequent class. This
          does not apply to random picks.
        - The changed predictions total at most 3%. Only this applies to regression. Use a fixed seed for training,
          because its noise also changes the predictions.

        For multilabel, all of a sample's classes must agree. For regression, the agreement is R², and the change is the
        mean squared difference as a fraction of the variance.

        Returns:
            The sample counts, ``should_stop`` and its reason. For each round: the labels by class, their agreement with
            the model that picked them, its validation score, and the fraction of changed pool predictions.

        Raises:
            MCDropoutError: If the label file is corrupt.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     LabellingProject(directory, ["meow", "woof"], ["a", "b"], ["cat", "dog"]).status()
            0 labelled, 0 skipped, 2 unlabelled
        """
        with self._store.lock_log() as log:
            labels = self._get_current_labels(log, log.history)
            return compute_status(log, labels, self._id_index.index_by_id, self._schema)

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Reload the labels from ``folder``, so that a checkpoint can neither add labels nor roll them back.

        Args:
            state: Ignored.

        Raises:
            MCDropoutError: If the label file is corrupt.
        """
        with self._store.lock_log() as log:
            self._update_views(log)

    def _get_current_labels(self, log: Log, sample_ids: Iterable[str]) -> dict[str, Value]:
        """Return the latest label of each of ``sample_ids`` that is in the dataset."""
        labels = {}
        for sample_id in sample_ids:
            if sample_id in self._id_index.index_by_id:
                stored = log.history[sample_id][-1].label
                try:
                    labels[sample_id] = self._schema.parse_stored(stored)
                except MCDropoutError as error:
                    raise MCDropoutError(
                        f"{self._store.label_file} labels {sample_id!r} as {stored!r}, which is not in `class_names` "
                        f"or does not fit task={self.task!r}. Keep that class and task until its samples have other "
                        "labels."
                    ) from error
        return labels

    def _update_views(self, log: Log) -> None:
        """Apply the new labels of ``log``. A skipped sample is in neither ``labelled`` nor ``unlabelled``."""
        is_reloaded = log is not self._applied_log
        labels = self._get_current_labels(log, log.labelled_ids[0 if is_reloaded else self._applied_count :])
        indices = [self._id_index.index_by_id[sample_id] for sample_id in labels]
        if is_reloaded:
            self._order.clear()
            self.labelled.set_membership(range(self._size), False)
            self.labelled_for_scoring.set_membership(range(self._size), False)
            self.unlabelled.set_membership(range(self._size), True)
        targets = {
            index: self._schema.encode_target(label)
            for index, label in zip(indices, labels.values(), strict=True)
            if label != SKIP
        }
        if targets:
            self._targets.numpy()[list(targets)] = list(targets.values())
        self._order.extend(self.unlabelled.set_membership(indices, False))
        self.labelled.set_membership(indices, [index in targets for index in indices])
        # Skipped samples count as covered, so that similar ones are not picked.
        self.labelled_for_scoring.set_membership(indices, True)
        self._applied_log = log
        self._applied_count = len(log.labelled_ids)

    def _read_result(self, result: Record) -> tuple[list[Pick], dict[str, Value]]:
        """Return the picks of ``result`` that are in the dataset, and its prediction for each id."""
        if not isinstance(result, Record):
            raise TypeError(f"`result` must be the result of scoring `project.unlabelled`; got {result!r:.80}.")
        source = result.info.source
        ids = self.ids if source == self.fingerprint else self._store.load_ids(source)
        if ids is None:
            raise MCDropoutError(
                "This result was computed from other data than this project's, so its indices may refer to other "
                "samples. Score `project.unlabelled`."
            )
        check_result_task(result, self._schema)
        predictions = {}
        if (values := self._schema.read_predictions(result)) is not None:
            predictions = {ids[index]: value for index, value in zip(result.index.tolist(), values, strict=True)}
        else:
            warnings.warn(
                f"The sheet has no suggestions, since this result of task={result.info.task!r} does not predict the "
                f"project's labels: task={self.task!r} with {len(self.class_names)} `class_names`, in their order.",
                stacklevel=3,
            )
        index_by_id = self._id_index.index_by_id
        result_indices = [index for index in result.picks.tolist() if ids[index] in index_by_id]
        pick_ids = [ids[index] for index in result_indices]
        confidences: Sequence[float | None] = [None] * len(pick_ids)
        if predictions and "confidence" in result.columns:
            rows = result.rows(torch.tensor(result_indices, dtype=torch.long, device="cpu"))
            confidences = [round(confidence, 3) for confidence in result.confidence[rows].tolist()]
        previews = [result.previews.get(index) for index in result_indices]
        texts = read_texts(self.scoring_dataset, [index_by_id[each] for each in pick_ids], pick_ids, previews)
        return list(map(Pick, pick_ids, map(predictions.get, pick_ids), confidences, texts, strict=True)), predictions

    def _compare_predictions(self, previous: Mapping[str, Value], current: Mapping[str, Value]) -> float | None:
        pairs = [(previous[sample_id], value) for sample_id, value in current.items() if sample_id in previous]
        pairs = [(old, new) for old, new in pairs if type(old) is type(new)]  # the task may have changed
        return self._schema.compute_difference(pairs, current.values())

    def _find_unused_path(self, log: Log, round_number: int, suffix: str) -> Path:
        """Return a path that no sheet has had, including sheets that were moved out of the directory."""
        used_names = {sheet.file for sheet in log.sheets} | set(os.listdir(self.folder))
        names = (f"round-{round_number:03}{f'-v{version}' if version else ''}{suffix}" for version in count())
        return self.folder / next(name for name in names if name not in used_names)

    def __repr__(self) -> str:
        return (
            f"LabellingProject({str(self.folder)!r}, {len(self.labelled)} labelled, {len(self.unlabelled)} unlabelled)"
        )


def _warn_of_invisible_picks(picks: Sequence[Pick], url_prefix: str | None) -> None:
    """Warn if an annotator cannot see the samples. ``url_prefix`` is ``None`` for a CSV sheet."""
    if url_prefix is None:
        names_files = any(mimetypes.guess_type(pick.id)[0] or "://" in pick.id for pick in picks)
    else:
        names_files = label_studio.detect_media_type(picks) is not None
        for message in label_studio.list_display_warnings(picks, url_prefix):
            warnings.warn(message, stacklevel=3)
    if not names_files and not any(text.strip() for pick in picks for text in pick.texts):
        warnings.warn(
            f"The sheet shows an annotator nothing but ids, such as {picks[0].id!r}: the samples have no text, and the "
            "ids name no file that it can show. Keep the text in the dataset's samples, score with `preview_fn`, or "
            "use file names as `ids`.",
            stacklevel=3,
        )


def _read_validation_scores(result: Record, validation: Record | None) -> dict[str, float] | None:
    """Return the score of ``validation``, or else the one that scoring added to the pool's ``result``."""
    if validation is None:
        scores = {name: result.summary.get(f"validation_{name}") for name in ("accuracy", "rmse")}
    elif not isinstance(validation, Record):
        raise TypeError(f"`validation` must be the result of scoring validation data; got {validation!r:.80}.")
    else:
        scores = {name: validation.summary.get(name) for name in ("accuracy", "rmse")}
        if set(scores.values()) == {None}:
            raise MCDropoutError("`validation` has no accuracy or RMSE. Score it on data that has labels.")
    return {name: score for name, score in scores.items() if score is not None and np.isfinite(score)} or None


def _convert_label(label: object, task: str) -> Value:
    """Convert a value of the argument of ``label`` to the type of a sheet's cell."""
    if isinstance(label, Tensor | np.ndarray):
        label = label.tolist()
    if task == "regression":
        number = label[0] if isinstance(label, list | tuple) and len(label) == 1 else label
        return float(number) if isinstance(number, Real) and not isinstance(number, bool) else str(number)
    if task == "multilabel" and isinstance(label, list | tuple | set | frozenset):
        return tuple(map(str, label))
    return str(label)


def _convert_to_strings(name: str, values: Iterable[object]) -> tuple[str, ...]:
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` must be a sequence, such as a list; got a {type(values).__name__}.")
    items = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    return tuple(value.as_posix() if isinstance(value, PurePath) else str(value) for value in items)


def _convert_class_names(values: Iterable[object] | Mapping[int, str] | None) -> tuple[str, ...] | None:
    if isinstance(values, Mapping):  # such as Hugging Face's `id2label`
        values = [values[class_index] for class_index in sorted(values, key=int)]
    return None if values is None else _convert_to_strings("class_names", values)
