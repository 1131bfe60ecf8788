"""Draws strokes on a dense label map, as a person in a hurry would. They serve the demo, tests and benchmarks."""

import numpy as np
from scipy import ndimage

# All in voxels.
_DEEPEST = 8.0
_RADIUS_WINDOW = 9
_WOBBLE_LENGTH = 8.0
_STROKE_LENGTH = 6.0


def draw_strokes(labels: np.ndarray, unlabelled: int, random: np.random.Generator, *, drawn: float = 0.4) -> np.ndarray:
    """Return (*S) `labels` with `unlabelled` everywhere but on thin curves inside each label, slice by slice.

    A curve follows its region's outline at a varying depth, so it keeps off the boundary where the region is wide
    enough. `drawn` is the share of its length that is drawn.
    """
    strokes = np.full_like(labels, unlabelled)
    for index in np.ndindex(labels.shape[:-2]):
        plane = labels[index]
        for value in np.unique(plane):
            curve = _curve_inside(plane == value, random)
            pressure = _smooth_noise(plane.shape, _STROKE_LENGTH, random)
            if curve.any():
                strokes[index][curve & (pressure >= np.quantile(pressure[curve], 1 - drawn))] = value
    return strokes


def _curve_inside(region: np.ndarray, random: np.random.Generator) -> np.ndarray:
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    radii = np.minimum(ndimage.maximum_filter(depth, _RADIUS_WINDOW), _DEEPEST)
    wobble = np.tanh(_smooth_noise(region.shape, _WOBBLE_LENGTH, random))
    core = region & (depth >= radii * (0.7 + 0.25 * wobble))
    return core & ~ndimage.binary_erosion(core)


def _smooth_noise(shape: tuple[int, ...], length: float, random: np.random.Generator) -> np.ndarray:
    noise = ndimage.gaussian_filter(random.standard_normal(shape), length, mode="wrap")
    return (noise - noise.mean()) / noise.std()
