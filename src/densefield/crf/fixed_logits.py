"""The CRF as post-processing: fixed logits, Potts compatibility, and filters that can serve many sets of weights.

This runs on the engine, and loads no torch. `fixed_logits_torch.py` takes it to other devices and back ends.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from densefield.crf.kernel import Kernel, Numbers, WideKernel, one_each
from densefield.engine import mean_field
from densefield.engine.features import SMALLEST_SIGMA, gaussian_taps, posterior_projection
from densefield.engine.grid import ArrayGrid
from densefield.engine.lattice import ArrayLattice
from densefield.engine.memory import aligned_empty
from densefield.engine.normalization import LinearOperator, NormalizedFilter
from densefield.options.crf import Normalization

_SAMPLED_VOXELS = 2**15

Field = Any  # (1, channels, N): an array here, and a tensor in the subclass


class FixedLogitsCRF:
    """A CRF on one case's finite float32 logits, (C, *S), and perhaps its image, (channels, *S).

    Sigmas are in voxels, and `origin` places a tile in its volume. Nothing here changes after construction,
    so threads can share it.
    """

    def __init__(self, logits: np.ndarray, image: np.ndarray | None, origin: Sequence[int] = ()) -> None:
        self.shape = logits.shape[1:]
        if len(origin) == 0:
            origin = (0,) * len(self.shape)
        self._origin = tuple(float(index) for index in origin)
        self._unary = self._as_field(logits.reshape(1, len(logits), -1))
        self._image = None
        if image is not None:
            self._image = self._as_field(image.reshape(1, len(image), -1))
        self._posterior = self._first_posterior()

    def filter(self, kernel: Kernel, normalize: Normalization) -> NormalizedFilter:
        """The kernel's filter, which does not depend on its weight."""
        if isinstance(kernel, WideKernel):
            operator = self._lattice(self._unary[:, :0], self.shape, self._steps(kernel))
        elif kernel.reference is None:
            operator = self._grid(self._steps(kernel))
        else:
            operator = self._build_lattice(kernel, self.shape)
        return NormalizedFilter.build(operator, normalize, None, self._unary)

    def solve(self, filters: Sequence[NormalizedFilter], weights: Sequence[float], iterations: int) -> np.ndarray:
        """The refined logits, (C, *S), after at least one iteration."""
        identity = np.eye(self._unary.shape[1])
        mixing = self._as_field(np.multiply.outer(weights, identity))
        return self._iterate(filters, mixing, iterations).reshape(-1, *self.shape)

    def solve_masks(
        self, odds: np.ndarray, filters: Sequence[NormalizedFilter], weights: np.ndarray, iterations: int
    ) -> np.ndarray:
        """Refine the (M, *S) log-odds of other masks on this image, each with its row of (M, kernels) `weights`."""
        # In the Potts model a mask gains w · K(q), and its background w · K(1 − q).
        gains = self._as_field(np.stack([2 * weights.T, -weights.T], axis=-1))
        unary = self._as_field(odds.reshape(1, len(odds), -1))
        return self._iterate_masks(unary, filters, gains, iterations).reshape(odds.shape)

    def lattice_bytes(self, kernel: Kernel) -> float:
        """The size of the kernel's lattice for each voxel, from a block at the centre.

        It varies a thousandfold with the sigmas, the channels and the noise, so no formula would do.
        """
        block = list(self.shape)
        while math.prod(block) > _SAMPLED_VOXELS:
            longest_axis = int(np.argmax(block))
            block[longest_axis] = (block[longest_axis] + 1) // 2
        return self._build_lattice(kernel, tuple(block)).nbytes / math.prod(block)

    def _steps(self, kernel: Kernel) -> tuple[float, ...]:
        """A voxel's size in the kernel's sigmas, along each axis."""
        sigmas = _sigmas("position_sigma", kernel.position_sigma, len(self.shape), "axis")
        return tuple((1 / sigmas).tolist())

    def _build_lattice(self, kernel: Kernel, block: tuple[int, ...]) -> Any:
        """The kernel's lattice on a block of this shape at the centre, which may be the whole image."""
        if kernel.reference == "image":
            assert self._image is not None
            sigmas = _sigmas("feature_sigma", kernel.feature_sigma, self._image.shape[1], "channel of the image")
            with np.errstate(over="ignore"):  # which the lattice refuses
                channels = self._crop_centre(self._image, block) * self._as_field(1 / sigmas[:, None])
        else:
            sigmas = _sigmas("feature_sigma", kernel.feature_sigma, self._unary.shape[1], "class")
            channels = self._posterior_features(self._crop_centre(self._posterior, block), sigmas)
        return self._lattice(channels, block, self._steps(kernel))

    def _crop_centre(self, field: Field, block: tuple[int, ...]) -> Field:
        centre = [slice((size - side) // 2, (size + side) // 2) for size, side in zip(self.shape, block, strict=True)]
        return field.reshape(-1, *self.shape)[:, *centre].reshape(1, -1, math.prod(block))

    # What follows is all that differs on torch.

    def _as_field(self, values: np.ndarray) -> Field:
        return np.ascontiguousarray(values, np.float32)

    def _first_posterior(self) -> Field:
        return mean_field.first_posterior(self._unary)

    def _posterior_features(self, posterior: Field, sigmas: np.ndarray) -> Field:
        table = self._as_field(posterior_projection(sigmas, full=True))
        # Not a matrix product, whose library's threads would go on spinning on the kernels' cores.
        features = np.einsum("fc,bcn->bfn", table[:, 1:], posterior)
        features += table[:, :1]
        return features

    def _grid(self, steps: tuple[float, ...]) -> LinearOperator:
        return ArrayGrid(self.shape, gaussian_taps(self.shape, steps, truncate=True))

    def _lattice(self, channels: Field, shape: tuple[int, ...], steps: tuple[float, ...]) -> LinearOperator:
        grid = list(zip(shape, self._origin, steps, strict=True))
        return ArrayLattice.build(self._as_field(channels), np.float32, grid=grid)

    def _iterate(self, filters: Sequence[NormalizedFilter], mixing: Field, iterations: int) -> np.ndarray:
        posteriors = [aligned_empty(self._posterior.shape, np.float32)]  # a copy, since the engine works in its memory
        np.copyto(posteriors[0], self._posterior)
        return mean_field.iterate(self._unary, posteriors, filters, mixing, iterations, keep=False)

    def _iterate_masks(
        self, unary: Field, filters: Sequence[NormalizedFilter], gains: Field, iterations: int
    ) -> np.ndarray:
        return mean_field.iterate_masks(unary, [], filters, gains, iterations, keep=False)


def _sigmas(name: str, value: Numbers, count: int, each: str) -> np.ndarray:
    return np.maximum(one_each(name, value, count, each), SMALLEST_SIGMA)
