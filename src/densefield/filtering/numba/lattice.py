"""The permutohedral lattice on the CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from densefield.filtering.keys import output_scale, plan_keys
from densefield.filtering.numba import bitmap, hashing, passes
from densefield.filtering.numba.embedding import BLOCK, BLOCKS_IN_STRIP, CHUNK, STRIP, as_source
from densefield.filtering.numba.memory import aligned_empty, as_array, as_scale
from densefield.filtering.numba.operator import NumbaOperator
from densefield.filtering.numba.threads import scratch_for
from densefield.filtering.numba.vectors import Lanes, has_wide_registers, lanes
from densefield.filtering.operator import FeatureOperator, Tables
from densefield.filtering.points import Points

# More channels than this go in several groups.
_WIDEST = 32
# A smaller blur stays on one core: it would gain less than moving it between caches costs.
_NUMBERS_IN_JOB, _FEWEST_JOBS = 2**14, 3
# Every part costs rows of its own, which must be cleared and merged.
_POINTS_PER_EXTRA_ROW, _MOST_COPIES = 16, 4
_LONGEST_SUM = 2**16


class _Spread(NamedTuple):
    """What decides a lattice's parts."""

    extents: np.ndarray  # (chunks, 2, BLOCK): each chunk's lowest and highest vertex, by lane
    most_senders: float


class NumbaLattice(NumbaOperator, FeatureOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for missing neighbours.

    No neighbour lies outside a vertex's island, which is a run of vertices: an item of the batch, or all of them.
    The islands' bounds are kept as the `senders` table.
    """

    spread: _Spread  # of one that was built, and not restored from its tables

    def __init__(self, tables: Tables, dimensions: int) -> None:
        super().__init__(tables, dimensions)
        weights, vertices, neighbours, self.islands, parts = map(as_array, tables)
        by_block = (-1, dimensions + 1, BLOCK)
        self.wiring = passes.SplatTables(vertices.reshape(by_block), weights.reshape(by_block), parts.reshape(-1, 3))
        self.part_count = len(self.wiring.parts) - 1
        self.neighbours = neighbours.reshape(dimensions + 1, 2, -1)  # ahead and behind, along each axis

    @classmethod
    def build(
        cls,
        points: Points,
        mask: Tensor | None,
        dtype: torch.dtype,
        classic: bool = False,
        most_senders: float = math.inf,
    ) -> Self:
        """A `classic` lattice has pydensecrf's vertices: see `plan_keys`.

        Where positions are among the channels, `most_senders` can say what `senders_in_reach` gives for them.
        """
        points, layout = plan_keys(points, classic)
        source = as_source(points, mask, layout)
        blocks = len(source.channels) * source.blocks_in_item
        vertices = aligned_empty((blocks, points.dimensions + 1, BLOCK), np.int32)
        weights = aligned_empty(vertices.shape, np.float64 if dtype == torch.float64 else np.float32)
        extents = np.empty((-(-blocks // CHUNK), 2, BLOCK), np.int32)
        method = bitmap if bitmap.fits(layout, blocks * BLOCK) else hashing
        neighbours, islands = method.number_vertices(source, layout, vertices, weights, extents)
        in_reach = senders_in_reach(points.shape, points.steps) if points.shape else points.channels.shape[2]
        spread = _Spread(extents, min(most_senders, in_reach))
        tables = weights, vertices, neighbours, islands.astype(np.int32), *_share_out([spread], blocks)
        lattice = cls(Tables(*(torch.from_numpy(table.reshape(-1)) for table in tables)), points.dimensions)
        lattice.spread = spread
        return lattice

    def apply(
        self, values: np.ndarray, before: Tensor | None, after: Tensor | None, adjoint: bool, result: np.ndarray
    ) -> None:
        sums = Sums(self, values.shape[1], values.dtype)
        sums.splat(values, before)
        arguments = sums.blur(adjoint), self.wiring, as_scale(after, values.dtype), result, sums.scratch, sums.width
        passes.slice_(self.part_count, *arguments)


def divided_alike(lattices: Sequence[NumbaLattice]) -> list[NumbaLattice]:
    """Lattices on the same points, with parts that cover the same strips, so that one job can serve them all."""
    shares = _share_out([lattice.spread for lattice in lattices], len(lattices[0].wiring.vertices))
    return [
        NumbaLattice(lattice.tables._replace(shares=torch.from_numpy(parts.reshape(-1))), lattice.dimensions)
        for lattice, parts in zip(lattices, shares, strict=True)
    ]


def channel_lanes(channels: int) -> Lanes:
    if 16 < channels <= 24 and not has_wide_registers():  # three registers a vertex, and not four
        return lanes(24)
    return lanes(min(1 << (channels - 1).bit_length(), _WIDEST))


class Sums:
    """The memory for values on a lattice, which can be filled and blurred many times."""

    def __init__(self, lattice: NumbaLattice, channels: int, dtype: DTypeLike) -> None:
        self._lattice = lattice
        self.width = channel_lanes(channels)
        width = len(self.width)
        groups, count, rows = -(-channels // width), lattice.neighbours.shape[2], int(lattice.wiring.parts[-1, 2])
        self.scratch = scratch_for(lattice.part_count, ((groups + 1) * width * STRIP,), dtype)
        self.of_parts = aligned_empty((groups, rows, width), dtype)
        self._buffers = aligned_empty((2, groups, count, width), dtype)

    def splat(self, values: np.ndarray, scale: Tensor | None) -> None:
        arguments = values, as_scale(scale, values.dtype), self._lattice.wiring, self.of_parts, self.scratch, self.width
        passes.splat(self._lattice.part_count, *arguments)

    def blur(self, adjoint: bool) -> np.ndarray:
        """What was splatted, merged and blurred. It stays valid while the next values are splatted."""
        lattice, (_, _, count, width) = self._lattice, self._buffers.shape
        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        axes = range(lattice.dimensions + 1)[:: -1 if adjoint else 1]
        plan = np.array([[(axis, turn % 2) for turn, axis in enumerate(axes)]])
        # A job that has a whole island can do every pass by itself. Others must wait for each other after each.
        runs, run = lattice.islands, _NUMBERS_IN_JOB // max(1, width // 4)
        if len(runs) <= torch.get_num_threads() and count > _FEWEST_JOBS * run * (len(runs) - 1):
            runs, plan = np.append(np.arange(0, count, run), count).astype(np.int32), plan.reshape(-1, 1, 2)
        factor = self._buffers.dtype.type(output_scale(lattice.dimensions))
        passes.merge(len(runs) - 1, runs, self.of_parts, lattice.wiring.parts, factor, self._buffers[0])
        self._buffers[1, :, 0] = 0  # which every job reads, perhaps before the first has written it
        for some in plan:
            passes.blur(len(runs) - 1, runs, self._buffers, lattice.neighbours, some, self.width)
        return self._buffers[len(axes) % 2]


def senders_in_reach(shape: Sequence[int], steps: Sequence[float]) -> float:
    """Roughly the most points that one vertex can gather: those within its reach in position."""
    return math.prod(length / max(1, length * step / 2) for length, step in zip(shape, steps, strict=True))


def _share_out(spreads: Sequence[_Spread], blocks: int) -> np.ndarray:
    """Join chunks into `SplatTables.parts`: as many as are cheap, and one for each thread if memory allows.

    More parts even out the threads' work. They also keep sums short: with wide sigmas a vertex gathers millions
    of points, and a float32 sum that long drifts by percents. That is worth a row for every point.
    """
    extents, most_senders = np.stack([one.extents for one in spreads]), max(one.most_senders for one in spreads)
    threads, chunks = torch.get_num_threads(), extents.shape[1]
    low, high = extents[:, :, 0].min(2), extents[:, :, 1].max(2) + 1
    cheap, count = int(high.max(1).sum()) + blocks * BLOCK // _POINTS_PER_EXTRA_ROW, chunks
    while True:
        firsts = np.arange(count) * chunks // count
        lowest = np.minimum.reduceat(low, firsts, axis=1)
        rows = np.cumsum(np.maximum.reduceat(high, firsts, axis=1) - lowest, axis=1, dtype=np.int64)
        allowed = cheap * (_MOST_COPIES if count <= threads else 1)
        if min(most_senders, 2 * blocks * BLOCK / count) > _LONGEST_SUM:
            allowed += blocks * BLOCK
        if rows[:, -1].sum() <= min(allowed, 2**31 - 1):
            parts = np.zeros((len(spreads), count + 1, 3), np.int32)
            parts[..., 0] = np.append(firsts * CHUNK, blocks) // BLOCKS_IN_STRIP
            parts[:, :-1, 1], parts[:, 1:, 2] = lowest, rows
            return parts
        count = max(count // 2 // threads, 1) * threads if count > threads else count // 2
