"""Patches for training and validation.

A batch depends only on the seed and the step's number, so a resumed run sees what an unbroken one would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from densefield.options.base import Augmentation
from densefield.training.augmentation import paper_pose, random_intensity, random_pose

OUTSIDE = -1
"""The class of a patch's voxels that lie beyond the image."""
IGNORED = 255
"""The class of voxels with the ignore label. The network and the CRF see them, but no loss or score does."""

_Patch = tuple[Tensor, Tensor]
_PAPER_OVERLAP = 0.8
_FOREGROUND_EVERY = 3
_LANDMARKS_PER_CLASS = 2000
_VALIDATION_PATCHES = 32


class Batch(NamedTuple):
    images: Tensor  # (B, C, *S)
    classes: Tensor  # (B, *S)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The images, their classes with IGNORED wherever there is none, and which voxels lie inside the image."""
        images, classes = self.images.to(device), self.classes.to(device)
        inside = classes != OUTSIDE
        return images, classes.where(inside, IGNORED), inside


@dataclass(frozen=True)
class Volume:
    """A preprocessed case, with samples of the voxels that patches should be drawn around, as flat indices."""

    image: np.ndarray  # (C, *S)
    classes: np.ndarray  # (*S)
    landmarks: tuple[np.ndarray, ...] = ()  # of each foreground class that it holds
    labelled: np.ndarray | None = None  # None if no voxel is ignored

    @classmethod
    def of(cls, image: np.ndarray, classes: np.ndarray) -> Self:
        counted = classes != IGNORED
        foreground = np.flatnonzero((classes != 0) & counted)
        found = classes.ravel()[foreground]
        members = (foreground[found == index] for index in np.flatnonzero(np.bincount(found)))
        generator = np.random.default_rng(0)
        landmarks = tuple(generator.choice(voxels, _LANDMARKS_PER_CLASS) for voxels in members)
        if counted.all() or not counted.any():
            return cls(image, classes, landmarks)
        return cls(image, classes, landmarks, generator.choice(np.flatnonzero(counted), _LANDMARKS_PER_CLASS))

    @staticmethod
    def bytes_for(shape: Sequence[int], channels: int, classes: int) -> int:
        return (4 * channels + 1) * math.prod(shape) + 8 * _LANDMARKS_PER_CLASS * classes


@dataclass(frozen=True, kw_only=True)
class PatchSampler:
    """A 2D `patch_size` draws from the slices of a 3D volume."""

    patch_size: tuple[int, ...]
    spacing: tuple[float, ...]
    batch_size: int
    seed: int
    mirror: bool
    augmentation: Augmentation = "standard"

    def training_batch(self, volumes: Sequence[Volume], step: int) -> Batch:
        """Augmented patches from the cases in shuffled rounds."""
        patches = []
        for number in range(step * self.batch_size, (step + 1) * self.batch_size):
            round_, place = divmod(number, len(volumes))
            volume = volumes[np.random.default_rng([self.seed, 0, round_]).permutation(len(volumes))[place]]
            generator = np.random.default_rng([self.seed, 1, number])
            if self.augmentation == "standard":
                image, classes = self._standard_patch(volume, number % _FOREGROUND_EVERY == 0, generator)
            elif self.augmentation == "posterior-crf":
                image, classes = self._paper_patch(volume, generator)
            else:
                image, classes = self.cut(volume, self._corner(volume, False, generator))
            if self.mirror:
                axes = [axis for axis in range(-classes.ndim, 0) if generator.random() < 0.5]
                image, classes = image.flip(axes), classes.flip(axes)
            patches.append((image, classes))
        return _stack(patches)

    def validation_batches(self, volumes: Sequence[Volume]) -> Sequence[Batch]:
        """A fixed, plain sample, so that validating costs little however large the scans are."""
        generator = np.random.default_rng([self.seed, 2])
        places = []
        for index, volume in enumerate(volumes):
            to_cover = math.ceil(volume.classes.size / math.prod(self.patch_size))
            for number in range(max(1, min(to_cover, _VALIDATION_PATCHES // len(volumes)))):
                places.append((index, *self._corner(volume, number % 2 == 0, generator).tolist()))
        return _FixedBatches(self, volumes, np.array(places))

    def cut(self, volume: Volume, corner: np.ndarray) -> _Patch:
        return _crop(*self._in_own_axes(volume, corner), self.patch_size)

    def _standard_patch(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> _Patch:
        source, corner = self._in_own_axes(volume, self._corner(volume, on_foreground, generator))
        pose = random_pose(self.spacing, generator)
        if pose is None:
            image, classes = _crop(source, corner, self.patch_size)
        else:
            image, classes = _warp(source, corner, self.patch_size, pose)
        return random_intensity(image, generator) * (classes != OUTSIDE), classes

    def _paper_patch(self, volume: Volume, generator: np.random.Generator) -> _Patch:
        """One of a grid of overlapping patches, or the centred one, then rotated, shifted and flipped sideways."""
        size = self._size_in(volume)
        slack = volume.classes.shape - size
        stride = np.maximum(np.rint(size * (1 - _PAPER_OVERLAP)).astype(int), 1)
        on_grid = stride * generator.integers(np.maximum(slack, 0) // stride, endpoint=True)
        source, corner = self._in_own_axes(volume, np.where(slack > 0, on_grid, slack // 2))
        pose, shift = paper_pose(self.spacing, generator)
        # The paper's shifts would carry a smaller patch than its own off the image.
        most = (np.array(self.patch_size) - 1) // 2
        shift = shift.clip(-most, most)
        image, classes = _warp(source, corner + shift, self.patch_size, pose)
        return (image.flip(-1), classes.flip(-1)) if generator.random() < 0.5 else (image, classes)

    def _corner(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> np.ndarray:
        """Where to cut. A patch stays inside a larger image, and holds all of a smaller one."""
        size = self._size_in(volume)
        slack = volume.classes.shape - size
        lowest, highest = np.minimum(slack, 0), np.maximum(slack, 0)
        if on_foreground and volume.landmarks:
            landmark = generator.choice(volume.landmarks[generator.integers(len(volume.landmarks))])
        elif volume.labelled is not None:
            # With a few labelled slices or scribbles, a patch placed at random would teach nothing.
            landmark = generator.choice(volume.labelled)
        else:
            return generator.integers(lowest, highest, endpoint=True)
        # Off centre, or the network would learn that foreground lies in the middle of a patch.
        within = generator.integers(size // 8, size - size // 8)
        return np.clip(np.unravel_index(landmark, volume.classes.shape) - within, lowest, highest)

    def _size_in(self, volume: Volume) -> np.ndarray:
        return np.array((1, *self.patch_size)[-volume.classes.ndim :])

    def _in_own_axes(self, volume: Volume, corner: np.ndarray) -> tuple[Volume, np.ndarray]:
        if len(corner) == len(self.patch_size):
            return volume, corner
        return Volume(volume.image[:, corner[0]], volume.classes[corner[0]]), corner[1:]


class _FixedBatches(Sequence[Batch]):
    """Cut when they are asked for, since a data set may have thousands of validation cases."""

    def __init__(self, sampler: PatchSampler, volumes: Sequence[Volume], places: np.ndarray) -> None:
        self._sampler, self._volumes, self._places = sampler, volumes, places  # rows of a volume's index and a corner
        self._starts = range(0, len(places), sampler.batch_size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        places = self._places[self._starts[index] :][: self._sampler.batch_size]
        return _stack([self._sampler.cut(self._volumes[place[0]], place[1:]) for place in places])


def _crop(volume: Volume, corner: np.ndarray, size: Sequence[int]) -> _Patch:
    start = np.maximum(corner, 0)
    stop = np.maximum(np.minimum(corner + size, volume.classes.shape), start)
    source, target = tuple(map(slice, start, stop)), tuple(map(slice, start - corner, stop - corner))
    image, classes = np.zeros((len(volume.image), *size), np.float32), np.full(size, OUTSIDE, np.int16)
    image[:, *target], classes[target] = volume.image[:, *source], volume.classes[source]
    return torch.from_numpy(image), torch.from_numpy(classes)


def _warp(volume: Volume, corner: np.ndarray, size: Sequence[int], pose: np.ndarray) -> _Patch:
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


def _stack(patches: Sequence[_Patch]) -> Batch:
    images, classes = zip(*patches, strict=True)
    return Batch(torch.stack(images), torch.stack(classes).long())
