"""The CRF as post-processing: fixed logits, Potts compatibility, and filters that can serve many sets of weights."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from densefield.crf.kernel import Kernel, one_each
from densefield.crf.operation import fastest_solver
from densefield.crf.scaling import scale_posterior, scale_reference
from densefield.crf.sigmas import current_sigmas
from densefield.filtering.backends import Backend, choose_backend, feature_operator, grid_operator
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.operator import FeatureOperator
from densefield.filtering.points import Points
from densefield.options.crf import Normalization

_SAMPLED_VOXELS = 2**15


class PostprocessingCRF:
    """One case's finite float32 logits, (C, *S), and perhaps its image, (channels, *S). Sigmas are in voxels.

    `origin` places a tile in its volume. Nothing here changes after construction, so threads can share it.
    """

    def __init__(
        self, logits: Tensor, image: Tensor | None, backend: Backend | None = None, origin: Sequence[int] = ()
    ) -> None:
        self.shape = tuple(logits.shape[1:])
        self._origin = tuple(map(float, origin)) or (0.0,) * len(self.shape)
        self._unary = logits.contiguous().flatten(1)[None]
        self._image = None if image is None else image.contiguous().flatten(1)[None]
        self._backend = choose_backend(backend, logits.device)
        self._solver = fastest_solver(self._backend, logits.dtype)
        self._posterior = self._solver.first_posterior(self._unary)

    def filter(self, kernel: Kernel, normalize: Normalization) -> GaussianFilter:
        """The kernel's filter, which does not depend on its weight."""
        if kernel.reference is None:
            operator = grid_operator(self.shape, self._steps(kernel), self._backend, self._unary.device)
            return GaussianFilter.build(operator, normalize, None, self._unary)
        return GaussianFilter.build(self._lattice(kernel, self.shape), normalize, None, self._unary)

    def solve(self, filters: Sequence[GaussianFilter], weights: Sequence[float], iterations: int) -> Tensor:
        """The refined logits, (C, *S)."""
        refined = self._unary
        if filters and iterations:
            identity = torch.eye(refined.shape[1], dtype=refined.dtype, device=refined.device)
            mixing = torch.stack([weight * identity for weight in weights])
            # A copy, since the solver works in its memory.
            refined = self._solver.iterate(refined, [self._posterior.clone()], filters, mixing, iterations, False)
        return refined[0].unflatten(1, self.shape)

    def lattice_bytes(self, kernel: Kernel) -> float:
        """The size of the kernel's lattice for each voxel, from a block at the centre.

        It varies a thousandfold with the sigmas, the channels and the noise, so no formula would do.
        """
        block = list(self.shape)
        while math.prod(block) > _SAMPLED_VOXELS:
            block[int(np.argmax(block))] = (max(block) + 1) // 2
        return sum(table.nbytes for table in self._lattice(kernel, tuple(block)).tables) / math.prod(block)

    def _steps(self, kernel: Kernel) -> tuple[float, ...]:
        sigmas = one_each("position_sigma", kernel.position_sigma, len(self.shape), "axis")
        return tuple((1 / current_sigmas(sigmas, None)).tolist())

    def _lattice(self, kernel: Kernel, block: tuple[int, ...]) -> FeatureOperator:
        on_image = kernel.reference == "image"
        reference = self._image if on_image else self._posterior
        assert reference is not None
        count, each = (reference.shape[1], "channel of the image") if on_image else (self._unary.shape[1], "class")
        sigmas = current_sigmas(one_each("feature_sigma", kernel.feature_sigma, count, each), None)
        centre = [slice((size - n) // 2, (size + n) // 2) for size, n in zip(self.shape, block, strict=True)]
        inside = reference.unflatten(2, self.shape)[:, :, *centre].flatten(2)
        channels = (scale_reference if on_image else scale_posterior)(inside, sigmas)
        points = Points(channels, block, self._origin, self._steps(kernel))
        return feature_operator(points, None, self._unary.dtype, self._backend)
