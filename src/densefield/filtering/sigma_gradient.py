"""The gradient of a lattice filter in its sigmas, from the true Gaussian on a sample of voxel pairs.

With Δ a pair's distance in sigmas along one axis or channel, ∂K/∂log σ = K·Δ². The lattice could sum that,
but its kernel is not a product over axes: pairs that differ in the reference count as nearer in position,
which can turn the sign of a position sigma's gradient. A sigma's gradient is only one number, so a sample
of exact weights gives it better, at a similar cost on all but small images.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.grid import gaussian_taps
from densefield.filtering.points import Points, float64_device

_FEWEST_RECEIVERS = 4096
_VOXELS_PER_RECEIVER = 64
_SENDERS = 1024
# Receivers that share one draw of offsets. Few enough for their pairs to stay in cache.
_GROUP = 128
# A pair this far apart weighs nothing. Further, its weight would be denormal, which is slow, or Δ² infinite.
_LARGEST_SQUARE = 100.0


def sampled_sigma_gradient(blur: GaussianFilter, points: Points, calls: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The gradient of Σ ⟨cotangent, blur(values)⟩ in the log sigmas of `points`, (axes + R,).

    `calls` holds (values, cotangent) pairs, which all share one sample and its weights.
    """
    values, cotangents = (_rows(*fields) for fields in zip(*calls, strict=True))
    return _Pairs(points, blur).gradient(values, cotangents)


@dataclass(frozen=True)
class _Pairs:
    points: Points
    blur: GaussianFilter

    def gradient(self, values: Tensor, cotangents: Tensor) -> Tensor:
        """The gradient of ⟨cotangents, blur(values)⟩ in the log sigmas. Both are (B·N, channels)."""
        # A fixed seed keeps runs repeatable, and leaves the caller's random numbers alone.
        generator = np.random.default_rng(0)
        reference, shape, steps = _rows(self.points.channels), self.points.shape, self.points.steps
        gradient = values.new_zeros(len(shape) + reference.shape[1])
        importance = self._importance(cotangents)
        if not importance.isfinite().all():
            return gradient + torch.nan  # which is how a gradient scaler learns of an overflow
        if not importance.any():
            return gradient
        count = max(_FEWEST_RECEIVERS, len(values) // _VOXELS_PER_RECEIVER)
        receivers, shares = _Lottery(importance, count).draw(generator)
        receivers, shares = receivers.to(values.device), shares.to(values)

        taps = gaussian_taps(shape, steps, truncate=True)
        window = reduce(np.multiply.outer, taps)
        # The tails count for more in a second moment than in the Gaussian itself.
        appeal = (window * (1 - np.log(window))).ravel()
        # With a narrow feature sigma a voxel's own term is most of its sum, so it is never left to chance.
        appeal[window.size // 2] = appeal.sum()
        offsets = _Lottery(torch.from_numpy(appeal), _SENDERS)

        groups = math.ceil(len(receivers) / _GROUP)
        for group in range(groups):
            # Interleaved, as neighbours that shared a draw would also share its error.
            here = receivers[group::groups]
            drawn, stands_for = (part.numpy() for part in offsets.draw(generator))
            shifts = np.stack(np.unravel_index(drawn, window.shape), 1) - np.array(window.shape) // 2
            there, valid = self._senders(here, shifts)
            in_position = values.new_tensor((shifts * steps) ** 2)  # (senders, axes)
            in_reference = (_take(reference, there) - reference[here].unsqueeze(1)).square_().to(values.dtype)
            in_reference.clamp_(max=_LARGEST_SQUARE)  # (receivers, senders, R)
            distance = in_reference @ in_reference.new_ones(reference.shape[1])  # faster than so short a sum
            weights = distance.clamp_(max=_LARGEST_SQUARE).mul_(-0.5).exp_()
            weights.mul_(values.new_tensor(window.ravel()[drawn] * stands_for)).mul_(valid)
            pull = self._pull(weights, here, there, values, cotangents)
            pull.mul_(shares[group::groups].unsqueeze(1))
            gradient += torch.cat([pull.sum(0) @ in_position, pull.flatten() @ in_reference.flatten(0, 1)])
        return gradient

    def _importance(self, cotangents: Tensor) -> Tensor:
        """How much each voxel's row may add to the gradient."""
        importance = cotangents.abs().amax(1)
        if self.blur.normalize == "symmetric":  # where a row also holds its senders' cotangents
            importance = importance + importance.mean()
        if self.blur.valid is not None:
            importance = importance * self.blur.valid.flatten()
        return importance.to(float64_device(importance.device)).double()

    def _senders(self, receivers: Tensor, shifts: np.ndarray) -> tuple[Tensor, Tensor]:
        """The row at each shift from each receiver, and whether it is in the image and the mask."""
        valid = receivers.new_ones(len(receivers), len(shifts), dtype=torch.bool)
        stride, jumps = 1, np.zeros(len(shifts), np.int64)
        for length, shift in zip(self.points.shape[::-1], shifts.T[::-1], strict=True):
            # Most receivers share a coordinate with another, and comparing every pair is slow.
            coordinates, row = (receivers // stride % length).unique(return_inverse=True)
            moved = coordinates.unsqueeze(1) + receivers.new_tensor(shift)
            valid &= ((moved >= 0) & (moved < length)).index_select(0, row)
            jumps += stride * shift
            stride *= length
        last = len(self.points.channels) * stride - 1
        senders = (receivers.unsqueeze(1) + receivers.new_tensor(jumps)).clamp_(0, last)
        return senders, valid if self.blur.valid is None else valid & self.blur.valid.flatten()[senders].bool()

    def _pull(self, weights: Tensor, here: Tensor, there: Tensor, values: Tensor, cotangents: Tensor) -> Tensor:
        """The gradient in the logarithm of each pair's weight, (receivers, senders)."""
        agreement = (cotangents[here].unsqueeze(1) @ _take(values, there).mT).squeeze(1)
        if self.blur.normalize == "none":
            return weights * agreement
        if self.blur.normalize == "symmetric":
            # K/√(nᵢnⱼ) is the mean's K/nᵢ times √(nᵢ/nⱼ), a ratio in which the lattice's scale cancels.
            # Averaging a pair's two directions moves the derivative of nⱼ into row j.
            assert self.blur.before is not None
            scale = self.blur.before.flatten()
            agreement += (values[here].unsqueeze(1) @ _take(cotangents, there).mT).squeeze(1)
            agreement *= scale[there] / (2 * scale[here].unsqueeze(1))
        weights = weights / weights.sum(1, keepdim=True)
        return weights * (agreement - (weights * agreement).sum(1, keepdim=True))


class _Lottery:
    """Draws about `count` distinct items, evenly spread, with chances in proportion to their importance."""

    def __init__(self, importance: Tensor, count: int) -> None:
        chances = (importance > 0).double()
        if chances.sum() > count:
            chances = importance * (count / importance.sum())
            # Chances stop at one, and what that frees goes to the rest. A few rounds place nearly all of it.
            for _ in range(4):
                certain = chances >= 1
                if (rest := chances.masked_fill(certain, 0).sum()) > 0:
                    chances = (chances * ((count - certain.sum()).clamp(min=1) / rest)).masked_fill_(certain, 1)
        self._certain = (chances >= 1).nonzero().flatten()
        self._chances = chances.masked_fill(chances >= 1, 0)
        self._ends = self._chances.cumsum(0)

    def draw(self, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The items, and how many items each stands for."""
        tickets = self._ends.new_tensor(np.arange(generator.random(), self._ends[-1].item()))
        lucky = torch.searchsorted(self._ends, tickets, right=True)
        stands_for = torch.cat([tickets.new_ones(len(self._certain)), 1 / self._chances[lucky]])
        return torch.cat([self._certain, lucky]), stands_for


def _rows(*fields: Tensor) -> Tensor:
    """(B, channels, N) fields side by side as (B·N, channels), so that a voxel is read in one piece."""
    return torch.cat([field.mT for field in fields], dim=2).flatten(0, 1).contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)
