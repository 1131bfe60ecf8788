"""The permutohedral lattice on a GPU: the twin of `TorchLattice`."""

from typing import Self

import torch
from torch import Tensor

from densefield.filtering.operator import FeatureOperator
from densefield.filtering.points import Points, plan_lattice
from densefield.filtering.triton.blur import blur
from densefield.filtering.triton.embedding import embed
from densefield.filtering.triton.runtime import MAX_INDEX, promote
from densefield.filtering.triton.slicing import add_feature_gradient, slice_values
from densefield.filtering.triton.splat import elements_per_channel, splat
from densefield.filtering.triton.vertices import build_tables

# The feature gradient takes as many features at once as fit in a lattice of this many elements, or else one.
_GRADIENT_ELEMENTS = 2**26


class TritonLattice(FeatureOperator):
    """V vertices count from 1. Vertex 0 stays zero, and stands for masked points and missing neighbours.

    `weights` and `vertices` are (D+1, B, N), and `neighbours` is (D+1, 2, V+1). `senders` indexes the first two,
    sorted by vertex, and vertex v has those from `shares[v]` up to `shares[v+1]`.
    """

    @classmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        batch, _, length = points.channels.shape
        corners = points.dimensions + 1
        if batch * length * corners > MAX_INDEX:
            raise ValueError(
                f"With {points.dimensions} features the triton back end takes at most {MAX_INDEX // corners:,} voxels "
                f"in a batch, and this one has {batch * length:,}: use a smaller batch, or work in tiles."
            )
        with torch.cuda.device_of(points.channels):
            points, layout = plan_lattice(points)
            tables = build_tables(embed(points, layout, dtype), mask, corners)
        return cls(tables, points.dimensions)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        values, before, after = promote(values, before, after)
        with torch.cuda.device_of(values):
            lattice = self._splat_and_blur(values, before, adjoint)
            return slice_values(self.tables, self.dimensions, lattice, after, values)

    def _centred_gradient(self, centred: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        centred, values, cotangent = (field.to(values.dtype).contiguous() for field in (centred, values, cotangent))
        gradient = torch.zeros_like(centred)
        elements_per_feature = values.shape[1] * elements_per_channel(self.tables)
        group_size = max(1, _GRADIENT_ELEMENTS // elements_per_feature - 1)  # less one, for the plain values
        with torch.cuda.device_of(values):
            for first in range(0, centred.shape[1], group_size):
                scales = torch.nn.functional.pad(centred[:, first : first + group_size], (0, 0, 1, 0), value=1)
                for sent, received, adjoint in ((values, cotangent, False), (cotangent, values, True)):
                    lattice = self._splat_and_blur(sent, scales.contiguous(), adjoint)
                    add_feature_gradient(self.tables, self.dimensions, lattice, centred, received, gradient, first)
                    del lattice  # before the next is made
        return gradient

    def _splat_and_blur(self, values: Tensor, scales: Tensor | None, adjoint: bool) -> Tensor:
        return blur(splat(self.tables, values, scales), self.tables.neighbours, self.dimensions + 1, adjoint)
