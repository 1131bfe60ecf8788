"""Detection of lesions, which are the fully connected components of a mask."""

import numpy as np
from scipy import ndimage


def lesion_scores(predicted: np.ndarray, reference: np.ndarray) -> tuple[float, float, float]:
    """Lesion recall, precision and F1. One shared voxel is a hit, and lesions are not matched one to one."""
    shared = predicted & reference
    recall, precision = _fraction_hit(reference, shared), _fraction_hit(predicted, shared)
    f1 = 2 * recall * precision / (recall + precision) if recall + precision else 0.0
    return recall, precision, f1


def _fraction_hit(mask: np.ndarray, shared: np.ndarray) -> float:
    if not shared.any():
        return 0.0 if mask.any() else 1.0
    lesions, count = ndimage.label(mask, np.ones((3,) * mask.ndim, bool))
    hit = np.zeros(count + 1, bool)
    hit[lesions[shared]] = True
    return int(hit.sum()) / count
