"""Select the tensor to serve from a model's output, and reject the models that the predictor does not support."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_mcdu.batch_tree import get_children
from lightning_mcdu.data.detections import has_detections
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.tasks.base import Task, UnreadableOutputError

type OutputKey = str | int | None  # a key, attribute or index of the model's output; `None` for the whole output

UNSUPPORTED_TASK_HINT = (
    "The predictor serves one class for each sample, or a regression. To score requests for another task, call "
    "`estimate_uncertainty(model, data, task=...)`, which gives no coverage guarantee."
)
DETECTOR_MESSAGE = f"The model is a detector. {UNSUPPORTED_TASK_HINT}"


def read_served_output(output: Any, key: OutputKey, task: Task) -> Tensor:
    """Return the tensor that ``task`` reads from the entry ``key`` of the model's ``output``."""
    if key is not None:
        entries = _get_entries(output)
        if key not in entries:
            raise MCDropoutError(
                f"`output` is {key!r}, but the model's {type(output).__name__} has the entries {list(entries)}."
            )
        output = entries[key]
    try:
        return task.extract_prediction(output)
    except UnreadableOutputError as error:
        if has_detections(output):
            raise MCDropoutError(DETECTOR_MESSAGE) from None
        if key is None and (entries := _get_entries(output)):
            raise MCDropoutError(f"{error} Pass `output` to select one of the entries {list(entries)}.") from None
        raise


def check_output_shape(example: Tensor, task: Task) -> None:
    """Raise ``MCDropoutError`` if a classifier's output for one pass is not ``[samples]`` or ``[samples, classes]``."""
    if task.name != "regression" and example.ndim > 2:
        shape = ", ".join(map(str, ("batch", *example.shape[1:])))
        raise MCDropoutError(f"The model's output is shaped [{shape}]. {UNSUPPORTED_TASK_HINT}")


def _get_entries(output: Any) -> Mapping[Any, Any]:
    """Return the parts of ``output`` by key, attribute or index. A named tuple has both names and indices."""
    entries = dict(get_children(output) or {})
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        entries |= output._asdict()
    return entries
