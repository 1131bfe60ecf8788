"""Which voxels each step of a model needs, to give one tile of the result what the whole image would."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from densefield.crf.halo import reach
from densefield.images.lazy import Window
from densefield.images.windows import common, grown, sizes_of, within
from densefield.model.model import WINDOW_OVERLAP, Model
from densefield.preprocessing.resampling import Resampling


class Regions(NamedTuple):
    """From the last step back to the first. `result` is in the crop, and the others on the model's grid."""

    result: Window
    scores: Window
    refined: Window


@dataclass(frozen=True)
class TilePlan:
    """A 2D model has a patch of one slice, and no halo between slices."""

    crop: Window
    forth: Resampling
    back: Resampling
    patch: tuple[int, ...]
    halo: tuple[int, ...]

    @classmethod
    def of(cls, model: Model, shape: tuple[int, ...], spacing: tuple[float, ...] | None, crf: bool) -> Self:
        preprocessing, patch = model.description.preprocessing, model.description.patch_size
        crop, own = preprocessing.window(shape), preprocessing.shape_for(shape, spacing)
        halo = (0,) * len(patch)
        if crf and model.crf is not None:
            sigmas = [kernel["position_sigma"].tolist() for kernel in model.crf.sigmas()]
            halo = reach(sigmas, model.crf.iterations, preprocessing.spacing or (1.0,) * len(patch))
        slices = len(shape) - len(patch)
        forth, back = Resampling(sizes_of(crop), own, preprocessing.antialias), Resampling(own, sizes_of(crop))
        return cls(crop, forth, back, (1,) * slices + patch, (0,) * slices + halo)

    def regions(self, tile: Window) -> Regions | None:
        """None for a tile beyond the crop."""
        if (kept := common(tile, self.crop)) is None:
            return None
        result, shape = within(kept, self.crop), self.forth.target
        scores = self.back.needed_for(result)
        return Regions(result, scores, grown(scores, self.halo, shape))

    def under_windows(self, window: Window) -> Window:
        """All that the whole image's windows cover, if they touch `window` of the model's grid.

        They start at multiples of their stride, apart from a last one that ends with the image. A part that starts and
        ends as they do is given the same windows, which matters since a network sees each one differently.
        """
        return tuple(map(_under_windows, window, self.patch, self.strides, self.forth.target))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(max(int(side * (1 - WINDOW_OVERLAP)), 1) for side in self.patch)

    def typical(self, tile: tuple[int, ...]) -> Regions:
        """Of a tile in the middle."""
        starts = [
            side.start + max(size - own, 0) // 2
            for side, size, own in zip(self.crop, sizes_of(self.crop), tile, strict=True)
        ]
        regions = self.regions(tuple(slice(start, start + own) for start, own in zip(starts, tile, strict=True)))
        assert regions is not None
        return regions

    def in_image(self, window: Window) -> Window:
        """A window of the crop, in the image's own indices."""
        return tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(window, self.crop, strict=True))

    @property
    def enlargement(self) -> float:
        return math.prod(self.forth.target) / math.prod(self.forth.source)


def _under_windows(side: slice, patch: int, stride: int, size: int) -> slice:
    if size <= patch:
        return slice(0, size)
    first = min(max((side.start - patch) // stride + 1, 0), (size - patch) // stride)
    return slice(first * stride, size if side.stop > size - patch else (side.stop - 1) // stride * stride + patch)
