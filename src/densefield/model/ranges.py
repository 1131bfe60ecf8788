"""The range of the scans that a model was trained on, and the rule that tells a scan far outside it.

`predict` holds a new scan against the training scans, and `checking/unusual.py` the cases of a data set against one
another. Each fault is a phrase that says what the scan has, and then what `others` have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from densefield.preprocessing.hounsfield import AIR_AND_LUNG, LOWEST_TISSUE
from densefield.preprocessing.intensities import Clipped, EightBit, Measured, Normalization
from densefield.preprocessing.summary import ChannelSummary, Levels

Sizes = tuple[float, ...]

# Units differ tenfold or more. A voxel that is nearer to that than to the right size is odd if its field of view is
# as far off, since a finer scanner would show the same anatomy in more voxels.
_ODD_WITH_VIEW = math.sqrt(10)
_ODD_ALONE = 8.0
_LEVEL_MARGIN = 0.25  # in widths of the training scans' tissue
# Factors on the width of the tissue's range, beyond which a scan is rescaled and within which it never is.
_ODD_WIDTH = 30.0
_WIDTH_MARGIN = 1.3
_ODD_REACH = 20.0  # times the training scans' range, in values and relative to the bulk of the scan alike
_ODD_PLATEAU = 2.0  # a shared maximum's distance above the other voxels, in their range
_ODD_THIN_SHARE = 0.1
_FAR_BEYOND = 3.0  # times the training scans' greatest plateau or thin share
_HARMLESS_CUT = 0.05  # of a CT window


@dataclass(frozen=True)
class GridRange:
    """The least and greatest voxel size and field of view along each of a model's axes, in millimetres."""

    least_voxel: Sizes
    greatest_voxel: Sizes
    least_view: Sizes
    greatest_view: Sizes

    @classmethod
    def of(cls, shapes: Sequence[Sequence[int]], spacings: Sequence[Sizes], axes: int) -> Self:
        voxels = np.array(spacings)[:, -axes:]
        views = voxels * np.array(shapes)[:, -axes:]
        return cls(
            least_voxel=tuple(voxels.min(0).tolist()),
            greatest_voxel=tuple(voxels.max(0).tolist()),
            least_view=tuple(views.min(0).tolist()),
            greatest_view=tuple(views.max(0).tolist()),
        )

    def including(self, spacing: Sizes) -> Self:
        least = tuple(map(min, self.least_voxel, spacing))
        greatest = tuple(map(max, self.greatest_voxel, spacing))
        return replace(self, least_voxel=least, greatest_voxel=greatest)

    def fault(self, shape: Sequence[int], spacing: Sizes, others: str) -> str | None:
        """A field of view alone is no fault, since a model that works in patches takes crops and larger volumes."""
        axes = len(self.least_voxel)
        voxel = np.array(spacing[-axes:])
        view = voxel * shape[-axes:]
        smaller = _are_far(self.least_voxel / voxel, self.least_view / view)
        larger = _are_far(voxel / self.greatest_voxel, view / self.greatest_view)
        if not (smaller or larger):
            return None
        return (
            f"its voxel size (spacing) is {_sizes(voxel)} mm and its field of view {_sizes(view)} mm, but {others} "
            f"have {_size_range(self.least_voxel, self.greatest_voxel)} mm and "
            f"{_size_range(self.least_view, self.greatest_view)} mm. Correct the size or its unit, in the header or "
            "wherever it was given"
        )


@dataclass(frozen=True)
class ChannelRange:
    """The least and the greatest of each figure of one channel, over some scans.

    Attributes:
        modalities: The kinds of scan that they were, in DICOM's letters, as far as that is known.
    """

    modalities: tuple[str, ...]
    least: Levels
    greatest: Levels

    @classmethod
    def of(cls, channels: Sequence[ChannelSummary], modalities: Sequence[str]) -> Self:
        figures = np.array([list(vars(channel.levels).values()) for channel in channels])
        return cls(tuple(sorted(set(modalities))), Levels(*figures.min(0).tolist()), Levels(*figures.max(0).tolist()))

    def fault(self, channel: ChannelSummary, modality: str | None, kind: Normalization, others: str) -> str | None:
        """`modality` is what the scan's file states, and `kind` is how the channel is normalised."""
        if modality and self.modalities and modality not in self.modalities:
            return (
                f"its file says that it is {modality}, but {others} are {' or '.join(self.modalities)}, whose "
                "intensities mean something else. Check that it is the right scan"
            )
        if isinstance(kind, EightBit):  # which refuses any other scale itself
            return None
        # Only its values can tell whether a CT scan is like scans of an unknown kind.
        is_new_ct = modality == "CT" and not self.modalities
        if is_new_ct and channel.looks_like_ct:
            return self._other_scale(channel.levels, others)
        if modality is None and self._is_other_kind(channel):
            return self._other_scale(channel.levels, others)
        # A channel that is normalised in each scan may have any gain.
        is_calibrated = is_new_ct or not isinstance(kind, Measured)
        if is_calibrated and (self._is_shifted(channel.levels) or self._is_rescaled(channel)):
            return self._other_scale(channel.levels, others)
        if isinstance(kind, Clipped):
            return self._window_fault(channel, kind, others)
        return self._reach_fault(channel.levels, others)

    def _other_scale(self, levels: Levels, others: str) -> str:
        least = self.least
        greatest = self.greatest
        return (
            f"its intensities run from {levels.minimum:.4g} to {levels.maximum:.4g}, with the middle half of its "
            f"tissue from {levels.lower_quartile:.4g} to {levels.upper_quartile:.4g}, but in {others} they run from "
            f"{least.minimum:.4g} to {greatest.maximum:.4g}, and from {least.lower_quartile:.4g} to "
            f"{greatest.upper_quartile:.4g}. Check that it is the same kind of scan, and export it on their scale, "
            "without any shift, window or rescaling"
        )

    def _is_other_kind(self, channel: ChannelSummary) -> bool:
        """Tell CT from MRI by the histogram alone: CT for scans that are never negative, or signed MRI for CT.

        A CT crop with no fat or air, such as one inside the heart, can pass for MRI.
        """
        if "CT" not in self.modalities:
            return channel.looks_like_ct and self.least.minimum >= 0
        most_thin_share = max(_ODD_THIN_SHARE, _FAR_BEYOND * self.greatest.thin_share)
        # A crop of lung has such values too, but little bone.
        is_spread_both_ways = channel.levels.upper_quartile > -LOWEST_TISSUE / 4
        return not channel.looks_like_ct and channel.levels.thin_share > most_thin_share and is_spread_both_ways

    def _is_shifted(self, levels: Levels) -> bool:
        # Fat lies below zero in every CT scan, even one without air. Interpolation can push other scans just below.
        if self.greatest.tissue_low < 0 and levels.darkest > self.greatest.tissue_low / 4:
            return True
        is_all_air = AIR_AND_LUNG[0] <= levels.minimum and levels.upper_quartile <= LOWEST_TISSUE
        if is_all_air and self.least.minimum <= AIR_AND_LUNG[1]:
            return False
        margin = _LEVEL_MARGIN * self.greatest.tissue_width
        is_higher = levels.lower_quartile > self.greatest.upper_quartile + margin
        return is_higher or levels.upper_quartile < self.least.lower_quartile - margin

    def _is_rescaled(self, channel: ChannelSummary) -> bool:
        """A crop may be far narrower than a whole scan, so a small factor counts only if it has moved the air too."""
        width = channel.levels.tissue_width
        if width == 0 or self.greatest.tissue_width == 0 or self._has_width(width, _WIDTH_MARGIN):
            return False
        if "CT" in self.modalities and channel.ct_gain != 1 and self._has_width(width / channel.ct_gain, 2):
            return True
        return channel.levels.upper_quartile > LOWEST_TISSUE and not self._has_width(width, _ODD_WIDTH)

    def _has_width(self, width: float, margin: float) -> bool:
        return self.least.tissue_width / margin <= width <= self.greatest.tissue_width * margin

    def _window_fault(self, channel: ChannelSummary, window: Clipped, others: str) -> str | None:
        """Ends that were clipped beyond the model's own window do no harm, and many converters clip them."""
        tolerance = _HARMLESS_CUT * (window.high - window.low)
        low = max(window.low, self.greatest.minimum)
        high = min(window.high, self.least.maximum)
        is_cut_below = channel.cut_below is not None and channel.cut_below > low + tolerance
        is_cut_above = channel.cut_above is not None and channel.cut_above < high - tolerance
        has_lost_air = channel.has_raised_air and self.greatest.minimum <= AIR_AND_LUNG[1]
        if not (is_cut_below or is_cut_above or has_lost_air):
            return None
        return (
            f"its intensities were clipped to a window from {channel.levels.minimum:.4g} to "
            f"{channel.levels.maximum:.4g}, but in {others} they run from {self.least.minimum:.4g} to "
            f"{self.greatest.maximum:.4g}, and those of the labels from {window.low:.4g} to {window.high:.4g}. "
            "Export it without a window"
        )

    def _reach_fault(self, levels: Levels, others: str) -> str | None:
        """Find a saturated region too large to pass for outliers. A higher gain or a sparser signal fails one test."""
        if levels.plateau > max(_ODD_PLATEAU, _FAR_BEYOND * self.greatest.plateau):
            return (
                f"a region has one intensity, {levels.maximum:.6g}, which lies {levels.plateau:.3g} times the range of "
                f"the rest above it, as none does in {others}. Replace or crop the saturated region"
            )
        span = self.greatest.maximum - self.least.minimum
        if levels.reach <= _ODD_REACH * self.greatest.reach or levels.maximum - levels.minimum <= _ODD_REACH * span:
            return None
        return (
            f"a small region takes its intensities from {levels.minimum:.4g} to {levels.maximum:.4g}, which is "
            f"{levels.reach:,.0f} times the range of the rest, but in {others} that is at most "
            f"{self.greatest.reach:.2g} times. Replace or crop the saturated region"
        )


@dataclass(frozen=True)
class TrainingRanges:
    """What a model knows of its training scans. One that resamples nothing has no `grid`, and one of colour pictures
    no `channels`.
    """

    grid: GridRange | None
    channels: tuple[ChannelRange, ...]

    def check_grid(self, shape: Sequence[int], spacing: Sizes | None) -> None:
        if self.grid is not None and spacing is not None:
            _refuse(self.grid.fault(shape, spacing, "the training scans"), "the scan")

    def check_intensities(
        self,
        summaries: Sequence[ChannelSummary],
        modality: str | None,
        kinds: Sequence[Normalization],
        names: Sequence[str],
    ) -> None:
        for known, summary, kind, name in zip(self.channels, summaries, kinds, names, strict=True):
            subject = "the scan"
            if len(names) > 1:
                subject = f"the scan's channel {name}"
            _refuse(known.fault(summary, modality, kind, "the training scans"), subject)


def _refuse(fault: str | None, subject: str) -> None:
    if fault:
        raise ValueError(
            f"{subject} is unlike any that the model was trained on: {fault}. To segment it as it is, pass "
            "--allow-unusual (allow_unusual=True in Python)."
        )


def _are_far(voxel: np.ndarray, view: np.ndarray) -> bool:
    """Judge the factors by which a voxel size and a field of view lie beyond one end of their ranges, by axis."""
    both = np.minimum(voxel, view)
    return bool(both.min() > _ODD_WITH_VIEW or both.max() > _ODD_ALONE or voxel.min() > _ODD_ALONE)


def _sizes(sizes: Sequence[float] | np.ndarray) -> str:
    return "×".join(f"{size:.4g}" for size in sizes)


def _size_range(least: Sizes, greatest: Sizes) -> str:
    if least == greatest:
        return _sizes(least)
    return f"{_sizes(least)} to {_sizes(greatest)}"
