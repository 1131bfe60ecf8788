"""Where to cut a volume, so that one slice shows its labels well."""

import numpy as np


def best_cuts(truth: np.ndarray, spacing: np.ndarray) -> list[tuple[int, int]]:
    """Two (axis, index) cuts: across the most coarsely sampled axis, then across the better of the others."""
    merits = _slice_merits(truth)
    first = coarsest_axis(spacing)
    second = max((axis for axis in range(3) if axis != first), key=lambda axis: merits[axis].max())
    cuts = []
    for axis in (first, second):
        tied = np.flatnonzero(merits[axis] == merits[axis].max())
        cuts.append((axis, int(tied[len(tied) // 2])))
    return cuts


def coarsest_axis(spacing: np.ndarray) -> int:
    # Rounding keeps nearly isotropic volumes on their stored slices.
    return int(np.argmax(np.round(spacing / spacing.min())))


def _slice_merits(truth: np.ndarray) -> list[np.ndarray]:
    """For each axis, a score for every slice: most labels first, then the fairest share of each."""
    merits = [np.zeros(size) for size in truth.shape]
    labels = np.unique(truth[truth != 0])
    for label in labels:
        mask = truth == label
        by_row = mask.sum(2)
        for merit, areas in zip(merits, (by_row.sum(1), by_row.sum(0), mask.sum((0, 1))), strict=True):
            # Each area counts against that label's largest, so a big organ cannot outvote a small lesion.
            merit += (areas > 0) + np.sqrt(areas / areas.max()) / len(labels)
    return merits
