"""Write TIFFs that state their axes and spacing, and nothing else about their source."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import tifffile

from densefield.images.atomic import atomic_write
from densefield.images.axes import to_stored_order
from densefield.images.formats.pieces import Job, deflated_chunks, stored_pieces, stored_shape, voxels_in_a_piece
from densefield.images.formats.tiff.series import SOFTWARE
from densefield.images.formats.tiff.spacing import imagej_calibration, ome_calibration
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.image import Image, unoriented_header
from densefield.images.lazy import LazyImage, Voxels, Window
from densefield.images.windows import tile_counts

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_ORIENTATION_TAG = 274
# Below the 4 GiB of a classic TIFF, with room for the tags and for data that compression enlarges.
_BIGTIFF_BYTES = 2**32 - 2**26


def write_tiff(path: Path, image: LazyImage, job: Job) -> None:
    """Write ImageJ's format or, for what it cannot hold, the same fields in tifffile's JSON description."""
    grid = image.grid
    order = unoriented_header(grid).tiff_order
    order = order if len(order) == grid.data.ndim - 1 else ""
    axes, dtype = _stored_axes(grid, order), portable_type(grid.data.dtype)
    fields, options = imagej_calibration(grid)
    types = ("uint8",) if "S" in axes else _IMAGEJ_TYPES
    # In ImageJ's format, tifffile mistakes a width of 1 for an axis of samples.
    imagej = dtype.name in types and not _is_big(grid, dtype) and _stored_shape(grid, axes)[-1] > 1 and not order
    _write(path, image, job, dtype, {"axes": axes, **fields}, imagej=imagej, ome=False, **options)


def write_ome_tiff(path: Path, image: LazyImage, job: Job) -> None:
    dtype = portable_type(image.grid.data.dtype)
    if dtype.kind in "iu" and dtype.itemsize > 4:
        dtype = np.dtype(f"<{dtype.kind}4")
        image = replace(image, voxels=_WithinLimits(image.voxels, np.iinfo(dtype), path))
    fields, options = ome_calibration(image.grid)
    _write(path, image, job, dtype, {"axes": _stored_axes(image.grid), **fields}, ome=True, **options)


@dataclass(frozen=True)
class _WithinLimits:
    voxels: Voxels
    limits: np.iinfo
    path: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape

    @property
    def block(self) -> tuple[int, ...]:
        return self.voxels.block

    def read(self, window: Window) -> np.ndarray:
        data = self.voxels.read(window)
        if data.min() < self.limits.min or data.max() > self.limits.max:
            raise ValueError(
                f"cannot write {self.path}: it has values from {data.min()} to {data.max()}, "
                "but OME-TIFF holds integers of at most 32 bits. Write a plain .tif file instead."
            )
        return data


def _stored_axes(image: Image, order: str = "") -> str:
    """ImageJ's order of axes, or that with the spatial ones in `order`."""
    axes = order or "ZYX"[4 - image.data.ndim :]
    if is_colour(image, ("uint8", "uint16")):
        return axes + "S"
    return axes[:-2] + "C" + axes[-2:] if len(image.data) > 1 else axes


def _stored_shape(image: Image, axes: str) -> tuple[int, ...]:
    return stored_shape(image, axes.replace("S", "C"))


def _is_big(image: Image, dtype: np.dtype) -> bool:
    return image.data.size * dtype.itemsize >= _BIGTIFF_BYTES


def _colour_map(image: Image, dtype: np.dtype) -> np.ndarray | None:
    if not image.palette or len(image.data) > 1 or dtype != np.uint8:
        return None
    colours = [image.palette.get(value, (0, 0, 0)) for value in range(256)]
    return np.array(colours, np.uint16).T * 257


def _write(path: Path, image: LazyImage, job: Job, dtype: np.dtype, metadata: dict[str, Any], **options: Any) -> None:
    grid, axes = image.grid, metadata["axes"]
    orientation = unoriented_header(grid).tiff_orientation
    shape, colours = _stored_shape(grid, axes), _colour_map(grid, dtype)
    with atomic_write(path, job.scratch) as temporary:
        write: Callable[..., object] = partial(
            tifffile.imwrite,
            temporary,
            shape=shape,
            dtype=dtype,
            photometric="rgb" if "S" in axes else "minisblack" if colours is None else "palette",
            colormap=colours,
            software=SOFTWARE,
            metadata=metadata,
            compression="zlib",
            bigtiff=_is_big(grid, dtype),
            extratags=[(_ORIENTATION_TAG, "H", 1, orientation, False)] if orientation != 1 else [],
            **options,
        )
        if shape[-1] == 1:  # tifffile may then make pages of other axes
            write(to_stored_order(image.read().data.astype(dtype), axes))
            job.advance(math.prod(grid.data.shape[1:]))
        else:
            with closing(encoded_segments(image, axes, dtype, temporary.parent, job)) as segments:
                write(segments, **segment_options(grid, axes))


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
