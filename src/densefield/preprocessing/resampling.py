"""Scores and class maps on another grid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import interpolate

from densefield.images.lazy import Window
from densefield.images.windows import sizes_of


def resample(field: np.ndarray, shape: tuple[int, ...], *, antialias: bool = False) -> np.ndarray:
    """Interpolate (*S) linearly onto another number of voxels that cover the same space."""
    if field.shape == shape:
        return field
    if field.shape[:-2] != shape[:-2]:
        return interpolate(torch.from_numpy(field)[None, None], shape, mode="trilinear")[0, 0].numpy()
    planes = torch.from_numpy(field).reshape(-1, 1, *field.shape[-2:])
    return interpolate(planes, shape[-2:], mode="bilinear", antialias=antialias).reshape(shape).numpy()


def resample_classes(classes: np.ndarray, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a map of class numbers with smooth boundaries, which nearest neighbours would not give."""
    if classes.shape == shape:
        return classes
    return most_likely(((classes == index).astype(np.float32) for index in range(count)), shape)


def resample_sparse_classes(classes: np.ndarray, count: int, shape: tuple[int, ...], unlabelled: int) -> np.ndarray:
    """A new voxel takes the commonest class that it covers, so that shrinking cannot erase a thin scribble."""
    if classes.shape == shape:
        return classes
    winner, best = np.full(shape, unlabelled, np.uint8), np.zeros(shape, np.float32)
    for index in range(count):
        share = interpolate(torch.from_numpy(classes == index).float()[None, None], shape, mode="area")[0, 0].numpy()
        winner[share > best] = index
        np.maximum(best, share, out=best)
    return winner


def most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The class with the highest score, perhaps resampled to `shape`, with one class in memory at a time.

    It is several times faster than `argmax(0)`, since it reads the memory in order.
    """
    fields = (resample(score, shape or score.shape) for score in scores)
    best = next(fields).copy()
    winner = np.zeros(best.shape, np.uint8)
    for index, score in enumerate(fields, start=1):
        np.maximum(winner, (score > best) * np.uint8(index), out=winner)
        np.maximum(best, score, out=best)
    return winner


def as_label_values(classes: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Class numbers as the user's own labels, in the smallest type that holds them."""
    if tuple(values) == tuple(range(len(values))):
        return classes
    return np.array(values, np.result_type(*map(np.min_scalar_type, values)))[classes]


@dataclass(frozen=True)
class Resampling:
    """Between two shapes that cover the same space. With `antialias`, windows must span the axes that change."""

    source: tuple[int, ...]
    target: tuple[int, ...]
    antialias: bool = False

    def needed_for(self, window: Window) -> Window:
        """The source's voxels from which this window of the target is made."""
        needed = []
        for side, old, new in zip(window, self.source, self.target, strict=True):
            if old == new or side == slice(0, new):
                needed.append(side if old == new else slice(0, old))
            else:
                first, last = _positions(np.array([side.start, side.stop - 1]), old, new).astype(int).tolist()
                needed.append(slice(first, min(last + 2, old)))
        return tuple(needed)

    def __call__(self, field: np.ndarray, window: Window) -> np.ndarray:
        """`field` holds `needed_for(window)` of one channel."""
        changing = [axis for axis, size in enumerate(self.source) if size != self.target[axis]]
        if all(window[axis] == slice(0, self.target[axis]) for axis in changing):
            return resample(np.ascontiguousarray(field), sizes_of(window), antialias=self.antialias)
        held = self.needed_for(window)
        for axis in changing:
            wanted = np.arange(window[axis].start, window[axis].stop)
            positions = _positions(wanted, self.source[axis], self.target[axis]) - held[axis].start
            below = positions.astype(int)
            share = (positions - below).astype(np.float32).reshape(-1, *[1] * (field.ndim - 1 - axis))
            field = field.take(below, axis) * (1 - share) + field.take(below + 1, axis, mode="clip") * share
        return field


def _positions(indices: np.ndarray, old: int, new: int) -> np.ndarray:
    return ((indices + 0.5) * (old / new) - 0.5).clip(0, old - 1)
