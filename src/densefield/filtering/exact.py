"""The Gaussian summed over every pair of points: the O(N²) reference for the lattices."""

import torch
from torch import Tensor

from densefield.filtering.operator import FeatureOperator, scaled

MAX_POINTS = 2**18
_PAIRS_AT_ONCE = 2**21


class ExactGaussian(FeatureOperator):
    def __init__(self, features: Tensor) -> None:
        if features.shape[2] > MAX_POINTS:
            raise ValueError(
                f"The exact back end compares every pair of voxels and takes at most {MAX_POINTS:,}; "
                f"this input has {features.shape[2]:,}. Crop it, or leave the back end at its default."
            )
        self._points = features.mT.double().contiguous()  # (B, N, D)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        sent = scaled(values, before).double()
        result = torch.empty_like(values, memory_format=torch.contiguous_format)
        batch, points, _ = self._points.shape
        rows = max(1, _PAIRS_AT_ONCE // (batch * points))
        for receivers, received in zip(self._points.split(rows, 1), result.split(rows, 2), strict=True):
            # Distances by matrix product lose all their digits when features are large.
            distance = torch.cdist(self._points, receivers, compute_mode="donot_use_mm_for_euclid_dist")
            received.copy_(sent @ distance.square_().mul_(-0.5).exp_())
        return scaled(result, after)
