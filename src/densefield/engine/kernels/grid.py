"""Correlates the axes of an image with their taps, for the separable Gaussian. Outside the image are zeros."""

from typing import Any

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.moves import Pointer, at, load, load_first, prefetch, store, store_first
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import has_wide_registers, lanes, zeros

# Floats in a register. Each loop keeps eight registers of sums, and more would spill.
REGISTER = 16 if has_wide_registers() else 8
# Across rows, a band of four results shares each value that is read.
BAND = 4
_ACROSS = 2 * REGISTER
_ACROSS_LANES = lanes(_ACROSS)
# Along a row, taps that lie one register apart share their values.
ALONG = 4 * REGISTER
_ALONG_LANES = lanes(ALONG)
# A strip of this many columns stays in the cache, however many taps there are.
STRIP_COLUMNS = 2048


@inlined
def _correlate_across(
    source: Pointer, scale: Pointer, scaled: bool, stride: int, count: int, top: int, length: int, taps: np.ndarray
) -> tuple[Any, Any, Any, Any]:
    """Correlate across rows, for `count` columns of the four rows from `top`. `taps` has three zeros at each end."""
    radius = len(taps) // 2 - (BAND - 1)
    a = b = c = d = zeros(source, _ACROSS_LANES)
    start = max(0, top - radius)
    stop = min(length, top + BAND + radius)
    if scaled or count < _ACROSS:
        for row in range(start, stop):
            value = load_first(source, row * stride, _ACROSS_LANES, count)
            tap = at(taps, row - top + radius)
            if scaled:
                value = value * load_first(scale, row * stride, _ACROSS_LANES, count)
            a = a + value * tap[3]
            b = b + value * tap[2]
            c = c + value * tap[1]
            d = d + value * tap[0]
    else:  # the usual case, which runs a third faster without those branches
        for row in range(start, stop):
            value = load(source, row * stride, _ACROSS_LANES)
            tap = at(taps, row - top + radius)
            a = a + value * tap[3]
            b = b + value * tap[2]
            c = c + value * tap[1]
            d = d + value * tap[0]
    return a, b, c, d


@inlined
def _correlate_along(line: Pointer, taps: np.ndarray) -> Any:
    """Correlate along a row, for one vector of results. `line` points at the first value that they need."""
    near = far = zeros(line, _ALONG_LANES)
    tap = at(taps, 0)
    for start in range(0, len(taps), 2 * REGISTER):
        stop = min(start + REGISTER, len(taps))
        paired = max(start, min(stop, len(taps) - REGISTER))
        for offset in range(start, paired):
            near = near + load(line, offset, _ALONG_LANES) * tap[offset]
            far = far + load(line, offset + REGISTER, _ALONG_LANES) * tap[offset + REGISTER]
        for offset in range(paired, stop):
            near = near + load(line, offset, _ALONG_LANES) * tap[offset]
    return near + far


@kernel
def correlate_strip(
    job: int, thread: int, field: np.ndarray, scale: np.ndarray, taps: np.ndarray, result: np.ndarray
) -> None:
    """Correlate the last axis but one, for one strip of columns."""
    _, channels, outer, length, inner = field.shape
    sheet, strip = divmod(job, (inner + STRIP_COLUMNS - 1) // STRIP_COLUMNS)
    item = sheet // (channels * outer)
    offset = sheet * length * inner
    scale_offset = (item * outer + sheet % outer) * length * inner
    for top in range(0, length, BAND):
        for column in range(strip * STRIP_COLUMNS, min((strip + 1) * STRIP_COLUMNS, inner), _ACROSS):
            source = at(field, offset + column)
            gains = at(scale, scale_offset + column)
            count = inner - column
            a, b, c, d = _correlate_across(source, gains, scale.size > 0, inner, count, top, length, taps)
            target = at(result, offset + top * inner + column)
            for row in range(top, top + BAND):
                prefetch(field, offset + (row + len(taps) // 2 + 1) * inner + column, _ACROSS_LANES)
                prefetch(result, offset + (row + BAND) * inner + column, _ACROSS_LANES)
            store_first(target, 0, a, count)
            # A row beyond the last gets a count of zero, and so is not written.
            store_first(target, inner, b, count if top + 1 < length else 0)
            store_first(target, 2 * inner, c, count if top + 2 < length else 0)
            store_first(target, 3 * inner, d, count if top + 3 < length else 0)


@kernel
def correlate_bands(
    job: int,
    thread: int,
    bands_in_job: int,
    field: np.ndarray,
    before: np.ndarray,
    y_taps: np.ndarray,
    x_taps: np.ndarray,
    after: np.ndarray,
    scratch: np.ndarray,
    pitch: int,
    result: np.ndarray,
) -> None:
    """Correlate the last two axes, for a run of one channel's bands. In between, a band lies in zero-padded lines."""
    _, channels, planes, height, columns = field.shape
    bands = (height + BAND - 1) // BAND
    radius = len(x_taps) // 2
    lines = at(scratch, thread * scratch.shape[1] + (radius + REGISTER - 1) // REGISTER * REGISTER)
    # Channels vary fastest, so that a thread's share is one part of the image, as in the lattice's kernels.
    item, section = divmod(job // channels, (planes * bands + bands_in_job - 1) // bands_in_job)
    for band in range(section * bands_in_job, min((section + 1) * bands_in_job, planes * bands)):
        plane = band // bands
        top = band % bands * BAND
        offset = ((item * channels + job % channels) * planes + plane) * height * columns
        scale_offset = (item * planes + plane) * height * columns
        for column in range(0, columns, _ACROSS):
            source = at(field, offset + column)
            gains = at(before, scale_offset + column)
            a, b, c, d = _correlate_across(
                source, gains, before.size > 0, columns, columns - column, top, height, y_taps
            )
            store(lines, column, a)
            store(lines, pitch + column, b)
            store(lines, 2 * pitch + column, c)
            store(lines, 3 * pitch + column, d)
        for line in range(min(BAND, height - top)):
            for column in range(0, columns, ALONG):
                place = (top + line) * columns + column
                blurred = _correlate_along(at(lines, line * pitch + column - radius), x_taps)
                prefetch(field, offset + place + (len(y_taps) // 2 + 1 + BAND) * columns, _ALONG_LANES)
                prefetch(result, offset + place + 2 * BAND * columns, _ALONG_LANES)
                if after.size > 0:
                    prefetch(after, scale_offset + place + 2 * BAND * columns, _ALONG_LANES)
                    blurred = blurred * load_first(after, scale_offset + place, _ALONG_LANES, columns - column)
                store_first(result, offset + place, blurred, columns - column)
