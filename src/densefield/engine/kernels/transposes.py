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

from densefield.engine.kernels.vectors import I32, I64, Emitter, has_wide_registers, typed

_TILE = 8
_HALF = _TILE // 2
# Shuffles of two tile rows that stay within each half, taking turns by one lane and by two.
_SINGLES = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_DOUBLES = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)


@intrinsic
def interleave(_: Any, by_channel: Any, step: Any, by_point: Any, channels: Any, points: Any) -> Any:
    """Copy rows of points, one for each channel and `step` apart, so that each point's channels lie end to end."""
    arguments = by_channel, step, by_point, channels, points
    return typed(types.void, arguments, lambda code: _transpose(_TransposedBlock(code, to_points=True)))


@intrinsic
def deinterleave(_: Any, by_channel: Any, step: Any, by_point: Any, channels: Any, points: Any) -> Any:
    """Undo `interleave`: read `by_point` and write `by_channel`."""
    arguments = by_channel, step, by_point, channels, points
    return typed(types.void, arguments, lambda code: _transpose(_TransposedBlock(code, to_points=False)))


class _TransposedBlock:
    """Reads from one of a call's two layouts, and writes to the other. A place in either is a channel and a point."""

    def __init__(self, code: Emitter, to_points: bool) -> None:
        self.code = code
        self.to_points = to_points
        self.channels = len(code.types[3])
        self.points = len(code.types[4])
        self.first_channel = I64(0)

    def load(self, channel: int, point: int, length: int) -> Any:
        vector_type = ir.VectorType(self.code.context.get_value_type(self.code.types[0].dtype), length)
        address = self._address(not self.to_points, channel, point, vector_type)
        return self.code.builder.load(address, align=1, typ=vector_type)

    def store(self, channel: int, point: int, vector: Any) -> None:
        self.code.builder.store(vector, self._address(self.to_points, channel, point, vector.type), align=1)

    def shuffle(self, left: Any, right: Any, order: Any) -> Any:
        return self.code.builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(list(order)))

    def place(self, row: int, column: int) -> tuple[int, int]:
        """The channel and the point at this row and column of the layout that is read, or the other way round."""
        if self.to_points:
            return row, column
        return column, row

    def _address(self, by_point: bool, channel: int, point: int, vector_type: Any) -> Any:
        builder = self.code.builder
        row = builder.add(self.first_channel, I64(channel))
        if by_point:
            start = self.code.values[2]
            offset = builder.add(row, I64(point * self.channels))
        else:
            start = self.code.values[0]
            offset = builder.add(builder.mul(row, self.code.integer(1)), I64(point))
        return builder.bitcast(builder.gep(start, [offset]), vector_type.as_pointer())


def _transpose(block: _TransposedBlock) -> None:
    """Loop over the channels, `count` at a time."""
    count = min(block.channels, block.points)
    if block.channels >= _TILE and not has_wide_registers():
        transpose_channels = _transpose_tiles
        count = _TILE
    elif block.to_points:
        transpose_channels = _riffle
    else:
        transpose_channels = _unriffle
    builder = block.code.builder
    with cgutils.for_range(builder, I64(block.channels // count)) as turn:
        block.first_channel = builder.mul(turn.index, I64(count))
        transpose_channels(block, count)


def _riffle(block: _TransposedBlock, count: int) -> None:
    """Riffling 2ᵏ rows k times transposes them. A round is one instruction a register."""
    length = block.points
    half = count // 2
    orders = np.arange(2 * length).reshape(2, length).T.reshape(2, length).tolist()
    rows = [block.load(channel, 0, length) for channel in range(count)]
    for _ in range(half.bit_length()):
        rows = [block.shuffle(rows[i], rows[i + half], order) for i, order in product(range(half), orders)]
    for index, row in enumerate(rows):
        block.store(0, index * (length // count), row)


def _unriffle(block: _TransposedBlock, count: int) -> None:
    """Undo `_riffle`: each round parts the even lanes from the odd ones."""
    length = block.points
    half = count // 2
    orders = np.arange(2 * length).reshape(length, 2).T.tolist()
    rows = [block.load(0, index * (length // count), length) for index in range(count)]
    for _ in range(half.bit_length()):
        rows = [block.shuffle(rows[2 * i], rows[2 * i + 1], order) for order, i in product(orders, range(half))]
    for channel, row in enumerate(rows):
        block.store(channel, 0, row)


def _transpose_tiles(block: _TransposedBlock, count: int) -> None:
    """The halves of a narrower register are slow to mix, so here the loads put each number in the right half."""
    rows, columns = block.place(count, block.points)
    for top, left in product(range(0, rows, _TILE), range(0, columns, _HALF)):
        halves = [block.load(*block.place(top + row, left), _HALF) for row in range(_TILE)]
        a, b, c, d = (block.shuffle(halves[row], halves[row + _HALF], range(_TILE)) for row in range(_HALF))
        pairs = [(block.shuffle(a, b, order), block.shuffle(c, d, order)) for order in _SINGLES]
        for column, ((upper, lower), order) in enumerate(product(pairs, _DOUBLES)):
            channel, point = block.place(top, left + column)
            block.store(channel, point, block.shuffle(upper, lower, order))
