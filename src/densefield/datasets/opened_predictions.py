"""Open another model's output and its image on one grid, without reading their voxels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from densefield.datasets.loading import on_grid
from densefield.datasets.opening import OpenFile
from densefield.datasets.predictions import MOST_CLASSES, PredictedCase, are_classes, with_spacing_of
from densefield.images.files import open_image, read_image
from densefield.images.formats.arrays import is_array
from densefield.images.formats.tiff.reading import unnamed_shape
from densefield.images.image import RGB
from densefield.images.labels import open_labels
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.unplaced import UnorientedHeader

IsLarge = Callable[[tuple[int, ...], int], bool]
"""Judges by a prediction's shape, (C, *S), and its image's channels."""


def open_prediction(case: PredictedCase, kind: str, is_large: IsLarge) -> tuple[LazyImage, list[OpenFile]] | None:
    """As `load_prediction`, with the voxels left on disk.

    None for a case that is not large, or if its format or a doubt about its axes forbids that.
    """
    path = case.prediction
    if any(map(case.is_bare, case.files)):
        return None
    unnamed = () if case.axes or kind == "labels" else unnamed_shape(path)
    axes = case.axes or {3: "ZYX", 4: "CZYX"}.get(len(unnamed))
    prediction = open_labels(path, axes=axes, fractions=False) if kind == "labels" else open_image(path, axes=axes)
    if prediction is None:
        return None
    opened = [(file, open_image(file, axes=case.axes)) for file in case.images]
    if not is_large(prediction.voxels.shape, sum(image.voxels.shape[0] if image else 1 for _, image in opened)):
        return None
    images = [(file, image or lazy_of(read_image(file, axes=case.axes))) for file, image in opened]
    if not (kind == "labels" or case.axes or _has_clear_axes(prediction, images, kind, unnamed)):
        return None
    if is_array(path) and images and not isinstance(images[0][1].grid.header, UnorientedHeader):
        return None
    grid = replace(prediction.grid, channel_names=())
    if grid.spacing is None:
        grid = with_spacing_of(grid, [image.grid for _, image in images])
    if not isinstance(grid.header, UnorientedHeader):  # it took the place of an image that must be turned
        return None
    for file, image in images:
        on_grid(image.grid, file, grid, path)
    return replace(prediction, grid=grid), images


def _has_clear_axes(prediction: LazyImage, images: Sequence[OpenFile], kind: str, unnamed: tuple[int, ...]) -> bool:
    """Whether `load_prediction` would take the axes as they were opened, by the headers and a few voxels."""
    channels, *shape = prediction.voxels.shape
    expected = list(images[0][1].voxels.shape[1:]) if images else None
    if len(unnamed) == 4:
        return expected == shape if expected else unnamed == (channels, *shape) and channels < shape[-1]
    if unnamed[2:] == (4,) and not expected:
        return False
    if channels == 1 and len(shape) == 3 and expected:  # a stack's pages or columns may be a picture's classes
        return expected not in (shape[1:], shape[:2])
    middle = slice(shape[-2] // 2, shape[-2] // 2 + 1)
    row = prediction.voxels.read(
        (*(slice(0, min(size, MOST_CLASSES)) for size in shape[:-2]), middle, slice(0, shape[-1]))
    )
    if prediction.grid.channel_names == RGB:  # one channel may have been saved as three
        return bool((row != row[:1]).any())
    if channels > 1 or len(shape) == 2:
        return True
    (stack,) = row
    if kind == "logits":
        stack = np.exp(stack) if stack.max() <= 0 else stack
    may_be_pages = shape[0] <= MOST_CLASSES and (are_classes(stack) or (kind == "logits" and bool(unnamed)))
    return not (may_be_pages or (shape[-1] <= MOST_CLASSES and are_classes(stack, -1)))
