"""Mean-field inference and its backward pass for float32 on the CPU: the fast twin of `mean_field.py`.

Two things make it so. An iteration slices the lattice, mixes, takes the softmax and splats the result in one
pass over memory. And the first class is never filtered: probabilities sum to one and their gradients to zero,
so its message is a known total less the others. Posteriors here are (B, C−1, N), without that class.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from densefield.crf.fused_kernels import Link, Messages, backward_step, forward_step, split_gradient
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.numba.embedding import BLOCK, BLOCKS_IN_STRIP, CHUNK, STRIP
from densefield.filtering.numba.lattice import NumbaLattice, Sums, channel_lanes, divided_alike
from densefield.filtering.numba.memory import aligned_empty, as_array, as_scale
from densefield.filtering.numba.operator import NumbaOperator
from densefield.filtering.numba.passes import SplatTables
from densefield.filtering.numba.threads import scratch_for

_NOTHING = np.empty((0, 0, 0), np.float32)
_ROUNDING = 8 * float(np.finfo(np.float32).eps)


class _MessagePassing:
    """Passes messages. The first `fused` lattices are sliced and splatted in the kernels. Other filters run apart."""

    def __init__(
        self, filters: Sequence[GaussianFilter], shape: tuple[int, ...], adjoint: bool, fused: int = 1
    ) -> None:
        batch, classes, points = shape
        self.order = sorted(range(len(filters)), key=lambda k: not isinstance(filters[k].operator, NumbaLattice))
        self._filters, self._adjoint = [filters[k] for k in self.order], adjoint
        lattices = [blur.operator for blur in self._filters[:fused] if isinstance(blur.operator, NumbaLattice)]
        lattices = divided_alike(lattices) if len(lattices) > 1 else lattices
        self._sums = [Sums(lattice, classes - 1, np.float32) for lattice in lattices]
        self._apart, self._links = self._filters[len(lattices) :], []
        for lattice, sums, blur in zip(lattices, self._sums, self._filters, strict=False):
            sent_scale, received_scale = (as_scale(scale, np.float32) for scale in blur.scales(adjoint))
            self._links.append(Link(lattice.wiring, _NOTHING, received_scale, sums.of_parts, sent_scale))
        if not lattices:
            self._links.append(Link(_without_lattice(batch * -(-points // STRIP)), *[_NOTHING] * 4))
        self._filtered = aligned_empty((len(self._apart), batch, classes - 1, points), np.float32)
        self.parts, self._width = len(self._links[0].wiring.parts) - 1, channel_lanes(classes - 1)
        room = ((len(filters) + 2) * classes + 3 * len(self._width)) * STRIP
        room += len(filters) * classes**2 * BLOCK if adjoint else 0
        self._scratch = scratch_for(self.parts, (room,), np.float32)

    def filter_whole(self, total: Tensor) -> np.ndarray:
        """(K, B, N): each filter's result for the (B, 1, N) sum over the classes."""
        return np.stack([as_array(blur(total, self._adjoint))[:, 0] for blur in self._filters])

    def totals_of_ones(self, like: Tensor) -> np.ndarray:
        """The messages' totals for a posterior that sums to one."""
        if all(blur.normalize == "mean" for blur in self._filters):  # the mean of ones is one
            return as_scale(self._filters[0].valid, np.float32).transpose(1, 0, 2)
        return self.filter_whole(torch.ones_like(like[:, :1]))

    def splat(self, values: np.ndarray) -> None:
        for sums, blur in zip(self._sums, self._filters, strict=False):
            sums.splat(values, blur.scales(self._adjoint)[0])

    def splat_softmax(self, logits: np.ndarray, result: np.ndarray) -> None:
        """A step with no messages to receive."""
        forward_step(*self._arguments(self._links, _NOTHING, _NOTHING), logits, _NOTHING, True, True, result)

    def splat_gradient(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splat the caller's gradient. Returns it without the first class, and its messages' totals."""
        batch, classes, points = gradient.shape
        others, total = (aligned_empty((batch, count, points), np.float32) for count in (classes - 1, 1))
        (wiring, _, _, sums, scale), sizes = self._links[0], np.zeros((self.parts, batch, 2))
        split_gradient(self.parts, gradient, scale, wiring, sums, self._scratch, self._width, others, total, sizes)
        # Any loss on a softmax has a total of zero but for rounding, which is not worth a pass of each filter.
        of_total, of_gradient = sizes.sum(0).T
        rounding = (of_total < _ROUNDING * of_gradient).all()
        return others, _NOTHING if rounding else self.filter_whole(torch.from_numpy(total))

    def trade(self, spent: np.ndarray) -> np.ndarray:
        """Memory for a step's result. A message's is best, since each strip is read just before it is written."""
        if len(self._filtered) != 1:
            return spent
        result, self._filtered = self._filtered[0], spent[None]
        return result

    def messages(self, values: np.ndarray, totals: np.ndarray, last: bool) -> tuple[object, ...]:
        """A step's first arguments, for `values` that have been splatted."""
        for blur, filtered in zip(self._apart, self._filtered, strict=True):
            assert isinstance(blur.operator, NumbaOperator)
            blur.operator.apply(values, *blur.scales(self._adjoint), self._adjoint, filtered)
        links = self._links.copy()
        for index, sums in enumerate(self._sums):
            next_splat = _NOTHING if last else sums.of_parts
            links[index] = links[index]._replace(blurred=sums.blur(self._adjoint), sums=next_splat)
        filtered = self._filtered.reshape(-1, *values.shape[1:]) if self._apart else _NOTHING
        return self._arguments(links, filtered, totals)

    def _arguments(self, links: list[Link], filtered: np.ndarray, totals: np.ndarray) -> tuple[object, ...]:
        return self.parts, Messages(tuple(links), filtered, totals), links[0].wiring.parts, self._scratch, self._width


def _without_lattice(strips: int) -> SplatTables:
    """Parts alone, to share out the strips."""
    parts = np.zeros((-(-strips * BLOCKS_IN_STRIP // CHUNK) + 1, 3), np.int32)
    parts[:, 0] = np.minimum(np.arange(len(parts)) * (CHUNK // BLOCKS_IN_STRIP), strips)
    return SplatTables(np.empty((0, 0, BLOCK), np.int32), np.empty((0, 0, BLOCK), np.float32), parts)


def _is_diagonal(matrices: np.ndarray) -> bool:
    return np.count_nonzero(matrices) == np.count_nonzero(matrices.diagonal(axis1=1, axis2=2))


def first_posterior(unary: Tensor) -> Tensor:
    logits = as_array(unary)
    batch, classes, points = logits.shape
    posterior = aligned_empty((batch, classes - 1, points), np.float32)
    _MessagePassing([], logits.shape, adjoint=False).splat_softmax(logits, posterior)
    return torch.from_numpy(posterior)


def iterate(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    exchange = _MessagePassing(filters, tuple(unary.shape), adjoint=False)
    totals = exchange.totals_of_ones(unary)
    exchange.splat(as_array(posteriors[0]))
    return _repeat(exchange, as_array(unary), posteriors, totals, mixing, iterations, keep, softmax=False)


def infer(
    unary: Tensor, filters: Sequence[GaussianFilter], mixing: Tensor, iterations: int, start: Tensor | None = None
) -> Tensor:
    """The last posterior, (B, C, N), from lattices that were built and not restored, when no gradient is wanted.

    They are all fused, so no posterior before it is ever written out. A `start` of C classes, whose sum may be
    anything, stands in for the unary's softmax in a single iteration.
    """
    assert all(isinstance(blur.operator, NumbaLattice) for blur in filters)
    logits = as_array(unary)
    exchange = _MessagePassing(filters, logits.shape, adjoint=False, fused=len(filters))
    if start is None:
        totals = exchange.totals_of_ones(unary)
        exchange.splat_softmax(logits, _NOTHING)
    else:
        assert iterations == 1
        totals = exchange.filter_whole(start.sum(1, keepdim=True))
        exchange.splat(as_array(start[:, 1:]))
    return _repeat(exchange, logits, [torch.from_numpy(_NOTHING)], totals, mixing, iterations, keep=False, softmax=True)


def _repeat(
    exchange: _MessagePassing,
    logits: np.ndarray,
    posteriors: list[Tensor],
    totals: np.ndarray,
    mixing: Tensor,
    iterations: int,
    keep: bool,
    softmax: bool,
) -> Tensor:
    """From a first posterior that has been splatted, the last logits or their `softmax`."""
    state, matrices = as_array(posteriors[0] if keep else posteriors.pop()), as_array(mixing)[exchange.order]
    for remaining in reversed(range(iterations)):
        messages = exchange.messages(state, totals, last=not remaining)
        if not remaining:
            del state  # first, which lowers the peak
            state = aligned_empty(logits.shape, np.float32)
        elif keep:
            state = aligned_empty(state.shape, np.float32)
            posteriors.append(torch.from_numpy(state))
        else:
            state = exchange.trade(state)
        forward_step(*messages, logits, matrices, _is_diagonal(matrices), softmax or remaining > 0, state)
    return torch.from_numpy(state)


def pull_back(
    cotangent: Tensor, posteriors: Sequence[Tensor], filters: Sequence[GaussianFilter], mixing: Tensor
) -> tuple[Tensor, Tensor]:
    so_far = as_array(cotangent)
    exchange = _MessagePassing(filters, so_far.shape, adjoint=True)
    matrices = as_array(mixing.mT)[exchange.order].copy()
    in_unary = aligned_empty(so_far.shape, np.float32)
    in_matrices = np.zeros((exchange.parts, *matrices.shape), np.float32)
    state, totals = exchange.splat_gradient(so_far)
    for remaining, posterior in reversed(list(enumerate(posteriors))):
        messages = exchange.messages(state, totals, last=not remaining)
        backward_step(
            *messages, as_array(posterior), matrices, _is_diagonal(matrices), so_far, in_unary, in_matrices, state
        )
        so_far, totals = in_unary, _NOTHING
    in_mixing = in_matrices.sum(0, dtype=np.float64)[np.argsort(exchange.order)]
    return torch.from_numpy(in_unary), torch.from_numpy(in_mixing.astype(np.float32))
