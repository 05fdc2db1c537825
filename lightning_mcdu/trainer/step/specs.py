"""The names and tasks of a step's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from torch import Tensor, nn

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.noise.interception import get_named_modules
from lightning_mcdu.scoring.prediction import DEFAULT_OUTPUT_NAME, OutputSpec
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks import TaskName
from lightning_mcdu.trainer.step.criteria import Family
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.subgraph import reject_on_error


def find_task(family: Family, prediction: Tensor, inputs: Sequence[Tensor], is_padded: bool) -> TaskName:
    """Return the task of an arranged prediction ``[samples, ...]`` that is computed from ``inputs``.

    Args:
        is_padded: Whether its second axis has labels only up to each sample's own length.
    """
    if family == "regression":
        return "regression"
    if prediction.shape[1:].numel() == 1 and prediction.ndim <= 2:
        return "binary"
    if family == "softmax":
        if prediction.ndim == 2:
            return "binary" if prediction.shape[1] == 2 else "multiclass"
        return "tokens" if prediction.ndim == 3 else "segmentation"
    sequences = (each for each in inputs if each.ndim == (3 if each.is_floating_point() else 2))
    sample_count, length = prediction.shape[:2]
    shapes = (sample_count, length), (sample_count, length + 1)  # the second if it predicts each next position
    if (is_padded or prediction.shape[2:] == (1,)) and any(each.shape[:2] in shapes for each in sequences):
        return "tokens"
    return "segmentation" if prediction.ndim == 3 or prediction.shape[1] == 1 else "multilabel"


@reject_on_error
def has_padding(output: Output) -> bool:
    """Return whether ``output`` has sigmoids ``[samples, positions]`` whose labels end at different positions."""
    part = output.parts[0]
    if output.family != "sigmoid" or len(output.parts) > 1 or len(part.shape) != 2 or not part.criteria:
        return False
    is_labelled = part.find_labelled().movedim(part.sample_axis or 0, 0)
    return bool((is_labelled[:, 1:] <= is_labelled[:, :-1]).all()) and len(is_labelled.sum(1).unique()) > 1


def name_outputs(model: nn.Module, outputs: Sequence[Output]) -> list[str]:
    """Name each output by its key in what the model returns, or else by its head, or else by its labels."""
    if len(outputs) == 1:
        return [DEFAULT_OUTPUT_NAME]
    module_names = {module: name for name, module in get_named_modules(model).items()}
    heads = [module_names.get(output.root.head or model, "").split(".") for output in outputs]
    names = []
    for output, head in zip(outputs, heads, strict=True):
        others = [other for other in heads if other is not head]
        prefixes = (head[:length] for length in range(1, len(head) + 1))
        own_head = next(
            (".".join(each) for each in prefixes if all(other[: len(each)] != each for other in others)), ""
        )
        returned_keys = [key for key in output.root.path if isinstance(key, str)]
        label_paths = sorted(output.label_paths or output.reference_label_paths, key=str)
        label_keys = [path[-1] for path in label_paths if path and isinstance(path[-1], str)]
        candidates = (*returned_keys[-1:], own_head, *label_keys)
        names.append(next((name for name in candidates if name.replace(".", "_").isidentifier()), DEFAULT_OUTPUT_NAME))
    return [name if names.count(name) == 1 else f"{name}_{names[:at].count(name)}" for at, name in enumerate(names)]


def make_specs(
    settings: Settings, outputs: Mapping[str, Output], tasks: Mapping[str, TaskName]
) -> dict[str, OutputSpec]:
    """Return the specification of each output, primary first. A keyword that the user gives wins over ``tasks``."""
    given = settings.task or {}
    if not isinstance(given, Mapping):
        same_task = (name for name, task in tasks.items() if task == given)
        same_family = (name for name, task in tasks.items() if _is_same_family(task, given))
        given = {next(chain(same_task, same_family, tasks)): given}
    if unknown := [name for name in given if name not in outputs]:
        raise MCDropoutError(f"`task` names the outputs {unknown}, but those of the step are {list(outputs)}.")
    specs: dict[str, OutputSpec] = {}
    for name, task_name in {**given, **{name: task for name, task in tasks.items() if name not in given}}.items():
        output = outputs[name]
        task = settings.make_task(task_name, is_primary=not specs)
        head = settings.head or (output.head if _is_same_family(task_name, tasks[name]) else None)
        task = replace(task, head=head or task.head)
        if settings.ignore_index is None and output.ignore_index is not None:
            task = replace(task, ignore_index=output.ignore_index)
        specs[name] = OutputSpec(task, not head, output.description)
    return specs


def _is_same_family(task: object, other: object) -> bool:
    return (task == "regression") == (other == "regression")
