"""Cut two label maps down to the part that decides one label's boundaries and lesions."""

from dataclasses import dataclass

import numpy as np

from densefield.metrics.runs import find_runs

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Crop:
    """One label's two masks, keeping only the planes that hold it or lie next to one that does.

    Every voxel keeps its neighbours, and touches the crop's edge only where it touched the image's.
    """

    predicted: np.ndarray
    reference: np.ndarray
    planes: tuple[np.ndarray, ...]  # for each axis, the index in the image of every plane kept


def find_boxes(predicted: np.ndarray, reference: np.ndarray) -> dict[int, Box]:
    """For every label, the box around it in both maps, with a margin of one voxel inside the image."""
    shape = reference.shape
    low: dict[int, np.ndarray] = {}
    high: dict[int, np.ndarray] = {}
    for label_map in (predicted, reference):
        for runs in find_runs(label_map):
            order = np.argsort(runs.values[0])
            labels, groups = np.unique(runs.values[0][order], return_index=True)
            first = np.column_stack(np.unravel_index(runs.starts[order], shape))  # (runs, axes)
            starts = np.minimum.reduceat(first, groups)
            first[:, -1] += runs.lengths[order] - 1
            ends = np.maximum.reduceat(first, groups)
            for label, start, end in zip(labels.tolist(), starts, ends, strict=True):
                low[label] = np.minimum(low.get(label, start), start)
                high[label] = np.maximum(high.get(label, end), end)
    return {
        label: tuple(map(slice, np.maximum(low[label] - 1, 0), np.minimum(high[label] + 2, shape))) for label in low
    }


def crop_label(predicted: np.ndarray, reference: np.ndarray, label: int, box: Box) -> Crop:
    """Crop to `box`, then drop the empty stretches in it: one stray voxel can make a box fill the image."""
    guess, truth = predicted[box] == label, reference[box] == label
    planes = []
    for axis, side in enumerate(box):
        others = tuple(other for other in range(truth.ndim) if other != axis)
        occupied = guess.any(others) | truth.any(others)
        keep = occupied.copy()
        keep[1:] |= occupied[:-1]
        keep[:-1] |= occupied[1:]
        if not keep.all():
            guess, truth = guess.compress(keep, axis), truth.compress(keep, axis)
        planes.append(side.start + np.flatnonzero(keep))
    return Crop(guess, truth, tuple(planes))
