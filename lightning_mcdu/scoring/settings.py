"""The validated keywords that the callback and ``estimate_uncertainty`` share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from lightning_mcdu.active import Acquisition, Rule, check_acquisition, find_rule
from lightning_mcdu.errors import MCDropoutError, check_choice, check_count
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.sampling.discovery.selection import Layers, parse_layers
from lightning_mcdu.sampling.sampler import MaskKind
from lightning_mcdu.tasks import TaskName, get_task_type
from lightning_mcdu.tasks.base import ClassNames, Reduction, Task

DEFAULT_SEED = 1234567

TaskNames = TaskName | Mapping[str, TaskName]  # one task, or the task of each output by name


@dataclass(kw_only=True)
class Settings:
    """The keywords of :class:`~lightning_mcdu.MCDropoutUncertaintyCallback` that do not concern a Trainer.

    Attributes:
        pick_count: ``num_picks``, with ``None`` resolved to ``top_k``.
        layer_patterns: ``layers`` as a tuple.
        default_task: The task of the primary output, as far as the keywords determine it.
    """

    num_passes: int
    temperature: float = 1.0
    head: Head | None = None
    task: TaskNames | None = None
    reduction: Reduction = "mean"
    top_k: int = 10
    num_picks: int | None = None
    acquisition: Acquisition | None = None
    adaptive: bool = False
    seed: int = DEFAULT_SEED
    max_samples: int | None = None
    batch_size: int | None = None
    layers: Layers | None = None
    add_dropout: float | None = None
    masks: MaskKind | None = None
    keep_predictions: bool = False
    ignore_index: int | None = None
    class_names: ClassNames | None = None
    forward_fn: Callable[[Any, Any], Any] | None = None
    target_fn: Callable[[Any], Any] | None = None
    id_fn: Callable[[Any], Any] | None = None
    preview_fn: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        self.num_passes = check_count("num_passes", self.num_passes)
        self.seed = check_count("seed", self.seed, 0)
        self.top_k = check_count("top_k", self.top_k, 0)
        self.pick_count = self.top_k if self.num_picks is None else check_count("num_picks", self.num_picks, 0)
        for name in ("max_samples", "batch_size"):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        for name in ("forward_fn", "target_fn", "id_fn", "preview_fn"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"`{name}` must be a function; got {getattr(self, name)!r}.")
        rate: object = self.add_dropout
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
            raise MCDropoutError(f"`add_dropout` must be a rate between 0 and 1, such as 0.2; got {rate!r}.")
        check_choice("masks", self.masks, (None, *get_args(MaskKind)))
        self.layer_patterns = parse_layers(self.layers)
        task_names = list(self.task.values()) if isinstance(self.task, Mapping) else [self.task]
        if not task_names:
            raise MCDropoutError("`task` must map at least one output name to a task; got an empty mapping.")
        self.default_task, *_ = map(self.make_task, task_names)
        check_acquisition(self.acquisition)
        if self.find_rule().needs.shared_masks and self.masks not in (None, "shared"):
            raise MCDropoutError(f"acquisition={self.acquisition!r} needs masks='shared'; got masks={self.masks!r}.")

    def make_task(self, task_name: TaskName | None, is_primary: bool = True) -> Task:
        """Build the task of one output. ``class_names`` are those of the primary output."""
        ignore_index = -100 if self.ignore_index is None else self.ignore_index
        head = "logits" if self.head is None else self.head
        class_names = self.class_names if is_primary else None
        return get_task_type(task_name)(head, self.temperature, self.reduction, ignore_index, class_names)

    def find_rule(self, task: Task | None = None, has_embeddings: bool = True) -> Rule:
        """Return the acquisition rule for a pool whose primary output has ``task``, or else ``default_task``."""
        if task is None and self.task is None and self.acquisition == "total_entropy":
            task = self.make_task("detection")  # the only task that it fits; the inferred one is checked later
        return find_rule(self.acquisition, task or self.default_task, self.adaptive, has_embeddings)


def check_name(parameter: str, name: object) -> str:
    """Return ``name`` if it is valid as one component of a logger key and of a path."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .=+-]*", name):
        raise MCDropoutError(f"`{parameter}` must be letters, digits, spaces and the signs _.=+-; got {name!r}.")
    return name
