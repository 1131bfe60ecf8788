"""The fully connected components of a mask: lesions to detect, and specks to remove."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage


def keep_largest_components(labels: np.ndarray, foreground: Iterable[int], background: int) -> np.ndarray:
    """A copy in which each label keeps only its largest fully connected component."""
    kept = labels.copy()
    for label in foreground:
        mask = labels == label
        components, count = _components(mask)
        if count > 1:
            kept[mask & (components != np.bincount(components[mask]).argmax())] = background
    return kept


def lesion_scores(predicted: np.ndarray, reference: np.ndarray) -> tuple[float, float, float]:
    """Lesion recall, precision and F1. One shared voxel is a hit, and lesions are not matched one to one."""
    shared = predicted & reference
    recall, precision = _fraction_hit(reference, shared), _fraction_hit(predicted, shared)
    f1 = 2 * recall * precision / (recall + precision) if recall + precision else 0.0
    return recall, precision, f1


def _fraction_hit(mask: np.ndarray, shared: np.ndarray) -> float:
    if not shared.any():
        return 0.0 if mask.any() else 1.0
    lesions, count = _components(mask)
    hit = np.zeros(count + 1, bool)
    hit[lesions[shared]] = True
    return int(hit.sum()) / count


def _components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    return ndimage.label(mask, np.ones((3,) * mask.ndim, bool))
