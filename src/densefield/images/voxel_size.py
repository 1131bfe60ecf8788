"""The voxel size that an image states, and one that a user gives for an image that states none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from densefield.images.image import Image, UnorientedHeader, spacing_in_millimetres

# Headers keep single precision, and people round what they read there.
_TOLERANCE = 1e-3


def stated_voxel_size(image: Image) -> tuple[float, ...] | None:
    """Return the size in millimetres that an image states. A TIFF's that has no unit could be in any, so is none."""
    if isinstance(image.header, UnorientedHeader) and not image.unit:
        return None
    return spacing_in_millimetres(image) or image.spacing


def with_voxel_size(image: Image, voxel_size: Sequence[float], option: str) -> Image:
    """Give a voxel size in millimetres to an image that states none. One that states another is refused.

    Args:
        option: What the user calls the size.
    """
    sized = Image.from_array(image.data[:1], voxel_size)
    assert sized.spacing is not None
    stated = stated_voxel_size(image)
    if stated is not None:
        if not np.allclose(stated, sized.spacing, rtol=_TOLERANCE, atol=0):
            raise ValueError(
                f"{option} is {sized.spacing}, but the image states a voxel size of {stated} mm. Leave {option} out "
                "or, if the image is wrong, correct its header or pass its voxels as an array."
            )
        return image
    if not isinstance(image.header, UnorientedHeader):
        return replace(image, spacing=sized.spacing, unit=sized.unit)
    # A TIFF's resolution tags would contradict the new size in a file that is written from the result.
    return replace(image.on_grid_of(sized), header=replace(image.header, tiff_resolution=None))
