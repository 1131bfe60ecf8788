"""A user's strokes: which voxels they cover, with which labels, and a sample of those to learn from."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from densefield.images.label_codes import as_label
from densefield.images.sparse_labels import labelling_of

_SAMPLES = 1500
_FEWEST_SAMPLES_OF_A_LABEL = 100
_SURROUNDING_VOXELS = 2048
_MARGIN = 0.5  # as a share of the strokes' extent
_LEAST_MARGIN = 16  # in voxels of the finest axis
# More labels than this, most of which only ever border on others, are the soft edge of a brush.
_FEW_LABELS = 6


class TooFewLabels(ValueError):
    """The strokes have one label or none, as they do when a user has just begun."""


class Surroundings(NamedTuple):
    """Random voxels of a box around the strokes. What is judged on them does not depend on how much lies beyond."""

    inside: np.ndarray
    rim: np.ndarray


@dataclass(frozen=True)
class Strokes:
    """A class is a label's place in `values`, and a voxel is an index into the flattened image.

    Attributes:
        voxels, classes: Every drawn voxel, and its class.
        sample, sample_classes: Up to the same number of voxels from each class.
        sample_strokes: The number of the stroke that each of those is from.
    """

    values: tuple[int, ...]
    voxels: np.ndarray
    classes: np.ndarray
    sample: np.ndarray
    sample_classes: np.ndarray
    sample_strokes: np.ndarray

    @classmethod
    def find(cls, scribbles: np.ndarray, unlabelled: int) -> Self:
        """Find the strokes in a (*S) array of label codes."""
        is_drawn = scribbles != unlabelled
        voxels = np.flatnonzero(is_drawn)
        values, classes, counts = np.unique(scribbles[is_drawn], return_inverse=True, return_counts=True)
        if unlabelled == 0:
            _check_unlabelled(scribbles, values, counts)
        _check_label_count(values, unlabelled)
        _check_hard_edges(voxels, classes, len(values))

        most = max(_SAMPLES // len(values), _FEWEST_SAMPLES_OF_A_LABEL)
        members = np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1])
        chosen = np.concatenate([evenly_spread(indices, most) for indices in members])
        regions, _ = ndimage.label(is_drawn, np.ones((3,) * is_drawn.ndim))
        # Strokes of two labels that touch lie in one region.
        keys = regions.ravel()[voxels[chosen]].astype(np.int64) * len(values) + classes[chosen]
        _, stroke_numbers = np.unique(keys, return_inverse=True)
        return cls(tuple(values.tolist()), voxels, classes, voxels[chosen], classes[chosen], stroke_numbers)

    @property
    def class_count(self) -> int:
        return len(self.values)

    def surroundings(self, shape: tuple[int, ...], steps: tuple[float, ...]) -> Surroundings:
        positions = np.array(np.unravel_index(self.sample, shape))
        margins = np.maximum(_MARGIN * np.ptp(positions, axis=1), np.divide(_LEAST_MARGIN, steps)).astype(int)
        first = np.maximum(positions.min(1) - margins, 0)
        last = np.minimum(positions.max(1) + margins, np.subtract(shape, 1))
        random = np.random.default_rng(0)
        inside = random.integers(first, last + 1, (_SURROUNDING_VOXELS, len(shape)))

        # The faces are chosen by their area. Those of a lone slice are the whole image, and no rim.
        areas = (last > first) / ((last - first + 1) * steps)
        axes = random.choice(len(shape), len(inside), p=areas / areas.sum())
        rim = inside.copy()
        rim[np.arange(len(rim)), axes] = np.where(random.random(len(rim)) < 0.5, first[axes], last[axes])
        return Surroundings(np.ravel_multi_index(tuple(inside.T), shape), np.ravel_multi_index(tuple(rim.T), shape))


def evenly_spread(items: np.ndarray, most: int) -> np.ndarray:
    """All of `items`, or `most` of them at even intervals."""
    count = min(len(items), most)
    return items[np.arange(count) * len(items) // count]


def _check_unlabelled(scribbles: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    """Refuse the default of 0 for strokes that were plainly drawn on another value."""
    if 2 * counts.max(initial=0) <= scribbles.size:
        return
    commonest = int(values[counts.argmax()])
    if labelling_of(scribbles, commonest) == "strokes":
        label = as_label(commonest)
        raise ValueError(
            f"{label} fills {counts.max() / scribbles.size:.0%} of the strokes' array, so it seems to mark the voxels "
            f"that are not drawn, which by default 0 does. Give {label} as the option unlabelled."
        )


def _check_label_count(values: np.ndarray, unlabelled: int) -> None:
    if len(values) == 0:
        raise TooFewLabels(
            f"there are no strokes: every voxel is {as_label(unlabelled)}, which means unlabelled. "
            "Draw at least two labels, such as the structure and what lies around it."
        )
    if len(values) == 1:
        raise TooFewLabels(
            f"the strokes have only one label, {as_label(values[0])}, and {as_label(unlabelled)} means unlabelled. "
            "Draw at least two labels: the background needs strokes of its own."
        )


def _check_hard_edges(voxels: np.ndarray, classes: np.ndarray, class_count: int) -> None:
    if class_count <= _FEW_LABELS:
        return
    has_next = np.diff(voxels) == 1
    first = classes[:-1][has_next]
    second = classes[1:][has_next]
    differing = np.bincount(first[first != second], minlength=class_count)
    agreeing = np.bincount(first[first == second], minlength=class_count)
    if 2 * np.count_nonzero(differing > agreeing) > class_count:
        raise ValueError(
            f"the strokes hold {class_count} labels, most of which only ever border on others. They may have been "
            "drawn with a soft brush, or resized smoothly, or be an image. Draw with a hard pencil, on an empty layer."
        )
