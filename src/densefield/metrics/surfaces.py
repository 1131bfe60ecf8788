"""The distances between the boundaries of two masks, and the scores that come from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from densefield.metrics.runs import Crop

_ROUNDING = 1e-6  # so that a distance of just the tolerance is within it


class SurfaceScores(NamedTuple):
    h95: float
    mean_distance: float
    dice: float


def surface_scores(crop: Crop, spacing: np.ndarray, *, in_plane: bool, worst: float, tolerance: float) -> SurfaceScores:
    """Score the distances from each voxel of either boundary to the other boundary.

    A boundary is a mask minus its erosion. Masks that differ are `worst` apart if either has no boundary.
    """
    find_boundary = _in_plane_boundary if in_plane else _face_boundary
    predicted = find_boundary(crop.predicted)
    reference = find_boundary(crop.reference)
    if not (predicted.any() and reference.any()):
        # Besides an empty mask, one that fills its slices has no in-plane boundary, and may yet be right.
        if np.array_equal(crop.predicted, crop.reference):
            return SurfaceScores(0.0, 0.0, dice=1.0)
        return SurfaceScores(worst, worst, dice=0.0)
    positions = [planes * step for planes, step in zip(crop.planes, spacing, strict=True)]
    directed = [_distances(predicted, reference, positions), _distances(reference, predicted, positions)]
    both = np.concatenate(directed)
    return SurfaceScores(
        h95=float(max(np.percentile(distances, 95) for distances in directed)),
        mean_distance=float(both.mean()),
        dice=float(np.mean(both <= tolerance * (1 + _ROUNDING))),
    )


def _face_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the voxels that share a face with the background or with the image's edge."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        _erode_along(axis, interior, mask)
        np.moveaxis(interior, axis, 0)[[0, -1]] = False
    return mask ^ interior


def _in_plane_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the voxels with background in the 3×3 around them in their slice. Outside the image is foreground."""
    interior = mask.copy()
    for axis in (-2, -1):
        _erode_along(axis, interior, interior.copy())
    return mask ^ interior


def _erode_along(axis: int, interior: np.ndarray, mask: np.ndarray) -> None:
    """Clear the voxels of `interior` that have a neighbour along `axis` outside `mask`."""
    # Shifted views are many times faster than `scipy.ndimage.binary_erosion` for neighbourhoods this small.
    interior = np.moveaxis(interior, axis, 0)
    mask = np.moveaxis(mask, axis, 0)
    interior[1:] &= mask[:-1]
    interior[:-1] &= mask[1:]


def _distances(source: np.ndarray, target: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    """Return the distance from each voxel of `source` to the nearest of `target`, in no particular order."""
    # Voxels on both boundaries are at distance zero and need no search.
    distances = np.zeros(np.count_nonzero(source))
    off_target = _coordinates(source & ~target, positions)
    if len(off_target):
        # A tree over the boundary needs far less memory than a distance transform of the volume.
        tree = KDTree(_coordinates(target, positions), leafsize=32, balanced_tree=False)
        distances[: len(off_target)] = tree.query(off_target)[0]
    return distances


def _coordinates(mask: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (N, axes) coordinates of a mask's voxels, given the position of every plane along each axis."""
    indices = np.unravel_index(np.flatnonzero(mask), mask.shape)
    return np.column_stack([along_axis[index] for along_axis, index in zip(positions, indices, strict=True)])
