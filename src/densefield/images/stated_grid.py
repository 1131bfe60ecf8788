"""Geometry as NRRD, MetaImage and ITK state it: a step for each axis, x first, and an origin, in a named space."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.images.image import Image, UnorientedHeader, unoriented_image
from densefield.images.units import millimetres_or_one

LPS = "left-posterior-superior"
# The signs that turn each space into RAS. ITK takes every other space for LPS, so viewers do.
TO_RAS = {LPS: (-1, -1, 1), "right-anterior-superior": (1, 1, 1), "left-anterior-superior": (-1, 1, 1)}

# Far beyond any instrument: the shorter step is zero but for rounding, or the longer one is garbage.
_MAX_ANISOTROPY = 1e9


@dataclass(frozen=True)
class StatedGrid:
    """What such a file says of its grid that the affine does not.

    Attributes:
        unit: outputs keep it, since viewers ignore units and compare the bare numbers.
        space: the anatomical space, if the file names one.
        slice_step: for a volume of one slice, which is read as 2D, its third axis in RAS+.
        is_segmentation: whether it is Slicer's, and so may be cropped to its segments.
    """

    unit: str | None = None
    space: str | None = None
    slice_step: tuple[float, ...] | None = None
    is_segmentation: bool = False


@dataclass(frozen=True)
class DicomSlice(StatedGrid):
    """The grid of a single DICOM slice, whose masks are drawn on its stored rows and columns."""


def check_affine(affine: np.ndarray, path: Path, advice: str) -> None:
    steps = affine[:3, :-1]
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(steps, axis=0)
    has_sizes = np.isfinite(affine).all() and lengths.min() > lengths.max() / _MAX_ANISOTROPY
    if not has_sizes or np.linalg.matrix_rank(steps / lengths, tol=1e-4) < len(lengths):
        x_first = np.column_stack([steps[:, ::-1], affine[:3, -1]])
        raise ValueError(
            f"{path} has a singular or non-finite affine, {[[float(f'{v:.6g}') for v in row] for row in x_first]}, "
            f"so its voxels have no place in the world. {advice}"
        )


def placed_image(data: np.ndarray, steps: np.ndarray, origin: np.ndarray, grid: StatedGrid, path: Path) -> Image:
    """`steps` has a row for each spatial axis of the file. It and `origin` are in the space and unit of `grid`."""
    axes = data.ndim - 1
    world = np.zeros((len(steps) + 1, 3))
    world[:, : len(origin)] = [*steps, origin]
    world *= _to_ras(grid)
    affine = np.vstack([world[[*reversed(range(axes)), -1]].T + 0.0, np.eye(axes + 1)[-1]])
    check_affine(affine, path, "Correct the spacing, directions and origin in the header, or export the image again.")
    if len(steps) > axes:
        is_usable = np.isfinite(world[2]).all() and world[2] @ normal(affine)
        grid = replace(grid, slice_step=tuple(world[2] if is_usable else normal(affine)))
    # The length of an oblique step is off in its last digits.
    spacing = tuple(float(f"{length:.14g}") for length in np.linalg.norm(affine[:3, :-1], axis=0))
    return Image(data, spacing, grid.unit and "mm", affine, grid)


def stated_grid(image: Image) -> StatedGrid:
    """The header that `image` has, or would have in one of these formats."""
    if isinstance(image.header, StatedGrid):
        return replace(image.header, unit=image.header.unit or "mm") if image.unit == "mm" else image.header
    return StatedGrid("mm" if image.unit == "mm" else None)


def states_nothing(image: Image) -> bool:
    """Whether its geometry is only our convention, which a file must not pass off as voxels of 1 mm."""
    if image.spacing is not None:
        return False
    convention = unoriented_image(np.zeros((1,) * image.data.ndim), UnorientedHeader()).affine
    return isinstance(image.header, UnorientedHeader) or np.array_equal(image.affine, convention)


def placement(image: Image, grid: StatedGrid) -> np.ndarray:
    """Where a file must put `image`: the step along x, y and any z, and then the origin, as rows in RAS+.

    A 2D image becomes a volume of one slice unless it lies in the plane z = 0.
    """
    affine = image.affine[:3].astype(np.float64)
    if isinstance(image.header, UnorientedHeader):
        affine *= np.array(TO_RAS[LPS])[:, None]  # which is where viewers put a TIFF or photo
    steps = list(affine[:, -2::-1].T)
    if len(steps) == 2 and (grid.slice_step or grid.space or affine[2].any()):
        steps.append(np.array(grid.slice_step or normal(affine)))
    return np.array([*steps, affine[:, -1]]) + 0.0


def steps_and_origin(image: Image, grid: StatedGrid) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `placed_image`."""
    rows = placement(image, grid)
    world = (rows / _to_ras(grid) + 0.0)[:, : len(rows) - 1]
    return world[:-1], world[-1]


def normal(affine: np.ndarray) -> np.ndarray:
    """The unit vector that completes the x and y of a 2D image."""
    across = np.cross(affine[:3, 1], affine[:3, 0])
    return across / np.linalg.norm(across)


def _to_ras(grid: StatedGrid) -> np.ndarray:
    return np.array(TO_RAS[grid.space or LPS]) * millimetres_or_one(grid.unit)
