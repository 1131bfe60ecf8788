"""Predictions that are coarser than their image: bring them to its grid, or recognise that they have been."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from densefield.images.image import Image, UnorientedHeader
from densefield.images.lazy import LazyImage, Voxels, Window, lazy_of
from densefield.images.orientation import reorient_like
from densefield.preprocessing.resampling import interpolate_along
from densefield.refinement.axes import view

# A grid that is finer than this against its image's is rather a crop of it, or a mistake.
_LEAST_STRIDE = 1.9
_STRIDES = 2 ** np.arange(7)
_MOST_TILT = 1e-3

# In voxels. Networks that predict at full resolution stay below this.
_LEAST_BLUR = 2.2
_BLUR_IN_STRIDES = 0.6
# Across a ramp, logits change three times as much over three steps as over one. Across a step or in noise, once.
_LEAST_RAMP = 2.0
_SAMPLED_FACES = 2**13
_FEWEST_BLOCK_EDGES = 4


@dataclass(frozen=True)
class Upsampled:
    """The `Voxels` of a coarse prediction on a finer grid. A fine index i lies at `starts + steps · i` of the coarse.

    Label maps take the nearest voxel, and all else is interpolated linearly.
    """

    coarse: Voxels
    space: tuple[int, ...]
    starts: tuple[float, ...]
    steps: tuple[float, ...]
    is_labels: bool

    @classmethod
    def over(cls, coarse: Voxels, space: tuple[int, ...], *, is_labels: bool) -> Self:
        """For grids that cover the same space, as torch's `interpolate` has it."""
        steps = np.divide(coarse.shape[1:], space)
        return cls(coarse, space, tuple(steps / 2 - 0.5), tuple(steps), is_labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.coarse.shape[0], *self.space)

    @property
    def block(self) -> tuple[int, ...]:
        return (1,) * len(self.space)

    @property
    def strides(self) -> tuple[float, ...]:
        return tuple(1 / float(step) for step in self.steps)

    def read(self, window: Window) -> np.ndarray:
        positions = []
        for side, start, step, size in zip(window, self.starts, self.steps, self.coarse.shape[1:], strict=True):
            positions.append((start + step * np.arange(side.start, side.stop)).clip(0, size - 1))
        needed = tuple(slice(math.floor(along[0]), math.ceil(along[-1]) + 1) for along in positions)
        values = view(self.coarse, needed)
        dtype = values.dtype
        # The last axis is the slowest to interpolate, so it comes first, while the others are short.
        for axis in reversed(range(len(window))):
            within = positions[axis] - needed[axis].start
            if self.is_labels:
                values = values.take(np.floor(within + 0.5).astype(int), axis + 1)
            else:
                with np.errstate(invalid="ignore"):  # of values that the checks will refuse
                    values = interpolate_along(values, axis + 1, within)
        if dtype.kind != "f" and not self.is_labels:  # whose type tells their scale
            values = np.rint(values)
        return np.ascontiguousarray(values, dtype)


def without_steps(logits: np.ndarray, strides: Sequence[float]) -> np.ndarray:
    """Turn (C, *S) logits that are constant over each coarse voxel into nearly their linear interpolation."""
    for axis, stride in enumerate(strides, start=1):
        if stride >= _LEAST_STRIDE:
            # A box of one stride, whose two end voxels count in part so that it is centred.
            offsets = np.arange(-math.ceil(stride / 2), math.ceil(stride / 2) + 1)
            taps = (stride / 2 + 0.5 - np.abs(offsets)).clip(0, 1)
            logits = ndimage.correlate1d(logits, taps / taps.sum(), axis, mode="nearest")
    return logits


def is_coarser(coarse: Sequence[int], fine: Sequence[int]) -> bool:
    """Whether a network could have given the one shape for an image of the other, as a crop or a turn could not.

    Its strides are equal or, along the first of three axes, any power of two. Or it makes every image square.
    """
    if len(coarse) != len(fine) or not all(0 < size <= other for size, other in zip(coarse, fine, strict=True)):
        return False
    sizes = np.array(coarse)
    strides = np.divide(fine, sizes)
    if np.count_nonzero(strides >= _LEAST_STRIDE) < 2:
        return False
    for axes in ([0, 1, 2], [1, 2], [0, 1]) if len(sizes) == 3 else ([0, 1],):
        others = [axis for axis in range(len(sizes)) if axis not in axes]
        fit_powers = all(np.abs(fine[axis] / _STRIDES - sizes[axis]).min() < 1 for axis in others)
        lowest = np.max(np.divide(fine, sizes + 1)[axes])
        highest = np.min(np.divide(fine, np.maximum(sizes - 1, 1e-9))[axes])
        if fit_powers and strides[axes].min() >= _LEAST_STRIDE and (lowest < highest or np.ptp(sizes[axes]) == 0):
            return True
    return False


def finer_space(image_shape: tuple[int, ...], coarse: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the spatial shape of an image array that is finer than `coarse`, wherever its channels are."""
    spaces = [image_shape, image_shape[1:], image_shape[:-1]]
    if image_shape[-1] < image_shape[0]:
        spaces.reverse()
    return next((space for space in spaces if is_coarser(coarse, space)), None)


def upsampled_like(prediction: LazyImage, like: Image, *, is_labels: bool) -> Upsampled | None:
    """Return a prediction on the grid of `like` if it is coarser and covers the same space, and otherwise None."""
    space = like.data.shape[1:]
    grid = prediction.grid
    if grid.data.ndim != like.data.ndim or grid.data[0].size * _LEAST_STRIDE > math.prod(space):
        return None
    if isinstance(grid.header, UnorientedHeader) or isinstance(like.header, UnorientedHeader):
        if not is_coarser(grid.data.shape[1:], space) or not _have_one_extent(grid, like):
            return None
        return Upsampled.over(prediction.voxels, space, is_labels=is_labels)

    turned = reorient_like(prediction.view(), like)
    if turned is None:
        return None
    to_coarse = np.linalg.pinv(turned.affine) @ like.affine
    steps = to_coarse.diagonal()[:-1]
    starts = to_coarse[:-1, -1]
    ends = starts + steps * np.subtract(space, 1)
    is_parallel = np.allclose(
        turned.affine[:, :-1] * steps, like.affine[:, :-1], atol=_MOST_TILT * np.abs(like.affine[:3, :-1]).max()
    )
    covers = np.abs(starts).max() <= 1.5 and np.abs(ends + 1 - turned.data.shape[1:]).max() <= 1.5
    if not is_parallel or not covers or steps.max() > 1 + _MOST_TILT:
        return None
    return Upsampled(lazy_of(turned).voxels, space, tuple(starts), tuple(steps), is_labels)


def _have_one_extent(coarse: Image, fine: Image) -> bool:
    if coarse.spacing is None or fine.spacing is None:
        return True
    return bool(
        np.abs(np.multiply(fine.spacing, fine.data.shape[1:]) / coarse.spacing - coarse.data.shape[1:]).max() <= 1
    )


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
    if stride >= _LEAST_STRIDE:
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
        gaps = np.diff(np.flatnonzero(is_change.any(others)))
        if len(gaps) + 1 < _FEWEST_BLOCK_EDGES or gaps.min() < _LEAST_STRIDE:
            return 1.0
        side = gaps.sum() / np.rint(gaps / gaps[gaps <= gaps.min() + 1].mean()).sum()
        if np.abs(gaps - side * np.rint(gaps / side)).max() >= 1:
            return 1.0
        sides.append(float(side))
    return min(sides) if len(sides) > 1 and max(sides) <= 2 * min(sides) else 1.0
