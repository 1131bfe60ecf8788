"""What every back end provides: a matrix K of Gaussian weights between points, and its derivatives."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from densefield.filtering.points import Points

# In sigmas. Beyond it, the two terms of the feature gradient cancel in too many of their digits.
_WIDEST_IN_FLOAT32 = 100


class Operator(ABC):
    """Multiplies (B, C, N) values by K. Nothing here is tracked by autograd."""

    @abstractmethod
    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        """`after · K(before · values)` as a new contiguous tensor, with Kᵀ if `adjoint`. The scales are (B, 1, N)."""

    def row_sums(self, valid: Tensor | None, like: Tensor) -> Tensor:
        """K(`valid`), or K(1), as a new (B, 1, N) tensor. Its values at points that are not valid may be anything."""
        if valid is None:
            valid = like.new_ones(len(like), 1, like.shape[2])
        return self.multiply(valid)

    @abstractmethod
    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient of ⟨cotangent, K(values)⟩ in the tensor that K was built from."""


class Tables(NamedTuple):
    """All that a lattice is, as tensors, which can pass from a forward operation to its backward one.

    Each has one axis, memory of its own, and an order that is the back end's business. One that a back end
    does not need is empty. `weights` has the dtype that the lattice was built for, and the rest are int32.
    The exact back end has no lattice, and keeps its float64 features as the `weights`.
    """

    weights: Tensor  # of each corner of each point
    vertices: Tensor  # at each corner of each point
    neighbours: Tensor  # of each vertex, along each axis
    senders: Tensor  # with `shares`, how the work is divided
    shares: Tensor


class FeatureOperator(Operator):
    """K(i, j) = exp(−|fᵢ − fⱼ|² / 2) for (B, D, N) features, or an approximation of it."""

    def __init__(self, tables: Tables, dimensions: int) -> None:
        self.tables = tables
        self.dimensions = dimensions

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    @classmethod
    @abstractmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        """The operator for values of `dtype`, or wider. A lattice has no vertices where `mask`, (B, 1, N), is False."""

    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        # A lattice's output jumps as features move, so its own derivative is useless. The Gaussian's,
        # ∂K(i, j)/∂fᵢ = K(i, j)·(fⱼ − fᵢ), is more passes of the same filter. Each feature's stands alone,
        # so `source` may hold only some of them.
        centred = source - source.mean(2, keepdim=True)  # limits cancellation
        if centred.abs().max() > _WIDEST_IN_FLOAT32 and source.device.type != "mps":
            values = values.double()
            cotangent = cotangent.double()
        return self._centred_gradient(centred.to(values.dtype), values, cotangent).to(source.dtype)

    def _centred_gradient(self, centred: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        gradient = torch.zeros_like(centred)
        for sent, received, adjoint in ((values, cotangent, False), (cotangent, values, True)):
            plain = self.multiply(sent, adjoint=adjoint)
            for axis, feature in enumerate(centred.split(1, dim=1)):
                weighted = self.multiply(sent, before=feature, adjoint=adjoint)
                gradient[:, axis] += (received * (weighted - feature * plain)).sum(1)
        return gradient


def scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return values
    return values * scale
