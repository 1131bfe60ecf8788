"""Random changes of pose and intensity, drawn from a generator that the caller seeds."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from densefield.images.orientation import THICK_SLICE_RATIO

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
        angles *= (0, 0, len(fine) == 2)
    rotation = Rotation.from_rotvec(angles).as_matrix()[: len(fine), : len(fine)]
    pose = np.eye(len(size))
    pose[np.ix_(fine, fine)] = rotation * _LARGEST_ZOOM ** generator.uniform(-1, 1)
    return pose * size / size[:, None]


def paper_pose(spacing: Sequence[float], generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Posterior-CRF's rotation, as a matrix like `random_pose`'s, and its shift in voxels."""
    size, axes = np.array(spacing), len(spacing)
    angles = generator.uniform(-_PAPER_ANGLES, _PAPER_ANGLES) * (1, axes == 3, axes == 3)
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[-axes:, -axes:]
    shift = generator.integers(-_PAPER_SHIFTS, _PAPER_SHIFTS, endpoint=True)[-axes:]
    return rotation * size / size[:, None], shift


def random_intensity(patch: Tensor, generator: np.random.Generator) -> Tensor:
    """Change the gamma, contrast, brightness and noise of each channel of a normalised (C, *S) patch."""
    channels = []
    for channel in patch:
        gamma, contrast, noise = generator.random(3) < _INTENSITY_CHANCE
        if gamma and (span := channel.max() - channel.min()) > 0:
            channel = ((channel - channel.min()) / span) ** (1.4 ** generator.uniform(-1, 1)) * span + channel.min()
        if contrast:
            channel = channel * generator.uniform(0.8, 1.25) + generator.uniform(-0.2, 0.2)
        if noise:
            grain = torch.from_numpy(generator.standard_normal(channel.shape, np.float32))
            channel = channel + grain * generator.uniform(0, 0.15)
        channels.append(channel)
    return torch.stack(channels)
