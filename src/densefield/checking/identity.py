"""Whether a label value stands for the same thing in every case, judged by how its voxels look and where they lie.

A class keeps its brightness, its shape or its place among the others from case to case. The number of an instance
keeps none of them, and a class that is numbered anew in each image turns up under its neighbour's value.
Both show only between cases, so they can be missed in a set of two or three, or where classes differ little.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.label_values import FEWEST_INSTANCES, kind_of

_MOST_CASES = 200
_MOST_REFERENCES = 8

# With this many objects, values need not count from 1 to be instances, and size alone does not make them classes.
_SEVERAL = 5
_MOST = 0.8
_NEARLY_ALL = 0.9
# A feature belongs to the values if they explain this share of its variance.
_CONSISTENT = 0.7
# Smaller differences are no sign of a class: in standard deviations of a structure's voxels, and in logarithms.
_LEAST_CONTRAST = 0.25
_LEAST_TEXTURE = 0.1
_LEAST_SIZE = 0.2
_LEAST_SHAPE = 0.04

# How far one structure is expected to differ between cases, at the least: in standard deviations of its voxels, in
# the logarithm of its size, and in sides of the image.
_USUAL_CONTRAST = 0.3
_USUAL_SIZE = 0.35
_USUAL_SHAPE = 0.04
_USUAL_PLACE = 0.04
_ANYWHERE = 0.25
_HIGH_CONTRAST = 6
# Distances between structures, in those units.
_SAME = 1.3
_ALIKE = 2.0
_UNLIKE = 3.5
_FACTOR_TOLERANCE = 0.2  # of the step from one contrast to the next
# The share of comparisons between two cases that must show a structure under another value.
_OFTEN = 0.25
_MANY_CASES = 10


@dataclass(frozen=True)
class _Looks:
    """The foreground of one case, with a row for each value in ascending order."""

    name: str
    values: list[int]
    contrast: np.ndarray  # (K, C) from the background, in standard deviations of a structure's voxels
    texture: np.ndarray  # (K, 1) the logarithm of that deviation
    size: np.ndarray  # (K, 1) the logarithm of its share of the image
    shape: np.ndarray  # (K, 1) the logarithm of its compactness
    place: np.ndarray  # (K, axes) in sides of the image
    extent: np.ndarray  # (axes,) those sides
    is_one_piece: list[bool]
    touches: np.ndarray  # (K, K) whether two values touch


class Renumbering(NamedTuple):
    """In the case `name`, the label `value` looks as `other_value` does in `other_name`."""

    name: str
    value: int
    other_name: str
    other_value: int


def numbers_instances(cases: Sequence[Fingerprint], values: Collection[int], background: int) -> bool:
    """Whether these values number objects of one kind."""
    looks = _looks(cases, values, background)
    crowded = [case for case in looks if len(case.values) >= FEWEST_INSTANCES]
    if not crowded or np.mean([piece for case in crowded for piece in case.is_one_piece]) < _MOST:
        return False
    counts = [len(case.values) for case in looks]
    has_several = np.median(counts) >= _SEVERAL
    has_same_values = all(case.values == looks[0].values for case in looks)
    if has_same_values and not has_several:
        return False  # a few classes are likelier than just as many objects in every image
    counts_from_one = np.mean([case.values == list(range(1, len(case.values) + 1)) for case in looks]) >= _MOST
    if max(counts) == FEWEST_INSTANCES:
        counts_from_one &= not any(case.touches.any() for case in looks)
    can_be_compared = sum(count > 1 for count in counts) > 1
    may_be_any_numbers = has_several or (can_be_compared and _are_rarely_reused(looks))
    look_like_instances = (counts_from_one and can_be_compared) or (may_be_any_numbers and _are_alike(crowded))
    if not look_like_instances:
        return False
    # Layers and shells each touch the next.
    if np.concatenate([case.touches.diagonal(1) for case in looks]).mean() >= _NEARLY_ALL:
        return False

    features = {"contrast": _LEAST_CONTRAST, "texture": _LEAST_TEXTURE}
    # Some programs number objects by their size, which small ones' compactness follows.
    if not (has_several and _are_sorted_by_size(crowded)):
        features |= {"size": _LEAST_SIZE, "shape": _LEAST_SHAPE}
    if any(_consistency(looks, feature, least) >= _CONSISTENT for feature, least in features.items()):
        return False
    return _consistency_of_arrangement(looks) < _CONSISTENT


def renumberings(cases: Sequence[Fingerprint], values: Collection[int], background: int) -> list[Renumbering]:
    """Return a sign from each case whose classes seem to be numbered anew, if there are too many for chance."""
    looks = _looks(cases, values, background)
    value_sets = {tuple(case.values) for case in looks}
    if len(looks) < 2 or not _follow_from_their_count(value_sets):
        return []
    references = _fullest(looks)[:_MOST_REFERENCES]
    references = [reference for reference in references if len(reference.values) > 1]
    pairs = [(case, reference) for case, reference in product(looks, references) if case is not reference]
    if not pairs:
        return []
    units = _usual_differences(looks)
    is_sharp = _has_sharp_levels(pairs)

    alike_pairs = [(case, reference) for case, reference in pairs if case.values == reference.values]
    only_gain_differs = 2 * sum(_differ_by_a_factor(*pair) for pair in alike_pairs) > len(alike_pairs)

    signs: dict[str, list[Renumbering]] = defaultdict(list)
    for case, reference in pairs:
        if only_gain_differs and case.values == reference.values and _differ_by_a_factor(case, reference):
            continue
        sign = _misplaced(case, reference, units, is_sharp)
        if sign:
            signs[case.name].append(sign)
    signs_by_case = sorted(signs.values(), key=len, reverse=True)

    # A mask that has every class may be numbered rightly by luck, so those that lack one are also judged alone.
    short_pairs = [(case, reference) for case, reference in pairs if len(case.values) < len(reference.values)]
    least_share = _OFTEN
    if len(signs) >= _MANY_CASES:
        least_share /= 2
    for group in (short_pairs, pairs):
        names = {(case.name, reference.name) for case, reference in group}
        count = sum((sign.name, sign.other_name) in names for found in signs_by_case for sign in found)
        if count and count >= least_share * len(group):
            return [found[0] for found in signs_by_case]
    return []


def stands_in_for(cases: Sequence[Fingerprint], value: int, usual_value: int, background: int) -> bool:
    """Whether `value` looks in its cases as `usual_value` does in the others."""
    odd = _looks(cases, [value], background)
    usual = _looks(cases, [usual_value], background)
    if not odd or not usual:
        return False
    has_same_channels = odd[0].contrast.shape == usual[0].contrast.shape
    has_same_axes = len(odd[0].extent) == len(usual[0].extent)
    if not (has_same_channels and has_same_axes):
        return False
    odd_point = np.median([_points(case) for case in odd], axis=0)
    usual_point = np.median([_points(case) for case in usual], axis=0)
    return bool((np.abs(odd_point - usual_point) / _usual_differences(usual)).max() <= _ALIKE)


def _looks(cases: Sequence[Fingerprint], values: Collection[int], background: int) -> list[_Looks]:
    """Describe the cases that hold the background and any of `values`, or an even sample of them."""
    held = [case for case in cases if background in case.structures and not case.structures.keys().isdisjoint(values)]
    # A case that differs in these is reported as such, or is a grey photo among coloured ones.
    forms = Counter((len(case.shape), len(case.minima)) for case in held)
    usual_form = max(forms, key=lambda form: forms[form], default=None)
    held = [case for case in held if (len(case.shape), len(case.minima)) == usual_form]
    step = len(held) // _MOST_CASES + 1
    return [_looks_of(case, sorted(case.structures.keys() & values), background) for case in held[::step]]


def _looks_of(case: Fingerprint, values: list[int], background: int) -> _Looks:
    structures = [case.structures[value] for value in values]
    ground = case.structures[background]
    contrast = np.array([structure.mean for structure in structures]) - ground.mean
    deviations = np.array([structure.deviation for structure in structures])
    # A drawn image has no noise at all.
    least_noise = 0.02 * np.abs(contrast).max(axis=0) + np.finfo(np.float32).tiny
    noise = np.maximum(ground.deviation, least_noise)

    spacing = np.array(case.spacing or (1.0,) * len(case.shape))
    voxels = np.array([[structure.voxels] for structure in structures])
    radii = np.array([[structure.radius] for structure in structures])
    return _Looks(
        name=case.name,
        values=values,
        contrast=contrast / noise,
        texture=np.log(np.maximum(deviations, least_noise) / noise).mean(axis=1, keepdims=True),
        size=np.log(voxels / np.prod(case.shape)),
        shape=np.log(radii) - np.log(voxels * spacing.prod()) / len(spacing),
        place=np.array([structure.centre for structure in structures]),
        extent=spacing * case.shape,
        is_one_piece=[structure.is_one_piece for structure in structures],
        touches=np.array([[value in structure.contacts for value in values] for structure in structures]),
    )


# Instances


def _are_alike(looks: Sequence[_Looks]) -> bool:
    """Whether the objects of a case differ less from each other in brightness than from the background."""
    ratios = []
    for case in looks:
        usual = np.median(case.contrast, axis=0)
        spread = np.median(np.linalg.norm(case.contrast - usual, axis=1))
        ratios.append(spread / max(np.linalg.norm(usual), 1))
    return bool(np.median(ratios) < 1 / 3)


def _are_rarely_reused(looks: Sequence[_Looks]) -> bool:
    """Whether most values are in one case alone, as numbers that run on from image to image are."""
    case_counts = Counter(value for case in looks for value in case.values)
    return bool(np.mean([count == 1 for count in case_counts.values()]) >= _MOST)


def _are_sorted_by_size(looks: Sequence[_Looks]) -> bool:
    steps = np.concatenate([np.diff(case.size[:, 0]) for case in looks])
    return bool((steps <= 0).all() or (steps >= 0).all())


def _steps(looks: Sequence[_Looks], rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each two values that follow each other in several cases, return how their rows differ in each."""
    steps = defaultdict(list)
    for case, case_rows in zip(looks, rows, strict=True):
        for pair, step in zip(pairwise(case.values), np.diff(case_rows, axis=0), strict=True):
            steps[pair].append(step)
    return [np.array(found) for found in steps.values() if len(found) > 1]


def _agreement(steps: Sequence[np.ndarray], least: float) -> float:
    """The correlation of a step between two cases: 1 if it is always the same and well above `least`, 0 by chance."""
    shared = 0.0
    total = 0.0
    for found in steps:
        squares = np.square(found).sum()
        shared += (np.square(found.sum(axis=0)).sum() - squares) / (len(found) - 1)
        total += squares + len(found) * least**2
    if not total:
        return 0.0
    return shared / total


def _consistency(looks: Sequence[_Looks], feature: str, least: float) -> float:
    return _agreement(_steps(looks, [getattr(case, feature) for case in looks]), least)


def _consistency_of_arrangement(looks: Sequence[_Looks]) -> float:
    """How well the direction from one value to the next agrees between cases, as it does along a spine or a jaw."""
    directions = []
    for found in _steps(looks, [case.place * case.extent for case in looks]):
        lengths = np.linalg.norm(found, axis=1, keepdims=True)
        directions.append(found / np.maximum(lengths, np.finfo(float).tiny))
    return _agreement(directions, 0)


# Classes under other values


def _follow_from_their_count(value_sets: Collection[tuple[int, ...]]) -> bool:
    """Whether each mask could have been numbered by itself: from 1, or with the same greys or colours for as many."""
    if all(kind_of(values) == "numbers" for values in value_sets):
        return all(values == tuple(range(1, len(values) + 1)) for values in value_sets)
    return len(value_sets) == len({len(values) for values in value_sets})


def _fullest(looks: Sequence[_Looks]) -> list[_Looks]:
    """Put the cases with the most values first, and else shuffle them, since neighbours in a list are often alike."""
    order = np.random.default_rng(0).permutation(len(looks))
    return sorted((looks[index] for index in order), key=lambda case: -len(case.values))


def _points(case: _Looks) -> np.ndarray:
    """A row for each structure: its contrast in each channel, its size and its place."""
    # The noise is only estimated, so a high contrast is known to a share of itself.
    contrast = np.arcsinh(case.contrast / _HIGH_CONTRAST) * _HIGH_CONTRAST
    return np.hstack([contrast, case.size, case.shape, case.place])


def _usual_differences(looks: Sequence[_Looks]) -> np.ndarray:
    """How much each column of `_points` differs between cases for one class, judged by those with the most classes."""
    channels = looks[0].contrast.shape[1]
    least = np.array([_USUAL_CONTRAST] * channels + [_USUAL_SIZE, _USUAL_SHAPE] + [_USUAL_PLACE] * len(looks[0].extent))
    fullest = _fullest(looks)[: 2 * _MOST_REFERENCES]
    differences: list[list[float]] = []
    for case, other in pairwise(fullest):
        if len(other.values) < len(fullest[0].values) and len(differences) >= _SEVERAL:
            break
        for row, between in enumerate(_differences(other, case)):
            # The values may be in another order, so a brightness is compared with the one that is most like it.
            differences.append([*between[:, :channels].min(axis=0), *between[row, channels:]])
    if not differences:
        return least
    units = np.maximum(1.5 * np.median(differences, axis=0), least)
    # Where structures may lie anywhere, their places tell nothing.
    places = units[-len(looks[0].extent) :]
    if places.max() > _ANYWHERE:
        places[:] = np.inf
    return units


def _differences(case: _Looks, other: _Looks) -> np.ndarray:
    """(K, K of `other`, columns): how the points of every two structures differ."""
    return np.abs(_points(case)[:, None] - _points(other)[None])


def _contrast_distances(case: _Looks, other: _Looks) -> np.ndarray:
    channels = case.contrast.shape[1]
    return _differences(case, other)[..., :channels].max(axis=2) / _USUAL_CONTRAST


def _has_sharp_levels(pairs: Sequence[tuple[_Looks, _Looks]]) -> bool:
    """Whether a structure's brightness is either just that of one in another case or far from all, as in CT."""
    nearest = np.concatenate([_contrast_distances(case, other).min(axis=1) for case, other in pairs])
    return bool(np.mean((nearest <= _SAME) | (nearest >= _UNLIKE)) >= _NEARLY_ALL)


def _misplaced(case: _Looks, reference: _Looks, units: np.ndarray, is_sharp: bool) -> Renumbering | None:
    """Find a structure that is unlike that of its value in `reference`, and like another there."""
    found = None
    if is_sharp:
        found = _first_misplaced(case, reference, _contrast_distances(case, reference), _SAME)
    distances = (_differences(case, reference) / units).max(axis=2)
    # A shift of the whole case brings some structures to another's place, but not all of them.
    if not found and (distances.min(axis=1) <= _ALIKE).all():
        found = _first_misplaced(case, reference, distances, _ALIKE)
    return found


def _differ_by_a_factor(case: _Looks, other: _Looks) -> bool:
    """Whether the distinct contrasts of one case are the other's times one factor, as gain or noise makes them."""
    lengths = [np.linalg.norm(looks.contrast) for looks in (case, other)]
    if min(lengths) == 0:
        return False
    shares = case.contrast / lengths[0]
    difference = np.abs(shares - other.contrast / lengths[1]).max()
    least_step = np.diff(np.sort(shares, axis=0), axis=0).min(axis=0).max()
    return bool(difference < _FACTOR_TOLERANCE * least_step)


def _first_misplaced(case: _Looks, reference: _Looks, distances: np.ndarray, alike: float) -> Renumbering | None:
    nearest = distances.argmin(axis=1)
    matched_rows = np.flatnonzero(distances.min(axis=1) <= alike)
    if len(set(nearest[matched_rows])) < len(matched_rows):
        return None
    for row in matched_rows:
        value = case.values[row]
        if value in reference.values and distances[row, reference.values.index(value)] >= _UNLIKE:
            return Renumbering(case.name, value, reference.name, reference.values[nearest[row]])
    return None
