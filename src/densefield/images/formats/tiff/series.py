"""Find the one image in a TIFF's pages, and check that all of it is there."""

import re
import struct
import warnings
from pathlib import Path

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPageSeries

from densefield.images.axes import USUAL_CHANNELS, fit_axes, guess_axes
from densefield.images.guards import check_extent, check_size, damaged, decoding

_WITHOUT_METADATA = ("generic", "uniform")
_MEANING_TAGS = {270, 282, 283}  # ImageDescription, XResolution, YResolution


def find_series(tiff: TiffFile, path: Path, *, whole: bool) -> list[TiffPageSeries]:
    """Return one series, or several of one shape that are the slices of a stack. `whole` is how they will be read."""
    with decoding(path):
        is_cut_short = _is_cut_short(tiff) or _has_lost_tags(tiff)
    if is_cut_short:
        raise damaged(path, "its pages or their tags break off")
    with decoding(path):
        is_plain = not (tiff.is_imagej or tiff.is_ome)
        # Every page, because tifffile calls a file uniform after looking at a few.
        pages = (page.aspage() for page in (tiff.pages if is_plain else ()))
        kinds = [f"{'×'.join(map(str, page.shape))} {page.dtype}" for page in pages if not page.is_reduced]
        is_mixed = len(set(kinds)) > 1
        found = [] if is_mixed else full_size_series(tiff)
    if is_mixed:
        other = next(kind for kind in kinds if kind != kinds[0])
        raise ValueError(
            f"{path} has pages of different sizes or types ({kinds[0]} and {other}), "
            "but the slices of a stack must be alike. Save the image to segment as a file of its own."
        )
    if not found:
        raise damaged(path, "it has no pages")
    if len(found) > 1 and (not is_plain or any(len(series) > 1 or series.shape != found[0].shape for series in found)):
        raise ValueError(
            f"{path} holds {len(found)} separate images, but one was expected. "
            "Save the image to segment as a file of its own."
        )
    shape = found[0].shape if len(found) == 1 else (len(found), *found[0].shape)
    if whole:
        check_size(shape, path, itemsize=found[0].dtype.itemsize)
    check_extent(shape, path)
    if not is_plain and found[0].kind in _WITHOUT_METADATA:
        raise damaged(path, "its pages do not match its ImageJ or OME description")
    with decoding(path):
        is_whole = all(_is_whole(series) for series in found)
    if not is_whole:
        raise damaged(path, "some of its pixels are missing")
    return found


def full_size_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Without thumbnails, unless there is nothing else."""
    return [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series


def _is_cut_short(tiff: TiffFile) -> bool:
    """The last page must point to no other. tifffile only logs a broken link, and returns a shorter stack."""
    if not tiff.pages:
        return True
    link = tiff.pages.next_page_offset
    if link is None:
        return True
    tiff.filehandle.seek(link)
    return bool(struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0])


def _has_lost_tags(tiff: TiffFile) -> bool:
    """tifffile drops a tag whose value is cut off. OME's axes and spacing often come last in the file."""
    layout, page = tiff.tiff, tiff.pages.first
    tiff.filehandle.seek(page.offset)
    (count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
    entries = struct.iter_unpack(
        f"{layout.byteorder}H{layout.tagsize - 2}x", tiff.filehandle.read(count * layout.tagsize)
    )
    return any(code in _MEANING_TAGS and code not in page.tags for (code,) in entries)


def _is_whole(series: TiffPageSeries) -> bool:
    """tifffile fills missing pages and strips with zeros."""
    return series.size > 0 and all(
        page is not None
        and len(page.dataoffsets) > 0
        and all(
            offset + count <= page.parent.filehandle.size
            for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)
        )
        for page in series.pages
    )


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
