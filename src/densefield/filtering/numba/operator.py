"""What the CPU's lattice and grid have in common."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.numba.memory import aligned_empty, as_array
from densefield.filtering.operator import Operator


class NumbaOperator(Operator):
    @abstractmethod
    def apply(
        self, values: np.ndarray, before: Tensor | None, after: Tensor | None, adjoint: bool, result: np.ndarray
    ) -> None:
        """`multiply` into memory that the caller can use again, which is faster than fresh memory."""

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        sent = as_array(values)
        result = aligned_empty(sent.shape, sent.dtype)
        self.apply(sent, before, after, adjoint, result)
        return torch.from_numpy(result)
