"""Control of when glibc returns freed memory to the system. Memory that it has returned costs page faults to reuse."""

import ctypes
import os
import platform
from functools import cache

_MIN_BYTE_COUNT = 2**23  # for smaller tensors, the later page faults cost more than the memory is worth
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from `malloc.h`
_MAX_BLOCK_BYTES = 2**25  # glibc maps larger blocks separately, whatever its threshold
_KEPT_BYTES = 2**28  # glibc's own rule keeps at most twice `_MAX_BLOCK_BYTES`
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_has_set_thresholds = False


def set_trim_threshold(output_bytes: float) -> None:
    """Let glibc keep the memory of one call of the model for the next, unless ``trim_heap`` applies to its outputs."""
    global _has_set_thresholds
    is_small = output_bytes < _MIN_BYTE_COUNT
    if _glibc and (is_small or _has_set_thresholds) and not _has_user_settings():
        _has_set_thresholds = True
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MAX_BLOCK_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES if is_small else 2 * _MAX_BLOCK_BYTES)


@cache
def _has_user_settings() -> bool:
    return any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)


def trim_heap(nbytes: float) -> None:
    """Return free heap memory to the system if the tensors that were just freed had a large size, ``nbytes``.

    The blocks of single samples are too small for the user's batches, so they would add to the peak of later steps.
    """
    if _glibc and nbytes >= _MIN_BYTE_COUNT:
        _glibc.malloc_trim(0)
