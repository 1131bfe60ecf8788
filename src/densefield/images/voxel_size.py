"""The voxel size that an image states, and one that a user gives for an image that states none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from densefield.images.image import Image, UnorientedHeader, checked_spacing, spacing_in_millimetres, unoriented_affine

# Headers keep single precision, and people round what they read there.
_TOLERANCE = 1e-3


def stated_voxel_size(image: Image) -> tuple[float, ...] | None:
    """Return the size in millimetres that an image states. A TIFF's that has no unit could be in any, so is none."""
    if isinstance(image.header, UnorientedHeader) and not image.unit:
        return None
    return spacing_in_millimetres(image) or image.spacing


def checked_voxel_size(voxel_size: float | Sequence[float] | None) -> tuple[float, ...] | None:
    """Return a command's `voxel_size` as a tuple: one size for every axis, or one for each."""
    if voxel_size is None:
        return None
    sizes = np.atleast_1d(voxel_size)
    has_one_to_three_numbers = sizes.dtype.kind in "uif" and sizes.shape in [(1,), (2,), (3,)]
    if not has_one_to_three_numbers or not np.all(np.isfinite(sizes) & (sizes > 0)):
        raise ValueError(
            f"voxel_size is {voxel_size!r}; expected sizes above zero, in millimetres: one for each axis, slowest "
            "first, or one for all."
        )
    return tuple(sizes.astype(float).tolist())


def with_option_voxel_size(image: Image, voxel_size: tuple[float, ...] | None) -> Image:
    """Apply a command's `--voxel-size`, if it has one, to the image of a file."""
    if voxel_size is None:
        return image
    axes = image.data.ndim - 1
    if len(voxel_size) == 1:
        voxel_size *= axes
    if len(voxel_size) != axes:
        raise ValueError(f"--voxel-size has {len(voxel_size)} sizes, but the image is {axes}D. Give {axes}, or one.")
    return with_voxel_size(image, voxel_size, "--voxel-size")


def with_voxel_size(image: Image, voxel_size: Sequence[float], option: str) -> Image:
    """Give a voxel size in millimetres to an image that states none. One that states another is refused.

    Args:
        option: What the user calls the size.
    """
    sizes = checked_spacing(voxel_size, image.data.shape)
    stated = stated_voxel_size(image)
    if stated is not None:
        if not np.allclose(stated, sizes, rtol=_TOLERANCE, atol=0):
            raise ValueError(
                f"{option} is {sizes}, but the image states a voxel size of {stated} mm. Leave {option} out "
                "or, if the image is wrong, correct its header or pass its voxels as an array."
            )
        return image
    if not isinstance(image.header, UnorientedHeader):
        return replace(image, spacing=sizes, unit="mm")
    # A TIFF's resolution tags would contradict the new size in a file that is written from the result.
    header = replace(image.header, tiff_resolution=None)
    return replace(image, spacing=sizes, unit="mm", affine=unoriented_affine(len(sizes), sizes), header=header)
