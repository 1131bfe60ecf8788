"""Permute and flip axes by what the headers say. Nothing here interpolates."""

import math
from dataclasses import replace

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from densefield.images import extents
from densefield.images.grids import both_grids, check_same_indices, same_grid
from densefield.images.guards import MAX_VOXELS
from densefield.images.image import Image, UnorientedHeader

# Beyond this ratio of voxel sizes, interpolating between slices invents more than it teaches.
THICK_SLICE_RATIO = 2.0


def canonical(image: Image) -> Image:
    """Turn the axes to run, as nearly as they can, towards superior, anterior and right, in that order.

    A 2D image keeps the two of those directions that lie nearest to its plane.
    """
    orientation = io_orientation(image.affine)
    world_axes = orientation[:, 0]
    orientation[:, 0] = np.argsort(np.argsort(-world_axes))
    return _reorient(image, orientation)


def for_model(image: Image, *, slices: bool = False) -> Image:
    """The canonical image, with only a spacing that can be compared with other files'.

    With `slices`, a scan of thick slices is turned so that they lie along its first axis.
    """
    if isinstance(image.header, UnorientedHeader):
        # Scans with no unit are in millimetres in practice. TIFFs with none could be in anything.
        return image if image.unit else replace(image, spacing=None)
    upright = canonical(image)
    if not (slices and upright.spacing and len(upright.spacing) == 3):
        return upright
    thickest = int(np.argmax(upright.spacing))
    if upright.spacing[thickest] <= THICK_SLICE_RATIO * np.median(upright.spacing):
        return upright
    order = [thickest, *(axis for axis in range(3) if axis != thickest)]
    return _reorient(upright, np.column_stack([np.argsort(order), np.ones(3, int)]))


def align(image: Image, like: Image) -> Image:
    """Put the voxels of `image` on the grid of `like`, whose geometry and header the result carries.

    Raises ValueError unless both cover the same voxels, to within a tenth of one. A TIFF or photo has no
    place in the world, so it is matched index by index and never turned. A Slicer segmentation may cover
    only some of the voxels, and is padded with zeros.
    """
    if extents.is_blank(image):
        blank = np.zeros((len(image.data), *like.data.shape[1:]), image.data.dtype)
        return replace(image, data=blank, spacing=like.spacing, affine=like.affine).on_grid_of(like)
    if isinstance(image.header, UnorientedHeader) or isinstance(like.header, UnorientedHeader):
        check_same_indices(image, like)
        return image.on_grid_of(like)
    turned = _turned_like(image, like)
    if turned is not None and extents.may_be_cropped(image):
        start, _ = extents.box_of(turned, within=like)
        padded = extents.reframed(turned, -start, like.data.shape[1:] - start)
        if same_grid(padded, like) and (lost := np.count_nonzero(turned.data) - np.count_nonzero(padded.data)):
            raise ValueError(f"{both_grids(image, like)} {lost:,} segmented voxels lie outside the expected grid.")
        turned = padded
    if turned is None or not same_grid(turned, like):
        raise ValueError(both_grids(image, like))
    return turned.on_grid_of(like)


def align_both(image: Image, like: Image) -> tuple[Image, Image]:
    """Both on one grid, in the order given. It is that of `like`, unless Slicer may have cropped `like`."""
    if not extents.may_be_cropped(like) or extents.is_blank(image):
        return align(image, like), like
    if not extents.may_be_cropped(image) or extents.is_blank(like):
        return image, align(like, image)
    # Two single slices need not be the same slice.
    if like.data.ndim == image.data.ndim == 3 and not _is_in_plane(image, like):
        image, like = extents.as_volume(image), extents.as_volume(like)
    like = extents.as_volume(like) if like.data.ndim < image.data.ndim else like
    start, stop = extents.box_of(image, within=like)
    start, stop = np.minimum(start, 0), np.maximum(stop, like.data.shape[1:])
    if math.prod((stop - start).tolist()) > MAX_VOXELS:
        raise ValueError(both_grids(image, like))
    like = extents.reframed(like, start, stop)
    return align(image, like), like


def _is_in_plane(image: Image, like: Image) -> bool:
    start, stop = extents.box_of(image, within=extents.as_volume(like))
    return bool(start[0] == 0 and stop[0] == 1)


def _turned_like(image: Image, like: Image) -> Image | None:
    if extents.may_be_cropped(image) and image.data.ndim < like.data.ndim:
        image = extents.as_volume(image)
    if image.data.ndim != like.data.ndim:
        return None
    # Relative to `like`, not through canonical(): at 45° rounding could tip the two different ways.
    orientation = io_orientation(np.linalg.pinv(_at_origin(like.affine)) @ _at_origin(image.affine))
    return _reorient(image, orientation) if np.isfinite(orientation).all() else None


def _reorient(image: Image, orientation: np.ndarray) -> Image:
    """Apply a nibabel orientation: for each axis of S, its new position and its direction."""
    channels_stay_first = np.vstack([[0, 1], orientation + np.array([1, 0])])
    data = apply_orientation(image.data, channels_stay_first)
    order = np.argsort(orientation[:, 0])
    return replace(
        image,
        # Torch refuses negative strides, which a flipped axis of length 1 keeps through ascontiguousarray.
        data=data.copy() if min(data.strides) < 0 else np.ascontiguousarray(data),
        spacing=None if image.spacing is None else tuple(image.spacing[axis] for axis in order),
        affine=image.affine @ inv_ornt_aff(orientation, image.data.shape[1:]),
    )


def _at_origin(affine: np.ndarray) -> np.ndarray:
    moved = affine.astype(np.float64)
    moved[:3, -1] = 0
    return moved
