"""The intensity statistics of a whole image, gathered part by part."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from densefield.images.lazy import Voxels, Window
from densefield.images.windows import sizes_of, within
from densefield.preprocessing.intensities import Moments, NonZero, Normalization, PerImage, sample_step

Scan = Callable[[Callable[[Window], object], Voxels, Window], list]
"""A function that calls the work on parts that together cover the window, and returns the results."""

Sample = tuple[np.ndarray | range, np.ndarray]
"""The places of some voxels in the whole sample, (n,), and their values, (C, n)."""


def intensity_scales(
    image: Voxels, kinds: Sequence[Normalization], scan: Scan, window: Window
) -> list[tuple[float, float] | None]:
    """Return each channel's mean and deviation within `window`, or None where its kind of normalisation needs none.

    The image is read only for what the kinds need, and at most once for each statistic.
    """

    @cache
    def sample() -> np.ndarray:
        step = sample_step(math.prod(sizes_of(window)))
        return joined(scan(partial(_read_sample, image, window, step), image, window))

    @cache
    def moments_of_parts(measure: Callable[[np.ndarray], Moments]) -> list[list[Moments]]:
        return scan(partial(_read_moments, image, measure), image, window)

    def moments(measure: Callable[[np.ndarray], Moments], channel: int) -> Moments:
        return Moments.pooled([part[channel] for part in moments_of_parts(measure)])

    scales: list[tuple[float, float] | None] = []
    for channel, kind in enumerate(kinds):
        if isinstance(kind, PerImage):
            scales.append(kind.from_sample(sample()[channel], partial(moments, Moments.of, channel)))
        elif isinstance(kind, NonZero):
            scales.append(kind.from_moments(moments(Moments.of_non_zero, channel)))
        else:
            scales.append(None)
    return scales


def scan_whole(work: Callable[[Window], object], voxels: Voxels, window: Window) -> list:
    """The `Scan` for an image that fits in memory: the window is its one part."""
    return [work(window)]


def sample_of(values: np.ndarray, part: Window, window: Window, step: int) -> Sample:
    """Of every `step`-th voxel of `window`, return those that lie in `part`, whose `values` are (C, *part)."""
    if part == window:  # an image in memory, for which the arithmetic below would take several times its size
        sampled = values.reshape(len(values), -1)[:, ::step]
        return range(sampled.shape[1]), sampled
    # A row of the part is a run of consecutive voxels in the flattened window.
    *across, along = within(part, window)
    row_indices = np.ix_(*(np.arange(side.start, side.stop) for side in across), [along.start])
    row_starts = np.ravel_multi_index(row_indices, sizes_of(window)).ravel()
    first_places = _divide_up(row_starts, step)
    counts = _divide_up(row_starts + values.shape[-1], step) - first_places
    # From here on, each array has one entry for each sampled voxel.
    rows = np.repeat(np.arange(len(row_starts)), counts)
    places = first_places[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
    columns = places * step - row_starts[rows]
    return places, values.reshape(len(values), len(row_starts), -1)[:, rows, columns]


def joined(samples: Sequence[Sample]) -> np.ndarray:
    """Return the values of all the samples as (C, n), in the order of the image's voxels."""
    if len(samples) == 1:
        return samples[0][1]
    places = np.concatenate([places for places, _ in samples])
    values = np.concatenate([values for _, values in samples], axis=1)
    return values[:, np.argsort(places, kind="stable")]


def _divide_up(numbers: np.ndarray, divisor: int) -> np.ndarray:
    return (numbers + divisor - 1) // divisor


def _read_sample(image: Voxels, window: Window, step: int, part: Window) -> Sample:
    return sample_of(image.read(part), part, window, step)


def _read_moments(image: Voxels, measure: Callable[[np.ndarray], Moments], part: Window) -> list[Moments]:
    return [measure(channel) for channel in image.read(part)]
