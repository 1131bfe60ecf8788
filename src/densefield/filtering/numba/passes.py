"""The lattice's three passes: splat, blur and slice.

Images keep their channels apart, (B, C, N), and the lattice keeps them together, (V, W), so that a
vertex is one vector. Each block of points is transposed between the two while it is in the cache.
A call handles the W channels that start at `channel`. Kernels are compiled for each W and each count of
corners, which unrolls the inner loops.
"""

import numpy as np

from densefield.filtering.numba.embedding import BLOCK, POINTS
from densefield.filtering.numba.runtime import kernel
from densefield.filtering.numba.vectors import Lanes, load, load_clipped, store, store_first, transpose, zeros


@kernel
def splat(
    values: np.ndarray,
    scale: np.ndarray,
    channel: int,
    vertices: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    lattice: np.ndarray,
    scratch: np.ndarray,
    width: Lanes,
    corners: Lanes,
) -> None:
    """Add the points of blocks `start` to `stop` to their vertices. `scratch` starts as zeros."""
    _, channels, points = values.shape
    blocks_per_item, by_point = (points + BLOCK - 1) // BLOCK, len(width) * BLOCK
    for block in range(start, stop):
        item, first = block // blocks_per_item, block % blocks_per_item * BLOCK
        for row in range(min(len(width), channels - channel)):
            sent = load_clipped(values, (item * channels + channel + row) * points + first, POINTS)
            if scale.size > 0:
                sent = sent * load_clipped(scale, item * points + first, POINTS)
            store(scratch, row * BLOCK, sent)
        store(scratch, by_point, transpose(scratch, 0, width, POINTS))
        for lane in range(BLOCK):
            point = load(scratch, by_point + lane * len(width), width)
            for corner in range(len(corners)):
                place = vertices[block, corner, lane] * len(width)
                store(lattice, place, load(lattice, place, width) + point * weights[block, corner, lane])


@kernel
def blur(source: np.ndarray, neighbours: np.ndarray, start: int, stop: int, target: np.ndarray, width: Lanes) -> None:
    """Taps of ½, 1, ½ along one lattice axis."""
    for vertex in range(start, stop):
        ahead = load(source, neighbours[vertex, 0] * len(width), width)
        behind = load(source, neighbours[vertex, 1] * len(width), width)
        store(target, vertex * len(width), load(source, vertex * len(width), width) + (ahead + behind) * 0.5)


@kernel
def slice_(
    lattice: np.ndarray,
    vertices: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    factor: float,
    scale: np.ndarray,
    channel: int,
    result: np.ndarray,
    scratch: np.ndarray,
    width: Lanes,
    corners: Lanes,
) -> None:
    """Interpolate the lattice at the points of blocks `start` to `stop`."""
    _, channels, points = result.shape
    blocks_per_item, by_point = (points + BLOCK - 1) // BLOCK, len(width) * BLOCK
    for block in range(start, stop):
        item, first = block // blocks_per_item, block % blocks_per_item * BLOCK
        for lane in range(BLOCK):
            point = zeros(lattice, width)
            for corner in range(len(corners)):
                vertex = load(lattice, vertices[block, corner, lane] * len(width), width)
                point = point + vertex * weights[block, corner, lane]
            store(scratch, by_point + lane * len(width), point)
        store(scratch, 0, transpose(scratch, by_point, POINTS, width))
        gain = zeros(result, POINTS) + factor
        if scale.size > 0:
            gain = gain * load_clipped(scale, item * points + first, POINTS)
        for row in range(min(len(width), channels - channel)):
            place = (item * channels + channel + row) * points + first
            store_first(result, place, load(scratch, row * BLOCK, POINTS) * gain, points - first)


@kernel
def add_rows(source: np.ndarray, numbers: np.ndarray, target: np.ndarray, width: Lanes) -> None:
    """`target[numbers] += source`, which NumPy does several times slower."""
    for row in range(len(numbers)):
        place = numbers[row] * len(width)
        store(target, place, load(target, place, width) + load(source, row * len(width), width))
