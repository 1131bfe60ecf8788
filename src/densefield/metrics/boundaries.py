"""The boundary of a mask: the mask minus its erosion.

Shifted views are many times faster than `scipy.ndimage.binary_erosion` for neighbourhoods this small.
"""

import numpy as np


def face_boundary(mask: np.ndarray) -> np.ndarray:
    """The voxels that share a face with the background or with the image's edge."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        _erode_along(axis, interior, mask)
        np.moveaxis(interior, axis, 0)[[0, -1]] = False
    return mask ^ interior


def in_plane_boundary(mask: np.ndarray) -> np.ndarray:
    """The voxels with background in the 3×3 around them in their slice. Outside the image is foreground."""
    interior = mask.copy()
    for axis in (-2, -1):
        _erode_along(axis, interior, interior.copy())
    return mask ^ interior


def _erode_along(axis: int, interior: np.ndarray, mask: np.ndarray) -> None:
    interior, mask = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
    interior[1:] &= mask[:-1]
    interior[:-1] &= mask[1:]
