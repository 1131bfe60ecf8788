"""Decides from the strokes whether the labels are organs, which connection finds, or materials, which appearance does.

Any of three signs calls for connection: the strokes fence the labels in, appearance finds little that connection has
not, or the labels look alike on strokes that are left out. The last would not do alone. It sees nothing of what lies
beyond the strokes, and the arcs along a thin wall predict each other as badly as the strokes in a rock's pores do.
"""

import math

import numpy as np
from scipy.spatial import KDTree

from densefield.propagation.appearance import Appearance
from densefield.propagation.features import Features
from densefield.propagation.strokes import Strokes, Surroundings, evenly_spread

_LOWEST_SHARE = 0.0015
_HIGHEST_SHARE = 0.3
# Each sign is at its full strength at the first of its numbers, and fades below that as fast as the second says.
_FULL_FENCE = 3.0
_FENCE_POWER = 3.0
_FULL_AGREEMENT = 0.9
_AGREEMENT_SLOPE = 25.0
_FULL_DISADVANTAGE = 0.35
_DISADVANTAGE_SLOPE = 10.0

_AGREEMENT_STRENGTH = 0.2  # it is judged near the strokes, so it may not overrule appearance far from them
_HIGHEST_FENCE = 12.0  # in an image without noise, any edge costs far more
_OPEN_PART = 0.1  # a fenced structure may run out of the image along this much of the rim
_OPENING_SLOPE = 12.0
_FOLDS = 3
_HELD_OUT_SAMPLES = 500


def connection_share(
    features: Features, strokes: Strokes, surroundings: Surroundings, appearance: np.ndarray, costs: np.ndarray
) -> float:
    """Connection's share of the evidence, from the (classes, N) probabilities by `appearance` and path `costs`."""
    rim_costs = costs[:, surroundings.rim]
    background = int(np.bincount(rim_costs.argmin(0)).argmax())
    fence = _fence(features, strokes, surroundings.rim, rim_costs, background)
    is_background = costs[:, surroundings.inside].argmin(0) == background
    agreement = _agreement(appearance[background, surroundings.inside], is_background)

    strength = _AGREEMENT_STRENGTH * math.exp(_AGREEMENT_SLOPE * min(agreement - _FULL_AGREEMENT, 0))
    strength = max(strength, (fence / _FULL_FENCE) ** _FENCE_POWER)
    if strength < 1:
        disadvantage = -_held_out_advantage(features, strokes)
        strength = max(strength, math.exp(_DISADVANTAGE_SLOPE * (disadvantage - _FULL_DISADVANTAGE)))
    return float(np.clip(_HIGHEST_SHARE * strength, _LOWEST_SHARE, _HIGHEST_SHARE))


def _fence(features: Features, strokes: Strokes, rim: np.ndarray, rim_costs: np.ndarray, background: int) -> float:
    """What it costs the freest label but one to reach the rim, if the background's strokes lie around the others.

    The cost is also high for a few blobs that were drawn on among many, but their strokes lie open.
    """
    cost = np.sort(np.quantile(rim_costs, _OPEN_PART, axis=1))[1]
    opening = np.mean(strokes.sample_classes[_nearest(features, rim, among=strokes.sample)] != background)
    return float(min(cost, _HIGHEST_FENCE) * math.exp(-_OPENING_SLOPE * max(opening - _OPEN_PART, 0)))


def _nearest(features: Features, voxels: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each of `voxels`, the index of the nearest one in `among`."""
    _, indices = KDTree(_positions(features, among)).query(_positions(features, voxels))
    return indices


def _positions(features: Features, voxels: np.ndarray) -> np.ndarray:
    """Where these voxels lie, as (voxels, axes)."""
    return np.transpose(np.unravel_index(voxels, features.shape)) * features.steps


def _agreement(probabilities: np.ndarray, is_inside: np.ndarray) -> float:
    """The soft Dice of a region or of all outside it, whichever is smaller."""
    sizes = probabilities.sum() + is_inside.sum()
    smaller_sizes = max(min(sizes, 2 * len(is_inside) - sizes), 1)
    return float(1 - np.abs(probabilities - is_inside).sum() / smaller_sizes)


def _held_out_advantage(features: Features, strokes: Strokes) -> float:
    """How much more of a stroke that is left out its appearance gets right than the nearest other stroke does."""
    samples = features.responses[:, strokes.sample]
    classes = strokes.sample_classes
    pieces = _pieces(strokes)
    folds = np.where(pieces < 0, -1, (pieces + classes) % _FOLDS)
    gains = np.zeros(strokes.class_count)
    tested = np.zeros(strokes.class_count)
    for fold in np.unique(folds[folds >= 0]):
        kept = np.flatnonzero(folds != fold)
        left_out = evenly_spread(np.flatnonzero(folds == fold), _HELD_OUT_SAMPLES)
        # The wide filters would recognise a stroke's place, which the piece beside it shares.
        model = Appearance.fit(features, strokes.sample[kept], classes[kept], features.local_weights)
        by_appearance = model.probabilities(samples[:, left_out]).argmax(0)
        nearest = _nearest(features, strokes.sample[left_out], among=strokes.sample[kept])
        truth = classes[left_out]
        by_nearness = classes[kept][nearest]
        np.add.at(gains, truth, by_appearance == truth)
        np.subtract.at(gains, truth, by_nearness == truth)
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
