"""Label maps as runs of equal values, and the crops around each label that are found from them.

A label map is mostly constant, so sorting and counting its runs costs a small fraction of doing so for its
voxels, whatever the number of labels and however large their values. The metrics that need a label's shape
then work on a crop, and not on the whole image.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Box = tuple[slice, ...]

SLAB_VOXELS = 1 << 20


@dataclass(frozen=True)
class Runs:
    """Stretches along the last axis over which none of several label maps changes."""

    starts: np.ndarray  # (N,) indices into the flattened map
    lengths: np.ndarray  # (N,)
    values: tuple[np.ndarray, ...]  # (N,) for each map


@dataclass(frozen=True)
class Crop:
    """One label's two masks, with only the planes that hold it or lie next to one that does.

    Every voxel keeps its neighbours, and touches the crop's edge only where it touched the image's.
    """

    predicted: np.ndarray
    reference: np.ndarray
    planes: tuple[np.ndarray, ...]  # for each axis, the index in the image of every plane of the crop


def find_runs(*maps: np.ndarray) -> Iterator[Runs]:
    """Yield the runs of equally shaped maps a slab at a time, which bounds the memory that noise can take."""
    plane_voxels = maps[0][0].size
    row_length = maps[0].shape[-1]
    thickness = max(1, SLAB_VOXELS // plane_voxels)
    for first_plane in range(0, len(maps[0]), thickness):
        slabs = [labels[first_plane : first_plane + thickness].ravel() for labels in maps]
        is_start = np.zeros(slabs[0].size, bool)
        is_start[::row_length] = True
        for slab in slabs:
            is_start[1:] |= slab[1:] != slab[:-1]
        starts = np.flatnonzero(is_start)
        yield Runs(
            starts=starts + first_plane * plane_voxels,
            lengths=np.diff(starts, append=is_start.size),
            values=tuple(slab[starts].astype(np.int64) for slab in slabs),
        )


def holds_more_values_than(labels: np.ndarray, limit: int) -> bool:
    """Return whether a map holds over `limit` distinct values, reading no more of it than it takes to tell."""
    values: set[int] = set()
    for runs in find_runs(labels):
        values.update(np.unique(runs.values[0]).tolist())
        if len(values) > limit:
            return True
    return False


def find_boxes(*maps: np.ndarray) -> dict[int, Box]:
    """Return for every label the box around it in all the maps, with a margin of one voxel inside the image."""
    shape = maps[0].shape
    lowest: dict[int, np.ndarray] = {}
    highest: dict[int, np.ndarray] = {}
    for label_map in maps:
        for runs in find_runs(label_map):
            for label, low, high in _label_extents(runs, shape):
                lowest[label] = np.minimum(lowest.get(label, low), low)
                highest[label] = np.maximum(highest.get(label, high), high)

    boxes = {}
    for label in lowest:
        starts = np.maximum(lowest[label] - 1, 0)
        stops = np.minimum(highest[label] + 2, shape)
        boxes[label] = tuple(slice(start, stop) for start, stop in zip(starts, stops, strict=True))
    return boxes


def box_around(mask: np.ndarray) -> Box:
    """Return the box around a mask that is not empty, with a margin of one voxel inside the image."""
    box = []
    # Each pass finds the box along the first axis, and then collapses that axis within the box.
    for _ in range(mask.ndim):
        occupied = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
        box.append(slice(max(occupied[0] - 1, 0), min(occupied[-1] + 2, len(mask))))
        mask = np.logical_or.reduce(mask[box[-1]])
    return tuple(box)


def crop_label(predicted: np.ndarray, reference: np.ndarray, label: int, box: Box) -> Crop:
    """Crop to `box`, then drop the empty stretches in it: one stray voxel can make a box fill the image."""
    predicted_mask = predicted[box] == label
    reference_mask = reference[box] == label
    planes = []
    for axis, side in enumerate(box):
        other_axes = tuple(other for other in range(reference.ndim) if other != axis)
        is_occupied = predicted_mask.any(other_axes) | reference_mask.any(other_axes)
        is_needed = is_occupied.copy()
        is_needed[1:] |= is_occupied[:-1]
        is_needed[:-1] |= is_occupied[1:]
        if not is_needed.all():
            predicted_mask = predicted_mask.compress(is_needed, axis)
            reference_mask = reference_mask.compress(is_needed, axis)
        planes.append(side.start + np.flatnonzero(is_needed))
    return Crop(predicted_mask, reference_mask, tuple(planes))


def _label_extents(runs: Runs, shape: tuple[int, ...]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Return each label in the runs of one map, with its lowest and its highest index along every axis."""
    order = np.argsort(runs.values[0])
    labels, first_runs = np.unique(runs.values[0][order], return_index=True)
    indices = np.column_stack(np.unravel_index(runs.starts[order], shape))  # (runs, axes)
    lows = np.minimum.reduceat(indices, first_runs)
    indices[:, -1] += runs.lengths[order] - 1  # from each run's first voxel to its last
    highs = np.maximum.reduceat(indices, first_runs)
    return zip(labels.tolist(), lows, highs, strict=True)
