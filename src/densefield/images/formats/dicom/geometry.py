"""Place a series' frames in the world from their own positions, never from names or instance numbers.

A missing slice shows as an uneven gap. One that is missing from either end leaves none, and cannot be detected.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from densefield.images.formats.dicom.headers import Frame

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_COSINE_TOLERANCE = 1e-3
_POSITION_TOLERANCE = 1e-4  # mm
_MAX_GAPS_NAMED = 8


@dataclass(frozen=True)
class SeriesGeometry:
    """Where a series lies. `z_indices` has each frame's place in the volume, in the order that frames were given."""

    affine: np.ndarray
    spacing: tuple[float, ...]
    z_indices: list[int]


def find_geometry(frames: list[Frame], path: Path) -> SeriesGeometry | None:
    """Order and place the frames. Return None for a single picture with no place in the world, such as a radiograph."""
    first = frames[0]
    if len(frames) == 1 and _missing_tags(first):
        return None
    _check_tags_present(frames, path)
    _check_parallel(frames, path)
    _check_same_pixel_size(frames, path)

    along_x, along_y = _directions(first, path)
    pixel_size = np.array(first.pixel_size)
    steps = [along_y * pixel_size[0], along_x * pixel_size[1]]
    spacing = pixel_size.tolist()

    normal = np.cross(along_x, along_y)
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    if len(frames) > 1:
        names = [frames[index].name for index in order]
        slice_step = _slice_step(positions[order], normal, names, min(spacing), path)
        steps.insert(0, slice_step)
        spacing.insert(0, float(f"{np.linalg.norm(slice_step):.7g}"))

    origin = positions[order[0]]
    last_row = [0] * len(steps) + [1]
    affine = np.vstack([np.column_stack([*steps, origin]), last_row])
    return SeriesGeometry(_LPS_TO_RAS @ affine, tuple(spacing), z_indices=np.argsort(order).tolist())


def _missing_tags(frame: Frame) -> list[str]:
    missing = []
    if not frame.position:
        missing.append("ImagePositionPatient")
    if not frame.is_oriented:
        missing.append("ImageOrientationPatient")
    if not frame.pixel_size:
        missing.append("PixelSpacing")
    return missing


def _check_tags_present(frames: list[Frame], path: Path) -> None:
    for frame in frames:
        missing = _missing_tags(frame)
        if missing:
            raise ValueError(
                f"{path} holds {len(frames)} pictures, but {frame.name} has no {' or '.join(missing)}, so they cannot "
                "be stacked as a volume. Give one file at a time, or export the series again with its geometry."
            )


def _check_parallel(frames: list[Frame], path: Path) -> None:
    orientations = np.array([frame.orientation for frame in frames])
    is_turned = np.abs(orientations - orientations[0]).max(axis=1) > _COSINE_TOLERANCE
    if is_turned.any():
        first = frames[0]
        other = frames[is_turned.argmax()]
        raise ValueError(
            f"{path} mixes orientations: {first.name} has {first.orientation}, but {is_turned.sum()} of the "
            f"{len(frames)} slices differ, such as {other.name} with {other.orientation}. The slices of a volume must "
            "be parallel: move localizers out, and give each orientation a folder of its own."
        )


def _check_same_pixel_size(frames: list[Frame], path: Path) -> None:
    sizes = np.array([frame.pixel_size for frame in frames])
    is_resized = ~np.isclose(sizes, sizes[0], rtol=1e-4).all(axis=1)
    if is_resized.any():
        first = frames[0]
        other = frames[is_resized.argmax()]
        raise ValueError(
            f"{path} mixes pixel sizes: {first.name} has {first.pixel_size} mm, but {other.name} has "
            f"{other.pixel_size} mm. The slices of a volume must be alike: give each size a folder of its own."
        )


def _directions(frame: Frame, path: Path) -> np.ndarray:
    """Return the two perpendicular unit vectors that are nearest to the frame's orientation.

    The stated vectors are rounded, which shears the grid slightly, and ITK refuses a sheared grid.
    """
    u, singular_values, vh = np.linalg.svd(np.array(frame.orientation).reshape(2, 3), full_matrices=False)
    if not np.allclose(singular_values, 1, atol=0.01):
        raise ValueError(
            f"{path} has the ImageOrientationPatient {frame.orientation}, but two perpendicular unit vectors were "
            "expected. Export it again."
        )
    return (u @ vh).round(12)


def _slice_step(
    positions: np.ndarray, normal: np.ndarray, names: list[str], pixel_size: float, path: Path
) -> np.ndarray:
    """Return the step from each of these ordered positions to the next. A tilted gantry turns it off the normal."""
    gaps = np.diff(positions @ normal)
    if gaps.min() < _POSITION_TOLERANCE:
        index = gaps.argmin()
        plane_count = 1 + np.count_nonzero(gaps >= _POSITION_TOLERANCE)
        raise ValueError(
            f"{path} has {len(names)} slices at only {plane_count} position(s): {names[index]} and {names[index + 1]} "
            "lie in the same plane. One slice a position was expected. Remove duplicates, and give each echo, time "
            "point or diffusion direction a folder of its own, or convert the series to NIfTI, for example with "
            "dcm2niix."
        )
    residuals = positions - np.linspace(positions[0], positions[-1], len(positions))
    # Positions are decimal strings, which some scanners cut to one or two places.
    has_one_decimal = np.isclose(positions, positions.round(1), rtol=0, atol=1e-9).all(axis=0)
    rounding_error = np.where(has_one_decimal, 0.101, 0.0101)

    # A missing slice puts some other slice at least a third of a gap from its place, which is above this tolerance.
    normal_tolerance = np.clip(rounding_error @ np.abs(normal), 0.01 * gaps.mean(), 0.2 * gaps.mean())
    if np.abs(residuals @ normal).max() > normal_tolerance:
        raise _uneven_gaps_error(gaps, names, path)

    in_plane_tolerance = np.clip(np.linalg.norm(rounding_error), 0.1 * pixel_size, 0.5 * pixel_size)
    shifts = np.linalg.norm(np.cross(residuals, normal), axis=1)
    if shifts.max() > in_plane_tolerance:
        raise ValueError(
            f"{path} has slices that are shifted within their planes: {names[shifts.argmax()]} lies "
            f"{shifts.max():.3g} mm from the line through the first and the last. Resample the series to a regular "
            "grid, for example with 3D Slicer, and save it as NIfTI."
        )

    span = positions[-1] - positions[0]
    is_tilted = np.linalg.norm(np.cross(span, normal)) > in_plane_tolerance
    if is_tilted:
        return span / len(gaps)
    return normal * gaps.mean()


def _uneven_gaps_error(gaps: np.ndarray, names: list[str], path: Path) -> ValueError:
    sizes = set()
    runs = []
    for start, end in _runs_of_equal_gaps(gaps):
        size = f"{gaps[start:end].mean():.3g}"
        sizes.add(size)
        runs.append(f"{size} mm from {names[start]} to {names[end]}")
    if len(runs) > _MAX_GAPS_NAMED:
        runs = [*runs[:_MAX_GAPS_NAMED], "and so on"]

    listed_sizes = ", ".join(sorted(sizes, key=float))
    if len(sizes) > _MAX_GAPS_NAMED:
        listed_sizes = f"{min(sizes, key=float)} to {max(sizes, key=float)}"

    advice = "Keep"
    missing = _count_missing_slices(gaps)
    if missing:
        advice = f"It looks as if {missing} slice(s) are missing: copy the series again. Otherwise keep"
    return ValueError(
        f"{path} has uneven slice gaps of {listed_sizes} mm, so no single spacing is right: {'; '.join(runs)}. "
        f"{advice} only evenly spaced slices, or resample the series, for example with 3D Slicer, and save it as NIfTI."
    )


def _runs_of_equal_gaps(gaps: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and the end of each run."""
    tolerance = min(0.02, np.ptp(gaps) / gaps.max() / 2)
    starts = [0]
    for index, gap in enumerate(gaps):
        if abs(gap / gaps[starts[-1]] - 1) > tolerance:
            starts.append(index)
    return list(pairwise([*starts, len(gaps)]))


def _count_missing_slices(gaps: np.ndarray) -> int:
    """Return how many slices would fill the gaps, or 0 if the gaps are not whole multiples of the smallest."""
    multiples = gaps / gaps.min()
    if not np.allclose(multiples, multiples.round(), atol=0.1):
        return 0
    return int((multiples.round() - 1).sum())
