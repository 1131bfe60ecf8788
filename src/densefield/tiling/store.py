"""An array kept as one .npy file for each tile, and the resumable steps that write such tiles.

Each file appears whole or not at all, so workers need no locks. Nothing is compressed, so a window of any shape costs
only its own voxels: tiles are cubes, but TIFF wants pages.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.formats.arrays import write_array
from densefield.images.lazy import Voxels, Window
from densefield.images.windows import sizes_of, split, within


@dataclass(frozen=True)
class TileStore:
    """The `Voxels` of a (C, *S) array of `shape`, in files of the shape `tile` whose names start with `name`."""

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
        """Return the whole tile in which `part` starts."""
        tile = []
        for side, length, size in zip(part, self.tile, self.shape[1:], strict=True):
            start = side.start - side.start % length
            tile.append(slice(start, min(start + length, size)))
        return tuple(tile)

    def _path(self, tile: Window) -> Path:
        return self.folder / f"{_tile_name(self.name, tile)}.npy"


def _tile_name(prefix: str, tile: Window) -> str:
    return "-".join([prefix, *(str(side.start) for side in tile)])


@dataclass(frozen=True)
class Step:
    """Work that is done once for each window, however often the job is stopped.

    Attributes:
        work: Writes a window, and returns a count or a table of them. That goes
             into a marker file in `folder`, which shows it is done.
        bytes_each: The memory that one call takes.
    """

    folder: Path
    name: str
    work: Callable[[Window], Any]
    bytes_each: int

    def __call__(self, window: Window) -> None:
        # A task may come twice, if its worker was lost before it could report.
        if not self.marker(window).exists():
            count = self.work(window)
            with atomic_write(self.marker(window)) as temporary:
                temporary.write_text(json.dumps(count))

    def marker(self, window: Window) -> Path:
        return self.folder / f"{_tile_name(self.name, window)}.json"

    def pending(self, windows: Iterable[Window]) -> list[Window]:
        return [window for window in windows if not self.marker(window).exists()]

    def total(self, windows: Iterable[Window]) -> Any:
        """Return the sum of the counts of these finished windows."""
        return np.sum([json.loads(self.marker(window).read_text()) for window in windows], axis=0).tolist()


def copying(source: Voxels, dtype: np.dtype, target: TileStore, bytes_each: int) -> Step:
    """Return the step that copies `source` to `target` as `dtype`."""
    return Step(target.folder, target.name, partial(_copy, source, dtype, target), bytes_each)


def _copy(source: Voxels, dtype: np.dtype, target: TileStore, window: Window) -> int:
    target.write(window, source.read(window).astype(dtype, copy=False))  # the type of labels varies by window
    return 0
