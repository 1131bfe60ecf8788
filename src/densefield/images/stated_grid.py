"""Convert between an affine and the geometry that NRRD, MetaImage and ITK state.

They give a step for each axis, x first, and an origin, in a named anatomical space. Where 0.0 is added below, it
turns -0.0 into 0.0, which would otherwise show in headers and messages.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.images.image import Image, UnorientedHeader, unoriented_affine
from densefield.images.units import millimetres_or_one

LPS = "left-posterior-superior"
# The signs that turn each space into RAS. ITK takes every other space for LPS, so viewers do.
TO_RAS = {LPS: (-1, -1, 1), "right-anterior-superior": (1, 1, 1), "left-anterior-superior": (-1, 1, 1)}

# Far beyond any instrument: the shorter step is zero but for rounding, or the longer one is garbage.
_MAX_ANISOTROPY = 1e9


@dataclass(frozen=True)
class StatedGrid:
    """The header of a NRRD, MetaImage or ITK file: what it says of its grid that the affine does not.

    Attributes:
        unit: The file's unit. Outputs keep it, since viewers ignore units and compare the bare numbers.
        space: The anatomical space, if the file names one.
        slice_step: The third axis, in RAS+, of a volume of one slice, which is read as 2D.
        is_segmentation: Whether the file is a Slicer or DICOM segmentation, and so may be cropped to its segments.
    """

    unit: str | None = None
    space: str | None = None
    slice_step: tuple[float, ...] | None = None
    is_segmentation: bool = False


@dataclass(frozen=True)
class DicomSlice(StatedGrid):
    """The grid of a single DICOM slice, whose masks are drawn on its stored rows and columns."""


@dataclass(frozen=True)
class DicomSeries(StatedGrid):
    """The grid of a DICOM series, whose slices are in our order and not in any that is stored."""


@dataclass(frozen=True)
class EmbeddedGrid(StatedGrid):
    """The grid of a TIFF, PNG or array that was written here from a scan. Other programs see only its indices."""


def placed_image(data: np.ndarray, steps: np.ndarray, origin: np.ndarray, grid: StatedGrid, path: Path) -> Image:
    """Make an image of `data`, placed in the world as its file states.

    Args:
        steps: A row for each spatial axis of the file, x first, in the space and unit of `grid`.
        origin: The centre of the first voxel, in that space and unit.
    """
    axes = data.ndim - 1
    ras = np.zeros((len(steps) + 1, 3))  # a row for each step, and then the origin
    ras[:, : len(origin)] = [*steps, origin]
    ras *= _to_ras(grid)

    affine = np.zeros((4, axes + 1))
    affine[:3, :axes] = ras[:axes][::-1].T + 0.0
    affine[:3, axes] = ras[-1] + 0.0
    affine[3, axes] = 1
    check_affine(affine, path, "Correct the spacing, directions and origin in the header, or export the image again.")

    if len(steps) > axes:
        slice_step = ras[2]
        if not np.isfinite(slice_step).all() or slice_step @ normal(affine) == 0:
            slice_step = normal(affine)
        grid = replace(grid, slice_step=tuple(slice_step))
    # The length of an oblique step is off in its last digits.
    spacing = tuple(float(f"{length:.14g}") for length in np.linalg.norm(affine[:3, :-1], axis=0))
    unit = "mm" if grid.unit else None
    return Image(data, spacing, unit, affine, grid)


def steps_and_origin(image: Image, grid: StatedGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the origin to write, in the space and unit of `grid`: the inverse of `placed_image`."""
    steps, origin = steps_and_origin_in_ras(image, grid)
    axes = len(steps)
    steps = steps / _to_ras(grid) + 0.0
    origin = origin / _to_ras(grid) + 0.0
    return steps[:, :axes], origin[:axes]


def steps_and_origin_in_ras(image: Image, grid: StatedGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return where a file must put `image`: the steps along x, y and any z, as rows, and the origin.

    A 2D image becomes a volume of one slice unless it lies in the plane z = 0.
    """
    affine = image.affine[:3].astype(np.float64)
    if isinstance(image.header, UnorientedHeader):
        affine *= np.array(TO_RAS[LPS])[:, None]  # which is where viewers put a TIFF or photo
    steps = list(affine[:, :-1].T[::-1])
    if len(steps) == 2 and (grid.slice_step or grid.space or affine[2].any()):
        steps.append(np.array(grid.slice_step or normal(affine)))
    return np.array(steps) + 0.0, affine[:, -1] + 0.0


def stored_sizes(image: Image, axes: int) -> tuple[int, ...]:
    """Return the sizes along x, y and any z for a file of so many `axes`, where a 2D image may be one slice."""
    return (*reversed(image.data.shape[1:]), 1)[:axes]


def stated_grid(image: Image) -> StatedGrid:
    """Return the header that `image` has, or would have in one of these formats."""
    grid = image.header
    if not isinstance(grid, StatedGrid):
        grid = StatedGrid()
    if image.unit == "mm" and not grid.unit:
        return replace(grid, unit="mm")
    return grid


def has_geometry(image: Image) -> bool:
    """Tell whether the geometry is more than our convention, which a file must not pass off as voxels of 1 mm."""
    if image.spacing is not None:
        return True
    if isinstance(image.header, UnorientedHeader):
        return False
    return not np.array_equal(image.affine, unoriented_affine(image.data.ndim - 1))


def check_affine(affine: np.ndarray, path: Path, advice: str) -> None:
    """Refuse an affine that is singular or not finite."""
    steps = affine[:3, :-1]
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(steps, axis=0)
    has_voxel_sizes = np.isfinite(affine).all() and lengths.min() > lengths.max() / _MAX_ANISOTROPY
    if has_voxel_sizes and np.linalg.matrix_rank(steps / lengths, tol=1e-4) == len(lengths):
        return
    rows = []
    for row in np.column_stack([steps[:, ::-1], affine[:3, -1]]):  # x first, as viewers show it
        rows.append([float(f"{value:.6g}") for value in row])
    raise ValueError(
        f"{path} has a singular or non-finite affine, {rows}, so its voxels have no place in the world. {advice}"
    )


def normal(affine: np.ndarray) -> np.ndarray:
    """Return the unit normal of a 2D image's plane, which makes a right-handed frame with its x and y."""
    cross_product = np.cross(affine[:3, 1], affine[:3, 0])
    return cross_product / np.linalg.norm(cross_product)


def _to_ras(grid: StatedGrid) -> np.ndarray:
    """Return the factors that turn the file's coordinates into RAS+ millimetres."""
    return np.array(TO_RAS[grid.space or LPS]) * millimetres_or_one(grid.unit)
