"""The ways to bring one channel to the scale that a network works at."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np

_INTENSITY_SAMPLE = 2**22
_FADE_IN = (0.05, 0.1)  # as shares of an image's range


@dataclass(frozen=True)
class PerImage:
    """Zero mean and unit variance in each image, for intensities on no fixed scale, such as MRI's."""

    kind: Literal["per-image"] = "per-image"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        return self.scaled(channel, *self.statistics(channel))

    @staticmethod
    def scaled(channel: np.ndarray, mean: float, deviation: float) -> np.ndarray:
        return (channel - mean) / deviation

    @staticmethod
    def statistics(channel: np.ndarray) -> tuple[float, float]:
        """What is taken away, and what is then divided by."""
        sample = channel.ravel()[:: sample_step(channel.size)]
        return PerImage.from_sample(sample, lambda: float(channel.std(dtype=np.float64)))

    @staticmethod
    def from_sample(sample: np.ndarray, whole_deviation: Callable[[], float]) -> tuple[float, float]:
        """`statistics`, from every `sample_step`-th voxel. Only a nearly constant image needs the others."""
        sample = sample.astype(np.float64)
        low, high = np.percentile(sample, (1, 99))
        if low == high:
            return float(low), whole_deviation() or 1.0
        # The darkest voxels are often air, padding or a stripped skull, whose amount must not change the
        # scale. They fade out of the statistics: with a hard rule, a few voxels could flip the result.
        weights = np.interp((sample - low) / (high - low), _FADE_IN, (0, 1))
        mean = np.average(sample, weights=weights)
        deviation = max(np.sqrt(np.average((sample - mean) ** 2, weights=weights)), (high - low) / 10)
        return float(mean), float(deviation)


@dataclass(frozen=True)
class Clipped:
    """One window and scale for every image, for calibrated intensities such as CT's."""

    low: float
    high: float
    mean: float
    deviation: float
    kind: Literal["clipped"] = "clipped"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        return (channel.clip(self.low, self.high) - self.mean) / self.deviation


@dataclass(frozen=True)
class EightBit:
    """One scale for every image of grey levels from 0 to 255, such as photos."""

    mean: float
    deviation: float
    kind: Literal["8-bit"] = "8-bit"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        if not is_eight_bit(channel):
            raise ValueError(
                f"the image's values run from {channel.min():g} to {channel.max():g}, but this model takes whole "
                "numbers from 0 to 255. Convert the image to 8 bits."
            )
        return (channel - self.mean) / self.deviation


@dataclass(frozen=True)
class NonZero:
    """Zero mean and unit variance over the voxels that are not zero: the brain, once the skull is stripped."""

    kind: Literal["non-zero"] = "non-zero"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        inside = channel != 0
        if not inside.any():
            return channel
        mean, deviation = (float(of(channel, dtype=np.float64, where=inside)) for of in (np.mean, np.std))
        return self.scaled(channel, mean, deviation or 1.0)

    @staticmethod
    def scaled(channel: np.ndarray, mean: float, deviation: float) -> np.ndarray:
        return (channel - mean) / deviation * (channel != 0)


@dataclass(frozen=True)
class Raw:
    """The file's own values."""

    kind: Literal["raw"] = "raw"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        return channel


Normalization = PerImage | Clipped | EightBit | NonZero | Raw


def sample_step(voxels: int, most: int = _INTENSITY_SAMPLE) -> int:
    """It shares no factor with the image's sides, or the sample could lie in a few columns at one edge."""
    return next(step for step in count(voxels // most + 1) if math.gcd(step, voxels) == 1)


def is_eight_bit(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255 and np.array_equal(values, values.astype(np.uint8)))
