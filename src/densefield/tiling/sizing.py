"""The size of a tile."""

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
_LEAST_BYTES, _MANY_TILES = 2e8, 100_000
_WASTEFUL, _HOPELESS = 4, 30  # overheads


class Cost(NamedTuple):
    """Of a tile in the middle of the image, with its halo. `overhead` is the work, over that without a halo."""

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
        advice: For when no size will do.
    """

    shape: tuple[int, ...]
    fixed: Mapping[int, int] = field(default_factory=dict)
    multiples: tuple[int, ...] = ()
    most_overhead: float = 2.0
    advice: str = "The CRF reaches too far: use narrower position sigmas, fewer iterations or more memory."

    def tile(self, side: int, *, even: bool) -> tuple[int, ...]:
        """`even` tiles are alike in size, since a sliver at the end would be nearly all halo."""
        sides = []
        for axis, size in enumerate(self.shape):
            own = self.fixed.get(axis, side)
            own = math.ceil(size / math.ceil(size / own)) if even else own
            multiple = self.multiples[axis] if self.multiples else 1
            sides.append(min(math.ceil(own / multiple) * multiple, size))
        return tuple(sides)


def choose_tile(sides: Sides, footprint: Footprint, runner: Runner) -> tuple[int, ...]:
    """With the side that the user gave, or else the one that suits the memory."""

    def first_side(is_enough: Callable[[tuple[int, ...]], bool]) -> int:
        tried = range(_SMALLEST_SIDE, max(sides.shape) + 1)
        return tried.start + bisect(tried, False, key=lambda side: is_enough(sides.tile(side, even=False)))

    def largest_within(memory: float) -> int:
        return max(first_side(lambda tile: footprint(tile).memory > memory) - 1, _SMALLEST_SIDE)

    if runner.tile:
        chosen = sides.tile(runner.tile, even=False)
    else:
        usual = largest_within(max(USUAL_BYTES / runner.tiles_at_once, _LEAST_BYTES))
        efficient = first_side(lambda tile: footprint(tile).overhead <= sides.most_overhead)
        few = first_side(lambda tile: tile_count(sides.shape, tile) <= _MANY_TILES)
        # The largest that fit in the memory that is meant for them or, if those are nearly all halo, in all there is.
        for memory in (runner.memory, 2 * runner.memory):
            chosen = sides.tile(min(max(usual, efficient, few), largest_within(memory)), even=True)
            if footprint(chosen).overhead <= _WASTEFUL:
                break
    _check_cost(chosen, footprint(chosen), sides.advice, is_given=runner.tile is not None)
    check_tile_count(sides.shape, chosen)
    return chosen


def _check_cost(tile: tuple[int, ...], cost: Cost, advice: str, *, is_given: bool) -> None:
    described = f"A tile of {'×'.join(map(str, tile))} voxels"
    if cost.memory > memory_limit():
        raise ValueError(
            f"{described} needs about {cost.memory / 1e9:,.1f} GB of memory with its halo, but there is only "
            f"{memory_limit() / 1e9:,.1f} GB. {'Give a smaller --tile, or none.' if is_given else advice}"
        )
    if cost.overhead > _HOPELESS and not is_given:
        raise ValueError(
            f"{described} is all that fits in memory, and its halo makes {cost.overhead:,.0f} times the work. {advice}"
        )
