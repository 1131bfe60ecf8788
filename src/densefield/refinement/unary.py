"""From probabilities, logits or a label map to the logits that the CRF starts from."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from scipy.ndimage import distance_transform_edt

from densefield.crf.kernel import Numbers, one_each
from densefield.images.guards import require_memory
from densefield.images.label_codes import as_code, listed
from densefield.options.base import check_choice
from densefield.refinement.inputs import MOST_CLASSES, ROUNDING, sums_to_one
from densefield.refinement.options import Kind, UnaryOptions

# float32 cannot tell one less this from one, so a foreground channel and its two-class form give the same logits.
_LEAST_PROBABILITY = 1e-7
_LOWEST_LOGIT = -1e30
_CONFIDENCE = 0.9
_FULL_SCALES = {"uint8": 255, "uint16": 65535}
# Enough to beat rounding errors, and too little to resist any neighbour.
_TIE_BREAK = 1e-3
_FEW_LABELS = 4


@dataclass(frozen=True)
class Unary:
    logits: np.ndarray  # (C, *S) of float32. Only a label map of one value has fewer than two classes.
    label_values: tuple[int, ...]  # of each class


def as_unary(prediction: np.ndarray, kind: Kind, options: UnaryOptions, spacing: Numbers | None) -> Unary:
    """`prediction` is (C, *S), where a label map and a foreground channel have C = 1."""
    check_choice("kind", kind, get_args(Kind))
    check_real("The prediction", prediction)
    if len(prediction) > MOST_CLASSES:
        raise ValueError(
            f"The prediction has shape {prediction.shape}, which would be {len(prediction)} classes; the limit is "
            f"{MOST_CLASSES}. The classes come first, and one foreground channel is (1, *space)."
        )
    if kind == "labels":
        values = _checked_labels(prediction, options)
    else:
        if kind == "logits":
            _check_logits(prediction)
        else:
            _check_probabilities(prediction, options.full_scale)
        classes = max(len(prediction), 2)
        values = tuple(map(as_code, options.label_values or ())) or tuple(range(classes))
        if len(values) != classes:
            raise ValueError(f"label_values is {listed(values)}, but the prediction has {classes} classes.")
    return part_as_unary(prediction, kind, options, spacing, values, warn=True)


def part_as_unary(
    part: np.ndarray,
    kind: Kind,
    options: UnaryOptions,
    spacing: Numbers | None,
    values: tuple[int, ...],
    *,
    warn: bool = False,
) -> Unary:
    """Any part of a prediction that `as_unary` has passed, and in which it found the label `values`."""
    if kind == "labels":
        logits = _from_labels(part[0], values, options, spacing)
    elif kind == "logits":
        logits = _from_logits(part)
    else:
        probabilities = _with_background(part, options.full_scale) if len(part) == 1 else _normalised(part)
        if warn:
            _warn_if_certain(probabilities)
        logits = np.log(probabilities.clip(min=_LEAST_PROBABILITY, out=probabilities), out=probabilities)
    logits[0] += logit(options.threshold)
    return Unary(logits, values)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def check_real(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise ValueError(f"{name} has dtype {values.dtype} and shape {values.shape}; expected some real numbers.")
    if values.dtype.kind == "f" and (invalid := values.size - np.count_nonzero(np.isfinite(values))):
        raise ValueError(
            f"{name} has NaN or infinite values in {invalid:,} of {values.size:,} places. "
            "Replace them, for example with numpy.nan_to_num."
        )


def _check_logits(values: np.ndarray) -> None:
    if 0 <= values.min() < values.max() <= 1 and (len(values) == 1 or sums_to_one(values)) and values[0].size > 1:
        raise ValueError("kind is logits, but these are probabilities from 0 to 1. Set kind to probabilities.")
    if len(values) == 1 and values.min() == 0 < values.max() and not (values % 1).any():
        raise ValueError("kind is logits, but these are whole numbers from 0 up, like labels. Set kind to labels.")


def _from_logits(values: np.ndarray) -> np.ndarray:
    # In the input's own precision, where a common offset could hide the differences in float32.
    logits = values.astype(np.result_type(values, np.float32))
    if len(logits) == 1:
        logits = np.concatenate([np.zeros_like(logits), logits])
    with np.errstate(over="ignore"):
        logits -= logits.max(0)
    return np.ascontiguousarray(logits.clip(min=_LOWEST_LOGIT, out=logits), np.float32)


def _warn_if_certain(probabilities: np.ndarray) -> None:
    if not ((probabilities > 0) & (probabilities < 1)).any() and probabilities[1:].any() and probabilities[0].any():
        warnings.warn(
            "every probability is 0 or 1, which leaves the CRF nothing to decide. For a label map, set kind to labels.",
            stacklevel=2,
        )


def _check_probabilities(values: np.ndarray, full_scale: float | None) -> None:
    if len(values) == 1:
        _check_foreground(values, full_scale)
    elif values.any() and not sums_to_one(values):
        raise ValueError(_why_not_probabilities(values))


def _scale(foreground: np.ndarray, full_scale: float | None) -> float:
    return full_scale or _FULL_SCALES.get(foreground.dtype.name, 1)


def _check_foreground(foreground: np.ndarray, full_scale: float | None) -> None:
    low, high, scale = float(foreground.min()), float(foreground.max()), _scale(foreground, full_scale)
    is_whole = foreground.dtype.kind != "f" and not full_scale and high > 0
    # On the type's own scale, labels or percentages would all come out as background.
    unclear = is_whole and (high < scale / 2 or scale == 1 or (low == 0 and len(np.unique(foreground)) <= _FEW_LABELS))
    if unclear or low < -ROUNDING * scale or high > (1 + ROUNDING) * scale:
        raise ValueError(
            f"The prediction holds {foreground.dtype} values from {low:g} to {high:g}, which do not look like "
            f"probabilities from 0 to {scale:g}. Set kind to labels or logits, or give the value that means 1 as "
            "full_scale."
        )


def _with_background(foreground: np.ndarray, full_scale: float | None) -> np.ndarray:
    probability = np.divide(foreground, _scale(foreground, full_scale), dtype=np.float32, order="C").clip(0, 1)
    return np.concatenate([1 - probability, probability])


def _normalised(values: np.ndarray) -> np.ndarray:
    probabilities = np.empty(values.shape, np.float32)
    # By a power of two, which rounds nothing, so that a tile with another maximum gets the same numbers.
    scale = 2.0 ** (math.frexp(float(values.max()))[1] - 1)
    np.divide(values, scale, out=probabilities, dtype=np.result_type(values, np.float32), casting="unsafe")
    totals = probabilities.clip(min=0, out=probabilities).sum(0)
    # Zeros in every class are padding, or lie outside a mask.
    probabilities[0][totals == 0] = totals[totals == 0] = 1
    return np.divide(probabilities, totals, out=probabilities)


def _why_not_probabilities(values: np.ndarray) -> str:
    if values.min() < -ROUNDING:
        return f"The prediction goes down to {values.min():g}, so it is not probabilities. Set kind to logits?"
    if sums_to_one(values, -1):
        return (
            f"The prediction has shape {values.shape}, and sums to one along its last axis. "
            "The classes must come first: use numpy.moveaxis(prediction, -1, 0)."
        )
    totals = values.sum(0, dtype=np.float64)
    return (
        f"The prediction's {len(values)} channels sum to between {totals.min():.3g} and {totals.max():.3g}, but "
        "probabilities sum to one. Include the background as the first channel; refine labels that may overlap one "
        "at a time; give a foreground volume as (1, z, y, x); or set kind to logits or labels."
    )


def _checked_labels(prediction: np.ndarray, options: UnaryOptions) -> tuple[int, ...]:
    if len(prediction) != 1:
        raise ValueError(f"The prediction has {len(prediction)} channels, but a label map has one. Check its kind.")
    present = np.unique(prediction)
    if len(present) > MOST_CLASSES or (present.dtype.kind == "f" and (present % 1).any()):
        raise ValueError(
            f"The prediction holds {len(present):,} different values from {present[0]:g} to {present[-1]:g}, but a "
            f"label map holds up to {MOST_CLASSES} whole numbers. Check its kind."
        )
    unknown = None if options.unknown is None else as_code(options.unknown)
    known = [int(value) for value in present.tolist() if value != unknown]
    # The background comes first, as it does among channels.
    values = tuple(map(as_code, options.label_values or ())) or tuple(sorted(known, key=bool))
    if strays := sorted(set(known) - set(values)):
        raise ValueError(f"The label map holds {listed(strays)}, which are not among label_values, {listed(values)}.")
    if len(known) < min(len(present), 2):
        raise ValueError(
            f"Apart from the unknown {options.unknown}, the label map holds only {known or 'that'}, so the result "
            "would be constant. Label some voxels of each class, the background too."
        )
    if len(values) > 1 and options.confidence is not None and options.confidence * len(values) <= 1:
        raise ValueError(
            f"confidence is {options.confidence}, no better than a guess among {len(values)} labels. Raise it."
        )
    return values


def _from_labels(
    labels: np.ndarray, values: tuple[int, ...], options: UnaryOptions, spacing: Numbers | None
) -> np.ndarray:
    require_memory([labels.shape], 4 * len(values), f"A map of {len(values)} labels", "Crop it, or merge labels.")
    logits = np.zeros((len(values), *labels.shape), np.float32)
    if len(values) == 1:
        return logits
    lead: Any = np.float32(logit(options.confidence or _CONFIDENCE) + math.log(len(values) - 1))
    if options.unknown is not None and (is_unknown := labels == as_code(options.unknown)).any():
        # Beyond the kernels' reach, unknown voxels would otherwise all fall to the first label.
        sizes = one_each("spacing", 1.0 if spacing is None else spacing, labels.ndim, "axis")
        labels = labels[tuple(distance_transform_edt(is_unknown, sizes, return_distances=False, return_indices=True))]
        lead = np.where(is_unknown, np.float32(_TIE_BREAK), lead)
    for channel, value in zip(logits, values, strict=True):
        np.multiply(labels == value, lead, out=channel)
    return logits
