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
    own = {"format_version", *(field.name for field in fields(RefineSettings))}
    tuned = stored_settings({name: value for name, value in content.items() if name in own})
    if tuned.normalize != "mean":
        raise ValueError(f"normalize is {tuned.normalize!r}, but train's CRF uses 'mean'. Tune with that.")
    carried = {name: getattr(tuned, name) for name in ("appearance_weight", "smoothness_weight")}
    options = {name: value for name, value in carried.items() if value is not None}
    options |= {"iterations": tuned.iterations} if tuned.iterations else {}
    return options | {"tuned": tuned} | {name: value for name, value in content.items() if name not in own}


def carries_feature_sigma(tuned: RefineSettings, *, to_image: bool, as_in_paper: bool) -> bool:
    """A width in intensity says nothing about probabilities, though Posterior-CRF's authors used it for both."""
    if tuned.feature_sigma is None or tuned.reference in ("auto", "none"):
        return False
    return (tuned.reference == "image") == to_image or (as_in_paper and not to_image)


def position_sigmas(tuned: RefineSettings, preprocessing: Preprocessing, voxel: np.ndarray) -> dict[str, Any]:
    """`voxel` is the size of a scan's own voxel in the model's unit of length, along each of the model's axes."""
    sigmas = {"position_sigma": tuned.position_sigma, "smoothness_sigma": tuned.smoothness_sigma}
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
    return {
        name: _shortest((np.array(values)[axes] if len(values) > len(voxel) else np.array(values)) * factor)
        for name, values in sigmas.items()
        if values
    }


def feature_sigmas(tuned: RefineSettings, preprocessing: Preprocessing, *, to_image: bool) -> tuple[float, ...]:
    assert tuned.feature_sigma is not None
    if tuned.reference != "image":
        return tuned.feature_sigma
    channels = preprocessing.normalization
    widths = one_each("The tuned feature_sigma", tuned.feature_sigma, len(channels), "channel of the data set")
    scales = one_each("intensity_scales", tuned.intensity_scales or 1.0, len(channels), "channel of the data set")
    converted = []
    for width, scale, channel in zip(widths, scales, channels, strict=True):
        unit = _raw_unit(channel)
        if not tuned.intensity_scales and (unit is None) != (tuned.feature_unit == "sd"):
            raise ValueError("The tuned feature_sigma cannot be converted without its intensity_scales. Tune again.")
        converted.append(width * (scale if tuned.feature_unit == "sd" else 1) / (unit or scale))
    return _shortest(np.array(converted) if to_image else np.mean(converted, keepdims=True))


def _raw_unit(channel: Normalization) -> float | None:
    """One unit of what the CRF compares, in the file's own values, unless that is each image's standard deviation."""
    if isinstance(channel, Clipped):
        return channel.deviation
    return 1.0 if isinstance(channel, EightBit | Raw) else None


def _model_axes(tuned: RefineSettings, count: int) -> list[int]:
    """A 2D model of volumes lacks the axis of their thick slices, or else the first."""
    sizes = tuned.voxel_size or (1.0,) * 3
    dropped = int(np.argmax(sizes)) if max(sizes) > THICK_SLICE_RATIO * np.median(sizes) else 0
    return [axis for axis in range(len(sizes)) if axis != dropped or len(sizes) == count]


def _shortest(sigmas: np.ndarray) -> tuple[float, ...]:
    return tuple(sigmas[:1].tolist() if np.ptp(sigmas) == 0 else sigmas.tolist())
