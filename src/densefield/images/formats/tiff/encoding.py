"""Compress an image into strips or tiles, and give them in the order in which a TIFF holds them."""

import math
from collections.abc import Generator
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from densefield.images.formats.pieces import Job, deflated_chunks, stored_pieces, stored_shape, voxels_in_a_piece
from densefield.images.image import Image
from densefield.images.lazy import LazyImage
from densefield.images.windows import tile_counts

_STRIP_BYTES = 2**18
_TILE_SIDE = 512
_FEWEST_ROWS = 16  # also the multiple that a tile's sides must be
# ImageJ reads no tiles, so they are kept for pages that it could not open anyway.
_MOST_PIXELS_IN_STRIPS = 2**31
_SPOOLED_IN_MEMORY = 2**24


def segment_options(grid: Image, axes: str) -> dict[str, Any]:
    """tifffile's option for strips or for tiles."""
    rows, columns = stored_shape(grid, axes.replace("S", "C"))[_page_axes(axes)]
    most_rows = voxels_in_a_piece(grid) // columns
    if rows * columns < _MOST_PIXELS_IN_STRIPS and most_rows >= min(rows, _FEWEST_ROWS):
        row_bytes = columns * grid.data.itemsize * (len(grid.data) if "S" in axes else 1)
        return {"rowsperstrip": max(min(_STRIP_BYTES // row_bytes, most_rows, rows), 1)}
    side = math.isqrt(voxels_in_a_piece(grid)) // _FEWEST_ROWS * _FEWEST_ROWS
    side = min(max(side, _FEWEST_ROWS), _TILE_SIDE)
    return {"tile": (side, side)}


def encoded_segments(
    image: LazyImage, axes: str, dtype: np.dtype, folder: Path, job: Job
) -> Generator[bytes, None, None]:
    """A piece spans several slices and all channels, but pages must come one by one. So they wait in `folder`."""
    layout, options = axes.replace("S", "C"), segment_options(image.grid, axes)
    shape, page = stored_shape(image.grid, layout), _page_axes(axes)
    sides = options.get("tile") or (options["rowsperstrip"], shape[page][1])
    segment = (*(1,) * page.start, *sides, *shape[page.stop :])
    counts = tile_counts(shape, segment)
    is_volume = image.grid.data.ndim == 4
    pieces = stored_pieces(image, layout, segment, job)
    for slab, own in groupby(pieces, lambda piece: piece[0][0] if is_volume else slice(0, counts[0])):
        places = np.empty((slab.stop - slab.start, *counts[1:], 2), np.int64)
        with SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=str(folder)) as spool:
            for box, values in own:
                for part, content in deflated_chunks(box, values, segment, dtype, padded="tile" in options):
                    first, *others = (side.start // size for side, size in zip(part, segment, strict=True))
                    places[first - slab.start, *others] = spool.tell(), len(content)
                    spool.write(content)
            for offset, length in places.reshape(-1, 2):
                spool.seek(offset)
                yield spool.read(length)


def _page_axes(axes: str) -> slice:
    stop = len(axes.removesuffix("S"))
    return slice(stop - 2, stop)
