"""Turns a block of points from a row for each channel into a vector for each point, and back.

LLVM makes a whole permutation into many times more instructions than it needs, so the steps are spelled out.
"""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from densefield.filtering.numba.vectors import I32, I64, Emitter, has_wide_registers, typed

_TILE, _HALF = 8, 4
# Shuffles of two tile rows that stay within each half, taking turns by one lane and by two.
_SINGLES = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_DOUBLES = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)


class _Block:
    """One call's two layouts. A place in them is a channel and a point."""

    def __init__(self, code: Emitter, to_points: bool) -> None:
        self.code, self.to_points = code, to_points
        self.channels, self.points = len(code.types[3]), len(code.types[4])
        self.first_channel = I64(0)

    def load(self, channel: int, point: int, length: int) -> Any:
        kind = ir.VectorType(self.code.context.get_value_type(self.code.types[0].dtype), length)
        return self.code.builder.load(self._address(not self.to_points, channel, point, kind), align=1, typ=kind)

    def store(self, channel: int, point: int, vector: Any) -> None:
        self.code.builder.store(vector, self._address(self.to_points, channel, point, vector.type), align=1)

    def mix(self, left: Any, right: Any, order: Any) -> Any:
        return self.code.builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(list(order)))

    def _address(self, by_point: bool, channel: int, point: int, kind: Any) -> Any:
        builder = self.code.builder
        row = builder.add(self.first_channel, I64(channel))
        if by_point:
            start, offset = self.code.values[2], builder.add(row, I64(point * self.channels))
        else:
            start, offset = self.code.values[0], builder.add(builder.mul(row, self.code.integer(1)), I64(point))
        return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())


def _riffle(block: _Block, count: int) -> None:
    """Riffling 2ᵏ rows k times transposes them, and unriffling undoes it. A round is one instruction a register."""
    length, half = block.points, count // 2
    by_channel = [(channel, 0) for channel in range(count)]
    by_point = [(0, point) for point in range(0, length, length // count)]
    sources, targets = (by_channel, by_point) if block.to_points else (by_point, by_channel)
    orders = np.arange(2 * length).reshape(2 if block.to_points else length, -1).T.reshape(2, -1).tolist()
    rows = [block.load(*place, length) for place in sources]
    for _ in range(half.bit_length()):
        if block.to_points:
            rows = [block.mix(rows[i], rows[i + half], order) for i in range(half) for order in orders]
        else:
            rows = [block.mix(rows[2 * i], rows[2 * i + 1], order) for order in orders for i in range(half)]
    for row, place in zip(rows, targets, strict=True):
        block.store(*place, row)


def _tile(block: _Block, count: int) -> None:
    """For narrower registers, whose halves are slow to mix: the loads put each number in the right half."""
    rows, columns, turn = (count, block.points, 1) if block.to_points else (block.points, count, -1)
    for top, left in product(range(0, rows, _TILE), range(0, columns, _HALF)):
        places = [(top + row, left)[::turn] for row in range(_TILE)]
        halves = [block.load(channel, point, _HALF) for channel, point in places]
        a, b, c, d = (block.mix(halves[row], halves[row + _HALF], range(_TILE)) for row in range(_HALF))
        pairs = [(block.mix(a, b, order), block.mix(c, d, order)) for order in _SINGLES]
        for column, ((upper, lower), order) in enumerate(product(pairs, _DOUBLES)):
            channel, point = (top, left + column)[::turn]
            block.store(channel, point, block.mix(upper, lower, order))


def _transposer(to_points: bool) -> Any:
    def emit(code: Emitter) -> None:
        block = _Block(code, to_points)
        tiled = block.channels >= _TILE and not has_wide_registers()
        count = _TILE if tiled else min(block.channels, block.points)
        with cgutils.for_range(code.builder, I64(block.channels // count)) as turn:
            block.first_channel = code.builder.mul(turn.index, I64(count))
            (_tile if tiled else _riffle)(block, count)

    @intrinsic
    def transpose(_: Any, by_channel: Any, step: Any, by_point: Any, channels: Any, points: Any) -> Any:
        return typed(types.void, (by_channel, step, by_point, channels, points), emit)

    return transpose


# Each takes (by_channel, step, by_point, channels, points). The first pointer has a row of points for each channel,
# a step apart, and the second has each point's channels end to end. `interleave` writes the second.
interleave, deinterleave = _transposer(to_points=True), _transposer(to_points=False)
