"""3D Slicer crops a segmentation to its segments. These functions give it back the empty voxels around them."""

from dataclasses import replace
from itertools import product

import numpy as np

from densefield.images.image import Image
from densefield.images.stated_grid import StatedGrid, normal


def may_be_cropped(image: Image) -> bool:
    """Tell whether `image` is a Slicer or DICOM segmentation, which may cover only a part of its scan."""
    return isinstance(image.header, StatedGrid) and image.header.is_segmentation


def is_blank(image: Image) -> bool:
    """Tell whether `image` is an empty segmentation, which Slicer saves as one voxel with a meaningless geometry."""
    return may_be_cropped(image) and image.data[0].size == 1 and not image.data.any()


def as_volume(segmentation: Image, within: Image | None = None) -> Image:
    """Restore the third axis of a segmentation that lies in one slice of a volume, and so was read as 2D.

    One slice cannot show the step to the next, so that of the volume `within` counts, if it is given.
    """
    header = segmentation.header
    if segmentation.data.ndim == 4 or not isinstance(header, StatedGrid) or header.slice_step is None:
        return segmentation
    step = np.array(header.slice_step)
    if within is not None:
        steps = within.affine[:3, :-1].T
        step = steps[np.abs(steps @ normal(segmentation.affine)).argmax()]
    spacing = segmentation.spacing
    if spacing is not None:
        spacing = (float(np.linalg.norm(step)), *spacing)
    affine = np.column_stack([[*step, 0], segmentation.affine])
    return replace(segmentation, data=segmentation.data[:, None], spacing=spacing, affine=affine)


def corner_indices(image: Image) -> np.ndarray:
    """Return a column for each corner voxel, with its homogeneous index."""
    ends = [(0, size - 1) for size in image.data.shape[1:]]
    return np.array(list(product(*ends, [1]))).T


def bounding_box(image: Image, within: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return where `image` starts and stops, in indices of `within`."""
    corners_from_origin = image.affine @ corner_indices(image) - within.affine[:, -1:]
    indices = np.linalg.pinv(within.affine[:3, :-1]) @ corners_from_origin[:3]
    start = np.rint(indices.min(axis=1)).astype(int)
    stop = np.rint(indices.max(axis=1)).astype(int) + 1
    return start, stop


def crop_or_pad(image: Image, start: np.ndarray, stop: np.ndarray) -> Image:
    """Return the voxels from `start` to `stop`, with zeros where `image` has none."""
    data = np.zeros((len(image.data), *(stop - start)), image.data.dtype)
    low = np.maximum(start, 0)
    high = np.minimum(stop, image.data.shape[1:])
    if (low < high).all():
        source = tuple(map(slice, low, high))
        target = tuple(map(slice, low - start, high - start))
        data[:, *target] = image.data[:, *source]
    origin = image.affine @ [*start, 1]
    return replace(image, data=data, affine=np.column_stack([image.affine[:, :-1], origin]))
