"""Label maps as runs of equal values.

A label map is mostly constant, so sorting and counting its runs costs a small fraction of doing so for its
voxels, whatever the number of labels and however large their values.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

SLAB_VOXELS = 1 << 20


@dataclass(frozen=True)
class Runs:
    """Stretches along the last axis over which none of several label maps changes."""

    starts: np.ndarray  # (N,) indices into the flattened map
    lengths: np.ndarray  # (N,)
    values: tuple[np.ndarray, ...]  # (N,) for each map


def find_runs(*maps: np.ndarray) -> Iterator[Runs]:
    """Yield the runs of equally shaped maps a slab at a time, which bounds the memory that noise can take."""
    plane = maps[0][0].size
    thickness = max(1, SLAB_VOXELS // plane)
    for first in range(0, len(maps[0]), thickness):
        slabs = [labels[first : first + thickness].ravel() for labels in maps]
        begins = np.zeros(slabs[0].size, bool)
        begins[:: maps[0].shape[-1]] = True
        for slab in slabs:
            begins[1:] |= slab[1:] != slab[:-1]
        starts = np.flatnonzero(begins)
        yield Runs(
            starts=starts + first * plane,
            lengths=np.diff(starts, append=begins.size),
            values=tuple(slab[starts].astype(np.int64) for slab in slabs),
        )


def holds_more_values_than(labels: np.ndarray, limit: int) -> bool:
    """Whether a map holds over `limit` distinct values. It stops reading as soon as it does."""
    seen: set[int] = set()
    for runs in find_runs(labels):
        seen.update(np.unique(runs.values[0]).tolist())
        if len(seen) > limit:
            return True
    return False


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
