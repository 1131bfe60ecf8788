"""Labels are whole numbers in memory. A colour or a fraction is given a code, far below any number that people use.

A code depends on nothing but its colour or fraction, so masks that are read one by one agree with each other.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral

import numpy as np

from densefield.images.image import RGB, Colour, Image

COLOURS = range(-1_500_000_000, -1_500_000_000 + 2**24)  # clear of the lowest int32, which often means no data
FRACTIONS = range(-(2**40), -(2**40) + 2**32)

Label = int | float | str
"""A label as its user knows it: 255, 0.5 or "#ff0000"."""


def colour_codes(colours: np.ndarray) -> np.ndarray:
    """For uint8 (3, *S). A grey is its level, since a mask of a coloured set may happen to hold only greys."""
    red, green, blue = colours
    codes = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where((red == green) & (red == blue), red, codes + np.int32(COLOURS.start))


def fraction_codes(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.uint32).astype(np.int64) + FRACTIONS.start


def colour_of(code: int) -> Colour:
    red, green, blue = (code - COLOURS.start).to_bytes(3) if code in COLOURS else (code,) * 3
    return red, green, blue


def as_label(code: int) -> Label:
    code = int(code)
    if code in COLOURS:
        return "#" + bytes(colour_of(code)).hex()
    # Through the shortest decimal of a single-precision number, so that 0.1 stays 0.1.
    return float(str(np.uint32(code - FRACTIONS.start).view(np.float32))) if code in FRACTIONS else code


def as_code(label: Label) -> int:
    if isinstance(label, Integral):
        return int(label)
    if isinstance(label, str) and re.fullmatch(r"#[0-9a-f]{6}", label.strip(), re.IGNORECASE):
        return int(colour_codes(np.frombuffer(bytes.fromhex(label.strip()[1:]), np.uint8)[:, None])[0])
    with suppress(TypeError, ValueError):
        if np.isfinite(number := float(label)):
            return int(number) if number.is_integer() else int(fraction_codes(np.array([number]))[0])
    raise ValueError(f"{label!r} is not a label. Give a number, such as 255, or a colour, such as '#ff0000'.")


def listed(codes: Sequence[int]) -> str:
    """For a message."""
    return f"[{', '.join(str(as_label(code)) for code in codes)}]"


def as_drawn(labels: Image, codes: Sequence[int]) -> Image:
    """A label map in the user's own numbers or colours. `codes` are all that it could hold."""
    known = sorted(codes)
    if any(code in COLOURS for code in known):
        colours = np.array([colour_of(code) for code in known], np.uint8).T
        return replace(labels, data=colours[:, np.searchsorted(known, labels.data[0])], channel_names=RGB, palette={})
    if any(code in FRACTIONS for code in known):
        numbers = np.array([as_label(code) for code in known], np.float32)
        return replace(labels, data=numbers[np.searchsorted(known, labels.data)], palette={})
    return labels
