"""The geometry of TIFFs and photos, which may state a pixel size but never a place in the world."""

from dataclasses import dataclass

import numpy as np

from densefield.images.image import Image


@dataclass(frozen=True)
class Unplaced:
    """The header of an image whose affine is our convention and not the file's statement.

    Attributes:
        turned: whether an EXIF orientation was applied on reading.
        tiff_orientation: a TIFF's Orientation tag, which is not applied but passed on to outputs.
    """

    turned: bool = False
    tiff_orientation: int = 1


def unplaced_image(
    data: np.ndarray,
    header: Unplaced,
    *,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    channel_names: tuple[str, ...] = (),
) -> Image:
    """Let x, y and z run along the world's axes from its origin, so that `canonical` changes nothing."""
    axes = data.ndim - 1
    affine = np.zeros((4, axes + 1))
    affine[:axes, :axes] = np.diag(spacing or (1.0,) * axes)[::-1]
    affine[3, axes] = 1
    # A copy of a read-only or reversed view: torch warns of the one and refuses the other.
    data = np.require(data, data.dtype.newbyteorder("="), ["C", "W"])
    return Image(data.copy() if min(data.strides) < 0 else data, spacing, unit, affine, header, channel_names)
