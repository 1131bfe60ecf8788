"""The fast CPU back end: the engine's lattice and grid, with tensors converted to arrays and back without a copy."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from densefield.engine.grid import ArrayGrid
from densefield.engine.lattice import ArrayLattice
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.operator import ArrayOperator
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.grid import TorchGrid
from densefield.filtering.operator import FeatureOperator, Operator, Tables
from densefield.filtering.points import Points


class NumbaOperator(Operator):
    """An operator on tensors that hands its work to the engine's operator on arrays."""

    on_arrays: ArrayOperator

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        result = self.on_arrays.multiply(as_array(values), _array_or_none(before), _array_or_none(after), adjoint)
        return torch.from_numpy(result)

    def row_sums(self, valid: Tensor | None, like: Tensor) -> Tensor:
        no_channels = as_array(like[:, :0])  # only the sizes and the dtype matter, and this needs no copy
        return torch.from_numpy(self.on_arrays.row_sums(_array_or_none(valid), no_channels))


class NumbaLattice(NumbaOperator, FeatureOperator):
    """Its `senders` table holds the engine's islands, and its `shares` the parts."""

    on_arrays: ArrayLattice

    def __init__(self, tables: Tables, dimensions: int) -> None:
        super().__init__(tables, dimensions)
        self.on_arrays = ArrayLattice.from_flat_tables([as_array(table) for table in tables], dimensions)

    @classmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        weight_dtype = np.float64 if dtype == torch.float64 else np.float32
        lattice = ArrayLattice.build(
            as_array(points.channels), weight_dtype, grid=points.grid, mask=_array_or_none(mask)
        )
        tables = [torch.from_numpy(table) for table in lattice.flat_tables()]
        return cls(Tables(*tables), points.dimensions)


class NumbaGrid(NumbaOperator, TorchGrid):
    def __init__(self, shape: tuple[int, ...], taps: list[np.ndarray]) -> None:
        super().__init__(shape, taps)
        self.on_arrays = ArrayGrid(shape, taps)


def as_array(tensor: Tensor) -> np.ndarray:
    """A CPU tensor as a C-contiguous array, which shares its memory if it can."""
    return tensor.detach().resolve_neg().contiguous().numpy()


def as_array_filter(blur: GaussianFilter) -> NormalizedFilter[np.ndarray]:
    """A filter of this back end, as the engine takes it."""
    assert isinstance(blur.operator, NumbaOperator)
    valid = _array_or_none(blur.valid)
    after = _array_or_none(blur.after)
    return NormalizedFilter.from_scale(blur.operator.on_arrays, blur.normalize, valid, after)


def _array_or_none(tensor: Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    return as_array(tensor)
