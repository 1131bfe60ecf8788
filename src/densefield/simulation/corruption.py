"""Make a binary volume look like a noisy micro-CT scan."""

import math
from dataclasses import dataclass

import numpy as np

WHITE = 255
# From one bright ring to the next, in pixels.
RING_PERIODS = (8.0, 24.0)


@dataclass(frozen=True, kw_only=True)
class Corruption:
    """How badly to corrupt. Zero turns a part off.

    Attributes:
        noise: the standard deviation of Gaussian noise, in grey levels.
        salt_and_pepper: the fraction of voxels set to 0 or 255, half of them to each.
        rings: the amplitude of ring artefacts, in grey levels.
    """

    noise: float = 100.0
    salt_and_pepper: float = 0.05
    rings: float = 30.0

    def __post_init__(self) -> None:
        for name, value in (("noise", self.noise), ("rings", self.rings)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value}; expected a number of grey levels, 0 or more. 0 turns it off.")
        if not 0 <= self.salt_and_pepper <= 1:
            raise ValueError(
                f"salt_and_pepper is {self.salt_and_pepper}; expected a fraction from 0 to 1. Write 5% as 0.05."
            )


def corrupt(clean: np.ndarray, corruption: Corruption, generator: np.random.Generator) -> np.ndarray:
    """A uint8 copy of grey levels `(z, y, x)` or `(y, x)` with rings, Gaussian noise, then salt and pepper."""
    shape = clean.shape[-2:]
    rings = corruption.rings * _ring_pattern(shape, generator)
    corrupted = np.empty(clean.shape, np.uint8)
    # A slice at a time: the random numbers take many times the memory of the result.
    for source, target in zip(clean.reshape(-1, *shape), corrupted.reshape(-1, *shape), strict=True):
        target[:] = np.rint(source + rings + generator.normal(0, corruption.noise, shape)).clip(0, WHITE)
        draws = generator.random(shape)
        target[draws < corruption.salt_and_pepper] = WHITE
        target[draws < corruption.salt_and_pepper / 2] = 0
    return corrupted


def _ring_pattern(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """A sine of the distance from the centre. Its period and phase are drawn, or a network could learn them."""
    y, x = (np.arange(size) - (size - 1) / 2 for size in shape)
    turns = np.hypot(y[:, None], x) / generator.uniform(*RING_PERIODS) + generator.random()
    return np.sin(2 * np.pi * turns)
