"""The permutohedral lattice on the CPU: how it is built, shared between threads, and applied to values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from densefield.engine.kernels import bitmap, hashing, passes
from densefield.engine.kernels.embedding import BLOCK, BLOCKS_IN_STRIP, CHUNK, STRIP, PointArrays
from densefield.engine.kernels.passes import SplatTables
from densefield.engine.kernels.widths import WIDEST, width_for
from densefield.engine.keys import close_gaps, has_huge_features, output_scale, plan_keys
from densefield.engine.memory import aligned_empty, as_scale, ceil_div, scratch_for
from densefield.engine.operator import ArrayOperator
from densefield.engine.threads import thread_count

# A blur of fewer jobs than this stays on one core: it would gain less than moving it between caches costs.
_FEWEST_JOBS = 3
_NUMBERS_IN_JOB = 2**14
# Every part costs rows of its own, which must be cleared and merged. These three limit the rows.
_POINTS_PER_EXTRA_ROW = 16
_MOST_COPIES = 4
_MOST_ROWS = 2**31 - 1
_LONGEST_SUM = 2**16


class _VertexSpread(NamedTuple):
    """How a lattice's points spread over its vertices, which decides its parts."""

    extents: np.ndarray  # (chunks, 2, BLOCK): each chunk's lowest and highest vertex, by lane
    most_senders: float  # that any one vertex can gather


@dataclass(frozen=True, eq=False)
class ArrayLattice(ArrayOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for missing neighbours.

    No neighbour lies outside a vertex's island, which is a run of vertices: an item of the batch, or all of them.
    """

    tables: SplatTables
    neighbours: np.ndarray  # (D+1, 2, vertices): ahead and behind, along each axis
    islands: np.ndarray  # each island's first vertex, and then the number of vertices
    spread: _VertexSpread | None = None  # known if the lattice was built, and not restored from its tables

    @classmethod
    def build(
        cls,
        channels: np.ndarray,
        dtype: DTypeLike,
        *,
        grid: Sequence[tuple[int, float, float]] = (),
        mask: np.ndarray | None = None,
        most_senders: float = math.inf,
        classic: bool = False,
        x_first: bool = False,
    ) -> Self:
        """The lattice of points whose features are a position on a grid, and then (B, R, N) `channels`.

        Args:
            dtype: That of the corners' weights.
            grid: The length, origin and step of each axis. A position is (index + origin) × step.
            mask: (B, 1, N). Where it is False, the lattice makes no vertices.
            most_senders: What `senders_in_reach` gives, if the `channels` hold the positions on a grid.
            classic, x_first: As for `plan_keys`.
        """
        batch, _, points = channels.shape
        if grid:
            shape, _, steps = zip(*grid, strict=True)
            most_senders = senders_in_reach(shape, steps)
        bounds = _bounds(channels, grid)
        if has_huge_features(bounds):
            channels = close_gaps(_with_positions(channels, grid))
            grid = ()
            bounds = _bounds(channels, grid)
        layout = plan_keys(bounds, batch, classic, x_first)

        blocks_in_item = ceil_div(points, STRIP) * BLOCKS_IN_STRIP
        blocks = batch * blocks_in_item
        grid_table = np.array(grid, np.float64).reshape(-1, 3)
        source = PointArrays(
            channels, as_scale(mask, np.int8), grid_table, layout.lift, layout.float32_scales, blocks_in_item
        )

        vertices = aligned_empty((blocks, len(layout.lift), BLOCK), np.int32)
        weights = aligned_empty(vertices.shape, dtype)
        extents = np.empty((ceil_div(blocks, CHUNK), 2, BLOCK), np.int32)
        if bitmap.fits(layout, blocks * BLOCK):
            neighbours, islands = bitmap.number_vertices(source, layout, vertices, weights, extents)
        else:
            neighbours, islands = hashing.number_vertices(source, layout, vertices, weights, extents)

        spread = _VertexSpread(extents, min(most_senders, points))
        if len(extents) == 1:  # to choose would take a small image longer than to filter it
            parts = np.array([[0, 0, 0], [blocks // BLOCKS_IN_STRIP, 0, neighbours.shape[2]]], np.int32)
        else:
            [parts] = _choose_parts([spread], blocks)
        return cls(SplatTables(vertices, weights, parts), neighbours, islands.astype(np.int32), spread)

    @classmethod
    def from_flat_tables(cls, flat_tables: Sequence[np.ndarray], dimensions: int) -> Self:
        weights, vertices, neighbours, islands, parts = flat_tables
        by_block = (-1, dimensions + 1, BLOCK)
        tables = SplatTables(vertices.reshape(by_block), weights.reshape(by_block), parts.reshape(-1, 3))
        return cls(tables, neighbours.reshape(dimensions + 1, 2, -1), islands)

    def flat_tables(self) -> list[np.ndarray]:
        """The lattice as arrays of one axis, which `from_flat_tables` takes."""
        vertices, weights, parts = self.tables
        return [table.reshape(-1) for table in (weights, vertices, self.neighbours, self.islands, parts)]

    @property
    def dimensions(self) -> int:
        return len(self.neighbours) - 1

    @property
    def vertex_count(self) -> int:
        return self.neighbours.shape[2]

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.flat_tables())

    @property
    def part_count(self) -> int:
        return len(self.tables.parts) - 1

    def multiply_into(
        self, values: np.ndarray, before: np.ndarray | None, after: np.ndarray | None, adjoint: bool, result: np.ndarray
    ) -> None:
        sums = VertexSums(self, values.shape[1], values.dtype)
        sums.splat(values, before)
        sums.slice_into(sums.blur(adjoint), after, result)


class VertexSums:
    """The memory for values on a lattice, which can be filled and blurred many times."""

    def __init__(self, lattice: ArrayLattice, channels: int, dtype: DTypeLike) -> None:
        self._lattice = lattice
        width = width_for(channels)
        if WIDEST < channels <= 1.5 * WIDEST:  # three narrow groups are faster than two that are a quarter empty
            width //= 2
        groups = ceil_div(channels, width)
        rows = int(lattice.tables.parts[-1, 2])
        self._scratch = scratch_for(lattice.part_count, (channels + 2 * WIDEST) * STRIP, dtype)
        self.by_part = aligned_empty((groups, rows, width), dtype)
        self._buffers = aligned_empty((2, groups, lattice.vertex_count, width), dtype)

    def splat(self, values: np.ndarray, scale: np.ndarray | None) -> None:
        lattice = self._lattice
        arguments = values, as_scale(scale, values.dtype), lattice.tables, self.by_part, self._scratch
        passes.splat(lattice.part_count, *arguments, max_threads=len(self._scratch))

    def blur(self, adjoint: bool) -> np.ndarray:
        """Merge and blur what was splatted. The result stays valid while the next values are splatted."""
        lattice = self._lattice
        axes = list(range(lattice.dimensions + 1))
        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        if adjoint:
            axes.reverse()
        axes_and_buffers = np.array([(axis, turn % 2) for turn, axis in enumerate(axes)])

        # A job that has a whole island can do every pass by itself. Others must wait for each other after each.
        island_count = len(lattice.islands) - 1
        run_length = _NUMBERS_IN_JOB // max(1, self.by_part.shape[2] // 4)
        if island_count >= thread_count() or lattice.vertex_count <= _FEWEST_JOBS * run_length * island_count:
            runs = lattice.islands
            launches = axes_and_buffers.reshape(1, -1, 2)
        else:
            runs = np.append(np.arange(0, lattice.vertex_count, run_length), lattice.vertex_count).astype(np.int32)
            launches = axes_and_buffers.reshape(-1, 1, 2)

        jobs = len(runs) - 1
        factor = self._buffers.dtype.type(output_scale(lattice.dimensions))
        passes.merge(jobs, runs, self.by_part, lattice.tables.parts, factor, self._buffers[0])
        self._buffers[1, :, 0] = 0  # which every job reads, perhaps before the first has written it
        for launch in launches:
            passes.blur(jobs, runs, self._buffers, lattice.neighbours, launch)
        return self._buffers[len(axes) % 2]

    def slice_into(self, blurred: np.ndarray, scale: np.ndarray | None, result: np.ndarray) -> None:
        lattice = self._lattice
        arguments = blurred, lattice.tables, as_scale(scale, result.dtype), result, self._scratch
        passes.slice_(lattice.part_count, *arguments, max_threads=len(self._scratch))


def _bounds(channels: np.ndarray, grid: Sequence[tuple[int, float, float]]) -> np.ndarray:
    """Each feature's least and greatest value, as (2, D)."""
    starts = [origin * step for _, origin, step in grid]
    ends = [(length - 1 + origin) * step for length, origin, step in grid]
    lows = starts + channels.min((0, 2)).tolist()
    highs = ends + channels.max((0, 2)).tolist()
    with np.errstate(over="ignore"):  # which `has_huge_features` refuses
        return np.array([lows, highs], channels.dtype).astype(np.float64)


def _with_positions(channels: np.ndarray, grid: Sequence[tuple[int, float, float]]) -> np.ndarray:
    batch, _, points = channels.shape
    along_axes = [(np.arange(length) + origin) * step for length, origin, step in grid]
    positions = np.array(np.meshgrid(*along_axes, indexing="ij"), channels.dtype).reshape(len(grid), points)
    return np.concatenate([np.broadcast_to(positions, (batch, *positions.shape)), channels], axis=1)


def senders_in_reach(shape: Sequence[int], steps: Sequence[float]) -> float:
    """Roughly the most points of a grid that one vertex can gather: those within its reach in position."""
    return math.prod(length / max(1, length * step / 2) for length, step in zip(shape, steps, strict=True))


def with_common_parts(lattices: Sequence[ArrayLattice]) -> list[ArrayLattice]:
    """Give lattices on the same points parts that cover the same strips, so that one job can serve them all."""
    spreads = []
    for lattice in lattices:
        assert lattice.spread is not None
        spreads.append(lattice.spread)
    common_parts = _choose_parts(spreads, blocks=len(lattices[0].tables.vertices))
    return [
        replace(lattice, tables=lattice.tables._replace(parts=parts))
        for lattice, parts in zip(lattices, common_parts, strict=True)
    ]


def _choose_parts(spreads: Sequence[_VertexSpread], blocks: int) -> np.ndarray:
    """Join chunks into each lattice's `SplatTables.parts`: as many as are cheap, or one a thread if memory allows.

    More parts even out the threads' work. They also keep sums short: with wide sigmas a vertex gathers millions
    of points, and a float32 sum that long drifts by percents. That is worth a row for every point.
    """
    threads = thread_count()
    points = blocks * BLOCK
    most_senders = max(spread.most_senders for spread in spreads)
    extents = np.stack([spread.extents for spread in spreads])
    chunks = extents.shape[1]
    chunk_starts = extents[:, :, 0].min(2)  # (lattices, chunks): the range of each chunk's vertices
    chunk_stops = extents[:, :, 1].max(2) + 1
    cheap_rows = int(chunk_stops.max(1).sum()) + points // _POINTS_PER_EXTRA_ROW

    count = chunks
    while True:
        first_chunks = np.arange(count) * chunks // count
        part_starts = np.minimum.reduceat(chunk_starts, first_chunks, axis=1)
        part_stops = np.maximum.reduceat(chunk_stops, first_chunks, axis=1)
        row_ends = np.cumsum(part_stops - part_starts, axis=1, dtype=np.int64)
        allowed_rows = cheap_rows
        if count <= threads:
            allowed_rows *= _MOST_COPIES
        if min(most_senders, 2 * points / count) > _LONGEST_SUM:
            allowed_rows += points
        if row_ends[:, -1].sum() <= min(allowed_rows, _MOST_ROWS):
            break
        if count > threads:  # halve it to a multiple of the threads
            count = max(count // 2 // threads, 1) * threads
        else:
            count //= 2

    parts = np.zeros((len(spreads), count + 1, 3), np.int32)
    parts[..., 0] = np.append(first_chunks * CHUNK, blocks) // BLOCKS_IN_STRIP
    parts[:, :-1, 1] = part_starts
    parts[:, 1:, 2] = row_ends
    return parts
