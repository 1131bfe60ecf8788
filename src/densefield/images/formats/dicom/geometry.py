"""Place a series' frames in the world from their own positions, never from names or instance numbers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from densefield.images.formats.dicom.headers import Frame

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SAME_COSINE = 1e-3
_SAME_POSITION = 1e-4  # mm
_MOST_GAPS_NAMED = 8


@dataclass(frozen=True)
class Grid:
    """`depths` gives the z index of each frame, in the order in which they were passed."""

    affine: np.ndarray
    spacing: tuple[float, ...]
    depths: list[int]


def find_grid(frames: list[Frame], path: Path) -> Grid | None:
    """Return None for a single picture that has no place in the world, such as a radiograph."""
    first = frames[0]
    if len(frames) == 1 and _lacking(first):
        return None
    _check_alike(frames, path)
    along_x, along_y = _directions(first, path)
    pixel_size = np.array(first.pixel_size)
    steps = [along_y * pixel_size[0], along_x * pixel_size[1]]
    spacing = pixel_size.tolist()

    normal = np.cross(along_x, along_y)
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    if len(frames) > 1:
        names = [frames[index].name for index in order]
        steps.insert(0, _slice_step(positions[order], normal, names, min(spacing), path))
        spacing.insert(0, float(f"{np.linalg.norm(steps[0]):.7g}"))
    affine = np.vstack([np.column_stack([*steps, positions[order[0]]]), [0] * len(steps) + [1]])
    return Grid(_LPS_TO_RAS @ affine, tuple(spacing), np.argsort(order).tolist())


def _lacking(frame: Frame) -> list[str]:
    stated = {
        "ImagePositionPatient": frame.position,
        "ImageOrientationPatient": frame.orientation and any(frame.orientation),
        "PixelSpacing": frame.pixel_size,
    }
    return [keyword for keyword, value in stated.items() if not value]


def _check_alike(frames: list[Frame], path: Path) -> None:
    first = frames[0]
    for frame in frames:
        if lacking := _lacking(frame):
            raise ValueError(
                f"{path} holds {len(frames)} pictures, but {frame.name} has no {' or '.join(lacking)}, so they cannot "
                "be stacked as a volume. Give one file at a time, or export the series again with its geometry."
            )
    turns = np.abs(np.array([frame.orientation for frame in frames]) - np.array(first.orientation)).max(axis=1)
    if turns.max() > _SAME_COSINE:
        is_turned = turns > _SAME_COSINE
        other = frames[is_turned.argmax()]
        raise ValueError(
            f"{path} mixes orientations: {first.name} has {first.orientation}, but {is_turned.sum()} of the "
            f"{len(frames)} slices differ, such as {other.name} with {other.orientation}. The slices of a volume must "
            "be parallel: move localizers out, and give each orientation a folder of its own."
        )
    is_resized = ~np.isclose(np.array([frame.pixel_size for frame in frames]), np.array(first.pixel_size), rtol=1e-4)
    if is_resized.any():
        other = frames[is_resized.any(axis=1).argmax()]
        raise ValueError(
            f"{path} mixes pixel sizes: {first.name} has {first.pixel_size} mm, but {other.name} has "
            f"{other.pixel_size} mm. The slices of a volume must be alike: give each size a folder of its own."
        )


def _directions(frame: Frame, path: Path) -> np.ndarray:
    """The nearest two perpendicular unit vectors: the stated ones are rounded, and ITK refuses the shear of that."""
    stated = np.array(frame.orientation).reshape(2, 3)
    left, lengths, right = np.linalg.svd(stated, full_matrices=False)
    if not np.allclose(lengths, 1, atol=0.01):
        raise ValueError(
            f"{path} has the ImageOrientationPatient {frame.orientation}, but two perpendicular unit vectors were "
            "expected. Export it again."
        )
    return (left @ right).round(12)


def _slice_step(positions: np.ndarray, normal: np.ndarray, names: list[str], pixel: float, path: Path) -> np.ndarray:
    """The step from each of these ordered positions to the next. A tilted gantry turns it away from the normal."""
    gaps = np.diff(positions @ normal)
    if gaps.min() < _SAME_POSITION:
        at, places = gaps.argmin(), 1 + np.count_nonzero(gaps >= _SAME_POSITION)
        raise ValueError(
            f"{path} has {len(names)} slices at only {places} position(s): {names[at]} and {names[at + 1]} lie in the "
            "same plane. One slice a position was expected. Remove duplicates, and give each echo, time point or "
            "diffusion direction a folder of its own, or convert the series to NIfTI, for example with dcm2niix."
        )
    span = positions[-1] - positions[0]
    misses = positions - np.linspace(positions[0], positions[-1], len(positions))
    # Positions are decimal strings, which some scanners cut to one or two places.
    rounding = np.where(np.isclose(positions, positions.round(1), rtol=0, atol=1e-9).all(axis=0), 0.101, 0.0101)
    # A missing slice puts some other at least a third of a gap from its place.
    if np.abs(misses @ normal).max() > np.clip(rounding @ np.abs(normal), 0.01 * gaps.mean(), 0.2 * gaps.mean()):
        raise _uneven(gaps, names, path)

    leeway = np.clip(np.linalg.norm(rounding), 0.1 * pixel, 0.5 * pixel)
    sideways = np.linalg.norm(np.cross(misses, normal), axis=1)
    if sideways.max() > leeway:
        raise ValueError(
            f"{path} has slices that are shifted within their planes: {names[sideways.argmax()]} lies "
            f"{sideways.max():.3g} mm from the line through the first and the last. Resample the series to a regular "
            "grid, for example with 3D Slicer, and save it as NIfTI."
        )
    is_tilted = np.linalg.norm(np.cross(span, normal)) > leeway
    return span / len(gaps) if is_tilted else normal * gaps.mean()


def _uneven(gaps: np.ndarray, names: list[str], path: Path) -> ValueError:
    starts = [0]
    for index, gap in enumerate(gaps):
        if abs(gap / gaps[starts[-1]] - 1) > min(0.02, np.ptp(gaps) / gaps.max() / 2):
            starts.append(index)
    runs = [
        (f"{gaps[start:end].mean():.3g}", start, end)
        for start, end in zip(starts, [*starts[1:], len(gaps)], strict=True)
    ]
    sizes = sorted({size for size, _, _ in runs}, key=float)
    places = [f"{size} mm from {names[start]} to {names[end]}" for size, start, end in runs[:_MOST_GAPS_NAMED]]
    listed = ", ".join(sizes) if len(sizes) <= _MOST_GAPS_NAMED else f"{sizes[0]} to {sizes[-1]}"
    multiples = gaps / gaps.min()
    missing = int((multiples.round() - 1).sum()) if np.allclose(multiples, multiples.round(), atol=0.1) else 0
    return ValueError(
        f"{path} has uneven slice gaps of {listed} mm, so no single spacing is right: {'; '.join(places)}"
        f"{'; and so on' if len(runs) > len(places) else ''}. "
        + (
            f"It looks as if {missing} slice(s) are missing: copy the series again. Otherwise keep"
            if missing
            else "Keep"
        )
        + " only evenly spaced slices, or resample the series, for example with 3D Slicer, and save it as NIfTI."
    )
