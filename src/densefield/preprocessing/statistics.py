"""The statistics that a whole image would give, gathered part by part."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from densefield.images.lazy import Voxels, Window
from densefield.images.windows import sizes_of, within
from densefield.preprocessing.intensities import NonZero, Normalization, PerImage, sample_step

Scan = Callable[[Callable[[Window], object], Voxels, Window], list]
"""Calls the work on parts that together cover the window."""

Sample = tuple[np.ndarray, np.ndarray]
"""The places of some voxels in the whole sample, (n,), and their values, (C, n)."""


def scan_whole(work: Callable[[Window], object], voxels: Voxels, window: Window) -> list:
    """The `Scan` of an image that fits in memory."""
    return [work(window)]


def intensity_scales(
    image: Voxels, kinds: Sequence[Normalization], scan: Scan, window: Window
) -> list[tuple[float, float] | None]:
    """For each kind, the mean and deviation by which it scales its channel, or None if those are not the image's own.

    One channel serves every kind, as grey does a colour model.
    """
    size = math.prod(sizes_of(window))
    sample = joined(scan(partial(_read_sample, image, window, sample_step(size)), image, window))
    moments = cache(lambda: np.array(scan(partial(_moments, image), image, window)))

    def deviation_with_zeros(channel: int) -> float:
        parts = moments()[:, channel]
        return _pooled([*parts, [size - parts[:, 0].sum(), 0, 0]])[1]

    def scale(kind: Normalization, channel: int) -> tuple[float, float] | None:
        if isinstance(kind, PerImage):
            return kind.from_sample(sample[channel], partial(deviation_with_zeros, channel))
        if isinstance(kind, NonZero):
            mean, deviation = _pooled(moments()[:, channel])
            return mean, deviation or 1.0
        return None

    return [scale(kind, min(channel, len(sample) - 1)) for channel, kind in enumerate(kinds)]


def sample_of(values: np.ndarray, part: Window, window: Window, step: int) -> Sample:
    """Those of every `step`-th voxel of `window` that lie in `part`, whose `values` are (C, *part)."""
    *across, along = within(part, window)
    corners = np.ix_(*(np.arange(side.start, side.stop) for side in across), [along.start])
    starts = np.ravel_multi_index(corners, sizes_of(window)).ravel()
    first, beyond = -(-starts // step), -(-(starts + values.shape[-1]) // step)
    rows = np.repeat(np.arange(len(starts)), beyond - first)
    places = first[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
    return places, values.reshape(len(values), len(starts), -1)[:, rows, places * step - starts[rows]]


def joined(samples: Sequence[Sample]) -> np.ndarray:
    """(C, n), in the order of the image's voxels."""
    places, values = (np.concatenate(arrays, axis=-1) for arrays in zip(*samples, strict=True))
    return values[:, np.argsort(places, kind="stable")]


def _read_sample(image: Voxels, window: Window, step: int, part: Window) -> Sample:
    return sample_of(image.read(part), part, window, step)


def _moments(image: Voxels, part: Window) -> list[tuple[int, float, float]]:
    """For each channel, the count, mean and variance of the voxels that are not zero."""
    found = (channel[channel != 0].astype(np.float64) for channel in image.read(part))
    return [(values.size, values.mean(), values.var()) if values.size else (0, 0.0, 0.0) for values in found]


def _pooled(moments: Sequence | np.ndarray) -> tuple[float, float]:
    """The mean and deviation of all the parts together."""
    counts, means, variances = np.transpose(moments)
    if not counts.any():
        return 0.0, 0.0
    mean = np.average(means, weights=counts)
    return float(mean), math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
