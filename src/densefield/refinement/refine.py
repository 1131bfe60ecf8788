"""Refine any model's output with a dense CRF."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from densefield.devices import as_numpy, choose_device_name
from densefield.engine.softmax import softmax
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.images.lazy import InMemory, whole
from densefield.options.crf import Backend, check_backend
from densefield.refinement.axes import (
    FEW_CLASSES,
    MOST_CLASSES,
    channels_first,
    check_logits_and_image,
    check_logits_layout,
    holds_classes,
)
from densefield.refinement.coarse import Upsampled, finer_space
from densefield.refinement.masks import refine_masks
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.plan import RefinementInput, one_tile_refiner, plan_refinement
from densefield.refinement.settings import SettingsSource, choose_settings


def refine(
    prediction: ArrayLike,
    image: ArrayLike | None = None,
    *,
    kind: Kind = "probabilities",
    spacing: Sequence[float] | float | None = None,
    settings: SettingsSource = None,
    multilabel: bool = False,
    batch: bool = False,
    device: str | None = None,
    backend: Backend | None = None,
    **options: Any,
) -> np.ndarray:
    """Refine one 2D or 3D prediction, and return float32 probabilities, (C, *S).

    Args:
        prediction: (C, *S), where one channel is the foreground and comes back as one. A label map is (*S) or
            (1, *S), and channel i of its result is label i, unless `label_values` says otherwise.
        image: (channels, *S), (*S, channels) or (*S), of any dtype. Without it, the probabilities are compared.
            A prediction that is coarser is upsampled, and the result has the image's size.
        kind: What the prediction holds: "probabilities", "logits" or "labels". It is never guessed.
        spacing: A voxel's size along each axis of S. Without it, sigmas are in voxels.
        settings: A TOML file, such as `tune` writes, the `settings` of its result, or a dict.
        multilabel: Each channel is a mask of its own, and they may overlap. The result is that of a call for each.
        batch: The prediction, the image and the result have a first axis of items. `spacing` may have a row for each.
        options: The command's options, such as `feature_sigma=30` or `confidence=0.8`. They override `settings`.

    >>> speckled = np.full((1, 9, 9), 0.4)
    >>> speckled[0, 4, 4] = 0.6
    >>> bool(refine(speckled).max() < 0.5)
    True
    """
    settings = choose_settings(settings, options, kind)
    check_backend(backend)
    prediction = _as_array("prediction", prediction)
    if image is not None:
        image = _as_array("image", image)

    refine_item = partial(
        _refine_overlapping if multilabel else _refine_classes, kind, settings, choose_device_name(device), backend
    )
    if not batch:
        return refine_item(prediction, image, spacing)
    count = len(prediction)
    if count == 0 or (image is not None and len(image) != count):
        shapes = f"{prediction.shape} and the image {None if image is None else image.shape}"
        raise ValueError(
            f"batch is set, but the prediction has shape {shapes}. Give one or more items, as many of each."
        )
    images = [None] * count if image is None else image
    spacings: Any = spacing if np.ndim(spacing) == 2 else [spacing] * count  # type: ignore[arg-type]
    if len(spacings) != count:
        raise ValueError(f"spacing has {len(spacings)} rows for {count} items. Give one for each, or one for all.")
    items = [refine_item(*item) for item in zip(prediction, images, spacings, strict=True)]
    if kind == "labels" and not multilabel:  # of which each has a channel for every label up to its own highest
        channels = max(map(len, items))
        items = [np.pad(item, [(0, channels - len(item))] + [(0, 0)] * (item.ndim - 1)) for item in items]
    return np.stack(items)


def _refine_overlapping(
    kind: Kind,
    settings: RefineSettings,
    device: str,
    backend: Backend | None,
    masks: np.ndarray,
    image: np.ndarray | None,
    spacing: Any,
) -> np.ndarray:
    is_on_picture = image is not None and image.ndim <= 3 and np.size(spacing) != 3
    if masks.ndim == 4 and masks.shape[1] == 1 and is_on_picture:  # as a detector returns them
        return _refine_overlapping(kind, settings, device, backend, masks[:, 0], image, spacing)[:, None]
    if masks.ndim not in (3, 4):
        raise ValueError(f"The masks have shape {masks.shape}; expected (masks, y, x) or (masks, z, y, x).")
    if len(masks) == 0:  # as when a detector has found nothing
        space = None if image is None else finer_space(image.shape, masks.shape[1:])
        return np.empty((0, *(space or masks.shape[1:])), np.float32)
    inputs = RefinementInput(InMemory(masks), None, kind, settings, spacing, in_millimetres=True)
    if image is not None:
        inputs = _with_image(inputs, image)
    return refine_masks(inputs, device, backend)


def _refine_classes(
    kind: Kind,
    settings: RefineSettings,
    device: str,
    backend: Backend | None,
    prediction: np.ndarray,
    image: np.ndarray | None,
    spacing: Any,
) -> np.ndarray:
    values = _with_channel_axis(prediction, image, kind, spacing)
    axes_are_named = np.ndim(spacing) == 1
    if kind == "logits" and image is None:
        check_logits_layout(values, axes_are_named=axes_are_named)
    if kind == "logits" and image is not None:
        check_logits_and_image(values, image, axes_are_named=axes_are_named)
    inputs = RefinementInput(InMemory(values), None, kind, settings, spacing, in_millimetres=True)
    if image is not None:
        try:
            inputs = _with_image(inputs, image)
        except ValueError:
            # A misplaced axis in the prediction is the likelier cause, and its checks name that.
            plan_refinement(inputs)
            raise

    refiner = one_tile_refiner(inputs, device, backend)
    probabilities = softmax(refiner.logits(refiner.complete(settings)))
    if kind == "labels" and not settings.label_values:
        return _by_label_value(probabilities, refiner.unary.label_values)
    if kind != "labels" and len(values) == 1:
        return probabilities[1:].reshape(probabilities[1:].shape[-prediction.ndim :]).copy()
    return probabilities


def _as_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Image):
        raise TypeError(f"{name} is an Image, not an array. Pass its data, and its spacing as spacing.")
    if isinstance(values, str | Path):
        raise TypeError(f"{name} is a {type(values).__name__}, not an array. For files, use densefield.refine_files.")
    return as_numpy(values)


def _with_channel_axis(prediction: np.ndarray, image: np.ndarray | None, kind: Kind, spacing: Any) -> np.ndarray:
    lacks_axis = prediction.ndim == 2
    if kind == "labels" and prediction.ndim == 3:
        # (1, y, x) is a picture with its channel axis, unless something else says that it is a volume of one slice.
        has_volume_image = image is not None and image.ndim == 4
        lacks_axis = len(prediction) > 1 or np.size(spacing) == 3 or has_volume_image
    values = prediction[None] if lacks_axis else prediction
    if values.ndim not in (3, 4):
        raise ValueError(
            f"The prediction has shape {prediction.shape}; expected (classes, y, x) or (classes, z, y, x), "
            "with no batch axis. For a batch, pass batch=True."
        )
    if kind == "probabilities" and len(values) == 1 and holds_classes(InMemory(values), axis=1):
        mistake = "be flattened" if lacks_axis else "have a batch axis"
        raise ValueError(
            f"The prediction has shape {prediction.shape} and seems to {mistake}, as it sums to one over an axis of "
            "space. Give it as (classes, y, x) or (classes, z, y, x)."
        )
    return values


def _with_image(inputs: RefinementInput, image: np.ndarray) -> RefinementInput:
    """Add the image, to which a coarser prediction is upsampled."""
    try:
        return replace(inputs, image=InMemory(channels_first(image, inputs.shape, "The image")))
    except ValueError:
        space = finer_space(image.shape, inputs.shape)
        _refuse_pictures(inputs, image.shape, space or image.shape[-3:])
        if space is None:
            raise
    upsampled = Upsampled.over(inputs.prediction, space, is_labels=inputs.kind == "labels")
    require_memory([space], 4 * upsampled.shape[0], "Upsampled to its image, the prediction", "Use `refine_files`.")
    channels = channels_first(image, space, "The image")
    prediction = InMemory(upsampled.read(whole(space)))
    return replace(inputs, prediction=prediction, image=InMemory(channels), strides=upsampled.strides)


def _refuse_pictures(inputs: RefinementInput, image_shape: tuple[int, ...], space: tuple[int, ...]) -> None:
    """Refuse a volume whose image has so few slices in its `space` that those are more likely its channels."""
    is_thin_volume = len(inputs.shape) == len(space) == 3 and space[0] <= FEW_CLASSES
    if is_thin_volume and np.asarray(inputs.spacing).size != 3:
        raise ValueError(
            f"The prediction has shape {inputs.prediction.shape} and the image {image_shape}, which seem to be a batch "
            "of pictures. Pass batch=True. If they are a thin volume, give a spacing for each axis."
        ) from None


def _by_label_value(probabilities: np.ndarray, values: tuple[int, ...]) -> np.ndarray:
    """Put each label's probabilities in the channel of that number, so that `argmax(0)` gives labels."""
    advice = f"Pass label_values={list(values)} to get one channel for each of those."
    if not 0 <= min(values) <= max(values) < MOST_CLASSES:
        raise ValueError(f"Channel i of the result is label i, for labels from 0 to {MOST_CLASSES - 1}. {advice}")
    channels = max(*values, 1) + 1
    shape = probabilities.shape[1:]
    if channels == len(values):
        return probabilities
    require_memory([shape], 4 * channels, f"A channel for each label up to {channels - 1}", advice)
    result = np.zeros((channels, *shape), np.float32)
    result[list(values)] = probabilities
    return result
