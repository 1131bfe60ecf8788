"""Decide what a TIFF's axes mean.

The letters are tifffile's: S for the samples of a pixel, C for channels, T for time, and I or Q for no name.
"""

import warnings
from pathlib import Path

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPageSeries

_STACKED = "ZTIQ"


def name_axes(tiff: TiffFile, found: list[TiffPageSeries], path: Path, *, as_labels: bool) -> dict[str, int]:
    """Return the size of each axis in stored order. Of those of length 1, only Y and X are kept."""
    series, page = found[0], found[0].keyframe
    letters = series.axes.upper()
    if letters.endswith("C") and page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.CONTIG:
        letters = letters[:-1] + "S"
    if _may_be_slices(tiff, series) and _are_slices(series, path, as_labels=as_labels):
        letters = letters.replace("S", "Q")
    every = zip("I" + letters, (len(found), *series.shape), strict=True)
    axes = [(letter, size) for letter, size in every if size > 1 or letter in "YX"]

    names = "".join(letter for letter, _ in axes)
    sizes = dict(axes)
    if "T" in names and "Z" in names:
        raise ValueError(
            f"{path} has both a time axis ({sizes['T']} frames) and a z axis ({sizes['Z']} slices), "
            "but one 2D or 3D image was expected. Save each time point as a file of its own."
        )
    if (
        len(sizes) < len(axes)
        or sum(letter in _STACKED for letter in names) > 1
        or not set("YX") <= set(names) <= set(_STACKED + "CSYX")
    ):
        raise ValueError(
            f"{path} has shape {tuple(size for _, size in axes)} with axes {names.replace('Q', '?')}, "
            "so it is unclear which is z and which holds channels. Save it with its axes named from Z, C, Y and X, "
            "as in tifffile.imwrite(path, data, metadata={'axes': 'ZCYX'})."
        )
    return sizes


def arrange(voxels: np.ndarray, axes: dict[str, int]) -> np.ndarray:
    """Return (samples, channels, *S)."""
    names = list(axes)
    spatial = [letter for letter in _STACKED + "YX" if letter in axes]
    order = [names.index(letter) for letter in ("S", "C", *spatial) if letter in axes]
    shape = [axes.get(letter, 1) for letter in ("S", "C", *spatial)]
    return voxels.reshape(list(axes.values())).transpose(order).reshape(shape)


def states_no_axes(tiff: TiffFile) -> bool:
    """Tell whether tifffile wrote this file, and so may have guessed at colour from the array's shape."""
    return bool(tiff.shaped_metadata and "axes" not in tiff.shaped_metadata[0])


def _may_be_slices(tiff: TiffFile, series: TiffPageSeries) -> bool:
    """tifffile.imwrite stores 3 or 4 grey slices as the planes of an RGB image: byte for byte the same file."""
    page = series.keyframe
    is_planar_colour = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.SEPARATE
    return is_planar_colour and page.samplesperpixel in (3, 4) and states_no_axes(tiff)


def _are_slices(series: TiffPageSeries, path: Path, *, as_labels: bool) -> bool:
    if as_labels or series.dtype.name not in ("uint8", "uint16"):
        return True
    planes = series.keyframe.samplesperpixel
    is_colour = planes == 3 and series.dtype == np.uint8
    warnings.warn(
        f"{path} does not say whether its {planes} planes are slices or colours; "
        f"they are read as {'red, green and blue' if is_colour else 'slices'}. To settle it, save it with "
        "tifffile.imwrite and photometric='minisblack' for slices, or metadata={'axes': 'SYX'} for colours.",
        stacklevel=2,
    )
    return not is_colour
