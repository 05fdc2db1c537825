"""The private names and implementation details of other libraries on which data loading depends."""

import sys
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader, get_worker_info


def is_standard_loader(loader: object) -> bool:
    """Return whether ``loader`` is a ``DataLoader`` that does not override iteration."""
    methods = ("__iter__", "_get_iterator")
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)


def is_stateful_loader(loader: object) -> bool:
    """Return whether ``loader`` iterates as torchdata's ``StatefulDataLoader``, which yields torch's batches."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and getattr(type(loader), "__iter__", None) is module.StatefulDataLoader.__iter__


def is_standard_batch_sampler(batch_sampler: object) -> bool:
    """Return whether ``batch_sampler`` only splits the indices of its sampler into batches."""
    module = sys.modules.get("torchdata.stateful_dataloader.sampler")
    return type(batch_sampler) in (BatchSampler, getattr(module, "BatchSampler", None))


def set_sampler(owner: object, sampler: object) -> None:
    """Set ``owner.sampler``, which ``DataLoader.__setattr__`` forbids."""
    vars(owner)["sampler"] = sampler


def set_worker_dataset(dataset: object) -> None:
    """Set ``get_worker_info().dataset``, which is read-only."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def is_called_by_trainer() -> bool:
    """Return whether the nearest caller outside data loading is ``CombinedLoader``, which all Trainer loops use."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith((f"{__package__}.", "torch.utils.data.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").endswith(".utilities.combined_loader")


def get_uncompiled_module(module: nn.Module) -> Any:
    """Return the module that ``torch.compile`` wrapped, or ``module`` if it is not compiled."""
    return getattr(module, "_orig_mod", module)
