"""Finds the lattice simplex around each point: its cell, the order of its corners, and their weights.

Points are taken in blocks of `BLOCK`, one to a vector lane. Each item of a batch is padded to whole strips
of `STRIP` points, and the padding, like masked points, gets weights of zero.
"""

from typing import Any, NamedTuple

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.moves import AHEAD, Pointer, at, load, load_first, prefetch, store
from densefield.engine.kernels.vectors import (
    convert,
    floor,
    lane_numbers,
    lanes,
    nearest,
    rounded_product,
    where_less,
    zeros,
)
from densefield.engine.keys import SUBDIVISIONS

BLOCK = 16
STRIP = 64
BLOCK_LANES = lanes(BLOCK)
STRIP_LANES = lanes(STRIP)
BLOCKS_IN_STRIP = STRIP // BLOCK
# The number of blocks in one job.
CHUNK = 512


class PointArrays(NamedTuple):
    """The points to embed, as kernels read them. Their features are a position on `grid`, and then `channels`."""

    channels: np.ndarray  # (B, R, N)
    mask: np.ndarray  # (B, 1, N) of int8, or empty
    grid: np.ndarray  # (axes, 3): length, origin and step
    lift: np.ndarray  # as in `KeyLayout`, like `float32_scales`
    float32_scales: np.ndarray
    blocks_in_item: int


@inlined
def locate(
    source: PointArrays,
    block: int,
    labels: Pointer,
    cells: Pointer,
    fractions: Pointer,
    order: Pointer,
    weights: Pointer,
) -> Any:
    """Embed one block. Returns a vector that is 1 for the points that count, and 0 for the others.

    The last four hold a vector for each of the D+1 axes: float64 `cells`, int32 scratch, the axes' int32
    `labels` in the `order` that walks round the simplex, and the corners' `weights`.
    """
    _, channels, points = source.channels.shape
    axes = len(source.grid)
    corners = len(source.lift)
    item = block // source.blocks_in_item
    first = (block - item * source.blocks_in_item) * BLOCK
    valid = where_less(lane_numbers(order, BLOCK_LANES), min(points - first, BLOCK), 1, 0)
    # Padding repeats a real point, so that its keys are in range.
    first = min(first, points - 1)
    index = where_less(0, valid, lane_numbers(cells, BLOCK_LANES), 0) + first

    # Each column of the lift is constant above its last entry, so a running sum does the product.
    scales = source.float32_scales
    running_sum = zeros(cells, BLOCK_LANES)
    running_sum_float32 = zeros(scales, BLOCK_LANES)
    for axis in range(corners - 1, -1, -1):
        lifted = running_sum
        lifted_float32 = running_sum_float32
        if axis > 0:
            if axis > axes:
                row = at(source.channels, (item * channels + axis - 1 - axes) * points + first)
                prefetch(row, AHEAD, BLOCK_LANES)
                feature = where_less(0, valid, load_first(row, 0, BLOCK_LANES, points - first), row[0])
            else:
                grid_row = at(source.grid, 3 * (axis - 1))
                length = grid_row[0]
                origin = grid_row[1]
                step = grid_row[2]
                outer_index = floor((index + 0.5) * (1 / length))
                feature = convert((index - outer_index * length + origin) * step, source.channels)
                index = outer_index
            if len(scales) > 0:
                term = rounded_product(convert(feature, scales), scales[axis - 1])
                lifted_float32 = lifted_float32 - rounded_product(term, axis)
                running_sum_float32 = running_sum_float32 + term
            else:
                column = at(source.lift, axis - 1)
                lifted = running_sum + convert(feature, cells) * column[axis * (corners - 1)]
                running_sum = running_sum + convert(feature, cells) * column[0]
        if len(scales) > 0:
            # Only the gaps between fractions count, so they may as well run from −½ to ½.
            whole = nearest(lifted_float32 * (1 / corners))
            cell = convert(whole, cells)
            remainder = convert(lifted_float32 - whole * corners, cells)
            fraction = convert(nearest(remainder * (SUBDIVISIONS / corners)), fractions)
        else:
            lifted = floor(lifted * SUBDIVISIONS + 0.5)
            cell = floor(lifted * (1 / SUBDIVISIONS))
            fraction = convert(lifted - cell * SUBDIVISIONS, fractions)
        store(cells, axis * BLOCK, cell)

        # An insertion sort, which keeps equal fractions in their order of arrival.
        label = zeros(order, BLOCK_LANES) + labels[axis]
        for place in range((corners - 1 - axis) * BLOCK, 0, -BLOCK):
            other = load(fractions, place - BLOCK, BLOCK_LANES)
            other_label = load(order, place - BLOCK, BLOCK_LANES)
            store(fractions, place, where_less(fraction, other, other, fraction))
            store(order, place, where_less(fraction, other, other_label, label))
            label = where_less(fraction, other, label, other_label)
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
