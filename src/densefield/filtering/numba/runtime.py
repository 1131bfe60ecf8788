"""How the CPU kernels are compiled, given their arrays and spread over threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from torch import Tensor

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

# Waking a thread costs about as much as this many multiply-adds on memory.
_WORK_PER_THREAD = 2**16
_CACHE_LINE = 64


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use and cache on disk. A kernel runs without the GIL and may not allocate."""
    # Reference counting is off, as it would put atomic operations into the inner loops.
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel. It is never called from Python, so it may take and return vectors."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that vectors do not straddle two.

    Torch would align it too, but NumPy asks for huge pages, which spares most page faults.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def as_scale(scale: Tensor | None, like: np.ndarray) -> np.ndarray:
    """An empty array stands for no scale, where None would compile each kernel twice."""
    return np.empty((0, 1, 0), like.dtype) if scale is None else as_array(scale)


def split(count: int, work_each: int) -> list[range]:
    """Share `count` items between as many of torch's threads as the work is worth."""
    parts = max(1, min(torch.get_num_threads(), count, count * work_each // _WORK_PER_THREAD))
    return [range(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def in_parallel(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Run the first job on this thread and the others beside it.

    Numba's own `parallel=True` changes torch's thread count and kills forked DataLoader workers.
    """
    others = [_pool.submit(function, job) for job in jobs[1:]]
    try:
        first = function(jobs[0])
    finally:
        wait(others)
    return [first, *(future.result() for future in others)]


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densefield")


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_start_pool)
