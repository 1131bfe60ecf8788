"""Where a filter's points lie, in sigmas."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from densefield.engine.keys import KeyLayout, close_gaps, has_huge_features, plan_keys


@dataclass(frozen=True)
class Points:
    """N points with D features: a position along each axis of `shape`, if there is one, and then `channels`.

    A position is (index + origin) × step, rounded to the channels' dtype. It is described, not stored, since
    writing it out would cost more than the CPU lattice takes to embed it.
    """

    channels: Tensor  # (B, R, N)
    shape: tuple[int, ...] = ()
    origin: tuple[float, ...] = ()
    steps: tuple[float, ...] = ()

    @property
    def dimensions(self) -> int:
        return len(self.shape) + self.channels.shape[1]

    @property
    def grid(self) -> list[tuple[int, float, float]]:
        """The length, origin and step of each axis."""
        return list(zip(self.shape, self.origin, self.steps, strict=True))

    @property
    def strides(self) -> list[int]:
        """How many points apart two neighbours are, along each axis."""
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def stacked(self) -> Tensor:
        """Every feature, as a contiguous (B, D, N) tensor."""
        if not self.shape:
            return self.channels.contiguous()
        axes = len(self.shape)
        features = self.channels.new_empty(len(self.channels), self.dimensions, *self.shape)
        for axis, (length, origin, step) in enumerate(self.grid):
            index = torch.arange(length, dtype=torch.float64, device=float64_device(features.device))
            position = ((index + origin) * step).to(features.dtype).to(features.device)
            later_axes = [1] * (axes - axis - 1)
            features[:, axis] = position.view(length, *later_axes)
        features[:, axes:] = self.channels.unflatten(2, self.shape)
        return features.flatten(2)

    def bounds(self) -> np.ndarray:
        """Each feature's least and greatest value, as (2, D)."""
        starts = [origin * step for _, origin, step in self.grid]
        ends = [(length - 1 + origin) * step for length, origin, step in self.grid]
        position_bounds = torch.tensor([starts, ends], dtype=self.channels.dtype, device="cpu").tolist()
        channel_bounds = torch.stack([self.channels.amin((0, 2)), self.channels.amax((0, 2))]).tolist()
        return np.concatenate([position_bounds, channel_bounds], axis=1)


def plan_lattice(points: Points) -> tuple[Points, KeyLayout]:
    """The points to embed, which are these unless their features are huge, and the layout of their keys."""
    bounds = points.bounds()
    if has_huge_features(bounds):
        features = close_gaps(points.stacked().numpy(force=True))
        points = Points(torch.from_numpy(features).to(float64_device(points.channels.device)))
        bounds = points.bounds()
    return points, plan_keys(bounds, batch=len(points.channels))


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which Apple's GPUs lack."""
    if device.type == "mps":
        return torch.device("cpu")
    return device
