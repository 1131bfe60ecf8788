"""A few figures that tell on what scale a scan's intensities are, whatever part of the body or sample it shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from densefield.images.image import RGB, Image
from densefield.images.modality import VAGUE_MODALITIES
from densefield.preprocessing import hounsfield
from densefield.preprocessing.intensities import intensity_sample, sample_step
from densefield.preprocessing.outliers import Limits, limits_of

_SAMPLE = 2**15
_END = 0.005  # the share of the values at each end that the figures leave out
_LEAST_PILE = 3  # voxels of one value
_FEWEST_LEVELS = 32


@dataclass(frozen=True)
class Levels:
    """Figures of one channel, none of which a few outliers can move.

    Attributes:
        minimum, maximum: Its least and greatest values.
        darkest: Its least value but for any padding below CT's air.
        tissue_low, lower_quartile, upper_quartile: The 0.5th, 25th and 75th percentiles of its tissue, which is all
            but padding and air. The amount of those depends on the field of view.
        tissue_width: From the 0.5th to the 99.5th percentile of its tissue.
        reach: From its minimum to its maximum, in multiples of the width from its 0.5th to its 99.5th percentile.
        plateau: How far a maximum that several voxels share lies above all the others, in multiples of their range.
        thin_share: The share of it that lies between CT's air and its soft tissue.
    """

    minimum: float
    maximum: float
    darkest: float
    tissue_low: float
    lower_quartile: float
    upper_quartile: float
    tissue_width: float
    reach: float
    plateau: float
    thin_share: float


class ChannelSummary(NamedTuple):
    """The levels of one channel, and what the shape of its histogram shows."""

    levels: Levels
    looks_like_ct: bool
    ct_gain: float  # the factor that it would look like CT without, or else 1
    has_raised_air: bool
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
    if image.modality in VAGUE_MODALITIES:
        return None
    return image.modality or None


def summarize_channel(sample: np.ndarray, limits: Limits) -> ChannelSummary:
    """Summarise a channel from its `intensity_sample`."""
    sample = sample[:: sample_step(len(sample), _SAMPLE)].astype(np.float64)
    values = np.sort(limits.inliers(sample))
    if len(values) == 0:  # the sample has missed a tiny mask
        values = np.sort(sample)
    first, last = _quantiles(values, (_END, 1 - _END))
    ct_gain = hounsfield.gain_of(values, first)
    low, lower_quartile, upper_quartile, high = _quantiles(_tissue(values, ct_gain), (_END, 0.25, 0.75, 1 - _END))
    darkest = limits.low
    if darkest < hounsfield.AIR_AND_LUNG[0]:
        darkest = values[values > values[0]].min(initial=values[-1])
    reach = 1.0
    if last > first:
        reach = (limits.high - limits.low) / (last - first)
    levels = Levels(
        minimum=limits.low,
        maximum=limits.high,
        darkest=float(darkest),
        tissue_low=low,
        lower_quartile=lower_quartile,
        upper_quartile=upper_quartile,
        tissue_width=high - low,
        reach=reach,
        plateau=_plateau(values),
        thin_share=hounsfield.thin_share(values),
    )
    return ChannelSummary(
        levels=levels,
        looks_like_ct=hounsfield.looks_like_ct(values),
        ct_gain=ct_gain,
        has_raised_air=hounsfield.has_raised_air(values),
        cut_below=_cut_at_start(values),
        cut_above=_cut_at_start(values[::-1]),
    )


def _tissue(values: np.ndarray, ct_gain: float) -> np.ndarray:
    """Return the sorted `values` without padding, which is the least of them or zero, and without CT's air."""
    unpadded = values[(values > values[0]) & (values != 0)]
    if len(unpadded) == 0 or unpadded[0] == unpadded[-1]:
        return values
    lowest = hounsfield.LOWEST_TISSUE * min(ct_gain, 1) + hounsfield.shift_of(values, unpadded)
    if unpadded[-1] <= lowest:
        return unpadded
    return unpadded[unpadded > lowest]


def _plateau(values: np.ndarray) -> float:
    others = values[values < values[-1]]
    # In a drawing of a few levels, every region has one value.
    if len(values) - len(others) < _LEAST_PILE or np.count_nonzero(np.diff(others)) < _FEWEST_LEVELS:
        return 0.0
    return float((values[-1] - others[-1]) / (others[-1] - others[0]))


def _cut_at_start(values: np.ndarray) -> float | None:
    """Return the first of some sorted values if they pile up at it, as they do where an image was clipped."""
    others = values[values != values[0]]
    if len(others) == 0:
        return None
    pile = len(values) - len(others)
    # Padding, or a region of one value, stands apart from the rest.
    is_adjoining = abs(others[0] - values[0]) < abs(values[-1] - values[0]) / 20
    if is_adjoining and pile >= _LEAST_PILE + 2 * np.count_nonzero(others == others[0]):
        return float(values[0])
    return None


def _quantiles(values: np.ndarray, shares: Sequence[float]) -> list[float]:
    """Return the quantiles of sorted values."""
    return [float(values[round(share * (len(values) - 1))]) for share in shares]
