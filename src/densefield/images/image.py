"""Voxels together with their place in the world."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from densefield.images.units import millimetres

RGB = ("red", "green", "blue")
GREY = ("grey",)

Colour = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Image:
    """A 2D or 3D image with any number of channels.

    Attributes:
        data: `(C, *S)`, where `S` is slowest-first: `(z, y, x)` or `(y, x)`.
        spacing: the size of a voxel along each axis of `S`, or None if unknown.
        unit: the unit of `spacing` and `affine`, or None if the file states none.
        affine: `(4, len(S) + 1)`; maps a homogeneous index in `S` to RAS+ world coordinates.
        header: the source file's own description of its grid. Only that format's writer reads it.
        channel_names: as read: `RGB` for colour, `GREY` for a grey photo, and otherwise empty.
        label_names: the name of each value of a label map, where its file gives one.
        palette: likewise, the colour in which each value is shown, from 0 to 255.
    """

    data: np.ndarray = field(repr=False)
    spacing: tuple[float, ...] | None
    unit: str | None
    affine: np.ndarray
    header: object = field(default=None, repr=False)
    channel_names: tuple[str, ...] = ()
    label_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    palette: Mapping[int, Colour] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        axes = self.data.ndim - 1
        if axes not in (2, 3) or self.affine.shape != (4, axes + 1):
            raise ValueError(
                f"data of shape {self.data.shape} does not go with an affine of shape {self.affine.shape}. "
                "Expected (C, z, y, x) with (4, 4), or (C, y, x) with (4, 3); "
                "data[None] adds a channel axis."
            )
        if self.spacing is not None and len(self.spacing) != axes:
            raise ValueError(f"spacing is {self.spacing}, but a {axes}D image needs one number per axis.")

    @staticmethod
    def from_array(array: ArrayLike, spacing: Sequence[float] | None = None) -> "Image":
        """An image of a `(C, z, y, x)` or `(C, y, x)` array, with a voxel size in millimetres if it is known.

        >>> Image.from_array(np.zeros((1, 4, 8, 8)), spacing=(3, 1, 1)).spacing
        (3.0, 1.0, 1.0)
        """
        data = np.asarray(array)
        if data.dtype.kind not in "buif":
            raise ValueError(f"the array has dtype {data.dtype}; expected integers or floating-point numbers.")
        if data.ndim not in (3, 4) or data.size == 0:
            raise ValueError(
                f"the array has shape {data.shape}; expected (channels, z, y, x) or (channels, y, x), with no batch "
                "axis and no empty axis. array[None] adds a channel axis."
            )
        if spacing is None:
            return unoriented_image(data, UnorientedHeader())
        return unoriented_image(data, UnorientedHeader(), spacing=_checked_spacing(spacing, data.shape), unit="mm")

    def picture(self, index: int) -> "Image":
        """One slice of a volume as a 2D image, in the plane of the first."""
        return replace(
            self, data=self.data[:, index], spacing=self.spacing and self.spacing[1:], affine=self.affine[:, 1:]
        )

    def on_grid_of(self, other: "Image") -> "Image":
        """These voxels and what they mean, with the geometry and header of `other`."""
        return replace(self, spacing=other.spacing, unit=other.unit, affine=other.affine, header=other.header)


def _checked_spacing(spacing: Sequence[float], shape: tuple[int, ...]) -> tuple[float, ...]:
    sizes = np.asarray(spacing)
    axes = len(shape) - 1
    is_one_for_each_axis = sizes.dtype.kind in "uif" and sizes.shape == (axes,)
    if not is_one_for_each_axis or not np.all(np.isfinite(sizes) & (sizes > 0)):
        raise ValueError(
            f"the voxel size is {spacing!r}, but an array of shape {shape} is {axes}D, with its channels first. "
            f"Expected {axes} sizes above zero, in millimetres, slowest axis first."
        )
    return tuple(sizes.astype(float).tolist())


def placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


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
