"""The size of a tile."""

from bisect import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from densefield.images.memory import memory_limit
from densefield.workflows.tiling.limits import check_tile_count
from densefield.workflows.tiling.runner import Runner

# For all the tiles that are in work at once.
_USUAL_BYTES = 1.5e9
# Voxels computed for each one that is kept. Under a wide halo, tiles outgrow the usual memory to stay below this.
_MOST_OVERHEAD = 2.0
_SMALLEST_SIDE = 8


class Cost(NamedTuple):
    """Of a tile in the middle of the image, with its halo."""

    overhead: float
    memory: int


Footprint = Callable[[tuple[int, ...]], Cost]


def choose_tile(
    shape: tuple[int, ...], footprint: Footprint, runner: Runner, fixed: Sequence[int | None] = ()
) -> tuple[int, ...]:
    """The side that the user gave, or else the one that suits the memory. `fixed` has the sides that may not vary."""

    def tile(side: int) -> tuple[int, ...]:
        return tuple(given or min(side, size) for given, size in zip(fixed or [None] * len(shape), shape, strict=True))

    def first_side(is_enough: Callable[[Cost], bool]) -> int:
        return _SMALLEST_SIDE + bisect(
            range(_SMALLEST_SIDE, max(shape)), False, key=lambda side: is_enough(footprint(tile(side)))
        )

    if runner.tile:
        chosen = tile(runner.tile)
    else:
        usual = first_side(lambda cost: cost.memory > _USUAL_BYTES / runner.tiles_at_once)
        efficient = first_side(lambda cost: cost.overhead <= _MOST_OVERHEAD)
        largest = tile(min(max(usual, efficient), first_side(lambda cost: cost.memory > runner.memory)))
        # Equal tiles, since a sliver at the end would be nearly all halo.
        chosen = tuple(-(-size // -(-size // side)) for size, side in zip(shape, largest, strict=True))
    check_tile_count(shape, chosen)
    _check_memory(chosen, footprint(chosen), is_given=runner.tile is not None)
    return chosen


def _check_memory(tile: tuple[int, ...], cost: Cost, *, is_given: bool) -> None:
    if cost.memory > memory_limit():
        advice = "Give a smaller --tile, or none." if is_given else "Check the spacing, or use narrower sigmas."
        raise ValueError(
            f"A tile of {'×'.join(map(str, tile))} voxels needs about {cost.memory / 1e9:,.1f} GB of memory with its "
            f"halo, but there is only {memory_limit() / 1e9:,.1f} GB. {advice}"
        )
