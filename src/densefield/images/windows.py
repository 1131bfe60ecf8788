"""Arithmetic on windows, which are boxes of voxels."""

import math
from collections.abc import Sequence
from itertools import product

from densefield.images.lazy import Window


def sizes_of(window: Window) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in window)


def split(window: Window, tile: Sequence[int]) -> list[Window]:
    """Cut `window` along a grid of tiles that starts at voxel 0. The parts are ordered with the last axis fastest."""
    cuts_by_axis = []
    for side, size in zip(window, tile, strict=True):
        tile_starts = range(side.start - side.start % size, side.stop, size)
        cuts_by_axis.append([slice(max(start, side.start), min(start + size, side.stop)) for start in tile_starts])
    return list(product(*cuts_by_axis))


def tile_counts(shape: Sequence[int], tile: Sequence[int]) -> list[int]:
    """Return how many tiles cover `shape` along each axis."""
    return [(size + side - 1) // side for size, side in zip(shape, tile, strict=True)]


def grown(window: Window, halo: Sequence[int], shape: Sequence[int]) -> Window:
    """Extend `window` by `halo` on every side, as far as an image of `shape` allows."""
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, size))
        for side, margin, size in zip(window, halo, shape, strict=True)
    )


def within(window: Window, outer: Window) -> Window:
    """Return where `window` lies in an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, outer, strict=True))


def common(first: Window, second: Window) -> Window | None:
    """Return the intersection of two windows, or None if it is empty."""
    overlap = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    if min(sizes_of(overlap)) <= 0:
        return None
    return overlap


def batch_of_blocks(shape: Sequence[int], block: Sequence[int], voxels: int) -> tuple[int, ...]:
    """Return a shape of as many whole blocks as fit in `voxels`, and at least one.

    It grows along the last axis first, which is the order in which files store their blocks.
    """
    sizes = [min(side, size) for side, size in zip(block, shape, strict=True)]
    for axis in reversed(range(len(sizes))):
        repeats = max(voxels // math.prod(sizes), 1)
        sizes[axis] = min(sizes[axis] * repeats, shape[axis])
    return tuple(sizes)
