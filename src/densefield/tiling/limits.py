"""The tile sizes that a user may ask for."""

import math
from collections.abc import Sequence
from numbers import Integral

MOST_TILES = 1_000_000


def checked_tile(tile: int | None) -> int | None:
    if tile is not None and (isinstance(tile, bool) or not isinstance(tile, Integral) or tile < 1):
        raise ValueError(f"tile is {tile!r}; expected a tile's side in voxels, such as 256.")
    return tile and int(tile)


def tile_count(shape: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(shape, tile, strict=True))


def check_tile_count(shape: Sequence[int], tile: Sequence[int]) -> None:
    if (count := tile_count(shape, tile)) > MOST_TILES:
        raise ValueError(
            f"There would be {count:,} tiles of {'×'.join(map(str, tile))} voxels; the limit is {MOST_TILES:,}. "
            "Give a larger --tile."
        )
