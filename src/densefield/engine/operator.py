"""What the lattice and the grid have in common: each multiplies arrays by a matrix K of Gaussian weights."""

from abc import ABC, abstractmethod

import numpy as np

from densefield.engine.memory import aligned_empty


class ArrayOperator(ABC):
    """Multiplies (B, C, N) values by K, between two optional (B, 1, N) scales.

    Kernels read memory directly, so every array must be C-contiguous.
    """

    @abstractmethod
    def multiply_into(
        self, values: np.ndarray, before: np.ndarray | None, after: np.ndarray | None, adjoint: bool, result: np.ndarray
    ) -> None:
        """`multiply` into memory that the caller can use again, which is faster than fresh memory."""

    def multiply(
        self,
        values: np.ndarray,
        before: np.ndarray | None = None,
        after: np.ndarray | None = None,
        adjoint: bool = False,
    ) -> np.ndarray:
        """`after · K(before · values)` as a new array, with Kᵀ if `adjoint`."""
        result = aligned_empty(values.shape, values.dtype)
        self.multiply_into(values, before, after, adjoint, result)
        return result

    def row_sums(self, valid: np.ndarray | None, like: np.ndarray) -> np.ndarray:
        """K(`valid`), or K(1) for values such as `like`, as a new (B, 1, N) array."""
        if valid is None:
            batch, _, points = like.shape
            valid = aligned_empty((batch, 1, points), like.dtype)
            valid.fill(1)
        return self.multiply(valid)
