"""The fully connected components of a mask: lesions to detect, and specks to remove."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from densefield.metrics.runs import box_around


class LesionScores(NamedTuple):
    recall: float
    precision: float
    f1: float


def lesion_scores(predicted: np.ndarray, reference: np.ndarray) -> LesionScores:
    """Score the detection of lesions. One shared voxel is a hit, and lesions are not matched one to one."""
    shared = predicted & reference
    recall = _fraction_of_lesions_hit(reference, shared)
    precision = _fraction_of_lesions_hit(predicted, shared)
    if recall + precision == 0:
        return LesionScores(recall, precision, f1=0.0)
    return LesionScores(recall, precision, f1=2 * recall * precision / (recall + precision))


def keep_largest_components(labels: np.ndarray, foreground: Iterable[int], background: int) -> np.ndarray:
    """Return a copy in which each label keeps only its largest component. Of equals, that is the first."""
    result = labels.copy()
    for label in foreground:
        mask = labels == label
        if not mask.any():
            continue
        box = box_around(mask)
        mask = mask[box]
        components, count = label_components(mask)
        if count > 1:
            largest = np.bincount(components[mask]).argmax()
            result[box][mask & (components != largest)] = background
    return result


def count_components(mask: np.ndarray) -> int:
    return label_components(mask)[1]


def _fraction_of_lesions_hit(mask: np.ndarray, shared: np.ndarray) -> float:
    if not shared.any():
        if mask.any():
            return 0.0
        return 1.0  # there was no lesion to miss
    lesions, count = label_components(mask)
    is_hit = np.zeros(count + 1, bool)
    is_hit[lesions[shared]] = True
    return int(is_hit.sum()) / count


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    full_connectivity = np.ones((3,) * mask.ndim, bool)
    return ndimage.label(mask, full_connectivity)
