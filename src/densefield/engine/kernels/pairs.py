"""Sums over a sample of pairs of voxels: the fast twin of the plain ones in `filtering/sigma_gradient.py`."""

import numpy as np

from densefield.engine.kernels.functions import exp
from densefield.engine.kernels.moves import at, load, store
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import lanes, where_less, zeros
from densefield.engine.pair_sample import LARGEST_SQUARE, RUN

_RUN_LANES = lanes(RUN)


@kernel
def sum_pairs(
    run: int,
    thread: int,
    starts: np.ndarray,
    coordinates: np.ndarray,
    shape: np.ndarray,
    steps: np.ndarray,
    shifts: np.ndarray,
    flat_shifts: np.ndarray,
    shift_weights: np.ndarray,
    received: np.ndarray,
    sent: np.ndarray,
    reference: np.ndarray,
    valid: np.ndarray,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add up one run's pairs, into zeros. `scratch` has a vector for each feature.

    A run's `coordinates` and `received` values are rows of RUN numbers. The rows of `sent`, `reference` and `valid`
    hold all the voxels, between RUN zeros at each end, which `starts` counts.
    """
    draws, senders, axes = shifts.shape
    length = len(valid)
    draw = run % draws
    start = starts[run]
    features = axes + len(reference)
    squares = at(scratch, thread * scratch.shape[1])
    own_values = at(received, run * len(sent) * RUN)
    plain_sums = at(sums, run * 2 * (features + 1) * RUN)
    product_sums = at(plain_sums, (features + 1) * RUN)
    plain_total = product_total = zero = zeros(sums, _RUN_LANES)
    for index in range(draw * senders, (draw + 1) * senders):
        sender = start + at(flat_shifts, index)[0]
        if sender < 0 or sender > length - RUN:
            continue
        weight = load(valid, sender, _RUN_LANES) * at(shift_weights, index)[0]
        shift = at(shifts, index * axes)
        for axis in range(axes):
            position = load(coordinates, (run * axes + axis) * RUN, _RUN_LANES) + shift[axis]
            weight = where_less(position, 0, 0, where_less(position, shape[axis], weight, 0))
            store(squares, axis * RUN, zero + (shift[axis] * steps[axis]) ** 2)
        distance = zero
        for channel in range(len(reference)):
            row = at(reference, channel * length)
            difference = load(row, sender, _RUN_LANES) - load(row, start, _RUN_LANES)
            square = difference * difference
            square = where_less(square, LARGEST_SQUARE, square, LARGEST_SQUARE)
            store(squares, (axes + channel) * RUN, square)
            distance = distance + square
        weight = weight * exp(distance * -0.5)
        product = zero
        for channel in range(len(sent)):
            value = load(sent, channel * length + sender, _RUN_LANES)
            product = product + load(own_values, channel * RUN, _RUN_LANES) * value
        product = product * weight

        plain_total = plain_total + weight
        product_total = product_total + product
        for place in range(0, features * RUN, RUN):
            square = load(squares, place, _RUN_LANES)
            store(plain_sums, place, load(plain_sums, place, _RUN_LANES) + weight * square)
            store(product_sums, place, load(product_sums, place, _RUN_LANES) + product * square)
    store(plain_sums, features * RUN, plain_total)
    store(product_sums, features * RUN, product_total)
