"""Small generated images with strokes and their true labels, which count from 1."""

import numpy as np
from scipy import ndimage


def dice(found, wanted):
    return 2 * np.count_nonzero(found & wanted) / (np.count_nonzero(found) + np.count_nonzero(wanted))


def ball(shape, centre, radius, spacing=1):
    offsets = (np.moveaxis(np.indices(shape), 0, -1) - centre) * spacing
    return np.linalg.norm(offsets, axis=-1) < radius


def noisy(clean, noise=0.2, seed=0):
    return (clean + np.random.default_rng(seed).normal(0, noise, np.shape(clean))).astype(np.float32)


def organ(noise=0.2):
    """A disc that is ringed by a stroke with a gap, and one just like it that is not meant."""
    shape = (72, 96)
    meant = ball(shape, (36, 28), 14)
    strokes = np.zeros(shape, np.uint8)
    strokes[ball(shape, (36, 28), 21) & ~ball(shape, (36, 28), 20)] = 1
    strokes[:30, 25:31] = 0
    strokes[36, 20:36] = 2
    return noisy(meant | ball(shape, (30, 74), 14), noise)[None], strokes, meant + 1


def material(shape=(96, 96), noise=0.4):
    """Two phases all over the image, with strokes on a short part of two rows of one slice."""
    truth = (ndimage.gaussian_filter(np.random.default_rng(1).standard_normal(shape), 3) > 0.005) + 1
    is_deep = ndimage.minimum_filter(truth, 3) == ndimage.maximum_filter(truth, 3)
    strokes = np.zeros(shape, np.uint8)
    rows = (*(length // 2 for length in shape[:-2]), slice(8, 24, 12), slice(4, 44))
    strokes[rows] = (truth * is_deep)[rows]
    return noisy(truth, noise)[None], strokes, truth


def compartments(side=3):
    """Squares that all look alike between thin dark walls, with a short stroke of its own label in each."""
    truth = np.arange(1, side**2 + 1).reshape(side, side).repeat(20, 0).repeat(20, 1)
    is_wall = ndimage.morphological_gradient(truth, 3) > 0
    strokes = np.zeros_like(truth)
    for column in range(5, 10):  # off the centre, so that the nearest stroke is often wrong
        strokes[4::20, column::20] = truth[4::20, column::20]
    return noisy(~is_wall, 0.1)[None], strokes, np.where(is_wall, 0, truth)
