"""Read a DICOM segmentation as a label map.

It has a frame for each segment in each slice, and usually none where that is empty. So the result covers only the
slices from its first frame to its last, and is padded to its scan as Slicer's segmentations are.
highdicom's reader is not used: it refuses files that lack optional tags, and tilted series.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from densefield.images.formats.dicom.geometry import find_geometry
from densefield.images.formats.dicom.headers import Frame, describe_frames, open_dataset
from densefield.images.guards import check_size
from densefield.images.image import Image, UnorientedHeader, unoriented_image
from densefield.images.stated_grid import StatedGrid, normal

_SAME_PLANE = 0.01  # mm
_MOST_SLICE_ERROR = 0.1  # in slices


def referenced_series(path: Path) -> str | None:
    """Return the UID of the series that a segmentation was drawn on."""
    with open_dataset(path) as dataset:
        for series in dataset.get("ReferencedSeriesSequence") or ():
            return str(series.SeriesInstanceUID)
    return None


def read_segmentation(path: Path) -> Image:
    """A segment's label is its number. Where segments overlap, the smaller one keeps the voxels."""
    with open_dataset(path) as dataset:
        frame_shape = (int(dataset.Rows), int(dataset.Columns))
        frames = describe_frames(dataset, int(dataset.get("NumberOfFrames") or 1), path)
        stated_gap = _stated_gap(dataset)
        names = {int(segment.SegmentNumber): str(segment.SegmentLabel) for segment in dataset.SegmentSequence}
    check_size((len(frames), *frame_shape), path, itemsize=2)
    if not all(frame.position and frame.is_oriented for frame in frames):  # as on a radiograph
        if len(frames) > len(names):
            raise ValueError(f"{path} has frames with no position, so they cannot be stacked. Convert it to NIfTI.")
        data = _paint([0] * len(frames), (1, *frame_shape), path)
        return replace(unoriented_image(data, UnorientedHeader()), label_names=names)

    affine, z_indices = _place(frames, stated_gap, path)
    shape = (max(z_indices) + 1, *frame_shape)
    check_size(shape, path, itemsize=2)
    data = _paint(z_indices, shape, path)[None]
    header = StatedGrid("mm", is_segmentation=True)
    if shape[0] == 1:
        header = replace(header, slice_step=tuple(affine[:3, 0]))
        data = data[:, 0]
        affine = affine[:, 1:]
    spacing = tuple(float(f"{step:.7g}") for step in np.linalg.norm(affine[:3, :-1], axis=0))
    return Image(data, spacing, "mm", affine, header, label_names=names)


def _stated_gap(segmentation: Dataset) -> float:
    for measures in segmentation.SharedFunctionalGroupsSequence[0].get("PixelMeasuresSequence", ()):
        return abs(float(measures.get("SpacingBetweenSlices") or np.inf))
    return np.inf


def _place(frames: Sequence[Frame], stated_gap: float, path: Path) -> tuple[np.ndarray, list[int]]:
    """Return the affine of the volume, and the slice of each frame."""
    planes = [find_geometry([frame], path) for frame in frames]
    affines = np.array([plane.affine for plane in planes if plane is not None])
    if len(affines) < len(frames) or not np.allclose(affines[..., :2], affines[0, :, :2], atol=1e-3):
        raise ValueError(f"{path} has frames of different orientations or pixel sizes. Convert it to NIfTI.")
    origins = affines[:, :3, 2]
    direction = normal(affines[0])
    heights = origins @ direction
    lowest = affines[heights.argmin()]
    step = direction * frames[0].thickness
    z_indices = np.zeros(len(frames), int)
    if np.ptp(heights) > _SAME_PLANE:
        z_indices = _slice_numbers(heights - heights.min(), stated_gap, path)
        step = (origins[heights.argmax()] - origins[heights.argmin()]) / z_indices.max()
    return np.column_stack([[*step, 0], lowest]), z_indices.tolist()


def _slice_numbers(heights: np.ndarray, stated_gap: float, path: Path) -> np.ndarray:
    """The slices are as far apart as the nearest two frames are, unless a smaller stated gap fits them all too."""
    gaps = np.diff(np.sort(heights))
    smallest = gaps[gaps > _SAME_PLANE].min()
    for gap in (min(stated_gap, smallest), smallest):
        count = np.rint(heights.max() / gap)
        numbers = heights / heights.max() * count
        if np.abs(numbers - np.rint(numbers)).max() <= _MOST_SLICE_ERROR:
            return np.rint(numbers).astype(int)
    raise ValueError(f"{path} has frames at uneven gaps, so no single spacing is right. Convert it to NIfTI.")


def _paint(z_indices: Sequence[int], shape: tuple[int, ...], path: Path) -> np.ndarray:
    labels = np.zeros(shape, np.uint16)
    with open_dataset(path) as segmentation:
        frames = segmentation.pixel_array.reshape(-1, *shape[1:])
        if segmentation.SegmentationType == "LABELMAP":
            labels[z_indices] = frames
            return labels
        shared = segmentation.SharedFunctionalGroupsSequence[0].get("SegmentIdentificationSequence")
        groups = segmentation.PerFrameFunctionalGroupsSequence
        numbers = [
            int(group.get("SegmentIdentificationSequence", shared)[0].ReferencedSegmentNumber) for group in groups
        ]
        half = segmentation.get("MaximumFractionalValue", 1) / 2
    sizes = np.bincount(numbers, [np.count_nonzero(frame > half) for frame in frames])
    for index in np.argsort(-sizes[numbers], kind="stable"):
        labels[z_indices[index]][frames[index] > half] = numbers[index]
    return labels
