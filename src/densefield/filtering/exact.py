"""The Gaussian summed over every pair of points: the O(N²) reference for the lattices."""

from typing import Self

import torch
from torch import Tensor

from densefield.filtering.operator import FeatureOperator, Tables, scaled
from densefield.filtering.points import Points

MAX_POINTS = 2**18
_PAIRS_AT_ONCE = 2**21


class ExactGaussian(FeatureOperator):
    @classmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        count = points.channels.shape[2]
        if count > MAX_POINTS:
            raise ValueError(
                f"The exact back end compares every pair of voxels and takes at most {MAX_POINTS:,}; "
                f"this input has {count:,}. Crop it, or leave the back end at its default."
            )
        features = points.stacked().mT.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        empty_tables = [features.new_empty(0, dtype=torch.int32) for _ in Tables._fields[1:]]
        return cls(Tables(features.flatten(), *empty_tables), points.dimensions)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        sent = scaled(values, before).double()
        result = torch.empty_like(values, memory_format=torch.contiguous_format)
        batch, _, points = values.shape
        features = self.tables.weights.view(batch, points, self.dimensions)
        rows = max(1, _PAIRS_AT_ONCE // (batch * points))
        for receivers, received in zip(features.split(rows, 1), result.split(rows, 2), strict=True):
            # Distances by matrix product lose all their digits when features are large.
            distance = torch.cdist(features, receivers, compute_mode="donot_use_mm_for_euclid_dist")
            received.copy_(sent @ distance.square_().mul_(-0.5).exp_())
        return scaled(result, after)
