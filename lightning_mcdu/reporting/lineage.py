"""Order the exports of one dataset, and select those that belong to one training run."""

import posixpath
import re
import warnings
from dataclasses import replace
from itertools import groupby

from lightning_mcdu.record import RunInfo

Export = tuple[str, RunInfo]  # the location and the settings

EXPORT_NAME = re.compile(r"epoch=(\d+)-step=(\d+)(-v\d+)?")


def apply_export_name(info: RunInfo, directory: str) -> RunInfo:
    """Return ``info`` with the step and epoch from the name of ``directory``, if that name has them."""
    match = EXPORT_NAME.fullmatch(posixpath.basename(directory))
    return replace(info, epoch=int(match[1]), step=int(match[2])) if match else info


def select_latest_training(candidates: list[Export], warns: bool = True) -> list[Export]:
    """Keep the exports of the latest ``fit``, and the earlier ones up to its first step, recursively.

    Exports from outside any ``fit`` sort first. With ``warns``, dropping a whole training run gives a warning.
    """
    lineage: list[Export] = []
    for start_time, group in groupby(sorted(candidates, key=_get_start_time), _get_start_time):
        fit_exports = list(group)
        first_step = fit_exports[0][1].fit_first_step
        if warns and not first_step and any(map(_get_start_time, lineage)):
            warnings.warn(
                f"The history leaves out the exports of an earlier training, such as {lineage[-1][0]!r}, since a "
                f"new one began at {start_time}. To read both, give each its own `export_dir`.",
                stacklevel=3,
            )
        lineage = [export for export in lineage if first_step and (export[1].step or 0) <= first_step] + fit_exports
    return lineage


def _get_start_time(export: Export) -> str:
    return export[1].fit_started or ""


def get_natural_sort_key(path: str) -> list[str | int]:
    """Return a sort key by which version_2 precedes version_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]
