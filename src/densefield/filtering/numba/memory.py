"""The arrays that kernels are given."""

import math

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, so that vectors do not straddle two.

    Torch would align it too, but NumPy asks for huge pages, which spares most page faults.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % _CACHE_LINE)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().resolve_neg().contiguous().numpy()


def as_scale(scale: Tensor | None, dtype: DTypeLike) -> np.ndarray:
    """An empty array stands for no scale, where None would compile each kernel twice."""
    return np.empty((0, 1, 0), dtype) if scale is None else as_array(scale).astype(dtype, copy=False)
