"""The plain data of one scored dataset. Reports, figures and exports read nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

lazy import torch

from lightning_mcdu.errors import MCDropoutError

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and the TensorBoard plugin must not load torch
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

SCORE_THRESHOLD = 0.5  # the mean score from which a merged box counts as a prediction
BOX_TABLE_PREFIX = "detection_"


@dataclass(frozen=True)
class Site:
    """A call site in the model that draws random numbers."""

    module: str  #: as in named_modules(); empty for the model itself
    kind: str  #: "dropout", "attention", "bernoulli", ...
    rate: float | None = None


@dataclass(frozen=True)
class RunInfo:
    """How the scores were made. ``None`` means that a field does not apply, as for passes given to the metric."""

    task: str = ""
    num_passes: int = 0
    head: str | None = None
    head_detected: bool = False
    temperature: float = 1.0
    reduction: str = "mean"
    num_classes: int | None = None
    class_names: tuple[str, ...] | None = None
    num_non_finite: int = 0  #: samples that were excluded for their NaN or infinite outputs
    indexed: bool = True  #: False if the samples are numbered in order of arrival
    name: str | None = None  #: "val", "pool", a probe's key
    #: The key of this result in ``outputs``. It is exported and compared only where there are several outputs.
    output_name: str = field(default="output", compare=False)
    role: str | None = None  #: "val", "test", "predict", "pool", "probe" or "train"
    epoch: int | None = None
    step: int | None = None
    fit_started: str | None = field(default=None, compare=False)  #: the time, in ISO 8601; None outside `fit`
    fit_first_step: int | None = None  #: above 0 if that `fit` resumed or continued an earlier one
    num_available: int | None = None  #: the size of the data, of which a part may have been scored
    seed: int | None = None
    sites: tuple[Site, ...] | None = None  #: those that ran; empty for a model without stochastic layers
    blocked: tuple[Site, ...] = ()  #: found, but enabling them would change more than the noise
    layers: str | None = None  #: a description of the requested stochastic layers
    path: str | None = None  #: "branching", "vectorised", "stacked" or "loop"
    masks: str | None = None  #: "per sample", "shared", "native" or "per batch"
    watched: str | None = None  #: what was scored, such as "the input of `cross_entropy` in `validation_step`"
    acquisition: str | None = None  #: None if the picks are the head of the ranking that gives the queue
    gallery_ranking: str = "queue"  #: the ranking that the gallery shows, "queue" or "picks"
    adaptive: bool = False  #: True if samples got different numbers of passes, and the summary holds no means
    source: str | None = None  #: the fingerprint of the ActivePool that the samples came from
    augmentation: tuple[Site, ...] = ()  #: randomness before the first layer with weights, which stayed off
    added_dropout: float | None = None  #: the rate of `add_dropout`, which the model was not trained with
    fallbacks: tuple[str, ...] = ()  #: the name of each fast path that was rejected, and the reason
    unreadable: tuple[int, ...] = ()  #: the `index` of the samples that could not be loaded
    invalid_labels: tuple[int, ...] = ()  #: the `index` of the samples whose labels are out of range, and were not used
    absent_scores: tuple[str, ...] = ()  #: why `novelty`, `error_prob` or `expected_error` is absent, a sentence each


def get_epistemic_key(columns: Mapping[str, object]) -> str:
    """Return the name of the column that orders the queue: BALD, or the epistemic variance of a regression."""
    return "bald" if "bald" in columns else "epistemic_variance"


class Detections(Mapping[int, dict[str, "Tensor"]]):
    """The merged boxes of each image, by ``index``: a dict in torchmetrics' format, in descending order of score.

    Besides ``boxes``, ``scores`` and ``labels``, it has ``box_std``, ``entropy`` and ``bald``. With targets, it also
    has ``dropout_off_scores`` and ``outcomes``: 1 for a true positive, 0 for a false positive, and -1 for neither.

    Attributes:
        fields: The same keys for the boxes of all images, with the ``index`` of each box's image.
    """

    def __init__(self, index: Tensor, tables: Mapping[str, Tensor]) -> None:
        names = [name for name in tables if name.startswith(BOX_TABLE_PREFIX)]
        self.fields = {name.removeprefix(BOX_TABLE_PREFIX): tables[name] for name in names}
        self._index = index if names else index[:0]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        bounds = self._index.new_tensor([int(index), int(index) + 1])
        if torch.searchsorted(self._index, bounds).diff().item() == 0:
            raise KeyError(index)
        start, stop = torch.searchsorted(self.fields["index"], bounds).tolist()
        return {name: values[start:stop] for name, values in self.fields.items() if name != "index"}

    def __iter__(self) -> Iterator[int]:
        return iter(self._index.tolist())

    def __len__(self) -> int:
        return len(self._index)


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """Per-sample columns, ordered by ``index`` and readable as attributes, and the values derived from them.

    Attributes:
        columns: One tensor ``[samples]`` each. Always ``index`` and ``passes``.
            Classification: ``confidence``, ``margin``, ``predictive_entropy``, ``expected_entropy``, ``bald``,
            ``top_variance``, ``flip_rate``. Regression: ``epistemic_variance`` and, where the model gives a
            variance, ``aleatoric_variance`` and ``predictive_variance``.
            Detection: ``predictive_entropy``, ``expected_entropy``, ``bald``, ``box_spread``, ``total_entropy``,
            ``num_boxes`` and, with targets, ``num_true_positives``, ``num_false_positives`` and ``num_missed``.
            With one prediction a sample: ``pred`` and, with targets, ``target`` (``ignore_index`` or NaN where
            there is none). With targets: ``error``, the fraction of a sample's labelled elements that are wrong or
            their root mean squared error (NaN without a label).
            With validation data: ``novelty`` and, for multiclass and binary tasks, ``error_prob``; for a regression
            of one value, ``expected_error``.
        info: The settings, what was scored, and the sites and the path that ran.
        summary: The scalars. A value that is undefined, such as the entropy of errors without errors, is absent.
            Besides the scores and diagnostics, it can have ``num_samples``, ``num_correct``, ``num_incorrect``,
            ``num_non_finite``, ``num_invalid_labels`` and ``seconds``.
        queue: The ``index`` of the samples with the highest epistemic score, best first.
        picks: The ``index`` of the samples to label next, best first.
        id: Each sample's id, in the order of the columns.
        tables: The data behind the report and the pictures, by name.

            - ``risk_coverage``: (coverage, error rate or RMSE), in up to 200 rows.
            - ``reliability``: (count, summed confidence, number correct) for each confidence bin.
            - ``by_class``: (count, number correct, summed predictive entropy, summed BALD) for each class or label.
            - ``overlap``: (intersection, union) for each class or label, in tasks with many elements.
            - ``by_log_odds``: (log-odds, number correct, number wrong) for each occupied confidence bin, likewise.
            - ``error_ratios``: for a regression of several values, a histogram of error over standard deviation. Each
              bin is 1/16 octave wide, and bin 512 starts at 1.
            - ``dropout_off_errors``: the standard error of the paired difference in ``accuracy``, ``nll``, ``ece``,
              ``error_auroc`` and ``rmse``, or -1.
            - ``shift_tests``: for a probe, a row each for ``novelty``, ``bald``, ``predictive_entropy``,
              ``dropout_off_entropy``, ``dropout_off_confidence``, ``epistemic_variance`` and ``predictive_variance``.
              A row has the AUROC, and then the z-score against each row, or against 0.5 for itself. An absent score
              has -1, and too few samples give infinity.

        gallery: Thumbnails of the first samples of ``gallery_index``, in its order. ``image``: ``[k, 3, H, W]``, uint8.
            For segmentation ``pred`` (integer), ``aleatoric`` and ``epistemic`` (nats): ``[k, H, W]``.
        previews: A short text for each sample of the queue and the picks, by ``index``.
        maps: With ``keep_predictions``, for segmentation and tokens: each sample's full-size ``pred``, ``aleatoric``
            and ``epistemic`` maps, by ``index``. They are read from their files on access.
        secondary_outputs: The results of the other outputs of a multi-task model, by name. See ``outputs``.

    Example:
        >>> from lightning_mcdu import MCDropoutUncertainty
        >>> metric = MCDropoutUncertainty()
        >>> metric.update(torch.tensor([[0.9, 0.2]]), index=torch.tensor([7, 3]))
        >>> record = metric.result()
        >>> record.index, record.pred[record.rows(torch.tensor([7]))], list(record.outputs)
        (tensor([3, 7]), tensor([1]), ['output'])
    """

    info: RunInfo
    columns: Mapping[str, Tensor]
    summary: Mapping[str, float]
    queue: Tensor
    picks: Tensor
    id: Tensor | tuple[str, ...]
    tables: Mapping[str, Tensor] = field(default_factory=dict)
    gallery: Mapping[str, Tensor] = field(default_factory=dict)
    previews: Mapping[int, str] = field(default_factory=dict)
    maps: Mapping[int, Mapping[str, Tensor]] = field(default_factory=dict)
    secondary_outputs: Mapping[str, Self] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Tensor:
        columns: Mapping[str, Tensor] = vars(self).get("columns", {})
        if name not in columns:
            raise AttributeError(f"This result has no {name!r}. Its per-sample scores are: {', '.join(columns)}.")
        return columns[name]

    @property
    def outputs(self) -> Mapping[str, Self]:
        """The result of each output of the model, by name. The first is the primary output, which is this result."""
        return {self.info.output_name: self, **self.secondary_outputs}

    @property
    def detections(self) -> Detections:
        """For a detector, the merged boxes of each image, by ``index``. They are a view of ``tables``."""
        return Detections(self.columns["index"], self.tables)

    @property
    def target(self) -> Tensor | None:
        """Each sample's target, where samples have a single one."""
        return self.columns.get("target")

    @property
    def epistemic(self) -> Tensor:
        """The score that orders the queue, which is BALD or the epistemic variance of a regression."""
        return self.columns[get_epistemic_key(self.columns)]

    @property
    def gallery_index(self) -> Tensor:
        """The ranking whose first samples the gallery shows, which is a pool's picks or else the queue."""
        return self.picks if self.info.gallery_ranking == "picks" else self.queue

    @property
    def stochastic(self) -> bool:
        """False for a model without stochastic layers, whose epistemic scores are meaningless."""
        return self.info.sites != ()

    def rows(self, index: Tensor) -> Tensor:
        """Find the rows of samples in the columns, as in ``result.bald[result.rows(result.picks)]``.

        Args:
            index: Values of the ``index`` column.

        Returns:
            The row of each, shaped like ``index``.

        Raises:
            MCDropoutError: If one of the samples was not scored.
        """
        return find_rows(self.columns["index"], index)

    def __len__(self) -> int:
        return len(self.columns["index"])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return False
        if self.secondary_outputs and list(self.outputs) != list(other.outputs):
            return False
        return have_equal_values(vars(self), vars(other))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value:.4g}' for key, value in self.summary.items())})"


def select_ids(record: Record, rows: NDArray[np.intp]) -> list[Any]:
    """Return the integer or string id in each of ``rows`` of ``record``."""
    return [record.id[row] for row in rows] if isinstance(record.id, tuple) else record.id.numpy()[rows].tolist()


def find_rows(sorted_index: Tensor, index: Tensor) -> Tensor:
    """Return the row of each value of ``index`` in ``sorted_index``, which must contain them all."""
    rows = torch.searchsorted(sorted_index, index)
    if (is_missing := torch.searchsorted(sorted_index, index, right=True) == rows).any():
        raise MCDropoutError(f"The sample with index {int(torch.as_tensor(index)[is_missing][0])} was not scored.")
    return rows


def have_equal_values(left: Any, right: Any) -> bool:
    """Compare tensors, plain values and mappings of those exactly. In a tensor, NaN equals NaN."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return set(left) == set(right) and all(have_equal_values(value, right[key]) for key, value in left.items())
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        same_layout = left.shape == right.shape and left.dtype == right.dtype
        return same_layout and torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)
    return type(left) is type(right) and bool(left == right)
