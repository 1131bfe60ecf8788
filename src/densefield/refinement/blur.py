"""Recognise a prediction that was upsampled from a coarser one, and measure its blur."""

import math
from collections.abc import Sequence

import numpy as np

from densefield.refinement.coarse import LEAST_STRIDE

# In voxels. Networks that predict at full resolution stay below this.
_LEAST_BLUR = 2.2
_BLUR_IN_STRIDES = 0.6
# Across a ramp, logits change three times as much over three steps as over one. Across a step or in noise, once.
_LEAST_RAMP = 2.0
_SAMPLED_FACES = 2**13
# Two rectangles have four edges along an axis, which can lie on a lattice by chance.
_FEWEST_BLOCK_EDGES = 5


def blur_of(logits: np.ndarray, classes: np.ndarray, axes: Sequence[int], stride: float) -> float:
    """Return the width in voxels over which (C, *S) logits pass from one class to the next, or 0 if they are sharp.

    Args:
        axes: Those of S along which the voxels are finest.
        stride: That by which the logits are known to have been upsampled, or 1.
    """
    changes = [np.diff(classes, axis=axis) != 0 for axis in axes]
    stride = max(stride, _block_side(changes, axes))
    steps = [_steps_across(logits, classes, is_change, axis) for axis, is_change in zip(axes, changes, strict=True)]
    across_one, across_three = np.concatenate(steps, axis=1).sum(1)
    faces = sum(part.shape[1] for part in steps)
    width = 0.0
    if faces and across_three >= _LEAST_RAMP * across_one > 0:
        width = 4 * faces / across_one  # a sigmoid's steepest slope is a quarter of its logit's
    if stride >= LEAST_STRIDE:
        width = max(width, _BLUR_IN_STRIDES * stride)
    elif width < _LEAST_BLUR:
        return 0.0
    # Masks of one image that are about as blurred can then share a lattice.
    return 2 ** (round(2 * math.log2(min(width, max(classes.shape)))) / 2)


def _steps_across(logits: np.ndarray, classes: np.ndarray, is_change: np.ndarray, axis: int) -> np.ndarray:
    """For a sample of the faces between two classes: how their logits' difference changes over one step, and three."""
    faces = np.flatnonzero(is_change)
    place = np.array(np.unravel_index(faces[:: len(faces) // _SAMPLED_FACES + 1], is_change.shape))
    place = place[:, (place[axis] > 0) & (place[axis] + 2 < classes.shape[axis])]

    def moved(offset: int) -> tuple[np.ndarray, ...]:
        return tuple(along + offset * (index == axis) for index, along in enumerate(place))

    before = classes[moved(0)]
    after = classes[moved(1)]
    leads = [logits[before, *moved(offset)] - logits[after, *moved(offset)] for offset in (-1, 0, 1, 2)]
    return np.array([leads[1] - leads[2], leads[0] - leads[3]], float)


def _block_side(changes: Sequence[np.ndarray], axes: Sequence[int]) -> float:
    """The stride of a prediction that was upsampled by nearest neighbour, and so changes only along a lattice."""
    sides = []
    for axis, is_change in zip(axes, changes, strict=True):
        others = tuple(other for other in range(is_change.ndim) if other != axis)
        sides.append(_lattice_step(np.flatnonzero(is_change.any(others)) + 1, is_change.shape[axis] + 1))
    if len(sides) == 1 or max(sides) > 2 * min(sides):
        return 1.0
    return min(sides)


def _lattice_step(edges: np.ndarray, size: int) -> float:
    """The stride whose multiples the `edges` are, or 1. It is a power of two, or cuts `size` into equal parts."""
    gaps = np.diff(edges)
    if len(edges) < _FEWEST_BLOCK_EDGES or gaps.min() < LEAST_STRIDE:
        return 1.0
    one_cell = gaps[gaps <= gaps.min() + 1].mean()
    estimate = gaps.sum() / np.rint(gaps / one_cell).sum()
    for step in (2.0 ** round(math.log2(estimate)), size / round(size / estimate)):
        if abs(step - estimate) < 1 and np.abs(edges - step * np.rint(edges / step)).max() < 1:
            return float(step)
    return 1.0
