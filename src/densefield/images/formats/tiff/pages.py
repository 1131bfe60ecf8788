"""Find the one image in a TIFF's pages, and check that all of it is there."""

import struct
from pathlib import Path

from tifffile import TiffFile, TiffPageSeries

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
