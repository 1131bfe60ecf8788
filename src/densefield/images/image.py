"""An image: its voxels, and where they lie in the world.

Scans state their orientation. Photos, TIFFs and bare arrays do not, so they are "unoriented": they get an affine by
convention, and an `UnorientedHeader` that says so.
"""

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
    """A 2D or 3D image with any number of channels, and its geometry.

    Get one from `read_image` or `Image.from_array`, and save it with `write_image`. Its fields cannot be set. To put
    other voxels on the same grid, use `dataclasses.replace`:

    >>> from dataclasses import replace
    >>> scan = Image.from_array(np.ones((1, 4, 8, 8)), spacing=(3, 1, 1))
    >>> mask = replace(scan, data=scan.data > 0)
    >>> mask.data.shape, mask.spacing, mask.unit
    ((1, 4, 8, 8), (3.0, 1.0, 1.0), 'mm')

    Attributes:
        data: The voxels, of shape `(C, *S)`. The spatial shape `S` is `(z, y, x)` or `(y, x)`.
        spacing: The size of a voxel along each axis of `S`, in `unit`, or None if it is unknown.
        unit: The unit of `spacing` and `affine`: "mm", to which other lengths are converted, or None if the file states
            none. A scan that is placed in the world then counts as being in millimetres.
        affine: A `(4, len(S) + 1)` matrix that maps a homogeneous index in `S` to RAS+ world coordinates. For a file
            that states no directions, it is the spacing alone, or steps of 1.
        header: The source file's own description of its grid, from which that format's writer restores it.
        channel_names: `("red", "green", "blue")` for colour, `("grey",)` for a grey photo, and otherwise empty.
        label_names: The name of each value of a label map, where its file gives one.
        palette: The colour of each value of a label map, as three levels from 0 to 255, where its file gives one.
        label_values: The label that each channel of a probability map stands for, where that is known. A lone
            channel may have two: it is then the probability of the second.
        modality: The kind of scan, in DICOM's letters such as "CT" or "MR", where its file states it.
    """

    data: np.ndarray = field(repr=False)
    spacing: tuple[float, ...] | None
    unit: str | None
    affine: np.ndarray
    header: object = field(default=None, repr=False)
    channel_names: tuple[str, ...] = ()
    label_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    palette: Mapping[int, Colour] = field(default_factory=dict, repr=False)
    label_values: tuple[int, ...] = field(default=(), repr=False)
    modality: str | None = field(default=None, repr=False)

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
        """Make an image of an array. It shares the array's memory where it can.

        Args:
            array: The voxels, of shape `(C, z, y, x)` or `(C, y, x)`. `array[None]` adds the channel axis.
            spacing: The size of a voxel along each spatial axis, in millimetres, if it is known.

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
        return unoriented_image(data, UnorientedHeader(), spacing=checked_spacing(spacing, data.shape), unit="mm")

    def picture(self, index: int) -> "Image":
        """Return one slice of a volume as a 2D image. Every slice is placed in the plane of the first."""
        spacing = None if self.spacing is None else self.spacing[1:]
        return replace(self, data=self.data[:, index], spacing=spacing, affine=self.affine[:, 1:])

    def on_grid_of(self, other: "Image") -> "Image":
        """Return this image with the spacing, unit, affine and header of `other`. The voxels are not resampled."""
        return replace(self, spacing=other.spacing, unit=other.unit, affine=other.affine, header=other.header)


def checked_spacing(spacing: Sequence[float], shape: tuple[int, ...]) -> tuple[float, ...]:
    sizes = np.asarray(spacing)
    axes = len(shape) - 1
    has_a_number_per_axis = sizes.dtype.kind in "uif" and sizes.shape == (axes,)
    if not has_a_number_per_axis or not np.all(np.isfinite(sizes) & (sizes > 0)):
        raise ValueError(
            f"the voxel size is {spacing!r}, but an array of shape {shape} is {axes}D, with its channels first. "
            f"Expected {axes} sizes above zero, in millimetres, slowest axis first."
        )
    return tuple(sizes.astype(float).tolist())


class Resolution(NamedTuple):
    """A TIFF's resolution tags: `(pixels, length)` along x and along y, and the code of the length's unit."""

    x: tuple[int, int]
    y: tuple[int, int]
    unit: int


@dataclass(frozen=True)
class UnorientedHeader:
    """The header of an image whose file states no orientation, so that its affine is only our convention.

    Attributes:
        turned: Whether an EXIF orientation was applied on reading.
        tiff_orientation: A TIFF's Orientation tag, which is not applied but passed on to outputs.
        tiff_order: The stored order of a TIFF's spatial axes, if that is not ours.
        tiff_resolution: A TIFF's resolution tags, which outputs keep because ITK reads nothing else.
        layout: How an HDF5, Zarr or .npy file stores its axes, in the letters of `axes.py`.
        is_unit_assumed: Whether the spacing is from nnU-Net's side file, which has no unit and counts as millimetres.
    """

    turned: bool = False
    tiff_orientation: int = 1
    tiff_order: str = ""
    tiff_resolution: Resolution | None = None
    layout: str = ""
    is_unit_assumed: bool = False


def unoriented_image(
    data: np.ndarray,
    header: UnorientedHeader,
    *,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    channel_names: tuple[str, ...] = (),
) -> Image:
    """Make an image of `data`, which is `(C, *S)`, with the affine of `unoriented_affine`."""
    # Read-only and reversed views are copied, because torch warns of the first and refuses the second.
    data = np.require(data, data.dtype.newbyteorder("="), ["C", "W"])
    if min(data.strides) < 0:
        data = data.copy()
    return Image(data, spacing, unit, unoriented_affine(data.ndim - 1, spacing), header, channel_names)


def unoriented_grid(
    shape: tuple[int, ...],
    dtype: np.dtype,
    header: UnorientedHeader,
    *,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    channel_names: tuple[str, ...] = (),
) -> Image:
    """Like `unoriented_image`, but with a placeholder for voxels that have not been read."""
    affine = unoriented_affine(len(shape) - 1, spacing)
    return Image(placeholder(shape, dtype), spacing, unit, affine, header, channel_names)


def unoriented_affine(axes: int, spacing: tuple[float, ...] | None = None) -> np.ndarray:
    """Let x, y and z run along the world's axes from its origin, so that `canonical` changes nothing."""
    affine = np.zeros((4, axes + 1))
    affine[:axes, :axes] = np.diag(spacing or (1.0,) * axes)[::-1]
    affine[3, axes] = 1
    return affine


def is_placed(image: Image) -> bool:
    """Tell whether the affine is one that a file stated."""
    return image.header is not None and not isinstance(image.header, UnorientedHeader)


def unoriented_header(image: Image) -> UnorientedHeader:
    """Return the header of an unoriented image, or an empty one for any other image."""
    if isinstance(image.header, UnorientedHeader):
        return image.header
    return UnorientedHeader()


def placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a read-only array of zeros that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def spacing_in_millimetres(image: Image) -> tuple[float, ...] | None:
    """Return the spacing in millimetres, or None if it or its unit is unknown."""
    if image.unit:
        scale = millimetres(image.unit)
    elif is_placed(image):
        scale = 1.0  # scans that state no unit are in millimetres in practice; other images could be in any
    else:
        scale = None
    if not image.spacing or scale is None:
        return None
    return tuple(step * scale for step in image.spacing)
