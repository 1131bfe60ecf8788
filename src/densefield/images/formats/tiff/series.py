"""Find the one image in a TIFF's pages, check that all of it is there, and decide what its axes mean.

A series is tifffile's group of pages that make one array. The letters for axes are tifffile's too: S for the samples
of a pixel, C for channels, T for time, and I or Q for an axis with no name.
"""

import re
import struct
from pathlib import Path

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPageSeries

from densefield.images.axes import USUAL_CHANNELS, fit_axes, guess_axes
from densefield.images.guards import check_extent, check_size, damaged, decoding

# The Software tag of our outputs, whose names for their axes are never in doubt.
SOFTWARE = "densefield"
# The axes that may be read as z.
SLICE_AXES = "ZTIQ"

_KINDS_WITHOUT_METADATA = ("generic", "uniform")
_DESCRIPTIVE_TAGS = {270, 282, 283}  # ImageDescription, XResolution, YResolution
_NAMED_CHANNEL = re.compile(r"<(\w+:)?Channel\s[^>]*\b(Name|Fluor|Color|\w+Wavelength)=")


def find_series(tiff: TiffFile, path: Path, *, whole: bool) -> list[TiffPageSeries]:
    """Return one series, or several of one shape that are the slices of a stack.

    `whole` says that they will be read all at once, and so must fit in memory.
    """
    with decoding(path):
        is_cut_short = _has_broken_page_chain(tiff) or _has_lost_tags(tiff)
    if is_cut_short:
        raise damaged(path, "its pages or their tags break off")
    with decoding(path):
        is_plain = not (tiff.is_imagej or tiff.is_ome)
    if is_plain:
        _check_pages_alike(tiff, path)

    with decoding(path):
        all_series = full_size_series(tiff)
    if not all_series:
        raise damaged(path, "it has no pages")
    first = all_series[0]
    shape = first.shape
    if len(all_series) > 1:
        are_slices = is_plain and all(len(series) <= 1 and series.shape == first.shape for series in all_series)
        if not are_slices:
            raise ValueError(
                f"{path} holds {len(all_series)} separate images, but one was expected. "
                "Save the image to segment as a file of its own."
            )
        shape = (len(all_series), *shape)
    if whole:
        check_size(shape, path, itemsize=first.dtype.itemsize)
    check_extent(shape, path)

    if not is_plain and first.kind in _KINDS_WITHOUT_METADATA:
        raise damaged(path, "its pages do not match its ImageJ or OME description")
    with decoding(path):
        is_complete = all(_has_all_pixels(series) for series in all_series)
    if not is_complete:
        raise damaged(path, "some of its pixels are missing")
    return all_series


def name_axes(
    tiff: TiffFile, all_series: list[TiffPageSeries], path: Path, *, as_labels: bool, axes: str | None
) -> dict[str, int]:
    """Return the size of each axis, by its letter and in stored order. Of those of length 1, only Y and X are kept.

    The user's `axes` come first where they apply, then the file's own names, then a guess from the shape.
    """
    letters = all_series[0].axes.upper()
    shape = all_series[0].shape
    page = all_series[0].keyframe
    if letters.endswith("C") and page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.CONTIG:
        letters = letters[:-1] + "S"
    if len(all_series) > 1:
        letters = "I" + letters
        shape = (len(all_series), *shape)

    user_letters = None
    if axes and page.software != SOFTWARE:
        user_letters = _apply_user_axes(tiff, letters, shape, path, axes, as_labels=as_labels)
    if user_letters:
        letters = user_letters
    elif _is_bare_array(tiff, all_series):
        letters = guess_axes(shape, path, as_labels=as_labels)
    else:
        _check_channels_are_not_slices(tiff, letters, shape, path)

    letters, shape = _squeeze(letters, shape)
    _check_is_one_image(letters, shape, path)
    return dict(zip(letters, shape, strict=True))


def full_size_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series that are not thumbnails, or all of them if there is nothing else."""
    return [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series


def states_no_axes(tiff: TiffFile) -> bool:
    """Tell whether tifffile wrote this file from an array with no names, and so may have guessed at colour."""
    return bool(tiff.shaped_metadata and "axes" not in tiff.shaped_metadata[0])


# Damage


def _has_broken_page_chain(tiff: TiffFile) -> bool:
    """Tell whether the last page points to another. tifffile only logs a broken link, and returns a shorter stack."""
    if not tiff.pages:
        return True
    link_offset = tiff.pages.next_page_offset
    if link_offset is None:
        return True
    tiff.filehandle.seek(link_offset)
    (next_page,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    return next_page != 0


def _has_lost_tags(tiff: TiffFile) -> bool:
    """Tell whether tifffile dropped a tag whose value is cut off. OME's axes and spacing often come last in a file."""
    layout = tiff.tiff
    page = tiff.pages.first
    tiff.filehandle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
    entries = tiff.filehandle.read(tag_count * layout.tagsize)
    codes = struct.iter_unpack(f"{layout.byteorder}H{layout.tagsize - 2}x", entries)
    return any(code in _DESCRIPTIVE_TAGS and code not in page.tags for (code,) in codes)


def _check_pages_alike(tiff: TiffFile, path: Path) -> None:
    """Look at every page, because tifffile calls a file uniform after looking at a few."""
    kinds = []
    with decoding(path):
        for frame in tiff.pages:
            page = frame.aspage()
            if page.is_reduced:
                continue
            size = "×".join(str(length) for length in page.shape)
            kinds.append(f"{size} {page.dtype}")
    for kind in kinds:
        if kind != kinds[0]:
            raise ValueError(
                f"{path} has pages of different sizes or types ({kinds[0]} and {kind}), "
                "but the slices of a stack must be alike. Save the image to segment as a file of its own."
            )


def _has_all_pixels(series: TiffPageSeries) -> bool:
    """Tell whether every page and strip lies within the file. tifffile would fill missing ones with zeros."""
    if series.size <= 0:
        return False
    for page in series.pages:
        if page is None or len(page.dataoffsets) == 0:
            return False
        file_size = page.parent.filehandle.size
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        if any(offset + length > file_size for offset, length in segments):
            return False
    return True


# The file's own axes


def _squeeze(letters: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Drop the axes of length 1, apart from Y and X."""
    axes = [axis for axis, letter in enumerate(letters) if shape[axis] > 1 or letter in "YX"]
    return "".join(letters[axis] for axis in axes), tuple(shape[axis] for axis in axes)


def _is_bare_array(tiff: TiffFile, all_series: list[TiffPageSeries]) -> bool:
    """Tell whether nothing but its shape says what the axes are."""
    if not states_no_axes(tiff) or len(all_series) > 1:
        return False
    page = all_series[0].keyframe
    if page.samplesperpixel == 1:
        return True
    # By default, tifffile stores 3 or 4 grey slices as the planes of a colour picture.
    is_planar_colour = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.SEPARATE
    return is_planar_colour and page.samplesperpixel in (3, 4)


def _check_channels_are_not_slices(tiff: TiffFile, letters: str, shape: tuple[int, ...], path: Path) -> None:
    """Unless it is told otherwise, tifffile calls the pages of a stack channels in ImageJ's and OME's formats."""
    letters, shape = _squeeze(letters, shape)
    if letters != "CYX" or shape[0] <= max(USUAL_CHANNELS) or "tifffile" not in tiff.pages.first.software:
        return
    if "spacing" in (tiff.imagej_metadata or {}):
        evidence = "states a distance between slices"
    elif tiff.is_ome and not _NAMED_CHANNEL.search(tiff.ome_metadata or ""):
        evidence = "names none of them"
    else:
        return
    raise ValueError(
        f"{path} has {shape[0]} channels and no z axis, but {evidence}, and tifffile calls any stack channels by "
        "default. Give --axes ZYX for slices or --axes CYX for channels."
    )


def _check_is_one_image(letters: str, shape: tuple[int, ...], path: Path) -> None:
    sizes = dict(zip(letters, shape, strict=True))
    if "T" in letters and "Z" in letters:
        advice = "Save each time point as a file of its own"
        if len(letters) <= 4:
            advice += f" or, if the frames are channels, give --axes {letters.replace('T', 'C')}"
        raise ValueError(
            f"{path} has both a time axis ({sizes['T']} frames) and a z axis ({sizes['Z']} slices), "
            f"but one 2D or 3D image was expected. {advice}."
        )
    are_distinct = len(sizes) == len(letters)
    are_known = set(letters) <= set(SLICE_AXES + "CSYX")
    has_plane = "Y" in letters and "X" in letters
    slice_axes = [letter for letter in letters if letter in SLICE_AXES]
    if not (are_distinct and are_known and has_plane and len(slice_axes) <= 1):
        raise ValueError(
            f"{path} has shape {shape} with axes {letters.replace('Q', '?')}, so it is unclear which is z and which "
            "holds channels. Give their order with --axes, such as CZYX or ZCYX, or save it with its axes named, "
            "as in tifffile.imwrite(path, data, metadata={'axes': 'ZCYX'})."
        )


# The user's axes


def _apply_user_axes(
    tiff: TiffFile, letters: str, shape: tuple[int, ...], path: Path, axes: str, *, as_labels: bool
) -> str | None:
    """Return the user's letter for each of the file's axes, or None if they do not fit or the file knows better.

    One value of `axes` serves a whole data set, so it need not suit every file.
    """
    is_interleaved = letters.endswith("S")
    if is_interleaved:
        user_letters = fit_axes(shape[:-1], axes.replace("C", ""), as_labels=as_labels)
        if not user_letters or "C" in user_letters:
            return None
        user_letters += "C"
    else:
        user_letters = fit_axes(shape, axes, as_labels=as_labels)
        if not user_letters:
            return None

    renames = set()  # pairs of the file's letter and the user's
    for old, new, size in zip(letters, user_letters, shape, strict=True):
        if old != new and size > 1:
            renames.add((old, new))
    if ("S", "Y") in renames or ("S", "X") in renames:
        return None

    has_metadata = bool(tiff.is_imagej or tiff.is_ome or tiff.shaped_metadata)
    is_bare_stack = not has_metadata and len(letters) > 2 and "S" not in letters
    renames_rows_or_columns = any(old in "YX" for old, _ in renames)
    if renames_rows_or_columns and not (states_no_axes(tiff) or is_bare_stack):
        return None

    # To call a pixel's samples channels contradicts nothing.
    contradicts_file = has_metadata and not states_no_axes(tiff) and bool(renames - {("S", "C")})
    if contradicts_file:
        # Only a label map is expected to lack the data set's C, and only an array without names to add one.
        expects_channels = "C" in axes and not as_labels
        if not is_interleaved and ("C" in user_letters) != expects_channels:
            return None
        if ("C", "Z") in renames and ("Z", "C") in renames:
            _check_names_are_not_swapped(tiff, dict(zip(letters, shape, strict=True)), path, axes)
        if ("S", "Z") in renames:
            return None
        if (("C", "Z") in renames or ("Z", "C") in renames) and not _may_have_default_names(tiff, letters, shape):
            return None

    if ("S", "C") in renames and not _fourth_sample_is_data(tiff, letters, shape, axes):
        return user_letters.replace("C", "S")
    return user_letters


def _may_have_default_names(tiff: TiffFile, letters: str, shape: tuple[int, ...]) -> bool:
    """Tell whether this is a stack with one axis of pages, which ImageJ calls slices and tifffile calls channels."""
    long_letters, _ = _squeeze(letters, shape)
    axis_count = len(long_letters)
    if letters.endswith("S"):
        axis_count -= 1
    return (tiff.is_imagej or tiff.is_ome) and axis_count == 3


def _fourth_sample_is_data(tiff: TiffFile, letters: str, shape: tuple[int, ...], axes: str) -> bool:
    """tifffile calls the last of any four samples alpha, which is nearly always right only for interleaved bytes."""
    is_picture = letters.endswith("S") and (tiff.pages.first.dtype == np.uint8 or "C" not in axes)
    return shape[letters.index("S")] == 4 and states_no_axes(tiff) and not is_picture


def _check_names_are_not_swapped(tiff: TiffFile, sizes: dict[str, int], path: Path, axes: str) -> None:
    """tifffile names any four axes ZCYX unless it is told otherwise, which shows in too many channels."""
    if "tifffile" in tiff.pages.first.software and sizes["C"] > max(sizes["Z"], *USUAL_CHANNELS):
        raise ValueError(
            f"{path} says that it has {sizes['C']} channels and {sizes['Z']} slices, but --axes {axes} says the "
            "reverse, and tifffile names any four axes ZCYX by default. If the file is right, leave --axes out. "
            "Otherwise save it with tifffile.imwrite and metadata={'axes': 'ZCYX'}, with its axes in that order."
        )
