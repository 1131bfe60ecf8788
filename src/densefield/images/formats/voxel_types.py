"""The types in which voxels and colours are stored."""

import numpy as np

from densefield.images.image import RGB, Image


def portable_type(dtype: np.dtype) -> np.dtype:
    """Return the nearest little-endian type that other programs read. Few know booleans, halves or long doubles."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.kind == "f" and dtype.itemsize <= 4:
        return np.dtype("<f4")
    if dtype.kind == "f":
        return np.dtype("<f8")
    return dtype.newbyteorder("<")


def is_colour(image: Image, types: tuple[str, ...] = ("uint8",)) -> bool:
    """Tell whether `image` holds colours in one of `types`."""
    # The names alone do not tell: a result can inherit them from its photo.
    return image.channel_names == RGB and len(image.data) == 3 and image.data.dtype.name in types


def palette_bytes(entries: np.ndarray) -> np.ndarray:
    """Reduce a palette to 8 bits. Entries of 16 bits hold the colour in their high byte, or sometimes the low."""
    if entries.max() > 255:
        entries = entries >> 8
    return entries.astype(np.uint8)
