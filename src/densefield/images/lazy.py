"""Images whose voxels stay in their file until a window of them is read.

Files, arrays in memory, stored tiles and a network's logits are all `Voxels`, so one tile and many share their code.
Opening reads only the headers, so damage inside a chunk shows when a window needs that chunk.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from densefield.images.image import Image, placeholder

Window = tuple[slice, ...]
"""A box of voxels: a slice with a start and a stop for each spatial axis."""


class Voxels(Protocol):
    """A source of voxels. Several threads may read at once, and a pickled copy works in another process."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole image, `(C, *S)`."""

    @property
    def block(self) -> tuple[int, ...]:
        """The spatial shape of what must be decoded to get one voxel: a chunk, a strip or a page."""

    def read(self, window: Window) -> np.ndarray:
        """Return all channels of `window`, as a contiguous array in native byte order that the caller may change."""


@dataclass(frozen=True)
class LazyImage:
    """An image that is read on demand.

    Attributes:
        grid: The image's geometry. Its data is a placeholder with the voxels' shape and type, and takes no memory.
        voxels: Reads the voxels.
    """

    grid: Image
    voxels: Voxels

    def read(self) -> Image:
        """Read the whole image into memory."""
        return replace(self.grid, data=self.voxels.read(whole(self.voxels.shape[1:])))

    def view(self) -> Image:
        """As `read`, but voxels that are in memory already are not copied, and so must not be changed."""
        if isinstance(self.voxels, InMemory):
            return replace(self.grid, data=self.voxels.data)
        return self.read()


@dataclass(frozen=True, eq=False)
class InMemory:
    """The `Voxels` of an array of shape `(C, *S)`."""

    data: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def block(self) -> tuple[int, ...]:
        return (1,) * (self.data.ndim - 1)

    def read(self, window: Window) -> np.ndarray:
        return np.array(self.data[:, *window], self.data.dtype.newbyteorder("="), order="C")


def lazy_of(image: Image) -> LazyImage:
    """Wrap an image that is already in memory, without copying it."""
    no_voxels = placeholder(image.data.shape, image.data.dtype.newbyteorder("="))
    return LazyImage(replace(image, data=no_voxels), InMemory(image.data))


def whole(shape: tuple[int, ...]) -> Window:
    """Return the window that covers all of `shape`."""
    return tuple(slice(0, size) for size in shape)
