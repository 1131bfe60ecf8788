"""Cut an image that is being written into pieces that fit in memory, in the order of its file."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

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
    """`scratch` is where the file is built, if not beside its path. `advance` counts the spatial voxels written."""

    scratch: Path | None = None
    advance: Callable[[int], None] = ignore_progress


def stored_shape(grid: Image, layout: str) -> tuple[int, ...]:
    return to_stored_order(grid.data, layout).shape


def voxels_in_a_piece(grid: Image) -> int:
    return max(PIECE_BYTES // (len(grid.data) * grid.data.itemsize), 1)


def cubic_chunks(grid: Image, layout: str, side: int) -> tuple[int, ...]:
    """Of one channel each. They are smaller than `side` if a piece could not hold one for every channel."""
    while math.prod(min(size, side) for size in grid.data.shape[1:]) > voxels_in_a_piece(grid):
        side //= 2
    sizes = zip(layout, stored_shape(grid, layout), strict=True)
    return tuple(min(size, side) if letter in "ZYX" else 1 for letter, size in sizes)


def stored_pieces(
    image: LazyImage, layout: str, chunk: tuple[int, ...], job: Job
) -> Iterator[tuple[Window, np.ndarray]]:
    """Boxes of whole chunks and all channels in the stored array, each with its values."""
    shape = stored_shape(image.grid, layout)
    for box in split(whole(shape), _piece_shape(shape, layout, chunk, voxels_in_a_piece(image.grid))):
        window = tuple(box[layout.index(letter)] for letter in spatial_axes(layout))
        yield box, to_stored_order(image.voxels.read(window), layout)
        job.advance(math.prod(sizes_of(window)))


def deflated_chunks(
    box: Window, values: np.ndarray, chunk: tuple[int, ...], dtype: np.dtype, *, padded: bool
) -> list[tuple[Window, bytes]]:
    """Each chunk of a piece as a zlib stream, made by libdeflate at several times the speed of zlib itself."""

    def deflate(part: Window) -> bytes:
        own = values[within(part, box)]
        if padded and own.shape != chunk:
            own = np.pad(own, [(0, side - size) for side, size in zip(chunk, own.shape, strict=True)])
        content: Any = np.ascontiguousarray(own, dtype)
        return bytes(imagecodecs.deflate_encode(content, level=_DEFLATE_LEVEL))

    parts = split(box, chunk)
    # An interruption inside the pool's own locks can leave it waiting for ever.
    with signals_deferred(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(zip(parts, threads.map(deflate, parts), strict=True))


def _piece_shape(shape: tuple[int, ...], layout: str, chunk: tuple[int, ...], voxels: int) -> list[int]:
    """As near to a cube as the chunks allow, since that touches the fewest tiles of the source."""
    sides = {axis: min(chunk[axis], shape[axis]) for axis, letter in enumerate(layout) if letter in "ZYX"}
    while short := [axis for axis in reversed(sides) if sides[axis] < shape[axis]]:
        axis = min(short, key=sides.__getitem__)
        longer = sides | {axis: min(2 * sides[axis], shape[axis])}
        if math.prod(longer.values()) > voxels:
            break
        sides = longer
    return [sides.get(axis, size) for axis, size in enumerate(shape)]
