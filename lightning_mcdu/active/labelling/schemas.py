"""What a label is for each task: its spelling on a sheet, its target for training, and the model's prediction of it."""

import math
import re
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, override

import torch
from torch import Tensor

from lightning_mcdu.active.labelling.rows import NO_CLASS, SKIP, Value
from lightning_mcdu.active.labelling.spelling import NameMatcher, normalize_text, parse_decimal
from lightning_mcdu.errors import MCDropoutError, check_choice
from lightning_mcdu.record import Record

_MAX_LISTED_COUNT = 10
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[., '\u2019])\d{3}(?:(?P=separator)\d{3})*([.,]\d+)?")
_STRUCTURED_TASKS = {"segmentation": "masks", "tokens": "spans", "detection": "boxes"}


class Schema(ABC):
    """The labels of one task.

    Attributes:
        class_names: In the order of the model's outputs.
        hint: A sentence that says what a valid label is.
    """

    task: ClassVar[str]
    class_names: tuple[str, ...] = ()
    hint: str

    @abstractmethod
    def parse(self, label: Value) -> Value:
        """Return the canonical value of an entered ``label``. Raise ``MCDropoutError`` if it is invalid."""

    def parse_stored(self, label: Value) -> Value:
        """Like ``parse``, for the label file, in which a string is one class name and never a number or a list."""
        if self.task == "regression":
            is_valid = label == SKIP or isinstance(label, int | float)
        else:
            is_valid = isinstance(label, str | tuple)
        if not is_valid:
            raise MCDropoutError(f"{label!r} is a label of another task")
        return self.parse((label,) if isinstance(label, str) else label)

    @abstractmethod
    def allocate_targets(self, sample_count: int) -> Tensor:
        """Return storage for the targets of all samples."""

    @abstractmethod
    def encode_target(self, value: Any) -> Any:
        """Return the row of that storage for ``value``, which is not ``SKIP``."""

    def read_target(self, row: Tensor) -> Any:
        """Return the target that the model is trained on, given a row of that storage."""
        return row.to(torch.get_default_dtype(), copy=True)

    @abstractmethod
    def resembles_target(self, item: Tensor) -> bool:
        """Return whether ``item``, a part of a sample, has the shape and range of a target."""

    @abstractmethod
    def read_predictions(self, result: Record) -> list[Value] | None:
        """Return the prediction of each row of ``result``, or ``None`` if it does not predict these labels."""

    def list_classes(self, value: Value) -> tuple[str, ...]:
        """Return the names under which ``value`` is counted in a status."""
        return value if isinstance(value, tuple) else (str(value),)

    def compute_difference(self, pairs: Sequence[tuple[Any, Any]], reference: Iterable[Any]) -> float | None:
        """Return the fraction of ``pairs`` that differ. ``reference`` gives the scale of numbers."""
        return statistics.fmean(left != right for left, right in pairs) if pairs else None


class MulticlassSchema(Schema):
    """One class name for each sample."""

    task: ClassVar[str] = "multiclass"

    def __init__(self, class_names: tuple[str, ...]) -> None:
        self.class_names = class_names
        self._validate_names()
        self._matcher = NameMatcher([*class_names, SKIP])
        self._index_by_name = {name: index for index, name in enumerate(class_names)}
        self._choices = ", ".join(truncate_list(list(map(repr, class_names))))
        self.hint = f"A label is {SKIP!r} or one of {self._choices}."

    def _validate_names(self) -> None:
        if len(self.class_names) < 2:
            raise MCDropoutError(f"`class_names` must hold at least two names; got {list(self.class_names)}.")
        _check_distinct(self.class_names, {})

    @override
    def parse(self, label: Value) -> Value:
        items = label if isinstance(label, tuple) else (label,)
        if len(items) != 1:
            raise MCDropoutError(f"{list(items)} is not a single class, and the project's `task` is not 'multilabel'")
        return self._find_name(items[0])

    def _find_name(self, cell: str | float) -> str:
        if (name := self._matcher.find(str(cell))) is None:
            raise MCDropoutError(f"{cell!r} is not a class")
        return name

    @override
    def allocate_targets(self, sample_count: int) -> Tensor:
        return torch.full((sample_count,), -1, device="cpu")

    @override
    def encode_target(self, value: Any) -> Any:
        return self._index_by_name[value]

    @override
    def read_target(self, row: Tensor) -> Any:
        return int(row)

    @override
    def resembles_target(self, item: Tensor) -> bool:
        return item.numel() == 1 and float(item) in range(len(self.class_names))

    @override
    def read_predictions(self, result: Record) -> list[Value] | None:
        if "pred" not in result.columns or not self._has_same_classes(result):
            return None
        return [self.class_names[pred] for pred in result.pred.tolist()]

    def _has_same_classes(self, result: Record) -> bool:
        pairs = zip(map(self._matcher.find, result.info.class_names or ()), self.class_names, strict=False)
        has_same_order = all(name in (None, expected) for name, expected in pairs)
        return has_same_order and result.info.num_classes == len(self.class_names)


class MultilabelSchema(MulticlassSchema):
    """Any number of class names for each sample. A cell separates them with semicolons."""

    task = "multilabel"

    def __init__(self, class_names: tuple[str, ...]) -> None:
        super().__init__(class_names)
        self.hint = f"A label is {SKIP!r}, {NO_CLASS!r}, or any of {self._choices}, separated by semicolons."

    @override
    def _validate_names(self) -> None:
        if not self.class_names or any(";" in normalize_text(name) for name in self.class_names):
            raise MCDropoutError(
                "`class_names` must hold at least one name, and none with a semicolon, which separates the names in a "
                f"cell; got {list(self.class_names)}."
            )
        _check_distinct(self.class_names, {NO_CLASS: "the label of a sample without a class"})

    @override
    def parse(self, label: Value) -> Value:
        cells = label if isinstance(label, tuple) else self._split_cell(str(label))
        if list(map(normalize_text, cells)) == [NO_CLASS]:
            return ()
        names = {cell if normalize_text(cell) == NO_CLASS else self._find_name(cell) for cell in cells}
        if names == {SKIP}:
            return SKIP
        if exclusive := names - self._index_by_name.keys():
            raise MCDropoutError(f"{label!r} combines {min(exclusive).strip()!r} with another label")
        return tuple(sorted(names, key=self._index_by_name.__getitem__))

    def _split_cell(self, cell: str) -> list[str]:
        """Split at semicolons and line breaks, and at the commas that are not part of a class name."""
        parts = re.split("[;\uff1b\n]", cell)
        items = [item for part in parts for item in ([part] if self._matcher.find(part) else part.split(","))]
        return [item.strip() for item in items if item.strip()] or [cell]

    @override
    def allocate_targets(self, sample_count: int) -> Tensor:
        return torch.zeros(sample_count, len(self.class_names), dtype=torch.bool, device="cpu")

    @override
    def encode_target(self, value: Any) -> Any:
        return [name in value for name in self.class_names]

    @override
    def read_target(self, row: Tensor) -> Any:
        return row.to(torch.get_default_dtype())

    @override
    def resembles_target(self, item: Tensor) -> bool:
        return item.numel() == len(self.class_names) and bool(((item == 0) | (item == 1)).all())

    @override
    def read_predictions(self, result: Record) -> list[Value] | None:
        if result.info.task != self.task or "probs" not in result.columns or not self._has_same_classes(result):
            return None
        names: list[list[str]] = [[] for _ in range(len(result))]
        for row, class_index in (result.probs > 0.5).nonzero().tolist():
            names[row].append(self.class_names[class_index])
        return list(map(tuple, names))


class RegressionSchema(Schema):
    """One finite number for each sample."""

    task = "regression"
    hint = f"A label is {SKIP!r} or a number."

    @override
    def parse(self, label: Value) -> Value:
        if isinstance(label, tuple) and len(label) == 1:
            label = label[0]
        if isinstance(label, str) and normalize_text(label) == SKIP:
            return SKIP
        number = _parse_number(label) if isinstance(label, str) else label
        if number is None or isinstance(number, tuple) or not math.isfinite(number):
            raise MCDropoutError(f"{label!r} is not a finite number")
        return float(number)

    @override
    def allocate_targets(self, sample_count: int) -> Tensor:
        return torch.zeros(sample_count, dtype=torch.float64, device="cpu")

    @override
    def encode_target(self, value: Any) -> Any:
        return value

    @override
    def resembles_target(self, item: Tensor) -> bool:
        return item.numel() == 1 and item.is_floating_point()

    @override
    def read_predictions(self, result: Record) -> list[Value] | None:
        if result.info.task != self.task:
            return None
        return [float(f"{pred:.7g}") for pred in result.pred.tolist()]  # the precision of float32

    @override
    def list_classes(self, value: Value) -> tuple[str, ...]:
        return (SKIP,) if value == SKIP else ("numbers",)

    @override
    def compute_difference(self, pairs: Sequence[tuple[Any, Any]], reference: Iterable[Any]) -> float | None:
        """Return the mean squared difference of ``pairs``, as a fraction of the variance of ``reference``."""
        values = torch.tensor(list(reference), dtype=torch.float64, device="cpu")
        if not pairs or len(values) < 2 or not (variance := float(values.var(correction=0))):
            return None
        return min(statistics.fmean((left - right) * (left - right) for left, right in pairs) / variance, 1.0)


def make_schema(task: str, class_names: tuple[str, ...] | None) -> Schema:
    """Return the schema for the arguments ``task`` and ``class_names`` of a project."""
    if task in _STRUCTURED_TASKS:
        raise _make_structured_error(_STRUCTURED_TASKS[task])
    check_choice("task", task, ("multiclass", "binary", "multilabel", "regression"))
    if task == "regression":
        if class_names:
            raise MCDropoutError(f"task='regression' takes no `class_names`; got {list(class_names)}.")
        return RegressionSchema()
    return (MultilabelSchema if task == "multilabel" else MulticlassSchema)(class_names or ())


def check_result_task(result: Record, schema: Schema) -> None:
    """Raise ``MCDropoutError`` if a sheet of ``schema`` cannot hold the labels that ``result`` predicts."""
    task = result.info.task
    if task in _STRUCTURED_TASKS:
        raise _make_structured_error(_STRUCTURED_TASKS[task])
    if task == "multilabel" and "probs" not in result.columns:
        raise _make_structured_error("masks")
    if task == "regression" and "pred" not in result.columns:
        raise _make_structured_error("several numbers for each sample")
    if task == "multilabel" and schema.task != task:
        raise MCDropoutError(
            f"This result is multilabel, but the project has task={schema.task!r}, so its sheet would take one label "
            "for each sample. Open the project with task='multilabel'."
        )


def _make_structured_error(label_kind: str) -> MCDropoutError:
    return MCDropoutError(
        f"A sheet holds classes or one number for each sample, and cannot hold {label_kind}. Use an `ActivePool`: "
        "annotate the samples `result.picks` in your annotation tool, add their labels to your dataset, and call "
        "`pool.label(result)`."
    )


def _check_distinct(class_names: Sequence[str], reserved_names: dict[str, str]) -> None:
    descriptions = {"": "an empty cell", SKIP: "the label that skips a sample", **reserved_names}
    for name in class_names:
        if normalize_text(name) in descriptions:
            raise MCDropoutError(
                f"On a sheet, which is case-insensitive, the class {name!r} cannot be distinguished from "
                f"{descriptions[normalize_text(name)]}. Give it another name in `class_names`."
            )
        descriptions[normalize_text(name)] = f"the class {name!r}"


def _normalize_number(cell: str) -> str:
    return normalize_text(cell).lstrip("'").replace("\u2212", "-")


def _parse_number(cell: str) -> float | None:
    """Parse a number. A single point or comma is its decimal separator; see ``find_ambiguous_numbers``."""
    text = _normalize_number(cell)
    if parse_decimal(text) is None and (match := _GROUPED_NUMBER.fullmatch(text)):
        if (match[2] or "").startswith(match["separator"]):
            return None
        text = text.replace(match["separator"], "")
    number = parse_decimal(text)
    return None if number is None else float(number)


def find_ambiguous_numbers(labels: Iterable[Value], default_separator: str | None) -> set[str]:
    """Return the ``labels``, such as "1,234", whose separator may be for thousands.

    Args:
        labels: All labels of one file. The unambiguous ones show its decimal separator.
        default_separator: The decimal separator if none of them does.
    """
    candidates = {}
    separators = set()
    for label in labels:
        text = _normalize_number(label) if isinstance(label, str) else ""
        marks = re.findall("[.,]", text)
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            candidates[str(label)] = marks[0]
        elif marks and marks.count(marks[-1]) == 1:
            separators.add(marks[-1])
        elif marks:  # a repeated mark separates thousands
            separators.add("." if marks[-1] == "," else ",")
    return {label for label, mark in candidates.items() if {mark} != (separators or {default_separator})}


def truncate_list(items: list[str]) -> list[str]:
    """Shorten a list for a message."""
    if len(items) <= _MAX_LISTED_COUNT + 1:
        return items
    return [*items[:_MAX_LISTED_COUNT], f"and {len(items) - _MAX_LISTED_COUNT} more"]
