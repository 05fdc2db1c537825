"""Plot a history: which samples were always uncertain, and which became uncertain."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_mcdu.reporting.figures import NotebookFigure

_MAX_POINTS = 3000  # per group
_STYLES = {
    "others": ("others", "#999999"),
    "resolved": ("no longer uncertain", "#009e73"),
    "always": ("always uncertain", "#0072b2"),
    "became": ("became uncertain", "#d55e00"),
}


def draw_history(
    name: str, steps: Tensor, scores: Tensor, half_means: Tensor, thresholds: Tensor, groups: Mapping[str, Tensor]
) -> NotebookFigure:
    """Plot each sample's late against its early mean score, and each group's median and quartiles over the steps.

    Args:
        name: The name of the score.
        steps: ``[validations]``.
        scores: ``[validations, samples]``.
        half_means: ``[2, samples]``, the mean scores in the first and the second half of the validations.
        thresholds: ``[2]``, above which those means count as uncertain.
        groups: The rows of the samples in "always", "became" and "resolved".
    """
    others = ~half_means.isnan().any(0)
    others[torch.cat(list(groups.values()))] = False
    members = {"others": others.nonzero()[:, 0], **groups}
    figure = NotebookFigure((10, 4.4), 100, layout="constrained")
    scatter_axes, curve_axes = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for group, (label, colour) in _STYLES.items():
        rows = members[group]
        subsample = rows[:: max(1, math.ceil(len(rows) / _MAX_POINTS))]
        legend_label = f"{label} ({len(rows):,})"
        scatter_axes.plot(*half_means[:, subsample], ".", color=colour, markersize=4, alpha=0.7, label=legend_label)
        if len(rows):
            low, median, high = scores[:, rows].float().nanquantile(torch.tensor([0.25, 0.5, 0.75]), 1)
            curve_axes.plot(steps, median, color=colour)
            curve_axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    scatter_axes.axvline(float(thresholds[0]), color="black", linestyle="--", linewidth=0.8)
    scatter_axes.axhline(float(thresholds[1]), color="black", linestyle="--", linewidth=0.8)
    name = name.replace("_", " ")
    scatter_axes.set(
        title=f"Each sample's mean {name}", xlabel="first half of training", ylabel="second half of training"
    )
    curve_axes.set(title="Each group's median and quartiles", xlabel="step", ylabel=name)
    for axes in (scatter_axes, curve_axes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_STYLES), frameon=False, markerscale=3)
    return figure
