"""Chooses how each channel's intensities are scaled."""

import re
from collections.abc import Sequence

import numpy as np

from densefield.datasets.fingerprint import Fingerprint, Structure
from densefield.datasets.intensities import Clipped, EightBit, NonZero, Normalization, PerImage, Raw
from densefield.networks.timm_encoder import published_config
from densefield.workflows.training.settings import TrainingSettings

_CT_NAME = re.compile(r"(?<![a-z])(ct|cta|ncct|cect|hu)(?![a-z])", re.IGNORECASE)
_MRI_NAME = re.compile(r"(?<![a-z])(mr|t1|t2|flair|dwi|adc)", re.IGNORECASE)
# Air, and the lower values that scanners put outside their field of view.
_CT_MINIMUM = (-3100, -900)
_NARROWEST_CT_WINDOW = 100.0
# ImageNet's, averaged over its colours.
_PHOTO = EightBit(mean=115.0, deviation=58.0)
_CHOSEN: dict[str, Normalization] = {
    "per-image": PerImage(),
    "non-zero": NonZero(),
    "8-bit": EightBit(mean=0.0, deviation=255.0),
    "raw": Raw(),
}


def plan_normalization(
    cases: Sequence[Fingerprint],
    foreground: list[list[Structure]],
    channel_names: Sequence[str],
    colour: bool,
    settings: TrainingSettings,
) -> tuple[Normalization, ...]:
    are_photos = colour and all(case.is_eight_bit for case in cases)
    if are_photos and settings.timm_name and settings.starting_weights and settings.intensities in (None, "8-bit"):
        config = published_config(settings.timm_name)
        return tuple(EightBit(255 * mean, 255 * std) for mean, std in zip(config.mean, config.std, strict=True))
    if settings.intensities:
        return (_CHOSEN[settings.intensities],) * len(channel_names)
    if colour:
        return (_PHOTO if are_photos else PerImage(),) * len(channel_names)
    per_image = NonZero() if cases[0].has_mask else PerImage()
    return tuple(
        _ct_window(foreground, channel) if _is_ct(name, channel, cases) else per_image
        for channel, name in enumerate(channel_names)
    )


def _is_ct(name: str, channel: int, cases: Sequence[Fingerprint]) -> bool:
    if _CT_NAME.search(name):
        return True
    minimum = np.median([case.minima[channel] for case in cases])
    return not _MRI_NAME.search(name) and _CT_MINIMUM[0] <= minimum <= _CT_MINIMUM[1]


def _ct_window(foreground: list[list[Structure]], channel: int) -> Clipped:
    """A window that holds 99% of each label's intensities, however rare the label."""
    samples = [np.concatenate([structure.intensities[channel] for structure in label]) for label in foreground]
    ends = np.array([np.percentile(sample, (0.5, 99.5)) for sample in samples])
    # A structure of even intensity would otherwise get a window that hides its own edge.
    widening = max(0.0, _NARROWEST_CT_WINDOW - float(np.ptp(ends))) / 2
    low, high = float(ends.min()) - widening, float(ends.max()) + widening
    inside = np.concatenate(samples).clip(low, high)
    return Clipped(low, high, float(inside.mean()), max(float(inside.std()), (high - low) / 10))
