"""Finds the axes along which a flip would give labels another meaning, as it does to a left and a right kidney."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from densefield.checking.fingerprint import Fingerprint

# As a share of the image. A smaller offset is no side, however steady it is.
_LEAST_OFFSET = 0.02


def axes_without_sides(cases: Sequence[Fingerprint], foreground: Sequence[int], axes: int) -> tuple[int, ...]:
    """Of the last `axes`, those on which no label keeps to one side of another, or of the image's middle."""
    places = [np.full((len(cases), axes), 0.5)]
    for label in foreground:
        centres = np.full((len(cases), axes), np.nan)
        for index, case in enumerate(cases):
            if label in case.structures:
                centres[index] = case.structures[label].centre[-axes:]
        places.append(centres)

    has_sides = np.zeros(axes, bool)
    for first, second in combinations(places, 2):
        offsets = first - second
        offsets = offsets[~np.isnan(offsets[:, 0])]
        if len(offsets):
            has_sides |= np.abs(offsets.mean(0)) > np.maximum(offsets.std(0), _LEAST_OFFSET)
    return tuple(np.flatnonzero(~has_sides).tolist())
