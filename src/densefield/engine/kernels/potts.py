"""The two halves of an iteration of the Potts model: the softmax's sums, and the messages of a group of classes.

A group's values stream through each lattice. Only the points that the next strip needs are splatted, and each pass of
the blur follows the one before it at a distance. A pass writes each vertex a little further down the same memory,
over a value that no vertex needs any more, and that memory is a ring. So a lattice with narrow sigmas in position
stays in the cache, whatever the image's size.
"""

from typing import Any, NamedTuple

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, STRIP, STRIP_LANES
from densefield.engine.kernels.functions import EXP_LANES, exp, larger
from densefield.engine.kernels.moves import AHEAD, Pointer, at, load, load_first, prefetch, store, store_first
from densefield.engine.kernels.passes import read, read_scale, slice_group, splat_group, write
from densefield.engine.kernels.runtime import kernel
from densefield.engine.kernels.vectors import Lanes, where_less, zeros
from densefield.engine.kernels.widths import WIDEST, for_any_width

# The softmax reads this many points of a class at a time. Hundreds of shorter streams would evict each other.
RUN = 8 * STRIP
# Where nothing is kept for each class, a run's sums still fit in the first-level cache.
LONG_RUN = 4 * RUN
# A thread's scratch memory has these many rows of a strip: one group's logits and messages, and room to transpose.
SCRATCH_ROWS = 3 * WIDEST
# The vertices that a pass of the blur takes at a time.
PIECE = 128
# Only a class that is nowhere above this probability may be left out.
LIKELY = 0.03
# The columns of `Stream.schedule`.
VERTEX_STOP, BLURRED_STOP, SPLAT_STOP = range(3)
# The square of a smaller probability would be denormal, which is many times slower.
_LEAST_SQUARED = 1e-15


class Stream(NamedTuple):
    """A lattice, and when each of its vertices is needed."""

    vertices: np.ndarray  # as in `SplatTables`, like `weights`
    weights: np.ndarray
    neighbours: np.ndarray
    before: np.ndarray  # (1, 1, N) or empty, like `after`
    after: np.ndarray
    # (strips + 1, 3). Row s + 1 has three stops: of the vertices that the strips up to s touch, of those that are
    # blurred before strip s is sliced, and of the strips that must be splatted for that.
    schedule: np.ndarray
    shifts: np.ndarray  # (D+2,): before each pass, and after the last, vertex v is in slot v + shift of the ring
    piece: int  # how many vertices a pass takes before the next pass has its turn
    ring_mask: int  # its length less one
    ring_start: int  # in a thread's slots. The slot before it is zero, and stands for missing neighbours.


class Logits(NamedTuple):
    """The state of the iteration. A class that has had no message has the unary as its logits."""

    unary: np.ndarray  # (1, C, N), like `refined`
    refined: np.ndarray
    is_refined: np.ndarray  # (C,)
    # (1, 3, N): each point's largest logit, one over the sum of its odds, and the sum of its probabilities below LIKELY
    softmax: np.ndarray


@inlined
def _class_logits(logits: Logits, label: int) -> Pointer:
    points = logits.unary.shape[2]
    if logits.is_refined[label]:
        return at(logits.refined, label * points)
    return at(logits.unary, label * points)


@kernel
def sum_odds(
    job: int, thread: int, logits: Logits, last: bool, runs_in_job: int, scratch: np.ndarray, moments: np.ndarray
) -> None:
    """Fill `logits.softmax` for some runs of points.

    The job's row of `moments`, (jobs, 2, C, BLOCK), gets each class's largest probability and sum of squared ones, by
    lane. The `last` time, the probabilities replace the refined logits instead.
    """
    _, classes, points = logits.unary.shape
    top = at(scratch, thread * scratch.shape[1])
    shares = at(top, RUN)
    scattered = at(shares, RUN)
    odds = at(scattered, RUN)
    peaks = at(moments, 2 * job * classes * BLOCK)
    squares = at(peaks, classes * BLOCK)
    for place in range(0, 2 * classes * BLOCK, BLOCK):
        store(peaks, place, zeros(peaks, BLOCK_LANES))
    for start in range(job * runs_in_job * RUN, min((job + 1) * runs_in_job * RUN, points), RUN):
        count = min(RUN, points - start)
        for place in range(0, count, STRIP):
            store(top, place, zeros(top, STRIP_LANES) - np.inf)
            store(shares, place, zeros(top, STRIP_LANES))
            store(scattered, place, zeros(top, STRIP_LANES))
        for label in range(classes):
            row = at(_class_logits(logits, label), start)
            later_row = at(_class_logits(logits, min(label + 2, classes - 1)), start)
            for place in range(0, count, STRIP):
                prefetch(later_row, place, STRIP_LANES)
                logit = load_first(row, place, STRIP_LANES, count - place)
                store(odds, label * RUN + place, logit)
                store(top, place, larger(load(top, place, STRIP_LANES), logit))
        for label in range(classes):
            for place in range(0, count, len(EXP_LANES)):
                odd = exp(load(odds, label * RUN + place, EXP_LANES) - load(top, place, EXP_LANES))
                store(odds, label * RUN + place, odd)
                store(shares, place, load(shares, place, EXP_LANES) + odd)
        for place in range(0, count, STRIP):
            share = 1 / load(shares, place, STRIP_LANES)
            store_first(logits.softmax, start + place, load(top, place, STRIP_LANES), count - place)
            store_first(logits.softmax, points + start + place, share, count - place)
            # Read back, so that there are zeros beyond the last point.
            store(shares, place, load_first(logits.softmax, points + start + place, STRIP_LANES, count - place))

        for label in range(classes):
            if last:
                for place in range(0, count, STRIP):
                    result = load(odds, label * RUN + place, STRIP_LANES) * load(shares, place, STRIP_LANES)
                    store_first(logits.refined, label * points + start + place, result, count - place)
                continue
            peak = load(peaks, label * BLOCK, BLOCK_LANES)
            square = load(squares, label * BLOCK, BLOCK_LANES)
            for place in range(0, count, BLOCK):
                probability = load(odds, label * RUN + place, BLOCK_LANES) * load(shares, place, BLOCK_LANES)
                probability = larger(probability, _LEAST_SQUARED)
                peak = larger(peak, probability)
                square = square + probability * probability
                unlikely = where_less(probability, LIKELY, probability, 0)
                store(scattered, place, load(scattered, place, BLOCK_LANES) + unlikely)
            store(peaks, label * BLOCK, peak)
            store(squares, label * BLOCK, square)
        for place in range(0, count, STRIP):
            store_first(logits.softmax, 2 * points + start + place, load(scattered, place, STRIP_LANES), count - place)


@kernel
def add_squares(
    job: int, thread: int, logits: Logits, labels: np.ndarray, factors: np.ndarray, result: np.ndarray
) -> None:
    """To one long run of `result`, add each of these classes' squared probability times its factor."""
    points = len(result)
    start = job * LONG_RUN
    stop = min(start + LONG_RUN, points)
    for label in labels:
        row = _class_logits(logits, label)
        for first in range(start, stop, len(EXP_LANES)):
            count = stop - first
            prefetch(row, first + RUN, EXP_LANES)
            odds = exp(load_first(row, first, EXP_LANES, count) - load_first(logits.softmax, first, EXP_LANES, count))
            probability = larger(odds * load_first(logits.softmax, points + first, EXP_LANES, count), _LEAST_SQUARED)
            total = load_first(result, first, EXP_LANES, count) + probability * probability * factors[label]
            store_first(result, first, total, count)


@inlined
def _find_slots(stream: Stream, strip: int, shift: int, slots: Pointer) -> None:
    """Write the ring's slot for each corner of a strip."""
    size = stream.vertices.shape[1] * STRIP
    for place in range(0, size, STRIP):
        prefetch(stream.vertices, (strip + 2) * size + place, STRIP_LANES)
        prefetch(stream.weights, (strip + 2) * size + place, STRIP_LANES)
        store(slots, place, (load(stream.vertices, strip * size + place, STRIP_LANES) + shift) & stream.ring_mask)


@for_any_width
def _clear(width: Lanes, ring: Pointer, mask: int, start: int, stop: int) -> None:
    for slot in range(start, stop):
        store(ring, (slot & mask) * len(width), zeros(ring, width))


@inlined
def _neighbour_slots(stream: Stream, row: int, first: int, shift: int, count: int) -> Any:
    offset = row * stream.neighbours.shape[2] + first
    prefetch(stream.neighbours, offset + AHEAD // 4, BLOCK_LANES)
    vertices = load_first(stream.neighbours, offset, BLOCK_LANES, count)
    return where_less(0, vertices, (vertices + shift) & stream.ring_mask, -1)


@for_any_width
def _blur(width: Lanes, stream: Stream, axis: int, start: int, stop: int, ring: Pointer, slots: Pointer) -> None:
    """One pass with taps of ½, 1, ½, over a run of vertices."""
    old_shift = stream.shifts[axis]
    new_shift = stream.shifts[axis + 1]
    mask = stream.ring_mask
    count = stream.neighbours.shape[2]
    for piece in range(start, stop, PIECE):
        length = min(PIECE, stop - piece)
        # All the slots first, as a load would wait for a vector that has only just been stored.
        for place in range(0, length, BLOCK):
            for side in range(2):
                found = _neighbour_slots(stream, 2 * axis + side, piece + place, old_shift, count - piece - place)
                store(slots, side * PIECE + place, found * len(width))
        for place in range(0, length, BLOCK):
            old = at(ring, ((piece + place + old_shift) & mask) * len(width))
            new = at(ring, ((piece + place + new_shift) & mask) * len(width))
            for lane in range(BLOCK):
                sides = load(ring, slots[place + lane], width) + load(ring, slots[PIECE + place + lane], width)
                store(new, lane * len(width), load(old, lane * len(width), width) + sides * 0.5)


@inlined
def _write_sent(logits: Logits, labels: np.ndarray, before: np.ndarray, first: int, rows: Pointer) -> None:
    """Write what one strip of these classes sends: its probabilities, scaled. Two rows after the group's are used."""
    points = logits.unary.shape[2]
    item = np.int64(0)
    top = read(logits.softmax, item, np.int64(0), first)
    share = read(logits.softmax, item, np.int64(1), first)
    store(rows, WIDEST * STRIP, top)
    store(rows, (WIDEST + 1) * STRIP, share * read_scale(before, item, first))
    for index in range(len(labels)):
        row = _class_logits(logits, labels[index])
        for place in range(0, STRIP, len(EXP_LANES)):
            prefetch(row, first + place + 3 * STRIP, EXP_LANES)
            logit = load_first(row, first + place, EXP_LANES, points - first - place)
            odds = exp(logit - load(rows, WIDEST * STRIP + place, EXP_LANES))
            store(rows, index * STRIP + place, odds * load(rows, (WIDEST + 1) * STRIP + place, EXP_LANES))


@kernel
def pass_messages(
    group: int,
    thread: int,
    logits: Logits,
    streams: tuple[Stream, ...],
    weights: np.ndarray,
    chosen: np.ndarray,
    group_starts: np.ndarray,
    rings: np.ndarray,
    scratch: np.ndarray,
    slot_scratch: np.ndarray,
) -> None:
    """Refine the logits of one group of the `chosen` classes, in place. `weights` is (kernels, C)."""
    labels = chosen[group_starts[group] : group_starts[group + 1]]
    width = 1
    while width < len(labels):
        width *= 2
    totals = at(scratch, thread * scratch.shape[1])
    rows = at(totals, WIDEST * STRIP)
    by_point = at(rows, WIDEST * STRIP)
    slots = at(slot_scratch, thread * slot_scratch.shape[1])
    item = np.int64(0)  # of the batch. A plain 0 would have a type of its own, and compile each part again.
    for strip in range(len(streams[0].schedule) - 1):
        first = strip * STRIP
        for index in range(len(labels)):
            store(totals, index * STRIP, read(logits.unary, item, labels[index], first))
        for term in range(len(streams)):
            stream = streams[term]
            schedule = stream.schedule
            corners, _, count = stream.neighbours.shape
            ring = at(rings, thread * rings.shape[1] + stream.ring_start * width)
            shift = stream.shifts[0]
            if strip == 0:
                for place in range(-width, 0):  # the slot of missing neighbours
                    ring[place] = 0

            for sender in range(schedule[strip, SPLAT_STOP], schedule[strip + 1, SPLAT_STOP]):
                unused = schedule[sender, VERTEX_STOP] + shift
                _clear(width, ring, stream.ring_mask, unused, schedule[sender + 1, VERTEX_STOP] + shift)
                _write_sent(logits, labels, stream.before, sender * STRIP, rows)
                for index in range(len(labels), width):  # or the messages of the spare lanes would grow without end
                    store(rows, index * STRIP, zeros(rows, STRIP_LANES))
                _find_slots(stream, sender, shift, slots)
                splat_group(width, rows, slots, at(stream.weights, sender * corners * STRIP), corners, ring, by_point)

            stop = schedule[strip + 1, BLURRED_STOP]
            for front in range(schedule[strip, BLURRED_STOP], stop, stream.piece):
                for axis in range(corners):
                    lead = stream.shifts[axis + 1]
                    end = min(front + stream.piece, stop) + lead
                    _blur(width, stream, axis, max(front + lead, 0), min(end, count), ring, slots)

            _find_slots(stream, strip, stream.shifts[corners], slots)
            slice_group(width, rows, slots, at(stream.weights, strip * corners * STRIP), corners, ring, by_point)
            gain = read_scale(stream.after, item, first)
            for index in range(len(labels)):
                message = load(rows, index * STRIP, STRIP_LANES) * gain * weights[term, labels[index]]
                store(totals, index * STRIP, load(totals, index * STRIP, STRIP_LANES) + message)
        for index in range(len(labels)):
            write(logits.refined, item, labels[index], first, load(totals, index * STRIP, STRIP_LANES))
