"""The network's logits, kept on disk between its tiles and the CRF's.

Within one tile, the network would have to cover the CRF's halo too, which can double its time. All the logits would
take many times the scan's own space, so they are made and dropped as the result advances along its first axis.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import groupby

from densefield.images.lazy import Window
from densefield.images.windows import split
from densefield.tiling.store import Step, TileStore

# Every worker waits at the end of a round, so they should be few.
_BYTES_IN_ROUND = 16e9


@dataclass(frozen=True)
class LogitCache:
    """`step` writes the `pieces`, of float32. `needs` gives the window of them that a tile of the result reads."""

    step: Step
    pieces: TileStore
    needs: Callable[[Window], Window | None]

    def tiles_for(self, tiles: Iterable[Window]) -> list[Window]:
        parts = (part for window in filter(None, map(self.needs, tiles)) for part in split(window, self.pieces.tile))
        found = {tuple(side.start for side in tile): tile for tile in map(self.pieces.tile_of, parts)}
        return [found[start] for start in sorted(found)]

    def bytes_of(self, tiles: Sized) -> int:
        return 4 * self.pieces.shape[0] * math.prod(self.pieces.tile) * len(tiles)

    def rounds(self, tiles: Sequence[Window]) -> Iterator[tuple[list[Window], list[Window]]]:
        """Whole layers of the result's `tiles`, in order, each time with the tiles of logits that they read."""
        group: list[Window] = []
        starts: set[tuple[int, ...]] = set()
        for _, layer in groupby(tiles, lambda tile: tile[0].start):
            group += (added := list(layer))
            starts |= {tuple(side.start for side in tile) for tile in self.tiles_for(added)}
            if self.bytes_of(starts) >= _BYTES_IN_ROUND or group[-1] == tiles[-1]:
                yield group, self.tiles_for(group)
                group, starts = [], set()

    def drop_before(self, first: Window, held: Iterable[Window]) -> None:
        """Of the tiles `held`, those in layers before that of `first`."""
        for tile in held:
            if tile[0].start < first[0].start:
                self.step.marker(tile).unlink(missing_ok=True)
                self.pieces.remove(tile)
