"""Where a filter's points lie, in sigmas."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which Apple's GPUs lack."""
    return torch.device("cpu") if device.type == "mps" else device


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

    def stacked(self) -> Tensor:
        """Every feature, (B, D, N), contiguous."""
        if not self.shape:
            return self.channels.contiguous()
        features = self.channels.new_empty(len(self.channels), self.dimensions, *self.shape)
        for axis, (length, first, step) in enumerate(zip(self.shape, self.origin, self.steps, strict=True)):
            index = torch.arange(length, dtype=torch.float64, device=float64_device(features.device))
            position = ((index + first) * step).to(features.dtype).to(features.device)
            features[:, axis] = position.view(length, *[1] * (len(self.shape) - axis - 1))
        features[:, len(self.shape) :] = self.channels.unflatten(2, self.shape)
        return features.flatten(2)

    def bounds(self) -> np.ndarray:
        """(2, D): each feature's least and greatest value."""
        axes = list(zip(self.shape, self.origin, self.steps, strict=True))
        ends = [[(index * (length - 1) + first) * step for length, first, step in axes] for index in (0, 1)]
        positions = torch.tensor(ends, dtype=self.channels.dtype, device="cpu").tolist()
        channels = torch.stack([self.channels.amin((0, 2)), self.channels.amax((0, 2))]).tolist()
        return np.array([position + channel for position, channel in zip(positions, channels, strict=True)])
