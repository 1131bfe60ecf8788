"""The 95th-percentile Hausdorff distance between two boundaries."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree


def hausdorff95(first: np.ndarray, second: np.ndarray, positions: Sequence[np.ndarray]) -> float:
    """The larger of the two directed 95th percentiles of distances between the voxels of two boundaries.

    Neither may be empty. `positions` holds, for each axis, the physical coordinate of every plane.
    """
    return max(_directed(first, second, positions), _directed(second, first, positions))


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
