"""Name the axes of a stored array, and move between their order and ours.

A layout has a letter for each stored axis. C, Z, Y and X are the image's axes. A small letter is an axis of length 1
that the image lacks and that outputs get back: c, z, t for time, or q for one with no name.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

_ORDER = "CZYX"
USUAL_CHANNELS = range(2, 5)
_LETTERS = {letter.lower(): letter for letter in "TCZYX"} | {"channel": "C", "channels": "C", "s": "C", "time": "T"}


def checked_axes(axes: str | None) -> str | None:
    """Turn what a user typed, such as "zyx" or "Z,Y,X", into capital letters."""
    if axes is None:
        return None
    letters = re.sub(r"[\s,]", "", axes).upper()
    if len(set(letters)) < len(letters) or not set("YX") <= set(letters) <= set(_ORDER):
        raise ValueError(
            f"--axes is {axes!r}, but Y and X were expected, with Z for slices and C for channels if there are any, "
            "each once and in the order of the array's shape. Examples are ZYX, CZYX and YXC."
        )
    return letters


def find_layout(
    shape: tuple[int, ...], path: Path, *, as_labels: bool, axes: str | None, names: Sequence[str] = ()
) -> str:
    """Follow the file's `names` for its axes, or else the user's `axes`, or else the shape if that leaves no doubt."""
    if len(shape) < 2:
        raise ValueError(f"{path} holds an array of shape {shape}, but a 2D or 3D image was expected.")
    stated = "".join(_LETTERS.get(name.strip().lower(), "Q") for name in names)
    if _names_every_axis(stated, shape):
        letters = stated
    elif axes:
        letters = fit_axes(shape, axes, as_labels=as_labels)
        if not letters:
            raise ValueError(
                f"{path} has shape {shape}, which --axes {axes} does not fit. Give one letter for each axis."
            )
    elif stated.strip("Q"):
        raise ValueError(
            f"{path} has shape {shape} and calls its axes {', '.join(map(repr, names))}, but one of t, c, z, y and x "
            "was expected for each. Give their order with --axes."
        )
    else:
        letters = guess_axes(shape, path, as_labels=as_labels)
    if "T" in letters and (frames := shape[letters.index("T")]) > 1:
        raise ValueError(
            f"{path} has a time axis of {frames} frames, but one 2D or 3D image was expected. "
            "Save each time point as a file of its own, or name the axis z if it holds slices."
        )
    return "".join(
        letter if size > 1 or letter in "YX" else letter.lower() for letter, size in zip(letters, shape, strict=True)
    )


def fit_axes(shape: tuple[int, ...], axes: str, *, as_labels: bool) -> str:
    """A letter for each axis, with Q for a surplus one of length 1, or "" if `axes` does not fit.

    One value serves a whole data set, whose label maps lack its C and whose probabilities may add one in front.
    """
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    fits = []
    for form in (axes, axes.replace("C", "") if "C" in axes else "C" + axes):
        for surplus in combinations(ones, len(shape) - len(form)) if len(shape) >= len(form) else ():
            letters = iter(form)
            fits.append("".join("Q" if axis in surplus else next(letters) for axis in range(len(shape))))

    def oddness(letters: str) -> tuple[int, bool, bool, int]:
        sizes = dict(zip(letters, shape, strict=True))
        is_colour = letters[-1] == "C" and shape[-1] == 3
        return (
            (sizes["Y"] == 1) + (sizes["X"] == 1),
            as_labels and sizes.get("C", 1) > 1 and not is_colour,
            # (x, y, z, 1) is seldom the probabilities of a single slice.
            "C" in letters and "C" not in axes and letters[-1] == "Z" and shape[-1] == 1,
            letters.count("Q"),
        )

    return min(fits, key=oddness, default="")


def guess_axes(shape: tuple[int, ...], path: Path, *, as_labels: bool) -> str:
    """Letters for an array that names no axes, with Q for a surplus one of length 1, or else a request for --axes."""
    start, stop = 0, len(shape)
    while stop - start > 2 and shape[start] == 1:
        start += 1
    while stop - start > 2 and shape[stop - 1] == 1:
        stop -= 1
    core = shape[start:stop]
    if len(core) == 2:
        likely = ["YX"]
    elif len(core) == 3:
        channels = [axes for axes, size in (("CYX", core[0]), ("YXC", core[-1])) if size in USUAL_CHANNELS]
        likely = ["ZYX"] if as_labels else [*channels, "ZYX"]
    elif as_labels and (letters := fit_axes(shape, "ZYX", as_labels=True)) and sum(size > 1 for size in core) <= 3:
        return letters
    elif sum(size > 1 for size in core) <= 4:
        likely = sorted(("CZYX", "ZCYX", "ZYXC"), key=lambda axes: core[axes.index("C")])
    else:
        raise ValueError(
            f"{path} has shape {shape}, but an image has at most four axes: channels, z, y and x. "
            "Save each image as a file of its own, and give the order of its axes with --axes."
        )
    if len(likely) > 1:
        raise ValueError(
            f"{path} has shape {shape} and does not name its axes, so it is unclear which holds channels, if any. "
            f"Give their order, such as {' or '.join(f'--axes {axes}' for axes in likely)}."
        )
    return "Q" * start + likely[0] + "Q" * (len(shape) - stop)


def spatial_axes(layout: str) -> str:
    return "ZYX" if "Z" in layout else "YX"


def to_image_order(stored: np.ndarray, layout: str) -> np.ndarray:
    """Return a view of shape (C, *S)."""
    kept = [letter for letter in layout if letter.isupper()]
    data = stored.squeeze(tuple(axis for axis, letter in enumerate(layout) if letter.islower()))
    data = data.transpose([kept.index(letter) for letter in _ORDER if letter in kept])
    return data if "C" in kept else data[None]


def to_stored_order(data: np.ndarray, layout: str) -> np.ndarray:
    """Undo `to_image_order`."""
    letters = [letter for letter in _ORDER if letter in layout]
    stored = (data if "C" in layout else data[0]).transpose([letters.index(one) for one in layout if one.isupper()])
    return np.expand_dims(stored, tuple(axis for axis, letter in enumerate(layout) if letter.islower()))


def stored_box(window: Sequence[slice], layout: str, channels: int) -> tuple[slice, ...]:
    """Where all channels of a window lie in the stored array."""
    sides = dict(zip(spatial_axes(layout), window, strict=True)) | {"C": slice(0, channels)}
    return tuple(sides.get(letter, slice(0, 1)) for letter in layout)


def result_layout(source: str, shape: tuple[int, ...]) -> str:
    """The layout for a result of shape (C, *S), as near to that of its source, if it has one, as it can be."""
    spatial = _ORDER[1 - len(shape) :]
    layout = source if source and spatial_axes(source) == spatial else spatial
    if shape[0] == 1:
        return layout.replace("C", "")
    if "C" in layout.upper():
        return layout.replace("c", "C")
    return "tC" + layout[1:] if layout[0] == "t" else "C" + layout


def _names_every_axis(stated: str, shape: tuple[int, ...]) -> bool:
    named = stated.replace("Q", "")
    return (
        len(stated) == len(shape)
        and len(set(named)) == len(named)
        and set("YX") <= set(named)
        and all(size == 1 for letter, size in zip(stated, shape, strict=True) if letter == "Q")
    )
