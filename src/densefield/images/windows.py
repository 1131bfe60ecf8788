"""Arithmetic on boxes of voxels."""

import math
from collections.abc import Sequence
from itertools import product

from densefield.images.lazy import Window


def sizes_of(window: Window) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in window)


def split(window: Window, tile: Sequence[int]) -> list[Window]:
    """The parts of `window` in each cell of a grid that starts at voxel 0, the last axis fastest."""
    cuts = (
        [slice(max(start, side.start), min(start + size, side.stop)) for start in range(first, side.stop, size)]
        for side, size in zip(window, tile, strict=True)
        for first in [side.start - side.start % size]
    )
    return list(product(*cuts))


def tile_counts(shape: Sequence[int], tile: Sequence[int]) -> list[int]:
    """Along each axis, how many tiles cover `shape`."""
    return [-(-size // side) for size, side in zip(shape, tile, strict=True)]


def grown(window: Window, halo: Sequence[int], shape: Sequence[int]) -> Window:
    """As far as the image's `shape` allows."""
    sides = zip(window, halo, shape, strict=True)
    return tuple(slice(max(side.start - more, 0), min(side.stop + more, size)) for side, more, size in sides)


def within(window: Window, outer: Window) -> Window:
    """Where `window` lies in an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, outer, strict=True))


def common(one: Window, other: Window) -> Window | None:
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return shared if min(sizes_of(shared)) > 0 else None


def batch_of_blocks(shape: Sequence[int], block: Sequence[int], voxels: int) -> tuple[int, ...]:
    """A shape of whole blocks, at least one, with up to `voxels`. It grows along the last axis first, as files do."""
    sizes = [min(side, size) for side, size in zip(block, shape, strict=True)]
    for axis in reversed(range(len(sizes))):
        sizes[axis] = min(sizes[axis] * max(voxels // math.prod(sizes), 1), shape[axis])
    return tuple(sizes)
