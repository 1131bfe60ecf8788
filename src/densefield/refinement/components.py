"""What a label map is made of: specks, thin structures or thick ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from densefield.images.lazy import Window

# A speck is a connected piece of one label, no larger than a cube of this side.
_SPECK_SIDE = 3
_VOXELS_IN_BLOCK = 4096
# The share of neighbours with different labels from which, in 3D, specks touch at their corners and join up.
_CROWDED = 0.2
THICK_RADIUS = 8.0


@dataclass(frozen=True)
class ComponentStatistics:
    """What decides the defaults.

    Attributes:
        specks: How many other specks there are for each voxel, in the block around a typical one. So empty
            space elsewhere does not count. It is None if there is no speck at all.
        radius: In voxels, of the thinnest foreground label or the smallest piece of one.
        is_crowded: Whether it is so full of specks that they join up.
    """

    specks: float | None
    radius: float
    is_crowded: bool


@dataclass(frozen=True)
class Extent:
    """One label's voxels, the faces that they show to others, and the voxels of its smallest piece. Parts add up."""

    voxels: int = 0
    faces: int = 0
    smallest: float = math.inf

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(self.voxels + other.voxels, self.faces + other.faces, min(self.smallest, other.smallest))

    def radius(self, axes: int) -> float:
        return min(axes * self.voxels / max(self.faces, 1), self.smallest ** (1 / axes) / 2)


def survey(labels: np.ndarray, share: float = 1.0) -> ComponentStatistics:
    """`labels` are class numbers, of which 0 is the background. Beyond this `share`, their image is empty."""
    axes = _long_axes(labels)
    differing = [share * np.count_nonzero(np.diff(labels, axis=axis)) / labels.size for axis in range(labels.ndim)]
    # Otherwise corners must count as joined, or every oblique sheet and line would fall into specks.
    is_crowded = bool(sorted(differing)[-axes] > _CROWDED)
    corners, radii = [], []
    for index, box, inside, pieces, sizes in _pieces(labels, through_corners=not is_crowded):
        anywhere = np.empty(len(sizes), np.intp)
        anywhere[pieces] = np.flatnonzero(inside)
        places = np.unravel_index(anywhere[sizes <= _SPECK_SIDE**axes], inside.shape)
        corners.append(np.transpose(places) + [side.start for side in box])
        if index:
            faces = _exposed_faces(inside, inside, labels.shape)
            radii.append(Extent(len(pieces), faces, float(sizes.min())).radius(axes))
    return ComponentStatistics(
        _density(np.concatenate(corners), labels.shape, axes), min(radii, default=0.0), is_crowded
    )


def extents(labels: np.ndarray, core: Window) -> dict[int, Extent]:
    """Of each foreground label in the `core` of a tile, whose halo is at least twice `THICK_RADIUS`.

    A piece that the tile's edge cuts counts with the voxels that are seen of it, unless those already make it thick.
    """
    in_core, on_cut = np.zeros((2, *labels.shape), bool)
    in_core[core] = True
    for axis, side in enumerate(core):
        on_cut.swapaxes(0, axis)[0] |= side.start > 0
        on_cut.swapaxes(0, axis)[-1] |= side.stop < labels.shape[axis]
    found = {}
    for index, box, inside, pieces, sizes in _pieces(labels, through_corners=True):
        own = inside & in_core[box]
        if index and own.any():
            is_met, is_cut = (np.bincount(pieces, where[box][inside]) > 0 for where in (in_core, on_cut))
            counted = sizes[is_met & ~(is_cut & (sizes >= (2 * THICK_RADIUS) ** _long_axes(labels)))]
            faces = _exposed_faces(own, inside, labels.shape)
            found[index] = Extent(int(own.sum()), faces, float(counted.min()) if len(counted) else math.inf)
    return found


def _exposed_faces(voxels: np.ndarray, inside: np.ndarray, shape: Sequence[int]) -> int:
    """The faces of `voxels` that have no neighbour in `inside`, along the long axes of an image of this shape."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    faces = 2 * len(axes) * np.count_nonzero(voxels)
    for axis in axes:
        own, others = voxels.swapaxes(0, axis), inside.swapaxes(0, axis)
        faces -= np.count_nonzero(own[1:] & others[:-1]) + np.count_nonzero(own[:-1] & others[1:])
    return int(faces)


def in_specks(labels: np.ndarray, *, through_corners: bool) -> np.ndarray:
    found = np.zeros(labels.shape, bool)
    for _, box, inside, pieces, sizes in _pieces(labels, through_corners=through_corners):
        found[box][inside] = (sizes <= _SPECK_SIDE ** _long_axes(labels))[pieces]
    return found


def _long_axes(labels: np.ndarray) -> int:
    return max(sum(size > 1 for size in labels.shape), 1)


def _pieces(
    labels: np.ndarray, *, through_corners: bool
) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray, np.ndarray, np.ndarray]]:
    """For each label: its box, its mask there, the piece of each of its voxels, and the size of each piece."""
    structure = ndimage.generate_binary_structure(labels.ndim, labels.ndim if through_corners else 1)
    for index, box in enumerate([tuple(slice(0, size) for size in labels.shape), *ndimage.find_objects(labels)]):
        if box is not None:
            inside = labels[box] == index
            pieces = ndimage.label(inside, structure)[0][inside] - 1
            yield index, box, inside, pieces, np.bincount(pieces)


def _density(places: np.ndarray, shape: tuple[int, ...], axes: int) -> float | None:
    if not len(places):
        return None
    side = round(_VOXELS_IN_BLOCK ** (1 / axes))
    counts = np.bincount(np.ravel_multi_index(tuple((places // side).T), [-(-size // side) for size in shape]))
    return float(counts @ (counts - 1) / len(places) / math.prod(min(size, side) for size in shape))
