"""The 95th-percentile Hausdorff distance between the boundaries of two masks."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from densefield.metrics.runs import Crop


def hausdorff95(crop: Crop, spacing: np.ndarray, *, in_plane: bool, worst: float) -> float:
    """The larger of the two directed 95th percentiles of distances between the voxels of the two boundaries.

    A boundary is a mask minus its erosion. Masks that differ score `worst` if either has none.
    """
    boundary = _in_plane_boundary if in_plane else _face_boundary
    guess, truth = boundary(crop.predicted), boundary(crop.reference)
    if not (guess.any() and truth.any()):
        # Besides an empty mask, one that fills its slices has no in-plane boundary, and may yet be right.
        return 0.0 if np.array_equal(crop.predicted, crop.reference) else worst
    positions = [planes * step for planes, step in zip(crop.planes, spacing, strict=True)]
    return max(_directed(guess, truth, positions), _directed(truth, guess, positions))


def _face_boundary(mask: np.ndarray) -> np.ndarray:
    """The voxels that share a face with the background or with the image's edge."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        _erode_along(axis, interior, mask)
        np.moveaxis(interior, axis, 0)[[0, -1]] = False
    return mask ^ interior


def _in_plane_boundary(mask: np.ndarray) -> np.ndarray:
    """The voxels with background in the 3×3 around them in their slice. Outside the image is foreground."""
    interior = mask.copy()
    for axis in (-2, -1):
        _erode_along(axis, interior, interior.copy())
    return mask ^ interior


def _erode_along(axis: int, interior: np.ndarray, mask: np.ndarray) -> None:
    """Shifted views are many times faster than `scipy.ndimage.binary_erosion` for neighbourhoods this small."""
    interior, mask = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
    interior[1:] &= mask[:-1]
    interior[:-1] &= mask[1:]


def _directed(source: np.ndarray, target: np.ndarray, positions: Sequence[np.ndarray]) -> float:
    # Voxels on both boundaries are at distance zero and need no search.
    distances = np.zeros(np.count_nonzero(source))
    apart = _points(source & ~target, positions)
    if len(apart):
        # A tree over the boundary needs far less memory than a distance transform of the volume.
        tree = KDTree(_points(target, positions), leafsize=32, balanced_tree=False)
        distances[: len(apart)] = tree.query(apart)[0]
    return float(np.percentile(distances, 95))


def _points(mask: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    indices = np.unravel_index(np.flatnonzero(mask), mask.shape)
    return np.column_stack([along[index] for along, index in zip(positions, indices, strict=True)])
