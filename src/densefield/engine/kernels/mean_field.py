"""One mean-field iteration, forward and backward, on strips of points that stay in the cache.

Scratch memory holds rows of one strip each: C for each kernel's message, and C to work in. After each
of the two come W more, as the lattice reads and writes whole vectors of channels. Then come W + C spare ones
and, for the backward pass, a block of running sums for each entry of the mixing.
"""

from typing import Any, NamedTuple

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, STRIP, STRIP_LANES
from densefield.engine.kernels.functions import EXP_LANES, exp, larger, magnitude
from densefield.engine.kernels.moves import Pointer, at, load, store
from densefield.engine.kernels.passes import (
    SplatTables,
    clear_part,
    prefetch_strip,
    read,
    read_ahead,
    read_now,
    read_scale,
    slice_strip,
    splat_strip,
    strip_place,
    write,
)
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import (
    ONE_LANE,
    convert,
    folded,
    where_less,
    zeros,
)
from densefield.engine.kernels.widths import WIDEST

# Smaller gradients become zero: times a weight they would be denormal, which is many times slower.
_LEAST_GRADIENT = 1e-28


class FusedLattice(NamedTuple):
    """A lattice that a step slices, and splats its result into. An empty array leaves its stage out."""

    tables: SplatTables
    blurred: np.ndarray
    received_scale: np.ndarray
    sums: np.ndarray
    sent_scale: np.ndarray


class Messages(NamedTuple):
    """Where a step's messages come from."""

    # The first kernels' lattices, or one that is all empty. The backward pass takes only one.
    lattices: tuple[FusedLattice, ...]
    filtered: np.ndarray  # (kernels · B, C−1, N), the others' messages
    totals: np.ndarray  # (kernels or 1, B, N), the sum of a message over the classes


@inlined
def _receive(
    messages: Messages, usual_total: float, batch: int, item: int, first: int, rows: Pointer, kernels: int, classes: int
) -> None:
    """Complete every kernel's rows, of which the sliced ones are there already.

    The first class's message is the total less the other classes'.
    """
    sliced = 0
    if len(messages.lattices[0].blurred) > 0:
        sliced = len(messages.lattices)
    for index in range(kernels):
        kernel_rows = at(rows, index * classes * STRIP)
        rest = zeros(rows, STRIP_LANES) + usual_total
        if messages.totals.size > 0:
            rest = read(messages.totals, min(index, len(messages.totals) - 1), item, first)
        if index < sliced:
            gain = read_scale(messages.lattices[index].received_scale, item, first)
            for label in range(1, classes):
                message = load(kernel_rows, label * STRIP, STRIP_LANES) * gain
                store(kernel_rows, label * STRIP, message)
                rest = rest - message
        else:
            for label in range(1, classes):
                message = read(messages.filtered, (index - sliced) * batch + item, label - 1, first)
                store(kernel_rows, label * STRIP, message)
                rest = rest - message
        store(kernel_rows, 0, rest)


@inlined
def _add_mixed(total: Any, rows: Pointer, matrices: np.ndarray, diagonal: bool, label: int) -> Any:
    """`total` plus one row of Σₖ matrices[k] · messages[k]."""
    kernels, classes, _ = matrices.shape
    first_sender = label if diagonal else 0
    stop_sender = label + 1 if diagonal else classes
    for index in range(kernels):
        factors = at(matrices, (index * classes + label) * classes)
        for sender in range(first_sender, stop_sender):
            total = total + load(rows, (index * classes + sender) * STRIP, STRIP_LANES) * factors[sender]
    return total


@kernel
def forward_step(
    part: int,
    thread: int,
    messages: Messages,
    parts: np.ndarray,
    scratch: np.ndarray,
    unary: np.ndarray,
    matrices: np.ndarray,
    diagonal: bool,
    softmax: bool,
    result: np.ndarray,
) -> None:
    """Write the next logits or, with `softmax`, as many of the posterior's last classes as `result` has room for."""
    batch, classes, points = unary.shape
    left_out = classes - result.shape[1]
    rows = at(scratch, thread * scratch.shape[1])
    work = at(rows, (max(len(matrices), 1) * classes + WIDEST) * STRIP)
    by_point = at(work, (classes + WIDEST) * STRIP)
    for index in range(len(messages.lattices)):
        clear_part(messages.lattices[index].tables, part, messages.lattices[index].sums)
    for strip in range(parts[part, 0], parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        for index in range(len(messages.lattices)):
            lattice = messages.lattices[index]
            prefetch_strip(lattice.tables, strip)
            slice_strip(lattice.blurred, lattice.tables, strip, at(rows, (index * classes + 1) * STRIP), by_point)
        _receive(messages, 1.0, batch, item, first, rows, len(matrices), classes)
        largest = zeros(rows, STRIP_LANES) - np.inf
        for label in range(classes):
            logit = _add_mixed(read_now(unary, item, label, first), rows, matrices, diagonal, label)
            store(work, label * STRIP, logit)
            largest = larger(largest, logit)
        if not softmax:
            for label in range(classes):
                read_ahead(unary, item, label, first, STRIP_LANES)
                write(result, item, label, first, load(work, label * STRIP, STRIP_LANES))
            continue

        store(by_point, 0, largest)
        for place in range(0, STRIP, len(EXP_LANES)):
            top = load(by_point, place, EXP_LANES)
            total = zeros(rows, EXP_LANES)
            for label in range(classes):
                read_ahead(unary, item, label, first + place, EXP_LANES)  # here, where arithmetic hides the wait
                odds = exp(load(work, label * STRIP + place, EXP_LANES) - top)
                store(rows, label * STRIP + place, odds)  # over the messages, which are spent
                total = total + odds
            store(by_point, place, total)
        share = 1 / load(by_point, 0, STRIP_LANES)
        for label in range(left_out, classes):
            write(result, item, label - left_out, first, load(rows, label * STRIP, STRIP_LANES) * share)
        if len(messages.lattices[0].sums) == 0:  # the last step, which splats nothing
            continue
        for index in range(len(messages.lattices)):
            lattice = messages.lattices[index]
            gain = read_scale(lattice.sent_scale, item, first)
            for label in range(1, classes):
                store(work, label * STRIP, load(rows, label * STRIP, STRIP_LANES) * share * gain)
            splat_strip(at(work, STRIP), lattice.tables, part, strip, lattice.sums, by_point)


@kernel
def mask_step(
    part: int,
    thread: int,
    messages: Messages,
    parts: np.ndarray,
    scratch: np.ndarray,
    unary: np.ndarray,
    gains: np.ndarray,
    diagonal: bool,
    sigmoid: bool,
    result: np.ndarray,
) -> None:
    """`forward_step` for channels that are each a mask of their own. Write the next log-odds, or their `sigmoid`.

    `gains`, (kernels, masks, 2), multiply a kernel's message and its total. `diagonal` is not used.
    """
    batch, masks, points = unary.shape
    rows = at(scratch, thread * scratch.shape[1])
    by_point = at(rows, (masks + WIDEST) * STRIP)
    lattice = messages.lattices[0]
    sliced = min(len(lattice.blurred), 1)
    clear_part(lattice.tables, part, lattice.sums)
    for strip in range(parts[part, 0], parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        prefetch_strip(lattice.tables, strip)
        slice_strip(lattice.blurred, lattice.tables, strip, rows, by_point)
        received = read_scale(lattice.received_scale, item, first)
        sent = read_scale(lattice.sent_scale, item, first)
        for mask in range(masks):
            logit = read(unary, item, mask, first)
            for index in range(len(gains)):
                total = zeros(rows, STRIP_LANES) + 1
                if messages.totals.size > 0:
                    total = read(messages.totals, min(index, len(messages.totals) - 1), item, first)
                if index < sliced:
                    message = load(rows, mask * STRIP, STRIP_LANES) * received
                else:
                    message = read(messages.filtered, (index - sliced) * batch + item, mask, first)
                logit = logit + message * gains[index, mask, 0] + total * gains[index, mask, 1]
            if not sigmoid:
                write(result, item, mask, first, logit)
                continue
            store(by_point, 0, logit)
            for place in range(0, STRIP, len(EXP_LANES)):
                some = load(by_point, place, EXP_LANES)
                odds = exp(0 - magnitude(some))
                store(by_point, place, where_less(some, 0, odds, 1) / (1 + odds))
            probability = load(by_point, 0, STRIP_LANES)
            write(result, item, mask, first, probability)
            store(rows, mask * STRIP, probability * sent)
        if sigmoid and len(lattice.sums) > 0:
            splat_strip(rows, lattice.tables, part, strip, lattice.sums, by_point)


@kernel
def split_gradient(
    part: int,
    thread: int,
    gradient: np.ndarray,
    scale: np.ndarray,
    tables: SplatTables,
    sums: np.ndarray,
    scratch: np.ndarray,
    others: np.ndarray,
    totals: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Splat the classes but the first, and write them and the sum over all.

    `sizes`, (parts, B, 2), gains the magnitudes of that sum and of the gradient.
    """
    batch, classes, points = gradient.shape
    rows = at(scratch, thread * scratch.shape[1])
    by_point = at(rows, (classes + WIDEST) * STRIP)
    clear_part(tables, part, sums)
    for strip in range(tables.parts[part, 0], tables.parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        prefetch_strip(tables, strip)
        total = size = zeros(rows, STRIP_LANES)
        gain = read_scale(scale, item, first)
        for label in range(classes):
            value = read(gradient, item, label, first)
            total = total + value
            size = size + magnitude(value)
            if label > 0:
                write(others, item, label - 1, first, value)
                store(rows, label * STRIP, value * gain)
        write(totals, item, np.int64(0), first, total)
        item_sizes = at(sizes, 2 * (part * batch + item))
        store(item_sizes, 0, convert(folded(magnitude(total), ONE_LANE), item_sizes) + item_sizes[0])
        store(item_sizes, 1, convert(folded(size, ONE_LANE), item_sizes) + item_sizes[1])
        splat_strip(at(rows, STRIP), tables, part, strip, sums, by_point)


@kernel
def backward_step(
    part: int,
    thread: int,
    messages: Messages,
    parts: np.ndarray,
    scratch: np.ndarray,
    posterior: np.ndarray,
    transposes: np.ndarray,
    diagonal: bool,
    accumulated: np.ndarray,
    unary_gradient: np.ndarray,
    mixing_gradients: np.ndarray,
    result: np.ndarray,
) -> None:
    """Take one iteration's gradient, filtered by the adjoints, back to the `result` for the iteration before.

    `unary_gradient` becomes `accumulated` plus that, and the part adds its share to its row of `mixing_gradients`.
    """
    batch, classes, points = unary_gradient.shape
    rows = at(scratch, thread * scratch.shape[1])
    work = at(rows, (len(transposes) * classes + WIDEST) * STRIP)
    by_point = at(work, (classes + WIDEST) * STRIP)
    probabilities = at(by_point, WIDEST * STRIP)
    products = at(probabilities, classes * STRIP)
    tables, blurred, _, sums, sent_scale = messages.lattices[0]
    clear_part(tables, part, sums)
    for strip in range(parts[part, 0], parts[part + 1, 0]):
        item, first = strip_place(strip, points)
        prefetch_strip(tables, strip)
        slice_strip(blurred, tables, strip, at(rows, STRIP), by_point)
        _receive(messages, 0.0, batch, item, first, rows, len(transposes), classes)
        # A softmax ignores what its classes' gradients have in common, so the first one's is taken from all.
        expected = zero = zeros(rows, STRIP_LANES)
        common = _add_mixed(zero, rows, transposes, diagonal, np.int64(0))
        first_probability = zero + 1
        for label in range(1, classes):
            probability = read(posterior, item, label - 1, first)
            gradient = _add_mixed(zero - common, rows, transposes, diagonal, label)
            store(probabilities, label * STRIP, probability)
            store(work, label * STRIP, gradient)
            expected = expected + probability * gradient
            first_probability = first_probability - probability
        store(probabilities, 0, first_probability)

        for row in range(len(transposes) * classes):
            message = load(rows, row * STRIP, STRIP_LANES)
            for label in range(classes):
                place = (row * classes + label) * BLOCK
                product = folded(message * load(probabilities, label * STRIP, STRIP_LANES), BLOCK_LANES)
                store(products, place, load(products, place, BLOCK_LANES) + product)

        gain = read_scale(sent_scale, item, first)
        first_gradient = zero
        for label in range(1, classes):
            gradient = load(work, label * STRIP, STRIP_LANES) - expected
            gradient = gradient * load(probabilities, label * STRIP, STRIP_LANES)
            write(unary_gradient, item, label, first, read(accumulated, item, label, first) + gradient)
            first_gradient = first_gradient - gradient
            gradient = where_less(magnitude(gradient), _LEAST_GRADIENT, 0, gradient)
            write(result, item, label - 1, first, gradient)
            store(work, label * STRIP, gradient * gain)
        write(unary_gradient, item, np.int64(0), first, read(accumulated, item, np.int64(0), first) + first_gradient)
        splat_strip(at(work, STRIP), tables, part, strip, sums, by_point)

    for entry in range(transposes.size):
        target = at(mixing_gradients, part * transposes.size + entry)
        store(target, 0, folded(load(products, entry * BLOCK, BLOCK_LANES), ONE_LANE) + target[0])
        store(products, entry * BLOCK, zeros(products, BLOCK_LANES))
