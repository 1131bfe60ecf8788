"""The cheapest post-processing there is."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage


def keep_largest_components(labels: np.ndarray, foreground: Iterable[int], background: int) -> np.ndarray:
    """A copy in which each label keeps only its largest fully connected component."""
    kept = labels.copy()
    for label in foreground:
        mask = labels == label
        components, count = ndimage.label(mask, np.ones((3,) * mask.ndim, bool))
        if count > 1:
            kept[mask & (components != np.bincount(components[mask]).argmax())] = background
    return kept
