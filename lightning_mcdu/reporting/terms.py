"""The task-specific columns and wording of reports, tables and figures."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

lazy from torch import Tensor

from lightning_mcdu.record import Record, RunInfo

_EPISTEMIC_COLUMNS = ("bald", "top_variance", "flip_rate", "epistemic_variance", "box_spread")
HEADINGS = {
    "confidence": "conf",
    "predictive_entropy": "H[tot]",
    "expected_entropy": "H[alea]",
    "bald": "BALD",
    "top_variance": "topVar",
    "flip_rate": "flip%",
    "box_spread": "spread",
    "total_entropy": "H[sum]",
    "num_boxes": "boxes",
    "predictive_variance": "var[tot]",
    "aleatoric_variance": "var[alea]",
    "epistemic_variance": "var[epi]",
}


class RecordHeader(Protocol):
    """The part of a ``Record`` that an export gives without reading its arrays."""

    @property
    def info(self) -> RunInfo: ...

    @property
    def columns(self) -> Container[str]: ...

    @property
    def stochastic(self) -> bool: ...


@dataclass(frozen=True)
class TaskTerms:
    """The columns of a task, and the words that describe them."""

    has_classes: bool  # whether `pred` and `target` are class indices
    parts: tuple[str, str, str]  # the columns of total, aleatoric and epistemic uncertainty
    histograms: tuple[str, ...]  # the columns that get a histogram
    ranked_scores: tuple[str, ...]  # the columns in the tables of the queue and the picks
    epistemic_name: str
    epistemic_label: str  # in a caption
    measure: str  # the quantity that `parts` measure
    unit: str  # the unit of `parts`, for axis labels
    risk: str  # what the risk-coverage curve measures
    risk_order: str
    conventions: str
    elements: str = "samples"  # what a sample has one prediction for, if it has several
    outputs: str = "classes"
    class_table: str = "By target class"
    first_class_in_maps: int = 0  # in the gallery of overlapping masks, 0 marks the pixels without any label


_CLASSIFICATION = TaskTerms(
    has_classes=True,
    parts=("predictive_entropy", "expected_entropy", "bald"),
    histograms=("predictive_entropy", "expected_entropy", "bald", "confidence", "flip_rate"),
    ranked_scores=("predictive_entropy", "bald"),
    epistemic_name="BALD",
    epistemic_label="BALD",
    measure="entropy, in nats",
    unit="(nats)",
    risk="error rate",
    risk_order="most confident first",
    conventions=(
        "Entropies are in nats. p_t is the probability vector of pass t, and mean_p their mean. H[tot] = H[mean_p] is "
        "total uncertainty, H[alea] = mean H[p_t] aleatoric, and BALD = H[tot] - H[alea] epistemic, never negative. "
        "pred and conf are the argmax and max of mean_p, topVar is the variance of that class's probability, and "
        "flip% the share of passes that disagree with the most frequent class."
    ),
)
_REGRESSION = TaskTerms(
    has_classes=False,
    parts=("predictive_variance", "aleatoric_variance", "epistemic_variance"),
    histograms=("predictive_variance", "aleatoric_variance", "epistemic_variance"),
    ranked_scores=("aleatoric_variance", "epistemic_variance"),
    epistemic_name="epistemic variance",
    epistemic_label="var",
    measure="variance",
    unit="variance",
    risk="RMSE",
    risk_order="lowest variance first",
    conventions=(
        "Variances are in the target's units, squared. var[epi], epistemic, is the variance of the passes' "
        "predictions. Where the model predicts a variance, var[alea], aleatoric, is its mean, and var[tot] the sum of "
        "both."
    ),
    elements="values",
)
_DETECTION = replace(
    _CLASSIFICATION,
    has_classes=False,
    histograms=("predictive_entropy", "expected_entropy", "bald", "box_spread"),
    ranked_scores=("num_boxes", "total_entropy", "bald"),
    conventions=(
        "Entropies are in nats. Boxes of one label are matched across the passes by their IoU. p_t is a box's score in "
        "pass t, or 0 if that pass lacks it, and mean_p their mean. H[tot] = H[mean_p] is total uncertainty, H[alea] = "
        "mean H[p_t] aleatoric, and BALD = H[tot] - H[alea] epistemic. spread is the standard deviation of a box's "
        "coordinates, as a fraction of its size. H[sum] is the sum of H[tot] over an image's boxes. An image without "
        "boxes scores 0. error is the share of false positives and misses among an image's outcomes."
    ),
    elements="boxes",
)
_TERMS_BY_TASK = {
    "detection": _DETECTION,
    "multilabel": replace(
        _CLASSIFICATION, elements="labels", outputs="labels", class_table="By label", first_class_in_maps=1
    ),
    "segmentation": replace(_CLASSIFICATION, elements="pixels"),
    "tokens": replace(_CLASSIFICATION, elements="tokens"),
    "regression": _REGRESSION,
}


def get_task_terms(record: RecordHeader) -> TaskTerms:
    """Return the terms for the task of ``record``."""
    return _TERMS_BY_TASK.get(record.info.task, _CLASSIFICATION)


def get_element_name(record: RecordHeader) -> str:
    """Return the unit in which accuracy and errors are counted, such as "pixels"."""
    return "samples" if "pred" in record.columns else get_task_terms(record).elements


def filter_defined_columns(record: RecordHeader, names: Sequence[str]) -> list[str]:
    """Return the ``names`` that are columns, excluding epistemic scores if there are no stochastic layers."""
    return [name for name in names if name in record.columns and (record.stochastic or name not in _EPISTEMIC_COLUMNS)]


def has_uncertainty(record: RecordHeader) -> bool:
    """Return False for a regression with neither stochastic layers nor a predicted variance."""
    return bool(filter_defined_columns(record, get_task_terms(record).parts))


def get_total_variance(record: Record) -> Tensor:
    """Return a regression's predictive variance, which is the epistemic one if the model predicts none."""
    return record.columns.get("predictive_variance", record.epistemic)


def count_labelled_samples(record: Record) -> int:
    """Return the number of samples with at least one label."""
    return len(record) - int(record.error.isnan().sum())


def get_class_name(record: RecordHeader, label: int) -> str:
    """Return the name of the class ``label``, or its index if there are no names."""
    return record.info.class_names[label] if record.info.class_names else str(label)
