"""Write TIFFs that state their axes and spacing, and nothing else about their source.

The image is compressed piece by piece into segments, which are strips or tiles, so that it need not fit in memory.
"""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import tifffile

from densefield.images.atomic import atomic_write
from densefield.images.axes import to_stored_order
from densefield.images.embedded import KEY, text_to_embed
from densefield.images.formats.pieces import Job, deflated_chunks, stored_pieces, stored_shape, voxels_in_a_piece
from densefield.images.formats.tiff.series import SOFTWARE
from densefield.images.formats.tiff.spacing import TiffCalibration, imagej_calibration, ome_calibration
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.image import Image, unoriented_header
from densefield.images.lazy import LazyImage, Voxels, Window
from densefield.images.windows import tile_counts

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_ORIENTATION_TAG = 274
# Below the 4 GiB of a classic TIFF, with room for the tags and for data that compression enlarges.
_BIGTIFF_BYTES = 2**32 - 2**26

_STRIP_BYTES = 2**18
_TILE_SIDE = 512
_MIN_ROWS = 16  # a tile's sides must also be multiples of this
# ImageJ reads no tiles, so they are kept for pages that it could not open anyway.
_MAX_PIXELS_IN_STRIPS = 2**31
_SPOOLED_IN_MEMORY = 2**24


def write_tiff(path: Path, image: LazyImage, job: Job) -> None:
    """Write ImageJ's format or, for what it cannot hold, the same fields in tifffile's JSON description."""
    grid = image.grid
    source_order = unoriented_header(grid).tiff_order
    keeps_source_order = len(source_order) == grid.data.ndim - 1
    if keeps_source_order:
        axes = _stored_axes(grid, source_order)
    else:
        axes = _stored_axes(grid)
    dtype = portable_type(grid.data.dtype)
    imagej = not keeps_source_order and _imagej_can_hold(grid, axes, dtype)
    _write(path, image, job, axes, dtype, imagej_calibration(grid), imagej=imagej, ome=False)


def write_ome_tiff(path: Path, image: LazyImage, job: Job) -> None:
    dtype = portable_type(image.grid.data.dtype)
    if dtype.kind in "iu" and dtype.itemsize > 4:
        dtype = np.dtype(f"<{dtype.kind}4")
        image = replace(image, voxels=_RangeCheckedVoxels(image.voxels, np.iinfo(dtype), path))
    _write(path, image, job, _stored_axes(image.grid), dtype, ome_calibration(image.grid), imagej=False, ome=True)


def _write(
    path: Path,
    image: LazyImage,
    job: Job,
    axes: str,
    dtype: np.dtype,
    calibration: TiffCalibration,
    *,
    imagej: bool,
    ome: bool,
) -> None:
    grid = image.grid
    shape = _stored_shape(grid, axes)
    options: dict[str, Any] = {
        "shape": shape,
        "dtype": dtype,
        "imagej": imagej,
        "ome": ome,
        "bigtiff": _needs_bigtiff(grid, dtype),
        "compression": "zlib",
        "software": SOFTWARE,
        "metadata": {"axes": axes, **calibration.metadata},
        **calibration.tag_options,
        **_colour_options(grid, axes, dtype),
    }
    text = text_to_embed(grid, with_placement=True)
    if text:
        options["metadata"]["Description" if ome else KEY] = text
    orientation = unoriented_header(grid).tiff_orientation
    if orientation != 1:
        options["extratags"] = [(_ORIENTATION_TAG, "H", 1, orientation, False)]

    with atomic_write(path, job.scratch) as temporary:
        if shape[-1] == 1:  # tifffile may then make pages of other axes, so it must cut the segments itself
            tifffile.imwrite(temporary, to_stored_order(image.read().data.astype(dtype), axes), **options)
            job.advance(math.prod(grid.data.shape[1:]))
        else:
            with closing(_encode_segments(image, axes, dtype, temporary.parent, job)) as segments:
                tifffile.imwrite(temporary, segments, **options, **_segment_options(grid, axes))


def _stored_axes(image: Image, spatial_order: str = "") -> str:
    """Return ImageJ's order of axes, or that with the spatial ones in `spatial_order`."""
    spatial_count = image.data.ndim - 1
    axes = spatial_order or "ZYX"[-spatial_count:]
    if is_colour(image, ("uint8", "uint16")):
        return axes + "S"
    if len(image.data) > 1:
        return axes[:-2] + "C" + axes[-2:]
    return axes


def _stored_shape(image: Image, axes: str) -> tuple[int, ...]:
    return stored_shape(image, axes.replace("S", "C"))


def _imagej_can_hold(image: Image, axes: str, dtype: np.dtype) -> bool:
    types = ("uint8",) if "S" in axes else _IMAGEJ_TYPES
    # In ImageJ's format, tifffile mistakes a width of 1 for an axis of samples.
    return dtype.name in types and not _needs_bigtiff(image, dtype) and _stored_shape(image, axes)[-1] > 1


def _needs_bigtiff(image: Image, dtype: np.dtype) -> bool:
    return image.data.size * dtype.itemsize >= _BIGTIFF_BYTES


def _colour_options(image: Image, axes: str, dtype: np.dtype) -> dict[str, Any]:
    if "S" in axes:
        return {"photometric": "rgb"}
    if not image.palette or len(image.data) > 1 or dtype != np.uint8:
        return {"photometric": "minisblack"}
    colours = [image.palette.get(value, (0, 0, 0)) for value in range(256)]
    # A TIFF's palette has 16 bits, and 257 × 255 is the largest such value.
    return {"photometric": "palette", "colormap": np.array(colours, np.uint16).T * 257}


@dataclass(frozen=True)
class _RangeCheckedVoxels:
    """Voxels that are refused, as they are read, if OME-TIFF's narrower integers cannot hold them."""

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


def _segment_options(grid: Image, axes: str) -> dict[str, Any]:
    """Choose strips or tiles, and return tifffile's option for their size."""
    rows, columns = _stored_shape(grid, axes)[_page_axes(axes)]
    rows_in_a_piece = voxels_in_a_piece(grid) // columns
    if rows * columns < _MAX_PIXELS_IN_STRIPS and rows_in_a_piece >= min(rows, _MIN_ROWS):
        row_bytes = columns * grid.data.itemsize
        if "S" in axes:
            row_bytes *= len(grid.data)
        strip_rows = min(_STRIP_BYTES // row_bytes, rows_in_a_piece, rows)
        return {"rowsperstrip": max(strip_rows, 1)}
    side = math.isqrt(voxels_in_a_piece(grid)) // _MIN_ROWS * _MIN_ROWS
    side = min(max(side, _MIN_ROWS), _TILE_SIDE)
    return {"tile": (side, side)}


def _encode_segments(
    image: LazyImage, axes: str, dtype: np.dtype, folder: Path, job: Job
) -> Generator[bytes, None, None]:
    """Yield the compressed segments in the order in which a TIFF holds them.

    That order is page by page, but a piece spans several slices and all channels. So the segments of a slab, which is
    all the pieces that span the same slices, wait in a temporary file in `folder` until the slab is complete.
    """
    shape = _stored_shape(image.grid, axes)
    page_axes = _page_axes(axes)
    options = _segment_options(image.grid, axes)
    is_tiled = "tile" in options
    if is_tiled:
        sides = options["tile"]
    else:
        _, columns = shape[page_axes]
        sides = (options["rowsperstrip"], columns)
    segment_shape = (1,) * page_axes.start + sides + shape[page_axes.stop :]
    segment_counts = tile_counts(shape, segment_shape)

    def slab_of(piece: tuple[Window, np.ndarray]) -> slice:
        """Return the range of segments, along the first stored axis, of the piece's slab. A 2D image is one slab."""
        box, _ = piece
        if image.grid.data.ndim == 4:
            return box[0]
        return slice(0, segment_counts[0])

    pieces = stored_pieces(image, axes.replace("S", "C"), segment_shape, job)
    for slab, slab_pieces in groupby(pieces, slab_of):
        # For each segment, its offset and length in the spool.
        extents = np.empty((slab.stop - slab.start, *segment_counts[1:], 2), np.int64)
        with SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=str(folder)) as spool:
            for box, values in slab_pieces:
                for part, content in deflated_chunks(box, values, segment_shape, dtype, padded=is_tiled):
                    cell = [side.start // size for side, size in zip(part, segment_shape, strict=True)]
                    cell[0] -= slab.start
                    extents[tuple(cell)] = (spool.tell(), len(content))
                    spool.write(content)
            for offset, length in extents.reshape(-1, 2):
                spool.seek(offset)
                yield spool.read(length)


def _page_axes(axes: str) -> slice:
    """Return where a page's rows and columns are among the stored axes."""
    stop = len(axes.removesuffix("S"))
    return slice(stop - 2, stop)
