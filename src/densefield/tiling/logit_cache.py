"""The network's logits, kept on disk between its tiles and the CRF's.

Within one tile, the network would have to cover the CRF's halo too, which can double its time. All the logits would
take many times the scan's own space, so they are made and dropped as the result advances along its first axis.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from densefield.images.lazy import Window
from densefield.images.windows import split
from densefield.tiling.store import Step, TileStore

# Every worker waits at the end of a round, so they should be few.
_BYTES_IN_ROUND = 16e9


class Round(NamedTuple):
    """Tiles of the result that are made together, and the tiles of logits that they read."""

    result_tiles: list[Window]
    logit_tiles: list[Window]


@dataclass(frozen=True)
class LogitCache:
    """Which tiles of logits to make, and which to drop, as the tiles of the result advance.

    Attributes:
        step: Writes one tile of `store`.
        store: The logits, as float32.
        needs: Gives the window of logits that a tile of the result reads, or None if it reads none.
    """

    step: Step
    store: TileStore
    needs: Callable[[Window], Window | None]

    def tiles_for(self, result_tiles: Iterable[Window]) -> list[Window]:
        """Return the tiles of logits that these tiles of the result read, in order."""
        by_start = {}
        for result_tile in result_tiles:
            window = self.needs(result_tile)
            if window is None:
                continue
            for part in split(window, self.store.tile):
                tile = self.store.tile_of(part)
                by_start[_start_of(tile)] = tile
        return [by_start[start] for start in sorted(by_start)]

    def bytes_of(self, tiles: Sized) -> int:
        return 4 * self.store.shape[0] * math.prod(self.store.tile) * len(tiles)

    def rounds(self, result_tiles: Sequence[Window]) -> Iterator[Round]:
        """Group the tiles into rounds of whole layers along the first axis, each with as many logits as is allowed."""
        group: list[Window] = []
        logit_starts: set[tuple[int, ...]] = set()
        for _, tiles in groupby(result_tiles, lambda tile: tile[0].start):
            layer = list(tiles)
            group += layer
            logit_starts.update(_start_of(tile) for tile in self.tiles_for(layer))
            if self.bytes_of(logit_starts) >= _BYTES_IN_ROUND or layer[-1] == result_tiles[-1]:
                yield Round(group, self.tiles_for(group))
                group = []
                logit_starts = set()

    def drop_before(self, first: Window, tiles: Iterable[Window]) -> None:
        """Delete those of the logits' `tiles` that lie in layers before that of `first`."""
        for tile in tiles:
            if tile[0].start < first[0].start:
                self.step.marker(tile).unlink(missing_ok=True)
                self.store.remove(tile)


def _start_of(tile: Window) -> tuple[int, ...]:
    return tuple(side.start for side in tile)
