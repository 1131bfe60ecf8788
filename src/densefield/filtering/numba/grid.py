"""The separable Gaussian on the CPU."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.grid import Grid
from densefield.filtering.numba.memory import aligned_empty, as_array, as_scale
from densefield.filtering.numba.moves import Pointer, at, load, load_first, prefetch, store, store_first
from densefield.filtering.numba.operator import NumbaOperator
from densefield.filtering.numba.runtime import inlined, kernel
from densefield.filtering.numba.threads import scratch_for
from densefield.filtering.numba.vectors import has_wide_registers, lanes, zeros

# Floats in a register. Each loop keeps eight registers of sums, and more would spill.
_REGISTER = 16 if has_wide_registers() else 8
# Across rows, four results share each value that is read.
_BAND, _ACROSS = 4, 2 * _REGISTER
# Along a row, taps that lie one register apart share theirs.
_ALONG = 4 * _REGISTER
_ACROSS_LANES, _ALONG_LANES = lanes(_ACROSS), lanes(_ALONG)
_NUMBERS_IN_JOB = 2**15
_STRIP = 2048


class NumbaGrid(NumbaOperator, Grid):
    def __init__(self, shape: tuple[int, ...], taps: list[np.ndarray]) -> None:
        super().__init__(shape, taps)
        # An axis of length one in front changes nothing, and gives 1D signals their two last axes.
        self._lengths = (1, *shape)
        self._padded = [np.concatenate([np.zeros(_BAND - 1), row, np.zeros(_BAND - 1)]) for row in [[1], *taps[:-1]]]
        # Only the last two axes are done together. With thick slices, the others often need nothing.
        self._outer = [axis for axis, row in enumerate(taps[:-2], start=1) if row.tolist() != [1]]
        self._spare = np.empty(0)

    def row_sums(self, valid: Tensor | None, like: Tensor) -> Tensor:
        if valid is not None:
            return super().row_sums(valid, like)
        dtype = as_array(like[:0]).dtype
        factors: list[Any] = [np.ones(len(like))]
        for length, taps in zip(self.shape, self.taps, strict=True):
            factors.append(np.convolve(np.ones(length), taps)[len(taps) // 2 :][:length])
        outer, inner = reduce(np.outer, factors[:-1]).reshape(-1, 1), factors[-1]
        sums = aligned_empty((len(outer), len(inner)), dtype)
        np.multiply(outer.astype(dtype), inner.astype(dtype), out=sums)
        return torch.from_numpy(sums.reshape(len(like), 1, -1))

    def apply(
        self, values: np.ndarray, before: Tensor | None, after: Tensor | None, adjoint: bool, result: np.ndarray
    ) -> None:
        dtype, (batch, channels, _) = values.dtype, values.shape
        if self._outer and (self._spare.shape, self._spare.dtype) != (values.shape, dtype):
            self._spare = aligned_empty(values.shape, dtype)
        for remaining, axis in zip(range(len(self._outer), 0, -1), self._outer, strict=True):
            target = self._spare if remaining % 2 else result
            view = (batch, channels, -1, self._lengths[axis], math.prod(self._lengths[axis + 1 :]))
            field, taps = values.reshape(view), self._padded[axis].astype(dtype)
            jobs = math.prod(field.shape[:3]) * -(-view[-1] // _STRIP) if field.size > 0 else 0
            _correlate_strip(jobs, field, as_scale(before, dtype), taps, target)
            values, before = target, None

        height, columns = self._lengths[-2:]
        field = values.reshape(batch, channels, -1, height, columns)
        bands, run = field.shape[2] * -(-height // _BAND), -(-_NUMBERS_IN_JOB // (_BAND * columns))
        jobs = batch * channels * -(-bands // run)
        pitch = -(-(columns + len(self.taps[-1]) + _ALONG) // _REGISTER) * _REGISTER
        _correlate_bands(
            jobs, run, field, as_scale(before, dtype), self._padded[-1].astype(dtype), self.taps[-1].astype(dtype),
            as_scale(after, dtype), scratch_for(jobs, (_BAND + 1, pitch), dtype), pitch, result,
        )  # fmt: skip


@inlined
def _across(
    source: Pointer, scale: Pointer, scaled: bool, stride: int, count: int, top: int, length: int, taps: np.ndarray
) -> tuple[Any, Any, Any, Any]:
    """Results for the four rows from `top`, in the first `count` columns. `taps` has three zeros at each end."""
    radius = len(taps) // 2 - (_BAND - 1)
    a = b = c = d = zeros(source, _ACROSS_LANES)
    start, stop = max(0, top - radius), min(length, top + _BAND + radius)
    if scaled or count < _ACROSS:
        for row in range(start, stop):
            value, tap = load_first(source, row * stride, _ACROSS_LANES, count), at(taps, row - top + radius)
            if scaled:
                value = value * load_first(scale, row * stride, _ACROSS_LANES, count)
            a, b, c, d = a + value * tap[3], b + value * tap[2], c + value * tap[1], d + value * tap[0]
    else:  # the usual case, which runs a third faster without those branches
        for row in range(start, stop):
            value, tap = load(source, row * stride, _ACROSS_LANES), at(taps, row - top + radius)
            a, b, c, d = a + value * tap[3], b + value * tap[2], c + value * tap[1], d + value * tap[0]
    return a, b, c, d


@inlined
def _along(line: Pointer, taps: np.ndarray) -> Any:
    near = far = zeros(line, _ALONG_LANES)
    tap = at(taps, 0)
    for start in range(0, len(taps), 2 * _REGISTER):
        stop = min(start + _REGISTER, len(taps))
        paired = max(start, min(stop, len(taps) - _REGISTER))
        for offset in range(start, paired):
            near = near + load(line, offset, _ALONG_LANES) * tap[offset]
            far = far + load(line, offset + _REGISTER, _ALONG_LANES) * tap[offset + _REGISTER]
        for offset in range(paired, stop):
            near = near + load(line, offset, _ALONG_LANES) * tap[offset]
    return near + far


@kernel
def _correlate_strip(
    job: int, thread: int, field: np.ndarray, scale: np.ndarray, taps: np.ndarray, result: np.ndarray
) -> None:
    """Go down the last axis but one. A narrow strip stays in the cache however many taps there are."""
    _, channels, outer, length, inner = field.shape
    sheet, strip = divmod(job, (inner + _STRIP - 1) // _STRIP)
    offset, scale_offset = (
        sheet * length * inner,
        (sheet // (channels * outer) * outer + sheet % outer) * length * inner,
    )
    for top in range(0, length, _BAND):
        for column in range(strip * _STRIP, min((strip + 1) * _STRIP, inner), _ACROSS):
            source, gains, count = at(field, offset + column), at(scale, scale_offset + column), inner - column
            a, b, c, d = _across(source, gains, scale.size > 0, inner, count, top, length, taps)
            target = at(result, offset + top * inner + column)
            for row in range(top, top + _BAND):
                prefetch(field, offset + (row + len(taps) // 2 + 1) * inner + column, _ACROSS_LANES)
                prefetch(result, offset + (row + _BAND) * inner + column, _ACROSS_LANES)
            store_first(target, 0, a, count)
            store_first(target, inner, b, count if top + 1 < length else 0)
            store_first(target, 2 * inner, c, count if top + 2 < length else 0)
            store_first(target, 3 * inner, d, count if top + 3 < length else 0)


@kernel
def _correlate_bands(
    job: int,
    thread: int,
    run: int,
    field: np.ndarray,
    before: np.ndarray,
    y_taps: np.ndarray,
    x_taps: np.ndarray,
    after: np.ndarray,
    scratch: np.ndarray,
    pitch: int,
    result: np.ndarray,
) -> None:
    """The last two axes, for a run of one channel's bands. In between, a band lies in lines padded with zeros."""
    _, channels, planes, height, columns = field.shape
    bands, radius = (height + _BAND - 1) // _BAND, len(x_taps) // 2
    lines = at(scratch, thread * scratch.shape[1] + (radius + _REGISTER - 1) // _REGISTER * _REGISTER)
    # Channels vary fastest, so that a thread's share is one part of the image, as in the lattice's kernels.
    item, section = divmod(job // channels, (planes * bands + run - 1) // run)
    for band in range(section * run, min((section + 1) * run, planes * bands)):
        plane, top = band // bands, band % bands * _BAND
        offset = ((item * channels + job % channels) * planes + plane) * height * columns
        scale_offset = (item * planes + plane) * height * columns
        for column in range(0, columns, _ACROSS):
            source, gains = at(field, offset + column), at(before, scale_offset + column)
            a, b, c, d = _across(source, gains, before.size > 0, columns, columns - column, top, height, y_taps)
            store(lines, column, a)
            store(lines, pitch + column, b)
            store(lines, 2 * pitch + column, c)
            store(lines, 3 * pitch + column, d)
        for line in range(min(_BAND, height - top)):
            for column in range(0, columns, _ALONG):
                place, blurred = (
                    (top + line) * columns + column,
                    _along(at(lines, line * pitch + column - radius), x_taps),
                )
                prefetch(field, offset + place + (len(y_taps) // 2 + 1 + _BAND) * columns, _ALONG_LANES)
                prefetch(result, offset + place + 2 * _BAND * columns, _ALONG_LANES)
                if after.size > 0:
                    prefetch(after, scale_offset + place + 2 * _BAND * columns, _ALONG_LANES)
                    blurred = blurred * load_first(after, scale_offset + place, _ALONG_LANES, columns - column)
                store_first(result, offset + place, blurred, columns - column)
