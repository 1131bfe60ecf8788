"""The arrays that kernels are given."""

import ctypes
import math
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from densefield.engine.threads import thread_count

_CACHE_LINE = 64
# Between two threads' scratch memory, as a core fetches lines beyond those that it uses.
_GAP_IN_BYTES = 4096
# The system's allocator reuses smaller blocks itself.
_SMALLEST_REUSED = 2**18
_LOOSEST_FIT = 1.125


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, so that vectors do not straddle two.

    Torch would align it too, but NumPy asks for huge pages, which spares most page faults.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE
    if size < _SMALLEST_REUSED:
        memory = np.empty(size, np.uint8)
    else:
        memory = np.asarray(_Loan(size))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # three times as fast as NumPy's own way
    return np.ndarray(shape, dtype, memory, offset=-address % _CACHE_LINE)


class _Loan:
    """Memory that can serve again once no array uses it. Fresh pages would take a quarter of a call's time.

    For each new block, as much spare memory is freed, so the peak is no higher than without it.
    """

    # The limits are here, as a finaliser may outlive the module's globals.
    _MOST_BYTES = 2**28
    _MOST_BLOCKS = 64
    # By identity, the oldest first. A dict's single operations need no lock, which a finaliser could not take safely.
    _spare: ClassVar[dict[int, np.ndarray]] = {}

    def __init__(self, size: int) -> None:
        self._memory: np.ndarray | None = None  # for the finaliser, should the allocation fail
        self._memory = self._take(size)
        self.__array_interface__ = self._memory.__array_interface__

    def __del__(self) -> None:
        if self._memory is not None and len(self._memory) <= self._MOST_BYTES:
            self._spare[id(self._memory)] = self._memory
            self._free(0)

    def _take(self, size: int) -> np.ndarray:
        for key, memory in self._spare.copy().items():
            # Another thread may have been first.
            if size <= len(memory) <= _LOOSEST_FIT * size and self._spare.pop(key, None) is memory:
                return memory
        self._free(size)
        return np.empty(size, np.uint8)

    def _free(self, size: int) -> None:
        """Free the oldest spare blocks: at least this many bytes, and whatever is beyond the limits."""
        spare = self._spare.copy()
        size = max(size, sum(map(len, spare.values())) - self._MOST_BYTES)
        for key, memory in spare.items():
            if size <= 0 and len(self._spare) <= self._MOST_BLOCKS:
                break
            self._spare.pop(key, None)
            size -= len(memory)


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
