"""Finds the lattice simplex around each point: its corners and their barycentric weights.

Points are taken in blocks of `BLOCK`, one to a vector lane. A block never spans two items of a batch.
"""

import numpy as np

from densefield.filtering.keys import SUBDIVISIONS, KeyLayout
from densefield.filtering.numba.runtime import inlined, kernel
from densefield.filtering.numba.table import VertexTable, expect, insert
from densefield.filtering.numba.vectors import (
    Lanes,
    convert,
    floor,
    lanes,
    load,
    load_clipped,
    store,
    where_less,
    zeros,
)

BLOCK = 16
POINTS = lanes(BLOCK)


def embed(
    features: np.ndarray,
    mask: np.ndarray,
    layout: KeyLayout,
    blocks: range,
    vertices: np.ndarray,
    weights: np.ndarray,
) -> VertexTable:
    """Fill these blocks of `vertices` and `weights`, (blocks, D+1, BLOCK), numbering vertices afresh."""
    corners = vertices.shape[1]
    table = VertexTable(len(layout.item_step))
    floats, integers = np.empty((4, corners, BLOCK)), np.empty((2, corners, BLOCK), np.int64)
    corner_keys = np.empty((corners, BLOCK, len(table.words)), np.int64)
    done = blocks.start
    while done < blocks.stop:
        table.reserve(max(table.count // 2, 4096, corners * BLOCK))
        done, table.count = _embed(
            features, mask, layout.lift, layout.lowest_cell, layout.cell_steps, layout.item_step,
            layout.axis_steps, done, blocks.stop, vertices, weights, table.slots, table.keys, table.count,
            table.words, *floats, *integers, corner_keys,
        )  # fmt: skip
    return table


@kernel
def _embed(
    features: np.ndarray,
    mask: np.ndarray,
    lift: np.ndarray,
    lowest_cell: np.ndarray,
    cell_steps: np.ndarray,
    item_step: np.ndarray,
    axis_steps: np.ndarray,
    start: int,
    stop: int,
    vertices: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    count: int,
    words: Lanes,
    nearest: np.ndarray,
    residuals: np.ndarray,
    ranks: np.ndarray,
    corrected: np.ndarray,
    cells: np.ndarray,
    axes: np.ndarray,
    corner_keys: np.ndarray,
) -> tuple[int, int]:
    """Embed blocks until the table may fill. Returns the next block and the count of vertices."""
    _, dimensions, points = features.shape
    corners, blocks_per_item = dimensions + 1, (points + BLOCK - 1) // BLOCK
    for block in range(start, stop):
        if count + corners * BLOCK > len(keys):
            return block, count
        item, first = block // blocks_per_item, block % blocks_per_item * BLOCK
        _round_to_cells(features, item * dimensions * points + first, lift, nearest, residuals)
        _rank_residuals(nearest, residuals, lowest_cell, ranks, corrected, cells)
        _order_corners(ranks, corrected, axes, weights, block * corners * BLOCK)

        for lane in range(BLOCK):
            key = load(item_step, 0, words) * item
            for axis in range(dimensions):
                key = key + load(cell_steps, axis * len(words), words) * cells[axis, lane]
            for corner in range(corners):
                expect(slots, key)
                store(corner_keys, (corner * BLOCK + lane) * len(words), key)
                key = key + load(axis_steps, axes[corner, lane] * len(words), words)

        for corner in range(corners):
            for lane in range(BLOCK):
                vertex = 0
                if first + lane < points and (mask.size == 0 or mask[item, 0, first + lane]):
                    key = load(corner_keys, (corner * BLOCK + lane) * len(words), words)
                    vertex, count = insert(slots, keys, count, key, words)
                vertices[block, corner, lane] = vertex
    return stop, count


@inlined
def _round_to_cells(
    features: np.ndarray, offset: int, lift: np.ndarray, nearest: np.ndarray, residuals: np.ndarray
) -> None:
    _, dimensions, points = features.shape
    # Each column of the lift is constant above its last entry, so a running sum does the product.
    later = zeros(nearest, POINTS)
    for axis in range(dimensions, -1, -1):
        lifted = later
        if axis > 0:
            feature = convert(load_clipped(features, offset + (axis - 1) * points, POINTS), nearest)
            lifted = later + feature * lift[axis, axis - 1]
            later = later + feature * lift[0, axis - 1]
        lifted = floor(lifted * SUBDIVISIONS + 0.5) * (1 / SUBDIVISIONS)
        cell = floor(lifted + 0.5)
        store(nearest, axis * BLOCK, cell)
        store(residuals, axis * BLOCK, lifted - cell)


@inlined
def _rank_residuals(
    nearest: np.ndarray,
    residuals: np.ndarray,
    lowest_cell: np.ndarray,
    ranks: np.ndarray,
    corrected: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Rank from the largest residual down, and move the worst-rounded coordinates back into the plane."""
    corners = len(nearest)
    excess = zeros(nearest, POINTS)
    for axis in range(corners):
        excess = excess + load(nearest, axis * BLOCK, POINTS)
    for axis in range(corners):
        residual, rank = load(residuals, axis * BLOCK, POINTS), excess
        for other in range(axis):
            rank = where_less(load(residuals, other * BLOCK, POINTS), residual, rank, rank + 1)
        for other in range(axis + 1, corners):
            rank = where_less(residual, load(residuals, other * BLOCK, POINTS), rank + 1, rank)
        move = where_less(rank, 0, 1, where_less(rank, corners, 0, -1))
        store(ranks, axis * BLOCK, rank + move * corners)
        store(corrected, axis * BLOCK, residual - move)
        cell = load(nearest, axis * BLOCK, POINTS) + move - lowest_cell[axis]
        store(cells, axis * BLOCK, convert(cell, cells))


@inlined
def _order_corners(
    ranks: np.ndarray, residuals: np.ndarray, axes: np.ndarray, weights: np.ndarray, offset: int
) -> None:
    """Sort the axes from the smallest residual up. The gaps between the residuals are the weights."""
    corners = len(ranks)
    smallest = previous = zeros(ranks, POINTS)
    for corner in range(corners):
        residual = chosen_axis = zeros(ranks, POINTS)
        for axis in range(corners):
            miss = load(ranks, axis * BLOCK, POINTS) - (corners - 1 - corner)
            residual = where_less(miss * miss, 0.5, load(residuals, axis * BLOCK, POINTS), residual)
            chosen_axis = where_less(miss * miss, 0.5, axis, chosen_axis)
        store(axes, corner * BLOCK, convert(chosen_axis, axes))
        store(weights, offset + corner * BLOCK, convert(residual - previous, weights))
        previous = residual
        if corner == 0:
            smallest = residual
    store(weights, offset, convert(1 + smallest - previous, weights))
