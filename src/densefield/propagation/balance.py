"""Decides from the strokes whether the labels are organs, which connection finds, or materials, which appearance does.

Either of two signs calls for connection: the strokes fence the labels in, or the labels look alike on strokes that are
left out. The second would not do alone. It sees nothing of what lies beyond the strokes, and the arcs along a thin wall
predict each other as badly as the strokes in a rock's pores do.
"""

import math

import numpy as np
from scipy.spatial import KDTree

from densefield.propagation.appearance import Appearance
from densefield.propagation.features import Features
from densefield.propagation.strokes import Strokes, evenly_spread

_LOWEST_SHARE = 0.0015
_HIGHEST_SHARE = 0.3
# Connection has its highest share behind a fence of this cost, and falls off with this power behind weaker ones.
_FULL_FENCE = 4.5
_FENCE_POWER = 3.0
_WEAKEST_PART = 0.1  # a structure may run out of the image along this much of the rim
# Likewise where appearance gets this much less of the held-out strokes right than the nearest other stroke does.
_FULL_DISADVANTAGE = 0.35
_DISADVANTAGE_SLOPE = 10.0

_FOLDS = 3
_HELD_OUT_SAMPLES = 500


def connection_share(features: Features, strokes: Strokes, rim_costs: np.ndarray) -> float:
    """Connection's share of the evidence. `rim_costs` are the (classes, n) path costs on a box around the strokes."""
    # The freest label is the background, and the next tells whether all the others are fenced in.
    fence = np.sort(np.quantile(rim_costs, _WEAKEST_PART, axis=1))[1]
    strength = min(fence / _FULL_FENCE, 1) ** _FENCE_POWER
    if strength < 1:
        disadvantage = -_held_out_advantage(features, strokes)
        strength = max(strength, math.exp(_DISADVANTAGE_SLOPE * min(disadvantage - _FULL_DISADVANTAGE, 0)))
    return float(max(_HIGHEST_SHARE * strength, _LOWEST_SHARE))


def _held_out_advantage(features: Features, strokes: Strokes) -> float:
    """How much more of a stroke that is left out its appearance gets right than the nearest other stroke does."""
    samples = features.responses[:, strokes.sample]
    positions = np.transpose(np.unravel_index(strokes.sample, features.shape)) * features.steps
    classes = strokes.sample_classes
    pieces = _pieces(strokes)
    folds = np.where(pieces < 0, -1, (pieces + classes) % _FOLDS)
    gains = np.zeros(strokes.class_count)
    tested = np.zeros(strokes.class_count)
    for fold in np.unique(folds[folds >= 0]):
        kept = np.flatnonzero(folds != fold)
        left_out = evenly_spread(np.flatnonzero(folds == fold), _HELD_OUT_SAMPLES)
        model = Appearance.fit(features, strokes.sample[kept], classes[kept])
        by_appearance = model.probabilities(samples[:, left_out]).argmax(0)
        _, nearest = KDTree(positions[kept]).query(positions[left_out])
        truth = classes[left_out]
        np.add.at(gains, truth, (by_appearance == truth).astype(int) - (classes[kept][nearest] == truth))
        np.add.at(tested, truth, 1)
    return float(np.mean(gains / tested.clip(1)))


def _pieces(strokes: Strokes) -> np.ndarray:
    """Number each label's strokes from 0. A lone stroke is cut in two, and a lone voxel gets −1: it must stay in."""
    pieces = np.full(len(strokes.sample), -1)
    for index in range(strokes.class_count):
        own = np.flatnonzero(strokes.sample_classes == index)
        _, numbers = np.unique(strokes.sample_strokes[own], return_inverse=True)
        if numbers.any():
            pieces[own] = numbers
        elif len(own) > 1:
            pieces[own] = 2 * np.arange(len(own)) // len(own)
    return pieces
