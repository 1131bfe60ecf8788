"""The permutohedral lattice on the CPU.

Each thread owns one run of the points and numbers the vertices that they touch by itself. No two threads
write to one place, so there are no locks, and sums come in the same order on every run.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.keys import output_scale, plan_keys
from densefield.filtering.numba import passes
from densefield.filtering.numba.embedding import BLOCK, embed
from densefield.filtering.numba.runtime import (
    aligned_empty,
    aligned_zeros,
    as_array,
    as_scale,
    in_parallel,
    split,
)
from densefield.filtering.numba.vectors import lanes
from densefield.filtering.operator import FeatureOperator

# Channels are padded to one of these, so that few kernels are ever compiled. More go in several groups.
_WIDTHS = (2, 4, 8, 16, 24, 32)
_SHORTEST_RUN_IN_BLOCKS = 512


@dataclass(frozen=True)
class _Part:
    blocks: range
    numbers: np.ndarray  # the lattice's number for each of the part's own vertices


class NumbaLattice(FeatureOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for masked points and missing neighbours."""

    def __init__(self, features: Tensor, mask: Tensor | None, dtype: torch.dtype) -> None:
        features, layout = plan_keys(features)
        batch, dimensions, points = features.shape
        shape = (batch * -(-points // BLOCK), dimensions + 1, BLOCK)
        self._vertices = np.empty(shape, np.int32)
        self._weights = np.empty(shape, np.float64 if dtype == torch.float64 else np.float32)
        self._corners = lanes(dimensions + 1)
        self._factor = output_scale(dimensions)

        array = as_array(features)
        valid = np.empty((0, 1, 0), bool) if mask is None else as_array(mask)
        runs = split(shape[0], shape[1] * BLOCK)
        table, *others = in_parallel(
            lambda blocks: embed(array, valid, layout, blocks, self._vertices, self._weights), runs
        )
        numbers = [np.arange(table.count, dtype=np.int32), *(table.absorb(other) for other in others)]
        self._parts = [_Part(*part) for part in zip(runs, numbers, strict=True)]
        self._neighbours = table.neighbours(layout.axis_steps)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        sent = as_array(values)
        result = aligned_empty(sent.shape, sent.dtype)
        channels = sent.shape[1]
        width = next((width for width in _WIDTHS if width >= channels), _WIDTHS[-1])
        for channel in range(0, channels, width):
            lattice = aligned_zeros((self._neighbours.shape[1], width), sent.dtype)
            splat = partial(self._splat, sent, as_scale(before, sent), channel, width)
            for part, sums in zip(self._parts, in_parallel(splat, self._parts), strict=True):
                passes.add_rows(sums, part.numbers, lattice, lanes(width))
            lattice[0] = 0
            lattice = self._blur(lattice, adjoint)
            in_parallel(partial(self._slice, lattice, as_scale(after, sent), channel, result), self._parts)
        return torch.from_numpy(result)

    def _splat(self, values: np.ndarray, scale: np.ndarray, channel: int, width: int, part: _Part) -> np.ndarray:
        scratch = aligned_zeros((2, width, BLOCK), values.dtype)

        def sum_over(blocks: range) -> np.ndarray:
            sums = aligned_zeros((len(part.numbers), width), values.dtype)
            passes.splat(
                values, scale, channel, self._vertices, self._weights, blocks.start, blocks.stop,
                sums, scratch, lanes(width), self._corners,
            )  # fmt: skip
            return sums

        # With wide sigmas a vertex gathers millions of points, and a float32 sum that long drifts by
        # percents. Summing in runs prevents it; runs grow with the lattice, so adding them up stays cheap.
        run = max(_SHORTEST_RUN_IN_BLOCKS, len(part.numbers))
        total = sum_over(part.blocks[:run])
        for start in range(run, len(part.blocks), run):
            total += sum_over(part.blocks[start : start + run])
        return total

    def _blur(self, lattice: np.ndarray, adjoint: bool) -> np.ndarray:
        count, width = lattice.shape
        spare = aligned_empty(lattice.shape, lattice.dtype)

        def along(neighbours: np.ndarray, source: np.ndarray, target: np.ndarray, vertices: range) -> None:
            passes.blur(source, neighbours, vertices.start, vertices.stop, target, lanes(width))

        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        for neighbours in self._neighbours[:: -1 if adjoint else 1]:
            in_parallel(partial(along, neighbours, lattice, spare), split(count, 1 + width // 8))
            lattice, spare = spare, lattice
        return lattice

    def _slice(self, lattice: np.ndarray, scale: np.ndarray, channel: int, result: np.ndarray, part: _Part) -> None:
        width = lattice.shape[1]
        own = lattice
        if part is not self._parts[0]:  # whose vertices kept their numbers
            own = aligned_empty((len(part.numbers), width), lattice.dtype)
            lattice.take(part.numbers, axis=0, out=own, mode="clip")  # the default mode copies twice
        passes.slice_(
            own, self._vertices, self._weights, part.blocks.start, part.blocks.stop, self._factor,
            scale, channel, result, aligned_zeros((2, width, BLOCK), result.dtype), lanes(width), self._corners,
        )  # fmt: skip
