"""An image whose voxels stay where they are until a part of them is asked for."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from densefield.images.image import Image, placeholder

Window = tuple[slice, ...]
"""A box of voxels: a slice with a start and a stop for each axis of S."""


class Voxels(Protocol):
    """Several threads may read at once, and a pickled copy reads the same voxels in another process."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, *S)"""

    @property
    def block(self) -> tuple[int, ...]:
        """Along each axis of S, how many voxels must be decoded to get one: a chunk, a strip or a page."""

    def read(self, window: Window) -> np.ndarray:
        """(C, *window), contiguous, in the machine's byte order, and the caller's to change."""


@dataclass(frozen=True)
class LazyImage:
    """`grid` is the image but for its voxels: its data has their shape and type, and takes no memory."""

    grid: Image
    voxels: Voxels

    def read(self) -> Image:
        return replace(self.grid, data=self.voxels.read(whole(self.voxels.shape[1:])))


@dataclass(frozen=True, eq=False)
class InMemory:
    """The voxels of an array (C, *S)."""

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
    data = image.data
    return LazyImage(replace(image, data=placeholder(data.shape, data.dtype.newbyteorder("="))), InMemory(data))


def whole(shape: tuple[int, ...]) -> Window:
    return tuple(slice(0, size) for size in shape)
