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

    _MOST_SPARE = 2**28  # here, as a finaliser may outlive the module's globals
    # By identity, the oldest first. A dict's single operations need no lock, which a finaliser could not take safely.
    _spare: ClassVar[dict[int, np.ndarray]] = {}

    def __init__(self, size: int) -> None:
        self._memory = None
        for key, memory in self._spare.copy().items():
            if size <= len(memory) <= _LOOSEST_FIT * size:
                self._memory = self._spare.pop(key, None)  # unless another thread was first
            if self._memory is not None and len(self._memory) >= size:
                break
        else:
            self._keep_at_most(self._spare_bytes() - size)
            self._memory = np.empty(size, np.uint8)
        self.__array_interface__ = self._memory.__array_interface__

    def __del__(self) -> None:
        if self._memory is not None and len(self._memory) <= self._MOST_SPARE:
            self._spare[id(self._memory)] = self._memory
            self._keep_at_most(self._MOST_SPARE)

    def _spare_bytes(self) -> int:
        return sum(len(memory) for memory in self._spare.copy().values())

    def _keep_at_most(self, size: int) -> None:
        for key in self._spare.copy():
            if self._spare_bytes() > size:
                self._spare.pop(key, None)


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
