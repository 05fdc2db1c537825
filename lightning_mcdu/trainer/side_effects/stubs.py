"""Stubs that discard a step's writes to objects that cannot be restored: files, writers and large arrays."""

import copy
import csv
import io
from contextlib import ExitStack
from tempfile import NamedTemporaryFile
from types import MethodType
from typing import Any, override

import numpy as np

from lightning_mcdu.object_graph import is_subclass_of_imported

_CSV_WRITER_TYPES = (type(csv.writer(io.StringIO())), csv.DictWriter)
_TRACKER_TYPES = ("torch.utils.tensorboard.SummaryWriter", "tensorboardX.SummaryWriter", "wandb.sdk.wandb_run.Run")


def is_replaceable(value: object) -> bool:
    """Return whether ``value`` is of a type that has a stub, or is a method of an experiment tracker."""
    return issubclass(type(value), (io.IOBase, np.ndarray, *_CSV_WRITER_TYPES)) or _is_tracker(value)


def _is_tracker(value: Any) -> bool:
    owner_type: type = type(value.__self__ if type(value) is MethodType else value)
    return is_subclass_of_imported(owner_type, _TRACKER_TYPES)


def make_stub(value: object, stack: ExitStack) -> object:
    """Return what replaces ``value`` until ``stack`` closes, which is ``value`` itself if it takes no writes."""
    if isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap) and value.flags.writeable:
        view = value.view(_ConstantArray)
        view.flags.writeable = False
        return view
    if _is_tracker(value):
        return NullObject()
    if isinstance(value, csv.DictWriter):
        return csv.DictWriter(io.StringIO(), value.fieldnames, extrasaction="ignore")
    if isinstance(value, _CSV_WRITER_TYPES):
        return csv.writer(io.StringIO())
    if not isinstance(value, io.IOBase) or value.closed or not value.writable():
        return value
    if isinstance(value, io.StringIO | io.BytesIO):
        return copy.copy(value)
    return stack.enter_context(NamedTemporaryFile("w" if isinstance(value, io.TextIOBase) else "wb"))


class NullObject:
    """A stub for an optimizer, a scheduler or a tracker: every attribute, item and call gives the object itself."""

    def __getattr__(self, name: str) -> NullObject:
        return self

    def __getitem__(self, key: object) -> NullObject:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NullObject:
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    __iter__ = None


class _ConstantArray(np.ndarray[Any, Any]):
    """Ignores writes while it is read-only, as its views are. Its copies are of this class too, and are writeable."""

    @override
    def __setitem__(self, key: Any, value: Any) -> None:
        if self.flags.writeable:
            super().__setitem__(key, value)

    @override
    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(type(each) is _ConstantArray and not each.flags.writeable for each in written):
            return written[0]
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_to_plain_array, written))
        return getattr(ufunc, method)(*map(_to_plain_array, inputs), **kwargs)


def _to_plain_array(value: object) -> object:
    return np.asarray(value) if type(value) is _ConstantArray else value
