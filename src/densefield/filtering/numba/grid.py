"""The separable Gaussian on the CPU."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.grid import Grid
from densefield.filtering.numba.runtime import (
    aligned_empty,
    aligned_zeros,
    as_array,
    as_scale,
    in_parallel,
    inlined,
    kernel,
    split,
)
from densefield.filtering.numba.vectors import lanes, load_clipped, store, store_first, zeros
from densefield.filtering.operator import scaled

# Several registers wide, so that the multiply-adds of one tap do not wait for the last.
_WIDTH = 64
_LANES = lanes(_WIDTH)
_STRIP = 8 * _WIDTH
_BAND = 8


class NumbaGrid(Grid):
    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        field = as_array(scaled(values, before))
        scale = as_scale(after, field)
        # An axis of length one in front changes nothing, and gives 1D signals their two last axes.
        shape, taps = (1, *self.shape), [np.ones(1), *self.taps]
        taps = [axis_taps.astype(field.dtype) for axis_taps in taps]
        for axis in range(len(shape) - 2):
            if taps[axis].tolist() != [1]:
                field = _along(field.reshape(-1, shape[axis], math.prod(shape[axis + 1 :])), taps[axis])
        planes = field.reshape(*values.shape[:2], -1, *shape[-2:])
        return torch.from_numpy(_in_planes(planes, taps[-2], taps[-1], scale).reshape(values.shape))


def _along(field: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Correlate the middle one of three axes."""
    result = aligned_empty(field.shape, field.dtype)
    strips = len(field) * -(-field.shape[2] // _STRIP)
    in_parallel(
        lambda part: _correlate_strips(field, taps, part.start, part.stop, result),
        split(strips, field.size // strips),
    )
    return result


def _in_planes(field: np.ndarray, y_taps: np.ndarray, x_taps: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Correlate the last two axes of (B, C, planes, Y, X), and scale the result."""
    result = aligned_empty(field.shape, field.dtype)
    columns = field.shape[-1]

    def correlate(rows: range) -> None:
        lines = aligned_zeros((_BAND, columns + len(x_taps) + 2 * _WIDTH), field.dtype)
        _correlate_rows(field, y_taps, x_taps, scale, rows.start, rows.stop, lines, result)

    in_parallel(correlate, split(field.size // columns, columns))
    return result


@inlined
def _correlate(source: np.ndarray, offset: int, stride: int, index: int, length: int, taps: np.ndarray) -> Any:
    """The weighted sum around `offset`, which is step `index` of `length` along an axis."""
    radius = len(taps) // 2
    total = zeros(source, _LANES)
    for tap in range(max(0, radius - index), min(len(taps), radius + length - index)):
        total = total + load_clipped(source, offset + (tap - radius) * stride, _LANES) * taps[np.uint64(tap)]
    return total


@kernel
def _correlate_strips(field: np.ndarray, taps: np.ndarray, start: int, stop: int, result: np.ndarray) -> None:
    # Going down one narrow strip at a time reads each value from memory once, however many taps there are.
    _, length, inner = field.shape
    strips = (inner + _STRIP - 1) // _STRIP
    for strip in range(start, stop):
        outer, first = strip // strips, strip % strips * _STRIP
        for index in range(length):
            for column in range(first, min(first + _STRIP, inner), _WIDTH):
                place = (outer * length + index) * inner + column
                store_first(result, place, _correlate(field, place, inner, index, length, taps), inner - column)


@kernel
def _correlate_rows(
    field: np.ndarray,
    y_taps: np.ndarray,
    x_taps: np.ndarray,
    scale: np.ndarray,
    start: int,
    stop: int,
    lines: np.ndarray,
    result: np.ndarray,
) -> None:
    _, channels, planes, height, columns = field.shape
    radius, rows_per_channel = len(x_taps) // 2, planes * height
    for band in range(start, stop, _BAND):
        rows, top = min(_BAND, stop - band), band % height
        # The rows of a band read mostly the same values, which then stay in the first-level cache.
        for column in range(0, columns, _WIDTH):
            y = top
            for line in range(rows):
                blurred = _correlate(field, (band + line) * columns + column, columns, y, height, y_taps)
                store(lines, line * lines.shape[1] + radius + column, blurred)
                y = y + 1 if y + 1 < height else 0
        for line in range(rows):
            row, centre = band + line, line * lines.shape[1] + radius
            # The last vector ran on into the next row; the margin must be zeros again.
            store(lines, centre + columns, zeros(lines, _LANES))
            scale_row = row // (channels * rows_per_channel) * rows_per_channel + row % rows_per_channel
            for column in range(0, columns, _WIDTH):
                blurred = _correlate(lines, centre + column, 1, radius, len(x_taps), x_taps)
                if scale.size > 0:
                    blurred = blurred * load_clipped(scale, scale_row * columns + column, _LANES)
                store_first(result, row * columns + column, blurred, columns - column)
