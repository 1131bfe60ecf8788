"""Write an image that need not fit in memory."""

import math
from collections.abc import Callable
from pathlib import Path

from densefield.images import names
from densefield.images.atomic import check_folder, check_not_folder
from densefield.images.files import PIECEWISE_WRITERS, check_writable, write_image
from densefield.images.formats.arrays import check_npy
from densefield.images.formats.mrc import check_mrc_channels
from densefield.images.formats.ome_zarr import check_zarr
from densefield.images.formats.photo import check_png_grid
from densefield.images.formats.pieces import Job, ignore_progress
from densefield.images.guards import check_size
from densefield.images.image import Image
from densefield.images.lazy import LazyImage


def write_lazy(
    path: Path, image: LazyImage, *, scratch: Path, advance: Callable[[int], None] = ignore_progress
) -> None:
    """Write what `write_image` would: Zarr, HDF5, TIFF and .npy piece by piece, and other formats whole.

    Args:
        scratch: A folder on the file system of `path`, in which the pieces are put together.
        advance: Is given the number of spatial voxels that were written since its last call.
    """
    check_lazy_output(path, image.grid)
    if write := PIECEWISE_WRITERS.get(names.suffix_of(path)):
        write(path, image, Job(scratch, advance))
    else:
        write_image(path, image.read())
        advance(math.prod(image.grid.data.shape[1:]))


def check_lazy_output(path: Path, grid: Image) -> None:
    """Refuse what `write_lazy` would, as far as that can be told without the voxels."""
    suffix = names.suffix_of(path)
    check_writable(path, grid)
    check_folder(path)
    if suffix in names.ZARR:
        check_zarr(path)
    else:
        check_not_folder(path)
    if suffix in names.NUMPY:
        check_npy(path, grid)
    elif suffix in names.PHOTOS:
        check_png_grid(path, grid)
    elif suffix in names.MRC:
        check_mrc_channels(path, grid)
    if suffix not in PIECEWISE_WRITERS:
        _check_fits(path, grid)


def _check_fits(path: Path, grid: Image) -> None:
    try:
        check_size(grid.data.shape, path, itemsize=grid.data.itemsize)
    except ValueError as error:
        raise ValueError(
            f"cannot write {path}: this format must be written whole, and {grid.data.size:,} voxels "
            f"({grid.data.nbytes / 1e9:,.1f} GB) are too many for that. Give --format zarr, or write HDF5 or TIFF."
        ) from error
