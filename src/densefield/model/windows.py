"""Runs a model's networks on overlapping windows of a preprocessed image, and blends their logits."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from densefield.images.lazy import Window
from densefield.model.tile_plan import window_stride
from densefield.networks.precision import autocast, without_tf32
from densefield.options.base import Precision

if TYPE_CHECKING:
    from densefield.model.model import Model

_SIGMA = 0.125  # of the blending weights, in windows
_LEAST_WEIGHT = 1e-3


def window_count(shape: Sequence[int], patch: Sequence[int]) -> int:
    """Return how many windows cover an image. A 2D patch covers each slice of a volume."""
    slices = math.prod(shape[: -len(patch)])
    return slices * math.prod(len(_starts(*sizes)) for sizes in zip(shape[-len(patch) :], patch, strict=True))


@torch.no_grad()
def blended_logits(model: "Model", image: Tensor, precision: Precision, *, mirror: bool = False) -> Tensor:
    """Return the `logit_channels` of a preprocessed (C, *S) image or slice, as float32 on the model's device.

    Args:
        mirror: Average each window's logits over its flips along the model's `mirror_axes`.
    """
    config = model.description
    patch = config.patch_size
    padded, inside = _padded(image.to(model.device), patch)
    weight = _gaussian(patch).to(model.device)
    logits = padded.new_zeros(config.logit_channels, *padded.shape[1:])
    total_weight = padded.new_zeros(padded.shape[1:])
    flips: list[tuple[int, ...]] = [()]
    if mirror:
        flips = _subsets([2 + axis for axis in config.mirror_axes])

    groups = _alike_windows(padded, patch)
    at_once = 2
    if padded.is_cpu and precision == "bf16":
        at_once = 1  # whose maps stay in the cache
    with without_tf32(), autocast(precision, model.device):
        for start in range(0, len(groups), at_once):
            batch = groups[start : start + at_once]
            inputs = torch.stack([padded[:, *windows[0]] for windows in batch])
            for windows, result in zip(batch, _mean_over_flips(model, inputs, flips, precision), strict=True):
                for window in windows:
                    logits[:, *window].addcmul_(result, weight)
                    total_weight[window] += weight
    return logits.div_(total_weight)[:, *inside]


def _starts(size: int, side: int) -> list[int]:
    """Return multiples of the stride, and a last start whose window ends with the image."""
    last = max(size - side, 0)
    return [*range(0, last, window_stride(side)), last]


def _windows(shape: Sequence[int], patch: Sequence[int]) -> Iterator[Window]:
    sides = []
    for size, side in zip(shape, patch, strict=True):
        sides.append([slice(start, start + side) for start in _starts(size, side)])
    return product(*sides)


def _alike_windows(image: Tensor, patch: Sequence[int]) -> list[list[Window]]:
    """Group the windows for which the network need run only once: those that hold nothing but the same value.

    Such are padding, what a mask has blanked, and the air around a CT once it is clipped.
    """
    groups = []
    by_value: dict[tuple[float, ...], list[Window]] = {}
    for window in _windows(image.shape[1:], patch):
        lowest, highest = image[:, *window].flatten(1).aminmax(dim=1)
        if lowest.equal(highest):
            by_value.setdefault(tuple(lowest.tolist()), []).append(window)
        else:
            groups.append([window])
    return groups + list(by_value.values())


def _mean_over_flips(model: "Model", inputs: Tensor, flips: Sequence[tuple[int, ...]], precision: Precision) -> Tensor:
    total = _member_logits(model, inputs, precision)
    for axes in flips[1:]:
        total += _member_logits(model, inputs.flip(axes), precision).flip(axes)
    return total.div_(len(flips))


def _member_logits(model: "Model", inputs: Tensor, precision: Precision) -> Tensor:
    count = len(inputs)
    if count == 1 and inputs.is_cpu and inputs.ndim == 5 and precision == "float32":
        inputs = torch.cat([inputs, inputs])  # torch convolves one small volume many times slower than two
    parts = []
    for member in model.members:
        parts += [part[:count].float() for part in member.unaries(inputs) if part is not None]
    return torch.cat(parts, dim=1)


def _padded(image: Tensor, patch: Sequence[int]) -> tuple[Tensor, Window]:
    """Return the image in the middle of zeros that make it at least a patch wide, and where it lies in them."""
    padding: list[int] = []
    inside = []
    for size, side in zip(image.shape[1:], patch, strict=True):
        missing = max(side - size, 0)
        before = missing // 2
        padding = [before, missing - before, *padding]  # torch lists the last axis first
        inside.append(slice(before, before + size))
    if any(padding):
        image = torch.nn.functional.pad(image, padding)
    return image, tuple(inside)


def _gaussian(patch: Sequence[int]) -> Tensor:
    """Return weights that trust a window's middle most, where the network has context on every side."""
    weight = torch.ones(())
    for side in patch:
        offsets = torch.arange(side) - (side - 1) / 2
        weight = weight[..., None] * torch.exp(-0.5 * (offsets / (_SIGMA * side)) ** 2)
    return weight.clamp(min=_LEAST_WEIGHT)


def _subsets(axes: Sequence[int]) -> list[tuple[int, ...]]:
    return list(chain.from_iterable(combinations(axes, count) for count in range(len(axes) + 1)))
