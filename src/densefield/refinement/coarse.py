"""Predictions that are coarser than their image: tell them from crops, and bring them to its grid."""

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
from densefield.refinement.axes import FEW_CLASSES, view

# A grid that is finer than this against its image's is rather a crop of it, unless their headers say otherwise.
LEAST_STRIDE = 1.9
_STRIDES = 2 ** np.arange(7)
_MOST_TILT = 1e-3
_NEARLY_EQUAL = 0.97  # a ratio of voxel sizes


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
        if stride >= LEAST_STRIDE:
            # A box of one stride, whose two end voxels count in part so that it is centred.
            offsets = np.arange(-math.ceil(stride / 2), math.ceil(stride / 2) + 1)
            taps = (stride / 2 + 0.5 - np.abs(offsets)).clip(0, 1)
            logits = ndimage.correlate1d(logits, taps / taps.sum(), axis, mode="nearest")
    return logits


def is_coarser(coarse: Sequence[int], fine: Sequence[int]) -> bool:
    """Whether a network could have given the one shape for an image of the other, as a crop or a turn could not.

    A volume may have one axis of thick slices, whose stride is any power of two.
    """
    if len(coarse) != len(fine) or not all(0 < size <= other for size, other in zip(coarse, fine, strict=True)):
        return False
    sizes = np.array(coarse)
    fine_sizes = np.array(fine)
    if len(sizes) == 3 and sizes.min() < fine_sizes.min() <= FEW_CLASSES:  # which are rather classes and colours
        return False
    if _shrinks_evenly(sizes, fine_sizes):
        return True
    if len(sizes) == 2:
        return False
    for axis in range(3):
        is_power_of_two = np.abs(fine[axis] / _STRIDES - coarse[axis]).min() < 1
        if is_power_of_two and _shrinks_evenly(np.delete(sizes, axis), np.delete(fine_sizes, axis)):
            return True
    return False


def _shrinks_evenly(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether one stride fits every axis, give or take a voxel, or the network makes every image square."""
    if (fine / coarse).min() < LEAST_STRIDE:
        return False
    lowest_stride = (fine / (coarse + 1)).max()
    highest_stride = (fine / np.maximum(coarse - 1, 1e-9)).min()
    return bool(lowest_stride < highest_stride or coarse.min() == coarse.max())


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
    if grid.data.ndim != like.data.ndim or grid.data[0].size >= math.prod(space):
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
    if not is_parallel or not covers or steps.max() > 1 + _MOST_TILT or steps.min() > _NEARLY_EQUAL:
        return None
    return Upsampled(lazy_of(turned).voxels, space, tuple(starts), tuple(steps), is_labels)


def _have_one_extent(coarse: Image, fine: Image) -> bool:
    if coarse.spacing is None or fine.spacing is None:
        return True
    return bool(
        np.abs(np.multiply(fine.spacing, fine.data.shape[1:]) / coarse.spacing - coarse.data.shape[1:]).max() <= 1
    )
