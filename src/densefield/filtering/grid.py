"""The Gaussian over position alone, which is separable and needs no lattice."""

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.operator import Operator, scaled


class TorchGrid(Operator):
    """Correlates each axis with its symmetric taps, with zeros outside. It is its own adjoint."""

    def __init__(self, shape: tuple[int, ...], taps: list[np.ndarray]) -> None:
        self.shape = shape
        self.taps = taps

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        field = scaled(values, before).unflatten(2, self.shape)
        for axis, taps in enumerate(self.taps, start=2):
            # Shifted sums and not a convolution, which a GPU would round to TF32.
            centre, *sides = taps[len(taps) // 2 :].tolist()
            blurred = field * centre
            for offset, tap in enumerate(sides, start=1):
                overlap = field.shape[axis] - offset
                blurred.narrow(axis, 0, overlap).add_(field.narrow(axis, offset, overlap), alpha=tap)
                blurred.narrow(axis, offset, overlap).add_(field.narrow(axis, 0, overlap), alpha=tap)
            field = blurred
        return scaled(field.flatten(2), after).contiguous()

    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient in `source`, which is a voxel's size in sigmas along each axis."""
        gradients = []
        for axis, step in enumerate(source.tolist()):
            taps = list(self.taps)
            offsets = np.arange(len(taps[axis])) - len(taps[axis]) // 2
            taps[axis] = -step * offsets**2 * taps[axis]
            derivative = type(self)(self.shape, taps)
            gradients.append(derivative.multiply(values).mul_(cotangent).sum())
        return torch.stack(gradients).to(source.device).to(source.dtype)
