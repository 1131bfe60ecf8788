"""The gradient of a lattice filter in its sigmas, from the true Gaussian on a sample of voxel pairs.

With Δ a pair's distance in sigmas along one axis or channel, ∂K/∂log σ = K·Δ². The lattice could sum that,
but its kernel is not a product over axes: pairs that differ in the reference count as nearer in position,
which can turn the sign of a position sigma's gradient. A sigma's gradient is only one number, so a sample
of exact weights gives it better, at a similar cost on all but small images.

Fields are held here as (B·N, channels), with a row for each voxel, so that a voxel is read in one piece.
"""

import math
from collections.abc import Sequence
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
    values = _as_rows([values for values, _ in calls])
    cotangents = _as_rows([cotangent for _, cotangent in calls])
    reference = _as_rows([points.channels])
    gradient = values.new_zeros(points.dimensions)
    importance = _receiver_importance(blur, cotangents)
    if not importance.isfinite().all():
        return gradient + torch.nan  # which is how a gradient scaler learns of an overflow
    if not importance.any():
        return gradient

    # A fixed seed keeps runs repeatable, and leaves the caller's random numbers alone.
    generator = np.random.default_rng(0)
    receiver_count = max(_FEWEST_RECEIVERS, len(values) // _VOXELS_PER_RECEIVER)
    all_receivers, receiver_weights = _SystematicSampler(importance, receiver_count).draw(generator)
    all_receivers = all_receivers.to(values.device)
    receiver_weights = receiver_weights.to(values)
    window = reduce(np.multiply.outer, gaussian_taps(points.shape, points.steps, truncate=True))
    offset_sampler = _SystematicSampler(_offset_importance(window), _SENDERS)

    groups = math.ceil(len(all_receivers) / _GROUP)
    for group in range(groups):
        # Interleaved, as neighbours that shared a draw would also share its error.
        receivers = all_receivers[group::groups]
        offsets, offset_weights = (tensor.numpy() for tensor in offset_sampler.draw(generator))
        shifts = np.stack(np.unravel_index(offsets, window.shape), 1) - np.array(window.shape) // 2
        senders, valid = _find_senders(blur, points, receivers, shifts)

        position_squares = values.new_tensor((shifts * points.steps) ** 2)  # (senders, axes)
        reference_squares = (_take(reference, senders) - reference[receivers].unsqueeze(1)).square_().to(values.dtype)
        reference_squares.clamp_(max=_LARGEST_SQUARE)  # (receivers, senders, R)
        distance = reference_squares @ reference_squares.new_ones(reference.shape[1])  # faster than so short a sum
        weights = distance.clamp_(max=_LARGEST_SQUARE).mul_(-0.5).exp_()
        weights.mul_(values.new_tensor(window.ravel()[offsets] * offset_weights)).mul_(valid)

        pair_gradients = _log_weight_gradients(blur, weights, receivers, senders, values, cotangents)
        pair_gradients.mul_(receiver_weights[group::groups].unsqueeze(1))
        position_gradient = pair_gradients.sum(0) @ position_squares
        reference_gradient = pair_gradients.flatten() @ reference_squares.flatten(0, 1)
        gradient += torch.cat([position_gradient, reference_gradient])
    return gradient


def _receiver_importance(blur: GaussianFilter, cotangents: Tensor) -> Tensor:
    """How much each voxel's row of K may add to the gradient."""
    importance = cotangents.abs().amax(1)
    if blur.normalize == "symmetric":  # where a row also holds its senders' cotangents
        importance = importance + importance.mean()
    if blur.valid is not None:
        importance = importance * blur.valid.flatten()
    return importance.to(float64_device(importance.device)).double()


def _offset_importance(window: np.ndarray) -> Tensor:
    """How much each offset in the Gaussian's window may add to the gradient."""
    # The tails count for more in a second moment than in the Gaussian itself.
    importance = (window * (1 - np.log(window))).ravel()
    # With a narrow feature sigma a voxel's own term is most of its sum, so it is never left to chance.
    importance[window.size // 2] = importance.sum()
    return torch.from_numpy(importance)


def _find_senders(blur: GaussianFilter, points: Points, receivers: Tensor, shifts: np.ndarray) -> tuple[Tensor, Tensor]:
    """The voxel at each shift from each receiver, and whether it is in the image and the mask."""
    valid = receivers.new_ones(len(receivers), len(shifts), dtype=torch.bool)
    flat_shifts = np.zeros(len(shifts), np.int64)
    stride = 1
    for axis in reversed(range(len(points.shape))):
        length = points.shape[axis]
        # Most receivers share a coordinate with another, and comparing every pair is slow.
        coordinates, row = (receivers // stride % length).unique(return_inverse=True)
        shifted = coordinates.unsqueeze(1) + receivers.new_tensor(shifts[:, axis])
        valid &= ((shifted >= 0) & (shifted < length)).index_select(0, row)
        flat_shifts += stride * shifts[:, axis]
        stride *= length
    last_voxel = len(points.channels) * stride - 1
    senders = (receivers.unsqueeze(1) + receivers.new_tensor(flat_shifts)).clamp_(0, last_voxel)
    if blur.valid is not None:
        valid &= blur.valid.flatten()[senders].bool()
    return senders, valid


def _log_weight_gradients(
    blur: GaussianFilter, weights: Tensor, receivers: Tensor, senders: Tensor, values: Tensor, cotangents: Tensor
) -> Tensor:
    """The gradient in the logarithm of each pair's weight, (receivers, senders)."""
    products = (cotangents[receivers].unsqueeze(1) @ _take(values, senders).mT).squeeze(1)
    if blur.normalize == "none":
        return weights * products
    if blur.normalize == "symmetric":
        # K/√(nᵢnⱼ) is the mean's K/nᵢ times √(nᵢ/nⱼ), a ratio in which the lattice's scale cancels.
        # Averaging a pair's two directions moves the derivative of nⱼ into row j.
        assert blur.before is not None
        scale = blur.before.flatten()
        products += (values[receivers].unsqueeze(1) @ _take(cotangents, senders).mT).squeeze(1)
        products *= scale[senders] / (2 * scale[receivers].unsqueeze(1))
    weights = weights / weights.sum(1, keepdim=True)
    return weights * (products - (weights * products).sum(1, keepdim=True))


class _SystematicSampler:
    """Draws about `count` distinct items, evenly spread, with chances in proportion to their importance."""

    def __init__(self, importance: Tensor, count: int) -> None:
        chances = (importance > 0).double()
        if chances.sum() > count:
            chances = importance * (count / importance.sum())
            # Chances stop at one, and what that frees goes to the rest. A few rounds place nearly all of it.
            for _ in range(4):
                certain = chances >= 1
                uncertain_total = chances.masked_fill(certain, 0).sum()
                if uncertain_total > 0:
                    draws_left = (count - certain.sum()).clamp(min=1)
                    chances = (chances * (draws_left / uncertain_total)).masked_fill_(certain, 1)
        self._certain = (chances >= 1).nonzero().flatten()
        self._chances = chances.masked_fill(chances >= 1, 0)
        self._cumulative = self._chances.cumsum(0)

    def draw(self, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The items, and how many items each stands for."""
        marks = self._cumulative.new_tensor(np.arange(generator.random(), self._cumulative[-1].item()))
        drawn = torch.searchsorted(self._cumulative, marks, right=True)
        weights = torch.cat([marks.new_ones(len(self._certain)), 1 / self._chances[drawn]])
        return torch.cat([self._certain, drawn]), weights


def _as_rows(fields: Sequence[Tensor]) -> Tensor:
    """Put (B, channels, N) fields side by side, as (B·N, channels)."""
    return torch.cat([field.mT for field in fields], dim=2).flatten(0, 1).contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, but faster."""
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)
