"""The settings that `tune` found, as the starting values of a CRF that is trained, in that CRF's units."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from densefield.crf.kernel import one_each
from densefield.images.orientation import THICK_SLICE_RATIO
from densefield.preprocessing.intensities import Clipped, EightBit, Normalization, Raw
from densefield.preprocessing.pipeline import Preprocessing
from densefield.refinement.options import RefineSettings
from densefield.refinement.settings import stored_settings


def starting_options(content: Mapping[str, Any]) -> dict[str, Any]:
    """A file of `tune`'s as options of `train`. The sigmas wait in `tuned` until the model's units are known."""
    tuned_names = {"format_version", *(field.name for field in fields(RefineSettings))}
    tuned = stored_settings({name: value for name, value in content.items() if name in tuned_names})
    if tuned.normalize != "mean":
        raise ValueError(f"normalize is {tuned.normalize!r}, but train's CRF uses 'mean'. Tune with that.")
    if tuned.balance:
        raise ValueError(f"balance is {tuned.balance!r}, but train's CRF has none. Tune with --balance 0.")
    options: dict[str, Any] = {"tuned": tuned}
    if tuned.appearance_weight is not None:
        options["appearance_weight"] = tuned.appearance_weight
    if tuned.smoothness_weight is not None:
        options["smoothness_weight"] = tuned.smoothness_weight
    if tuned.iterations:
        options["iterations"] = tuned.iterations
    training_options = {name: value for name, value in content.items() if name not in tuned_names}
    return options | training_options


def carries_feature_sigma(tuned: RefineSettings, *, to_image: bool, as_in_paper: bool) -> bool:
    """Whether the tuned feature sigma suits the CRF that is trained.

    A width in intensity says nothing about probabilities, though Posterior-CRF's authors used it for both.
    """
    if tuned.feature_sigma is None or tuned.reference in ("auto", "none"):
        return False
    if to_image:
        return tuned.reference == "image"
    return tuned.reference == "posterior" or as_in_paper


def position_sigmas(tuned: RefineSettings, preprocessing: Preprocessing, voxel: np.ndarray) -> dict[str, Any]:
    """The tuned position and smoothness sigmas, in the model's unit of length.

    `voxel` is the size of a scan's own voxel in that unit, along each of the model's axes.
    """
    axes = _model_axes(tuned, len(voxel))
    if tuned.position_unit == "voxels":
        factor = voxel
    elif preprocessing.spacing:
        factor = np.ones(1)
    elif tuned.voxel_size and len(tuned.voxel_size) >= len(voxel):
        factor = voxel / np.array(tuned.voxel_size)[axes]
    else:
        raise ValueError(
            'The tuned sigmas are in mm, but this model works in voxels. Tune with position_unit "voxels".'
        )
    converted = {}
    for name in ("position_sigma", "smoothness_sigma"):
        if not getattr(tuned, name):
            continue
        sigmas = np.array(getattr(tuned, name))
        if len(sigmas) > len(voxel):
            sigmas = sigmas[axes]
        converted[name] = _shortest(sigmas * factor)
    return converted


def feature_sigmas(tuned: RefineSettings, preprocessing: Preprocessing, *, to_image: bool) -> tuple[float, ...]:
    """The tuned feature sigmas, in the unit of what the model's CRF compares."""
    assert tuned.feature_sigma is not None
    if tuned.reference != "image":
        return tuned.feature_sigma
    channels = preprocessing.normalization
    widths = one_each("The tuned feature_sigma", tuned.feature_sigma, len(channels), "channel of the data set")
    scales = one_each("intensity_scales", tuned.intensity_scales or 1.0, len(channels), "channel of the data set")
    tuned_in_deviations = tuned.feature_unit == "sd"
    converted = []
    for width, scale, channel in zip(widths, scales, channels, strict=True):
        unit = _raw_unit(channel)
        model_in_deviations = unit is None
        if not tuned.intensity_scales and model_in_deviations != tuned_in_deviations:
            raise ValueError("The tuned feature_sigma cannot be converted without its intensity_scales. Tune again.")
        raw_width = width
        if tuned_in_deviations:
            raw_width = width * scale
        converted.append(raw_width / (unit or scale))
    if to_image:
        return _shortest(np.array(converted))
    return (float(np.mean(converted)),)


def _raw_unit(channel: Normalization) -> float | None:
    """One unit of what the CRF compares, in the file's own values, unless that is each image's standard deviation."""
    if isinstance(channel, Clipped):
        return channel.deviation
    if isinstance(channel, EightBit | Raw):
        return 1.0
    return None


def _model_axes(tuned: RefineSettings, count: int) -> list[int]:
    """Which of the tuned axes a model has. A 2D model of volumes lacks that of the thick slices, or else the first."""
    sizes = tuned.voxel_size or (1.0,) * 3
    axes = list(range(len(sizes)))
    if len(sizes) == count:
        return axes
    if max(sizes) > THICK_SLICE_RATIO * np.median(sizes):
        axes.remove(int(np.argmax(sizes)))
    else:
        axes.remove(0)
    return axes


def _shortest(sigmas: np.ndarray) -> tuple[float, ...]:
    """Equal sigmas become one."""
    if np.ptp(sigmas) == 0:
        sigmas = sigmas[:1]
    return tuple(sigmas.tolist())
