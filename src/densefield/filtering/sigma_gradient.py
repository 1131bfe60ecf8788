"""The gradient of a lattice filter in its sigmas, from the true Gaussian on a sample of voxel pairs.

With Δ a pair's distance in sigmas along one axis or channel, ∂K/∂log σ = K·Δ². The lattice could sum that,
but its kernel is not a product over axes: pairs that differ in the reference count as nearer in position,
which can turn the sign of a position sigma's gradient. A sigma's gradient is only one number, so a sample
of exact weights gives it better, at a similar cost on all but small images.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.grid import gaussian_taps

_FEWEST_RECEIVERS = 4096
_VOXELS_PER_RECEIVER = 64
_SENDERS = 1024
# Receivers that share one draw of offsets. Few enough for their pairs to stay in cache.
_GROUP = 128
# A pair this far apart weighs nothing. Further, its weight would be denormal, which is slow, or Δ² infinite.
_LARGEST_SQUARE = 100.0


class SigmaLearningFilter:
    """`blur`, for up to `calls` calls, with a gradient in the sigmas that it was built with.

    Args:
        blur: The filter over (position × `steps`, `reference`), which must not track the sigmas itself.
        log_sigmas: (axes + R,), whose values are not read.
        steps: A voxel's size in sigmas along each axis of `shape`.
        reference: (B, R, N), divided by its sigmas.
        like: The (B, C, N) size and dtype of the values.
    """

    def __init__(
        self,
        blur: GaussianFilter,
        log_sigmas: Tensor,
        shape: tuple[int, ...],
        steps: Tensor,
        reference: Tensor,
        like: Tensor,
        calls: int,
    ) -> None:
        self._blur = blur
        pairs = _Pairs(shape, steps.tolist(), reference.detach(), blur)
        self._slots = list(_Collect.apply(log_sigmas, pairs, like.detach(), 2 * calls))

    def __call__(self, values: Tensor) -> Tensor:
        return _Report.apply(self._blur(values), values.detach(), self._slots.pop(), self._slots.pop())


class _Collect(torch.autograd.Function):
    """Hands out empty slots, whose "gradients" come back as each call's values and cotangent.

    All calls then share one sample and its weights, and no state outlives a backward pass.
    """

    @staticmethod
    def forward(ctx: Any, log_sigmas: Tensor, pairs: "_Pairs", like: Tensor, slots: int) -> tuple[Tensor, ...]:
        ctx.pairs, ctx.kind = pairs, (log_sigmas.device, log_sigmas.dtype)
        return tuple(like.new_zeros(()).expand_as(like) for _ in range(slots))

    @staticmethod
    def backward(ctx: Any, *reports: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("The Gaussian filter has no second derivative in its features or sigmas.")
        with torch.autocast(reports[0].device.type, enabled=False):
            gradient = ctx.pairs.gradient(values=_rows(*reports[1::2]), cotangents=_rows(*reports[::2]))
        return gradient.cpu().to(*ctx.kind), None, None, None


class _Report(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filtered: Tensor, values: Tensor, values_slot: Tensor, cotangent_slot: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return filtered.view_as(filtered)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent, None, ctx.saved_tensors[0], cotangent


@dataclass(frozen=True)
class _Pairs:
    shape: tuple[int, ...]
    steps: list[float]
    reference: Tensor
    blur: GaussianFilter

    def gradient(self, values: Tensor, cotangents: Tensor) -> Tensor:
        """The gradient of ⟨cotangents, blur(values)⟩ in the log sigmas. Both are (B·N, channels)."""
        # A fixed seed keeps runs repeatable, and leaves the caller's random numbers alone.
        generator, device = np.random.default_rng(0), values.device
        reference = _rows(self.reference)
        gradient = values.new_zeros(len(self.shape) + reference.shape[1])
        importance = self._importance(cotangents)
        if not np.isfinite(importance).all():
            return gradient + torch.nan  # which is how a gradient scaler learns of an overflow
        if not importance.any():
            return gradient
        count = max(_FEWEST_RECEIVERS, len(values) // _VOXELS_PER_RECEIVER)
        receivers, shares = _Lottery(importance, count).draw(generator)

        taps = gaussian_taps(self.shape, self.steps, truncate=True)
        window = reduce(np.multiply.outer, taps)
        # The tails count for more in a second moment than in the Gaussian itself.
        appeal = (window * (1 - np.log(window))).ravel()
        # With a narrow feature sigma a voxel's own term is most of its sum, so it is never left to chance.
        appeal[window.size // 2] = appeal.sum()
        offsets = _Lottery(appeal, _SENDERS)

        groups = math.ceil(len(receivers) / _GROUP)
        for group in range(groups):
            # Interleaved, as neighbours that shared a draw would also share its error.
            here = torch.as_tensor(receivers[group::groups], device=device)
            drawn, stands_for = offsets.draw(generator)
            shifts = np.stack(np.unravel_index(drawn, window.shape), 1) - np.array(window.shape) // 2
            there, valid = self._senders(here, shifts)
            in_position = values.new_tensor((shifts * self.steps) ** 2)  # (senders, axes)
            in_reference = (_take(reference, there) - reference[here].unsqueeze(1)).square_().to(values.dtype)
            in_reference.clamp_(max=_LARGEST_SQUARE)  # (receivers, senders, R)
            distance = in_reference @ in_reference.new_ones(reference.shape[1])  # faster than so short a sum
            weights = distance.clamp_(max=_LARGEST_SQUARE).mul_(-0.5).exp_()
            weights.mul_(values.new_tensor(window.ravel()[drawn] * stands_for)).mul_(valid)
            pull = self._pull(weights, here, there, values, cotangents)
            pull.mul_(values.new_tensor(shares[group::groups]).unsqueeze(1))
            gradient += torch.cat([pull.sum(0) @ in_position, pull.flatten() @ in_reference.flatten(0, 1)])
        return gradient

    def _importance(self, cotangents: Tensor) -> np.ndarray:
        """How much each voxel's row may add to the gradient."""
        importance = cotangents.abs().amax(1)
        if self.blur.normalize == "symmetric":  # where a row also holds its senders' cotangents
            importance = importance + importance.mean()
        if self.blur.mask is not None:
            importance = importance * self.blur.mask.flatten()
        return importance.cpu().double().numpy()

    def _senders(self, receivers: Tensor, shifts: np.ndarray) -> tuple[Tensor, Tensor]:
        """The row at each shift from each receiver, and whether it is in the image and the mask."""
        valid = receivers.new_ones(len(receivers), len(shifts), dtype=torch.bool)
        stride, jumps = 1, np.zeros(len(shifts), np.int64)
        for length, shift in zip(self.shape[::-1], shifts.T[::-1], strict=True):
            # Most receivers share a coordinate with another, and comparing every pair is slow.
            coordinates, row = (receivers // stride % length).unique(return_inverse=True)
            moved = coordinates.unsqueeze(1) + receivers.new_tensor(shift)
            valid &= ((moved >= 0) & (moved < length)).index_select(0, row)
            jumps += stride * shift
            stride *= length
        senders = (receivers.unsqueeze(1) + receivers.new_tensor(jumps)).clamp_(0, len(self.reference) * stride - 1)
        return senders, valid if self.blur.mask is None else valid & self.blur.mask.take(senders)

    def _pull(self, weights: Tensor, here: Tensor, there: Tensor, values: Tensor, cotangents: Tensor) -> Tensor:
        """The gradient in the logarithm of each pair's weight, (receivers, senders)."""
        agreement = (cotangents[here].unsqueeze(1) @ _take(values, there).mT).squeeze(1)
        if self.blur.normalize == "none":
            return weights * agreement
        if self.blur.normalize == "symmetric":
            # K/√(nᵢnⱼ) is the mean's K/nᵢ times √(nᵢ/nⱼ), a ratio in which the lattice's scale cancels.
            # Averaging a pair's two directions moves the derivative of nⱼ into row j.
            scale = self.blur.sender_scale
            assert scale is not None
            agreement += (values[here].unsqueeze(1) @ _take(cotangents, there).mT).squeeze(1)
            agreement *= scale.take(there) / (2 * scale.take(here).unsqueeze(1))
        weights = weights / weights.sum(1, keepdim=True)
        return weights * (agreement - (weights * agreement).sum(1, keepdim=True))


class _Lottery:
    """Draws about `count` distinct items, evenly spread, with chances in proportion to their importance."""

    def __init__(self, importance: np.ndarray, count: int) -> None:
        chances = (importance > 0).astype(float)
        if chances.sum() > count:
            chances = importance * (count / importance.sum())
            # Chances stop at one, and what that frees goes to the rest. A few rounds place nearly all of it.
            for _ in range(4):
                certain = chances >= 1
                if (rest := chances.sum(where=~certain)) > 0:
                    chances = np.where(certain, 1, chances * (max(count - certain.sum(), 1) / rest))
        self._certain = np.flatnonzero(chances >= 1)
        self._chances = np.where(chances >= 1, 0, chances)
        self._ends = self._chances.cumsum()

    def draw(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The items, and how many items each stands for."""
        lucky = self._ends.searchsorted(np.arange(generator.random(), self._ends[-1]), side="right")
        return np.append(self._certain, lucky), np.append(np.ones(len(self._certain)), 1 / self._chances[lucky])


def _rows(*fields: Tensor) -> Tensor:
    """(B, channels, N) fields side by side as (B·N, channels), so that a voxel is read in one piece."""
    return torch.cat([field.mT for field in fields], dim=2).flatten(0, 1).contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)
