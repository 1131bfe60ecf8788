"""The gradient of a lattice filter in its sigmas, from the true Gaussian on a sample of voxel pairs.

With Δ a pair's distance in sigmas along one axis or channel, ∂K/∂log σ = K·Δ². The lattice could sum that,
but its kernel is not a product over axes: pairs that differ in the reference count as nearer in position,
which can turn the sign of a position sigma's gradient. A sigma's gradient is only one number, so a sample
of exact weights gives it better. Its error is that of the sample and of the lattice's forward pass, so a gradient
near zero can still have the wrong sign. The sample is drawn on the host, which waits for a GPU.

Fields are held here as rows of the whole batch's voxels, with a run of zeros at each end.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from densefield.engine.pair_sample import LARGEST_SQUARE, RUN, sample_pairs
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.points import Points
from densefield.options.crf import Backend

# Of the plain sums' temporary tensors.
_MOST_NUMBERS = 2**24


class _Pairs(NamedTuple):
    """The sampled pairs and their values, in the order in which the engine's `sum_pairs` takes them."""

    starts: Tensor  # (runs,): each run's first place in a row
    coordinates: Tensor  # (runs, axes, RUN)
    shape: Tensor  # (axes,), like `steps`
    steps: Tensor
    shifts: Tensor  # (draws, senders, axes)
    flat_shifts: Tensor  # (draws, senders), like `shift_weights`
    shift_weights: Tensor
    received: Tensor  # (runs, channels, RUN). A pair's product is that of these with its sender's `sent`.
    sent: Tensor
    reference: Tensor
    valid: Tensor


def sampled_sigma_gradient(
    blur: GaussianFilter, points: Points, sent: list[Tensor], received: list[Tensor], backend: Backend
) -> Tensor:
    """The gradient of Σₜ ⟨received[t], blur(sent[t])⟩ in the log sigmas of `points`, (axes + R,)."""
    values = sent[0]
    valid = blur.valid
    if valid is None:
        valid = torch.ones_like(values[:, :1])
    importance = _run_importance(blur, received, valid)
    if not np.isfinite(importance).all():
        return values.new_full([points.dimensions], torch.nan)  # which is how a gradient scaler learns of an overflow
    if not importance.any():
        return values.new_zeros(points.dimensions)

    if blur.normalize == "symmetric":
        # K/√(nᵢnⱼ) is the mean's K/nᵢ times √(nᵢ/nⱼ), a ratio in which the lattice's scale cancels.
        # Averaging a pair's two directions moves the derivative of nⱼ into row j.
        assert blur.before is not None
        scale = blur.before.where(valid > 0, 1)
        both = sent + received
        received = [field / (2 * scale) for field in received + sent]
        sent = [field * scale for field in both]

    sample = sample_pairs(importance, points.shape, points.steps)
    batch, _, voxels = values.shape
    items, places = np.divmod(sample.receivers.clip(max=batch * voxels - 1), voxels)
    strides = np.array(points.strides)

    def as_floats(numbers: object) -> Tensor:
        return torch.from_numpy(np.array(numbers, np.float64)).to(values.dtype).to(values.device)

    def as_indices(numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(values.device)

    receivers = as_indices(items), slice(None), as_indices(places)
    pairs = _Pairs(
        starts=as_indices(sample.receivers[:, 0] + RUN),
        coordinates=as_floats(np.stack(np.unravel_index(places, points.shape), axis=1)),
        shape=as_floats(points.shape),
        steps=as_floats(points.steps),
        shifts=as_floats(sample.shifts),
        flat_shifts=as_indices(sample.shifts @ strides),
        shift_weights=as_floats(sample.shift_weights),
        received=torch.cat([field[receivers].mT for field in received], dim=1),
        sent=_as_rows(sent),
        reference=_as_rows([points.channels]),
        valid=_as_rows([valid])[0],
    )
    if backend == "numba" and pairs.reference.dtype == values.dtype == torch.float32:
        sums = _pair_sums_on_engine(pairs)
    else:
        sums = _pair_sums(pairs)

    plain, products = sums.unbind(1)
    gradients = products[:, :-1]
    if blur.normalize != "none":  # the quotient rule, for the division by n
        total = plain[:, -1:].clamp(min=torch.finfo(plain.dtype).tiny)
        gradients = (gradients - products[:, -1:] / total * plain[:, :-1]) / total
    counts = pairs.valid[as_indices(sample.receivers + RUN)] * as_floats(sample.run_weights[:, None])
    return (gradients * counts.unsqueeze(1)).sum((0, 2))


def _run_importance(blur: GaussianFilter, received: list[Tensor], valid: Tensor) -> np.ndarray:
    """How much each run's rows of K may add to the gradient."""
    importance = reduce(torch.maximum, [field.abs().amax(1) for field in received])
    if blur.normalize == "symmetric":  # where a row also holds its senders' cotangents
        importance = importance + importance.mean()
    importance = (importance * valid[:, 0]).flatten()
    whole_runs = torch.nn.functional.pad(importance, (0, -len(importance) % RUN))
    return whole_runs.view(-1, RUN).sum(1).numpy(force=True).astype(np.float64)


def _pair_sums(pairs: _Pairs) -> Tensor:
    """Sum each receiver's weights, and its weights times products, as (runs, 2, features + 1, RUN).

    Each is summed times every feature's Δ², and then by itself.
    """
    draws, senders, axes = pairs.shifts.shape
    runs_at_once = max(1, _MOST_NUMBERS // (RUN * senders * (len(pairs.sent) + len(pairs.reference) + axes)))
    lanes = torch.arange(RUN, device=pairs.starts.device)
    sums = []
    for runs in torch.arange(len(pairs.starts), device=lanes.device).split(runs_at_once):
        draw = runs % draws
        shifts = pairs.shifts[draw].permute(2, 0, 1).unsqueeze(2)  # (axes, runs, 1, senders)
        own_places = (pairs.starts[runs, None] + lanes).unsqueeze(2)  # (runs, RUN, 1)
        places = (own_places + pairs.flat_shifts[draw, None]).clamp_(0, len(pairs.valid) - 1)
        positions = pairs.coordinates[runs].transpose(0, 1).unsqueeze(3) + shifts
        is_inside = ((positions >= 0) & (positions < pairs.shape.view(-1, 1, 1, 1))).all(0)

        position_squares = (shifts * pairs.steps.view(-1, 1, 1, 1)).square().expand_as(positions)
        differences = pairs.reference[:, places] - pairs.reference[:, own_places]
        reference_squares = differences.square_().clamp_(max=LARGEST_SQUARE).to(shifts.dtype)
        weights = reference_squares.sum(0).clamp_(max=LARGEST_SQUARE).mul_(-0.5).exp_()
        weights *= pairs.shift_weights[draw, None] * pairs.valid[places] * is_inside
        products = (pairs.sent[:, places] * pairs.received[runs].transpose(0, 1).unsqueeze(3)).sum(0)

        squares = torch.cat([position_squares, reference_squares, torch.ones_like(weights)[None]])
        sums.append(torch.einsum("krls,frls->rkfl", torch.stack([weights, weights * products]), squares))
    return torch.cat(sums)


def _pair_sums_on_engine(pairs: _Pairs) -> Tensor:
    from densefield.engine.kernels.pairs import sum_pairs  # only now, as it loads Numba
    from densefield.engine.memory import scratch_for

    runs = len(pairs.starts)
    features = len(pairs.shape) + len(pairs.reference)
    sums = pairs.sent.new_zeros(runs, 2, features + 1, RUN)
    scratch = scratch_for(runs, features * RUN, np.float32)
    arrays = [tensor.detach().contiguous().numpy() for tensor in pairs]
    sum_pairs(runs, *arrays, scratch, sums.numpy(), max_threads=len(scratch))
    return sums


def _as_rows(fields: list[Tensor]) -> Tensor:
    """Some (B, channels, N) fields as one (all channels, RUN + B·N + RUN)."""
    batch, channels, voxels = fields[0].shape
    rows = fields[0].new_empty(len(fields), channels, batch * voxels + 2 * RUN)
    rows[..., :RUN] = 0
    rows[..., -RUN:] = 0
    for field_rows, field in zip(rows, fields, strict=True):
        field_rows[:, RUN:-RUN].unflatten(1, (batch, voxels)).copy_(field.transpose(0, 1))
    return rows.flatten(0, 1)
