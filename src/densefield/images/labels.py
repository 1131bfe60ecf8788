"""Read label maps, which other programs store in any numeric type."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.files import read_file
from densefield.images.image import RGB, Image

# Labels saved as bytes with a scale factor come back as 0.996 or 1.004.
_ROUNDING = 0.01
# No wider unsigned types: torch supports few operations on them.
_DTYPES = (np.uint8, np.int16, np.int32, np.int64)


def read_labels(path: str | Path) -> Image:
    """Read a one-channel label map into the smallest of uint8, int16, int32 and int64 that holds it."""
    image = read_file(Path(path), as_labels=True)
    if image.channel_names == RGB:
        image = replace(image, data=_grey_levels(image.data, path))
    return replace(image, data=as_labels(image.data, path), channel_names=())


def as_labels(values: np.ndarray, path: str | Path, *, channels: bool = True) -> np.ndarray:
    """The values of the file `path` as labels. With `channels`, their first axis is one of channels."""
    if channels and len(values) != 1:
        raise ValueError(
            f"{path} has {len(values)} channels, but a label map has one. Merge them into one label value per voxel."
        )
    values = _whole_numbers(values, path) if values.dtype.kind == "f" else values
    lowest, highest = int(values.min()), int(values.max())
    for dtype in _DTYPES:
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return values.astype(dtype, copy=False)
    raise ValueError(f"{path} holds values from {lowest:g} to {highest:g}, too large for labels. Renumber them.")


def _grey_levels(colours: np.ndarray, path: str | Path) -> np.ndarray:
    is_coloured = (colours[1:] != colours[0]).any(axis=0)
    if is_coloured.any():
        example = tuple(colours.reshape(3, -1)[:, is_coloured.argmax()].tolist())
        raise ValueError(
            f"{path} is a colour mask, with colours such as {example}, but a label map has one number per pixel. "
            "Give each colour a number, and save the mask as a grey or palette image."
        )
    return colours[:1].copy()


def _whole_numbers(values: np.ndarray, path: str | Path) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(
            f"{path} holds NaN or infinite values, but labels are whole numbers. "
            "Set those voxels to the background label."
        )
    rounded = np.rint(values)
    fractions = values[np.abs(values - rounded) > _ROUNDING]
    if fractions.size:
        raise ValueError(
            f"{path} holds fractions such as {fractions[0]:.6g}, but labels are whole numbers. "
            "Threshold probabilities first, and resample labels with nearest-neighbour interpolation."
        )
    return rounded
