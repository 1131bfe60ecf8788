"""Turn a TIFF's samples into channels: look up a palette, drop alpha, and mix inks."""

import warnings
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from densefield.images.formats.stored import StoredArray, read_stored
from densefield.images.formats.tiff.axes import arrange, spatial_letters
from densefield.images.guards import check_size, decoding
from densefield.images.lazy import Window
from densefield.images.windows import sizes_of

_ROWS_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class TiffVoxels:
    """`axes` has tifffile's letter for each axis of `array`.

    Attributes:
        colours: (3, entries), if the samples are indices into it.
        has_alpha: whether the last sample is dropped.
        doubts_alpha: whether that sample may be a measurement.
        has_inks: whether four samples are CMYK.
    """

    path: Path
    array: StoredArray
    axes: str
    colours: np.ndarray | None
    has_alpha: bool
    doubts_alpha: bool
    has_inks: bool

    @property
    def samples(self) -> int:
        """How many each pixel has once it is read."""
        stored = self._size("S") - self.has_alpha
        return 3 if self.colours is not None or (self.has_inks and stored == 4) else stored

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.samples * self._size("C"), *map(self._size, spatial_letters(self.axes)))

    @property
    def dtype(self) -> np.dtype:
        is_bytes = self.colours is not None or self.array.dtype == np.bool_
        return np.dtype(np.uint8) if is_bytes else self.array.dtype.newbyteorder("=")

    @property
    def block(self) -> tuple[int, ...]:
        block = self.array.block
        return tuple(min(block[self.axes.index(one)], self._size(one)) for one in spatial_letters(self.axes))

    def read(self, window: Window) -> np.ndarray:
        sides = dict(zip(spatial_letters(self.axes), window, strict=True))
        box = tuple(sides.get(letter, slice(0, self._size(letter))) for letter in self.axes)
        if self.colours is not None:
            check_size((*sizes_of(box), 3), self.path)
        samples = arrange(read_stored(self.array, box, self.path), dict(zip(self.axes, sizes_of(box), strict=True)))
        samples = samples.astype(np.uint8) if samples.dtype == np.bool_ else samples
        if self.colours is not None:
            with decoding(self.path):
                samples = self.colours[:, samples[0]]
        if self.doubts_alpha and np.ptp(samples[-1]):
            warnings.warn(
                f"{self.path} marks its last channel as transparency, so that channel is dropped. If it is a "
                "measurement, give --axes YXC, or ZYXC for a stack.",
                stacklevel=2,
            )
        samples = samples[:-1] if self.has_alpha else samples
        if self.has_inks and len(samples) == 4:
            samples = _from_inks(samples)
        return np.require(samples.swapaxes(0, 1).reshape(-1, *samples.shape[2:]), self.dtype, ["C", "W"])

    def _size(self, letter: str) -> int:
        return self.array.shape[self.axes.index(letter)] if letter in self.axes else 1


def _from_inks(cmyk: np.ndarray) -> np.ndarray:
    """A few rows at a time: all at once, the floats would take several times the memory that was checked."""
    full, rgb = np.iinfo(cmyk.dtype).max, np.empty(cmyk[:3].shape, cmyk.dtype)
    for plane, top in product(np.ndindex(cmyk.shape[1:-2]), range(0, cmyk.shape[-2], _ROWS_AT_ONCE)):
        rows = (slice(None), *plane, slice(top, top + _ROWS_AT_ONCE))
        inks = cmyk[rows]
        rgb[rows] = np.rint((full - inks[:3]) * (1 - inks[3] / np.float32(full)))
    return rgb
