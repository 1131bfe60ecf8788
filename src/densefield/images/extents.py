"""Slicer crops a segmentation to its segments. These functions give it back the empty voxels around them."""

from dataclasses import replace

import numpy as np

from densefield.images.grids import corners
from densefield.images.image import Image
from densefield.images.stated_grid import StatedGrid


def may_be_cropped(image: Image) -> bool:
    return isinstance(image.header, StatedGrid) and image.header.is_segmentation


def is_blank(image: Image) -> bool:
    """Slicer saves an empty segmentation as one voxel, whose geometry means nothing."""
    return may_be_cropped(image) and image.data[0].size == 1 and not image.data.any()


def as_volume(segmentation: Image) -> Image:
    """Segments that lie in one slice of a volume are read as 2D."""
    step = segmentation.header.slice_step if isinstance(segmentation.header, StatedGrid) else None
    if step is None or segmentation.data.ndim == 4:
        return segmentation
    return replace(
        segmentation,
        data=segmentation.data[:, None],
        spacing=segmentation.spacing and (float(np.linalg.norm(step)), *segmentation.spacing),
        affine=np.column_stack([[*step, 0], segmentation.affine]),
    )


def box_of(image: Image, within: Image) -> tuple[np.ndarray, np.ndarray]:
    """Where `image` starts and stops, in indices of `within`."""
    indices = np.linalg.pinv(within.affine[:3, :-1]) @ (image.affine @ corners(image) - within.affine[:, -1:])[:3]
    return np.rint(indices.min(axis=1)).astype(int), np.rint(indices.max(axis=1)).astype(int) + 1


def reframed(image: Image, start: np.ndarray, stop: np.ndarray) -> Image:
    """The voxels from `start` to `stop`, with zeros where `image` has none."""
    data = np.zeros((len(image.data), *(stop - start)), image.data.dtype)
    low, high = np.maximum(start, 0), np.minimum(stop, image.data.shape[1:])
    if (low < high).all():
        data[:, *map(slice, low - start, high - start)] = image.data[:, *map(slice, low, high)]
    return replace(image, data=data, affine=np.column_stack([image.affine[:, :-1], image.affine @ [*start, 1]]))
