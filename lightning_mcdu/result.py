"""The result type that all interfaces return."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.abstention import Threshold, select_threshold
from lightning_mcdu.record import Record
from lightning_mcdu.reporting.export import read_export, write_export
from lightning_mcdu.reporting.findings import describe_findings
from lightning_mcdu.reporting.text import render_report
lazy from lightning_mcdu.reporting.figures import draw_overview


@dataclass(frozen=True, eq=False, repr=False)
class UncertaintyResult(Record):
    """The scores of one dataset. :class:`~lightning_mcdu.record.Record` documents the fields.

    Example:
        >>> from lightning_mcdu import MCDropoutUncertainty
        >>> metric = MCDropoutUncertainty(top_k=1)
        >>> metric.update(torch.tensor([[0.5, 1.0], [0.5, 0.0]]))  # [passes, samples] of a binary classifier
        >>> result = metric.result()
        >>> result.bald, result.queue
        (tensor([0.0000, 0.6931]), tensor([1]))
        >>> result.report().splitlines()[0]
        'MC-dropout uncertainty report'
    """

    def findings(self) -> str:
        """Render the first section of :meth:`report`.

        Returns:
            The warnings, the main metrics and the first samples to inspect or label, for each output.
        """
        return "\n".join(describe_findings(self))

    def report(self) -> str:
        """Render the text report.

        Its tests count the elements of one sample as one observation. "Find errors" and "Find shift" need 10 samples
        in each group, and use at most 25,000. Where a sample has several elements or a real target, the errors are the
        quarter of the samples with the largest ``error``. "Does it help?" requires a paired difference of two standard
        errors, or two standard errors of one value where the result has no paired statistic.

        The temperature is cross-fitted in five folds, from each prediction's confidence and entropy. That is exact for
        two classes, up to binning, and within 10% in simulations with up to 300 classes. The factor for a regression's
        intervals is split-conformal for samples of one value, and read from a histogram otherwise.

        Returns:
            The findings, rankings, settings and diagnostics, with a short section for each secondary output.
        """
        return render_report(self)

    def plot(self) -> Figure:
        """Draw all charts and the gallery.

        Returns:
            One matplotlib figure.

        Raises:
            ImportError: If matplotlib, which the extra ``plot`` installs, is missing.
        """
        return draw_overview(self)

    def save(self, folder: str | os.PathLike[str]) -> str:
        """Write an export with all outputs. :func:`load_result` reads it, and has an example.

        Args:
            folder: The directory to create, as a path or fsspec URL.

        Returns:
            The export's location, which has a suffix such as ``-v1`` if ``folder`` already exists.

        Raises:
            OSError: If a file cannot be written. No partial export remains.
        """
        return write_export(self, os.fspath(folder))

    def threshold(self, max_error: float, confidence: float = 0.95) -> Threshold:
        """Select the lowest ``result.confidence`` at which to accept a prediction.

        The guarantee holds for new samples from the same distribution, scored with the same settings. This result
        must have labels that influenced neither the weights, the choice of checkpoint nor the temperature. Each
        candidate gets an exact binomial test, in up to eight sequences that share the significance level.

        Args:
            max_error: The maximum error rate among the accepted predictions.
            confidence: The guarantee fails with a probability of at most ``1 - confidence``.

        Returns:
            The threshold, and the fraction of the labelled samples that it accepts.

        Raises:
            MCDropoutError: If the result is not that of a labelled, held-out multiclass or binary dataset with equally
                many passes for all samples, or if it has too few samples or too many errors for any threshold.

        Example:
            >>> from lightning_mcdu import MCDropoutUncertainty
            >>> metric = MCDropoutUncertainty()
            >>> metric.update(torch.linspace(0.75, 1, 200)[None], torch.ones(200))
            >>> metric.result().threshold(max_error=0.05)
            Threshold(confidence=0.75, coverage=1.0)
        """
        if self.target is None or "confidence" not in self.columns:
            raise MCDropoutError(
                "A threshold needs a multiclass or binary result with labels, such as that of a validation set; this "
                f"is a {self.info.task} result{'' if 'error' in self.columns else ' without labels'}."
            )
        if self.info.role == "train":
            raise MCDropoutError("A threshold from the training set guarantees nothing. Use a held-out set's result.")
        if self.info.adaptive:
            raise MCDropoutError("A threshold needs equally many passes for all samples. Score with `adaptive=False`.")
        labelled = ~self.error.isnan()
        return select_threshold(self.confidence[labelled], self.error[labelled] > 0, max_error, confidence)

    def to(self, device: torch.device | str) -> Self:
        """Move the tensors of all outputs. Lightning calls this on the return value of ``predict_step``.

        Args:
            device: The target device.

        Returns:
            A copy of this result. Its ``maps`` stay in their files.
        """

        def move_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.to(device) for name, tensor in tensors.items()}

        return replace(
            self,
            columns=move_tensors(self.columns),
            queue=self.queue.to(device),
            picks=self.picks.to(device),
            id=self.id.to(device) if isinstance(self.id, Tensor) else self.id,
            tables=move_tensors(self.tables),
            gallery=move_tensors(self.gallery),
            secondary_outputs={name: output.to(device) for name, output in self.secondary_outputs.items()},
        )


def load_result(folder: str | os.PathLike[str]) -> UncertaintyResult:
    """Read an export. Nothing is unpickled.

    Args:
        folder: The directory that holds meta.json, as a path or fsspec URL.

    Returns:
        The result that was saved, with all its outputs.

    Raises:
        FileNotFoundError: If ``folder`` holds no export, or an incomplete one.
        MCDropoutError: If the export is damaged, or of a newer format.

    Example:
        >>> from lightning_mcdu import MCDropoutUncertainty
        >>> metric = MCDropoutUncertainty(head="logits")
        >>> metric.update(torch.randn(30, 8, 3))
        >>> location = metric.result().save("memory://exports/example")
        >>> load_result(location) == metric.result()
        True
    """
    return read_export(os.fspath(folder), UncertaintyResult)
