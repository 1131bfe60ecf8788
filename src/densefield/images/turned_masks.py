"""Notice a label map that is mirrored or transposed, where headers cannot say.

A file with no directions is matched index by index. Beside a scan that has them, or a photo that viewers turn, that
is only a convention. So the label map's boundaries are compared with the other image's edges, as it lies and turned.
That cannot catch scribbles or structures of low contrast, whose boundaries follow no edge either way.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image, UnorientedHeader

_FEWEST_FACES = 100
_MOST_FACES_AN_AXIS = 4096
# A turn must fit this well, and this many times better than no turn. By chance, masks of real scans and photos
# reach about 0.4.
_GOOD_FIT = 0.5
_FIT_RATIO = 4


class _Boundary(NamedTuple):
    """Pairs of neighbouring voxels with different labels.

    Attributes:
        lower: The indices, as (axes, faces), of the voxels with the lower label.
        higher: Those of their neighbours.
        kinds: A number for each face, which is equal for faces between the same two labels.
    """

    lower: np.ndarray
    higher: np.ndarray
    kinds: np.ndarray


def check_not_turned(labels: Image, other: Image) -> None:
    """Refuse a label map that is matched with `other` by index, but plainly fits it only when turned.

    Args:
        other: The image that was labelled, or another label map of it.
    """
    if _directions(labels) == _directions(other) or labels.data.shape[1:] != other.data.shape[1:]:
        return
    boundary = _find_boundary(labels.data[0])
    if len(boundary.kinds) < _FEWEST_FACES:
        return
    fit = _fit(boundary, other.data)
    if fit * _FIT_RATIO > 1:
        return
    best_fit, turn = max((_fit(boundary, turned), name) for name, turned in _turns(other.data))
    if best_fit >= max(_GOOD_FIT, fit * _FIT_RATIO):
        raise ValueError(
            f"the two files seem to differ in orientation: the labels' boundaries follow the other file's edges by "
            f"{fit:.0%} as they lie, but by {best_fit:.0%} with {turn}. Their headers cannot settle it. Save both "
            "in one format, turned alike: as NIfTI with the scan's header or, for a photo, upright and as PNG."
        )


def _directions(image: Image) -> object:
    """Return a value that is equal for images whose headers leave no doubt about how they lie to each other."""
    if isinstance(image.header, UnorientedHeader):
        return image.header.turned, image.header.tiff_orientation
    return "placed"


def _find_boundary(labels: np.ndarray) -> _Boundary:
    first_sides = []
    second_sides = []
    for axis in range(labels.ndim):
        before = (slice(None),) * axis
        differs = labels[*before, :-1] != labels[*before, 1:]
        faces = np.flatnonzero(differs)
        stride = len(faces) // _MOST_FACES_AN_AXIS + 1
        indices = np.array(np.unravel_index(faces[::stride], differs.shape))
        first_sides.append(indices)
        second_sides.append(indices + np.eye(labels.ndim, dtype=int)[:, [axis]])
    first = np.hstack(first_sides)
    second = np.hstack(second_sides)
    is_rising = labels[*first] < labels[*second]
    lower = np.where(is_rising, first, second)
    higher = np.where(is_rising, second, first)
    _, kinds = np.unique([labels[*lower], labels[*higher]], axis=1, return_inverse=True)
    return _Boundary(lower, higher, kinds.ravel())


def _fit(boundary: _Boundary, data: np.ndarray) -> float:
    """Return by what share of the faces a channel steps one way more often than the other, between the same labels.

    A structure is brighter or darker than its surroundings all round, whereas edges that it meets by chance cancel.
    """
    steps = np.sign(data[:, *boundary.higher].astype(np.float64) - data[:, *boundary.lower])
    net_steps = max(np.abs(np.bincount(boundary.kinds, channel)).sum() for channel in steps)
    return float(net_steps / len(boundary.kinds))


def _turns(data: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a description and a view of (C, *S) `data` for each way to flip and swap its axes that keeps its shape."""
    axes = range(1, data.ndim)
    letters = "czyx" if data.ndim == 4 else "cyx"
    for order in permutations(axes):
        swapped = data.transpose(0, *order)
        if swapped.shape != data.shape:
            continue
        for is_flipped in product((False, True), repeat=len(axes)):
            flipped = tuple(axis for axis in axes if is_flipped[axis - 1])
            changes = [f"{letters[axis]} flipped" for axis in flipped]
            if order != tuple(axes):
                changes.insert(0, f"the axes in the order {''.join(letters[axis] for axis in order)}")
            yield " and ".join(changes), np.flip(swapped, flipped)
