"""Random changes of pose and intensity, drawn from a generator that the caller seeds."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from densefield.images.orientation import THICK_SLICE_RATIO

# Wider and more frequent changes of pose do not help, even with only a few cases.
_POSE_CHANCE = 0.5
_LARGEST_ANGLE = np.radians(15)
_LARGEST_ZOOM = 1.15
_INTENSITY_CHANCE = 0.3
# Posterior-CRF's ranges about and along (z, y, x), in degrees and voxels.
_PAPER_ANGLES = np.array([10, 5, 5])
_PAPER_SHIFTS = np.array([7, 24, 24])


def random_pose(spacing: Sequence[float], generator: np.random.Generator) -> np.ndarray | None:
    """A matrix from offsets in a patch to offsets in its image, in voxels, or None to leave it upright.

    It is a rotation and a zoom in physical space. Thick slices are only turned within their plane.
    """
    if generator.random() >= _POSE_CHANCE:
        return None
    size = np.array(spacing)
    fine = np.flatnonzero(size <= THICK_SLICE_RATIO * size.min())
    angles = generator.uniform(-_LARGEST_ANGLE, _LARGEST_ANGLE, 3)
    if len(fine) < 3:
        angles[:2] = 0  # which leaves the turn within the plane of the fine axes
    if len(fine) < 2:
        angles[2] = 0
    rotation = Rotation.from_rotvec(angles).as_matrix()[: len(fine), : len(fine)]
    pose = np.eye(len(size))
    zoom = _LARGEST_ZOOM ** generator.uniform(-1, 1)
    pose[np.ix_(fine, fine)] = rotation * zoom
    return pose * size / size[:, None]


def paper_pose(spacing: Sequence[float], generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Posterior-CRF's rotation, as a matrix like `random_pose`'s, and its shift in voxels."""
    size = np.array(spacing)
    axes = len(spacing)
    angles = generator.uniform(-_PAPER_ANGLES, _PAPER_ANGLES)
    if axes == 2:
        angles[1:] = 0  # a slice turns only about z
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[-axes:, -axes:]
    shift = generator.integers(-_PAPER_SHIFTS, _PAPER_SHIFTS, endpoint=True)[-axes:]
    return rotation * size / size[:, None], shift


def random_intensity(patch: Tensor, generator: np.random.Generator) -> Tensor:
    """Change the gamma, contrast, brightness and noise of each channel of a normalised (C, *S) patch."""
    channels = []
    for channel in patch:
        changes_gamma, changes_contrast, adds_noise = generator.random(3) < _INTENSITY_CHANCE
        if changes_gamma:
            channel = _random_gamma(channel, generator)
        if changes_contrast:
            contrast = generator.uniform(0.8, 1.25)
            brightness = generator.uniform(-0.2, 0.2)
            channel = channel * contrast + brightness
        if adds_noise:
            noise = torch.from_numpy(generator.standard_normal(channel.shape, np.float32))
            channel = channel + noise * generator.uniform(0, 0.15)
        channels.append(channel)
    return torch.stack(channels)


def _random_gamma(channel: Tensor, generator: np.random.Generator) -> Tensor:
    low = channel.min()
    span = channel.max() - low
    if span == 0:
        return channel
    gamma = 1.4 ** generator.uniform(-1, 1)
    return ((channel - low) / span) ** gamma * span + low
