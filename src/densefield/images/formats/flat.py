"""Boxes of an array that lies uncompressed in a file.

Not a memory map: its pages count as the process's memory, and a file that shrinks or a full disk kills the process.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from io import RawIOBase
from itertools import product

import numpy as np

from densefield.images.formats.stamp import Stamp
from densefield.images.lazy import Window
from densefield.images.windows import sizes_of

# Reading over a gap of this many bytes costs less than another call to the system.
_SMALL_GAP = 8192
_LONGEST_SPAN = 2**22


@dataclass(frozen=True)
class FlatArray:
    file: Stamp
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool = False

    @property
    def block(self) -> tuple[int, ...]:
        return (1,) * len(self.shape)

    def read(self, box: Window) -> np.ndarray:
        self.file.check()
        with self.file.path.open("rb", buffering=0) as stream:
            if self.is_fortran:
                return read_box(stream, self.offset, self.shape[::-1], self.dtype, box[::-1]).T
            return read_box(stream, self.offset, self.shape, self.dtype, box)


def read_box(stream: RawIOBase, offset: int, shape: tuple[int, ...], dtype: np.dtype, box: Window) -> np.ndarray:
    values, strides = np.empty(sizes_of(box), dtype), _strides(shape, dtype.itemsize)
    offset += sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    axis, span = _joined(values, strides, _SMALL_GAP)
    if span == math.prod(values.shape[axis:]) * dtype.itemsize:
        for start, run in _runs(values, strides, axis):
            read_into(stream, offset + start, run.data)
        return values
    # Rows with small gaps between them are read several at once, gaps and all.
    while (inner := _span(values.shape[axis + 1 :], strides[axis + 1 :], dtype.itemsize)) > _LONGEST_SPAN:
        axis += 1
    count = max((_LONGEST_SPAN - inner) // strides[axis], 1)
    buffer = np.empty(min(span, _LONGEST_SPAN), np.uint8)
    for index, start in zip(np.ndindex(values.shape[:axis]), _starts(values.shape[:axis], strides), strict=True):
        for first in range(0, values.shape[axis], count):
            part = values[index][first : first + count]
            length = _span(part.shape, strides[axis:], dtype.itemsize)
            read_into(stream, offset + start + first * strides[axis], buffer[:length].data)
            part[...] = np.ndarray(part.shape, dtype, buffer, strides=strides[axis:])
    return values


def read_into(stream: RawIOBase, offset: int, buffer: memoryview | bytearray) -> None:
    stream.seek(offset)
    rest = memoryview(buffer)
    while rest:
        if not (count := stream.readinto(rest)):
            raise EOFError("it ends before its voxels do")
        rest = rest[count:]


def runs_of(values: np.ndarray, shape: tuple[int, ...], box: Window) -> Iterator[tuple[int, np.ndarray]]:
    """The bytes of `values`, which fill `box` in an array of `shape`, in unbroken runs with their offsets."""
    values, strides = np.ascontiguousarray(values), _strides(shape, values.itemsize)
    offset = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    return ((offset + start, run) for start, run in _runs(values, strides, _joined(values, strides, 0)[0]))


def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _span(sizes: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    return itemsize + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _joined(values: np.ndarray, strides: tuple[int, ...], gap: int) -> tuple[int, int]:
    """The first axis from which on the file has no wider gaps between `values`, and the bytes that those axes span."""
    axis, span = values.ndim, values.itemsize
    while axis and (values.shape[axis - 1] == 1 or strides[axis - 1] - span <= gap):
        axis -= 1
        span += (values.shape[axis] - 1) * strides[axis]
    return axis, span


def _starts(sizes: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[int]:
    return map(sum, product(*(range(0, size * step, step) for size, step in zip(sizes, strides, strict=False))))


def _runs(values: np.ndarray, strides: tuple[int, ...], axis: int) -> Iterator[tuple[int, np.ndarray]]:
    rows = values.reshape(math.prod(values.shape[:axis]), -1).view(np.uint8)
    return zip(_starts(values.shape[:axis], strides), rows, strict=True)
