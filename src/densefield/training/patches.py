"""Patches for training and validation.

A batch depends only on the seed and the step's number, so a resumed run sees what an unbroken one would.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from densefield.options.base import Augmentation
from densefield.training.augmentation import paper_pose, random_intensity, random_pose

OUTSIDE = -1
"""The class of a patch's voxels that lie beyond the image."""
PASTED = -2
"""The class of voxels that were pasted in from a scan with no labels."""
IGNORED = 255
"""The class of voxels with the ignore label. The network and the CRF see them, but no loss or score does."""

_Patch = tuple[Tensor, Tensor]
_PAPER_OVERLAP = 0.8
_LANDMARKS_PER_CLASS = 2000
_VALIDATION_PATCHES = 32
_PASTED_SIDES = (0.4, 0.9)  # as shares of the patch's
_SHORTEST_CUT_SIDE = 8


class Batch(NamedTuple):
    images: Tensor  # (B, C, *S)
    classes: Tensor  # (B, *S)
    unlabelled: Tensor | None = None  # (B, C, *S), the whole patches from which parts were pasted
    undrawn: Sequence[Sequence[int]] = ()  # for each patch, that of its volume

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The images, their classes with IGNORED wherever there is none, and which voxels are of their own image."""
        images = self.images.to(device)
        classes = self.classes.to(device)
        inside = classes >= 0
        return images, classes.where(inside, IGNORED), inside

    def take(self, patches: list[int]) -> "Batch":
        unlabelled = self.unlabelled
        if unlabelled is not None:
            unlabelled = unlabelled[patches]
        undrawn = [self.undrawn[index] for index in patches if self.undrawn]
        return Batch(self.images[patches], self.classes[patches], unlabelled, undrawn)


@dataclass(frozen=True)
class Volume:
    """A preprocessed case, with samples of the voxels that patches should be drawn around, as flat indices."""

    image: np.ndarray  # (C, *S)
    classes: np.ndarray  # (*S)
    landmarks: tuple[np.ndarray, ...] = ()  # of each foreground class that it holds
    labelled: np.ndarray | None = None  # None if no voxel is ignored
    undrawn: tuple[int, ...] = ()  # the classes that the case has no mask of

    @classmethod
    def of(cls, image: np.ndarray, classes: np.ndarray) -> Self:
        is_labelled = classes != IGNORED
        foreground = np.flatnonzero((classes != 0) & is_labelled)
        foreground_classes = classes.ravel()[foreground]
        generator = np.random.default_rng(0)
        landmarks = []
        for index in np.flatnonzero(np.bincount(foreground_classes)):
            landmarks.append(generator.choice(foreground[foreground_classes == index], _LANDMARKS_PER_CLASS))
        labelled = None
        if is_labelled.any() and not is_labelled.all():
            labelled = generator.choice(np.flatnonzero(is_labelled), _LANDMARKS_PER_CLASS)
        return cls(image, classes, tuple(landmarks), labelled)

    def landmarks_by_class(self) -> dict[int, np.ndarray]:
        return {int(self.classes.flat[landmarks[0]]): landmarks for landmarks in self.landmarks}

    @staticmethod
    def bytes_for(shape: Sequence[int], channels: int, classes: int) -> int:
        return (4 * channels + 1) * math.prod(shape) + 8 * _LANDMARKS_PER_CLASS * classes


@dataclass(frozen=True, kw_only=True)
class PatchSampler:
    """Cuts patches from volumes. A 2D `patch_size` draws from the slices of a 3D volume."""

    patch_size: tuple[int, ...]
    spacing: tuple[float, ...]
    batch_size: int
    seed: int
    foreground_share: float
    mirror_axes: tuple[int, ...] = ()
    augmentation: Augmentation = "standard"
    covers_scan: bool = False  # whether patches also go where nothing is labelled
    pasting_share: float = 0.0  # of the batches

    def training_batch(self, volumes: Sequence[Volume], step: int, unlabelled: Sequence[Volume] = ()) -> Batch:
        """Augmented patches from the cases in shuffled rounds. Parts of `unlabelled` scans may be pasted over them."""
        patches = []
        undrawn = []
        for number in range(step * self.batch_size, (step + 1) * self.batch_size):
            round_number, place = divmod(number, len(volumes))
            order = np.random.default_rng([self.seed, 0, round_number]).permutation(len(volumes))
            volume = volumes[order[place]]
            if self.covers_scan:
                volume = replace(volume, labelled=None)
            generator = np.random.default_rng([self.seed, 1, number])
            patches.append(self._training_patch(volume, _is_due(number, self.foreground_share), generator))
            undrawn.append(volume.undrawn)
        batch = _stack(patches)._replace(undrawn=undrawn)
        if not unlabelled or not _is_due(step, self.pasting_share):
            return batch
        generator = np.random.default_rng([self.seed, 7, step])
        donors = [unlabelled[index] for index in generator.integers(len(unlabelled), size=self.batch_size)]
        donor_patches = [self._training_patch(donor, False, generator) for donor in donors]
        return _pasted(batch, _stack(donor_patches), generator)

    def validation_batches(self, volumes: Sequence[Volume], training: Sequence[Volume] = ()) -> Sequence[Batch]:
        """A fixed, plain sample, so that validating costs little however large the scans are.

        It holds every class, or a model that never predicts one would lose nothing. A class that is in none of the
        `volumes` is taken from the `training` ones.
        """
        generator = np.random.default_rng([self.seed, 2])
        places = []
        for index, volume in enumerate(volumes):
            to_cover = math.ceil(volume.classes.size / math.prod(self.patch_size))
            count = max(1, min(to_cover, _VALIDATION_PATCHES // len(volumes)))
            for number in range(count):
                on_foreground = number % 2 == 0
                corner = self._corner(volume, on_foreground, generator)
                places.append((index, *corner.tolist()))
        sampled: set[int] = set()
        for index, *start in places:
            sampled.update(self._classes_at(volumes[index], np.array(start)))
        extras = self._patches_of_other_classes(sampled, chain(volumes, training), generator)
        return _FixedBatches(self, volumes, np.array(places), extras)

    def cut(self, volume: Volume, corner: np.ndarray) -> _Patch:
        source, corner = self._slice_if_2d(volume, corner)
        return _crop(source, corner, self.patch_size)

    def _classes_at(self, volume: Volume, corner: np.ndarray) -> list[int]:
        window = tuple(map(slice, np.maximum(corner, 0), corner + self._size_in(volume)))
        return np.flatnonzero(np.bincount(volume.classes[window].ravel())).tolist()

    def _patches_of_other_classes(
        self, sampled: set[int], volumes: Iterable[Volume], generator: np.random.Generator
    ) -> list[tuple[_Patch, Sequence[int]]]:
        """A patch for each class that is not yet `sampled`, with what is undrawn in the first volume that holds it."""
        found = set(sampled)
        patches: list[tuple[_Patch, Sequence[int]]] = []
        for volume in volumes:
            for index, landmarks in volume.landmarks_by_class().items():
                if index in found:
                    continue
                corner = self._corner(replace(volume, landmarks=(landmarks,)), True, generator)
                image, classes = self.cut(volume, corner)
                # A training case must not lift the scores of the classes that validation has.
                is_sampled = torch.isin(classes, torch.tensor(sorted(sampled - {0}), dtype=classes.dtype))
                patches.append(((image, classes.masked_fill(is_sampled, IGNORED)), volume.undrawn))
                found.update(classes.unique().tolist())
        return patches

    def _training_patch(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> _Patch:
        if self.augmentation == "standard":
            image, classes = self._standard_patch(volume, on_foreground, generator)
        elif self.augmentation == "posterior-crf":
            image, classes = self._paper_patch(volume, generator)
        else:
            image, classes = self.cut(volume, self._corner(volume, False, generator))
        if not self.mirror_axes:
            return image, classes
        axes = [axis - classes.ndim for axis in self.mirror_axes if generator.random() < 0.5]
        return image.flip(axes), classes.flip(axes)

    def _standard_patch(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> _Patch:
        corner = self._corner(volume, on_foreground, generator)
        source, corner = self._slice_if_2d(volume, corner)
        pose = random_pose(self.spacing, generator)
        if pose is None:
            image, classes = _crop(source, corner, self.patch_size)
        else:
            image, classes = _warp(source, corner, self.patch_size, pose)
        inside = classes != OUTSIDE
        return random_intensity(image, generator) * inside, classes

    def _paper_patch(self, volume: Volume, generator: np.random.Generator) -> _Patch:
        """One of a grid of overlapping patches, or the centred one, then rotated, shifted and flipped sideways."""
        size = self._size_in(volume)
        slack = volume.classes.shape - size
        stride = np.maximum(np.rint(size * (1 - _PAPER_OVERLAP)).astype(int), 1)
        on_grid = stride * generator.integers(np.maximum(slack, 0) // stride, endpoint=True)
        corner = np.where(slack > 0, on_grid, slack // 2)
        source, corner = self._slice_if_2d(volume, corner)
        pose, shift = paper_pose(self.spacing, generator)
        # The paper's shifts would carry a smaller patch than its own off the image.
        longest_shift = (np.array(self.patch_size) - 1) // 2
        shift = shift.clip(-longest_shift, longest_shift)
        image, classes = _warp(source, corner + shift, self.patch_size, pose)
        if generator.random() < 0.5:
            return image.flip(-1), classes.flip(-1)
        return image, classes

    def _corner(self, volume: Volume, on_foreground: bool, generator: np.random.Generator) -> np.ndarray:
        """Where to cut. A patch stays inside a larger image, and holds all of a smaller one."""
        size = self._size_in(volume)
        slack = volume.classes.shape - size
        lowest = np.minimum(slack, 0)
        highest = np.maximum(slack, 0)
        if on_foreground and volume.landmarks:
            class_landmarks = volume.landmarks[generator.integers(len(volume.landmarks))]
            landmark = generator.choice(class_landmarks)
        elif volume.labelled is not None:
            # With a few labelled slices or scribbles, a patch placed at random would teach nothing.
            landmark = generator.choice(volume.labelled)
        else:
            return generator.integers(lowest, highest, endpoint=True)
        # Off centre, or the network would learn that foreground lies in the middle of a patch.
        offset = generator.integers(size // 8, size - size // 8)
        position = np.unravel_index(landmark, volume.classes.shape)
        return np.clip(position - offset, lowest, highest)

    def _size_in(self, volume: Volume) -> np.ndarray:
        """The patch's size along each of the volume's axes."""
        if volume.classes.ndim > len(self.patch_size):
            return np.array((1, *self.patch_size))
        return np.array(self.patch_size)

    def _slice_if_2d(self, volume: Volume, corner: np.ndarray) -> tuple[Volume, np.ndarray]:
        """For a 2D patch of a volume, the slice at the corner and the corner within it."""
        if len(corner) == len(self.patch_size):
            return volume, corner
        return Volume(volume.image[:, corner[0]], volume.classes[corner[0]]), corner[1:]


class _FixedBatches(Sequence[Batch]):
    """Batches that are cut when they are asked for, since a data set may have thousands of validation cases."""

    def __init__(
        self,
        sampler: PatchSampler,
        volumes: Sequence[Volume],
        places: np.ndarray,
        extras: Sequence[tuple[_Patch, Sequence[int]]],
    ) -> None:
        self._sampler = sampler
        self._volumes = volumes
        self._places = places  # rows of a volume's index and a corner
        self._extras = extras  # which follow the places
        self._starts = range(0, len(places) + len(extras), sampler.batch_size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        start = self._starts[index]
        stop = start + self._sampler.batch_size
        patches: list[tuple[_Patch, Sequence[int]]] = []
        for place in self._places[start:stop]:
            volume = self._volumes[place[0]]
            patches.append((self._sampler.cut(volume, place[1:]), volume.undrawn))
        count = len(self._places)
        patches += self._extras[max(start - count, 0) : max(stop - count, 0)]
        return _stack([patch for patch, _ in patches])._replace(undrawn=[undrawn for _, undrawn in patches])


def _is_due(number: int, share: float) -> bool:
    """True for this share of the numbers, evenly spread, so that no run of batches lacks either kind."""
    return math.ceil((number + 1) * share) > math.ceil(number * share)


def _pasted(batch: Batch, donors: Batch, generator: np.random.Generator) -> Batch:
    """Replace a random box of each patch, or all but such a box, by the same part of its donor."""
    is_pasted = torch.zeros(batch.classes.shape, dtype=torch.bool)
    for region in is_pasted:
        box = []
        for size in region.shape:
            side = size
            if size >= _SHORTEST_CUT_SIDE:
                side = int(size * generator.uniform(*_PASTED_SIDES))
            start = generator.integers(size - side + 1)
            box.append(slice(start, start + side))
        region[*box] = True
        if generator.random() < 0.5:
            region.logical_not_()
    is_pasted &= donors.classes != OUTSIDE
    images = torch.where(is_pasted[:, None], donors.images, batch.images)
    return Batch(images, batch.classes.masked_fill(is_pasted, PASTED), donors.images, batch.undrawn)


def _crop(volume: Volume, corner: np.ndarray, size: Sequence[int]) -> _Patch:
    start = np.maximum(corner, 0)
    stop = np.maximum(np.minimum(corner + size, volume.classes.shape), start)
    source = tuple(map(slice, start, stop))
    target = tuple(map(slice, start - corner, stop - corner))
    image = np.zeros((len(volume.image), *size), np.float32)
    image[:, *target] = volume.image[:, *source]
    classes = np.full(size, OUTSIDE, np.int16)
    classes[target] = volume.classes[source]
    return torch.from_numpy(image), torch.from_numpy(classes)


def _warp(volume: Volume, corner: np.ndarray, size: Sequence[int], pose: np.ndarray) -> _Patch:
    """The patch turned about its centre. Only its surroundings are read, however large the image."""
    margin = np.ceil(np.maximum(np.abs(pose) @ size - size, 0) / 2).astype(int) + 1
    around = size + 2 * margin
    image, classes = _crop(volume, corner - margin, around.tolist())
    # The grid spans −1…1 on both sides, and lists its axes fastest first.
    scaled_pose = (pose * size / around[:, None])[::-1, ::-1]
    matrix = np.column_stack([scaled_pose, np.zeros(len(size))])
    grid = torch.nn.functional.affine_grid(torch.tensor(matrix[None]).float(), [1, 1, *size], align_corners=False)
    image = torch.nn.functional.grid_sample(image[None], grid, align_corners=False)
    classes = torch.nn.functional.grid_sample(classes[None, None].float(), grid, "nearest", align_corners=False)
    return image[0], classes[0, 0].short()


def _stack(patches: Sequence[_Patch]) -> Batch:
    images, classes = zip(*patches, strict=True)
    return Batch(torch.stack(images), torch.stack(classes).long())
