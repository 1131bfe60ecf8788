"""The lattice's three passes: splat, blur and slice.

Images keep their channels apart, (B, C, N), and the lattice keeps them together, (groups, V, W), so that a
vertex is one vector of W channels. Between the two, points go a strip at a time through rows of scratch
memory, one row a channel, where a caller may work on them while they are in the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from densefield.filtering.numba.embedding import BLOCK, BLOCK_LANES, BLOCKS_IN_STRIP, STRIP, STRIP_LANES
from densefield.filtering.numba.moves import (
    AHEAD,
    Pointer,
    at,
    gather_rows,
    load,
    load_first,
    load_like,
    prefetch,
    store,
    store_first,
)
from densefield.filtering.numba.runtime import inlined, kernel
from densefield.filtering.numba.transposes import deinterleave, interleave
from densefield.filtering.numba.vectors import Lanes, convert, outer_columns, zeros

# Less than `AHEAD`, as the strips of every channel share the first-level cache.
_STRIPS_AHEAD = 4
# With no more channels than this, a vector across them is mostly empty, so it goes across points too.
_NARROW = 2


class SplatTables(NamedTuple):
    """A lattice's tables as kernels read them."""

    vertices: np.ndarray  # (blocks, D+1, BLOCK)
    weights: np.ndarray  # (blocks, D+1, BLOCK)
    # (parts + 1, 3). A part is a run of strips that splats into rows of its own, one for each vertex from its
    # lowest to its highest. The columns are its first strip, its lowest vertex and its first row.
    parts: np.ndarray


@inlined
def strip_place(strip: int, points: int) -> tuple[int, int]:
    """A strip's item, and its first point there."""
    strips = (points + STRIP - 1) // STRIP
    item = strip // strips
    return item, (strip - item * strips) * STRIP


@inlined
def read_ahead(field: np.ndarray, item: int, channel: int, first: int, width: Lanes) -> None:
    _, channels, points = field.shape
    prefetch(field, (item * channels + channel) * points + first + _STRIPS_AHEAD * STRIP, width)


@inlined
def read_now(field: np.ndarray, item: int, channel: int, first: int) -> Any:
    _, channels, points = field.shape
    return load_first(field, (item * channels + channel) * points + first, STRIP_LANES, points - first)


@inlined
def read(field: np.ndarray, item: int, channel: int, first: int) -> Any:
    """One strip of one channel of a (B, C, N) array."""
    read_ahead(field, item, channel, first, STRIP_LANES)
    return read_now(field, item, channel, first)


@inlined
def write(field: np.ndarray, item: int, channel: int, first: int, strip: Any) -> None:
    _, channels, points = field.shape
    offset = (item * channels + channel) * points + first
    prefetch(field, offset + _STRIPS_AHEAD * STRIP, STRIP_LANES)
    store_first(field, offset, strip, points - first)


@inlined
def read_scale(scale: np.ndarray, item: int, first: int) -> Any:
    return read(scale, item, np.int64(0), first) if scale.size > 0 else zeros(scale, STRIP_LANES) + 1


@inlined
def prefetch_strip(wiring: SplatTables, strip: int) -> None:
    size = wiring.vertices.shape[1] * STRIP
    for place in range((strip + 2) * size, (strip + 3) * size, STRIP):
        prefetch(wiring.vertices, place, STRIP_LANES)
        prefetch(wiring.weights, place, STRIP_LANES)


@inlined
def clear_part(wiring: SplatTables, part: int, sums: np.ndarray) -> None:
    groups, rows, width = sums.shape
    for group in range(groups):
        own = at(sums, group * rows * width)
        for place in range(wiring.parts[part, 2] * width, wiring.parts[part + 1, 2] * width):
            own[place] = 0


@inlined
def splat_strip(
    rows: Pointer, wiring: SplatTables, part: int, strip: int, sums: np.ndarray, by_point: Pointer, width: Lanes
) -> None:
    """Add the strip in `rows` to the part's sums. `by_point` has room for W strips."""
    size, apart = wiring.vertices.shape[1] * BLOCK, len(width) * BLOCK
    for group in range(len(sums)):
        lattice = at(sums, (group * sums.shape[1] + wiring.parts[part, 2] - wiring.parts[part, 1]) * len(width))
        for block in range(BLOCKS_IN_STRIP):
            by_channel = at(rows, group * len(width) * STRIP + block * BLOCK)
            interleave(by_channel, STRIP, at(by_point, block * apart), width, BLOCK_LANES)
        # One point from each of the four blocks at a time: next-door points share most vertices, so each sum
        # would wait for the last.
        for lane in range(BLOCK):
            vertices = at(wiring.vertices, strip * BLOCKS_IN_STRIP * size + lane)
            weights = at(wiring.weights, strip * BLOCKS_IN_STRIP * size + lane)
            points = at(by_point, lane * len(width))
            a, b = load(points, 0, width), load(points, apart, width)
            c, d = load(points, 2 * apart, width), load(points, 3 * apart, width)
            for place in range(0, size, BLOCK):
                vertex = at(lattice, vertices[place] * len(width))
                store(vertex, 0, load(vertex, 0, width) + a * weights[place])
                vertex = at(lattice, vertices[place + size] * len(width))
                store(vertex, 0, load(vertex, 0, width) + b * weights[place + size])
                vertex = at(lattice, vertices[place + 2 * size] * len(width))
                store(vertex, 0, load(vertex, 0, width) + c * weights[place + 2 * size])
                vertex = at(lattice, vertices[place + 3 * size] * len(width))
                store(vertex, 0, load(vertex, 0, width) + d * weights[place + 3 * size])


@inlined
def slice_strip(
    blurred: np.ndarray, wiring: SplatTables, strip: int, rows: Pointer, by_point: Pointer, width: Lanes
) -> None:
    """Interpolate the lattice at one strip's points, into `rows`. `by_point` has room for W blocks."""
    size = wiring.vertices.shape[1] * BLOCK
    for group in range(len(blurred)):
        lattice = at(blurred, group * blurred.shape[1] * len(width))
        for block in range(BLOCKS_IN_STRIP):
            vertices = at(wiring.vertices, (strip * BLOCKS_IN_STRIP + block) * size)
            weights = at(wiring.weights, (strip * BLOCKS_IN_STRIP + block) * size)
            if len(width) <= _NARROW:
                first = last = zeros(lattice, BLOCK_LANES)
                for place in range(0, size, BLOCK):
                    share = convert(load(weights, place, BLOCK_LANES), lattice)
                    found = gather_rows(lattice, at(vertices, place), BLOCK_LANES, width[:_NARROW])
                    in_first, in_last = outer_columns(found, width[:_NARROW])
                    first, last = first + in_first * share, last + in_last * share
                store(rows, block * BLOCK, first)
                store(rows, (len(width) - 1) * STRIP + block * BLOCK, last)
                continue
            for lane in range(0, BLOCK, 4):
                a = b = c = d = zeros(lattice, width)
                for place in range(lane, size, BLOCK):
                    a = a + load(lattice, vertices[place] * len(width), width) * weights[place]
                    b = b + load(lattice, vertices[place + 1] * len(width), width) * weights[place + 1]
                    c = c + load(lattice, vertices[place + 2] * len(width), width) * weights[place + 2]
                    d = d + load(lattice, vertices[place + 3] * len(width), width) * weights[place + 3]
                points = at(by_point, lane * len(width))
                store(points, 0, a)
                store(points, len(width), b)
                store(points, 2 * len(width), c)
                store(points, 3 * len(width), d)
            deinterleave(at(rows, group * len(width) * STRIP + block * BLOCK), STRIP, by_point, width, BLOCK_LANES)


@kernel
def splat(
    part: int,
    thread: int,
    values: np.ndarray,
    scale: np.ndarray,
    wiring: SplatTables,
    sums: np.ndarray,
    scratch: np.ndarray,
    width: Lanes,
) -> None:
    _, channels, points = values.shape
    rows = at(scratch, thread * scratch.shape[1])
    clear_part(wiring, part, sums)
    for strip in range(wiring.parts[part, 0], wiring.parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        gain = read_scale(scale, item, first)
        for channel in range(channels):
            store(rows, channel * STRIP, read(values, item, channel, first) * gain)
        prefetch_strip(wiring, strip)
        splat_strip(rows, wiring, part, strip, sums, at(rows, len(sums) * len(width) * STRIP), width)


@kernel
def slice_(
    part: int,
    thread: int,
    blurred: np.ndarray,
    wiring: SplatTables,
    scale: np.ndarray,
    result: np.ndarray,
    scratch: np.ndarray,
    width: Lanes,
) -> None:
    _, channels, points = result.shape
    rows = at(scratch, thread * scratch.shape[1])
    for strip in range(wiring.parts[part, 0], wiring.parts[part + 1, 0]):
        prefetch_strip(wiring, strip)
        slice_strip(blurred, wiring, strip, rows, at(rows, len(blurred) * len(width) * STRIP), width)
        item, first = strip_place(strip, points)
        gain = read_scale(scale, item, first)
        for channel in range(channels):
            write(result, item, channel, first, load(rows, channel * STRIP, STRIP_LANES) * gain)


@kernel
def merge(
    job: int, thread: int, runs: np.ndarray, sums: np.ndarray, parts: np.ndarray, factor: float, whole: np.ndarray
) -> None:
    """Add up the parts' sums, always in the same order, for one run of vertices."""
    groups, count, width = whole.shape
    start, stop = runs[job], runs[job + 1]
    for group in range(groups):
        total = at(whole, group * count * width)
        for place in range(start * width, stop * width):
            total[place] = 0
        for part in range(len(parts) - 1):
            lowest, row = parts[part, 1], parts[part, 2]
            own = at(sums, (group * sums.shape[1] + row - lowest) * width)
            end = min(stop, lowest + parts[part + 1, 2] - row) * width
            for place in range(max(start, lowest, 1) * width, end, BLOCK):
                prefetch(own, place + AHEAD, BLOCK_LANES)
                share = load_first(own, place, BLOCK_LANES, end - place) * factor
                store_first(total, place, load_first(total, place, BLOCK_LANES, end - place) + share, end - place)


@kernel
def blur(
    job: int,
    thread: int,
    runs: np.ndarray,
    buffers: np.ndarray,
    neighbours: np.ndarray,
    passes: np.ndarray,
    width: Lanes,
) -> None:
    """Taps of ½, 1, ½ for one run of vertices. Each of `passes` is an axis, and which of two buffers it reads."""
    _, groups, count, _ = buffers.shape
    start, stop, narrow = runs[job], runs[job + 1], width[:_NARROW]
    for turn in range(len(passes) * groups):
        index, group = divmod(turn, groups)
        axis, source = passes[index, 0], passes[index, 1]
        ahead, behind = at(neighbours, 2 * axis * count), at(neighbours, (2 * axis + 1) * count)
        old = at(buffers, (source * groups + group) * count * len(width))
        new = at(buffers, ((1 - source) * groups + group) * count * len(width))
        for first in range(start, stop, BLOCK):
            prefetch(ahead, first + AHEAD, BLOCK_LANES)
            prefetch(behind, first + AHEAD, BLOCK_LANES)
            if len(width) <= _NARROW and first + BLOCK <= stop:
                both = gather_rows(old, at(ahead, first), BLOCK_LANES, narrow)
                both = both + gather_rows(old, at(behind, first), BLOCK_LANES, narrow)
                store(new, first * len(width), load_like(old, first * len(width), both) + both * 0.5)
                continue
            for vertex in range(first, min(first + BLOCK, stop)):
                sides = load(old, ahead[vertex] * len(width), width) + load(old, behind[vertex] * len(width), width)
                store(new, vertex * len(width), load(old, vertex * len(width), width) + sides * 0.5)
