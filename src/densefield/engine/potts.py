"""Mean-field inference for classes that each attract only themselves, which is what most programs ask of pydensecrf.

The fused loop of `mean_field.py` keeps every class on every vertex, which with many classes is far more than the cache
holds. Here a thread filters one group of classes at a time, and classes that are nowhere likely are not filtered.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from densefield.engine.kernels import potts
from densefield.engine.kernels.embedding import BLOCK, STRIP
from densefield.engine.kernels.potts import BLURRED_STOP, PIECE, RUN, SPLAT_STOP, VERTEX_STOP, Logits, Stream
from densefield.engine.kernels.widths import WIDEST, width_for
from densefield.engine.keys import output_scale
from densefield.engine.lattice import ArrayLattice
from densefield.engine.mean_field import ArrayFilter
from densefield.engine.memory import aligned_empty, as_scale, ceil_div, scratch_for
from densefield.engine.threads import thread_count

# Leaving classes out may change a point's probabilities by no more than this in the last iteration,
_LAST_ERROR = 8e-4
# and by this in an earlier one, as the next forgets most of it.
_EARLIER_ERROR = 2e-3
# But not where unlikely classes hold this much of the probability: one of them may yet win, and errors grow.
_SCATTERED = 0.25
_SCATTERED_ERROR = 1e-4
# This share of the points may be beyond those limits.
_SHARE_IN_ERROR = 8e-4
# Ever more classes are tried, which together change the points by this much on average.
_MEAN_ERRORS = (1e-7, 2e-6, 6e-6, 2e-5)
# Fewer probabilities than this repay neither another thread nor a look for classes to leave out.
_NUMBERS_IN_JOB = 2**15
# A lattice of so few vertices stays in the cache without a schedule.
_FEW_VERTICES = 2**12


def infer(unary: np.ndarray, filters: Sequence[ArrayFilter], weights: np.ndarray, iterations: int) -> np.ndarray:
    """Repeat Q = softmax(unary + Σₖ weights[k] · filters[k](Q)) on one image's (1, C, N) unary, and return Q.

    The filters are lattices with no mask, and `weights` is (K, C).
    """
    _, classes, points = unary.shape
    softmax = aligned_empty((1, 3, points), np.float32)
    logits = Logits(unary, aligned_empty(unary.shape, np.float32), np.zeros(classes, np.int8), softmax)
    sums = _SoftmaxSums(logits)
    messages = _Messages(logits, filters, weights)
    chosen = np.arange(classes)
    # Without normalisation, a filter's gain has no bound.
    may_leave_out = unary.size > _NUMBERS_IN_JOB and all(blur.normalize != "none" for blur in filters)
    for iteration in range(iterations):
        sums.update()
        if may_leave_out:
            chosen = _classes_to_filter(logits, sums, weights, is_last=iteration == iterations - 1)
        messages.add_to(chosen)
    sums.update(last=True)
    return logits.refined


def load_kernels(unary: np.ndarray, filters: Sequence[ArrayFilter]) -> None:
    """Compile or load every kernel that `infer` may need, on a small problem."""
    weights = np.zeros((len(filters), unary.shape[1]), np.float32)
    refined = infer(unary, filters, weights, iterations=1)
    logits = Logits(unary, refined, np.zeros(0, np.int8), refined)
    potts.add_squares(0, logits, np.arange(0), weights[0], refined[0, 0])


def _classes_to_filter(logits: Logits, sums: "_SoftmaxSums", weights: np.ndarray, *, is_last: bool) -> np.ndarray:
    """All classes but those whose messages matter least.

    A message m changes a small probability Q by about Q·m. A normalised filter gives about Q where that is even, and
    less at its peaks, so the change is taken as the class's weights times Q². That estimates one step, and is no bound
    on all of them. benchmarks/left_out_labels.py measures the whole error, on other scenes than set the limits.
    """
    strengths = np.abs(weights).sum(0)
    mean_errors = np.where(sums.peaks() < potts.LIKELY, strengths * sums.mean_squares(), np.inf)
    order = mean_errors.argsort()
    trials = sorted(set(mean_errors[order].cumsum().searchsorted(_MEAN_ERRORS).tolist()) - {0})
    if not trials:
        return order

    usual_limit = np.float32(_LAST_ERROR if is_last else _EARLIER_ERROR)
    excess = np.where(logits.softmax[0, 2] > _SCATTERED, -np.float32(_SCATTERED_ERROR), -usual_limit)
    left_out = 0
    for count in trials:
        potts.add_squares(ceil_div(len(excess), potts.LONG_RUN), logits, order[left_out:count], strengths, excess)
        if np.count_nonzero(excess > 0) > _SHARE_IN_ERROR * len(excess):
            break
        left_out = count
    return order[left_out:]


class _SoftmaxSums:
    """Keeps `Logits.softmax` up to date, and measures each class's probabilities on the way."""

    def __init__(self, logits: Logits) -> None:
        _, classes, self._points = logits.unary.shape
        self._logits = logits
        runs = ceil_div(self._points, RUN)
        self._runs_in_job = max(ceil_div(_NUMBERS_IN_JOB, classes * RUN), runs // (8 * thread_count()))
        self._moments = np.empty((ceil_div(runs, self._runs_in_job), 2, classes, BLOCK), np.float32)
        self._scratch = scratch_for(len(self._moments), (classes + 3) * RUN, np.float32)

    def update(self, last: bool = False) -> None:
        arguments = self._logits, last, self._runs_in_job, self._scratch, self._moments
        potts.sum_odds(len(self._moments), *arguments, max_threads=len(self._scratch))

    def peaks(self) -> np.ndarray:
        return self._moments[:, 0].max(0).max(1)

    def mean_squares(self) -> np.ndarray:
        return self._moments[:, 1].sum(0).sum(1) / self._points


class _Messages:
    """The filters, and the memory in which each thread runs them."""

    def __init__(self, logits: Logits, filters: Sequence[ArrayFilter], weights: np.ndarray) -> None:
        classes = len(logits.is_refined)
        self._logits = logits
        self._weights = weights.copy()
        streams = []
        slots = 0
        for blur, class_weights in zip(filters, self._weights, strict=True):
            stream = _plan_stream(blur, ring_start=slots + 1)
            slots = stream.ring_start + stream.ring_mask + 1
            class_weights *= output_scale(len(stream.neighbours) - 1)
            streams.append(stream)
        self._streams = tuple(streams)

        most_groups = min(classes, ceil_div(logits.unary.size, _NUMBERS_IN_JOB))
        self._scratch = scratch_for(most_groups, potts.SCRATCH_ROWS * STRIP, np.float32)
        self._threads = len(self._scratch)
        corners = max(len(stream.neighbours) for stream in streams)
        self._slots = scratch_for(self._threads, max(corners * STRIP, 2 * PIECE), np.int32)
        widest = width_for(ceil_div(classes, self._threads))
        self._rings = aligned_empty((self._threads, _whole_blocks(slots) * widest), np.float32)

    def add_to(self, chosen: np.ndarray) -> None:
        """Give the chosen classes their new logits, and the others their unary."""
        starts = _group_starts(len(chosen), self._threads)
        potts.pass_messages(
            len(starts) - 1, self._logits, self._streams, self._weights, chosen, starts, self._rings, self._scratch,
            self._slots, max_threads=len(self._slots),
        )  # fmt: skip
        self._logits.is_refined.fill(0)
        self._logits.is_refined[chosen] = 1


@cache
def _group_starts(classes: int, threads: int) -> np.ndarray:
    """Full groups while there is one for every thread, and then the rest in even shares."""
    rest = classes % (threads * WIDEST)
    full_groups = np.arange(0, classes - rest, WIDEST)
    shares = classes - rest + rest * np.arange(threads + 1) // threads
    return np.append(full_groups, sorted(set(shares.tolist())))


def _plan_stream(blur: ArrayFilter, ring_start: int) -> Stream:
    lattice = blur.operator
    assert isinstance(lattice, ArrayLattice)
    vertices, weights, _ = lattice.tables
    count = _whole_blocks(lattice.vertex_count)
    by_strip = vertices.reshape(-1, (lattice.dimensions + 1) * STRIP)

    # A pass must lead the next by the distance to its furthest neighbours, and that is also how far it shifts them.
    reaches = [count] * (lattice.dimensions + 1)
    if count > _FEW_VERTICES:
        numbers = np.arange(lattice.vertex_count, dtype=np.int32)
        reaches = [_whole_blocks(int((neighbours - numbers).max()) + 1) for neighbours in lattice.neighbours]
    shifts = np.array([sum(reaches[axis:]) for axis in range(len(reaches) + 1)])

    # With no overlap, the first strip waits for all to be splatted, and each pass for the whole of the one before.
    schedule = np.empty((len(by_strip) + 1, 3), np.int64)
    schedule[0] = 0, -shifts[0], 0
    schedule[1:] = count, count, len(by_strip)
    piece = count + sum(reaches)
    live_slots = count + max(reaches)
    # Overlapping passes hold their shifts all at once. Were those longer than the lattice, that would take more memory.
    if sum(reaches) < count:
        live_slots = _overlap(schedule, by_strip, lead=sum(reaches))
        piece = PIECE

    ring_mask = (1 << live_slots.bit_length()) - 1
    before = as_scale(blur.before, np.float32)
    after = as_scale(blur.after, np.float32)
    return Stream(vertices, weights, lattice.neighbours, before, after, schedule, shifts, piece, ring_mask, ring_start)


def _overlap(schedule: np.ndarray, by_strip: np.ndarray, lead: int) -> int:
    """Fill the schedule so that nothing is done before a strip needs it. Returns the most slots in use at one time.

    When a strip is sliced, the lowest live slot is that of the lowest vertex that any strip from it on needs. The
    highest is that of the last splatted vertex, still shifted by `lead`, or the end of a piece.
    """
    needs = schedule[1:]
    lowest_from_here = np.minimum.accumulate(by_strip.min(1)[::-1])[::-1]
    needs[:, VERTEX_STOP] = np.maximum.accumulate(by_strip.max(1)) + 1
    needs[:, BLURRED_STOP] = (needs[:, VERTEX_STOP] // PIECE + 1) * PIECE
    needs[:, SPLAT_STOP] = lowest_from_here.searchsorted(needs[:, BLURRED_STOP] + lead)
    splatted_stops = schedule[needs[:, SPLAT_STOP], VERTEX_STOP]
    return int((splatted_stops - lowest_from_here).max()) + lead + PIECE


def _whole_blocks(count: int) -> int:
    return ceil_div(count, BLOCK) * BLOCK
