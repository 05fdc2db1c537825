"""The limit on the size of a model's calls, and the back-off that lowers it when a call runs out of memory."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_mcdu.errors import describe_error

# The allocators of the CPU and of MPS, and CUDA's libraries, raise plain RuntimeErrors.
_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size", "alloc_failed")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether ``error``, or its cause, comes from a failed allocation on any device."""
    if error is None:
        return False
    has_message = isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _MESSAGES)
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_memory(error.__cause__)


class CallSize(NamedTuple):
    """The size of one call of a model."""

    sample_count: int
    pass_count: int
    is_separable: bool  # False: the samples must stay in one call


@dataclass(frozen=True)
class CallLimit:
    """The maximum size of one call of a model."""

    max_samples: int = sys.maxsize
    max_rows: int = sys.maxsize  # samples times passes
    reasons: tuple[str, ...] = ()  # the failures that led to it

    def clamp(self, size: CallSize) -> CallSize:
        """Return the largest part of ``size`` within the limit. Passes have priority, since they share the prefix."""
        if not size.is_separable:
            return CallSize(size.sample_count, max(1, min(size.pass_count, self.max_rows // size.sample_count)), False)
        pass_count = min(size.pass_count, self.max_rows)
        return CallSize(min(size.sample_count, self.max_samples, self.max_rows // pass_count), pass_count, True)

    def back_off(self, error: Exception, size: CallSize) -> CallLimit | None:
        """Return the limit after a call of ``size`` ran out of memory, or ``None`` if no smaller call exists.

        The samples are halved if they can be, and otherwise the passes.
        """
        if size.is_separable and size.sample_count > 1:
            row_count = math.ceil(size.sample_count / 2) * size.pass_count
        elif size.pass_count > 1:
            row_count = size.sample_count * math.ceil(size.pass_count / 2)
        else:
            return None
        return self.lower(error, size, row_count, bounds_rows=size.pass_count > 1)

    def lower(self, error: Exception, size: CallSize, maximum: int, bounds_rows: bool) -> CallLimit:
        """Return a limit of ``maximum`` samples, and rows if ``bounds_rows``, because a call of ``size`` failed."""
        reason = f"calls of {size.sample_count} samples and {size.pass_count} passes: {describe_error(error)}"
        max_rows = min(self.max_rows, maximum) if bounds_rows else self.max_rows
        return CallLimit(min(self.max_samples, maximum), max_rows, (*self.reasons, reason))


@dataclass(eq=False)
class TrialOutOfMemory(BaseException):
    """Aborts the trials. It is not an ``Exception``, so that no trial mistakes it for a rejection by the model."""

    error: Exception
    size: CallSize


@contextmanager
def abort_trials_on_out_of_memory(size: CallSize) -> Iterator[None]:
    """Convert an out-of-memory error in a call of ``size`` to ``TrialOutOfMemory``."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise TrialOutOfMemory(error, size) from None
        raise
