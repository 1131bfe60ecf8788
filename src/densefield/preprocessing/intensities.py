"""The ways to bring one channel to the scale that a network works at.

Each is called on a whole channel. All but `Clipped` depend on the image's own `Scale`, so they can also scale a part
of a channel by one that was measured beforehand.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from densefield.preprocessing.outliers import Limits, limits_of

_INTENSITY_SAMPLE = 2**22
_FADE_IN = (0.05, 0.1)  # as shares of an image's range


class Scale(NamedTuple):
    """The limits that a channel's outliers are clipped to, and the mean and deviation of its other voxels."""

    low: float
    high: float
    mean: float = 0.0
    deviation: float = 1.0

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        if channel.dtype.kind != "f":
            channel = channel.astype(np.float64)
        scaled = channel.clip(self.low, self.high)
        scaled -= self.mean
        scaled /= self.deviation
        return scaled


class Moments(NamedTuple):
    """The number, mean and variance of some voxels."""

    voxels: int
    mean: float
    variance: float

    @classmethod
    def of(cls, channel: np.ndarray) -> "Moments":
        if channel.size == 0:
            return cls(0, 0.0, 0.0)
        return cls(channel.size, float(channel.mean(dtype=np.float64)), float(channel.var(dtype=np.float64)))

    @classmethod
    def of_non_zero(cls, channel: np.ndarray) -> "Moments":
        is_counted = channel != 0
        voxels = int(np.count_nonzero(is_counted))
        if voxels == 0:
            return cls(0, 0.0, 0.0)
        mean = channel.mean(dtype=np.float64, where=is_counted)
        variance = channel.var(dtype=np.float64, where=is_counted)
        return cls(voxels, float(mean), float(variance))

    @classmethod
    def pooled(cls, parts: Sequence["Moments"]) -> "Moments":
        """Return the moments of all the parts together. Those of a single part come back exactly as they are."""
        voxels = sum(part.voxels for part in parts)
        if voxels == 0:
            return cls(0, 0.0, 0.0)
        mean = sum(part.voxels / voxels * part.mean for part in parts)
        variance = sum(part.voxels / voxels * (part.variance + (part.mean - mean) ** 2) for part in parts)
        return cls(voxels, mean, variance)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.variance)


@dataclass(frozen=True)
class PerImage:
    """Zero mean and unit variance in each image, for intensities on no fixed scale, such as MRI's."""

    kind: Literal["per-image"] = "per-image"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        return self.scale_of(channel)(channel)

    @staticmethod
    def scaled(channel: np.ndarray, scale: Scale) -> np.ndarray:
        return scale(channel)

    @staticmethod
    def statistics(channel: np.ndarray) -> tuple[float, float]:
        """Return the mean to subtract and the deviation to divide by."""
        scale = PerImage.scale_of(channel)
        return scale.mean, scale.deviation

    @staticmethod
    def scale_of(channel: np.ndarray) -> Scale:
        limits = limits_of(channel)
        return PerImage.from_sample(intensity_sample(channel), limits, lambda: Moments.of(limits.inliers(channel)))

    @staticmethod
    def from_sample(sample: np.ndarray, limits: Limits, whole_moments: Callable[[], Moments]) -> Scale:
        """Measure a channel by its `intensity_sample`. Only a nearly constant image needs its other voxels."""
        sample = limits.inliers(sample).astype(np.float64)
        low, high = np.percentile(sample, (1, 99))
        if low == high:
            return Scale(*limits, float(low), whole_moments().deviation or 1.0)
        # The darkest voxels are often air, padding or a stripped skull, whose amount must not change the
        # scale. They fade out of the statistics: with a hard rule, a few voxels could flip the result.
        weights = np.interp((sample - low) / (high - low), _FADE_IN, (0, 1))
        mean = np.average(sample, weights=weights)
        variance = np.average((sample - mean) ** 2, weights=weights)
        deviation = max(np.sqrt(variance), (high - low) / 10)
        return Scale(*limits, float(mean), float(deviation))


@dataclass(frozen=True)
class NonZero:
    """Zero mean and unit variance over the voxels that are not zero: the brain, once the skull is stripped."""

    kind: Literal["non-zero"] = "non-zero"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        limits = limits_of(channel, non_zero=True)
        return self.scaled(channel, self.from_moments(limits, Moments.of_non_zero(limits.inliers(channel))))

    @staticmethod
    def scaled(channel: np.ndarray, scale: Scale) -> np.ndarray:
        return scale(channel) * (channel != 0)

    @staticmethod
    def from_moments(limits: Limits, moments: Moments) -> Scale:
        return Scale(*limits, moments.mean, moments.deviation or 1.0)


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
        if are_bytes(channel):
            return (channel - self.mean) / self.deviation
        return self.scaled(channel, Scale(*limits_of(channel)))

    def scaled(self, channel: np.ndarray, scale: Scale) -> np.ndarray:
        if not are_bytes(channel):
            is_outlier = (channel < scale.low) | (channel > scale.high)
            channel = np.where(is_outlier, channel.clip(0, 255).round(), channel)
        if not are_bytes(channel):
            raise ValueError(
                f"the image's intensities run from {scale.low:g} to {scale.high:g}, but this model takes whole "
                "numbers from 0 to 255. Convert the image to 8 bits."
            )
        return (channel - self.mean) / self.deviation


@dataclass(frozen=True)
class Raw:
    """The file's own values, but for outliers."""

    kind: Literal["raw"] = "raw"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        return self.scaled(channel, Scale(*limits_of(channel)))

    @staticmethod
    def scaled(channel: np.ndarray, scale: Scale) -> np.ndarray:
        return scale(channel)


Normalization = PerImage | Clipped | EightBit | NonZero | Raw
# The kinds that scale a channel by the image's own mean and deviation, so that its gain does not matter.
Measured = PerImage | NonZero


def sample_step(voxels: int, most: int = _INTENSITY_SAMPLE) -> int:
    """Return the distance between the voxels of a sample that has at most `most` of them."""
    step = voxels // most + 1
    # With a factor in common with the image's sides, the sample could lie in a few columns at one edge.
    while math.gcd(step, voxels) != 1:
        step += 1
    return step


def intensity_sample(channel: np.ndarray) -> np.ndarray:
    return channel.ravel()[:: sample_step(channel.size)]


def is_eight_bit(image: np.ndarray) -> bool:
    """Tell whether a (C, *S) image holds whole numbers from 0 to 255, but for any outliers."""
    return all(are_bytes(channel) or are_bytes(limits_of(channel).inliers(channel)) for channel in image)


def are_bytes(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255 and np.array_equal(values, values.astype(np.uint8)))
