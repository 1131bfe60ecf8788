"""What is done to the classes that a model has picked, up to the label map that the user gets.

A new post-processing step belongs here. One that looks at each voxel alone is called by `segment_tile`, for whole and
tiled scans alike. One that needs the whole label map is called by `segment`, and has a twin that joins tiles, as
`keep_largest` has in `prediction/components.py`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image
from densefield.images.prediction import as_label_values
from densefield.metrics.components import keep_largest_components
from densefield.model.config import ModelConfig


class TileResult(NamedTuple):
    """The class numbers of a tile, (*S), and its probabilities, (classes, *S), if they were asked for.

    `possible_voxels` are those of `Prediction`. Post-processing does not change them.
    """

    classes: np.ndarray
    probabilities: np.ndarray | None
    possible_voxels: np.ndarray


def clear_outside_mask(result: TileResult, mask: np.ndarray | None) -> None:
    if mask is not None:
        _make_background(result, mask == 0)


def keep_largest(result: TileResult, config: ModelConfig) -> None:
    """In a whole scan, keep only the largest component of each label that the model has chosen that for."""
    classes = classes_to_clean(config, result.classes.ndim)
    if not classes:
        return
    if config.takes_as_pictures(result.classes.shape):
        kept = np.stack([keep_largest_components(picture, classes, 0) for picture in result.classes])
    else:
        kept = keep_largest_components(result.classes, classes, 0)
    _make_background(result, kept != result.classes)


def classes_to_clean(config: ModelConfig, axes: int) -> list[int]:
    """Return the class numbers of which only the largest component is kept, in a scan with this many axes."""
    if config.preprocessing.slices and axes == 2:
        return []  # what is one piece in a volume can be several in a slice
    return [config.label_values.index(label) for label in config.largest_component]


def set_to_background(probabilities: np.ndarray, voxels: np.ndarray) -> None:
    probabilities[:, voxels] = np.eye(len(probabilities), 1)


def _make_background(result: TileResult, voxels: np.ndarray) -> None:
    result.classes[voxels] = 0
    if result.probabilities is not None:
        set_to_background(result.probabilities, voxels)


def label_image(config: ModelConfig, grid: Image, classes: np.ndarray) -> Image:
    """Return (*S) class numbers as a label map with the geometry of `grid`, in the user's own values or colours."""
    values = as_label_values(classes, config.label_values)
    return config.as_drawn(replace(grid, data=values[None], channel_names=()))


def probability_image(config: ModelConfig, grid: Image, probabilities: np.ndarray) -> Image:
    return replace(grid, data=probabilities, channel_names=(), label_values=config.label_values)
