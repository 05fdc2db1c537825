"""The task registry. To add a task, subclass ``Task`` and list the subclass here."""

from typing import Literal

from lightning_mcdu.errors import check_choice
from lightning_mcdu.tasks.base import Task
from lightning_mcdu.tasks.classification import AutoTask, Binary, Multiclass, Multilabel, Segmentation, Tokens
from lightning_mcdu.tasks.detection import Detection
from lightning_mcdu.tasks.regression import Regression

TaskName = Literal["multiclass", "binary", "multilabel", "segmentation", "tokens", "regression", "detection"]

_TASK_TYPES = {
    task.name: task for task in (Multiclass, Binary, Multilabel, Segmentation, Tokens, Regression, Detection)
}


def get_task_type(name: str | None) -> type[Task]:
    """Return the class for a value of the ``task`` argument."""
    check_choice("task", name, [None, *_TASK_TYPES])
    return AutoTask if name is None else _TASK_TYPES[name]
