"""The CRF as post-processing: fixed logits, Potts compatibility, and filters that can serve many sets of weights."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from densefield.crf.kernel import Kernel, one_each
from densefield.crf.operation import fastest_solver
from densefield.crf.sigmas import current_sigmas, scale_posterior, scale_reference
from densefield.filtering.backends import Backend, choose_backend, feature_operator, grid_operator
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.operator import FeatureOperator, Operator
from densefield.filtering.points import Points
from densefield.options.crf import Normalization

_SAMPLED_VOXELS = 2**15


class FixedLogitsCRF:
    """A CRF on one case's finite float32 logits, (C, *S), and perhaps its image, (channels, *S).

    Sigmas are in voxels, and `origin` places a tile in its volume. Nothing here changes after construction,
    so threads can share it.
    """

    def __init__(
        self, logits: Tensor, image: Tensor | None, backend: Backend | None = None, origin: Sequence[int] = ()
    ) -> None:
        self.shape = tuple(logits.shape[1:])
        if len(origin) == 0:
            origin = (0,) * len(self.shape)
        self._origin = tuple(float(index) for index in origin)
        self._unary = logits.contiguous().flatten(1)[None]
        self._image = None
        if image is not None:
            self._image = image.contiguous().flatten(1)[None]
        self._backend = choose_backend(backend, logits.device)
        self._solver = fastest_solver(self._backend, logits.dtype)
        self._posterior = self._solver.first_posterior(self._unary)

    def filter(self, kernel: Kernel, normalize: Normalization) -> GaussianFilter:
        """The kernel's filter, which does not depend on its weight."""
        if kernel.reference is None:
            operator: Operator = grid_operator(self.shape, self._steps(kernel), self._backend, self._unary.device)
        else:
            operator = self._build_lattice(kernel, self.shape)
        return GaussianFilter.build(operator, normalize, None, self._unary)

    def solve(self, filters: Sequence[GaussianFilter], weights: Sequence[float], iterations: int) -> Tensor:
        """The refined logits, (C, *S)."""
        refined = self._unary
        if filters and iterations:
            identity = torch.eye(refined.shape[1], dtype=refined.dtype, device=refined.device)
            mixing = torch.stack([weight * identity for weight in weights])
            posteriors = [self._posterior.clone()]  # a copy, since the solver works in its memory
            refined = self._solver.iterate(refined, posteriors, filters, mixing, iterations, keep=False)
        return refined[0].unflatten(1, self.shape)

    def lattice_bytes(self, kernel: Kernel) -> float:
        """The size of the kernel's lattice for each voxel, from a block at the centre.

        It varies a thousandfold with the sigmas, the channels and the noise, so no formula would do.
        """
        block = list(self.shape)
        while math.prod(block) > _SAMPLED_VOXELS:
            longest_axis = int(np.argmax(block))
            block[longest_axis] = (block[longest_axis] + 1) // 2
        lattice = self._build_lattice(kernel, tuple(block))
        return sum(table.nbytes for table in lattice.tables) / math.prod(block)

    def _steps(self, kernel: Kernel) -> tuple[float, ...]:
        """A voxel's size in the kernel's sigmas, along each axis."""
        sigmas = one_each("position_sigma", kernel.position_sigma, len(self.shape), "axis")
        return tuple((1 / current_sigmas(sigmas)).tolist())

    def _build_lattice(self, kernel: Kernel, block: tuple[int, ...]) -> FeatureOperator:
        """The kernel's lattice on a block of this shape at the centre, which may be the whole image."""
        if kernel.reference == "image":
            assert self._image is not None
            sigmas = one_each("feature_sigma", kernel.feature_sigma, self._image.shape[1], "channel of the image")
            channels = scale_reference(self._crop_centre(self._image, block), current_sigmas(sigmas))
        else:
            sigmas = one_each("feature_sigma", kernel.feature_sigma, self._unary.shape[1], "class")
            channels = scale_posterior(self._crop_centre(self._posterior, block), current_sigmas(sigmas))
        points = Points(channels, block, self._origin, self._steps(kernel))
        return feature_operator(points, None, self._unary.dtype, self._backend)

    def _crop_centre(self, field: Tensor, block: tuple[int, ...]) -> Tensor:
        centre = [slice((size - side) // 2, (size + side) // 2) for size, side in zip(self.shape, block, strict=True)]
        return field.unflatten(2, self.shape)[:, :, *centre].flatten(2)
