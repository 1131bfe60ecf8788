"""Mean-field inference and its backward pass, for float32 arrays: the fast twin of `crf/mean_field.py`.

Two things make it fast. An iteration slices the lattice, mixes, takes the softmax and splats the result in one
pass over memory. And the first class is never filtered: probabilities sum to one and their gradients to zero,
so its message is a known total less the others.

Logits are (B, C, N), and `mixing` is (K, C, C). Posteriors are (B, C−1, N), without the first class.
Every array must be C-contiguous.
"""

from collections.abc import Callable, Sequence

import numpy as np

from densefield.engine.kernels.embedding import BLOCK, BLOCKS_IN_STRIP, CHUNK, STRIP
from densefield.engine.kernels.mean_field import (
    FusedLattice,
    Messages,
    backward_step,
    forward_step,
    mask_step,
    split_gradient,
)
from densefield.engine.kernels.passes import SplatTables
from densefield.engine.kernels.widths import WIDEST
from densefield.engine.lattice import ArrayLattice, VertexSums, with_common_parts
from densefield.engine.memory import aligned_empty, as_scale, ceil_div, scratch_for
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.operator import ArrayOperator

ArrayFilter = NormalizedFilter[np.ndarray]

# Kernels take this in place of None, which would compile them again.
_EMPTY = np.empty((0, 0, 0), np.float32)
_ROUNDING = 8 * float(np.finfo(np.float32).eps)


def first_posterior(logits: np.ndarray) -> np.ndarray:
    batch, classes, points = logits.shape
    posterior = aligned_empty((batch, classes - 1, points), np.float32)
    _MessagePassing([], logits.shape, adjoint=False).splat_softmax(logits, posterior)
    return posterior


def iterate(
    unary: np.ndarray,
    posteriors: list[np.ndarray],
    filters: Sequence[ArrayFilter],
    mixing: np.ndarray,
    iterations: int,
    keep: bool,
) -> np.ndarray:
    """Repeat z = unary + Σₖ mixing[k] · filters[k](softmax(z)), and return z.

    `posteriors` starts with the first softmax(z). If `keep`, it ends with each one, for `pull_back`.
    Otherwise that first one is taken out of the list, and its memory is used again.
    """
    passing = _MessagePassing(filters, unary.shape, adjoint=False)
    totals = passing.posterior_totals()
    passing.splat(posteriors[0])
    return _repeat_steps(passing, unary, posteriors, totals, mixing, iterations, keep=keep, softmax=False)


def iterate_masks(
    unary: np.ndarray,
    posteriors: list[np.ndarray],
    filters: Sequence[ArrayFilter],
    gains: np.ndarray,
    iterations: int,
    keep: bool,
) -> np.ndarray:
    """The twin of `crf/masks.py`'s `iterate`, for (B, M, N) log-odds and (K, M, 2) gains."""
    batch, masks, points = unary.shape
    # As if there were a first class, which is never filtered.
    passing = _MessagePassing(filters, (batch, 1 + masks, points), adjoint=False)
    totals = passing.posterior_totals()
    posteriors.append(aligned_empty(unary.shape, np.float32))
    passing.splat_softmax(unary, posteriors[0], mask_step)
    return _repeat_steps(
        passing, unary, posteriors, totals, gains, iterations, keep=keep, softmax=False, step=mask_step
    )


def infer(
    unary: np.ndarray,
    filters: Sequence[ArrayFilter],
    mixing: np.ndarray,
    iterations: int,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """The last posterior with all its classes, when no gradient is wanted.

    The filters must all be lattices that were built, and not restored. Then all are fused, and no earlier posterior
    is ever written out. A `start` of C classes, whose sum may be anything, stands in for the unary's softmax in a
    single iteration.
    """
    assert all(isinstance(blur.operator, ArrayLattice) for blur in filters)
    passing = _MessagePassing(filters, unary.shape, adjoint=False, most_fused=len(filters))
    if start is None:
        totals = passing.posterior_totals()
        passing.splat_softmax(unary, _EMPTY)
    else:
        assert iterations == 1
        totals = passing.filter_total(start.sum(1, keepdims=True))
        passing.splat(np.ascontiguousarray(start[:, 1:]))
    return _repeat_steps(passing, unary, [_EMPTY], totals, mixing, iterations, keep=False, softmax=True)


def pull_back(
    cotangent: np.ndarray,
    posteriors: Sequence[np.ndarray],
    filters: Sequence[ArrayFilter],
    mixing: np.ndarray,
    earlier_cotangents: list[np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients in the unary and in the mixing, from the `cotangent` of `iterate`'s result.

    A list given as `earlier_cotangents` is filled with the gradient in each earlier iteration's result, in order.
    Those sum to zero over the classes, and lack the first.
    """
    passing = _MessagePassing(filters, cotangent.shape, adjoint=True)
    transposes = np.ascontiguousarray(mixing.mT[passing.order])
    diagonal = is_diagonal(transposes)
    unary_gradient = aligned_empty(cotangent.shape, np.float32)
    gradient_by_part = np.zeros((passing.part_count, *transposes.shape), np.float32)

    state, totals = passing.splat_gradient(cotangent)
    accumulated = cotangent
    for iteration in reversed(range(len(posteriors))):
        messages = passing.messages(state, totals, last=iteration == 0)
        if earlier_cotangents is not None:
            state = aligned_empty(state.shape, np.float32)
            if iteration > 0:
                earlier_cotangents.insert(0, state)
        arguments = posteriors[iteration], transposes, diagonal, accumulated, unary_gradient, gradient_by_part, state
        passing.run(backward_step, messages, *arguments)
        accumulated = unary_gradient
        totals = _EMPTY  # a gradient that has come through a softmax sums to zero

    mixing_gradient = gradient_by_part.sum(0, dtype=np.float64)[np.argsort(passing.order)]
    return unary_gradient, mixing_gradient.astype(np.float32)


def _repeat_steps(
    passing: "_MessagePassing",
    unary: np.ndarray,
    posteriors: list[np.ndarray],
    totals: np.ndarray,
    mixing: np.ndarray,
    iterations: int,
    *,
    keep: bool,
    softmax: bool,
    step: Callable[..., None] = forward_step,
) -> np.ndarray:
    """Go from a first posterior that has been splatted to the last logits, or their `softmax`."""
    matrices = np.ascontiguousarray(mixing[passing.order])
    diagonal = step is forward_step and is_diagonal(matrices)
    state = posteriors[0]
    if not keep:
        posteriors.clear()
    for iteration in range(iterations):
        last = iteration == iterations - 1
        messages = passing.messages(state, totals, last)
        if last:
            del state  # first, which lowers the peak
            state = aligned_empty(unary.shape, np.float32)
        elif keep:
            state = aligned_empty(state.shape, np.float32)
            posteriors.append(state)
        else:
            state = passing.swap_memory(state)
        passing.run(step, messages, unary, matrices, diagonal, softmax or not last, state)
    return state


class _MessagePassing:
    """The filters of one forward or backward pass over (B, C, N) fields, with the memory that they work in.

    Up to `most_fused` lattices are sliced and splatted inside the step kernels. The other filters run apart,
    before each step. The kernels take the lattices first, and `order` gives the filters' indices in that order.
    """

    def __init__(
        self, filters: Sequence[ArrayFilter], shape: tuple[int, ...], adjoint: bool, most_fused: int = 1
    ) -> None:
        batch, classes, points = shape
        self._total_shape = (batch, 1, points)
        self._adjoint = adjoint
        is_grid = [not isinstance(blur.operator, ArrayLattice) for blur in filters]
        self.order = sorted(range(len(filters)), key=lambda index: is_grid[index])
        self._filters = [filters[index] for index in self.order]

        lattices = [blur.operator for blur in self._filters[:most_fused] if isinstance(blur.operator, ArrayLattice)]
        if len(lattices) > 1:
            lattices = with_common_parts(lattices)
        self._sums = [VertexSums(lattice, classes - 1, np.float32) for lattice in lattices]
        self._fused = []
        for lattice, sums, blur in zip(lattices, self._sums, self._filters, strict=False):
            before, after = blur.scales(adjoint)
            sent_scale = as_scale(before, np.float32)
            received_scale = as_scale(after, np.float32)
            self._fused.append(FusedLattice(lattice.tables, _EMPTY, received_scale, sums.by_part, sent_scale))
        if not lattices:
            self._fused.append(_empty_lattice(strips=batch * ceil_div(points, STRIP)))

        self._unfused_filters = self._filters[len(lattices) :]
        self._filtered = aligned_empty((len(self._unfused_filters), batch, classes - 1, points), np.float32)

        self._parts = self._fused[0].tables.parts
        self.part_count = len(self._parts) - 1
        # The step kernels' module describes this layout.
        scratch_length = ((len(filters) + 2) * classes + 3 * WIDEST) * STRIP
        if adjoint:
            scratch_length += len(filters) * classes**2 * BLOCK
        self._scratch = scratch_for(self.part_count, scratch_length, np.float32)

    def filter_total(self, total: np.ndarray) -> np.ndarray:
        """Each filter's result for the (B, 1, N) sum over the classes, as (K, B, N)."""
        return np.stack([blur(total, self._adjoint)[:, 0] for blur in self._filters])

    def posterior_totals(self) -> np.ndarray:
        """The messages' sums over the classes, for a posterior that sums to one."""
        if all(blur.normalize == "mean" for blur in self._filters):  # the mean of ones is one
            return as_scale(self._filters[0].valid, np.float32).transpose(1, 0, 2)
        return self.filter_total(np.ones(self._total_shape, np.float32))

    def splat(self, values: np.ndarray) -> None:
        for sums, lattice in zip(self._sums, self._fused, strict=False):
            sums.splat(values, lattice.sent_scale)

    def splat_softmax(self, logits: np.ndarray, result: np.ndarray, step: Callable[..., None] = forward_step) -> None:
        """Take a step that has no messages to receive."""
        messages = Messages(tuple(self._fused), filtered=_EMPTY, totals=_EMPTY)
        matrices = _EMPTY
        diagonal = softmax = True
        self.run(step, messages, logits, matrices, diagonal, softmax, result)

    def splat_gradient(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splat the caller's gradient. Returns it without the first class, and its messages' totals."""
        batch, classes, points = gradient.shape
        other_classes = aligned_empty((batch, classes - 1, points), np.float32)
        total = aligned_empty(self._total_shape, np.float32)
        magnitudes = np.zeros((self.part_count, batch, 2))
        lattice = self._fused[0]
        split_gradient(
            self.part_count, gradient, lattice.sent_scale, lattice.tables, lattice.sums, self._scratch,
            other_classes, total, magnitudes, max_threads=len(self._scratch),
        )  # fmt: skip
        # Any loss on a softmax has a total of zero but for rounding, which is not worth a pass of each filter.
        total_magnitude, gradient_magnitude = magnitudes.sum(0).T
        if (total_magnitude < _ROUNDING * gradient_magnitude).all():
            return other_classes, _EMPTY
        return other_classes, self.filter_total(total)

    def messages(self, values: np.ndarray, totals: np.ndarray, last: bool) -> Messages:
        """Blur the fused lattices, into which `values` have been splatted, and run the other filters on them."""
        for blur, result in zip(self._unfused_filters, self._filtered, strict=True):
            assert isinstance(blur.operator, ArrayOperator)
            before, after = blur.scales(self._adjoint)
            blur.operator.multiply_into(values, before, after, self._adjoint, result)
        filtered = _EMPTY
        if self._unfused_filters:
            filtered = self._filtered.reshape(-1, *values.shape[1:])

        lattices = self._fused.copy()
        for index, sums in enumerate(self._sums):
            next_splat = _EMPTY if last else sums.by_part
            lattices[index] = lattices[index]._replace(blurred=sums.blur(self._adjoint), sums=next_splat)
        return Messages(tuple(lattices), filtered, totals)

    def run(self, step: Callable[..., None], messages: Messages, *arguments: object) -> None:
        """Run one of the step kernels. `arguments` are those that they do not share."""
        scratch = self._scratch
        step(self.part_count, messages, self._parts, scratch, *arguments, max_threads=len(scratch))

    def swap_memory(self, posterior: np.ndarray) -> np.ndarray:
        """Give up a posterior that has been filtered, for memory to write the next one in.

        A message's memory is best, since each strip of it is read just before it is written.
        """
        if len(self._filtered) != 1:
            return posterior
        memory = self._filtered[0]
        self._filtered = posterior[None]
        return memory


def _empty_lattice(strips: int) -> FusedLattice:
    """A lattice with no vertices, whose parts only share out the strips."""
    strips_in_part = CHUNK // BLOCKS_IN_STRIP
    parts = np.zeros((ceil_div(strips, strips_in_part) + 1, 3), np.int32)
    parts[:, 0] = np.minimum(np.arange(len(parts)) * strips_in_part, strips)
    tables = SplatTables(np.empty((0, 0, BLOCK), np.int32), np.empty((0, 0, BLOCK), np.float32), parts)
    return FusedLattice(tables, blurred=_EMPTY, received_scale=_EMPTY, sums=_EMPTY, sent_scale=_EMPTY)


def is_diagonal(matrices: np.ndarray) -> bool:
    return np.count_nonzero(matrices) == np.count_nonzero(matrices.diagonal(axis1=1, axis2=2))
