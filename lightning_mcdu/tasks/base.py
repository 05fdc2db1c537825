"""The task interface: how a model's outputs become per-sample scores, and how those become a summary."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError, check_choice
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.tasks.scorer import BlockScorer, ScorerInputs
from lightning_mcdu.tasks.scorer import Columns as Columns
from lightning_mcdu.tasks.scorer import Reduction as Reduction

ClassNames = Sequence[str] | Mapping[int, str]
Summary = dict[str, float]


class UnreadableOutputError(MCDropoutError):
    """The model returned nothing that can be scored. The remedy depends on the interface, so the caller adds it."""


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction. A sample has one or more elements: labels, pixels, tokens or output values."""

    head: Head = "logits"
    temperature: float = 1.0
    reduction: Reduction = "mean"
    ignore_index: int = -100
    class_names: ClassNames | None = None

    name: ClassVar[str]
    float_columns: ClassVar[tuple[str, ...]]  # the scorer's per-sample columns, stored as float32
    int_columns: ClassVar[tuple[str, ...]]  # the same, stored as int32
    epistemic_columns: ClassVar[tuple[str, ...]]  # those that need stochastic layers; the first orders the queue
    finite_column: ClassVar[str]  # a column that is finite only if the sample's outputs are
    has_maps: ClassVar[bool] = False  # whether it can return a score for each pixel or token
    has_tally: ClassVar[bool] = False  # whether its diagnostics come from counts that are summed over samples
    target_keys: ClassVar[tuple[str, ...]] = ("labels", "label", "target", "y")

    def __post_init__(self) -> None:
        check_choice("head", self.head, get_args(Head))
        check_choice("reduction", self.reduction, get_args(Reduction))
        temperature: object = self.temperature
        if not (isinstance(temperature, Real) and 0 < float(temperature) < math.inf):
            raise MCDropoutError(f"`temperature` must be a positive number; got {temperature!r}.")
        if not isinstance(self.ignore_index, int) or abs(self.ignore_index) >= 2**31:
            raise MCDropoutError(f"`ignore_index` must be a 32-bit integer; got {self.ignore_index!r}.")
        names = self.class_names
        if isinstance(names, Mapping) and set(names) == set(range(len(names))):  # such as Hugging Face's `id2label`
            object.__setattr__(self, "class_names", [names[index] for index in range(len(names))])
        elif isinstance(names, str | Mapping | set):
            raise MCDropoutError(f"`class_names` must list the names in class order; got {self.class_names!r}.")

    def extract_prediction(self, output: Any) -> Tensor:
        """Extract the tensor to score from the model's ``output``."""
        return read_output(output)

    def detect_head(self, origin: Head | Literal["derived"] | None, example: Tensor) -> Head:
        """Infer the head from the operation that produced the output.

        Args:
            origin: The head that this operation implies. "derived" is arithmetic on probabilities, as in an ensemble.
            example: The output of one pass, ``[samples, ...]``. Its values are inspected only for "derived".
        """
        return "logits" if origin is None or origin == "derived" else origin

    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        """Convert ``outputs``, ``[passes, samples, ...]``, to probabilities ``[passes, samples, classes]``."""
        raise MCDropoutError(f"This needs one class for each sample, which task={self.name!r} does not predict.")

    def needs_tally(self, outputs: Tensor) -> bool:
        """Return whether the scorer of ``outputs``, ``[passes, samples, ...]``, sums counts over the samples."""
        return self.has_tally

    def get_image_maps(self, maps: Columns) -> Columns:
        """Return ``maps`` as ``[samples, (depth,) height, width]`` for the gallery; empty if they are not images."""
        return {}

    @abstractmethod
    def create_scorer(self, outputs: Tensor, inputs: ScorerInputs) -> BlockScorer:
        """Validate the shapes of a batch whose first chunk of passes is ``outputs``, and return its scorer."""

    @abstractmethod
    def summarise(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary, Columns]:
        """Turn the stored columns of a whole set into a result's columns, its summary and its tables.

        Args:
            stored: ``float_columns`` and ``int_columns``, ``[samples]`` each. Missing values are 0.
            tally: The sum of the batches' tallies, for a task that ``needs_tally``.
        """

    @abstractmethod
    def summarise_dropout_off(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary]:
        """Like ``summarise``, for the predictions without dropout. Returns no tables."""

    def estimate_paired_errors(self, stored: Columns) -> Summary:
        """Return the standard error of each metric's difference from its ``dropout_off_`` counterpart, if known."""
        return {}

    def get_info_fields(self, num_outputs: int) -> dict[str, Any]:
        """Return the fields of ``RunInfo`` that this task determines."""
        return {"task": self.name, "reduction": self.reduction}


def have_equal_squeezed_shapes(left: Sequence[int], right: Sequence[int]) -> bool:
    """Return whether two shapes are equal after removing their axes of length 1."""
    return [size for size in left if size != 1] == [size for size in right if size != 1]


def read_output(output: Any) -> Tensor:
    """Return ``output`` if it is a tensor, or its ``logits``."""
    tensor = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
        description = (
            f"a tensor of {tensor.dtype}" if isinstance(tensor, Tensor) else f"a {type(output).__name__}{keys}"
        )
        raise UnreadableOutputError(
            f"Expected the model to return a floating-point tensor or something with `logits`; got {description}."
        )
    return tensor


def compute_means(columns: Columns) -> Summary:
    """Return the mean of each column."""
    return dict(zip(columns, torch.stack(list(columns.values())).double().mean(1).tolist(), strict=True))
