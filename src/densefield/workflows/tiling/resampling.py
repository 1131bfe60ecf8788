"""Linear interpolation of one window, with the coordinates that the whole image would give it."""

from dataclasses import dataclass

import numpy as np

from densefield.datasets.resampling import resample
from densefield.images.lazy import Window
from densefield.images.windows import sizes_of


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
