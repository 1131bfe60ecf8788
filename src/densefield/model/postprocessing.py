"""What is done to the classes that a model has picked, up to the label map that the user gets.

A new post-processing step belongs here. Scans in memory and scans in tiles both pass through `postprocess`, a tile
at a time.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image
from densefield.model.config import ModelConfig
from densefield.preprocessing.resampling import as_label_values


class TileResult(NamedTuple):
    """The class numbers of a tile, (*S), and its probabilities, (classes, *S), if they were asked for."""

    classes: np.ndarray
    probabilities: np.ndarray | None


def postprocess(result: TileResult, mask: np.ndarray | None) -> None:
    """Apply every step to a tile, in place. Where `mask` is zero, the tile becomes background.

    A scan that fits in memory is one tile, or one for each slice under a 2D model. A step that needs more than
    that, as keeping the largest component does, must join the tiles' findings: in `inference.segment` for the
    slices, and in `prediction/tiles.py` for a larger scan.
    """
    if mask is None:
        return
    outside = mask == 0
    result.classes[outside] = 0
    if result.probabilities is not None:
        result.probabilities[:, outside] = np.eye(len(result.probabilities), 1)


def label_image(config: ModelConfig, grid: Image, classes: np.ndarray) -> Image:
    """Return (*S) class numbers as a label map with the geometry of `grid`, in the user's own values or colours."""
    values = as_label_values(classes, config.label_values)
    return config.as_drawn(replace(grid, data=values[None], channel_names=()))


def probability_image(config: ModelConfig, grid: Image, probabilities: np.ndarray) -> Image:
    return replace(grid, data=probabilities, channel_names=(), label_values=config.label_values)
