"""The permutohedral lattice's geometry, and integer keys for its vertices that cannot overflow.

D features are lifted into the plane of D+1 coordinates that sum to zero (Adams, Baek and Davis, 2010).
A point lies in a simplex whose first corner is (D+1)·cell, for a whole-number vector `cell`. A key is
linear in a vertex's coordinates, so each step through the lattice adds a constant to it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Grid points often lie exactly between two simplices. Rounding coordinates to this fraction of a cell
# keeps the last bit of a sum from choosing between them, so that every back end builds the same lattice.
SUBDIVISIONS = 2.0**30

# The usual scale, which pydensecrf has, matches the Gaussian's variance, but the lattice's kernel has a
# flatter top. From 2% to 4% narrower, its worst error in benchmarks/filter_error.py falls below 3%.
_NARROWING = 1.03
_WORD_CAPACITY = 2**62
# Up to here float64 places a point to a millionth of a sigma.
_LARGEST_FEATURE = 1e9


@dataclass(frozen=True)
class KeyLayout:
    """How to embed one batch of features. A key has W int64 words, as many as the data need."""

    lift: np.ndarray  # (D+1, D): features to coordinates, in cells
    lowest_cell: np.ndarray  # (D+1,): subtracted from every cell
    cell_steps: np.ndarray  # (D+1, W): the key's change for one cell along each coordinate
    item_step: np.ndarray  # (W,): the change from one item of the batch to the next
    # (D+1, W): the change to the neighbour along each lattice axis. The same steps, in the order of
    # the point's residuals from smallest to largest, walk round the corners of its simplex.
    axis_steps: np.ndarray


def output_scale(dimensions: int) -> float:
    """Brings the row sums near a Gaussian's of height one (Krähenbühl and Koltun's constant)."""
    return 1 / (1 + 2.0**-dimensions)


def plan_keys(features: Tensor) -> tuple[Tensor, KeyLayout]:
    """Size the keys for (B, D, N) features. Returns the features to embed, too."""
    batch, dimensions, _ = features.shape
    low, high = _bounds(features)
    if not np.isfinite([low, high]).all():
        raise ValueError("The features overflow once divided by their sigmas: use larger sigmas.")
    if max(-low.min(), high.max()) > _LARGEST_FEATURE:
        features = _close_gaps(features)
        low, high = _bounds(features)

    lift = _lift(dimensions)
    # The margin covers rounding to a cell, the other corners of the simplex, and their neighbours.
    lowest_cell = np.floor(np.minimum(lift * low, lift * high).sum(1)) - 4
    highest_cell = np.ceil(np.maximum(lift * low, lift * high).sum(1)) + 4
    # The coordinates sum to zero, so the last one is left out of the key.
    extents = [int(cells) * (dimensions + 1) for cells in (highest_cell - lowest_cell)[:-1]]
    strides = _pack([*extents, batch])
    item_step = strides[-1].copy()
    strides[-1] = 0
    cell_steps = (dimensions + 1) * strides
    return features, KeyLayout(lift, lowest_cell, cell_steps, item_step, strides.sum(0) - cell_steps)


def _bounds(features: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.array(features.amin((0, 2)).tolist()), np.array(features.amax((0, 2)).tolist())


def _lift(dimensions: int) -> np.ndarray:
    """An orthogonal basis of the plane, scaled so that splat, blur and slice together have a sigma near one."""
    order = np.arange(1, dimensions + 1)
    basis = np.triu(np.ones((dimensions + 1, dimensions)))
    basis[order, order - 1] = -order
    return basis * _NARROWING * math.sqrt(2 / 3) / np.sqrt(order * (order + 1))


def _pack(extents: list[int]) -> np.ndarray:
    """Mixed-radix strides, (fields, W). A field that would overflow its word starts the next one."""
    places, word, stride = [], 0, 1
    for extent in extents:
        if stride * extent > _WORD_CAPACITY:
            word, stride = word + 1, 1
        places.append((word, stride))
        stride *= extent
    # Kernels are compiled for each word count, so it is rounded up to a power of two.
    strides = np.zeros((len(extents), 1 << word.bit_length()), np.int64)
    for field, (word, stride) in enumerate(places):
        strides[field, word] = stride
    return strides


def _close_gaps(features: Tensor) -> Tensor:
    """Shrink the empty stretches of huge features to a width that still no weight crosses."""
    features = features.cpu().to(torch.float64, copy=True)
    # The blur reaches further in more dimensions, about √(D+1) sigmas times a small constant.
    widest_gap = 16 * math.sqrt(features.shape[1] + 1)
    for item in features:
        for feature in item:
            if feature.abs().max() > _LARGEST_FEATURE:
                levels, level_of_point = feature.unique(return_inverse=True)
                gaps = levels.diff(prepend=levels[:1]).clamp(max=widest_gap)
                feature.copy_(gaps.cumsum(0)[level_of_point])
    return features
