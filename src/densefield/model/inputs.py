"""What `Model.predict` accepts: arrays, tensors, images and files, each checked and made into an `Image`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from densefield.datasets.cases import Case
from densefield.datasets.loading import as_finite, empty_mask, load_case
from densefield.devices import as_numpy
from densefield.images.image import Image
from densefield.images.labels import read_labels
from densefield.images.names import split_name
from densefield.images.orientation import align
from densefield.images.voxel_size import with_voxel_size
from densefield.model.config import ModelConfig

ImageSource = np.ndarray | Tensor | Image | str | Path | Sequence[str | Path]
MaskSource = np.ndarray | Tensor | str | Path


def as_image(source: ImageSource, spacing: Sequence[float] | None, config: ModelConfig) -> Image:
    """Return the image that `source` holds or names, with the voxel size `spacing` if one is given."""
    if isinstance(source, str | Path):
        source = [source]
    if isinstance(source, Sequence) and all(isinstance(item, str | Path) for item in source):
        image = _read_channels([Path(item) for item in source], config.axes)
    elif isinstance(source, Image):
        image = _checked(source)
    else:
        image = _checked(_image_of_array(as_numpy(source), config))
    if spacing is None:
        return image
    return with_voxel_size(image, spacing, "spacing")


def as_mask(source: MaskSource, image: Image, config: ModelConfig) -> np.ndarray:
    """Return the mask as a boolean (*S) array on the grid of `image`."""
    name = "the array"
    if isinstance(source, str | Path):
        name = str(source)
        source = align(read_labels(source, axes=config.axes), like=image).data
    mask = as_numpy(source)
    shape = image.data.shape[1:]
    if mask.dtype.kind not in "buif":
        raise ValueError(f"the mask has dtype {mask.dtype}; expected booleans or numbers, with zero outside the mask.")
    if mask.shape not in (shape, (1, *shape)):
        raise ValueError(f"the mask has shape {mask.shape}, but the image {shape}.")
    if not np.isfinite(mask).all():
        raise ValueError("the mask holds NaN or infinite values. Set them to zero.")
    if not mask.any():
        raise empty_mask(name)
    return mask.reshape(shape) != 0


def _read_channels(paths: Sequence[Path], axes: str | None) -> Image:
    name = split_name(paths[0])[0] if paths else ""
    return load_case(Case(name, tuple(paths), axes=axes)).image


def _checked(image: Image) -> Image:
    """Refuse values that are not finite in single precision. The image keeps its type, which may take less memory."""
    if image.data.dtype.kind == "f":
        as_finite(image.data, np.float32, "the image")
    return image


def _image_of_array(array: np.ndarray, config: ModelConfig) -> Image:
    if array.dtype.kind in "buif" and not _suits_model(array, config):
        raise ValueError(_wrong_shape_message(array.shape, config))
    return Image.from_array(array)


def _suits_model(array: np.ndarray, config: ModelConfig) -> bool:
    if array.size == 0 or array.ndim not in (config.network.axes + 1, 4):
        return False
    is_grey_for_colour = config.preprocessing.colour and array.ndim == 3 and len(array) == 1
    return is_grey_for_colour or len(array) == len(config.channel_names)


def _wrong_shape_message(shape: tuple[int, ...], config: ModelConfig) -> str:
    channels = len(config.channel_names)
    axes = config.network.axes
    expected = f"({channels}, z, y, x)"
    if axes == 2:
        expected = f"({channels}, y, x), or {expected} for a stack of slices"
    message = (
        f"the array has shape {shape}, but the model takes {expected}, with its {channels} channel(s) first: "
        f"{', '.join(config.channel_names)}."
    )
    if 0 in shape:
        return f"{message} No axis may be empty."
    if len(shape) == axes + 2 and shape[1] == channels:
        return f"{message} If the first axis is a batch, predict one image at a time."
    if len(shape) > axes and shape[-1] == channels:
        return f"{message} If the channels are last, pass np.moveaxis(array, -1, 0)."
    if channels == 1 and len(shape) in (axes, 3) and shape[0] != 1:
        return f"{message} array[None] adds a channel axis."
    return message
