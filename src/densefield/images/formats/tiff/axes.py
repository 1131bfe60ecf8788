"""Decide what a TIFF's axes mean.

The letters are tifffile's: S for the samples of a pixel, C for channels, T for time, and I or Q for no name.
"""

import re
import warnings
from pathlib import Path

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPageSeries

from densefield.images.axes import USUAL_CHANNELS, fit_axes, guess_axes

# In the Software tag of our outputs, whose names for their axes are never in doubt.
SOFTWARE = "densefield"
_STACKED = "ZTIQ"
_NAMED_CHANNEL = re.compile(r"<(\w+:)?Channel\s[^>]*\b(Name|Fluor|Color|\w+Wavelength)=")


def name_axes(
    tiff: TiffFile, found: list[TiffPageSeries], path: Path, *, as_labels: bool, axes: str | None
) -> dict[str, int]:
    """Return the size of each axis in stored order. Of those of length 1, only Y and X are kept."""
    series, page = found[0], found[0].keyframe
    letters, shape = series.axes.upper(), series.shape
    if letters.endswith("C") and page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.CONTIG:
        letters = letters[:-1] + "S"
    if len(found) > 1:
        letters, shape = "I" + letters, (len(found), *shape)
    if axes and page.software != SOFTWARE and (told := _as_told(tiff, letters, shape, path, axes, as_labels=as_labels)):
        letters = told
    elif _is_bare_array(tiff, found):
        letters = guess_axes(shape, path, as_labels=as_labels)
    else:
        _check_channels(tiff, *_squeezed(letters, shape), path)

    names, lengths = _squeezed(letters, shape)
    sizes = dict(zip(names, lengths, strict=True))
    if "T" in names and "Z" in names:
        raise ValueError(
            f"{path} has both a time axis ({sizes['T']} frames) and a z axis ({sizes['Z']} slices), "
            "but one 2D or 3D image was expected. Save each time point as a file of its own"
            + ("." if len(names) > 4 else f" or, if the frames are channels, give --axes {names.replace('T', 'C')}.")
        )
    if (
        len(sizes) < len(names)
        or sum(letter in _STACKED for letter in names) > 1
        or not set("YX") <= set(names) <= set(_STACKED + "CSYX")
    ):
        raise ValueError(
            f"{path} has shape {lengths} with axes {names.replace('Q', '?')}, so it is unclear which is z and which "
            "holds channels. Give their order with --axes, such as CZYX or ZCYX, or save it with its axes named, "
            "as in tifffile.imwrite(path, data, metadata={'axes': 'ZCYX'})."
        )
    return sizes


def spatial_letters(axes: str) -> list[str]:
    """In the order of S."""
    return [letter for letter in _STACKED + "YX" if letter in axes]


def arrange(voxels: np.ndarray, axes: dict[str, int]) -> np.ndarray:
    """Return (samples, channels, *S)."""
    names = list(axes)
    spatial = spatial_letters("".join(axes))
    order = [names.index(letter) for letter in ("S", "C", *spatial) if letter in axes]
    shape = [axes.get(letter, 1) for letter in ("S", "C", *spatial)]
    return voxels.reshape(list(axes.values())).transpose(order).reshape(shape)


def states_no_axes(tiff: TiffFile) -> bool:
    """Tell whether tifffile wrote this file, and so may have guessed at colour from the array's shape."""
    return bool(tiff.shaped_metadata and "axes" not in tiff.shaped_metadata[0])


def _squeezed(letters: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    kept = [axis for axis, letter in enumerate(letters) if shape[axis] > 1 or letter in "YX"]
    return "".join(letters[axis] for axis in kept), tuple(shape[axis] for axis in kept)


def _as_told(tiff: TiffFile, letters: str, shape: tuple[int, ...], path: Path, axes: str, *, as_labels: bool) -> str:
    """The user's names, or "" where they do not fit or the file knows better: one value serves a whole data set."""
    is_interleaved = letters.endswith("S")
    if is_interleaved:
        told = fit_axes(shape[:-1], axes.replace("C", ""), as_labels=as_labels)
        told = told + "C" if told and "C" not in told else ""
    else:
        told = fit_axes(shape, axes, as_labels=as_labels)
    if not told:
        return ""
    changes = {old + new for old, new, size in zip(letters, told, shape, strict=True) if old != new and size > 1}
    if changes & {"SY", "SX"}:
        return ""
    is_named = bool(tiff.is_imagej or tiff.is_ome or tiff.shaped_metadata) and not states_no_axes(tiff)
    is_unnamed = states_no_axes(tiff) or (not is_named and len(letters) > 2 and "S" not in letters)
    if not is_unnamed and any(change[0] in "YX" for change in changes):
        return ""
    if is_named and changes - {"SC"}:
        # Only a label map is expected to lack the data set's C, and only an array without names to add one.
        is_exact = is_interleaved or ("C" in told) == ("C" in axes)
        if not (is_exact or as_labels) or (as_labels and "C" in told and not is_interleaved):
            return ""
        if {"CZ", "ZC"} <= changes:
            _warn_of_swapped_names(tiff, dict(zip(letters, shape, strict=True)), path, axes)
        # Given a plain stack, ImageJ calls its pages slices and tifffile calls them channels.
        is_default = (tiff.is_imagej or tiff.is_ome) and len(_squeezed(letters, shape)[0]) - is_interleaved == 3
        if "SZ" in changes or (changes & {"CZ", "ZC"} and not is_default):
            return ""
    if "SC" in changes and not _is_fourth_channel_data(tiff, shape[letters.index("S")], is_interleaved, axes):
        return told.replace("C", "S")
    return told


def _is_fourth_channel_data(tiff: TiffFile, samples: int, is_interleaved: bool, axes: str) -> bool:
    """tifffile calls the last of any four samples alpha. In interleaved bytes it nearly always is."""
    is_picture = is_interleaved and (tiff.pages.first.dtype == np.uint8 or "C" not in axes)
    return samples == 4 and states_no_axes(tiff) and not is_picture


def _warn_of_swapped_names(tiff: TiffFile, sizes: dict[str, int], path: Path, axes: str) -> None:
    """tifffile names any four axes ZCYX unless it is told otherwise, which shows in too many channels."""
    if "tifffile" in tiff.pages.first.software and sizes["C"] > max(sizes["Z"], *USUAL_CHANNELS):
        warnings.warn(
            f"{path} says that it has {sizes['C']} channels and {sizes['Z']} slices, and is read so despite "
            f"--axes {axes}. If that is wrong, save it with tifffile.imwrite and metadata={{'axes': '{axes}'}}.",
            stacklevel=2,
        )


def _is_bare_array(tiff: TiffFile, found: list[TiffPageSeries]) -> bool:
    """Whether only the shape says what this is. tifffile stores 3 or 4 grey slices as the planes of a picture."""
    page = found[0].keyframe
    is_planar_colour = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.SEPARATE
    is_default = page.samplesperpixel == 1 or (is_planar_colour and page.samplesperpixel in (3, 4))
    return states_no_axes(tiff) and len(found) == 1 and is_default


def _check_channels(tiff: TiffFile, names: str, lengths: tuple[int, ...], path: Path) -> None:
    """Unless it is told otherwise, tifffile calls the pages of a stack channels in ImageJ's and OME's formats."""
    if names != "CYX" or lengths[0] <= max(USUAL_CHANNELS) or "tifffile" not in tiff.pages.first.software:
        return
    if "spacing" in (tiff.imagej_metadata or {}):
        sign = "states a distance between slices"
    elif tiff.is_ome and not _NAMED_CHANNEL.search(tiff.ome_metadata or ""):
        sign = "names none of them"
    else:
        return
    raise ValueError(
        f"{path} has {lengths[0]} channels and no z axis, but {sign}, and tifffile calls any stack channels by "
        "default. Give --axes ZYX for slices or --axes CYX for channels."
    )
