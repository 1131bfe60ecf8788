"""The lattice's three passes: splat, blur and slice.

Images keep their channels apart, (B, C, N), and the lattice keeps them together, (groups, V, W), so that a
vertex is one vector of W channels. Between the two, points go a strip at a time through rows of scratch
memory, one row a channel, where a caller may work on them while they are in the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, BLOCKS_IN_STRIP, STRIP, STRIP_LANES
from densefield.engine.kernels.moves import (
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
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.transposes import deinterleave, interleave
from densefield.engine.kernels.vectors import Lanes, convert, outer_columns, zeros
from densefield.engine.kernels.widths import WIDEST, for_any_width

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
    """Read one strip of one channel of a (B, C, N) array, and prefetch a later one."""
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
    """One strip of a (B, 1, N) scale, or ones if the scale is empty."""
    if scale.size > 0:
        return read(scale, item, np.int64(0), first)
    return zeros(scale, STRIP_LANES) + 1


@inlined
def prefetch_strip(tables: SplatTables, strip: int) -> None:
    size = tables.vertices.shape[1] * STRIP
    for place in range((strip + 2) * size, (strip + 3) * size, STRIP):
        prefetch(tables.vertices, place, STRIP_LANES)
        prefetch(tables.weights, place, STRIP_LANES)


@inlined
def clear_part(tables: SplatTables, part: int, sums: np.ndarray) -> None:
    groups, rows, width = sums.shape
    for group in range(groups):
        group_sums = at(sums, group * rows * width)
        for place in range(tables.parts[part, 2] * width, tables.parts[part + 1, 2] * width):
            group_sums[place] = 0


@for_any_width
def splat_group(
    width: Lanes, rows: Pointer, vertices: Pointer, weights: Pointer, corners: int, lattice: Pointer, by_point: Pointer
) -> None:
    """Add one group's `rows` of a strip to the strip's `vertices`. `by_point` has room for W strips."""
    size = corners * BLOCK
    block_stride = len(width) * BLOCK
    for block in range(BLOCKS_IN_STRIP):
        interleave(at(rows, block * BLOCK), STRIP, at(by_point, block * block_stride), width, BLOCK_LANES)
    # One point from each of the four blocks at a time: next-door points share most vertices, so each sum
    # would wait for the last.
    for lane in range(BLOCK):
        points = at(by_point, lane * len(width))
        a = load(points, 0, width)
        b = load(points, block_stride, width)
        c = load(points, 2 * block_stride, width)
        d = load(points, 3 * block_stride, width)
        for place in range(lane, size, BLOCK):
            vertex = at(lattice, vertices[place] * len(width))
            store(vertex, 0, load(vertex, 0, width) + a * weights[place])
            vertex = at(lattice, vertices[place + size] * len(width))
            store(vertex, 0, load(vertex, 0, width) + b * weights[place + size])
            vertex = at(lattice, vertices[place + 2 * size] * len(width))
            store(vertex, 0, load(vertex, 0, width) + c * weights[place + 2 * size])
            vertex = at(lattice, vertices[place + 3 * size] * len(width))
            store(vertex, 0, load(vertex, 0, width) + d * weights[place + 3 * size])


@for_any_width
def slice_group(
    width: Lanes, rows: Pointer, vertices: Pointer, weights: Pointer, corners: int, lattice: Pointer, by_point: Pointer
) -> None:
    """Interpolate one group at a strip's `vertices`, into `rows`. `by_point` has room for W blocks."""
    size = corners * BLOCK
    for block in range(BLOCKS_IN_STRIP):
        start = block * size
        if len(width) <= _NARROW:
            first = last = zeros(lattice, BLOCK_LANES)
            for place in range(start, start + size, BLOCK):
                weight = convert(load(weights, place, BLOCK_LANES), lattice)
                corner_values = gather_rows(lattice, at(vertices, place), BLOCK_LANES, width[:_NARROW])
                first_channel, last_channel = outer_columns(corner_values, width[:_NARROW])
                first = first + first_channel * weight
                last = last + last_channel * weight
            store(rows, block * BLOCK, first)
            store(rows, (len(width) - 1) * STRIP + block * BLOCK, last)
            continue
        for lane in range(0, BLOCK, 4):
            a = b = c = d = zeros(lattice, width)
            for place in range(start + lane, start + size, BLOCK):
                a = a + load(lattice, vertices[place] * len(width), width) * weights[place]
                b = b + load(lattice, vertices[place + 1] * len(width), width) * weights[place + 1]
                c = c + load(lattice, vertices[place + 2] * len(width), width) * weights[place + 2]
                d = d + load(lattice, vertices[place + 3] * len(width), width) * weights[place + 3]
            points = at(by_point, lane * len(width))
            store(points, 0, a)
            store(points, len(width), b)
            store(points, 2 * len(width), c)
            store(points, 3 * len(width), d)
        deinterleave(at(rows, block * BLOCK), STRIP, by_point, width, BLOCK_LANES)


@inlined
def splat_strip(rows: Pointer, tables: SplatTables, part: int, strip: int, sums: np.ndarray, by_point: Pointer) -> None:
    """Add the strip in `rows` to the part's sums."""
    groups, count, width = sums.shape
    corners = tables.vertices.shape[1]
    vertices = at(tables.vertices, strip * corners * STRIP)
    weights = at(tables.weights, strip * corners * STRIP)
    for group in range(groups):
        lattice = at(sums, (group * count + tables.parts[part, 2] - tables.parts[part, 1]) * width)
        splat_group(width, at(rows, group * width * STRIP), vertices, weights, corners, lattice, by_point)


@inlined
def slice_strip(blurred: np.ndarray, tables: SplatTables, strip: int, rows: Pointer, by_point: Pointer) -> None:
    """Interpolate the lattice at one strip's points, into `rows`."""
    groups, count, width = blurred.shape
    corners = tables.vertices.shape[1]
    vertices = at(tables.vertices, strip * corners * STRIP)
    weights = at(tables.weights, strip * corners * STRIP)
    for group in range(groups):
        lattice = at(blurred, group * count * width)
        slice_group(width, at(rows, group * width * STRIP), vertices, weights, corners, lattice, by_point)


@kernel
def splat(
    part: int,
    thread: int,
    values: np.ndarray,
    scale: np.ndarray,
    tables: SplatTables,
    sums: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Spread one part's scaled values onto its rows of `sums`."""
    _, channels, points = values.shape
    rows = at(scratch, thread * scratch.shape[1])
    clear_part(tables, part, sums)
    for strip in range(tables.parts[part, 0], tables.parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        gain = read_scale(scale, item, first)
        for channel in range(channels):
            store(rows, channel * STRIP, read(values, item, channel, first) * gain)
        prefetch_strip(tables, strip)
        splat_strip(rows, tables, part, strip, sums, at(rows, (channels + WIDEST) * STRIP))


@kernel
def slice_(
    part: int,
    thread: int,
    blurred: np.ndarray,
    tables: SplatTables,
    scale: np.ndarray,
    result: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Interpolate the blurred lattice at one part's points, and scale the result."""
    _, channels, points = result.shape
    rows = at(scratch, thread * scratch.shape[1])
    for strip in range(tables.parts[part, 0], tables.parts[part + 1, 0]):
        prefetch_strip(tables, strip)
        slice_strip(blurred, tables, strip, rows, at(rows, (channels + WIDEST) * STRIP))
        item, first = strip_place(strip, points)
        gain = read_scale(scale, item, first)
        for channel in range(channels):
            write(result, item, channel, first, load(rows, channel * STRIP, STRIP_LANES) * gain)


@kernel
def merge(
    job: int, thread: int, runs: np.ndarray, sums: np.ndarray, parts: np.ndarray, factor: float, merged: np.ndarray
) -> None:
    """Add up the parts' sums, always in the same order, for one run of vertices."""
    groups, count, width = merged.shape
    start = runs[job]
    stop = runs[job + 1]
    for group in range(groups):
        total = at(merged, group * count * width)
        for place in range(start * width, stop * width):
            total[place] = 0
        for part in range(len(parts) - 1):
            lowest = parts[part, 1]
            row = parts[part, 2]
            part_sums = at(sums, (group * sums.shape[1] + row - lowest) * width)
            end = min(stop, lowest + parts[part + 1, 2] - row) * width
            for place in range(max(start, lowest, 1) * width, end, BLOCK):
                prefetch(part_sums, place + AHEAD, BLOCK_LANES)
                share = load_first(part_sums, place, BLOCK_LANES, end - place) * factor
                store_first(total, place, load_first(total, place, BLOCK_LANES, end - place) + share, end - place)


@for_any_width
def _blur_run(width: Lanes, old: Pointer, new: Pointer, ahead: Pointer, behind: Pointer, start: int, stop: int) -> None:
    narrow = width[:_NARROW]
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


@kernel
def blur(
    job: int, thread: int, runs: np.ndarray, buffers: np.ndarray, neighbours: np.ndarray, passes: np.ndarray
) -> None:
    """Blur a run of vertices with taps of ½, 1, ½. A row of `passes` is an axis, and which of two buffers it reads."""
    _, groups, count, width = buffers.shape
    for turn in range(len(passes) * groups):
        group, index = divmod(turn, len(passes))
        axis = passes[index, 0]
        source = passes[index, 1]
        ahead = at(neighbours, 2 * axis * count)
        behind = at(neighbours, (2 * axis + 1) * count)
        old = at(buffers, (source * groups + group) * count * width)
        new = at(buffers, ((1 - source) * groups + group) * count * width)
        _blur_run(width, old, new, ahead, behind, np.int64(runs[job]), np.int64(runs[job + 1]))
