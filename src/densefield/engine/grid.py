"""The Gaussian over position alone, on the CPU. It is separable, so each axis is correlated with its own taps."""

import math

import numpy as np

from densefield.engine.kernels.grid import ALONG, BAND, REGISTER, STRIP_COLUMNS, correlate_bands, correlate_strip
from densefield.engine.memory import aligned_empty, as_scale, ceil_div, scratch_for
from densefield.engine.operator import ArrayOperator

_NUMBERS_IN_JOB = 2**15


class ArrayGrid(ArrayOperator):
    """Correlates each axis of `shape` with its symmetric `taps`, with zeros outside. It is its own adjoint."""

    def __init__(self, shape: tuple[int, ...], taps: list[np.ndarray]) -> None:
        self.shape = shape
        self.taps = taps
        # An axis of length one in front changes nothing, and gives 1D signals their two last axes.
        self._lengths = (1, *shape)
        zeros = np.zeros(BAND - 1)
        self._padded_taps = [np.concatenate([zeros, row, zeros]) for row in [[1], *taps[:-1]]]
        # Only the last two axes are done together. With thick slices, the others often need nothing.
        self._outer_axes = [axis for axis, row in enumerate(taps[:-2], start=1) if row.tolist() != [1]]
        self._spare = np.empty(0)

    def row_sums(self, valid: np.ndarray | None, like: np.ndarray) -> np.ndarray:
        if valid is not None:
            return super().row_sums(valid, like)
        # Without a mask, the sums are an outer product of each axis's own.
        axis_sums = []
        for length, taps in zip(self.shape, self.taps, strict=True):
            radius = len(taps) // 2
            axis_sums.append(np.convolve(np.ones(length), taps)[radius : radius + length])
        outer = np.ones((len(like), 1))
        for factor in axis_sums[:-1]:
            outer = np.outer(outer, factor).reshape(-1, 1)
        inner = axis_sums[-1]
        sums = aligned_empty((len(outer), len(inner)), like.dtype)
        np.multiply(outer.astype(like.dtype), inner.astype(like.dtype), out=sums)
        return sums.reshape(len(like), 1, -1)

    def multiply_into(
        self, values: np.ndarray, before: np.ndarray | None, after: np.ndarray | None, adjoint: bool, result: np.ndarray
    ) -> None:
        if self._outer_axes and (self._spare.shape, self._spare.dtype) != (values.shape, values.dtype):
            self._spare = aligned_empty(values.shape, values.dtype)
        for index, axis in enumerate(self._outer_axes):
            # The two arrays take turns, so that the last outer axis goes to the spare one.
            remaining = len(self._outer_axes) - index
            target = self._spare if remaining % 2 == 1 else result
            self._correlate_outer_axis(values, before, axis, target)
            values = target
            before = None
        self._correlate_last_two_axes(values, before, after, result)

    def _correlate_outer_axis(
        self, values: np.ndarray, before: np.ndarray | None, axis: int, result: np.ndarray
    ) -> None:
        batch, channels, _ = values.shape
        columns = math.prod(self._lengths[axis + 1 :])
        field = values.reshape(batch, channels, -1, self._lengths[axis], columns)
        jobs = math.prod(field.shape[:3]) * ceil_div(columns, STRIP_COLUMNS)
        taps = self._padded_taps[axis].astype(values.dtype)
        correlate_strip(jobs, field, as_scale(before, values.dtype), taps, result)

    def _correlate_last_two_axes(
        self, values: np.ndarray, before: np.ndarray | None, after: np.ndarray | None, result: np.ndarray
    ) -> None:
        dtype = values.dtype
        batch, channels, _ = values.shape
        height, columns = self._lengths[-2:]
        field = values.reshape(batch, channels, -1, height, columns)
        y_taps = self._padded_taps[-1].astype(dtype)
        x_taps = self.taps[-1].astype(dtype)

        bands = field.shape[2] * ceil_div(height, BAND)
        bands_in_job = ceil_div(_NUMBERS_IN_JOB, BAND * columns)
        jobs = batch * channels * ceil_div(bands, bands_in_job)
        pitch = ceil_div(columns + len(x_taps) + ALONG, REGISTER) * REGISTER  # from one line of scratch to the next
        scratch = scratch_for(jobs, (BAND + 1) * pitch, dtype)
        correlate_bands(
            jobs, bands_in_job, field, as_scale(before, dtype), y_taps, x_taps, as_scale(after, dtype), scratch, pitch,
            result, max_threads=len(scratch),
        )  # fmt: skip
