"""pydensecrf wraps its matrices in these. Here each one is a plain float32 array."""

import numpy as np
from numpy.typing import ArrayLike

from densefield.pydensecrf.arguments import as_float32


def MatrixXf() -> np.ndarray:
    return np.empty((0, 0), np.float32)


def VectorXf() -> np.ndarray:
    return np.empty(0, np.float32)


def matrixXf(arr: ArrayLike) -> np.ndarray:
    """A copy, such as `stepInference` can start from."""
    return as_float32("arr", arr, axes=2).copy()


def vectorXf(arr: ArrayLike) -> np.ndarray:
    return as_float32("arr", arr, axes=1).copy()
