"""Turns napari's layers into `Image`s, and back.

A layer shows the voxels in their stored order, with the spacing as its scale. What else a file says of its grid, such
as the orientation that a model needs, rides in the layer's metadata.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer

from densefield.images.guards import require_memory
from densefield.images.image import RGB, Image, UnorientedHeader, placeholder
from densefield.images.units import millimetres, millimetres_or_one

GRID = "densefield grid"
IS_RESULT = "densefield result"
MASK_OPACITY = 0.3

LayerData = tuple[np.ndarray, dict[str, Any], str]


def image_layer_data(image: Image, name: str) -> LayerData:
    """Colour becomes one RGB layer, and other channels a layer each."""
    options = {"name": name, **_placement(image)}
    if image.channel_names == RGB:
        return np.moveaxis(image.data, 0, -1), {**options, "rgb": True}, "image"
    if len(image.data) == 1:
        return image.data[0], {**options, "rgb": False}, "image"
    names = [f"{name} {channel}" for channel in image.channel_names or range(len(image.data))]
    return image.data, {**options, "name": names, "channel_axis": 0, "rgb": False}, "image"


def labels_layer_data(labels: Image, name: str) -> LayerData:
    return labels.data[0], {"name": name, **_placement(labels)}, "labels"


def _placement(image: Image) -> dict[str, Any]:
    grid = replace(image, data=placeholder(image.data.shape, image.data.dtype))
    options: dict[str, Any] = {"metadata": {GRID: grid}}
    if image.spacing is not None:
        directions = image.affine[:3, :-1] / np.linalg.norm(image.affine[:3, :-1], axis=0)
        options["scale"] = image.spacing
        options["translate"] = tuple((image.affine[:3, -1] @ directions).tolist())
    if image.spacing is not None and image.unit:
        options["units"] = image.unit
    return options


def placement_like(layer: Layer, axes: int) -> dict[str, Any]:
    """The options that put a new layer of so many axes on the grid of `layer`."""
    options: dict[str, Any] = {name: tuple(getattr(layer, name))[-axes:] for name in ("scale", "translate", "units")}
    options["metadata"] = {GRID: layer.metadata.get(GRID)}
    if axes == layer.ndim:
        options |= {"rotate": layer.rotate, "shear": layer.shear, "affine": layer.affine.affine_matrix}
    return options


def shape_of(layer: ImageLayer | Labels) -> tuple[int, ...]:
    """The shape at full resolution, without an axis of colours."""
    return tuple(int(length) for length in layer.level_shapes[0][: layer.ndim])


def scans_in(layers: Sequence[Layer]) -> list[ImageLayer]:
    return [layer for layer in layers if isinstance(layer, ImageLayer) and IS_RESULT not in layer.metadata]


def as_image(layers: Sequence[ImageLayer], axes: int) -> Image:
    """Join layers into an image with so many spatial `axes`. A layer's other axes, and its colours, are channels."""
    first = layers[0]
    for layer in layers:
        if shape_of(layer)[-axes:] != shape_of(first)[-axes:] or layer.ndim < axes:
            raise ValueError(
                f"{layer.name} has shape {shape_of(layer)}, but expected {axes} axes of {shape_of(first)[-axes:]}. "
                "The channels of an image and its labels must share one grid."
            )
    require_memory(map(shape_of, layers), 8, f"Reading {first.name}", "Crop it.")
    channels = []
    for layer in layers:
        data = np.asarray(layer.data[0] if layer.multiscale else layer.data)
        if layer.rgb:
            data = np.moveaxis(data[..., :3], -1, 0)
        channels.append(data.reshape(-1, *data.shape[-axes:]))
    data = channels[0] if len(channels) == 1 else np.concatenate(channels)
    image = on_layer_grid(data, first.scale, first.units, first.metadata)
    if first.rgb and len(data) == len(RGB):
        return replace(image, channel_names=RGB)
    return image


def on_layer_grid(data: np.ndarray, scale: Sequence[float], units: Sequence[Any], metadata: Mapping[str, Any]) -> Image:
    """Make an image of (C, *S) voxels. The layer's scale is its spacing, even where its file stated another."""
    axes = data.ndim - 1
    factors = [millimetres(str(unit)) for unit in units[-axes:]]
    sizes = np.abs(scale[-axes:]) * [factor or 1.0 for factor in factors]
    grid = metadata.get(GRID)
    if grid is not None and grid.data.shape[1:] == data.shape[1:]:
        names = grid.channel_names if len(grid.data) == len(data) else ()
        image = replace(grid, data=data, channel_names=names)
        change = sizes / millimetres_or_one(grid.unit) / (grid.spacing or 1.0)
        if np.allclose(change, 1):
            return image
        if not isinstance(grid.header, UnorientedHeader):
            spacing = tuple((change * (grid.spacing or 1.0)).tolist())
            return replace(image, spacing=spacing, affine=grid.affine * [*change, 1])
    if np.all(sizes == 1) and not any(factors):  # napari's default, which says nothing
        return Image.from_array(data)
    return Image.from_array(data, sizes.tolist())
