"""The arrays that kernels are given."""

import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

from densefield.engine.threads import thread_count

_CACHE_LINE = 64
# Between two threads' scratch memory, as a core fetches lines beyond those that it uses.
_GAP_IN_BYTES = 4096


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, so that vectors do not straddle two.

    Torch would align it too, but NumPy asks for huge pages, which spares most page faults.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))  # in a third of the time that NumPy takes to tell
    return np.ndarray(shape, dtype, memory, offset=-address % _CACHE_LINE)


def scratch_for(jobs: int, length: int, dtype: DTypeLike) -> np.ndarray:
    """A row of at least `length` zeros for each thread that may take one of these jobs."""
    itemsize = np.dtype(dtype).itemsize
    row_bytes = (length * itemsize + _GAP_IN_BYTES) // _CACHE_LINE * _CACHE_LINE
    scratch = aligned_empty((min(jobs, thread_count()), row_bytes // itemsize), dtype)
    scratch.fill(0)
    return scratch


def as_scale(scale: np.ndarray | None, dtype: DTypeLike) -> np.ndarray:
    """A (B, 1, N) scale in this dtype. An empty array stands for none, where None would compile each kernel twice."""
    if scale is None:
        return np.empty((0, 1, 0), dtype)
    return scale.astype(dtype, copy=False)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
