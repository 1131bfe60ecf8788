"""Decide and score regions, which are sets of classes and may overlap.

The network and the CRF still have a class for each label. A region's probability is the sum of its classes'.
"""

from collections.abc import Iterator

import numpy as np

from densefield.metrics.overlap import Overlap, count_overlap
from densefield.model.config import ModelConfig

# Decides between classes that lie in the same regions.
_TIE_BREAK = 1e-3


def class_scores(probabilities: np.ndarray, config: ModelConfig) -> Iterator[np.ndarray]:
    """Yield a score for each class of (classes, *S) probabilities, of which the highest is to be picked.

    With regions, that puts a voxel in those whose probability is over a half, or as nearly as a class can.
    """
    if not config.regions:
        yield from probabilities
        return
    membership = config.membership
    for own, in_regions in zip(probabilities, membership.T, strict=True):
        # The sum, over the class's regions, of how far each one's probability exceeds a half.
        excess = np.tensordot(in_regions @ membership, probabilities, 1) - in_regions.sum() / 2
        yield excess + _TIE_BREAK * own


def reported_overlaps(predicted: np.ndarray, truth: np.ndarray, config: ModelConfig) -> list[Overlap]:
    """Return the overlap of each of `config.reported`, from flat arrays of class numbers."""
    if not config.regions:
        overlaps = count_overlap(predicted[None], truth[None])
        return [overlaps.get(index, Overlap()) for index in range(1, len(config.label_values))]
    region_overlaps = []
    for is_member in config.membership.astype(np.uint8):
        overlaps = count_overlap(is_member[predicted][None], is_member[truth][None])
        region_overlaps.append(overlaps.get(1, Overlap()))
    return region_overlaps
