"""The tile sizes that a user may ask for. `evaluate` checks them too, so this module imports no torch."""

import math
from collections.abc import Sequence
from numbers import Integral

from densefield.images.windows import tile_counts

MOST_TILES = 1_000_000


def checked_tile(tile: int | None) -> int | None:
    if tile is None:
        return None
    if isinstance(tile, bool) or not isinstance(tile, Integral) or tile < 1:
        raise ValueError(f"tile is {tile!r}; expected a tile's side in voxels, such as 256.")
    return int(tile)


def tile_count(shape: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(tile_counts(shape, tile))


def check_tile_count(shape: Sequence[int], tile: Sequence[int]) -> None:
    count = tile_count(shape, tile)
    if count > MOST_TILES:
        raise ValueError(
            f"There would be {count:,} tiles of {'×'.join(map(str, tile))} voxels; the limit is {MOST_TILES:,}. "
            "Give a larger --tile."
        )
