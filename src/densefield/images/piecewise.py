"""Write an image that need not fit in memory."""

import math
from collections.abc import Callable
from pathlib import Path

from densefield.images.atomic import check_folder, check_not_folder
from densefield.images.files import check_writable, format_of, write_image
from densefield.images.formats.pieces import Job, ignore_progress
from densefield.images.guards import check_size
from densefield.images.image import Image
from densefield.images.lazy import LazyImage


def write_lazy(
    path: Path, image: LazyImage, *, scratch: Path, advance: Callable[[int], None] = ignore_progress
) -> None:
    """Write what `write_image` would: piece by piece if the format allows it, and otherwise whole.

    Args:
        scratch: A folder on the file system of `path`, in which the pieces are put together.
        advance: Is called with the number of spatial voxels that were written since its last call.
    """
    check_lazy_output(path, image.grid)
    write_pieces = format_of(path).write_pieces
    if write_pieces:
        write_pieces(path, image, Job(scratch, advance))
    else:
        write_image(path, image.read(), overwrite=True)
        advance(math.prod(image.grid.data.shape[1:]))


def check_lazy_output(path: Path, grid: Image) -> None:
    """Refuse what `write_lazy` would, as far as that can be told without the voxels."""
    check_writable(path, grid)
    check_folder(path)
    file_format = format_of(path)
    if not file_format.is_folder:
        check_not_folder(path)
    if file_format.check_output:
        file_format.check_output(path, grid)
    if not file_format.write_pieces:
        _check_fits_in_memory(path, grid)


def _check_fits_in_memory(path: Path, grid: Image) -> None:
    try:
        check_size(grid.data.shape, path, itemsize=grid.data.itemsize)
    except ValueError as error:
        raise ValueError(
            f"cannot write {path}: this format must be written whole, and {grid.data.size:,} voxels "
            f"({grid.data.nbytes / 1e9:,.1f} GB) are too many for that. Give --format zarr, or write HDF5 or TIFF."
        ) from error
