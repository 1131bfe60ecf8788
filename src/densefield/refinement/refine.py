"""Refine any model's output with a dense CRF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from densefield.devices import choose_device
from densefield.filtering.backends import Backend, check_backend
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.refinement.inputs import MOST_CLASSES, are_classes, channels_first
from densefield.refinement.layout import check_logits_layout, check_not_two_volumes
from densefield.refinement.options import Kind
from densefield.refinement.refiner import Refiner
from densefield.refinement.settings import SettingsSource, choose_settings
from densefield.refinement.unary import as_unary


def refine(
    prediction: ArrayLike,
    image: ArrayLike | None = None,
    *,
    kind: Kind = "probabilities",
    spacing: Sequence[float] | float | None = None,
    settings: SettingsSource = None,
    device: str | None = None,
    backend: Backend | None = None,
    **options: Any,
) -> np.ndarray:
    """Refine one 2D or 3D prediction, and return float32 probabilities, (C, *S).

    Args:
        prediction: (C, *S), where one channel is the foreground and comes back as one. A label map is (*S) or
            (1, *S), and channel i of its result is label i, unless `label_values` says otherwise.
        image: (channels, *S), (*S, channels) or (*S), of any dtype. Without it, the probabilities are compared.
        kind: What the prediction holds: "probabilities", "logits" or "labels". It is never guessed.
        spacing: A voxel's size along each axis of S. Without it, sigmas are in voxels.
        settings: A TOML file, such as `tune` writes, the `settings` of its result, or a dict.
        options: The command's options, such as `feature_sigma=30` or `confidence=0.8`. They override `settings`.

    >>> speckled = np.full((1, 9, 9), 0.4)
    >>> speckled[0, 4, 4] = 0.6
    >>> bool(refine(speckled).max() < 0.5)
    True
    """
    chosen = choose_settings(settings, options, kind)
    check_backend(backend)
    given, pixels = _as_array("prediction", prediction), None if image is None else _as_array("image", image)
    values = _with_channel_axis(given, pixels, kind, spacing)
    if kind == "logits" and pixels is None:
        check_logits_layout(values, axes_are_named=np.ndim(spacing) == 1)  # type: ignore[arg-type]
    elif kind == "logits" and pixels is not None:
        check_not_two_volumes(values, pixels)
    unary = as_unary(values, kind, chosen, spacing)
    pixels = None if pixels is None else channels_first(pixels, values.shape[1:], "The image")
    refiner = Refiner(unary, pixels, spacing, in_millimetres=True, device=choose_device(device), backend=backend)
    probabilities = torch.from_numpy(refiner.logits(refiner.complete(chosen))).softmax(0).numpy()
    if kind == "labels":
        return probabilities if chosen.label_values else _by_label_value(probabilities, unary.label_values)
    return probabilities[1:].reshape(given.shape).copy() if len(values) == 1 else probabilities


def _as_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, str | Path | Image):
        raise TypeError(f"{name} is a {type(values).__name__}, not an array. For files, use densefield.refine_files.")
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def _with_channel_axis(prediction: np.ndarray, image: np.ndarray | None, kind: Kind, spacing: Any) -> np.ndarray:
    lacks_axis = prediction.ndim == 2
    if kind == "labels" and prediction.ndim == 3:
        # (1, y, x) is a picture with its channel axis, unless something else says that it is a volume of one slice.
        lacks_axis = len(prediction) > 1 or np.size(spacing) == 3 or np.ndim(image) == 4  # type: ignore[arg-type]
    values = prediction[None] if lacks_axis else prediction
    if kind == "probabilities" and len(values) == 1 and values.ndim < 5 and are_classes(values[0]):
        slip = "be flattened" if lacks_axis else "have a batch axis"
        raise ValueError(
            f"The prediction has shape {prediction.shape} and seems to {slip}, as it sums to one over an axis of "
            "space. Give it as (classes, y, x) or (classes, z, y, x)."
        )
    if values.ndim not in (3, 4):
        raise ValueError(
            f"The prediction has shape {prediction.shape}; expected (classes, y, x) or (classes, z, y, x), "
            "with no batch axis."
        )
    return values


def _by_label_value(probabilities: np.ndarray, values: tuple[int, ...]) -> np.ndarray:
    """So that `argmax(0)` gives labels, also when some are absent from this map."""
    advice = f"Pass label_values={list(values)} to get one channel for each of those."
    if not 0 <= min(values) <= max(values) < MOST_CLASSES:
        raise ValueError(f"Channel i of the result is label i, for labels from 0 to {MOST_CLASSES - 1}. {advice}")
    channels, shape = max(*values, 1) + 1, probabilities.shape[1:]
    if channels == len(values):
        return probabilities
    require_memory([shape], 4 * channels, f"A channel for each label up to {channels - 1}", advice)
    result = np.zeros((channels, *shape), np.float32)
    result[list(values)] = probabilities
    return result
