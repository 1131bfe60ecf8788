"""A hash table that numbers lattice vertices by their keys."""

from typing import Any

import numpy as np

from densefield.filtering.numba.runtime import in_parallel, inlined, kernel, split
from densefield.filtering.numba.vectors import Lanes, all_equal, hash_bits, lanes, load, prefetch, store

# A mostly empty table nearly always answers at the first slot, which keeps the branch predictable.
_SLOTS_PER_VERTEX = 4
MAX_VERTICES = 2**29
_LOOK_AHEAD = 16


class VertexTable:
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
        if self.count + more > MAX_VERTICES:
            raise ValueError(
                f"The lattice needs more than {MAX_VERTICES:,} vertices: use larger sigmas or a smaller image."
            )
        known = self.keys[: self.count]
        capacity = 1 << (self.count + more - 1).bit_length()
        self.keys = np.empty((capacity, len(self.words)), np.int64)
        self.slots = np.zeros(_SLOTS_PER_VERTEX * capacity, np.int32)
        _insert_all(self.slots, self.keys, 1, known, np.empty(len(known), np.int32), self.words)

    def absorb(self, other: "VertexTable") -> np.ndarray:
        """Add the other table's vertices, and return their numbers here."""
        self.reserve(other.count)
        numbers = np.zeros(other.count, np.int32)
        self.count = _insert_all(self.slots, self.keys, self.count, other.keys[: other.count], numbers, self.words)
        return numbers

    def neighbours(self, axis_steps: np.ndarray) -> np.ndarray:
        """(axes, vertices, 2): each vertex's neighbour ahead and behind along each lattice axis."""
        found = np.zeros((len(axis_steps), self.count, 2), np.int32)

        def link(axes: range) -> None:
            for axis in axes:
                _link(self.slots, self.keys, axis_steps[axis], found[axis], self.words)

        in_parallel(link, split(len(axis_steps), 8 * self.count))
        return found


@inlined
def _home_slot(slots: np.ndarray, key: Any) -> Any:
    return np.uint64((hash_bits(key) * len(slots)) >> 32)


@inlined
def expect(slots: np.ndarray, key: Any) -> None:
    """A large table misses the cache on most look-ups. Announcing them lets the misses overlap."""
    prefetch(slots, _home_slot(slots, key))


@inlined
def _find_slot(slots: np.ndarray, keys: np.ndarray, key: Any, words: Lanes) -> Any:
    """The slot that holds `key`, or the empty one where it belongs."""
    slot = _home_slot(slots, key)
    while slots[slot] != 0 and not all_equal(load(keys, slots[slot] * len(words), words), key):
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@inlined
def insert(slots: np.ndarray, keys: np.ndarray, count: int, key: Any, words: Lanes) -> tuple[int, int]:
    """The key's vertex, new if need be, and the new count of vertices."""
    slot = _find_slot(slots, keys, key, words)
    if slots[slot] == 0:
        slots[slot] = count
        store(keys, count * len(words), key)
        count += 1
    return slots[slot], count


@kernel
def _insert_all(
    slots: np.ndarray, keys: np.ndarray, count: int, new_keys: np.ndarray, numbers: np.ndarray, words: Lanes
) -> int:
    for row in range(1, len(new_keys)):
        expect(slots, load(new_keys, min(row + _LOOK_AHEAD, len(new_keys) - 1) * len(words), words))
        numbers[row], count = insert(slots, keys, count, load(new_keys, row * len(words), words), words)
    return count


@kernel
def _link(slots: np.ndarray, keys: np.ndarray, step: np.ndarray, found: np.ndarray, words: Lanes) -> None:
    for vertex in range(1, len(found)):
        expect(slots, load(keys, min(vertex + _LOOK_AHEAD, len(found) - 1) * len(words), words) + load(step, 0, words))
        key = load(keys, vertex * len(words), words) + load(step, 0, words)
        ahead = slots[_find_slot(slots, keys, key, words)]
        found[vertex, 0] = ahead
        found[ahead, 1] = vertex
    found[0, 1] = 0
