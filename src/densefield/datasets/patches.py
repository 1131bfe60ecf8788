"""Patches for training and validation.

A batch depends only on the seed and the step's number, so a resumed run sees what an unbroken one would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from densefield.datasets.augmentation import random_intensity, random_pose

OUTSIDE = -1
"""The class of a patch's voxels that lie beyond the image."""

_FOREGROUND_EVERY = 3
_LANDMARKS_PER_CLASS = 2000
_VALIDATION_PATCHES = 32


class Batch(NamedTuple):
    images: Tensor  # (B, C, *S)
    classes: Tensor  # (B, *S)


@dataclass(frozen=True)
class Volume:
    """A preprocessed case, with a sample of the voxels of each foreground class that it holds."""

    image: np.ndarray  # (C, *S)
    classes: np.ndarray  # (*S)
    landmarks: tuple[np.ndarray, ...]  # flat indices

    @classmethod
    def of(cls, image: np.ndarray, classes: np.ndarray) -> Self:
        foreground = np.flatnonzero(classes)
        found = classes.ravel()[foreground]
        members = (foreground[found == index] for index in np.flatnonzero(np.bincount(found)))
        generator = np.random.default_rng(0)
        return cls(image, classes, tuple(generator.choice(voxels, _LANDMARKS_PER_CLASS) for voxels in members))


@dataclass(frozen=True, kw_only=True)
class PatchSampler:
    patch_size: tuple[int, ...]
    spacing: tuple[float, ...]
    batch_size: int
    seed: int
    mirror: bool

    def training_batch(self, volumes: Sequence[Volume], step: int) -> Batch:
        """Augmented patches from the cases in shuffled rounds. Every third is on a foreground class."""
        patches = []
        for number in range(step * self.batch_size, (step + 1) * self.batch_size):
            round_, place = divmod(number, len(volumes))
            volume = volumes[np.random.default_rng([self.seed, 0, round_]).permutation(len(volumes))[place]]
            generator = np.random.default_rng([self.seed, 1, number])
            corner = self._corner(volume, number % _FOREGROUND_EVERY == 0, generator)
            pose = random_pose(self.spacing, generator)
            if pose is None:
                image, classes = _crop(volume, corner, self.patch_size)
            else:
                image, classes = _warp(volume, corner, self.patch_size, pose)
            image = random_intensity(image, generator) * (classes != OUTSIDE)
            if self.mirror:
                axes = [axis for axis in range(-classes.ndim, 0) if generator.random() < 0.5]
                image, classes = image.flip(axes), classes.flip(axes)
            patches.append((image, classes))
        return _stack(patches)

    def validation_batches(self, volumes: Sequence[Volume]) -> list[Batch]:
        """A fixed, plain sample, so that validating costs little however large the scans are."""
        generator = np.random.default_rng([self.seed, 2])
        patches = []
        for volume in volumes:
            to_cover = math.ceil(volume.classes.size / math.prod(self.patch_size))
            for number in range(max(1, min(to_cover, _VALIDATION_PATCHES // len(volumes)))):
                patches.append(_crop(volume, self._corner(volume, number % 2 == 0, generator), self.patch_size))
        starts = range(0, len(patches), self.batch_size)
        return [_stack(patches[start : start + self.batch_size]) for start in starts]

    def _corner(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> np.ndarray:
        """A patch stays inside a larger image, and holds all of a smaller one."""
        size = np.array(self.patch_size)
        slack = volume.classes.shape - size
        lowest, highest = np.minimum(slack, 0), np.maximum(slack, 0)
        if not (on_foreground and volume.landmarks):
            return generator.integers(lowest, highest, endpoint=True)
        landmark = generator.choice(volume.landmarks[generator.integers(len(volume.landmarks))])
        # Off centre, or the network would learn that foreground lies in the middle of a patch.
        within = generator.integers(size // 8, size - size // 8)
        return np.clip(np.unravel_index(landmark, volume.classes.shape) - within, lowest, highest)


def _crop(volume: Volume, corner: np.ndarray, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    start, stop = np.maximum(corner, 0), np.minimum(corner + size, volume.classes.shape)
    source, target = tuple(map(slice, start, stop)), tuple(map(slice, start - corner, stop - corner))
    image, classes = np.zeros((len(volume.image), *size), np.float32), np.full(size, OUTSIDE, np.int16)
    image[:, *target], classes[target] = volume.image[:, *source], volume.classes[source]
    return torch.from_numpy(image), torch.from_numpy(classes)


def _warp(volume: Volume, corner: np.ndarray, size: Sequence[int], pose: np.ndarray) -> tuple[Tensor, Tensor]:
    """The patch turned about its centre. Only its surroundings are read, however large the image."""
    margin = np.ceil(np.maximum(np.abs(pose) @ size - size, 0) / 2).astype(int) + 1
    around = size + 2 * margin
    image, classes = _crop(volume, corner - margin, around.tolist())
    # The grid spans −1…1 on both sides, and lists its axes fastest first.
    matrix = np.pad((pose * size / around[:, None])[::-1, ::-1], ((0, 0), (0, 1)))
    grid = torch.nn.functional.affine_grid(torch.tensor(matrix[None]).float(), [1, 1, *size], False)
    image = torch.nn.functional.grid_sample(image[None], grid, align_corners=False)
    classes = torch.nn.functional.grid_sample(classes[None, None].float(), grid, "nearest", align_corners=False)
    return image[0], classes[0, 0].short()


def _stack(patches: Sequence[tuple[Tensor, Tensor]]) -> Batch:
    images, classes = zip(*patches, strict=True)
    return Batch(torch.stack(images), torch.stack(classes).long())
