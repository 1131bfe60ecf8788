"""A few figures that tell on what scale a scan's intensities are, whatever part of the body or sample it shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from densefield.images.image import RGB, Image
from densefield.preprocessing.intensities import intensity_sample, sample_step
from densefield.preprocessing.outliers import Limits, limits_of

_SAMPLE = 2**15
_END = 0.005  # the share of the values at each end that the figures leave out
_FEW = 8
# DICOM's "other" and "secondary capture" say nothing of how the scan was made.
_VAGUE_MODALITIES = ("OT", "SC")

# In Hounsfield units.
_AIR_AND_LUNG = (-1100, -750)
_BETWEEN_AIR_AND_TISSUE = (-650, -300)
_LOWEST_TISSUE = -500
_SOFT_TISSUE = (-200, 300)
# Scanners store CT this much higher, to keep it above zero. Air and soft tissue then lie in these ranges.
_STORAGE_OFFSET = 1024
_STORED_AIR = (-100, 32)
_STORED_SOFT_TISSUE = (900, 1130)


@dataclass(frozen=True)
class Levels:
    """Figures of one channel, none of which a few outliers can move.

    Attributes:
        minimum, maximum: Its least and greatest values.
        darkest: Its 0.5th percentile.
        tissue_low, lower_quartile, upper_quartile: The 0.5th, 25th and 75th percentiles of its tissue, which is all
            but padding and air. The amount of those depends on the field of view.
        tissue_width: From the 0.5th to the 99.5th percentile of its tissue.
        reach: From its minimum to its maximum, in multiples of the width from its 0.5th to its 99.5th percentile.
    """

    minimum: float
    maximum: float
    darkest: float
    tissue_low: float
    lower_quartile: float
    upper_quartile: float
    tissue_width: float
    reach: float


class ChannelSummary(NamedTuple):
    """The levels of one channel, and what the shape of its histogram shows."""

    levels: Levels
    looks_like_ct: bool
    cut_below: float | None  # the value at which it was clipped, if it was
    cut_above: float | None


@dataclass(frozen=True, slots=True)
class ScanSummary:
    """What a scan's intensities are like. A colour picture has no `channels` here, as its scale is not in doubt."""

    channels: tuple[ChannelSummary, ...]
    modality: str | None


def summarize_scan(image: Image, mask: np.ndarray | None = None) -> ScanSummary:
    """Summarise an image in memory, which is zero outside any (*S) `mask`."""
    data = image.data
    if mask is not None:
        data = data * mask
    channels: tuple[ChannelSummary, ...] = ()
    if image.channel_names != RGB:
        channels = tuple(summarize_channel(intensity_sample(channel), limits_of(channel)) for channel in data)
    return ScanSummary(channels, stated_modality(image))


def stated_modality(image: Image) -> str | None:
    if image.modality in _VAGUE_MODALITIES:
        return None
    return image.modality or None


def summarize_channel(sample: np.ndarray, limits: Limits) -> ChannelSummary:
    """Summarise a channel from its `intensity_sample`."""
    sample = sample[:: sample_step(len(sample), _SAMPLE)].astype(np.float64)
    values = np.sort(limits.inliers(sample))
    if len(values) == 0:  # the sample has missed a tiny mask
        values = np.sort(sample)
    darkest, brightest = _quantiles(values, (_END, 1 - _END))
    low, lower_quartile, upper_quartile, high = _quantiles(_tissue(values), (_END, 0.25, 0.75, 1 - _END))
    reach = 1.0
    if brightest > darkest:
        reach = (limits.high - limits.low) / (brightest - darkest)
    levels = Levels(limits.low, limits.high, darkest, low, lower_quartile, upper_quartile, high - low, reach)
    return ChannelSummary(levels, _looks_like_ct(values), _cut_at_start(values), _cut_at_start(values[::-1]))


def _tissue(values: np.ndarray) -> np.ndarray:
    """Return the sorted `values` without padding, which is the least of them or zero, and without CT's air."""
    unpadded = values[(values > values[0]) & (values != 0)]
    if len(unpadded) == 0 or unpadded[0] == unpadded[-1]:
        return values
    lowest = _LOWEST_TISSUE
    if _is_ct_as_stored(unpadded):
        lowest += _STORAGE_OFFSET
    if unpadded[-1] <= lowest:
        return unpadded
    return unpadded[unpadded > lowest]


def _is_ct_as_stored(values: np.ndarray) -> bool:
    air, tissue = np.split(values, [np.searchsorted(values, _LOWEST_TISSUE + _STORAGE_OFFSET)])
    if len(air) == 0 or len(tissue) < len(values) / 20:
        return False
    darkest, air_median = _quantiles(air, (_END, 0.5))
    (tissue_median,) = _quantiles(tissue, (0.5,))
    has_air = _STORED_AIR[0] < darkest and air_median < _STORED_AIR[1]
    return has_air and _STORED_SOFT_TISSUE[0] < tissue_median < _STORED_SOFT_TISSUE[1]


def _looks_like_ct(values: np.ndarray) -> bool:
    """Tell whether there is a peak at air and one at soft tissue. Signed MRI only thins out towards its minimum."""
    air = _count(values, _AIR_AND_LUNG)
    if values[0] < _AIR_AND_LUNG[0]:
        air += _count(values, (values[0], values[0]))  # padding
    between = _count(values, _BETWEEN_AIR_AND_TISSUE)
    has_air = air > 1.5 * between + _FEW and values[0] <= -900
    return bool(has_air and _count(values, _SOFT_TISSUE) > between)


def _cut_at_start(values: np.ndarray) -> float | None:
    """Return the first of some sorted values if they pile up at it, as they do where an image was clipped."""
    others = values[values != values[0]]
    if len(others) == 0:
        return None
    pile = len(values) - len(others)
    # Padding, or a region of one value, stands apart from the rest.
    is_adjoining = abs(others[0] - values[0]) < abs(values[-1] - values[0]) / 20
    if is_adjoining and pile >= 3 + 2 * np.count_nonzero(others == others[0]):
        return float(values[0])
    return None


def _count(values: np.ndarray, bounds: Sequence[float]) -> int:
    return int(np.searchsorted(values, bounds[1], "right") - np.searchsorted(values, bounds[0], "left"))


def _quantiles(values: np.ndarray, shares: Sequence[float]) -> list[float]:
    """Return the quantiles of sorted values."""
    return [float(values[round(share * (len(values) - 1))]) for share in shares]
