"""An array kept as one .npy file for each tile.

Each file appears whole or not at all, so workers need no locks. Nothing is compressed, so a window of any shape costs
only its own voxels: tiles are cubes, but TIFF wants pages.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.formats.arrays import write_array
from densefield.images.lazy import Voxels, Window
from densefield.images.windows import sizes_of, split, within


@dataclass(frozen=True)
class TileStore:
    folder: Path
    name: str
    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @property
    def block(self) -> tuple[int, ...]:
        return (1,) * len(self.tile)

    def write(self, tile: Window, data: np.ndarray) -> None:
        write_array(self._path(tile), data)

    def read(self, window: Window) -> np.ndarray:
        data = None
        for part in split(window, self.tile):
            tile = self.tile_of(part)
            try:
                stored = np.load(self._path(tile), mmap_mode="r")
            except (FileNotFoundError, EOFError, ValueError) as error:
                raise ValueError(
                    f"{self._path(tile)} is missing or damaged. Delete {self.folder.parent} and start again."
                ) from error
            if data is None:
                data = np.empty((self.shape[0], *sizes_of(window)), stored.dtype)
            data[:, *within(part, window)] = stored[:, *within(part, tile)]
        assert data is not None
        return data

    def remove(self, tile: Window) -> None:
        self._path(tile).unlink(missing_ok=True)

    def tile_of(self, part: Window) -> Window:
        starts = (side.start - side.start % size for side, size in zip(part, self.tile, strict=True))
        sides = zip(starts, self.tile, self.shape[1:], strict=True)
        return tuple(slice(start, min(start + side, size)) for start, side, size in sides)

    def _path(self, tile: Window) -> Path:
        return self.folder / f"{tile_name(self.name, tile)}.npy"


def tile_name(prefix: str, tile: Window) -> str:
    return "-".join([prefix, *(str(side.start) for side in tile)])


@dataclass(frozen=True)
class Step:
    """When `work` has written its window, the count that it returns goes into a marker in `folder`."""

    folder: Path
    name: str
    work: Callable[[Window], int]
    bytes_each: int

    def __call__(self, window: Window) -> None:
        # A task may come twice, if its worker was lost before it could report.
        if not self.marker(window).exists():
            count = self.work(window)
            with atomic_write(self.marker(window)) as temporary:
                temporary.write_text(str(count))

    def marker(self, window: Window) -> Path:
        return self.folder / f"{tile_name(self.name, window)}.json"

    def left(self, windows: Iterable[Window]) -> list[Window]:
        return [window for window in windows if not self.marker(window).exists()]

    def total(self, windows: Iterable[Window]) -> int:
        return sum(int(self.marker(window).read_text()) for window in windows)


def copying(source: Voxels, dtype: np.dtype, target: TileStore, bytes_each: int) -> Step:
    return Step(target.folder, target.name, partial(_copy, source, dtype, target), bytes_each)


def _copy(source: Voxels, dtype: np.dtype, target: TileStore, window: Window) -> int:
    target.write(window, source.read(window).astype(dtype, copy=False))  # the type of labels varies by window
    return 0
