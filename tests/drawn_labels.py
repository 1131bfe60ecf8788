"""Small label maps of the forms that the checks must tell apart."""

import numpy as np
from scipy.ndimage import gaussian_filter

SHAPE = (48, 48)


def ball(centre, radius, shape=SHAPE):
    axes = np.meshgrid(*(np.linspace(0, 1, side) for side in shape), indexing="ij")
    return sum((axis - middle) ** 2 for axis, middle in zip(axes, centre, strict=True)) < radius**2


def nested(seed, values, radius=0.35, shape=SHAPE):
    """The first value around shells of the others."""
    centre = np.random.default_rng(seed).uniform(0.42, 0.58, len(shape))
    labels = np.full(shape, values[0])
    for depth, value in enumerate(values[1:]):
        labels[ball(centre, radius * (1 - depth / (len(values) - 1)), shape)] = value
    return labels


def scattered(seed, values, shape=SHAPE, *, in_reading_order=False):
    """A small ball of each value, anywhere."""
    generator = np.random.default_rng(seed)
    grid = (4,) * len(shape)
    slots = generator.permutation(np.prod(grid))[: len(values)]
    if in_reading_order:
        slots.sort()
    labels = np.zeros(shape, int)
    for value, slot in zip(values, slots, strict=True):
        centre = (np.array(np.unravel_index(slot, grid)) + 0.5) / 4
        labels[ball(centre, generator.uniform(0.07, 0.1), shape)] = value
    return labels


def spine(seed, values):
    """Equal blocks, one below the other, of which the first lies at any height."""
    top, left = np.random.default_rng(seed).integers(1, 8, 2)
    labels = np.zeros(SHAPE, int)
    for index, value in enumerate(values):
        labels[top + 5 * index :, 10 + left :][:4, :9] = value
    return labels


def rimmed(seed, value, rim):
    return nested(seed, [0, rim, *[value] * 6])


def rock(seed, shape=SHAPE):
    """0 in the pores, which are a fifth of it, and 255 in the solid."""
    field = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5, mode="wrap")
    return 255 * (field > np.quantile(field, 0.2))
