"""Finds the lattice simplex around each point: its cell, the order of its corners, and their weights.

Points are taken in blocks of `BLOCK`, one to a vector lane. Each item of a batch is padded to whole strips
of `STRIP` points, and the padding, like masked points, gets weights of zero.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from densefield.filtering.keys import SUBDIVISIONS, KeyLayout
from densefield.filtering.numba.memory import as_array, as_scale
from densefield.filtering.numba.moves import AHEAD, Pointer, at, load, load_first, prefetch, store
from densefield.filtering.numba.runtime import inlined
from densefield.filtering.numba.vectors import (
    convert,
    floor,
    lane_numbers,
    lanes,
    nearest,
    rounded_product,
    where_less,
    zeros,
)
from densefield.filtering.points import Points

BLOCK, STRIP = 16, 64
BLOCK_LANES, STRIP_LANES = lanes(BLOCK), lanes(STRIP)
BLOCKS_IN_STRIP = STRIP // BLOCK
# The blocks of one job.
CHUNK = 512


class Source(NamedTuple):
    """`Points` as kernels read them."""

    channels: np.ndarray  # (B, R, N)
    mask: np.ndarray  # (B, 1, N) of int8, or empty
    grid: np.ndarray  # (axes, 3): length, origin and step
    lift: np.ndarray
    float32_scales: np.ndarray
    blocks_in_item: int


def as_source(points: Points, mask: Tensor | None, layout: KeyLayout) -> Source:
    channels = as_array(points.channels)
    grid = np.array([points.shape, points.origin, points.steps], float).T.copy()
    blocks_in_item = -(-channels.shape[2] // STRIP) * BLOCKS_IN_STRIP
    return Source(channels, as_scale(mask, np.int8), grid, layout.lift, layout.float32_scales, blocks_in_item)


@inlined
def locate(
    source: Source, block: int, labels: Pointer, cells: Pointer, fractions: Pointer, order: Pointer, weights: Pointer
) -> Any:
    """Embed one block. Returns a vector that is 1 for the points that count, and 0 for the others.

    The last four hold a vector for each of the D+1 axes: float64 `cells`, int32 scratch, the axes' int32
    `labels` in the `order` that walks round the simplex, and the corners' `weights`.
    """
    _, channels, points = source.channels.shape
    axes, corners = len(source.grid), len(source.lift)
    item = block // source.blocks_in_item
    first = (block - item * source.blocks_in_item) * BLOCK
    valid = where_less(lane_numbers(order, BLOCK_LANES), min(points - first, BLOCK), 1, 0)
    # Padding repeats a real point, so that its keys are in range.
    first = min(first, points - 1)
    index = where_less(0, valid, lane_numbers(cells, BLOCK_LANES), 0) + first

    # Each column of the lift is constant above its last entry, so a running sum does the product.
    scales = source.float32_scales
    later, later_in_float32 = zeros(cells, BLOCK_LANES), zeros(scales, BLOCK_LANES)
    for axis in range(corners - 1, -1, -1):
        lifted, in_float32 = later, later_in_float32
        if axis > 0:
            if axis > axes:
                row = at(source.channels, (item * channels + axis - 1 - axes) * points + first)
                prefetch(row, AHEAD, BLOCK_LANES)
                feature = where_less(0, valid, load_first(row, 0, BLOCK_LANES, points - first), row[0])
            else:
                along = at(source.grid, 3 * (axis - 1))
                outer = floor((index + 0.5) * (1 / along[0]))
                feature = convert((index - outer * along[0] + along[1]) * along[2], source.channels)
                index = outer
            if len(scales) > 0:
                term = rounded_product(convert(feature, scales), scales[axis - 1])
                in_float32, later_in_float32 = in_float32 - rounded_product(term, axis), later_in_float32 + term
            else:
                column = at(source.lift, axis - 1)
                lifted = later + convert(feature, cells) * column[axis * (corners - 1)]
                later = later + convert(feature, cells) * column[0]
        if len(scales) > 0:
            # Only the gaps between fractions count, so they may as well run from −½ to ½.
            whole = nearest(in_float32 * (1 / corners))
            cell, rest = convert(whole, cells), convert(in_float32 - whole * corners, cells)
            fraction = convert(nearest(rest * (SUBDIVISIONS / corners)), fractions)
        else:
            lifted = floor(lifted * SUBDIVISIONS + 0.5)
            cell = floor(lifted * (1 / SUBDIVISIONS))
            fraction = convert(lifted - cell * SUBDIVISIONS, fractions)
        store(cells, axis * BLOCK, cell)

        # An insertion sort, which keeps equal fractions in their order of arrival.
        label = zeros(order, BLOCK_LANES) + labels[axis]
        for place in range((corners - 1 - axis) * BLOCK, 0, -BLOCK):
            other, its_label = load(fractions, place - BLOCK, BLOCK_LANES), load(order, place - BLOCK, BLOCK_LANES)
            store(fractions, place, where_less(fraction, other, other, fraction))
            store(order, place, where_less(fraction, other, its_label, label))
            label = where_less(fraction, other, label, its_label)
            fraction = where_less(fraction, other, fraction, other)
        store(fractions, 0, fraction)
        store(order, 0, label)

    if source.mask.size > 0:
        valid = valid * convert(load_first(source.mask, item * points + first, BLOCK_LANES, points - first), order)
    unit = convert(valid, weights) * (1 / SUBDIVISIONS)
    previous = load(fractions, (corners - 1) * BLOCK, BLOCK_LANES) - int(SUBDIVISIONS)
    for place in range(0, corners * BLOCK, BLOCK):
        fraction = load(fractions, place, BLOCK_LANES)
        prefetch(weights, place + AHEAD, BLOCK_LANES)
        store(weights, place, convert(fraction - previous, weights) * unit)
        previous = fraction
    return valid
