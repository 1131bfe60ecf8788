"""Turn an image to a standard orientation or onto another image's grid, and say so if the two grids differ.

Axes are only permuted and flipped, by what the headers say. Nothing here interpolates.
"""

import math
from dataclasses import replace

import numpy as np
from nibabel.orientations import aff2axcodes, apply_orientation, inv_ornt_aff, io_orientation

from densefield.images.extents import as_volume, bounding_box, corner_indices, crop_or_pad, is_blank, may_be_cropped
from densefield.images.formats.nifti import lost_its_voxel_size
from densefield.images.guards import MAX_VOXELS
from densefield.images.image import Image, UnorientedHeader, unoriented_header
from densefield.images.stated_grid import DicomSeries, DicomSlice, EmbeddedGrid
from densefield.images.turned_masks import check_not_turned
from densefield.images.units import are_proportional

# Beyond this ratio of voxel sizes, interpolating between slices invents more than it teaches.
THICK_SLICE_RATIO = 2.0
# Above what single-precision headers lose, and well below the half-voxel shift of a careless resampling.
_TOLERANCE_IN_VOXELS = 0.1


def canonical(image: Image) -> Image:
    """Turn the axes to run, as nearly as they can, towards superior, anterior and right, in that order.

    A 2D image keeps the two of those directions that lie nearest to its plane.
    """
    orientation = io_orientation(image.affine)
    world_axes = orientation[:, 0]
    orientation[:, 0] = np.argsort(np.argsort(-world_axes))
    return _reorient(image, orientation)


def for_model(image: Image, *, slices: bool = False) -> Image:
    """Return the image as a model sees it: canonical, and without a spacing whose unit is in doubt.

    With `slices`, a scan of thick slices is turned so that they lie along its first axis.
    """
    if isinstance(image.header, UnorientedHeader):
        # Scans with no unit are in millimetres in practice. TIFFs with none could be in anything.
        if not image.unit:
            return replace(image, spacing=None)
        return image
    image = canonical(image)
    if not slices or image.spacing is None or len(image.spacing) != 3:
        return image
    thickest = int(np.argmax(image.spacing))
    if image.spacing[thickest] <= THICK_SLICE_RATIO * np.median(image.spacing):
        return image
    order = [thickest] + [axis for axis in range(3) if axis != thickest]
    return _reorient(image, np.column_stack([np.argsort(order), np.ones(3, int)]))


def align(image: Image, like: Image) -> Image:
    """Put the voxels of `image` on the grid of `like`, whose geometry and header the result carries.

    Raises ValueError unless both cover the same voxels, to within a tenth of one. A TIFF or photo has no
    place in the world, so it is matched index by index and never turned. A Slicer segmentation may cover
    only some of the voxels, and is padded with zeros.
    """
    if is_blank(image):
        zeros = np.zeros((len(image.data), *like.data.shape[1:]), image.data.dtype)
        return replace(image, data=zeros, spacing=like.spacing, unit=like.unit, affine=like.affine, header=like.header)
    if isinstance(image.header, UnorientedHeader) or isinstance(like.header, UnorientedHeader):
        _check_same_indices(image, like)
        return image.on_grid_of(like)
    if lost_its_voxel_size(image, like) or lost_its_voxel_size(like, image):
        return image.on_grid_of(like)

    aligned = reorient_like(image, like)
    if aligned is None:
        raise ValueError(_grids_differ(image, like))
    lost_voxels = 0
    if may_be_cropped(image):
        start, _ = bounding_box(aligned, within=like)
        padded = crop_or_pad(aligned, -start, like.data.shape[1:] - start)
        lost_voxels = int(np.count_nonzero(aligned.data) - np.count_nonzero(padded.data))
        aligned = padded
    if not _is_same_grid(aligned, like):
        raise ValueError(_grids_differ(image, like))
    if lost_voxels:
        raise ValueError(
            f"{_grids_differ(image, like)} {lost_voxels:,} segmented voxels lie outside the expected grid."
        )
    return aligned.on_grid_of(like)


def align_both(image: Image, like: Image) -> tuple[Image, Image]:
    """Return two label maps on one grid. It is that of `like`, unless `like` may be cropped or has lost its size."""
    if lost_its_voxel_size(like, image):
        return image, like.on_grid_of(image)
    if not may_be_cropped(like) or is_blank(image):
        aligned = align(image, like)
        check_not_turned(image, like)
        return aligned, like
    if not may_be_cropped(image) or is_blank(like):
        return image, align(like, image)

    # Both may be cropped, so `like` is padded to the box that holds the two.
    if like.data.ndim == image.data.ndim == 3 and not _is_in_same_slice(image, like):
        image = as_volume(image)
        like = as_volume(like)
    if like.data.ndim < image.data.ndim:
        like = as_volume(like)
    start, stop = bounding_box(image, within=like)
    start = np.minimum(start, 0)
    stop = np.maximum(stop, like.data.shape[1:])
    if math.prod((stop - start).tolist()) > MAX_VOXELS:
        raise ValueError(_grids_differ(image, like))
    like = crop_or_pad(like, start, stop)
    return align(image, like), like


def _is_in_same_slice(image: Image, like: Image) -> bool:
    start, stop = bounding_box(image, within=as_volume(like))
    return bool(start[0] == 0 and stop[0] == 1)


def reorient_like(image: Image, like: Image) -> Image | None:
    """Permute and flip the axes of `image` to run as those of `like` do. Return None if they cannot."""
    if may_be_cropped(image) and image.data.ndim < like.data.ndim:
        image = as_volume(image, within=like)
    if image.data.ndim != like.data.ndim:
        return None
    # Relative to `like`, not through canonical(): at 45° rounding could tip the two different ways.
    relative_affine = np.linalg.pinv(_without_translation(like.affine)) @ _without_translation(image.affine)
    orientation = io_orientation(relative_affine)
    if not np.isfinite(orientation).all():
        return None
    return _reorient(image, orientation)


def _reorient(image: Image, orientation: np.ndarray) -> Image:
    """Apply a nibabel orientation, which holds the new position and the direction of each spatial axis."""
    orientation_with_channels = np.vstack([[0, 1], orientation + np.array([1, 0])])
    data = apply_orientation(image.data, orientation_with_channels)
    # Torch refuses negative strides, which a flipped axis of length 1 keeps through ascontiguousarray.
    if min(data.strides) < 0:
        data = data.copy()
    spacing = image.spacing
    if spacing is not None:
        spacing = tuple(spacing[axis] for axis in np.argsort(orientation[:, 0]))
    affine = image.affine @ inv_ornt_aff(orientation, image.data.shape[1:])
    return replace(image, data=np.ascontiguousarray(data), spacing=spacing, affine=affine)


def _without_translation(affine: np.ndarray) -> np.ndarray:
    linear = affine.astype(np.float64)
    linear[:3, -1] = 0
    return linear


def _is_same_grid(image: Image, like: Image) -> bool:
    """Tell whether the two have one shape, and their corner voxels lie in the same places."""
    if image.data.shape[1:] != like.data.shape[1:]:
        return False
    shift = ((image.affine - like.affine) @ corner_indices(like))[:3]
    steps = like.affine[:3, :-1]
    along_axes = np.linalg.pinv(steps) @ shift
    out_of_plane = (shift - steps @ along_axes) / np.linalg.norm(steps, axis=0).max()
    return bool(max(np.abs(along_axes).max(), np.abs(out_of_plane).max()) <= _TOLERANCE_IN_VOXELS)


def _check_same_indices(image: Image, like: Image) -> None:
    """Check that two images, of which at least one is unoriented, can be matched index by index."""
    message = _grids_differ(image, like)
    shape = like.data.shape[1:]
    if image.data.shape[1:] != shape:
        was_turned = unoriented_header(image).turned or unoriented_header(like).turned
        if was_turned and image.data.shape[1:] == shape[::-1]:
            message += " A photo is turned upright by its EXIF orientation, and its mask must be upright too."
        raise ValueError(message)
    doubt = _doubt_about_indices(image) or _doubt_about_indices(like)
    if doubt:
        raise ValueError(f"{message} {doubt}")
    if image.spacing is None or like.spacing is None:
        return
    only_one_has_a_unit = unoriented_header(image).is_unit_assumed != unoriented_header(like).is_unit_assumed
    if only_one_has_a_unit and are_proportional(image.spacing, like.spacing):
        return
    drift = np.abs(np.divide(image.spacing, like.spacing) - 1) * np.subtract(shape, 1)
    if drift.max() > _TOLERANCE_IN_VOXELS:
        raise ValueError(message)


def _doubt_about_indices(image: Image) -> str | None:
    """Say why an unoriented file might not store its voxels in the same order as `image`, if it might not."""
    axes = image.data.ndim - 1
    if isinstance(image.header, DicomSlice | EmbeddedGrid) or (image.header is None and axes == 2):
        return None
    if image.header is None or isinstance(image.header, DicomSeries):
        return (
            "A stack that states no directions cannot be matched with a DICOM series: its slices may run either "
            "way. Save it as NIfTI or NRRD, with the geometry of the series."
        )
    # ITK gives LPS to whatever it converts from a TIFF or photo, and nibabel's users give RAS.
    if _axis_codes(image) in ("RAS"[:axes], "LPS"[:axes]):
        return None
    return (
        "A TIFF, photo or array states no directions, so it can be matched only with axes RAS or LPS: "
        "any others might need a flip. Save both files in one format."
    )


def _axis_codes(image: Image) -> str:
    """Return the direction of each axis, x first, such as "RAS"."""
    return "".join(code or "?" for code in reversed(aff2axcodes(image.affine)))


def _grids_differ(image: Image, like: Image) -> str:
    return f"the grids differ: found {_describe_grid(image)}; expected {_describe_grid(like)}."


def _describe_grid(image: Image) -> str:
    """Describe a grid x first, as viewers show it."""
    steps = image.affine[:3, :-1][:, ::-1]
    lengths = np.linalg.norm(steps, axis=0)
    shape = "×".join(str(size) for size in reversed(image.data.shape[1:]))
    spacing = "×".join(f"{length:.6g}" for length in lengths)
    if image.unit:
        spacing += f" {image.unit}"
    if isinstance(image.header, UnorientedHeader):
        if image.spacing is None:
            spacing = "no stated size"
        return f"{shape} voxels of {spacing}"

    directions = _axis_codes(image)
    cosines = np.abs(steps).max(axis=0) / lengths  # between each axis and the nearest of the world's
    tilt = np.degrees(np.arccos(cosines.min().clip(max=1)))
    if tilt >= 0.005:
        directions += f" tilted by {tilt:.2f}°"
    origin = ", ".join(f"{position + 0.0:.6g}" for position in image.affine[:3, -1])  # adding 0.0 turns -0 into 0
    return f"{shape} voxels of {spacing}, axes {directions}, starting at ({origin})"
