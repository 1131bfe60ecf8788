"""Normalises a Gaussian filter, for NumPy arrays and torch tensors alike.

With n = K·1, a filter gives K(v)/n ("mean"), K(v/√n)/√n ("symmetric") or K(v) ("none"). Each of those is a scale
before K and a scale after it, and so is a mask.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from densefield.options.crf import Normalization

Field = TypeVar("Field")  # an array or a tensor


class LinearOperator(Protocol[Field]):
    """The matrix K: the engine's `ArrayOperator` for arrays, or the filtering package's `Operator` for tensors."""

    def multiply(self, values: Field, before: Field | None, after: Field | None, adjoint: bool) -> Field: ...

    def row_sums(self, valid: Field | None, like: Field) -> Field: ...


@dataclass(frozen=True)
class NormalizedFilter(Generic[Field]):
    """Takes (B, C, N) values to `after · K(before · values)`.

    `valid` holds ones and zeros. It and the scales are (B, 1, N), or None for all ones. Points that are not
    valid send nothing and receive zero.
    """

    operator: LinearOperator[Field]
    normalize: Normalization
    valid: Field | None
    before: Field | None
    after: Field | None

    @classmethod
    def build(cls, operator: LinearOperator[Field], normalize: Normalization, valid: Field | None, like: Field) -> Self:
        """A filter for values with the batch size, points, dtype and device of `like`."""
        if normalize == "none":
            return cls.from_scale(operator, normalize, valid, after=valid)
        row_sums: Any = operator.row_sums(valid, like)
        if valid is not None:
            row_sums[valid == 0] = math.inf  # whose inverse is zero
        return cls.from_scale(operator, normalize, valid, after=_invert(row_sums, root=normalize == "symmetric"))

    @classmethod
    def from_scale(
        cls, operator: LinearOperator[Field], normalize: Normalization, valid: Field | None, after: Field | None
    ) -> Self:
        """A filter whose scale after K is known already."""
        before = after if normalize == "symmetric" else valid
        return cls(operator, normalize, valid, before, after)

    def scales(self, adjoint: bool) -> tuple[Field | None, Field | None]:
        """What a point's value is multiplied by as it is sent, and its sum as it is received."""
        if adjoint:
            return self.after, self.before
        return self.before, self.after

    def __call__(self, values: Field, adjoint: bool = False) -> Field:
        before, after = self.scales(adjoint)
        return self.operator.multiply(values, before, after, adjoint)


def _invert(sums: Any, *, root: bool) -> Any:
    """1/sums, or with `root` 1/√sums, in place. The two libraries spell this differently, but give the same bits."""
    if isinstance(sums, np.ndarray):
        if root:
            np.sqrt(sums, out=sums)
        return np.reciprocal(sums, out=sums)
    if root:
        return sums.rsqrt_()
    return sums.reciprocal_()
