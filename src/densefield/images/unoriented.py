"""The geometry of TIFFs, photos and arrays, which may state a voxel size but no anatomical directions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image
from densefield.images.lazy import placeholder
from densefield.images.units import millimetres


class Resolution(NamedTuple):
    """Pixels and the length that they cover, along x and y, and the code of that length's unit."""

    x: tuple[int, int]
    y: tuple[int, int]
    unit: int


@dataclass(frozen=True)
class UnorientedHeader:
    """The header of an image whose affine is our convention and not the file's statement.

    Attributes:
        turned: whether an EXIF orientation was applied on reading.
        tiff_orientation: a TIFF's Orientation tag, which is not applied but passed on to outputs.
        tiff_order: the stored order of a TIFF's spatial axes, if that is not ours.
        tiff_resolution: a TIFF's resolution tags, which outputs keep because ITK reads nothing else.
        layout: how an HDF5, Zarr or .npy file stores its axes, in the letters of `axes.py`.
    """

    turned: bool = False
    tiff_orientation: int = 1
    tiff_order: str = ""
    tiff_resolution: Resolution | None = None
    layout: str = ""


def unoriented_image(
    data: np.ndarray,
    header: UnorientedHeader,
    *,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    channel_names: tuple[str, ...] = (),
) -> Image:
    # A copy of a read-only or reversed view: torch warns of the one and refuses the other.
    data = np.require(data, data.dtype.newbyteorder("="), ["C", "W"])
    grid = unoriented_grid(data.shape, data.dtype, header, spacing=spacing, unit=unit, channel_names=channel_names)
    return replace(grid, data=data.copy() if min(data.strides) < 0 else data)


def unoriented_grid(
    shape: tuple[int, ...],
    dtype: np.dtype,
    header: UnorientedHeader,
    *,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    channel_names: tuple[str, ...] = (),
) -> Image:
    """Let x, y and z run along the world's axes from its origin, so that `canonical` changes nothing."""
    axes = len(shape) - 1
    affine = np.zeros((4, axes + 1))
    affine[:axes, :axes] = np.diag(spacing or (1.0,) * axes)[::-1]
    affine[3, axes] = 1
    return Image(placeholder(shape, dtype), spacing, unit, affine, header, channel_names)


def spacing_in_millimetres(image: Image) -> tuple[float, ...] | None:
    """For formats with a fixed unit. Scans that state none are in millimetres in practice; others could be in any."""
    is_scan = image.header is not None and not isinstance(image.header, UnorientedHeader)
    scale = millimetres(image.unit or ("mm" if is_scan else ""))
    return tuple(step * scale for step in image.spacing) if image.spacing and scale else None


def unoriented_header(image: Image) -> UnorientedHeader:
    """The image's own or, if it is placed in the world, one that states nothing."""
    return image.header if isinstance(image.header, UnorientedHeader) else UnorientedHeader()
