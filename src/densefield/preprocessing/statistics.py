"""The intensity statistics of a whole image, gathered part by part."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from densefield.images.lazy import Voxels, Window
from densefield.images.windows import sizes_of, within
from densefield.preprocessing.intensities import Clipped, Moments, NonZero, Normalization, PerImage, Scale, sample_step
from densefield.preprocessing.outliers import Limits, Tails, pooled_limits
from densefield.preprocessing.summary import ChannelSummary, summarize_channel

Scan = Callable[[Callable[[Window], object], Voxels, Window], list]
"""A function that calls the work on parts that together cover the window, and returns the results."""

Sample = tuple[np.ndarray | range, np.ndarray]
"""The places of some voxels in the whole sample, (n,), and their values, (C, n)."""


class _Part(NamedTuple):
    """What one reading of a part finds. The moments are empty but for a `NonZero` channel."""

    sample: Sample
    tails: list[Tails]
    moments: list[Moments]


class Survey:
    """The statistics of `window` of an image whose channels are normalised as `kinds` say.

    The image is read when the first is asked for, and again only for a nearly constant or a faulty channel.
    """

    def __init__(self, image: Voxels, kinds: Sequence[Normalization], scan: Scan, window: Window) -> None:
        self._image = image
        self._kinds = kinds
        self._scan = scan
        self._window = window

    def scales(self) -> list[Scale | None]:
        """Return each channel's scale, or None where its kind of normalisation needs none."""
        return [self._scale(channel, kind) for channel, kind in enumerate(self._kinds)]

    def summaries(self) -> tuple[ChannelSummary, ...]:
        return tuple(map(summarize_channel, self._sample, self._limits))

    def _scale(self, channel: int, kind: Normalization) -> Scale | None:
        if isinstance(kind, Clipped):
            return None
        limits = self._limits[channel]
        if isinstance(kind, PerImage):
            return kind.from_sample(self._sample[channel], limits, partial(self._moments, Moments.of, channel))
        if isinstance(kind, NonZero):
            return kind.from_moments(limits, self._non_zero_moments(channel))
        return Scale(*limits)

    def _non_zero_moments(self, channel: int) -> Moments:
        if any(part.tails[channel].exceed(self._limits[channel]) for part in self._parts):
            return self._moments(Moments.of_non_zero, channel)
        return Moments.pooled([part.moments[channel] for part in self._parts])

    def _moments(self, measure: Callable[[np.ndarray], Moments], channel: int) -> Moments:
        work = partial(_read_moments, self._image, measure, channel, self._limits[channel])
        return Moments.pooled(self._scan(work, self._image, self._window))

    @cached_property
    def _parts(self) -> list[_Part]:
        return self._scan(partial(_read_part, self._image, self._kinds, self._window), self._image, self._window)

    @cached_property
    def _sample(self) -> np.ndarray:
        return joined([part.sample for part in self._parts])

    @cached_property
    def _limits(self) -> list[Limits]:
        by_channel = zip(*(part.tails for part in self._parts), strict=True)
        return [pooled_limits(tails, self._window) for tails in by_channel]


def intensity_scales(
    image: Voxels, kinds: Sequence[Normalization], scan: Scan, window: Window
) -> list[tuple[float, float] | None]:
    """Return each channel's mean and deviation within `window`, or None where its normalisation needs none."""
    statistics: list[tuple[float, float] | None] = []
    for scale in Survey(image, kinds, scan, window).scales():
        if scale is None:
            statistics.append(None)
        else:
            statistics.append((scale.mean, scale.deviation))
    return statistics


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


def _read_part(image: Voxels, kinds: Sequence[Normalization], window: Window, part: Window) -> _Part:
    values = image.read(part)
    tails = []
    moments = []
    for channel, kind in zip(values, kinds, strict=True):
        tails.append(Tails.of(channel, part, window, non_zero=isinstance(kind, NonZero)))
        if isinstance(kind, NonZero):
            moments.append(Moments.of_non_zero(channel))
        else:
            moments.append(Moments(0, 0.0, 0.0))
    step = sample_step(math.prod(sizes_of(window)))
    return _Part(sample_of(values, part, window, step), tails, moments)


def _read_moments(
    image: Voxels, measure: Callable[[np.ndarray], Moments], channel: int, limits: Limits, part: Window
) -> Moments:
    return measure(limits.inliers(image.read(part)[channel]))
