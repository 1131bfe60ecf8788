"""Choose a tile's shape from the memory that it takes and the work that its halo adds."""

import math
from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from densefield.images.memory import memory_limit
from densefield.tiling.limits import check_tile_count, tile_count
from densefield.tiling.runner import USUAL_BYTES, Runner

_SMALLEST_SIDE = 8
# Beyond these, opening files and scheduling cost more than the tiles.
_LEAST_BYTES = 2e8
_MANY_TILES = 100_000
# Overheads above which a tile may take all the memory, and above which the job is refused.
_WASTEFUL = 4
_HOPELESS = 30


class Cost(NamedTuple):
    """What a tile in the middle of the image takes. `overhead` is its work with the halo, over that without one."""

    overhead: float
    memory: int


Footprint = Callable[[tuple[int, ...]], Cost]


@dataclass(frozen=True)
class Sides:
    """What a tile of an image of `shape` may look like.

    Attributes:
        fixed: The side along each axis where it may not vary.
        multiples: Along each axis, what the side is rounded up to.
        most_overhead: Under a wide halo, tiles outgrow the usual memory to stay below this.
        advice: What to tell the user when no size will do.
    """

    shape: tuple[int, ...]
    fixed: Mapping[int, int] = field(default_factory=dict)
    multiples: tuple[int, ...] = ()
    most_overhead: float = 2.0
    advice: str = "The CRF reaches too far: use narrower position sigmas, fewer iterations or more memory."

    def tile(self, side: int, *, even: bool) -> tuple[int, ...]:
        """Return the allowed shape nearest to a cube of `side`.

        `even` tiles are alike in size, since a sliver at the end would be nearly all halo.
        """
        multiples = self.multiples or (1,) * len(self.shape)
        tile = []
        for axis, (size, multiple) in enumerate(zip(self.shape, multiples, strict=True)):
            length = self.fixed.get(axis, side)
            if even:
                count = math.ceil(size / length)
                length = math.ceil(size / count)
            tile.append(min(math.ceil(length / multiple) * multiple, size))
        return tuple(tile)


def choose_tile(sides: Sides, footprint: Footprint, runner: Runner) -> tuple[int, ...]:
    """Return a tile with the side that the user gave, or else one that suits this machine's memory, not a worker's."""
    if runner.tile:
        tile = sides.tile(runner.tile, even=False)
    else:
        tile = _tile_for_memory(sides, footprint, runner)
    _check_cost(tile, footprint(tile), sides.advice, is_given=runner.tile is not None)
    check_tile_count(sides.shape, tile)
    return tile


def _tile_for_memory(sides: Sides, footprint: Footprint, runner: Runner) -> tuple[int, ...]:
    def smallest_side(condition: Callable[[tuple[int, ...]], bool]) -> int:
        candidates = range(_SMALLEST_SIDE, max(sides.shape) + 1)
        return candidates.start + bisect(candidates, False, key=lambda side: condition(sides.tile(side, even=False)))

    def largest_side_within(memory: float) -> int:
        too_large = smallest_side(lambda tile: footprint(tile).memory > memory)
        return max(too_large - 1, _SMALLEST_SIDE)

    usual = largest_side_within(max(USUAL_BYTES / runner.tiles_at_once, _LEAST_BYTES))
    efficient = smallest_side(lambda tile: footprint(tile).overhead <= sides.most_overhead)
    few_enough = smallest_side(lambda tile: tile_count(sides.shape, tile) <= _MANY_TILES)
    wanted = max(usual, efficient, few_enough)
    tile = sides.tile(min(wanted, largest_side_within(runner.memory)), even=True)
    if footprint(tile).overhead <= _WASTEFUL:
        return tile
    # Tiles that fit in the half of the memory that is meant for them would be nearly all halo.
    return sides.tile(min(wanted, largest_side_within(2 * runner.memory)), even=True)


def _check_cost(tile: tuple[int, ...], cost: Cost, advice: str, *, is_given: bool) -> None:
    described = f"A tile of {'×'.join(map(str, tile))} voxels"
    if cost.memory > memory_limit():
        if is_given:
            advice = "Give a smaller --tile, or none."
        raise ValueError(
            f"{described} needs about {cost.memory / 1e9:,.1f} GB of memory with its halo, but there is only "
            f"{memory_limit() / 1e9:,.1f} GB. {advice}"
        )
    if cost.overhead > _HOPELESS and not is_given:
        raise ValueError(
            f"{described} is all that fits in memory, and its halo makes {cost.overhead:,.0f} times the work. {advice}"
        )
