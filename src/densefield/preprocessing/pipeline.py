"""Brings a scan to the intensity scale and the voxel size that a network works at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densefield.images.image import GREY, RGB, Image, UnorientedHeader
from densefield.images.lazy import Window, whole
from densefield.images.windows import sizes_of
from densefield.preprocessing.intensities import Clipped, Normalization, Scale, are_bytes
from densefield.preprocessing.resampling import Resampling

# Interpolation blurs, which costs more than a voxel size that is this far off.
_SPACING_TOLERANCE = 0.03
# Voxels this many times smaller along every axis mean a wrong unit, not a finer scanner.
_IMPLAUSIBLY_FINE = 50

Scales = Sequence[Sequence[float] | None]
"""Each channel's `Scale` in the whole image. None where none is needed, or the voxels are all at hand."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Crop, normalise each channel, then resample to `spacing`, or to the shape `resize`, or not at all.

    Sizes follow the last axes of a canonical image. With `slices`, a volume keeps its first axis as it is.
    With `masked`, the caller first sets everything outside a brain mask to zero.
    """

    spacing: tuple[float, ...] | None
    unit: str | None
    normalization: tuple[Normalization, ...]
    colour: bool = False
    slices: bool = False
    masked: bool = False
    crop: tuple[int, ...] | None = None
    resize: tuple[int, ...] | None = None

    def __call__(self, data: np.ndarray, spacing: Sequence[float] | None) -> np.ndarray:
        """Crop, normalise and resample a whole image of (C, *S) intensities."""
        resampling = self.resampling_for(data.shape[1:], spacing)
        cropped = np.ascontiguousarray(data[:, *self.window(data.shape[1:])], np.float32)
        return self.prepare(cropped, [None] * len(cropped), resampling, whole(resampling.target))

    def prepare(self, data: np.ndarray, scales: Scales, resampling: Resampling, window: Window) -> np.ndarray:
        """Normalise and resample `window` of the model's grid, from the voxels `resampling.needed_for(window)`."""
        channels = []
        for channel, kind, scale in zip(data, self.normalization, scales, strict=True):
            channels.append(resampling(_normalize(channel, kind, scale), window))
        return np.stack(channels)

    def channels_of(self, image: Image) -> np.ndarray:
        """Return the image's data, with grey repeated for a colour model, or grey that was saved in colour as one."""
        if self.colour and is_grey_picture(image):
            return image.data.repeat(len(RGB), axis=0)
        if len(self.normalization) == 1 and image.channel_names == RGB and (image.data == image.data[:1]).all():
            return image.data[:1]
        return image.data

    def window(self, shape: Sequence[int]) -> Window:
        """Return the central part of an image that the crop keeps."""
        sides = []
        for size, limit in zip(shape, _with_last(shape, self.crop or ()), strict=True):
            length = min(size, limit)
            start = (size - length) // 2
            sides.append(slice(start, start + length))
        return tuple(sides)

    def shape_for(self, shape: Sequence[int], spacing: Sequence[float] | None) -> tuple[int, ...]:
        """Return the shape of an image once cropped and resampled. One of unknown spacing is not resampled."""
        cropped = sizes_of(self.window(shape))
        if self.resize:
            return _with_last(cropped, self.resize)
        if not (spacing and self.spacing):
            return cropped
        axes = len(self.spacing)
        zooms = np.divide(spacing[-axes:], self.spacing)
        resampled = []
        for size, zoom in zip(cropped[-axes:], zooms.tolist(), strict=True):
            if abs(zoom - 1) <= _SPACING_TOLERANCE:
                resampled.append(size)
            else:
                resampled.append(max(1, round(size * zoom)))
        return _with_last(cropped, resampled)

    def check_not_too_fine(self, spacing: Sequence[float] | None) -> None:
        if not (spacing and self.spacing) or self.resize:
            return
        zooms = np.divide(spacing[-len(self.spacing) :], self.spacing)
        if zooms.max() < 1 / _IMPLAUSIBLY_FINE:
            raise ValueError(
                f"A spacing of {spacing} is over {_IMPLAUSIBLY_FINE} times finer than the model's {self.spacing}. "
                "Check the spacing and its unit in the header, and that any --spacing was in millimetres."
            )

    def resampling_for(self, shape: Sequence[int], spacing: Sequence[float] | None) -> Resampling:
        """Return the resampling from the crop of an image to the model's grid."""
        # A photo can shrink tenfold, and its fine texture must not turn into noise.
        antialias = self.resize is not None and len(self.resize) == 2
        return Resampling(sizes_of(self.window(shape)), self.shape_for(shape, spacing), antialias)


def is_grey_picture(image: Image) -> bool:
    """Tell whether the image is a grey photo. A TIFF or an array does not say, but 2D and 8 bits can stand for one."""
    if image.channel_names == GREY:
        return True
    is_one_plane = isinstance(image.header, UnorientedHeader) and image.data.shape[:-2] == (1,)
    return is_one_plane and are_bytes(image.data)


def _normalize(channel: np.ndarray, kind: Normalization, scale: Sequence[float] | None) -> np.ndarray:
    if scale is None or isinstance(kind, Clipped):
        return kind(channel)
    return kind.scaled(channel, Scale(*scale))


def _with_last(sizes: Sequence[int], last: Sequence[int]) -> tuple[int, ...]:
    """Return `sizes` with its last entries replaced by `last`."""
    return (*sizes[: len(sizes) - len(last)], *last)
