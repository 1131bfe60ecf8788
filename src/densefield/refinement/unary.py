"""From probabilities, logits or a label map to the logits that the CRF starts from."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt

from densefield.crf.kernel import Numbers, one_each
from densefield.images.guards import require_memory
from densefield.images.label_codes import as_code
from densefield.refinement.options import Kind, UnaryOptions

# float32 cannot tell one less this from one, so a foreground channel and its two-class form give the same logits.
_LEAST_PROBABILITY = 1e-7
_LOWEST_LOGIT = -1e30
_DEFAULT_CONFIDENCE = 0.9
_FULL_SCALES = {"uint8": 255, "uint16": 65535}
# Enough to beat rounding errors, and too little to resist any neighbour.
_TIE_BREAK = 1e-3


@dataclass(frozen=True)
class UnaryLogits:
    logits: np.ndarray  # (C, *S) of float32. Only a label map of one value has fewer than two classes.
    label_values: tuple[int, ...]  # the label that each class stands for


def as_unary(
    prediction: np.ndarray, kind: Kind, options: UnaryOptions, spacing: Numbers | None, label_values: tuple[int, ...]
) -> UnaryLogits:
    """Convert any part, (C, *S), of a prediction that has been checked and found to have these `label_values`.

    A label map and a foreground channel have C = 1.
    """
    if kind == "labels":
        logits = _from_labels(prediction[0], label_values, options, spacing)
    elif kind == "logits":
        logits = _from_logits(prediction)
    else:
        logits = _from_probabilities(prediction, options.full_scale)
    logits[0] += logit(options.threshold)
    return UnaryLogits(logits, label_values)


def as_log_odds(masks: np.ndarray, kind: Kind, options: UnaryOptions) -> np.ndarray:
    """Convert (M, *S) masks, each as `as_unary` would a foreground channel. Labels must be booleans."""
    if kind == "labels":
        margin = np.float32(logit(options.confidence or _DEFAULT_CONFIDENCE))
        odds = np.where(masks, margin, -margin)
    elif kind == "logits":
        odds = masks.clip(_LOWEST_LOGIT, -_LOWEST_LOGIT) if masks.itemsize > 4 else masks
        odds = np.array(odds, np.float32, order="C")
    else:
        odds = np.empty(masks.shape, np.float32)
        scale = full_scale_of(masks.dtype, options.full_scale)
        for mask, result in zip(masks, odds, strict=True):  # one at a time, which stays in the cache
            np.divide(mask, scale, out=result, dtype=np.float32)
            background = (1 - result).clip(_LEAST_PROBABILITY, 1)
            result.clip(_LEAST_PROBABILITY, 1, out=result)
            np.log(np.divide(result, background, out=result), out=result)
    if options.threshold != UnaryOptions.threshold:
        odds -= logit(options.threshold)
    return odds


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def full_scale_of(dtype: np.dtype, full_scale: float | None) -> float:
    """The value that means 1 in a foreground channel: the user's, or else that of its type."""
    return full_scale or _FULL_SCALES.get(dtype.name, 1)


def unknown_code(options: UnaryOptions) -> int | None:
    if options.unknown is None:
        return None
    return as_code(options.unknown)


def _from_logits(values: np.ndarray) -> np.ndarray:
    # In the input's own precision, where a common offset could hide the differences in float32.
    logits = values.astype(np.result_type(values, np.float32))
    if len(logits) == 1:
        logits = np.concatenate([np.zeros_like(logits), logits])
    with np.errstate(over="ignore"):
        logits -= logits.max(0)
    logits.clip(min=_LOWEST_LOGIT, out=logits)
    return np.ascontiguousarray(logits, np.float32)


def _from_probabilities(values: np.ndarray, full_scale: float | None) -> np.ndarray:
    if len(values) == 1:
        probabilities = _with_background(values, full_scale_of(values.dtype, full_scale))
    else:
        probabilities = _normalised(values)
    probabilities.clip(min=_LEAST_PROBABILITY, out=probabilities)
    return np.log(probabilities, out=probabilities)


def _with_background(foreground: np.ndarray, full_scale: float) -> np.ndarray:
    probability = np.divide(foreground, full_scale, dtype=np.float32, order="C").clip(0, 1)
    return np.concatenate([1 - probability, probability])


def _normalised(values: np.ndarray) -> np.ndarray:
    # By a power of two, which rounds nothing, so that a tile with another maximum gets the same numbers.
    _, exponent = math.frexp(float(values.max()))
    scale = 2.0 ** (exponent - 1)
    probabilities = np.empty(values.shape, np.float32)
    np.divide(values, scale, out=probabilities, dtype=np.result_type(values, np.float32), casting="unsafe")
    probabilities.clip(min=0, out=probabilities)
    totals = probabilities.sum(0)
    # Zeros in every class are padding, or lie outside a mask, so they become background.
    is_empty = totals == 0
    probabilities[0][is_empty] = 1
    totals[is_empty] = 1
    return np.divide(probabilities, totals, out=probabilities)


def _from_labels(
    labels: np.ndarray, values: tuple[int, ...], options: UnaryOptions, spacing: Numbers | None
) -> np.ndarray:
    require_memory([labels.shape], 4 * len(values), f"A map of {len(values)} labels", "Crop it, or merge labels.")
    logits = np.zeros((len(values), *labels.shape), np.float32)
    if len(values) == 1:
        return logits
    confidence = options.confidence or _DEFAULT_CONFIDENCE
    margin: np.float32 | np.ndarray = np.float32(logit(confidence) + math.log(len(values) - 1))
    if options.unknown is not None:
        is_unknown = labels == unknown_code(options)
        if is_unknown.any():
            # Beyond the kernels' reach, unknown voxels would otherwise all fall to the first label.
            labels = _nearest_known(labels, is_unknown, spacing)
            margin = np.where(is_unknown, np.float32(_TIE_BREAK), margin)
    for channel, value in zip(logits, values, strict=True):
        np.multiply(labels == value, margin, out=channel)
    return logits


def _nearest_known(labels: np.ndarray, is_unknown: np.ndarray, spacing: Numbers | None) -> np.ndarray:
    if spacing is None:
        spacing = 1.0
    sizes = one_each("spacing", spacing, labels.ndim, "axis")
    nearest = distance_transform_edt(is_unknown, sizes, return_distances=False, return_indices=True)
    return labels[tuple(nearest)]
