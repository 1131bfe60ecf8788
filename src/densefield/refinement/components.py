"""Measure what a label map is made of: specks, thin structures or thick ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from densefield.images.lazy import Window, whole
from densefield.images.windows import tile_counts

THICK_RADIUS = 8.0

# A speck is a connected component of one label, no larger than a cube of this side.
_SPECK_SIDE = 3
_VOXELS_IN_BLOCK = 4096
# The share of neighbours with different labels from which, in 3D, specks touch at their corners and join up.
_CROWDED = 0.2


@dataclass(frozen=True)
class ComponentStatistics:
    """The properties of a label map that decide the defaults.

    Attributes:
        speck_density: How many other specks there are for each voxel, in the block around a typical one. So empty
            space elsewhere does not count. It is None if there is no speck at all.
        radius: That of the thinnest foreground label or of the smallest component of one, in voxels.
        is_crowded: Whether the map is so full of specks that they join up.
    """

    speck_density: float | None
    radius: float
    is_crowded: bool


@dataclass(frozen=True)
class Extent:
    """The size of one label. Those of an image's parts add up to the whole image's.

    Attributes:
        faces: How many faces its voxels show to other labels, or to the image's edge.
        smallest: The voxels of its smallest component.
    """

    voxels: int = 0
    faces: int = 0
    smallest: float = math.inf

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(self.voxels + other.voxels, self.faces + other.faces, min(self.smallest, other.smallest))

    def radius(self, axes: int) -> float:
        by_surface = axes * self.voxels / max(self.faces, 1)
        of_smallest = self.smallest ** (1 / axes) / 2
        return min(by_surface, of_smallest)


class _Components(NamedTuple):
    """The connected components of one class."""

    class_number: int
    box: Window  # the class's bounding box
    mask: np.ndarray  # where the class is, within the box
    numbers: np.ndarray  # the component of each voxel of the mask
    sizes: np.ndarray  # of each component


def component_statistics(classes: np.ndarray, share: float = 1.0) -> ComponentStatistics:
    """Measure a map of class numbers, of which 0 is the background.

    The map may be only that `share` of its image which is not empty.
    """
    axes = _count_long_axes(classes)
    differing_shares = [
        share * np.count_nonzero(np.diff(classes, axis=axis)) / classes.size for axis in range(classes.ndim)
    ]
    # An axis of length 1 has no neighbours, so this is the least share along the others.
    is_crowded = bool(sorted(differing_shares)[-axes] > _CROWDED)

    speck_positions = []
    radii = []
    # Unless the map is crowded, corners must count as joined, or every oblique sheet and line would fall into specks.
    for components in _components_by_class(classes, through_corners=not is_crowded):
        speck_positions.append(_speck_positions(components, axes))
        if components.class_number != 0:
            faces = _exposed_faces(components.mask, components.mask, classes.shape)
            extent = Extent(len(components.numbers), faces, float(components.sizes.min()))
            radii.append(extent.radius(axes))
    density = _density(np.concatenate(speck_positions), classes.shape, axes)
    return ComponentStatistics(density, min(radii, default=0.0), is_crowded)


def speck_mask(classes: np.ndarray, *, through_corners: bool) -> np.ndarray:
    """Which voxels lie in specks."""
    largest_speck = _SPECK_SIDE ** _count_long_axes(classes)
    in_speck = np.zeros(classes.shape, bool)
    for components in _components_by_class(classes, through_corners=through_corners):
        is_speck = components.sizes <= largest_speck
        in_speck[components.box][components.mask] = is_speck[components.numbers]
    return in_speck


def extents(classes: np.ndarray, core: Window) -> dict[int, Extent]:
    """The extent of each foreground class in the `core` of a tile, whose halo is at least twice `THICK_RADIUS`.

    A component that the tile's edge cuts counts with the voxels that are seen of it, unless those make it thick.
    """
    in_core = np.zeros(classes.shape, bool)
    in_core[core] = True
    on_cut = np.zeros(classes.shape, bool)
    for axis, side in enumerate(core):
        if side.start > 0:
            on_cut.swapaxes(0, axis)[0] = True
        if side.stop < classes.shape[axis]:
            on_cut.swapaxes(0, axis)[-1] = True
    thick_size = (2 * THICK_RADIUS) ** _count_long_axes(classes)

    extent_of_class = {}
    for components in _components_by_class(classes, through_corners=True):
        core_mask = components.mask & in_core[components.box]
        if components.class_number == 0 or not core_mask.any():
            continue
        is_thick_and_cut = _touches(components, on_cut) & (components.sizes >= thick_size)
        sizes = components.sizes[_touches(components, in_core) & ~is_thick_and_cut]
        smallest = math.inf
        if len(sizes):
            smallest = float(sizes.min())
        faces = _exposed_faces(core_mask, components.mask, classes.shape)
        extent_of_class[components.class_number] = Extent(int(core_mask.sum()), faces, smallest)
    return extent_of_class


def _count_long_axes(classes: np.ndarray) -> int:
    """How many axes are longer than one voxel, but at least one."""
    return max(sum(size > 1 for size in classes.shape), 1)


def _components_by_class(classes: np.ndarray, *, through_corners: bool) -> Iterator[_Components]:
    connectivity = classes.ndim if through_corners else 1
    structure = ndimage.generate_binary_structure(classes.ndim, connectivity)
    boxes = [whole(classes.shape), *ndimage.find_objects(classes)]  # which finds no box for the background
    for class_number, box in enumerate(boxes):
        if box is None:
            continue
        mask = classes[box] == class_number
        numbers = ndimage.label(mask, structure)[0][mask] - 1
        yield _Components(class_number, box, mask, numbers, np.bincount(numbers))


def _touches(components: _Components, region: np.ndarray) -> np.ndarray:
    """Whether each component has a voxel in `region`, a mask of the whole map."""
    return np.bincount(components.numbers, region[components.box][components.mask]) > 0


def _speck_positions(components: _Components, axes: int) -> np.ndarray:
    """The coordinates of one voxel of each speck, (specks, ndim)."""
    any_voxel = np.empty(len(components.sizes), np.intp)
    any_voxel[components.numbers] = np.flatnonzero(components.mask)
    is_speck = components.sizes <= _SPECK_SIDE**axes
    within_box = np.unravel_index(any_voxel[is_speck], components.mask.shape)
    return np.transpose(within_box) + [side.start for side in components.box]


def _exposed_faces(voxels: np.ndarray, mask: np.ndarray, shape: Sequence[int]) -> int:
    """How many faces of `voxels` have no neighbour in `mask`, along the long axes of an image of this shape."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    faces = 2 * len(axes) * np.count_nonzero(voxels)
    for axis in axes:
        centres = voxels.swapaxes(0, axis)
        neighbours = mask.swapaxes(0, axis)
        faces -= np.count_nonzero(centres[1:] & neighbours[:-1])
        faces -= np.count_nonzero(centres[:-1] & neighbours[1:])
    return int(faces)


def _density(positions: np.ndarray, shape: tuple[int, ...], axes: int) -> float | None:
    """The mean number of other specks in a speck's block, for each voxel of a block."""
    if len(positions) == 0:
        return None
    side = round(_VOXELS_IN_BLOCK ** (1 / axes))
    blocks = np.ravel_multi_index(tuple((positions // side).T), tile_counts(shape, [side] * len(shape)))
    counts = np.bincount(blocks)
    voxels_in_block = math.prod(min(size, side) for size in shape)
    return float(counts @ (counts - 1) / len(positions) / voxels_in_block)
