"""What a Gaussian compares: the taps along a grid's axes, and the features of a posterior.

Every back end takes these from here, so this module imports neither Numba nor torch.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

# Anything smaller separates the same voxels, and its reciprocal could overflow float32 features.
SMALLEST_SIGMA = 1e-20
# Beyond 4.5 sigmas lies 7e-6 of a Gaussian's mass.
_REACH_IN_SIGMAS = 4.5

# Stored models depend on these three, and on `_class_vectors`.
_MOST_CLASSES_IN_FULL = 8
_CLASS_DIMENSIONS = 6
_HIGHEST_FREQUENCY = 128


def gaussian_taps(shape: Sequence[int], steps: Sequence[float], *, truncate: bool) -> list[np.ndarray]:
    """For each axis, the weights of the offsets −r…r, where a voxel is `step` sigmas long."""
    taps = []
    for length, step in zip(shape, steps, strict=True):
        distance = np.arange(1 - length, length) * step
        if truncate:
            distance = distance[np.abs(distance) <= _REACH_IN_SIGMAS]
        taps.append(np.exp(-0.5 * distance**2))
    return taps


def posterior_dimensions(classes: int, *, full: bool) -> int:
    """How many features a posterior becomes. A lattice's cost grows far faster than their number."""
    if full or classes <= _MOST_CLASSES_IN_FULL:
        return classes - 1
    return _CLASS_DIMENSIONS


def posterior_projection(sigmas: np.ndarray, *, full: bool) -> np.ndarray:
    """The (D, C) table that turns a posterior into features: a constant, and then a column for each later class.

    In C−1 dimensions the distances are those of the probabilities over their `sigmas`. Those lie in a plane whose
    normal is `sigmas`, and a reflection turns that normal onto the last axis, which is then constant and can go.
    In fewer, a voxel's features are the mean of its classes' vectors, and the distances are the same on average.
    """
    classes = len(sigmas)
    if posterior_dimensions(classes, full=full) == classes - 1:
        identity = np.eye(classes)
        mirror = sigmas / np.linalg.norm(sigmas) + identity[-1]
        reflection = identity - 2 * np.outer(mirror, mirror) / (mirror @ mirror)
        projection = reflection[:-1] / sigmas
    else:
        projection = _class_vectors(classes) / sigmas
    # The first probability is one less the others, which makes its column a constant term.
    projection[:, 1:] -= projection[:, :1]
    return projection


@cache
def _class_vectors(classes: int) -> np.ndarray:
    """A unit vector for each class, as (6, C), with no two near each other.

    Class c lies at the angle 2πck/C on each of three circles. The frequencies k are 1 and the two that keep the nearest
    classes furthest apart. Unlike an optimiser's result, such whole numbers are the same on every machine.
    """
    frequencies = np.arange(1, min(classes // 2, _HIGHEST_FREQUENCY) + 1)
    angles = 2 * math.pi / classes * np.outer(frequencies, np.arange(classes))
    cosines = np.cos(angles[:, 1 : classes // 2 + 1])
    nearness = np.array([(cosines[0] + second + cosines).max(1) for second in cosines])
    second, third = np.argwhere(nearness < nearness.min() + 1e-9)[0]
    chosen = angles[[0, second, third]]
    return np.concatenate([np.cos(chosen), np.sin(chosen)]) / math.sqrt(3)
