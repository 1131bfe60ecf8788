"""The physical size of a voxel, and a unit in which sizes are easy to read."""

import math
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image, spacing_in_millimetres


class SizeUnit(NamedTuple):
    name: str
    size: float  # in mm³ or mm², or 1 for a count


# By the number of axes, largest first.
_UNITS = {
    3: (SizeUnit("mL", 1e3), SizeUnit("mm³", 1.0), SizeUnit("µm³", 1e-9), SizeUnit("nm³", 1e-18)),
    2: (SizeUnit("mm²", 1.0), SizeUnit("µm²", 1e-6), SizeUnit("nm²", 1e-12)),
}
_COUNTS = {3: SizeUnit("voxels", 1.0), 2: SizeUnit("pixels", 1.0)}
_SMALLEST_NUMBER = 0.1


def voxel_measure(image: Image) -> float | None:
    """A voxel's volume in mm³ or a pixel's area in mm², or None if the image does not state its size in a known unit.

    On a sheared grid, as from a tilted gantry, that is less than the product of the spacings.
    """
    spacing = spacing_in_millimetres(image)
    if spacing is None:
        return None
    steps = image.affine[:3, :-1]
    directions = steps / np.linalg.norm(steps, axis=0)
    return math.prod(spacing) * math.sqrt(np.linalg.det(directions.T @ directions))


def readable_unit(typical: float | None, axes: int) -> SizeUnit:
    """The largest unit in which a `typical` size, in mm³ or mm², is at least 0.1. None means that it is a count."""
    if typical is None:
        return _COUNTS[axes]
    for unit in _UNITS[axes]:
        if typical == 0 or typical >= _SMALLEST_NUMBER * unit.size:
            return unit
    return _UNITS[axes][-1]
