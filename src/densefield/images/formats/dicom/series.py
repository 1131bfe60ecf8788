"""Find the one series in a folder, and check that its files can make one image."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from densefield.images import names
from densefield.images.formats.dicom.geometry import Grid, find_grid
from densefield.images.formats.dicom.headers import Frame, Header, NotAScan, read_header
from densefield.images.formats.dicom.pixels import check_encoding, is_colour, read_frames, value_type
from densefield.images.guards import check_size, damaged
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.stated_grid import DicomSlice, normal

_MOST_SERIES_NAMED = 30


def holds_series(folder: Path) -> bool:
    """Whether two of the folder's files are positioned slices of one series, and so no cases of their own."""
    seen: set[str] = set()
    with suppress(OSError):
        for path in candidates(folder):
            if series := _positioned_series(path):
                if series in seen:
                    return True
                seen.add(series)
    return False


def find_series(path: Path) -> list[Header]:
    """The headers of a file, or of a folder's images. Reports, structure sets and the like are passed over."""
    contents = [read_header(file) for file in dicom_files(path)]
    series = defaultdict(list)
    for header in contents:
        if isinstance(header, Header):
            series[header.series_uid].append(header)
    if not series:
        raise _no_scan(path, [other for other in contents if isinstance(other, NotAScan)])
    if len(series) > 1:
        raise _several_series(path, list(series.values()))
    (headers,) = series.values()
    return headers


def check_slices(headers: list[Header], path: Path) -> None:
    first = headers[0]
    for header in headers:
        if header.is_mosaic:
            raise ValueError(
                f"{header.path} is a Siemens mosaic, which tiles a volume's slices in one picture, but one slice a "
                "picture was expected. Convert the series to NIfTI, for example with dcm2niix."
            )
        if header.frame_count > 1 and not (header.frames and all(frame.position for frame in header.frames)):
            raise ValueError(
                f"{header.path} holds {header.frame_count} frames with no position each, as a cine loop does, but a "
                "single picture or the slices of a volume were expected. Export the frames to segment as TIFF or NIfTI."
            )
        if (header.shape, header.photometric) != (first.shape, first.photometric):
            raise ValueError(
                f"{path} mixes pictures of different kinds: {_describe(first)}, but {_describe(header)}. "
                "The slices of a volume must be alike: move localizers and screenshots out of the folder."
            )


def _positioned_series(path: Path) -> str | None:
    with suppress(OSError, ValueError):  # reading the series will name a damaged file
        header = read_header(path) if is_dicom(path) else None
        # Some radiographs state a position, with an orientation of zeros.
        if isinstance(header, Header) and any(one.position and any(one.orientation or ()) for one in header.frames):
            return header.series_uid
    return None


def _describe(header: Header) -> str:
    return f"{header.path.name} is {header.shape[1]}×{header.shape[0]} {header.photometric}"


def _no_scan(path: Path, others: list[NotAScan]) -> ValueError:
    kinds = ", ".join(sorted({other.kind for other in others})) or "none"
    found = f"holds no DICOM image (objects found: {kinds})" if path.is_dir() else f"is a DICOM {kinds} object"
    return ValueError(
        f"{path} {found}, but a scan was expected. Give the folder of the scan's slices. "
        "Convert segmentations, structure sets and doses to NIfTI or NRRD first, for example with 3D Slicer."
    )


def _several_series(folder: Path, series: list[list[Header]]) -> ValueError:
    # Numbers and descriptions repeat between studies, so a file's name goes with each.
    named = [
        f"{first.series_name} ({f'{len(rest) + 1} files, such as' if rest else '1 file,'} {first.path.name})"
        for first, *rest in series[:_MOST_SERIES_NAMED]
    ]
    if len(series) > len(named):
        named.append(f"and {len(series) - len(named)} more")
    return ValueError(
        f"{folder} holds {len(series)} DICOM series, but one was expected: {'; '.join(named)}. "
        "Put each series in a folder of its own."
    )


_PREAMBLE = 128
# Older archives leave out the preamble, and start with a tag of group 2 or 8. A standard UID soon follows.
_BARE_START = re.compile(rb"([\x02\x08]\0.\0|\0\x08\0.).*1\.2\.840\.10008\.", re.DOTALL)


def is_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(1024)
    return start.startswith(b"DICM", _PREAMBLE) or bool(_BARE_START.match(start))


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(
        names.suffix_of(path) in names.DICOM or is_dicom(path) for path in candidates(folder)
    )


def dicom_files(path: Path) -> list[Path]:
    """`path` itself, or the DICOM files directly in that folder."""
    files = sorted(candidates(path), key=names.natural_order) if path.is_dir() else [path]
    found = [file for file in files if is_dicom(file)]
    numbered = {_without_numbers(file) for file in found}
    for other in sorted(set(files) - set(found)):
        # An interrupted copy leaves an empty file. At either end of a series, no gap would give it away.
        if other == path or names.suffix_of(other) in names.DICOM or _without_numbers(other) in numbered:
            raise damaged(other, "it does not start with a DICOM header")
    return found


def candidates(folder: Path) -> Iterator[Path]:
    """The files whose names allow them to be DICOM images."""
    for path in folder.iterdir():
        is_index = path.stem.upper() == "DICOMDIR"
        if names.suffix_of(path) in ("", *names.DICOM) and not (is_index or names.is_hidden(path) or path.is_dir()):
            yield path


def _without_numbers(path: Path) -> str:
    return re.sub("[0-9]+", "0", path.name.casefold())


def read_dicom(path: Path, *, as_labels: bool) -> Image:
    """Read a file, or the one series whose files lie directly in a folder. The result carries no tags."""
    headers = find_series(path)
    for header in headers:
        check_encoding(header, as_labels=as_labels)
    channel_names = RGB if is_colour(headers[0], as_labels=as_labels) else ()
    shape = (len(channel_names) or 1, sum(header.frame_count for header in headers), *headers[0].shape)
    dtype = np.result_type(*{value_type(header, as_labels=as_labels) for header in headers})
    check_size(shape, path, itemsize=dtype.itemsize)
    check_slices(headers, path)
    frames = [frame for header in headers for frame in header.frames]
    grid = find_grid(frames, path)

    data = np.empty(shape, dtype)
    depths = iter(grid.depths if grid else [0])
    for header in headers:
        read_frames(header, [data[:, next(depths)] for _ in header.frames], as_labels=as_labels)
    data = data[:, 0] if len(frames) == 1 else data
    if grid:
        alone = _slice_grid(grid, frames[0]) if len(frames) == 1 else None
        return Image(data, grid.spacing, "mm", grid.affine, alone, channel_names)
    spacing = frames[0].pixel_size
    return unoriented_image(
        data, UnorientedHeader(), spacing=spacing, unit="mm" if spacing else None, channel_names=channel_names
    )


def _slice_grid(grid: Grid, frame: Frame) -> DicomSlice:
    return DicomSlice("mm", slice_step=tuple(normal(grid.affine) * frame.thickness))
