"""The types in which voxels and colours are stored."""

import numpy as np

from densefield.images.image import RGB, Image


def portable_type(dtype: np.dtype) -> np.dtype:
    """The nearest little-endian type that other programs read: few know booleans, half precision or long doubles."""
    if dtype.kind == "f":
        return np.dtype("<f4" if dtype.itemsize <= 4 else "<f8")
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("<")


def is_colour(image: Image, types: tuple[str, ...] = ("uint8",)) -> bool:
    """Probabilities of three classes can inherit the channel names of their photo."""
    return image.channel_names == RGB and len(image.data) == 3 and image.data.dtype.name in types


def palette_bytes(entries: np.ndarray) -> np.ndarray:
    """Entries of 16 bits hold the colour in their high byte or, from some programs, the low."""
    return (entries >> 8 if entries.max() > 255 else entries).astype(np.uint8)
