"""What kind of scan each channel of a data set is, and how it should therefore be normalised."""

from collections.abc import Sequence

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.channels import named_modality
from densefield.preprocessing.intensities import Clipped, EightBit, NonZero, Normalization, PerImage, Raw
from densefield.preprocessing.outliers import Limits
from densefield.preprocessing.summary import ChannelSummary

NORMALIZATIONS: dict[str, Normalization] = {
    "per-image": PerImage(),
    "non-zero": NonZero(),
    "8-bit": EightBit(mean=0.0, deviation=255.0),
    "raw": Raw(),
}

# nnU-Net's channel names choose a normalisation.
_UNSCALED_NAME = "nonorm"
_EIGHT_BIT_NAME = "rgb_to_0_1"
_NNUNET_NAMES = (_UNSCALED_NAME, _EIGHT_BIT_NAME, "zscore", "rescale_to_0_1", "rescale_0_1")
_NARROWEST_CT_WINDOW = 100.0


def channel_summary(case: Fingerprint, channel: int) -> ChannelSummary:
    assert case.summary is not None
    return case.summary.channels[channel]


def stated_modality(case: Fingerprint) -> str | None:
    assert case.summary is not None
    return case.summary.modality


def channel_modalities(cases: Sequence[Fingerprint], channel: int, name: str) -> set[str]:
    """Return what the files state, or else the channel's name, or else the values. Empty if none of them tells."""
    stated = {modality for modality in map(stated_modality, cases) if modality}
    if stated:
        return stated
    named = named_modality(name)
    if named:
        return {named}
    if 2 * sum(channel_summary(case, channel).looks_like_ct for case in cases) >= len(cases):
        return {"CT"}
    return set()


def names_normalization(name: str) -> bool:
    return name.lower() in _NNUNET_NAMES


def choose_normalization(
    cases: Sequence[Fingerprint], channel: int, name: str, foreground: Sequence[int], intensities: str | None
) -> Normalization:
    """Choose for one channel of scans that are no colour pictures. `intensities` is the user's choice, if any."""
    if intensities:
        return NORMALIZATIONS[intensities]
    if name.lower() == _UNSCALED_NAME:
        return Raw()
    if name.lower() == _EIGHT_BIT_NAME and all(case.is_eight_bit for case in cases):
        return NORMALIZATIONS["8-bit"]
    if not names_normalization(name) and channel_modalities(cases, channel, name) == {"CT"}:
        return ct_window(cases, channel, foreground)
    if cases[0].has_mask:
        return NonZero()
    return PerImage()


def ct_window(cases: Sequence[Fingerprint], channel: int, foreground: Sequence[int]) -> Clipped:
    """A window that holds 99% of each label's intensities, however rare the label."""
    levels = [channel_summary(case, channel).levels for case in cases]
    limits = Limits(min(level.minimum for level in levels), max(level.maximum for level in levels))
    samples = []
    for label in foreground:
        parts = [case.structures[label].intensities[channel] for case in cases if label in case.structures]
        if parts:
            samples.append(_without_faults(np.concatenate(parts), limits))
    if not samples:  # a data set without foreground is refused for that
        return Clipped(0.0, _NARROWEST_CT_WINDOW, 0.0, 1.0)
    ends = np.array([np.percentile(sample, (0.5, 99.5)) for sample in samples])
    # A structure of even intensity would otherwise get a window that hides its own edge.
    widening = max(0.0, _NARROWEST_CT_WINDOW - float(np.ptp(ends))) / 2
    low = float(ends.min()) - widening
    high = float(ends.max()) + widening
    clipped = np.concatenate(samples).clip(low, high)
    deviation = max(float(clipped.std()), (high - low) / 10)
    return Clipped(low, high, float(clipped.mean()), deviation)


def _without_faults(sample: np.ndarray, limits: Limits) -> np.ndarray:
    """One saturated voxel can be over 0.5% of a small label. A label that is mostly outliers is what they show."""
    inliers = limits.inliers(sample)
    if 2 * len(inliers) > len(sample):
        return inliers
    return sample
