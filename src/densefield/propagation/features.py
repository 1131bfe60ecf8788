"""What is measured on an image once, whatever the strokes: its filter responses, and its contrast along each axis.

The filters see about three of the widest sigmas far, and no direction. So they tell apart neither coarser textures nor
stripes that differ only in their angle.
"""

import math
from collections.abc import Sequence

import numpy as np

from densefield.engine.features import gaussian_taps
from densefield.engine.grid import ArrayGrid
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.threads import for_blocks

# These are in voxels of the finest axis.
_SIGMAS = (0.7, 1.7, 6.0)
_TEXTURE_SIGMA = 4.0
# The gradient, its local mean and the ridge measure vary more from stroke to stroke than the intensities do.
_GRADIENT_WEIGHT = 0.25
_RIDGE_WEIGHT = 0.5
_NO_WEIGHT = 0.005
# The responses of texture, which come last.
_GRADIENT, _MEAN_GRADIENT, _RIDGE = -3, -2, -1

MAIN_COMPONENTS = 3
_MOST_COMPONENTS = 16
_NEGLIGIBLE_VARIANCE = 1e-6
_LEAST_DEVIATION = 0.05  # of the range, or a rare structure on a flat background would have no bound
_PERCENTILES = np.linspace(1, 99, 33)
_LINEAR_RANGE = 3.0  # between two of those, in usual differences between neighbours
_SAMPLED_VOXELS = 2**14


class Features:
    """The features of a finite (C, *S) image. Lengths are in voxels of the finest axis.

    Attributes:
        steps: The length of a voxel along each axis.
        responses: (F, N), of an image that has been scaled to a variance of one. They are the main components at
            each sigma and as they are, the other components at the middle sigma, and the three of texture.
        weights: How much each response counts in what a voxel looks like.
        local_weights: The same, but next to nothing for the responses that see far.
        finest: For each response, the one that it is a smoothed copy of, or else itself.
        guide: (at most 3, *S), the main components of the lightly smoothed image.
        contrast: (axes, *S), how much the guide differs between each voxel and the one before it.
    """

    def __init__(self, image: np.ndarray, spacing: Sequence[float] | None) -> None:
        self.shape = image.shape[1:]
        sizes = np.array(spacing or (1.0,) * len(self.shape))
        # The size of a lone slice says nothing of the detail in it.
        finest = min(sizes[np.array(self.shape) > 1], default=1.0)
        self.steps = tuple((sizes / finest).tolist())
        sample = np.random.default_rng(0).integers(math.prod(self.shape), size=_SAMPLED_VOXELS)

        components = self._principal_components(image, sample)
        main = min(len(components), MAIN_COMPONENTS)
        smoothed_count = len(_SIGMAS) * main
        responses = np.empty((response_count(len(components)), *self.shape), np.float32)
        smoothed = responses[:smoothed_count].reshape(len(_SIGMAS), main, *self.shape)
        for level, sigma in zip(smoothed, _SIGMAS, strict=True):
            level[:] = self._blur(components[:main], sigma)
        responses[smoothed_count : smoothed_count + main] = components[:main]  # which alone keep thin lines thin
        for response, component in zip(responses[smoothed_count + main : _GRADIENT], components[main:], strict=True):
            response[:] = self._blur(component[None], _SIGMAS[1])[0]
        del components

        self.guide = smoothed[0]
        self.contrast = _contrast(self.guide)
        responses[_GRADIENT] = self._gradient_magnitude(self.guide)
        responses[_MEAN_GRADIENT] = self._blur(responses[_GRADIENT][None], _TEXTURE_SIGMA)[0]
        responses[_RIDGE] = self._ridge_measure(smoothed[1, 0])
        texture = responses[_GRADIENT:]
        np.sqrt(texture, out=texture)  # which makes their distributions nearer to normal

        self.responses = responses.reshape(len(responses), -1)
        self.weights = np.ones(len(responses))
        self.weights[[_GRADIENT, _MEAN_GRADIENT]] = _GRADIENT_WEIGHT
        self.weights[_RIDGE] = _RIDGE_WEIGHT
        self.local_weights = self.weights.copy()
        self.local_weights[smoothed_count - main : smoothed_count] = _NO_WEIGHT
        self.local_weights[[_MEAN_GRADIENT, _RIDGE]] = _NO_WEIGHT
        self.finest = np.arange(len(responses))
        self.finest[:smoothed_count] %= main
        self.finest[_MEAN_GRADIENT] = self.finest[_GRADIENT]

    def _principal_components(self, image: np.ndarray, sample: np.ndarray) -> np.ndarray:
        """Mix the channels into uncorrelated ones, strongest first, whose variances add up to one."""
        channels = np.empty(image.shape, np.float32)
        for channel, values in zip(channels, image, strict=True):
            _close_gaps(values, sample, channel.reshape(-1))
            channel /= max(channel.flat[sample].std(), _LEAST_DEVIATION)
        if len(channels) == 1:
            return channels
        # Smoothing takes the noise out, so that the channels that show structure come first.
        smoothed = np.stack([self._blur(channel[None], _SIGMAS[1]).reshape(-1)[sample] for channel in channels])
        variances, directions = np.linalg.eigh(np.cov(smoothed))
        count = np.count_nonzero(variances >= _NEGLIGIBLE_VARIANCE * variances[-1])
        strongest = directions.T[::-1][: min(count, _MOST_COMPONENTS)] / math.sqrt(len(channels))
        return np.einsum("kc,c...->k...", strongest.astype(np.float32), channels)

    def _blur(self, fields: np.ndarray, sigma: float) -> np.ndarray:
        values = fields.reshape(1, len(fields), -1)
        taps = gaussian_taps(self.shape, [step / sigma for step in self.steps], truncate=True)
        blur = NormalizedFilter.build(ArrayGrid(self.shape, taps), "mean", None, values)
        return blur(values).reshape(fields.shape)

    def _derivative(self, field: np.ndarray, axis: int) -> np.ndarray:
        if self.shape[axis] == 1:
            return np.zeros_like(field)
        return np.gradient(field, self.steps[axis], axis=axis)

    def _gradient_magnitude(self, fields: np.ndarray) -> np.ndarray:
        squares = np.zeros(self.shape, np.float32)
        for field in fields:
            for axis in range(field.ndim):
                squares += self._derivative(field, axis) ** 2
        return np.sqrt(squares, out=squares)

    def _ridge_measure(self, field: np.ndarray) -> np.ndarray:
        """The spread of the Hessian's eigenvalues, which is large on a line or a sheet and zero on a round blob."""
        axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        squares = np.zeros(self.shape, np.float32)
        trace = np.zeros(self.shape, np.float32)
        for index, axis in enumerate(axes):
            slope = self._derivative(field, axis)
            curvature = self._derivative(slope, axis)
            trace += curvature
            squares += curvature**2
            for later_axis in axes[index + 1 :]:
                squares += 2 * self._derivative(slope, later_axis) ** 2
        squares -= trace**2 / len(axes)
        return np.sqrt(squares.clip(0, out=squares), out=squares)


def response_count(channels: int) -> int:
    """The most responses that an image of so many channels has."""
    main = min(channels, MAIN_COMPONENTS)
    return len(_SIGMAS) * main + min(channels, _MOST_COMPONENTS) + 3


def _close_gaps(values: np.ndarray, sample: np.ndarray, result: np.ndarray) -> None:
    """Shrink the wide ranges of intensity that few voxels have, and give the rest a length of about one.

    Otherwise a hot pixel, or the air and padding around a CT, would leave the soft tissue no contrast at all.
    """
    values = values.reshape(-1)
    sampled = values[sample].astype(np.float64)
    differences = np.abs(sampled - values[sample - 1])
    if not differences.any():
        full_range = float(values.max()) - float(values.min())
        differences = np.array([full_range or 1.0])
    widest_linear = _LINEAR_RANGE * np.median(differences[differences > 0])
    knots = np.unique(np.percentile(sampled, _PERCENTILES))
    lengths = np.arcsinh(np.diff(knots, prepend=knots[0]) / widest_linear)
    levels = np.cumsum(lengths)

    def convert(block: slice) -> None:
        part = values[block].astype(np.float64)
        beyond = part - part.clip(knots[0], knots[-1])
        result[block] = (np.interp(part, knots, levels) + np.arcsinh(beyond / widest_linear)) / max(levels[-1], 1)

    for_blocks(convert, len(values), 8 * len(values))


def _contrast(guide: np.ndarray) -> np.ndarray:
    contrast = np.zeros((guide.ndim - 1, *guide.shape[1:]), np.float32)
    for axis, squares in enumerate(contrast):
        after_first = (slice(None),) * axis + (slice(1, None),)
        for channel in guide:
            squares[after_first] += np.diff(channel, axis=axis) ** 2
    return np.sqrt(contrast, out=contrast)
