"""Read one dataset's scores over the course of training from its exports."""

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from lightning_mcdu.errors import MCDropoutError, check_count
from lightning_mcdu.functional.ranking import find_top_rows
from lightning_mcdu.record import RunInfo, find_rows
from lightning_mcdu.reporting.directories import open_filesystem
from lightning_mcdu.reporting.export import get_output_directory, read_columns, read_ids, read_meta
from lightning_mcdu.reporting.lineage import Export, apply_export_name, get_natural_sort_key, select_latest_training
from lightning_mcdu.reporting.wrong_labels import discount_hard_classes, uses_excess_loss
lazy from lightning_mcdu.reporting.history_plot import draw_history

PathLike = str | os.PathLike[str]


class Trends(NamedTuple):
    """The ``index`` of the samples that were uncertain in the first half of the validations, the second, or both."""

    always: Tensor  #: in both halves; most uncertain first
    became: Tensor  #: in the second half only; largest rise first
    resolved: Tensor  #: in the first half only; largest fall first


class History:
    """Per-sample scores at each validation, as :func:`load_history` returns them.

    ``history.bald`` and every other column are ``[validations, samples]``. A column is read on first access. It is NaN
    where a validation lacks the sample or the column; an integer column, such as ``pred``, then has a floating type.

    Args:
        exports: The settings of each export, by location, in the order of their steps.

    Attributes:
        steps: ``[validations]``, the global steps, in ascending order.
        epochs: ``[validations]``, the epoch of each.
        folders: The location of each validation's export.
        index: ``[samples]``, in ascending order: every sample that was scored at least once.

    Raises:
        MCDropoutError: If the exports number their samples differently, and the ids are not unique.

    Example:
        >>> from lightning_mcdu import MCDropoutUncertainty
        >>> for step, probs in {100: [0.5, 0.9, 0.9], 200: [0.9, 0.9, 0.4]}.items():
        ...     metric = MCDropoutUncertainty()
        ...     metric.update(torch.tensor([probs]), torch.ones(3))
        ...     _ = metric.result().save(f"memory://history/val/epoch=0-step={step}")
        >>> history = load_history("memory://history/val")
        >>> history.confidence.shape
        torch.Size([2, 3])
        >>> history.suspects(1)
        tensor([2])
        >>> history.trends(above=0.5)
        Trends(always=tensor([], dtype=torch.int64), became=tensor([2]), resolved=tensor([0]))
    """

    def __init__(self, exports: Mapping[str, RunInfo]) -> None:
        self.steps = torch.tensor([info.step for info in exports.values()])
        self.epochs = torch.tensor([info.epoch for info in exports.values()])
        self.folders = tuple(exports)
        self.index, self._export_rows = _align_samples(exports)
        task = exports[self.folders[-1]].task
        self._is_regression = task == "regression"
        self._has_error_loss = task in ("regression", "detection")
        self._uses_excess_loss = all(uses_excess_loss(task, info.reduction) for info in exports.values())
        self._default_score = "epistemic_variance" if self._is_regression else "predictive_entropy"
        self._columns: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or (column := self._load_column(name)) is None:
            raise AttributeError(f"No export of this history has the per-sample score {name!r}.")
        return column

    @cached_property
    def id(self) -> Tensor | tuple[str, ...]:
        """Each sample's id, in the order of ``index``. As in a result, they are all integers or all strings."""
        ids: dict[int, int | str] = {}
        for directory, rows in zip(reversed(self.folders), reversed(self._export_rows), strict=True):
            ids = dict(zip(rows.tolist(), read_ids(directory), strict=True)) | ids
            ids.pop(-1, None)
            if len(ids) == len(self.index):
                break
        ordered = [ids[row] for row in range(len(self.index))]
        return tuple(map(str, ordered)) if str in map(type, ordered) else torch.tensor(ordered, dtype=torch.long)

    def rows(self, index: Tensor) -> Tensor:
        """Find samples on the sample axis, as in ``history.bald[:, history.rows(index)]``.

        Args:
            index: Values of ``history.index``.

        Returns:
            The position of each, shaped like ``index``.

        Raises:
            MCDropoutError: If one of the samples was never scored.
        """
        return find_rows(self.index, index)

    def suspects(self, count: int | None = None) -> Tensor:
        """Rank the labelled samples by their mean loss over the validations.

        The loss is ``-log(target_prob)``, or ``error`` for regression and detection. In multiclass and binary tasks,
        each loss is lowered by 8 times its class's median loss, times the fraction of its class that has a higher loss.
        That keeps a rare class from filling the list, but ranks some of its wrong labels lower if it has many. A class
        with fewer than five labels gets no discount. For segmentation with ``reduction="mean"``, each loss is lowered
        by the image's ``predictive_entropy``, so that hard images do not fill the list.

        If a sample's label changed during training, only the validations with its latest label count.

        Args:
            count: The maximum number of samples to return; ``None`` for all.

        Returns:
            The ``index`` of the samples, with the most likely wrong label first.

        Raises:
            MCDropoutError: If no export has the loss's column, or ``count`` is not a non-negative integer.
        """
        losses = self._load_losses()
        target = self._load_column("target")
        if target is not None:
            last_scored_row = (torch.arange(len(target))[:, None] * ~losses.isnan()).argmax(0, keepdim=True)
            latest_target = target.gather(0, last_scored_row)
            losses = losses.where(target == latest_target, torch.nan)
        loss = losses.nanmean(0)
        if target is not None and not self._is_regression:
            loss = torch.from_numpy(discount_hard_classes(loss.numpy(), latest_target[0].numpy()))
        labelled = ~loss.isnan()
        count = len(loss) if count is None else check_count("count", count, 0)
        return self.index[labelled][find_top_rows(loss[labelled], count)]

    def _load_losses(self) -> Tensor:
        """Return the loss of each sample's label, ``[validations, samples]``; NaN where there is none."""
        name = "error" if self._has_error_loss else "target_prob"
        if (column := self._load_column(name)) is None:
            raise MCDropoutError(
                f"These exports have no `{name}`. It needs a set with labels, such as `probes={{'train': dataset}}`. "
                "A classifier's exports of format version 1 lack it."
            )
        if self._has_error_loss:
            return column
        losses = column.clamp_min(torch.finfo(column.dtype).tiny).log_().neg_()
        return losses - self.predictive_entropy if self._uses_excess_loss else losses

    def trends(self, score: str | None = None, *, share: float = 0.1, above: float | None = None) -> Trends:
        """Group the samples by whether they were uncertain in the first half of the validations, the second, or both.

        Args:
            score: A column name. The default is ``predictive_entropy``, or a regression's ``epistemic_variance``.
            share: In each half, the fraction of the samples with the highest mean score that counts as uncertain. This
                is invariant to the drift of all scores during training.
            above: The mean score above which a sample counts as uncertain. It overrides ``share``.

        Returns:
            The ``index`` of the samples in each group.

        Raises:
            MCDropoutError: If there are fewer than two validations, or ``share`` is not between 0 and 1.
        """
        (early, late), thresholds = self._compute_half_means(score or self._default_score, share, above)
        high_early, high_late = early > thresholds[0], late > thresholds[1]
        became = high_late & ~high_early & (late > early)  # not those whose score merely fell less than the others'

        def rank_members(mask: Tensor, key: Tensor) -> Tensor:
            mask = mask & ~key.isnan()  # a sample must have been scored in both halves
            return self.index[mask][find_top_rows(key[mask], len(key))]

        return Trends(
            always=rank_members(high_late & ~became, early + late),
            became=rank_members(became, late - early),
            resolved=rank_members(high_early & ~high_late & (late < early), early - late),
        )

    def plot(self, score: str | None = None, *, share: float = 0.1, above: float | None = None) -> Figure:
        """Plot the groups of :meth:`trends`, and each group's score over the steps.

        Args:
            score: See :meth:`trends`.
            share: See :meth:`trends`.
            above: See :meth:`trends`.

        Returns:
            A matplotlib figure.

        Raises:
            MCDropoutError: As :meth:`trends` does.
            ImportError: If matplotlib, which the extra ``plot`` installs, is missing.
        """
        score = score or self._default_score
        trends = self.trends(score, share=share, above=above)
        groups = {name: self.rows(index) for name, index in trends._asdict().items()}
        half_means, thresholds = self._compute_half_means(score, share, above)
        return draw_history(score, self.steps, getattr(self, score), half_means, thresholds, groups)

    def _compute_half_means(self, score: str, share: float, above: float | None) -> tuple[Tensor, Tensor]:
        """Return the mean score in each half of the validations, ``[2, samples]``, and its thresholds, ``[2]``."""
        if len(self) < 2:
            raise MCDropoutError("Trends need at least two validations; this history has one.")
        if not 0 < share < 1:
            raise MCDropoutError(f"`share` must lie between 0 and 1; got {share!r}.")
        means = torch.stack([half.nanmean(0) for half in getattr(self, score).float().tensor_split([len(self) // 2])])
        return means, means.nanquantile(1 - share, 1) if above is None else torch.full((2,), float(above))

    def _load_column(self, name: str) -> Tensor | None:
        """Return the column ``name`` as ``[validations, samples, ...]``, or ``None`` if no export has it."""
        if name in self._columns:
            return self._columns[name]
        stored = (read_columns(directory, [name]) for directory in self.folders)
        parts = {row: columns[name] for row, columns in enumerate(stored) if columns}
        if not parts:
            return None
        template = parts[min(parts)]
        shape = (len(self), len(self.index), *template.shape[1:])
        if len(parts) == len(self) and all((rows >= 0).sum() == len(self.index) for rows in self._export_rows):
            column = template.new_empty(shape)
        else:
            column = torch.full(shape, torch.nan, dtype=torch.result_type(template, torch.nan))
        for row, part in parts.items():
            rows = self._export_rows[row]
            column[row, rows[rows >= 0]] = part[rows >= 0].to(column.dtype)
        self._columns[name] = column
        return column

    def __len__(self) -> int:
        return len(self.folders)

    def __repr__(self) -> str:
        return f"History({len(self)} validations to step {int(self.steps[-1])}, {len(self.index)} samples)"


def load_history(folder: PathLike | Iterable[PathLike], output: str | None = None) -> History:
    """Read one dataset's exports of the latest training run, and of the runs that it resumed.

    A resumed run keeps the earlier exports up to its checkpoint's step. Other trainings are omitted with a warning, and
    exports of ``validate`` count only if no training has any. If an index has meant different samples, as in a shuffled
    stream, the samples of the last export are matched by the ids of ``id_fn``. Results that were saved without a
    Trainer need directory names such as ``epoch=0-step=100``.

    Args:
        folder: A dataset's export directory, such as ``lightning_logs/version_0/mcdu/train``, as a path or fsspec URL.
            For runs that were resumed into other directories: a list of them, oldest first, or a pattern such as
            ``lightning_logs/version_*/mcdu/train``.
        output: The name of one output of a multi-task model. ``None``: the primary output.

    Returns:
        The history, in the order of the steps.

    Raises:
        FileNotFoundError: If a directory holds no export.
        MCDropoutError: If the exports are of different datasets, or one is damaged or lacks ``output``.

    Example:
        >>> from lightning_mcdu import MCDropoutUncertainty
        >>> metric = MCDropoutUncertainty()
        >>> metric.update(torch.rand(30, 5))
        >>> _ = metric.result().save("memory://history/train/epoch=2-step=300")
        >>> load_history("memory://history/train").steps
        tensor([300])
    """
    roots = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    if not roots:
        raise MCDropoutError("`folder` is an empty list. Pass a dataset's export directory, such as <export_dir>/val.")
    candidates = [(path, _read_info(path)) for root in roots for path in _find_exports(os.fspath(root))]
    for key in ("name", "task"):
        values = {getattr(info, key) for _, info in candidates} - {None, ""}
        if len(values) > 1:
            raise MCDropoutError(
                f"A history needs one dataset, but the exports differ in their {key}: {sorted(values)}."
            )
    latest = {(info.step, info.epoch): (path, info) for path, info in select_latest_training(candidates)}
    exports = [latest[key] for key in sorted(latest)]
    if output is not None:
        exports = [_select_output(path, info, output) for path, info in exports]
    return History(dict(exports))


def _select_output(directory: str, info: RunInfo, name: str) -> Export:
    """Return the location and the settings of the output ``name``, at the step and epoch of ``info``."""
    output_directory = get_output_directory(directory, read_meta(directory)["outputs"], name)
    return output_directory, replace(read_meta(output_directory)["settings"], epoch=info.epoch, step=info.step)


def _find_exports(directory: str) -> list[str]:
    """List the complete exports in ``directory``, which may be a glob pattern, in natural sort order."""
    fs, path = open_filesystem(directory)
    parents = [path] if fs.exists(path) else fs.glob(path)
    children = (child.rstrip("/") for parent in parents if fs.isdir(parent) for child in fs.ls(parent, detail=False))
    visible = (child for child in children if not posixpath.basename(child).startswith("."))
    exports = sorted((child for child in visible if fs.isfile(f"{child}/meta.json")), key=get_natural_sort_key)
    if not exports:
        raise FileNotFoundError(
            f"{directory!r} holds no exports. Pass one dataset's directory, such as lightning_logs/version_0/mcdu/val, "
            "which has a subdirectory such as epoch=0-step=100 for each validation."
        )
    if "://" not in directory:
        return exports
    root = directory.rstrip("/").removesuffix(path.strip("/"))  # the protocol and any host, which a listing omits
    return [root + export.lstrip("/") for export in exports]


def _read_info(directory: str) -> RunInfo:
    """Return an export's settings, with the step and epoch from the name of its ``directory``."""
    info = apply_export_name(read_meta(directory)["settings"], directory)
    if info.step is None:
        raise MCDropoutError(
            f"The export in {directory!r} was not made by a Trainer, so its step is unknown. Give its directory a name "
            "such as epoch=0-step=100."
        )
    return replace(info, epoch=info.epoch or 0)


def _align_samples(exports: Mapping[str, RunInfo]) -> tuple[Tensor, list[Tensor]]:
    """Return the history's ``index`` and, for each export, the row in it of each sample (-1 for none)."""
    indices = [read_columns(directory, ["index"])["index"] for directory in exports]
    datasets = {info.source or info.num_available for info in exports.values()}
    if len(datasets) > 1 or not all(info.indexed for info in exports.values()):
        ids = list(map(read_ids, exports))
        if _is_renumbered(indices, ids):
            return indices[-1], _match_rows_by_id(ids)
    if all(index.equal(indices[0]) for index in indices):
        return indices[0], [torch.arange(len(indices[0]))] * len(indices)
    union, rows = torch.cat(indices).unique(return_inverse=True)
    return union, list(rows.split(list(map(len, indices))))


def _is_renumbered(indices: Sequence[Tensor], ids: Sequence[Sequence[int | str]]) -> bool:
    """Return whether any index has several ids, as in a shuffled stream or a dataset that files were added to."""
    known_ids: dict[tuple[int, type], int | str] = {}  #: by index and id type, since `id_fn` may have been added later
    for index, names in zip(indices, ids, strict=True):
        for sample_index, name in zip(index.tolist(), names, strict=True):
            if known_ids.setdefault((sample_index, type(name)), name) != name:
                return True
    return False


def _match_rows_by_id(ids: Sequence[Sequence[int | str]]) -> list[Tensor]:
    """Return, for each export, the row of each of its samples in the last export (-1 for none)."""
    if any(len(set(names)) < len(names) for names in ids):
        raise MCDropoutError(
            "The samples were numbered differently in these exports, and their ids are not unique, so they cannot be "
            "matched. Pass an `id_fn` that returns unique ids."
        )
    latest = {name: row for row, name in enumerate(ids[-1])}
    return [torch.tensor([latest.get(name, -1) for name in names], dtype=torch.long) for names in ids]
