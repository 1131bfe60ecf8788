"""Make a binary volume look like a noisy micro-CT scan.

The recipe is that of Avaylon et al., who give the Gaussian's deviation. The other amounts and the rings' shape are our
choices.
"""

import math
from dataclasses import dataclass

import numpy as np

WHITE = 255
# From one bright ring to the next, in pixels.
RING_PERIODS = (8.0, 24.0)


@dataclass(frozen=True, kw_only=True)
class Corruption:
    """The strength of each artefact. Zero turns one off.

    Attributes:
        noise: The standard deviation of Gaussian noise, in grey levels.
        salt_and_pepper: The fraction of voxels set to 0 or 255, half of them to each.
        rings: The amplitude of ring artefacts, in grey levels.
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
    """Return a uint8 copy of a `(z, y, x)` or `(y, x)` image with rings, Gaussian noise, then salt and pepper."""
    slice_shape = clean.shape[-2:]
    rings = corruption.rings * _ring_pattern(slice_shape, generator)
    clean_slices = clean.reshape(-1, *slice_shape)
    corrupted = np.empty(clean_slices.shape, np.uint8)
    # A slice at a time: the random numbers take many times the memory of the result.
    for clean_slice, corrupted_slice in zip(clean_slices, corrupted, strict=True):
        noisy = clean_slice + rings + generator.normal(0, corruption.noise, slice_shape)
        np.rint(noisy, out=noisy)
        corrupted_slice[:] = noisy.clip(0, WHITE)
        draws = generator.random(slice_shape)
        corrupted_slice[draws < corruption.salt_and_pepper] = WHITE
        corrupted_slice[draws < corruption.salt_and_pepper / 2] = 0
    return corrupted.reshape(clean.shape)


def _ring_pattern(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Return a sine of the distance from the centre. Its period and phase are random, or a network could learn them."""
    height, width = shape
    y = np.arange(height) - (height - 1) / 2
    x = np.arange(width) - (width - 1) / 2
    period = generator.uniform(*RING_PERIODS)
    phase = generator.random()
    turns = np.hypot(y[:, None], x) / period + phase
    return np.sin(2 * np.pi * turns)
