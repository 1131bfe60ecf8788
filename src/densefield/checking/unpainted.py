"""Finds label maps whose 0 means "not painted", as in ilastik and napari, and not "background".

Shape alone cannot tell a stroke from a vessel, or a painted slice from a flat structure. The image can: it changes
where a structure ends, and does not where the brush stopped.

So a label of either shape is walked out of, and the change at its edge is compared with the change just beyond. That
misses round dabs, strokes of a 3D brush and a few slices through small lesions. The centre line of a wide vessel
counts as a stroke.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from densefield.checking.problem import Problem
from densefield.images.guards import first_few
from densefield.images.sparse_labels import area_beside_empty_slices, painted_areas, painting_axis
from densefield.metrics.components import count_components
from densefield.metrics.runs import box_around

_MOST_STROKE_SHARE = 0.2  # of the voxels
_THINNEST_BLOB = 2.0  # a radius in pixels
_LEAST_ELONGATION = 1.6  # a piece's area over that of a square as wide as it is
# Strokes do not go on from one slice to the next, so a voxel of theirs has nearly two faces across the slices.
_LEAST_FACES_ACROSS = 1.2
# Painted slices end at nearly their full area, while a structure tapers.
_LEAST_ABRUPTNESS = 0.7
_FEWEST_CELLS = 10
_LARGEST_CELL = 0.5  # as a share of the unpainted voxels
_WALKS = 2000
_FEWEST_WALKS = 30
_LONGEST_WALK = 16
_STEP = 2  # in voxels, which clears an edge's blur
# The image shows a label if the changes at its edge have a steady sign, by this share of their size, or are this many
# times as large as those beyond.
_VISIBLE_CONTRAST = 0.25
_VISIBLE_EDGE_RATIO = 1.3


class Visibility(NamedTuple):
    """How much more each channel changes on leaving a label than it does just outside."""

    contrast: np.ndarray  # signed, so that chance cancels over the cases
    edge_ratio: np.ndarray  # of the changes' sizes, for an edge whose sides have no fixed order


class PaintSigns(NamedTuple):
    """By label, for a case whose labels have the shape of strokes, or of painted slices. Otherwise each is empty."""

    strokes: dict[int, Visibility]
    slices: dict[int, Visibility]


def paint_signs(labels: np.ndarray, values: Sequence[int], image: np.ndarray, spacing: Sequence[float]) -> PaintSigns:
    """Measure the (*S) `labels`, which hold `values`, against their (C, *S) image."""
    signs = PaintSigns({}, {})
    painted_values = [value for value in values if value != 0]
    if 0 not in values or not painted_values:
        return signs
    is_painted = labels != 0
    box = box_around(is_painted)
    axes = [axis for axis, size in enumerate(labels.shape) if size > 1]

    def measure(along: Sequence[int]) -> Iterator[tuple[int, Visibility]]:
        for value in painted_values:
            visibility = _visibility(labels, value, image, along)
            if visibility is not None:
                yield value, visibility

    if len(axes) == 3:
        axis = painting_axis(is_painted[box])
        if _is_every_nth_slice(is_painted[box], axis):
            # Small lesions do end within one thick slice, but not at regular intervals.
            signs.slices.update(dict.fromkeys(painted_values, Visibility(np.zeros(len(image)), np.ones(len(image)))))
            return signs
        if _has_shape_of_slices(is_painted[box], axis, spacing):
            signs.slices.update(measure([axis]))
            return signs
    is_scarce = np.count_nonzero(is_painted) < _MOST_STROKE_SHARE * labels.size
    are_lines = is_scarce and all(_has_shape_of_strokes(labels[box] == value) for value in painted_values)
    if are_lines and not _are_walls(is_painted):
        signs.strokes.update(measure(axes))
    return signs


def unpainted_problems(signs: Mapping[str, PaintSigns]) -> Iterator[Problem]:
    """`signs` are those of every densely labelled case with some foreground, by its name."""
    slices = _unexplained({name: case.slices for name, case in signs.items()})
    strokes = _unexplained({name: case.strokes for name, case in signs.items()})
    if slices:
        text = (
            f"Only some slices seem to be painted in {first_few(slices)}: the labels stop where the image goes on, and "
            "the other slices would be learned as background. If 0 is the background in the painted slices, pass "
            "--labelled slices. If it is unlabelled there too, pass --ignore-label 0. If the label maps are complete, "
            "pass --labelled all."
        )
        yield Problem("unpainted voxels", text, slices)
    elif strokes:
        text = (
            f"The labels of {first_few(strokes)} seem to be strokes: thin lines on 0 that follow no edge of the image. "
            "The rest of each structure would be learned as background. If 0 means unlabelled, as in ilastik and "
            "napari, pass --ignore-label 0; the background then needs strokes of its own. If they are complete masks "
            "of thin structures, pass --labelled all."
        )
        yield Problem("unpainted voxels", text, strokes)


def _unexplained(cases: Mapping[str, Mapping[int, Visibility]]) -> tuple[str, ...]:
    """The cases that have the suspect shape, if they are many, and if their images do not show one of the labels."""
    suspects = tuple(name for name, labels in cases.items() if labels)
    if 3 * len(suspects) <= len(cases):
        return ()
    by_label = defaultdict(list)
    for labels in cases.values():
        for value, visibility in labels.items():
            by_label[value, len(visibility.contrast)].append(visibility)
    for measured in by_label.values():
        contrast, edge_ratio = np.mean(measured, axis=0)
        is_visible = np.abs(contrast).max() > _VISIBLE_CONTRAST or edge_ratio.max() > _VISIBLE_EDGE_RATIO
        if not is_visible and 2 * len(measured) >= len(suspects):
            return suspects
    return ()


def _has_shape_of_strokes(region: np.ndarray) -> bool:
    region = region[box_around(region)].squeeze()
    if region.ndim < 2:
        return True
    voxels = np.count_nonzero(region)
    faces = [np.count_nonzero(np.diff(region, axis=axis)) for axis in range(region.ndim)]
    if region.ndim == 3:
        return bool(max(faces) > _LEAST_FACES_ACROSS * voxels)
    radius = 2 * voxels / max(sum(faces), 1)
    if radius < _THINNEST_BLOB:
        return True
    elongation = voxels / (2 * radius) ** 2
    return bool(elongation > _LEAST_ELONGATION and elongation > _LEAST_ELONGATION * count_components(region))


def _are_walls(is_painted: np.ndarray) -> bool:
    """Whether the lines part the image into many cells. A thick membrane is often labelled by its middle alone."""
    cells, count = ndimage.label(~is_painted)
    if count < _FEWEST_CELLS:
        return False
    sizes = np.bincount(cells[~is_painted])
    return bool(sizes.max() < _LARGEST_CELL * sizes.sum())


def _is_every_nth_slice(is_painted: np.ndarray, axis: int) -> bool:
    gaps = np.diff(np.flatnonzero(painted_areas(is_painted, axis)))
    return len(gaps) > 1 and bool(gaps.min() == gaps.max() > 2)


def _has_shape_of_slices(is_painted: np.ndarray, axis: int, spacing: Sequence[float]) -> bool:
    """Whether the paint forms slabs that are wider than they are thick, and that end abruptly."""
    areas = painted_areas(is_painted, axis)
    starts = np.flatnonzero(np.diff(areas > 0, prepend=False) & (areas > 0))
    open_ends = np.count_nonzero(np.diff(areas > 0))
    largest_area = np.maximum.reduceat(areas, starts).mean()
    if open_ends == 0 or area_beside_empty_slices(areas) < _LEAST_ABRUPTNESS * open_ends * largest_area:
        return False
    thickness = spacing[axis] * np.count_nonzero(areas) / len(starts)
    others = [other for other in range(3) if other != axis]
    outline = sum(np.count_nonzero(np.diff(is_painted, axis=other)) / spacing[other] for other in others)
    return bool(thickness * outline < 4 * areas.sum())


def _visibility(labels: np.ndarray, value: int, image: np.ndarray, axes: Sequence[int]) -> Visibility | None:
    """Walk out of the label along the `axes`, from random voxels of it. None if too few walks end on 0."""
    generator = np.random.default_rng(0)
    voxels = np.flatnonzero(labels == value)
    voxels = generator.choice(voxels, min(len(voxels), _WALKS), replace=False)
    starts = np.array(np.unravel_index(voxels, labels.shape))
    headings = np.eye(labels.ndim, dtype=int)[:, generator.choice(axes, len(voxels))]
    headings *= generator.choice([-1, 1], len(voxels))
    last = np.array(labels.shape)[:, None] - 1

    outside = starts
    for _ in range(_LONGEST_WALK):
        is_inside = labels[*outside.clip(0, last)] == value
        outside = outside + headings * is_inside
    near = outside + headings * (_STEP - 1)
    far = near + headings * _STEP
    is_usable = (far == far.clip(0, last)).all(0) & (labels[*outside.clip(0, last)] == 0)
    if np.count_nonzero(is_usable) < _FEWEST_WALKS:
        return None

    within, beside, beyond = (image[:, *points[:, is_usable]].astype(float) for points in (starts, near, far))
    across = within - beside
    further = beside - beyond
    tiny = np.finfo(np.float32).tiny
    size_across = np.sqrt(np.mean(across**2, axis=1)) + tiny
    size_further = np.sqrt(np.mean(further**2, axis=1)) + tiny
    # In the middle of a wide structure, the image changes more the further one goes.
    excess = np.maximum(np.abs(across.mean(1)) - np.abs(further.mean(1)), 0)
    edge_ratio = np.minimum(size_across / size_further, 2 * _VISIBLE_EDGE_RATIO)
    return Visibility(np.sign(across.mean(1)) * excess / size_across, edge_ratio)
