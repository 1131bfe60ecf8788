"""Numbers the vertices with hash tables, for keys that are too sparse for a bitmap.

Each thread fills a table of its own from one run of the points, with no locks. The first then absorbs the rest.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, CHUNK, PointArrays, locate
from densefield.engine.kernels.moves import AHEAD, at, gather, load, prefetch, store
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import ONE_LANE, Emitter, Lanes, differing_lanes, lanes, typed, where_less
from densefield.engine.keys import KeyLayout, check_vertex_count
from densefield.engine.threads import in_parallel, thread_count

# A mostly empty table nearly always answers at the first slot, which keeps the branch predictable.
_SLOTS_PER_VERTEX = 4
_LOOK_AHEAD = 16


def number_vertices(
    source: PointArrays, layout: KeyLayout, vertices: np.ndarray, weights: np.ndarray, extents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `vertices`, `weights` and `extents`, and return the neighbours and islands. See `ArrayLattice.build`."""
    chunks = len(extents)
    threads = min(thread_count(), chunks)
    runs = list(pairwise(chunks * thread // threads for thread in range(threads + 1)))
    tables = in_parallel(lambda run: _fill(source, layout, *run, vertices, weights), runs)
    merged = tables.pop(0)
    numbers = np.arange(merged.count, dtype=np.int32)  # the first run's vertices keep theirs
    for index, (start, stop) in enumerate(runs):
        if index > 0:
            numbers = merged.absorb(tables.pop(0))  # taken from the list, so that its memory is freed
        _renumber(stop - start, numbers, vertices[start * CHUNK :], extents[start:])
    neighbours = np.zeros((vertices.shape[1], 2, merged.count), np.int32)
    _link(len(neighbours), merged.slots, merged.keys, layout.axis_steps, neighbours, merged.words)
    return neighbours, np.array([0, merged.count])


class _HashTable:
    """Vertices count from 1, in order of arrival. 0 marks an empty slot, and so a missing vertex."""

    def __init__(self, words: int) -> None:
        self.words = lanes(words)
        self.count = 1
        self.keys = np.zeros((1, words), np.int64)
        self.slots = np.zeros(_SLOTS_PER_VERTEX, np.int32)

    def reserve(self, more: int) -> None:
        """Make room for `more` vertices. The kernels cannot allocate, so they stop and come back here."""
        if self.count + more <= len(self.keys):
            return
        check_vertex_count(self.count + more)
        known_keys = self.keys[: self.count]
        capacity = 1 << (self.count + more - 1).bit_length()
        self.keys = np.empty((capacity, len(self.words)), np.int64)
        self.slots = np.zeros(_SLOTS_PER_VERTEX * capacity, np.int32)
        self.count = 1
        self._insert(known_keys)

    def absorb(self, other: "_HashTable") -> np.ndarray:
        """Add the other table's vertices, and return their numbers here."""
        self.reserve(other.count)
        return self._insert(other.keys[: other.count])

    def _insert(self, keys: np.ndarray) -> np.ndarray:
        numbers = np.zeros(len(keys), np.int32)
        count = np.array([self.count])
        _insert_all(1, self.slots, self.keys, count, keys, numbers, self.words)
        self.count = count.item()
        return numbers


def _fill(
    source: PointArrays, layout: KeyLayout, first_chunk: int, stop_chunk: int, vertices: np.ndarray, weights: np.ndarray
) -> _HashTable:
    """Embed a run of chunks, with vertices that are numbered by a new table."""
    corners = vertices.shape[1]
    table = _HashTable(len(layout.item_step))
    axes = np.arange(corners, dtype=np.int32)
    cells = np.empty((corners, BLOCK))
    integers = np.empty((2, corners, BLOCK), np.int32)
    corner_keys = np.empty((corners, BLOCK, len(table.words)), np.int64)
    next_block = first_chunk * CHUNK
    stop = min(stop_chunk * CHUNK, len(vertices))
    while next_block < stop:
        table.reserve(max(table.count // 2, 4096, corners * BLOCK))
        progress = np.array([next_block, table.count])
        _embed(
            1, source, layout.item_step, layout.axis_steps, progress, stop, vertices, weights, table.slots, table.keys,
            table.words, axes, cells, integers, corner_keys,
        )  # fmt: skip
        next_block, table.count = progress.tolist()
    return table


@intrinsic
def _hash(_: Any, key: Any) -> Any:
    """A 32-bit multiplicative hash of int64 lanes. Its high bits are the well-mixed ones."""

    def emit(code: Emitter) -> Any:
        builder = code.builder
        word_type = code.result_type
        golden = word_type(0x9E3779B97F4A7C15 - 2**64)
        mixed = word_type(0)
        for lane in range(key.width):
            word = builder.extract_element(code.values[0], ir.IntType(32)(lane))
            mixed = builder.mul(builder.add(mixed, word), golden)
            # Multiplying alone is linear, like the keys, and on some images piles them into runs of slots.
            mixed = builder.xor(mixed, builder.lshr(mixed, word_type(32)))
        return builder.lshr(builder.mul(mixed, golden), word_type(32))

    return typed(types.uint64, (key,), emit)


@inlined
def _home_slot(slots: np.ndarray, key: Any) -> Any:
    return _hash(key) * np.uint64(len(slots)) >> np.uint64(32)


@inlined
def _prefetch_slot(slots: np.ndarray, key: Any) -> None:
    """A large table misses the cache on most look-ups. Announcing them lets the misses overlap."""
    prefetch(slots, _home_slot(slots, key), ONE_LANE)


@inlined
def _find_slot(slots: np.ndarray, keys: np.ndarray, key: Any, words: Lanes) -> Any:
    """The slot that holds `key`, or the empty one where it belongs."""
    slot = _home_slot(slots, key)
    while slots[slot] != 0 and differing_lanes(load(keys, slots[slot] * len(words), words), key):
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@inlined
def _insert(slots: np.ndarray, keys: np.ndarray, count: int, key: Any, words: Lanes) -> tuple[int, int]:
    """The key's vertex, new if need be, and the new count of vertices."""
    slot = _find_slot(slots, keys, key, words)
    if slots[slot] == 0:
        slots[slot] = count
        store(keys, count * len(words), key)
        count += 1
    return slots[slot], count


@kernel
def _embed(
    job: int,
    thread: int,
    source: PointArrays,
    item_step: np.ndarray,
    axis_steps: np.ndarray,
    progress: np.ndarray,
    stop: int,
    vertices: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    words: Lanes,
    axes: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
    corner_keys: np.ndarray,
) -> None:
    """Embed blocks until the table may fill. `progress` holds the next block and the count of vertices."""
    block, count = progress
    size = len(axes) * BLOCK
    cells = at(floats, 0)
    spare = at(integers, 0)  # scratch for `locate`, and then which of the block's points count
    order = at(integers, size)
    vertex = count - 1  # masked points repeat the last one, which keeps a chunk's vertices close together
    while block < stop and count + size <= len(keys):
        store(spare, 0, locate(source, block, at(axes, 0), cells, spare, order, at(weights, block * size)))
        for lane in range(BLOCK):
            key = load(item_step, 0, words) * (block // source.blocks_in_item)
            for axis in range(len(axes)):
                key = key - load(axis_steps, axis * len(words), words) * np.int64(cells[axis * BLOCK + lane])
            for place in range(lane, size, BLOCK):
                _prefetch_slot(slots, key)
                store(corner_keys, place * len(words), key)
                key = key + load(axis_steps, order[place] * len(words), words)
        corners = at(vertices, block * size)
        for place in range(size):
            if spare[place & (BLOCK - 1)]:
                vertex, count = _insert(slots, keys, count, load(corner_keys, place * len(words), words), words)
            corners[place] = vertex
        block += 1
    progress[0] = block
    progress[1] = count


@kernel
def _insert_all(
    job: int,
    thread: int,
    slots: np.ndarray,
    keys: np.ndarray,
    count: np.ndarray,
    new_keys: np.ndarray,
    numbers: np.ndarray,
    words: Lanes,
) -> None:
    total = count[0]
    for row in range(1, len(new_keys)):
        _prefetch_slot(slots, load(new_keys, min(row + _LOOK_AHEAD, len(new_keys) - 1) * len(words), words))
        numbers[row], total = _insert(slots, keys, total, load(new_keys, row * len(words), words), words)
    count[0] = total


@kernel
def _renumber(chunk: int, thread: int, numbers: np.ndarray, vertices: np.ndarray, extents: np.ndarray) -> None:
    """Replace one chunk's vertices by their `numbers` in the merged table."""
    size = vertices.shape[1] * BLOCK
    number_of = at(numbers, 0)
    corners = at(vertices, chunk * CHUNK * size)
    lowest = highest = gather(number_of, load(corners, 0, BLOCK_LANES))
    for place in range(0, min(CHUNK, len(vertices) - chunk * CHUNK) * size, BLOCK):
        prefetch(corners, place + AHEAD, BLOCK_LANES)
        vertex = gather(number_of, load(corners, place, BLOCK_LANES))
        store(corners, place, vertex)
        lowest = where_less(vertex, lowest, vertex, lowest)
        highest = where_less(highest, vertex, vertex, highest)
    store(extents, 2 * chunk * BLOCK, lowest)
    store(extents, (2 * chunk + 1) * BLOCK, highest)


@kernel
def _link(
    axis: int, thread: int, slots: np.ndarray, keys: np.ndarray, steps: np.ndarray, neighbours: np.ndarray, words: Lanes
) -> None:
    """Find each vertex's neighbours along one axis."""
    count = neighbours.shape[2]
    step = load(steps, axis * len(words), words)
    ahead = at(neighbours, 2 * axis * count)
    behind = at(neighbours, (2 * axis + 1) * count)
    for vertex in range(1, count):
        _prefetch_slot(slots, load(keys, min(vertex + _LOOK_AHEAD, count - 1) * len(words), words) + step)
        neighbour = slots[_find_slot(slots, keys, load(keys, vertex * len(words), words) + step, words)]
        ahead[vertex] = neighbour
        behind[neighbour] = vertex
    behind[0] = 0
