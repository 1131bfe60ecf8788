"""Numbers the vertices with a bitmap of every key, when there are few enough: no hashing, probing or locks.

A vertex's number is the count of bits set up to its own. Vertices so come in the order of their keys, which is
the image's own order, and the blur reads each one's neighbours almost in sequence.

With narrow sigmas nearly all keys are unused. A first bitmap then numbers the pages, or runs of 32 keys, that hold any
vertex, and the second has only the keys of those.
"""

from typing import Any

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, CHUNK, PointArrays, locate
from densefield.engine.kernels.functions import magnitude
from densefield.engine.kernels.moves import (
    AHEAD,
    Pointer,
    at,
    gather,
    load,
    load_first,
    prefetch,
    scatter,
    store,
    store_first,
)
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import bit_count, convert, differing_lanes, lanes, low_bits, where_less, zeros
from densefield.engine.keys import KeyLayout, check_vertex_count
from densefield.engine.memory import aligned_empty, scratch_for

# A bit costs a byte and a quarter while the lattice is built. Past this, the next method needs less memory.
_BITS_PER_POINT = 48
_ALWAYS_AFFORDABLE = 2**18
_LARGEST_KEY = 2**31 - 1
# An entry of the bitmap has a bit for each of 32 keys, and above them the count of all the earlier entries' bits.
_ENTRY_BITS = 5
_ENTRY = 2**_ENTRY_BITS
_ENTRY_LANES = lanes(_ENTRY)
_VERTICES_IN_JOB = 2**13
_NO_PAGES = np.empty(0, np.int64)


def fits(layout: KeyLayout, points: int) -> bool:
    """Whether there are few enough keys for a bitmap."""
    if layout.size is None:
        return False
    return layout.size <= min(_ENTRY * _affordable_bits(points), _LARGEST_KEY)


def number_vertices(
    source: PointArrays, layout: KeyLayout, vertices: np.ndarray, weights: np.ndarray, extents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `vertices`, `weights` and `extents`, and return the neighbours and islands. See `ArrayLattice.build`."""
    assert layout.size is not None
    steps = layout.axis_steps[:, 0].astype(np.int32)
    blocks, corners, _ = vertices.shape
    chunks = len(extents)
    page_bits = 0
    if layout.size > _affordable_bits(blocks * BLOCK):
        page_bits = _ENTRY_BITS

    # Bytes first, as threads can set those without atomics.
    marks = np.zeros(((layout.size >> page_bits) // _ENTRY + 1, _ENTRY), np.int8)
    floats = scratch_for(chunks, corners * BLOCK, np.float64)
    integers = scratch_for(chunks, 2 * corners * BLOCK, np.int32)
    _embed(
        chunks, source, steps, layout.origin_key[0], layout.item_step[0], page_bits, floats, integers, marks, vertices,
        weights, max_threads=min(len(floats), len(integers)),
    )  # fmt: skip
    page_bitmap = pages = _NO_PAGES
    if page_bits:
        page_bitmap = _packed(marks)
        pages = np.flatnonzero(marks.view(bool))
        marks = np.zeros((len(pages) + 1, _ENTRY), np.int8)
        _mark_in_pages(chunks, page_bitmap, marks, vertices)
    marks[0, 0] = 0  # which padding and masked points have set
    bitmap = _packed(marks)
    del marks
    count = int(bitmap[-1] >> _ENTRY) + 1
    check_vertex_count(count)
    _renumber(chunks, bitmap, vertices, extents)

    neighbours = aligned_empty((corners, 2, count), np.int32)
    neighbours[..., 0] = 0
    first_entries = bitmap.searchsorted(np.arange(0, count - 1 + _VERTICES_IN_JOB, _VERTICES_IN_JOB) << _ENTRY)
    first_entries[-1] = len(bitmap) - 1
    keys = np.empty(count, np.int32)
    _link(len(first_entries) - 1, page_bitmap, pages, bitmap, first_entries, steps, keys, neighbours)

    # Each item of the batch is an island, which starts at the first vertex with one of its keys.
    first_keys = layout.first_key + layout.item_step * np.arange(len(source.channels) + 1)
    islands = keys[1:].searchsorted(first_keys.astype(np.int32)) + 1
    islands[0] = 0
    return neighbours, islands


def _affordable_bits(points: int) -> int:
    return max(_BITS_PER_POINT * points, _ALWAYS_AFFORDABLE)


def _packed(marks: np.ndarray) -> np.ndarray:
    bitmap = np.empty(len(marks) + 1, np.int64)
    _count(1, marks, bitmap)
    return bitmap


@inlined
def _look_up(bitmap: np.ndarray, keys: Any, like: Pointer) -> tuple[Any, Any]:
    """The number of the last vertex at or before each key, and a value that is negative if it is at the key."""
    entries = gather(bitmap, keys >> _ENTRY_BITS)
    bits = convert(entries, like) << ((_ENTRY - 1) - (keys & (_ENTRY - 1)))
    return convert(entries >> _ENTRY, like) + bit_count(bits), bits


@inlined
def _in_pages(page_bitmap: np.ndarray, keys: Any, like: Pointer) -> tuple[Any, Any]:
    """The keys once the empty pages are left out, and a value that is negative if a key's page is not empty."""
    page, present = _look_up(page_bitmap, keys >> _ENTRY_BITS, like)
    return (page << _ENTRY_BITS) + (keys & (_ENTRY - 1)), present


@kernel
def _embed(
    chunk: int,
    thread: int,
    source: PointArrays,
    steps: np.ndarray,
    origin_key: int,
    item_step: int,
    page_bits: int,
    floats: np.ndarray,
    integers: np.ndarray,
    marks: np.ndarray,
    keys: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write the keys and weights of one chunk's corners, and mark their pages. Masked points' keys are negated."""
    size = len(steps) * BLOCK
    cells = at(floats, thread * floats.shape[1])
    fractions = at(integers, thread * integers.shape[1])
    order = at(fractions, size)
    for block in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(keys))):
        valid = locate(source, block, at(steps, 0), cells, fractions, order, at(weights, block * size))
        key = zeros(keys, BLOCK_LANES) + (origin_key + block // source.blocks_in_item * item_step)
        for axis in range(len(steps)):
            key = key - low_bits(load(cells, axis * BLOCK, BLOCK_LANES)) * steps[axis]
        for place in range(0, size, BLOCK):
            prefetch(keys, block * size + place + AHEAD, BLOCK_LANES)
            store(keys, block * size + place, where_less(0, valid, key, 0 - key))
            store(fractions, place, (key * valid) >> page_bits)  # no vertex has the key 0
            key = key + load(order, place, BLOCK_LANES)
        for place in range(0, size, BLOCK):
            scatter(marks, load(fractions, place, BLOCK_LANES), 1)


@kernel
def _mark_in_pages(chunk: int, thread: int, page_bitmap: np.ndarray, marks: np.ndarray, keys: np.ndarray) -> None:
    """Take the empty pages out of one chunk's keys, and mark the new keys."""
    size = keys.shape[1] * BLOCK
    corners = at(keys, 0)
    for place in range(chunk * CHUNK * size, min((chunk + 1) * CHUNK * size, keys.size), BLOCK):
        prefetch(corners, place + AHEAD, BLOCK_LANES)
        key = load(corners, place, BLOCK_LANES)
        new_key, _ = _in_pages(page_bitmap, magnitude(key), corners)
        store(corners, place, new_key)
        scatter(marks, where_less(0, key, new_key, 0), 1)


@kernel
def _count(job: int, thread: int, marks: np.ndarray, bitmap: np.ndarray) -> None:
    """Pack the marks into bits, each entry with the count of those before it."""
    count = 0
    entries = at(bitmap, 0)
    for entry in range(len(marks)):
        bits = differing_lanes(load(marks, entry * _ENTRY, _ENTRY_LANES), 0)
        entries[entry] = count << _ENTRY | bits
        count += bit_count(bits)
    entries[len(marks)] = count << _ENTRY


@kernel
def _renumber(chunk: int, thread: int, bitmap: np.ndarray, vertices: np.ndarray, extents: np.ndarray) -> None:
    """Replace keys by numbers. A masked point, whose keys were not marked, gets some vertex nearby."""
    size = vertices.shape[1] * BLOCK
    corners = at(vertices, 0)
    lowest = zeros(vertices, BLOCK_LANES) + _LARGEST_KEY
    highest = zeros(vertices, BLOCK_LANES)
    for place in range(chunk * CHUNK * size, min((chunk + 1) * CHUNK * size, vertices.size), BLOCK):
        prefetch(corners, place + AHEAD, BLOCK_LANES)
        vertex, _ = _look_up(bitmap, magnitude(load(corners, place, BLOCK_LANES)), corners)
        store(corners, place, vertex)
        lowest = where_less(vertex, lowest, vertex, lowest)
        highest = where_less(highest, vertex, vertex, highest)
    store(extents, 2 * chunk * BLOCK, lowest)
    store(extents, (2 * chunk + 1) * BLOCK, highest)


@kernel
def _link(
    job: int,
    thread: int,
    page_bitmap: np.ndarray,
    pages: np.ndarray,
    bitmap: np.ndarray,
    first_entries: np.ndarray,
    steps: np.ndarray,
    vertex_keys: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """List the keys of the vertices in one run of entries, and then look up their neighbours."""
    entries = at(bitmap, 0)
    keys = at(vertex_keys, 0)
    start = stop = (entries[first_entries[job]] >> _ENTRY) + 1
    for index in range(first_entries[job], first_entries[job + 1]):
        bits = entries[index] & (2**_ENTRY - 1)
        page = index
        if bits and len(pages) > 0:
            page = pages[index - 1]
        while bits:
            keys[stop] = page * _ENTRY + bit_count(~bits & (bits - 1))
            bits &= bits - 1
            stop += 1
    for row in range(2 * len(steps)):
        direction = 1 - 2 * (row % 2)  # ahead in even rows, and behind in odd ones
        step = steps[row // 2] * direction
        neighbour_row = at(neighbours, row * len(vertex_keys))
        for vertex in range(start, stop, BLOCK):
            prefetch(neighbour_row, vertex + AHEAD, BLOCK_LANES)
            key = load_first(keys, vertex, BLOCK_LANES, stop - vertex)
            key = where_less(0, key, key + step, 0)
            if len(pages) > 0:
                key, present = _in_pages(page_bitmap, key, neighbour_row)
                key = where_less(present, 0, key, 0)
            number, present = _look_up(bitmap, key, neighbour_row)
            store_first(neighbour_row, vertex, where_less(present, 0, number, 0), stop - vertex)
