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
