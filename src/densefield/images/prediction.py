"""What a segmentation returns: a label map in the user's own values, and perhaps each label's probability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from densefield.images.image import Image
from densefield.images.label_codes import as_drawn


@dataclass(frozen=True)
class Prediction:
    """A result on the input's own grid. Channel i of `probabilities` is the i-th of its `label_values`.

    A model's result has `possible_voxels`, which counts the voxels that it has not ruled out for the background, and
    then for each label or region.
    """

    labels: Image
    probabilities: Image | None
    possible_voxels: Sequence[int] = ()


def as_label_values(classes: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Turn class numbers into the user's own labels, in the smallest type that holds them."""
    if tuple(values) == tuple(range(len(values))):
        return classes
    dtype = np.result_type(*(np.min_scalar_type(value) for value in values))
    return np.array(values, dtype)[classes]


def label_image(grid: Image, classes: np.ndarray, label_values: tuple[int, ...]) -> Image:
    """Class numbers, (*S), as a label map in the user's own numbers or colours, with the geometry of `grid`."""
    labels = as_label_values(classes, label_values)
    return as_drawn(replace(grid, data=labels[None], label_values=()), label_values)


def probability_image(grid: Image, probabilities: np.ndarray, label_values: tuple[int, ...]) -> Image:
    """The probabilities of `label_values`, or of the last of two, with the geometry of `grid`."""
    return replace(grid, data=probabilities, palette={}, label_names={}, label_values=label_values)
