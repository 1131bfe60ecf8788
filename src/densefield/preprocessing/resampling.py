"""Put intensities, scores and class maps on another grid that covers the same space."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from densefield.images.lazy import Window
from densefield.images.windows import sizes_of


def resample(field: np.ndarray, shape: tuple[int, ...], *, antialias: bool = False) -> np.ndarray:
    """Interpolate a (*S) array linearly onto `shape`."""
    if field.shape == shape:
        return field
    import torch  # only now, as `refine` does without it
    from torch.nn.functional import interpolate

    if field.shape[:-2] != shape[:-2]:
        return interpolate(torch.from_numpy(field)[None, None], shape, mode="trilinear")[0, 0].numpy()
    planes = torch.from_numpy(field).reshape(-1, 1, *field.shape[-2:])
    return interpolate(planes, shape[-2:], mode="bilinear", antialias=antialias).reshape(shape).numpy()


@dataclass(frozen=True)
class Resampling:
    """`resample` from the shape `source` to the shape `target`, for one window of the target at a time.

    With `antialias`, a window must span the axes that change.
    """

    source: tuple[int, ...]
    target: tuple[int, ...]
    antialias: bool = False

    def needed_for(self, window: Window) -> Window:
        """Return the source's voxels from which this window of the target is made."""
        needed = []
        for side, old, new in zip(window, self.source, self.target, strict=True):
            if old == new:
                needed.append(side)
            elif side == slice(0, new):
                needed.append(slice(0, old))
            else:
                ends = np.array([side.start, side.stop - 1])
                first, last = _source_positions(ends, old, new).astype(int).tolist()
                needed.append(slice(first, min(last + 2, old)))
        return tuple(needed)

    def __call__(self, field: np.ndarray, window: Window) -> np.ndarray:
        """Return `window` of the target, given `needed_for(window)` of one channel."""
        changing = [axis for axis, size in enumerate(self.source) if size != self.target[axis]]
        if all(window[axis] == slice(0, self.target[axis]) for axis in changing):
            return resample(field, sizes_of(window), antialias=self.antialias)
        needed = self.needed_for(window)
        for axis in changing:
            indices = np.arange(window[axis].start, window[axis].stop)
            positions = _source_positions(indices, self.source[axis], self.target[axis]) - needed[axis].start
            field = interpolate_along(field, axis, positions)
        return field


def _source_positions(indices: np.ndarray, old: int, new: int) -> np.ndarray:
    """Return where the centres of these voxels, on an axis of `new` voxels, lie on an axis of `old` voxels."""
    return ((indices + 0.5) * (old / new) - 0.5).clip(0, old - 1)


def interpolate_along(field: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    below = positions.astype(int)
    later_axes = (1,) * (field.ndim - 1 - axis)
    share = (positions - below).astype(np.float32).reshape(-1, *later_axes)
    return field.take(below, axis) * (1 - share) + field.take(below + 1, axis, mode="clip") * share


def resample_classes(classes: np.ndarray, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a map of class numbers with smooth boundaries, which nearest neighbours would not give."""
    if classes.shape == shape:
        return classes
    indicators = ((classes == index).astype(np.float32) for index in range(count))
    return most_likely(indicators, shape)


def resample_sparse_classes(classes: np.ndarray, count: int, shape: tuple[int, ...], unlabelled: int) -> np.ndarray:
    """Give each new voxel the commonest class of the old ones whose centres it holds, or else that of the nearest.

    So shrinking cannot erase a thin stroke. Counting every voxel that it touches would widen all strokes, until they
    crossed the boundaries beside them.
    """
    if classes.shape == shape:
        return classes
    winner = np.full(shape, unlabelled, np.uint8)
    best = np.zeros(shape, np.float32)
    for index in range(count):
        votes = (classes == index).astype(np.float32)
        for axis, size in enumerate(shape):
            votes = _pooled_along(votes, axis, size)
        winner[votes > best] = index
        np.maximum(best, votes, out=best)
    return winner


def _pooled_along(votes: np.ndarray, axis: int, new: int) -> np.ndarray:
    old = votes.shape[axis]
    if new >= old:
        nearest = np.rint(_source_positions(np.arange(new), old, new)).astype(int)
        return votes.take(nearest, axis)
    first_centres = np.ceil(np.arange(new) * old / new - 0.5).astype(int)
    return np.add.reduceat(votes, first_centres, axis)


def most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return the class with the highest score, perhaps resampled to `shape`, with one class in memory at a time.

    It is several times faster than `argmax(0)`, since it reads the memory in order.
    """
    fields = (resample(score, shape or score.shape) for score in scores)
    best = next(fields).copy()
    winner = np.zeros(best.shape, np.uint8)
    for index, score in enumerate(fields, start=1):
        winner = winner.astype(np.min_scalar_type(index), copy=False)
        # A later class has a higher number, so this sets the voxels where it leads, and faster than indexing would.
        np.maximum(winner, (score > best) * winner.dtype.type(index), out=winner)
        np.maximum(best, score, out=best)
    return winner
