"""Tell which floating-point labels are whole numbers but for rounding, and which are fractions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MOST_SCALED_LABELS = 32
# Labels saved as bytes with a scale factor come back as 0.996 or 1.004.
_ROUNDING = 0.01
# Below a 255th, so that labels which were divided by 255 do not all become 0.
_ROUNDING_AT_ZERO, _NOISE = 1e-3, 1e-6


class Survey(NamedTuple):
    """What a label map as a whole says of its nearly whole values. `solid` is empty if it has many values."""

    largest: float
    solid: set[int]


def fractions_among(distinct: np.ndarray, survey: Callable[[], Survey]) -> np.ndarray:
    """`survey` is called only for values that could be either, such as 254/255."""
    nearest = np.rint(distinct)
    offsets = np.abs(distinct - nearest)
    is_fraction = offsets > _ROUNDING
    if (~is_fraction & (offsets > np.where(nearest, _ROUNDING_AT_ZERO, _NOISE))).any():
        largest, solid_set = survey()
        is_fraction |= (nearest == 0) & (offsets > np.clip(_ROUNDING_AT_ZERO * largest, _NOISE, _ROUNDING))
        # Rounding must not merge two regions, such as 254/255 and 1.
        solid = np.array(list(solid_set), distinct.dtype)
        wholes, counts = np.unique(np.rint(solid), return_counts=True)
        is_fraction |= np.isin(distinct, solid) & np.isin(nearest, wholes[counts > 1]) & (offsets > _ROUNDING_AT_ZERO)
    return distinct[is_fraction]
