"""Brings a scan to the intensity scale and the voxel size that a network works at, and back."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import psutil
import torch

# Interpolation blurs, which costs more than a voxel size that is this far off.
_SPACING_TOLERANCE = 0.03
# Voxels this many times smaller along every axis mean a wrong unit, not a finer scanner.
_IMPLAUSIBLY_FINE = 50
_INTENSITY_SAMPLE = 2**22
_FADE_IN = (0.05, 0.1)  # as shares of an image's range


@dataclass(frozen=True)
class PerImage:
    """Zero mean and unit variance in each image, for intensities on no fixed scale, such as MRI's."""

    kind: Literal["per-image"] = "per-image"

    def __call__(self, channel: np.ndarray) -> np.ndarray:
        sample = channel.ravel()[:: channel.size // _INTENSITY_SAMPLE + 1].astype(np.float64)
        low, high = np.percentile(sample, (1, 99))
        if low == high:
            return (channel - float(low)) / (float(channel.std(dtype=np.float64)) or 1.0)
        # The darkest voxels are often air, padding or a stripped skull, whose amount must not change the
        # scale. They fade out of the statistics: with a hard rule, a few voxels could flip the result.
        weights = np.interp((sample - low) / (high - low), _FADE_IN, (0, 1))
        mean = np.average(sample, weights=weights)
        deviation = max(np.sqrt(np.average((sample - mean) ** 2, weights=weights)), (high - low) / 10)
        return (channel - float(mean)) / float(deviation)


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


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """`spacing` follows the axes of a canonical image; `normalization` has an entry for each channel."""

    spacing: tuple[float, ...]
    unit: str | None
    normalization: tuple[PerImage | Clipped, ...]

    def shape_for(self, shape: Sequence[int], spacing: Sequence[float] | None) -> tuple[int, ...]:
        """The shape of an image once resampled. One of unknown spacing is left as it is."""
        zooms = np.divide(spacing or self.spacing, self.spacing)
        if zooms.max() < 1 / _IMPLAUSIBLY_FINE:
            raise ValueError(
                f"A spacing of {spacing} is over {_IMPLAUSIBLY_FINE} times finer than the model's {self.spacing}. "
                "Check the spacing and its unit in the header."
            )
        return tuple(
            size if abs(zoom - 1) <= _SPACING_TOLERANCE else max(1, round(size * zoom))
            for size, zoom in zip(shape, zooms.tolist(), strict=True)
        )

    def __call__(self, data: np.ndarray, spacing: Sequence[float] | None) -> np.ndarray:
        """Normalise and resample (C, *S) intensities."""
        shape = self.shape_for(data.shape[1:], spacing)
        channels = zip(self.normalization, data.astype(np.float32, copy=False), strict=True)
        return np.stack([resample(normalize(channel), shape) for normalize, channel in channels])


def resample(field: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate (*S) linearly onto another number of voxels that cover the same space."""
    if field.shape == shape:
        return field
    mode = "trilinear" if len(shape) == 3 else "bilinear"
    return torch.nn.functional.interpolate(torch.from_numpy(field)[None, None], shape, mode=mode)[0, 0].numpy()


def resample_classes(classes: np.ndarray, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a map of class numbers with smooth boundaries, which nearest neighbours would not give."""
    if classes.shape == shape:
        return classes
    return most_likely(((classes == index).astype(np.float32) for index in range(count)), shape)


def most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The class with the highest resampled score, with one class in memory at a time."""
    winner, best = np.zeros(shape, np.uint8), np.full(shape, -np.inf, np.float32)
    for index, coarse in enumerate(scores):
        score = resample(coarse, shape)
        winner[score > best] = index
        np.maximum(best, score, out=best)
    return winner


def require_memory(shapes: Iterable[Sequence[int]], bytes_per_voxel: int, what: str, way_out: str) -> None:
    """Refuse at once what would otherwise swap for hours or be killed."""
    needed, total = bytes_per_voxel * sum(map(math.prod, shapes)), psutil.virtual_memory().total
    if needed > total:
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, but this machine has {total / 1e9:,.0f} GB. "
            f"{way_out}"
        )
