"""Which voxels each step of a model needs, to give one tile of the result what the whole image would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from densefield.crf.halo import reach
from densefield.crf.layer import DenseCRF
from densefield.images.lazy import Window
from densefield.images.windows import common, grown, sizes_of, within
from densefield.model.config import ModelConfig
from densefield.preprocessing.resampling import Resampling


def window_stride(side: int) -> int:
    """Return the distance between the network's neighbouring windows, which overlap by half."""
    return max(side // 2, 1)


class Regions(NamedTuple):
    """The voxels that one tile needs, from the last step back to the first.

    Attributes:
        result: The part of the tile that lies in the crop, in the crop's indices.
        scores: The probabilities on the model's grid from which `result` is resampled.
        refined: `scores` with the CRF's halo.
    """

    result: Window
    scores: Window
    refined: Window


@dataclass(frozen=True)
class TilePlan:
    """How a model's steps lie on one scan.

    Attributes:
        crop: The part of the scan that the model sees.
        to_model, to_scan: The resampling from the crop to the model's grid, and back.
        patch, halo: The network's window and the CRF's reach, along every axis of the scan. On a stack, a 2D model
            has a patch of one slice and no halo between slices.
    """

    crop: Window
    to_model: Resampling
    to_scan: Resampling
    patch: tuple[int, ...]
    halo: tuple[int, ...]

    @classmethod
    def of(
        cls, config: ModelConfig, shape: tuple[int, ...], spacing: tuple[float, ...] | None, crfs: Sequence[DenseCRF]
    ) -> Self:
        """Plan for a scan of `shape`, with a halo that is wide enough for each of `crfs`."""
        preprocessing = config.preprocessing
        patch = config.patch_size
        halo = (0,) * len(patch)
        for crf in crfs:
            sigmas = [kernel["position_sigma"].tolist() for kernel in crf.sigmas()]
            needed = reach(sigmas, crf.iterations, preprocessing.spacing or (1.0,) * len(patch))
            halo = tuple(map(max, halo, needed))
        if len(shape) > len(patch):
            patch = (1, *patch)
            halo = (0, *halo)
        to_model = preprocessing.resampling_for(shape, spacing)
        to_scan = Resampling(to_model.target, to_model.source)
        return cls(preprocessing.window(shape), to_model, to_scan, patch, halo)

    @property
    def model_shape(self) -> tuple[int, ...]:
        """The shape of the scan on the model's grid."""
        return self.to_model.target

    @property
    def enlargement(self) -> float:
        """The voxels on the model's grid for each one of the crop."""
        return math.prod(self.to_model.target) / math.prod(self.to_model.source)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distances between the network's windows."""
        return tuple(window_stride(side) for side in self.patch)

    def regions(self, tile: Window) -> Regions | None:
        """Return what a tile of the scan needs, or None if it lies beyond the crop."""
        in_crop = common(tile, self.crop)
        if in_crop is None:
            return None
        result = within(in_crop, self.crop)
        scores = self.to_scan.needed_for(result)
        return Regions(result, scores, grown(scores, self.halo, self.model_shape))

    def typical_regions(self, tile_shape: tuple[int, ...]) -> Regions:
        """Return the regions of a tile of this shape in the middle of the crop."""
        tile = []
        for side, size, length in zip(self.crop, sizes_of(self.crop), tile_shape, strict=True):
            start = side.start + max(size - length, 0) // 2
            tile.append(slice(start, start + length))
        regions = self.regions(tuple(tile))
        assert regions is not None
        return regions

    def under_windows(self, window: Window) -> Window:
        """Return all that is covered by those of the whole image's network windows that touch `window`.

        They start at multiples of their stride, apart from a last one that ends with the image. A part that starts and
        ends as they do is given the same windows, which matters since a network sees each one differently.
        """
        axes = zip(window, self.patch, self.strides, self.model_shape, strict=True)
        return tuple(_under_windows(side, patch, stride, size) for side, patch, stride, size in axes)

    def in_scan(self, window: Window) -> Window:
        """Return a window of the crop in the scan's own indices."""
        sides = zip(window, self.crop, strict=True)
        return tuple(slice(crop.start + side.start, crop.start + side.stop) for side, crop in sides)


def _under_windows(side: slice, patch: int, stride: int, size: int) -> slice:
    if size <= patch:
        return slice(0, size)
    first_touching = max((side.start - patch) // stride + 1, 0)
    last_regular = (size - patch) // stride
    start = min(first_touching, last_regular) * stride
    if side.stop > size - patch:  # the window that ends with the image touches it
        return slice(start, size)
    last_touching = (side.stop - 1) // stride
    return slice(start, last_touching * stride + patch)
