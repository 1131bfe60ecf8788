"""Mean-field inference and its backward pass for float32 on the CPU: the fast twin of `mean_field.py`.

Two things make it so. An iteration slices the lattice, mixes, takes the softmax and splats the result in one
pass over memory. And the first class is never filtered: probabilities sum to one and their gradients to zero,
so its message is a known total less the others. Posteriors here are (B, C−1, N), without that class.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from densefield.crf.fused_kernels import Messages, backward_step, forward_step, split_gradient
from densefield.filtering import GaussianFilter
from densefield.filtering.numba.embedding import BLOCK, BLOCKS_IN_STRIP, CHUNK, STRIP
from densefield.filtering.numba.lattice import NumbaLattice, Sums, channel_lanes
from densefield.filtering.numba.memory import aligned_empty, as_array, as_scale
from densefield.filtering.numba.operator import NumbaOperator
from densefield.filtering.numba.passes import Wiring
from densefield.filtering.numba.threads import scratch_for

_NOTHING = np.empty((0, 0, 0), np.float32)
_ROUNDING = 8 * float(np.finfo(np.float32).eps)


class _Exchange:
    """Passes messages. The first lattice is sliced and splatted inside the kernels, and other filters run apart."""

    def __init__(self, filters: Sequence[GaussianFilter], shape: tuple[int, ...], adjoint: bool) -> None:
        batch, classes, points = shape
        self.order = sorted(range(len(filters)), key=lambda k: not isinstance(filters[k].operator, NumbaLattice))
        self._filters, self._adjoint = [filters[k] for k in self.order], adjoint
        self._sums, self._apart = None, self._filters
        self._scales: tuple[Tensor | None, Tensor | None] = None, None
        if filters and isinstance(lattice := self._filters[0].operator, NumbaLattice):
            self._sums, self._wiring = Sums(lattice, classes - 1, np.float32), lattice.wiring
            self._apart, self._scales = self._filters[1:], self._filters[0].scales(adjoint)
        else:
            self._wiring = _without_lattice(batch * -(-points // STRIP))
        self._filtered = aligned_empty((len(self._apart), batch, classes - 1, points), np.float32)
        self.parts, self._width = len(self._wiring.parts) - 1, channel_lanes(classes - 1)
        room = ((len(filters) + 2) * classes + 3 * len(self._width)) * STRIP
        room += len(filters) * classes**2 * BLOCK if adjoint else 0
        self._scratch = scratch_for(self.parts, (room,), np.float32)

    def filter_whole(self, total: Tensor) -> np.ndarray:
        """(K, B, N): each filter's result for the (B, 1, N) sum over the classes."""
        return np.stack([as_array(blur(total, self._adjoint))[:, 0] for blur in self._filters])

    def splat(self, values: np.ndarray) -> None:
        if self._sums is not None:
            self._sums.splat(values, self._scales[0])

    def splat_gradient(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splat the caller's gradient. Returns it without the first class, and its messages' totals."""
        batch, classes, points = gradient.shape
        others, total = (aligned_empty((batch, count, points), np.float32) for count in (classes - 1, 1))
        sums, sizes = _NOTHING if self._sums is None else self._sums.of_parts, np.zeros((self.parts, batch, 2))
        scale = as_scale(self._scales[0], np.float32)
        split_gradient(
            self.parts, gradient, scale, self._wiring, sums, self._scratch, self._width, others, total, sizes
        )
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
        blurred = _NOTHING if self._sums is None else self._sums.blur(self._adjoint)
        sums = _NOTHING if self._sums is None or last else self._sums.of_parts
        sent_scale, received_scale = (as_scale(scale, np.float32) for scale in self._scales)
        filtered = self._filtered.reshape(-1, *values.shape[1:])
        messages = Messages(blurred, received_scale, filtered, totals, sums, sent_scale)
        return self.parts, messages, self._wiring, self._scratch, self._width


def _without_lattice(strips: int) -> Wiring:
    """Parts alone, to share out the strips."""
    parts = np.zeros((-(-strips * BLOCKS_IN_STRIP // CHUNK) + 1, 3), np.int32)
    parts[:, 0] = np.minimum(np.arange(len(parts)) * (CHUNK // BLOCKS_IN_STRIP), strips)
    return Wiring(np.empty((0, 0, BLOCK), np.int32), np.empty((0, 0, BLOCK), np.float32), parts)


def _is_diagonal(matrices: np.ndarray) -> bool:
    return np.count_nonzero(matrices) == np.count_nonzero(matrices.diagonal(axis1=1, axis2=2))


def first_posterior(unary: Tensor) -> Tensor:
    logits = as_array(unary)
    batch, classes, points = logits.shape
    posterior = aligned_empty((batch, classes - 1, points), np.float32)
    nothing = _Exchange([], logits.shape, adjoint=False).messages(posterior, _NOTHING, last=True)
    forward_step(*nothing, logits, _NOTHING, True, posterior)
    return torch.from_numpy(posterior)


def iterate(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    logits, state = as_array(unary), as_array(posteriors[0] if keep else posteriors.pop())
    exchange = _Exchange(filters, logits.shape, adjoint=False)
    matrices = as_array(mixing)[exchange.order]
    if filters[0].normalize == "mean":  # the mean of ones is one
        totals = as_scale(filters[0].valid, np.float32).transpose(1, 0, 2)
    else:
        totals = exchange.filter_whole(torch.ones_like(unary[:, :1]))
    exchange.splat(state)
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
        forward_step(*messages, logits, matrices, _is_diagonal(matrices), state)
    return torch.from_numpy(state)


def pull_back(
    cotangent: Tensor, posteriors: Sequence[Tensor], filters: Sequence[GaussianFilter], mixing: Tensor
) -> tuple[Tensor, Tensor]:
    so_far = as_array(cotangent)
    exchange = _Exchange(filters, so_far.shape, adjoint=True)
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
