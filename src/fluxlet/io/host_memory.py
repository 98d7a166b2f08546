"""Host memory for arrays that are about to replace a model's."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable

import numpy as np

ALIGNMENT = 64
"""XLA's CPU back end takes over memory with this alignment instead of copying it."""

_RELEASE_EVERY_BYTES = 8 << 20
_allocated_since_release = 0


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    global _allocated_since_release
    size = math.prod(shape) * dtype.itemsize
    _allocated_since_release += size
    if _allocated_since_release >= _RELEASE_EVERY_BYTES:
        _allocated_since_release = 0
        _release_freed_memory()
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _release_freed_memory() -> None:
    """Hands glibc's free blocks back to the system.

    glibc keeps arrays of up to 32 MiB on its heap, where the hole that a replaced one leaves can be
    a few bytes too small for the next of its size. Without this, a load would grow the process.
    """
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
