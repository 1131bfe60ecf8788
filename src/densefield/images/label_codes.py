"""Integer codes for labels that are colours or fractions, and for regions, which are several labels together.

Labels are whole numbers in memory, so a colour or a fraction is given a code, far below any number that people use.
A code depends on nothing but its colour or fraction, so masks that are read one by one agree with each other.
"""

import colorsys
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from densefield.images.image import RGB, Colour, Image
from densefield.images.units import shortest_decimal

COLOURS = range(-1_500_000_000, -1_500_000_000 + 2**24)  # clear of the lowest int32, which often means no data
FRACTIONS = range(-(2**40), -(2**40) + 2**32)
_FIRST_REGION = -(2**64)  # below what any array holds. A region has a bit for each of its labels.
_REGION_LABELS = range(256)
_GOLDEN_RATIO = 0.618034

Label = int | float | str
"""A label as its user knows it: 255, 0.5, "#ff0000", or "1+2" for a region."""


def as_code(label: Label) -> int:
    """Return the code of a label. A whole number is its own code."""
    if isinstance(label, Integral):
        return int(label)
    if isinstance(label, str) and re.fullmatch(r"#[0-9a-f]{6}", label.strip(), re.IGNORECASE):
        levels = np.frombuffer(bytes.fromhex(label.strip()[1:]), np.uint8)
        return int(colour_codes(levels[:, None])[0])
    if isinstance(label, str) and re.fullmatch(r"\d+(\+\d+)+", label.strip()):
        return region_code([int(part) for part in label.split("+")])
    try:
        number = float(label)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{label!r} is not a label. Give a number, such as 255, or a colour, such as '#ff0000'.")
    if number.is_integer():
        return int(number)
    return int(fraction_codes(np.array([number]))[0])


def as_label(code: int) -> Label:
    """Return the label that a code stands for: the inverse of `as_code`."""
    code = int(code)
    if is_region(code):
        return "+".join(map(str, members_of(code)))
    if code in COLOURS:
        return "#" + bytes(colour_of(code)).hex()
    if code in FRACTIONS:
        fraction = np.uint32(code - FRACTIONS.start).view(np.float32)
        return shortest_decimal(float(fraction))
    return code


def region_code(labels: Collection[int]) -> int:
    """Return the code of the region that these labels make up. A single label is its own."""
    distinct = set(labels)
    if len(distinct) == 1:
        return distinct.pop()
    if not distinct or not distinct.issubset(_REGION_LABELS):
        raise ValueError(f"a region has the labels {sorted(distinct)}, but whole numbers from 0 to 255 were expected.")
    return _FIRST_REGION - sum(1 << label for label in distinct)


def is_region(code: int) -> bool:
    return code < _FIRST_REGION


def members_of(code: int) -> list[int]:
    """Return the labels of a region, or a label alone."""
    if not is_region(code):
        return [code]
    bits = _FIRST_REGION - code
    return [label for label in _REGION_LABELS if bits >> label & 1]


def mask_of(labels: np.ndarray, code: int) -> np.ndarray:
    """Return where a label map has a label, or any label of a region."""
    first, *others = members_of(code)
    mask = labels == first
    for label in others:
        mask |= labels == label
    return mask


def colour_codes(colours: np.ndarray) -> np.ndarray:
    """Return the code of each colour in a uint8 array of shape `(3, *S)`.

    The code of a grey is its level, since one mask of a coloured set may happen to hold only greys.
    """
    red, green, blue = colours
    packed = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    is_grey = (red == green) & (red == blue)
    return np.where(is_grey, red, packed + np.int32(COLOURS.start))


def fraction_codes(values: np.ndarray) -> np.ndarray:
    """Return the code of each value, which is made from its bits in single precision."""
    return values.astype(np.float32).view(np.uint32).astype(np.int64) + FRACTIONS.start


def colour_of(code: int) -> Colour:
    """Return the colour that a code stands for. Any code but a colour's is a grey level."""
    if code not in COLOURS:
        return code, code, code
    red, green, blue = (code - COLOURS.start).to_bytes(3)
    return red, green, blue


def default_colour(label: int) -> Colour:
    """Step round the hues by the golden ratio, which keeps them far apart however many labels there are."""
    hue = label * _GOLDEN_RATIO % 1
    red, green, blue = (round(255 * fraction) for fraction in colorsys.hsv_to_rgb(hue, 0.65, 0.9))
    return red, green, blue


def listed(codes: Sequence[int]) -> str:
    """Format codes as a list of labels, for a message."""
    return f"[{', '.join(str(as_label(code)) for code in codes)}]"


def as_drawn(labels: Image, codes: Sequence[int]) -> Image:
    """Turn a label map of codes back into the user's numbers or colours. `codes` are all that it could hold."""
    codes = sorted(codes)
    labels = replace(labels, label_values=())  # its grid may be that of probabilities
    if any(code in COLOURS for code in codes):
        colours = np.array([colour_of(code) for code in codes], np.uint8).T
        return replace(labels, data=colours[:, np.searchsorted(codes, labels.data[0])], channel_names=RGB, palette={})
    if any(code in FRACTIONS for code in codes):
        numbers = np.array([as_label(code) for code in codes], np.float32)
        return replace(labels, data=numbers[np.searchsorted(codes, labels.data)], palette={})
    return labels
