"""Read and write boxes of an array that lies uncompressed in a file.

This is not a memory map, whose pages count as the process's memory, and with which a file that shrinks or a full disk
kills the process. Strides, spans and offsets are in bytes. A run is a part of a box that lies unbroken in the file.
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
# The most that is read at once, when the gaps are read too.
_LONGEST_SPAN = 2**22


@dataclass(frozen=True)
class FlatArray:
    """A `StoredArray` whose values start at `offset` in `file`."""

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
    """Read `box` from a C-ordered array of `shape` that starts at `offset` in `stream`."""
    values = np.empty(sizes_of(box), dtype)
    strides = _strides(shape, dtype.itemsize)
    offset += _box_offset(box, strides)
    axis = _first_joined_axis(values, strides, _SMALL_GAP)
    has_gaps = _span(values, strides, axis) > math.prod(values.shape[axis:]) * dtype.itemsize
    if has_gaps:
        _read_over_gaps(stream, offset, values, strides, axis)
    else:
        for start, run in _runs(values, strides, axis):
            read_into(stream, offset + start, run.data)
    return values


def read_into(stream: RawIOBase, offset: int, buffer: memoryview | bytearray) -> None:
    """Fill all of `buffer`, which a single read of an unbuffered file need not do."""
    stream.seek(offset)
    remaining = memoryview(buffer)
    while remaining:
        count = stream.readinto(remaining)
        if not count:
            raise EOFError("it ends before its voxels do")
        remaining = remaining[count:]


def runs_of(values: np.ndarray, shape: tuple[int, ...], box: Window) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the offset and the bytes of each run of `values`, which fill `box` in an array of `shape`."""
    values = np.ascontiguousarray(values)
    strides = _strides(shape, values.itemsize)
    offset = _box_offset(box, strides)
    axis = _first_joined_axis(values, strides, largest_gap=0)
    for start, run in _runs(values, strides, axis):
        yield offset + start, run


def _read_over_gaps(stream: RawIOBase, offset: int, values: np.ndarray, strides: tuple[int, ...], axis: int) -> None:
    """Fill `values` by reading several rows at once, with the small gaps that lie between them from `axis` on."""
    buffer = np.empty(min(_span(values, strides, axis), _LONGEST_SPAN), np.uint8)
    while _span(values, strides, axis + 1) > _LONGEST_SPAN:
        axis += 1
    # From here on, a row is all that has one index along `axis`.
    row_span = _span(values, strides, axis + 1)
    row_stride = strides[axis]
    rows_at_once = max((_LONGEST_SPAN - row_span) // row_stride, 1)
    outer_shape = values.shape[:axis]
    for index, start in zip(np.ndindex(outer_shape), _offsets(outer_shape, strides[:axis]), strict=True):
        for first_row in range(0, values.shape[axis], rows_at_once):
            rows = values[index][first_row : first_row + rows_at_once]
            length = (len(rows) - 1) * row_stride + row_span
            read_into(stream, offset + start + first_row * row_stride, buffer[:length].data)
            rows[...] = np.ndarray(rows.shape, values.dtype, buffer, strides=strides[axis:])


def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _box_offset(box: Window, strides: tuple[int, ...]) -> int:
    return sum(side.start * stride for side, stride in zip(box, strides, strict=True))


def _span(values: np.ndarray, strides: tuple[int, ...], first_axis: int) -> int:
    """Return how many bytes of the file the axes of `values` from `first_axis` on cover, gaps included."""
    return values.itemsize + sum((values.shape[axis] - 1) * strides[axis] for axis in range(first_axis, values.ndim))


def _first_joined_axis(values: np.ndarray, strides: tuple[int, ...], largest_gap: int) -> int:
    """Return the first axis from which on the file has no gap wider than `largest_gap` between `values`."""
    for axis in reversed(range(values.ndim)):
        gap = strides[axis] - _span(values, strides, axis + 1)
        if values.shape[axis] > 1 and gap > largest_gap:
            return axis + 1
    return 0


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[int]:
    """Iterate over the offset of every index in `shape`, in C order."""
    offsets_by_axis = [range(0, size * stride, stride) for size, stride in zip(shape, strides, strict=True)]
    return map(sum, product(*offsets_by_axis))


def _runs(values: np.ndarray, strides: tuple[int, ...], axis: int) -> Iterator[tuple[int, np.ndarray]]:
    """Iterate over the offset and the bytes of each run, given that `values` have no gaps from `axis` on."""
    outer_shape = values.shape[:axis]
    runs = values.reshape(math.prod(outer_shape), -1).view(np.uint8)
    return zip(_offsets(outer_shape, strides[:axis]), runs, strict=True)
