"""Cut an image that is being written into pieces that fit in memory, in the order of its file.

A chunk is what the format stores and compresses as one. A piece is a box of whole chunks that is read at once.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from densefield.cgroups import core_count
from densefield.images.axes import spatial_axes, to_stored_order
from densefield.images.formats.signals import signals_deferred
from densefield.images.image import Image
from densefield.images.lazy import LazyImage, Window, whole
from densefield.images.windows import sizes_of, split, within

# A few times this is in memory at once: the piece, the one before it, and their encoded copies.
PIECE_BYTES = 2**25
# On label maps, twice as fast as the usual 6, for files that are about half as large again.
_DEFLATE_LEVEL = 1
_MOST_THREADS = 4


def ignore_progress(voxels: int) -> None:
    pass


@dataclass(frozen=True)
class Job:
    """Where a writer works, and how it reports its progress.

    Attributes:
        scratch: The folder in which the file is built, if not beside its path.
        advance: Is called with the number of spatial voxels that were written since its last call.
    """

    scratch: Path | None = None
    advance: Callable[[int], None] = ignore_progress


def stored_pieces(
    image: LazyImage, layout: str, chunk: tuple[int, ...], job: Job
) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield each piece as its box in the stored array, which spans all channels, and its values."""
    shape = stored_shape(image.grid, layout)
    piece_shape = _piece_shape(shape, layout, chunk, voxels_in_a_piece(image.grid))
    for box in split(whole(shape), piece_shape):
        window = tuple(box[layout.index(letter)] for letter in spatial_axes(layout))
        yield box, to_stored_order(image.voxels.read(window), layout)
        job.advance(math.prod(sizes_of(window)))


def stored_shape(grid: Image, layout: str) -> tuple[int, ...]:
    return to_stored_order(grid.data, layout).shape


def voxels_in_a_piece(grid: Image) -> int:
    bytes_per_voxel = len(grid.data) * grid.data.itemsize
    return max(PIECE_BYTES // bytes_per_voxel, 1)


def cubic_chunks(grid: Image, layout: str, side: int) -> tuple[int, ...]:
    """Return the shape of a chunk of one channel. `side` is halved until a piece can hold a chunk of every channel."""
    while math.prod(min(size, side) for size in grid.data.shape[1:]) > voxels_in_a_piece(grid):
        side //= 2
    chunk = [1] * len(layout)
    for axis, size in enumerate(stored_shape(grid, layout)):
        if layout[axis] in "ZYX":
            chunk[axis] = min(size, side)
    return tuple(chunk)


def deflated_chunks(
    box: Window, values: np.ndarray, chunk: tuple[int, ...], dtype: np.dtype, *, padded: bool
) -> list[tuple[Window, bytes]]:
    """Compress each chunk of a piece to a zlib stream. With `padded`, chunks at the edge are filled up with zeros."""

    def deflate(chunk_box: Window) -> bytes:
        chunk_values = values[within(chunk_box, box)]
        if padded and chunk_values.shape != chunk:
            padding = [(0, side - size) for side, size in zip(chunk, chunk_values.shape, strict=True)]
            chunk_values = np.pad(chunk_values, padding)
        content: Any = np.ascontiguousarray(chunk_values, dtype)
        # This is libdeflate, at several times the speed of zlib itself.
        return bytes(imagecodecs.deflate_encode(content, level=_DEFLATE_LEVEL))

    chunk_boxes = split(box, chunk)
    threads = min(core_count(), _MOST_THREADS)
    # An interruption inside the pool's own locks can leave it waiting for ever.
    with signals_deferred(), ThreadPoolExecutor(threads) as pool:
        return list(zip(chunk_boxes, pool.map(deflate, chunk_boxes), strict=True))


def _piece_shape(shape: tuple[int, ...], layout: str, chunk: tuple[int, ...], voxels: int) -> list[int]:
    """Double a chunk's shortest side while it fits in `voxels`. A cube touches the fewest tiles of the source."""
    sides = {axis: min(chunk[axis], shape[axis]) for axis, letter in enumerate(layout) if letter in "ZYX"}
    while True:
        can_grow = [axis for axis in reversed(sides) if sides[axis] < shape[axis]]
        if not can_grow:
            break
        shortest = min(can_grow, key=lambda axis: sides[axis])
        doubled = sides | {shortest: min(2 * sides[shortest], shape[shortest])}
        if math.prod(doubled.values()) > voxels:
            break
        sides = doubled
    return [sides.get(axis, size) for axis, size in enumerate(shape)]
