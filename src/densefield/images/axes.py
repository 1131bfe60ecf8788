"""Name the axes of a stored array, and move between their order and ours.

A layout has a letter for each stored axis. C, Z, Y and X are the image's axes. A small letter is an axis of length 1
that the image lacks and that outputs get back: c, z, t for time, or q for one with no name.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

USUAL_CHANNELS = range(2, 5)
_IMAGE_ORDER = "CZYX"
_LETTERS_BY_NAME = {
    "t": "T",
    "time": "T",
    "c": "C",
    "channel": "C",
    "channels": "C",
    "s": "C",
    "z": "Z",
    "y": "Y",
    "x": "X",
}


def checked_axes(axes: str | None) -> str | None:
    """Turn what a user typed, such as "zyx" or "Z,Y,X", into capital letters."""
    if axes is None:
        return None
    letters = re.sub(r"[\s,]", "", axes).upper()
    if _has_repeats(letters) or not set("YX") <= set(letters) <= set(_IMAGE_ORDER):
        raise ValueError(
            f"--axes is {axes!r}, but Y and X were expected, with Z for slices and C for channels if there are any, "
            "each once and in the order of the array's shape. Examples are ZYX, CZYX and YXC."
        )
    return letters


def find_layout(
    shape: tuple[int, ...], path: Path, *, as_labels: bool, axes: str | None, names: Sequence[str] = ()
) -> str:
    """Find the layout from the file's `names` for its axes, or else the user's `axes`, or else the shape alone."""
    if len(shape) < 2:
        raise ValueError(f"{path} holds an array of shape {shape}, but a 2D or 3D image was expected.")
    file_letters = "".join(_LETTERS_BY_NAME.get(name.strip().lower(), "Q") for name in names)
    if _names_every_axis(file_letters, shape):
        letters = file_letters
    elif axes:
        letters = fit_axes(shape, axes, as_labels=as_labels)
        if not letters:
            raise ValueError(
                f"{path} has shape {shape}, which --axes {axes} does not fit. Give one letter for each axis."
            )
    elif file_letters.strip("Q"):
        raise ValueError(
            f"{path} has shape {shape} and calls its axes {', '.join(map(repr, names))}, but one of t, c, z, y and x "
            "was expected for each. Give their order with --axes."
        )
    else:
        letters = guess_axes(shape, path, as_labels=as_labels)

    layout = ""
    for letter, size in zip(letters, shape, strict=True):
        if letter == "T" and size > 1:
            raise ValueError(
                f"{path} has a time axis of {size} frames, but one 2D or 3D image was expected. "
                "Save each time point as a file of its own, or name the axis z if it holds slices."
            )
        if size > 1 or letter in "YX":
            layout += letter
        else:
            layout += letter.lower()
    return layout


def _names_every_axis(letters: str, shape: tuple[int, ...]) -> bool:
    """Tell whether `letters` hold Y and X, and a different name for every axis that is longer than 1."""
    named = letters.replace("Q", "")
    if len(letters) != len(shape) or _has_repeats(named) or not set("YX") <= set(named):
        return False
    return all(size == 1 for letter, size in zip(letters, shape, strict=True) if letter == "Q")


def _has_repeats(letters: str) -> bool:
    return len(set(letters)) < len(letters)


def fit_axes(shape: tuple[int, ...], axes: str, *, as_labels: bool) -> str:
    """Return a letter for each axis, with Q for a surplus one of length 1, or "" if `axes` does not fit the shape.

    One value of `axes` serves a whole data set, whose label maps lack its C and whose probabilities may add one in
    front. So it is tried both with and without a C.
    """
    variants = [axes]
    if "C" in axes:
        variants.append(axes.replace("C", ""))
    else:
        variants.append("C" + axes)

    single_axes = [axis for axis, size in enumerate(shape) if size == 1]
    candidates = []
    for variant in variants:
        if len(variant) > len(shape):
            continue
        for surplus_axes in combinations(single_axes, len(shape) - len(variant)):
            letters = list(variant)
            for axis in surplus_axes:
                letters.insert(axis, "Q")
            candidates.append("".join(letters))
    return min(candidates, key=lambda letters: _implausibility(letters, shape, axes, as_labels), default="")


def _implausibility(letters: str, shape: tuple[int, ...], axes: str, as_labels: bool) -> tuple[int, bool, bool, int]:
    """Return a sort key of the reasons against reading `shape` as `letters`, the strongest reason first."""
    sizes = dict(zip(letters, shape, strict=True))
    sides_of_one_pixel = [sizes["Y"], sizes["X"]].count(1)
    is_colour = letters[-1] == "C" and shape[-1] == 3
    gives_labels_channels = as_labels and sizes.get("C", 1) > 1 and not is_colour
    # (x, y, z, 1) is seldom the probabilities of a single slice.
    adds_channels_to_one_slice = "C" in letters and "C" not in axes and letters[-1] == "Z" and shape[-1] == 1
    return sides_of_one_pixel, gives_labels_channels, adds_channels_to_one_slice, letters.count("Q")


def guess_axes(shape: tuple[int, ...], path: Path, *, as_labels: bool) -> str:
    """Return letters for an array that names no axes, with Q for a surplus one of length 1.

    Raises ValueError, and asks for --axes, if the shape leaves any doubt.
    """
    start = 0
    stop = len(shape)
    while stop - start > 2 and shape[start] == 1:
        start += 1
    while stop - start > 2 and shape[stop - 1] == 1:
        stop -= 1
    trimmed = shape[start:stop]
    long_axes = len([size for size in trimmed if size > 1])

    if as_labels and len(trimmed) > 3 and long_axes <= 3:
        letters = fit_axes(shape, "ZYX", as_labels=True)
        if letters:
            return letters
    if long_axes > 4:
        raise ValueError(
            f"{path} has shape {shape}, but an image has at most four axes: channels, z, y and x. "
            "Save each image as a file of its own, and give the order of its axes with --axes."
        )
    candidates = _likely_axes(trimmed, as_labels)
    if len(candidates) > 1:
        raise ValueError(
            f"{path} has shape {shape} and does not name its axes, so it is unclear which holds channels, if any. "
            f"Give their order, such as {' or '.join(f'--axes {axes}' for axes in candidates)}."
        )
    (letters,) = candidates
    dropped_before = "Q" * start
    dropped_after = "Q" * (len(shape) - stop)
    return dropped_before + letters + dropped_after


def _likely_axes(shape: tuple[int, ...], as_labels: bool) -> list[str]:
    """List the orders of axes that an array of `shape` may have, the likeliest first."""
    if len(shape) == 2:
        return ["YX"]
    if len(shape) > 3:
        orders = sorted(("CZYX", "ZCYX", "ZYXC"), key=lambda axes: shape[axes.index("C")])
        # Such a label map is one-hot, which it would not be along a wrong axis.
        return orders[:1] if as_labels else orders
    if as_labels:
        return ["ZYX"]
    with_channels = [axes for axes in ("CYX", "YXC") if shape[axes.index("C")] in USUAL_CHANNELS]
    return [*with_channels, "ZYX"]


def spatial_axes(layout: str) -> str:
    if "Z" in layout:
        return "ZYX"
    return "YX"


def to_image_order(stored: np.ndarray, layout: str) -> np.ndarray:
    """Return a view of a stored array that has the shape `(C, *S)`."""
    stored_letters = [letter for letter in layout if letter.isupper()]
    data = stored.squeeze(_surplus_axes(layout))
    data = data.transpose([stored_letters.index(letter) for letter in _IMAGE_ORDER if letter in layout])
    if "C" not in layout:
        data = data[None]
    return data


def to_stored_order(data: np.ndarray, layout: str) -> np.ndarray:
    """Undo `to_image_order`."""
    image_letters = [letter for letter in _IMAGE_ORDER if letter in layout]
    if "C" not in layout:
        data = data[0]
    stored = data.transpose([image_letters.index(letter) for letter in layout if letter.isupper()])
    return np.expand_dims(stored, _surplus_axes(layout))


def _surplus_axes(layout: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(layout) if letter.islower())


def stored_box(window: Sequence[slice], layout: str, channels: int) -> tuple[slice, ...]:
    """Return where all channels of a window lie in the stored array."""
    sides = dict(zip(spatial_axes(layout), window, strict=True))
    sides["C"] = slice(0, channels)
    return tuple(sides.get(letter, slice(0, 1)) for letter in layout)


def result_layout(source: str, shape: tuple[int, ...]) -> str:
    """Return the layout for a result of shape `(C, *S)`, as near as it can be to its source's, if that has one."""
    layout = "ZYX" if len(shape) == 4 else "YX"
    if source and spatial_axes(source) == layout:
        layout = source
    if shape[0] == 1:
        return layout.replace("C", "")
    if "C" in layout.upper():
        return layout.replace("c", "C")
    if layout.startswith("t"):
        return "tC" + layout[1:]
    return "C" + layout
