"""Tell whether two images lie on the same grid, and describe both where they do not."""

from itertools import product

import numpy as np
from nibabel.orientations import aff2axcodes

from densefield.images.image import Image, UnorientedHeader, unoriented_header
from densefield.images.stated_grid import DicomSlice

# Above what single-precision headers lose, and well below the half-voxel shift of a careless resampling.
_TOLERANCE_IN_VOXELS = 0.1


def corners(image: Image) -> np.ndarray:
    """A column for each corner voxel, with its homogeneous index."""
    return np.array(list(product(*[(0, size - 1) for size in image.data.shape[1:]], [1]))).T


def same_grid(image: Image, like: Image) -> bool:
    if image.data.shape[1:] != like.data.shape[1:]:
        return False
    shift = ((image.affine - like.affine) @ corners(like))[:3]
    steps = like.affine[:3, :-1]
    along_axes = np.linalg.pinv(steps) @ shift
    out_of_plane = (shift - steps @ along_axes) / np.linalg.norm(steps, axis=0).max()
    return bool(max(np.abs(along_axes).max(), np.abs(out_of_plane).max()) <= _TOLERANCE_IN_VOXELS)


def check_same_indices(image: Image, like: Image) -> None:
    grids = both_grids(image, like)
    shape = like.data.shape[1:]
    if image.data.shape[1:] != shape:
        was_turned = any(unoriented_header(one).turned for one in (image, like))
        if was_turned and image.data.shape[1:] == shape[::-1]:
            grids += " A photo is turned upright by its EXIF orientation, and its mask must be upright too."
        raise ValueError(grids)
    for one in (image, like):
        if doubt := _doubt_about_indices(one):
            raise ValueError(f"{grids} {doubt}")
    if image.spacing is not None and like.spacing is not None:
        drift = np.abs(np.divide(image.spacing, like.spacing) - 1) * np.subtract(shape, 1)
        if drift.max() > _TOLERANCE_IN_VOXELS:
            raise ValueError(grids)


def _doubt_about_indices(image: Image) -> str | None:
    """Why a file without directions might not store its voxels in the same order as `image`."""
    axes = image.data.ndim - 1
    if isinstance(image.header, DicomSlice) or (image.header is None and axes == 2):
        return None
    if image.header is None:
        return (
            "A stack that states no directions cannot be matched with a DICOM series: its slices may run either "
            "way. Save it as NIfTI or NRRD, with the geometry of the series."
        )
    # ITK gives LPS to whatever it converts from a TIFF or photo, and nibabel's users give RAS.
    if aff2axcodes(image.affine)[::-1] in (tuple("RAS"[:axes]), tuple("LPS"[:axes])):
        return None
    return (
        "A TIFF, photo or array states no directions, so it can be matched only with axes RAS or LPS: "
        "any others might need a flip. Save both files in one format."
    )


def both_grids(image: Image, like: Image) -> str:
    return f"the grids differ: found {_describe_grid(image)}; expected {_describe_grid(like)}."


def _describe_grid(image: Image) -> str:
    """Describe a grid x first, as viewers show it."""
    steps = image.affine[:3, -2::-1]
    lengths = np.linalg.norm(steps, axis=0)
    shape = "×".join(str(size) for size in image.data.shape[:0:-1])
    spacing = "×".join(f"{length:.6g}" for length in lengths) + (f" {image.unit}" if image.unit else "")
    if isinstance(image.header, UnorientedHeader):
        return f"{shape} voxels of {'no stated size' if image.spacing is None else spacing}"
    directions = "".join(code or "?" for code in reversed(aff2axcodes(image.affine)))
    tilt = np.degrees(np.arccos((np.abs(steps).max(axis=0) / lengths).min().clip(max=1)))
    if tilt >= 0.005:
        directions += f" tilted by {tilt:.2f}°"
    origin = ", ".join(f"{position + 0.0:.6g}" for position in image.affine[:3, -1])
    return f"{shape} voxels of {spacing}, axes {directions}, starting at ({origin})"
