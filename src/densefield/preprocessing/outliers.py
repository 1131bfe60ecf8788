"""The limits beyond which a voxel is taken for a fault of the detector: saturated, hot or dead.

The bulk of an image reaches as far as more than a few touching voxels do, so a small bright structure belongs to it,
and lone voxels do not. A scan with no voxel far beyond its bulk is clean, and stays exactly as it is.
In any other, the voxels beyond the limits are clipped to them, and left out of the mean and the deviation.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from densefield.images.lazy import Window, whole
from densefield.images.windows import sizes_of, within

# Both are distances from the bulk, in its own widths. The brightest voxel of clean MRI has been seen at 1.2.
_FARTHEST_CLEAN = 2.0
_CLIPPED_TO = 1.0  # where a voxel still stands out, in case it is signal
_MOST_TOUCHING = 8  # a bright structure of more voxels belongs to the bulk
_MOST_LONE = 1024  # at each end. Only so many extreme voxels are kept, so any further ones count as the bulk.


class Limits(NamedTuple):
    """The range that a channel is clipped to. Without outliers, these are its least and greatest values."""

    low: float
    high: float

    def inliers(self, values: np.ndarray) -> np.ndarray:
        """Return `values` itself if all lie within the limits, and otherwise a flat array of those that do."""
        low, high = np.array(self, np.float64)
        if low <= values.min() and values.max() <= high:
            return values
        return values[(values >= low) & (values <= high)]


class Tail(NamedTuple):
    """All the voxels above the value `floor`. Their `places` are flat indices, as `_places` gives them."""

    floor: float
    values: np.ndarray
    places: np.ndarray

    @property
    def top(self) -> float:
        return float(self.values.max(initial=self.floor))


class Tails(NamedTuple):
    """The darkest voxels of a part of one channel, negated, and the brightest."""

    dark: Tail
    bright: Tail

    @classmethod
    def of(cls, values: np.ndarray, part: Window, window: Window, *, non_zero: bool = False) -> "Tails":
        """Find them among the `values` of `part`. With `non_zero`, zeros are no part of the image."""
        count = _tail_length(window)
        flat = values.reshape(-1)
        # A sample gives a floor that few voxels pass, so that the image need not be sorted or copied.
        sample = flat[:: max(1, math.isqrt(flat.size // count))].astype(np.float64)
        if non_zero:
            sample = sample[sample != 0]
        tails = []
        for sign, is_beyond in ((-1, np.less), (1, np.greater)):
            floor = _nth_greatest(sign * sample, count)
            is_in_tail = is_beyond(flat, np.float64(sign * floor))
            if non_zero:
                is_in_tail &= flat != 0
            indices = np.flatnonzero(is_in_tail)
            tail = _shortened(Tail(floor, sign * flat[indices].astype(np.float64), indices), count)
            tails.append(tail._replace(places=_places(tail.places, part, window)))
        return cls(*tails)

    def exceed(self, limits: Limits) -> bool:
        return -self.dark.top < limits.low or self.bright.top > limits.high


def limits_of(channel: np.ndarray, *, non_zero: bool = False) -> Limits:
    """Return the limits of a (*S) channel in memory."""
    window = whole(channel.shape)
    return pooled_limits([Tails.of(channel, window, window, non_zero=non_zero)], window)


def pooled_limits(parts: Sequence[Tails], window: Window) -> Limits:
    """Return the limits of a channel from the tails of its parts. They do not depend on how it was cut."""
    dark = _pooled([part.dark for part in parts], _tail_length(window))
    bright = _pooled([part.bright for part in parts], _tail_length(window))
    if bright.top == -math.inf:  # all its voxels are zeros that do not count
        return Limits(0.0, 0.0)
    extremes = Limits(-dark.top, bright.top)
    # The bulk reaches at least to the floors, which settles most scans.
    if _limits_around(-dark.floor, bright.floor, extremes) == extremes and -dark.floor < bright.floor:
        return extremes
    return _limits_around(-_end_of_bulk(dark, window), _end_of_bulk(bright, window), extremes)


def _limits_around(low: float, high: float, extremes: Limits) -> Limits:
    if high <= low:  # on a blank ground, lone voxels are all that there is to see
        return extremes
    width = high - low
    limits = extremes
    if extremes.low < low - _FARTHEST_CLEAN * width:
        limits = limits._replace(low=low - _CLIPPED_TO * width)
    if extremes.high > high + _FARTHEST_CLEAN * width:
        limits = limits._replace(high=high + _CLIPPED_TO * width)
    return limits


def _end_of_bulk(tail: Tail, window: Window) -> float:
    """Return the greatest value that more than a few voxels reach together with a neighbour."""
    if len(tail.values) == 0:
        return tail.floor
    order = np.argsort(tail.places)
    places = tail.places[order]
    values = tail.values[order]
    row = sizes_of(window)[-1] + 1
    neighbours = np.full(len(values), -np.inf)
    # Only neighbours within a slice count, since a camera's hot pixel is there in every slice.
    for down, across in product((-1, 0, 1), repeat=2):
        if down or across:
            wanted = places + down * row + across
            found = np.searchsorted(places, wanted).clip(max=len(places) - 1)
            neighbours = np.maximum(neighbours, np.where(places[found] == wanted, values[found], -np.inf))
    few = min(_MOST_TOUCHING, math.prod(sizes_of(window)) // 100)
    return max(tail.floor, _nth_greatest(np.minimum(values, neighbours), few + 1))


def _tail_length(window: Window) -> int:
    return min(_MOST_LONE, math.prod(sizes_of(window)) // 8 + 1)


def _places(indices: np.ndarray, part: Window, window: Window) -> np.ndarray:
    """Turn flat indices in `part` into those in `window`, with a gap after each row and slice to keep them apart."""
    in_part = np.unravel_index(indices, sizes_of(part))
    in_window = [along + side.start for along, side in zip(in_part, within(part, window), strict=True)]
    return np.ravel_multi_index(in_window, [size + 1 for size in sizes_of(window)])


def _pooled(tails: Sequence[Tail], count: int) -> Tail:
    floor = max(tail.floor for tail in tails)
    values = np.concatenate([tail.values for tail in tails])
    places = np.concatenate([tail.places for tail in tails])
    return _shortened(Tail(floor, values, places), count)


def _shortened(tail: Tail, count: int) -> Tail:
    """Raise the floor to the `count`-th greatest value."""
    floor = max(tail.floor, _nth_greatest(tail.values, count))
    is_kept = tail.values > floor
    return Tail(floor, tail.values[is_kept], tail.places[is_kept])


def _nth_greatest(values: np.ndarray, rank: int) -> float:
    if len(values) < rank:
        return -math.inf
    return float(np.partition(values, -rank)[-rank])
