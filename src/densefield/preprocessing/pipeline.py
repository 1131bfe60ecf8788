"""Brings a scan to the intensity scale and the voxel size that a network works at, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densefield.images.image import GREY, RGB, Image, UnorientedHeader
from densefield.preprocessing.intensities import Normalization, is_eight_bit
from densefield.preprocessing.resampling import resample

# Interpolation blurs, which costs more than a voxel size that is this far off.
_SPACING_TOLERANCE = 0.03
# Voxels this many times smaller along every axis mean a wrong unit, not a finer scanner.
_IMPLAUSIBLY_FINE = 50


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

    @property
    def antialias(self) -> bool:
        """A photo can shrink tenfold, and its fine texture must not turn into noise."""
        return len(self.resize or ()) == 2

    def channels_of(self, image: Image) -> np.ndarray:
        """The image's data. A grey picture suits a colour model, and a grey model when it was saved in colour."""
        if self.colour and is_grey_picture(image):
            return image.data.repeat(len(RGB), axis=0)
        if len(self.normalization) == 1 and image.channel_names == RGB and (image.data == image.data[:1]).all():
            return image.data[:1]
        return image.data

    def window(self, shape: Sequence[int]) -> tuple[slice, ...]:
        """The central part of an image that is kept."""
        kept = np.minimum(shape, _at_the_end(shape, self.crop or ())).tolist()
        return tuple(slice((size - n) // 2, (size - n) // 2 + n) for size, n in zip(shape, kept, strict=True))

    def shape_for(self, shape: Sequence[int], spacing: Sequence[float] | None) -> tuple[int, ...]:
        """The shape of an image once cropped and resampled. One of unknown spacing is not resampled."""
        kept = tuple(part.stop - part.start for part in self.window(shape))
        if self.resize or not (spacing and self.spacing):
            return _at_the_end(kept, self.resize or ())
        axes = len(self.spacing)
        zooms = np.divide(spacing[-axes:], self.spacing)
        if zooms.max() < 1 / _IMPLAUSIBLY_FINE:
            raise ValueError(
                f"A spacing of {spacing} is over {_IMPLAUSIBLY_FINE} times finer than the model's {self.spacing}. "
                "Check the spacing and its unit in the header, and that any --spacing was in millimetres."
            )
        resampled = [
            size if abs(zoom - 1) <= _SPACING_TOLERANCE else max(1, round(size * zoom))
            for size, zoom in zip(kept[-axes:], zooms.tolist(), strict=True)
        ]
        return _at_the_end(kept, resampled)

    def __call__(self, data: np.ndarray, spacing: Sequence[float] | None) -> np.ndarray:
        """Crop, normalise and resample (C, *S) intensities."""
        shape = self.shape_for(data.shape[1:], spacing)
        kept = np.ascontiguousarray(data[:, *self.window(data.shape[1:])], np.float32)
        channels = zip(self.normalization, kept, strict=True)
        return np.stack(
            [resample(normalize(channel), shape, antialias=self.antialias) for normalize, channel in channels]
        )


def is_grey_picture(image: Image) -> bool:
    """A TIFF does not say whether it is a photo, but one of 8 bits can stand for one."""
    is_plain = isinstance(image.header, UnorientedHeader) and image.data.shape[:-2] == (1,)
    return image.channel_names == GREY or (is_plain and is_eight_bit(image.data))


def _at_the_end(sizes: Sequence[int], last: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[: len(sizes) - len(last)], *last)
