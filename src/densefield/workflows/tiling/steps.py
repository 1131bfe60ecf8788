"""Work that is done once for each window, however often its job is stopped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.lazy import Voxels, Window
from densefield.workflows.tiling.pieces import TileStore, tile_name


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
