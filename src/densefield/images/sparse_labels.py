"""How much of a label map is labelled, and in what manner."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

Labelling = Literal["dense", "slices", "strokes", "none"]
"""With "slices", most voxels are unlabelled but the rest have their outlines, as whole slices or boxes do."""

SCORE_NAMES = {"dense": "Dice", "slices": "Dice on labelled voxels", "strokes": "agreement with strokes"}
NOT_MEASURED = (
    "Agreement with strokes is the overlap on the stroked voxels alone. It is not the Dice of a structure, and is "
    "usually far higher: it cannot see where the boundaries lie, or what is predicted away from the strokes. Full "
    "masks for two or three cases would measure those."
)

EMPTY_SLICE = -1
"""What marks the slices that were not painted, unless another value already stands for unlabelled voxels."""

# Strokes of two labels touch only by accident, along less than this share of their outlines.
_MOST_TOUCHING = 0.15
_FEWEST_FACES_OF_A_STROKE = 0.2  # for each voxel, which is a brush ten voxels wide


def labelling_of(labels: np.ndarray, unlabelled: int | None) -> Labelling:
    """Classify a (*S) label map, in which `unlabelled` marks the voxels with no known label."""
    if unlabelled is None:
        return "dense"
    is_labelled = labels != unlabelled
    labelled_voxels = np.count_nonzero(is_labelled)
    if labelled_voxels == 0:
        return "none"
    if 2 * labelled_voxels >= labels.size:
        return "dense"

    values, counts = np.unique(labels[is_labelled], return_counts=True)
    axes = np.flatnonzero(np.array(labels.shape) > 1).tolist()
    if len(values) == 1:  # which has no outline to draw, so only its thinness tells
        faces = [np.count_nonzero(np.diff(is_labelled, axis=axis)) for axis in axes]
        is_whole_slices = len(axes) == 3 and min(faces) == 0
        if is_whole_slices or sum(faces) < _FEWEST_FACES_OF_A_STROKE * labelled_voxels:
            return "slices"
        return "strokes"
    structures = is_labelled & (labels != values[counts.argmax()])
    for axis in axes:
        outline = np.diff(structures, axis=axis)
        drawn = outline & ~np.diff(is_labelled, axis=axis)
        if np.count_nonzero(drawn) >= _MOST_TOUCHING * np.count_nonzero(outline):
            return "slices"
    return "strokes"


def poorest(labellings: Iterable[Labelling]) -> Labelling:
    """The kind of labels that says least, after which a mean over these cases must be named."""
    present = set(labellings)
    if "strokes" in present:
        return "strokes"
    if "slices" in present:
        return "slices"
    return "dense"


def painted_areas(is_painted: np.ndarray, axis: int) -> np.ndarray:
    """The number of painted voxels in each slice across `axis`."""
    others = tuple(other for other in range(is_painted.ndim) if other != axis)
    return np.count_nonzero(is_painted, axis=others)


def area_beside_empty_slices(areas: np.ndarray) -> int:
    """The painted voxels that face a slice with none, counted once for each side on which they do."""
    is_empty = areas == 0
    return int(areas[:-1][is_empty[1:]].sum() + areas[1:][is_empty[:-1]].sum())


def painting_axis(is_painted: np.ndarray) -> int:
    """The axis across which slices were painted: that along which the paint ends most abruptly."""
    cut_areas = [area_beside_empty_slices(painted_areas(is_painted, axis)) for axis in range(is_painted.ndim)]
    return int(np.argmax(cut_areas))


def without_empty_slices(labels: np.ndarray, unlabelled: int) -> np.ndarray:
    """Mark the slices of a (*S) label map that hold only 0 as `unlabelled`. A 2D map is one slice."""
    is_painted = (labels != 0) & (labels != unlabelled)
    marked = labels.astype(np.result_type(labels, np.min_scalar_type(unlabelled)))
    if not is_painted.any():
        marked[:] = unlabelled
    elif labels.ndim == 3:
        axis = painting_axis(is_painted)
        np.moveaxis(marked, axis, 0)[painted_areas(is_painted, axis) == 0] = unlabelled
    return marked
