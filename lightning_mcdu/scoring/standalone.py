"""The inputs of an ``Evaluator`` for a model that runs without a Trainer."""

from abc import ABC
from dataclasses import replace
from functools import partial
from typing import Any, cast, override

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_mcdu.batch_tree import to_device
from lightning_mcdu.data.opening import Data, open_source
from lightning_mcdu.data.sharding import Shards
from lightning_mcdu.record import RunInfo
from lightning_mcdu.reporting.maps import MapStore
from lightning_mcdu.sampling.adapter import get_model_device
from lightning_mcdu.sampling.discovery.selection import get_frozen_modules
from lightning_mcdu.scoring import progress
from lightning_mcdu.scoring.evaluator import EvaluatorConfig
from lightning_mcdu.scoring.forward import ForwardPrediction
from lightning_mcdu.scoring.prediction import CallOptions, PredictionFn
from lightning_mcdu.scoring.settings import Settings
from lightning_mcdu.tasks import TaskName


def check_model(model: object) -> None:
    """Raise ``TypeError`` unless ``model`` is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module; got a {type(model).__name__}.")


def open_dataset(
    model: nn.Module, data: Data, settings: Settings, role: str | None, shows_progress: bool
) -> tuple[PredictionFn, EvaluatorConfig]:
    """Return the arguments of an ``Evaluator`` for ``data``. Hold ``rng.LOCK`` from this call until it is scored."""
    check_model(model)
    device = get_model_device(model)
    source = open_source(data, settings.batch_size, settings.seed)
    if settings.task is None and source.pool and source.pool.task in ("multilabel", "regression"):
        settings = replace(settings, task=cast(TaskName, source.pool.task))
    config = EvaluatorConfig(
        shards=Shards.from_source(source),
        settings=settings,
        info=RunInfo(role=role),
        device=device,
        transfer_batch=partial(apply_to_collection, dtype=_Movable, function=partial(_move_to_device, device)),
        frozen_modules=get_frozen_modules(model),
        progress_bar=progress.open_text_bar if shows_progress and progress.is_interactive() else progress.open_null_bar,
        open_maps=(lambda *_: MapStore.create_temporary()) if settings.keep_predictions else None,
    )
    return ForwardPrediction(model, settings, CallOptions()), config


class _Movable(ABC):  # noqa: B024
    """Matches any object with a method ``to``, such as a tensor, a graph or a tokenizer's output."""

    @classmethod
    @override
    def __subclasshook__(cls, subclass: type) -> bool:
        return callable(getattr(subclass, "to", None))


def _move_to_device(device: torch.device, value: Any) -> Any:
    moved = to_device(value, device) if isinstance(value, Tensor) else value.to(device)
    return value if moved is None else moved
