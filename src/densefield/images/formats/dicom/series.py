"""Find the one DICOM series in a file or folder, check that it makes one image, and read it.

Files are recognised by their content, since scanners often give them no suffix.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images import names
from densefield.images.formats.dicom.geometry import SeriesGeometry, find_geometry
from densefield.images.formats.dicom.headers import DicomHeader, Frame, NotAScan, read_header
from densefield.images.formats.dicom.pixels import check_encoding, fill_padding, is_colour, read_frames, value_type
from densefield.images.guards import check_size, damaged
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.stated_grid import DicomSeries, DicomSlice, normal

_PREAMBLE_BYTES = 128
# Older archives leave out the preamble, and start with a tag of group 2 or 8. A standard UID soon follows.
_START_WITHOUT_PREAMBLE = re.compile(rb"([\x02\x08]\0.\0|\0\x08\0.).*1\.2\.840\.10008\.", re.DOTALL)
# The classes of binary and of label map segmentations. The file's meta information, which comes first, has one.
_SEGMENTATION_CLASS = re.compile(rb"\x02\0\x02\0UI..1\.2\.840\.10008\.5\.1\.4\.1\.1\.66\.[47](?![\d.])", re.DOTALL)
_FIRST_BYTES = 1024
_MAX_SERIES_NAMED = 30


def read_dicom(path: Path, *, as_labels: bool) -> Image:
    """Read a file, or the one series whose files lie directly in a folder. The result carries no tag but the modality.

    Every header is checked before any pixel is decoded.
    """
    headers = _find_series(path)
    for header in headers:
        check_encoding(header, as_labels=as_labels)

    channel_names: tuple[str, ...] = ()
    if is_colour(headers[0], as_labels=as_labels):
        channel_names = RGB
    frame_count = sum(header.frame_count for header in headers)
    shape = (len(channel_names) or 1, frame_count, *headers[0].shape)
    dtype = np.result_type(*{value_type(header, as_labels=as_labels) for header in headers})
    check_size(shape, path, itemsize=dtype.itemsize)
    _check_slices(headers, path)

    frames = [frame for header in headers for frame in header.frames]
    geometry = find_geometry(frames, path)
    data = np.empty(shape, dtype)
    z_indices = iter(geometry.z_indices if geometry else [0])
    padded = []
    for header in headers:
        targets = [data[:, next(z_indices)] for _ in header.frames]
        padded += read_frames(header, targets, as_labels=as_labels)
    modality = headers[0].modality
    fill_padding(data, padded, modality)

    if geometry is None:
        image = _unoriented_picture(data[:, 0], frames[0], channel_names)
    elif len(frames) == 1:
        image = _positioned_slice(data[:, 0], frames[0], geometry, channel_names)
    else:
        image = Image(data, geometry.spacing, "mm", geometry.affine, DicomSeries("mm"), channel_names)
    return replace(image, modality=modality)


def files_in_order(path: Path) -> tuple[list[Path], list[int]]:
    """Return the files of a series, and for each of their frames in turn its slice in what `read_dicom` gives."""
    headers = _find_series(path)
    geometry = find_geometry([frame for header in headers for frame in header.frames], path)
    files = [header.path for header in headers]
    if geometry is None:
        return files, [0]
    return files, geometry.z_indices


def is_dicom(path: Path) -> bool:
    start = _first_bytes(path)
    return start.startswith(b"DICM", _PREAMBLE_BYTES) or bool(_START_WITHOUT_PREAMBLE.match(start))


def is_segmentation(path: Path) -> bool:
    return names.suffix_of(path) in ("", *names.DICOM) and bool(_SEGMENTATION_CLASS.search(_first_bytes(path)))


def holds_dicom(folder: Path) -> bool:
    """Whether DICOM files other than segmentations lie directly in the folder."""
    if not folder.is_dir():
        return False
    files = (path for path in _candidate_files(folder) if names.suffix_of(path) in names.DICOM or is_dicom(path))
    return not all(is_segmentation(path) for path in files)


def series_uid(folder: Path) -> str | None:
    """Return the UID of the first positioned slice in a folder."""
    for path in _candidate_files(folder):
        uid = _positioned_series_uid(path)
        if uid:
            return uid
    return None


def holds_series(folder: Path) -> bool:
    """Tell whether two of the folder's files are positioned slices of one series, and so are not separate cases."""
    series_uids: set[str] = set()
    with suppress(OSError):
        for path in _candidate_files(folder):
            uid = _positioned_series_uid(path)
            if uid is None:
                continue
            if uid in series_uids:
                return True
            series_uids.add(uid)
    return False


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(_FIRST_BYTES)


def _unoriented_picture(data: np.ndarray, frame: Frame, channel_names: tuple[str, ...]) -> Image:
    unit = "mm" if frame.pixel_size else None
    return unoriented_image(data, UnorientedHeader(), spacing=frame.pixel_size, unit=unit, channel_names=channel_names)


def _positioned_slice(
    data: np.ndarray, frame: Frame, geometry: SeriesGeometry, channel_names: tuple[str, ...]
) -> Image:
    header = DicomSlice("mm", slice_step=tuple(normal(geometry.affine) * frame.thickness))
    return Image(data, geometry.spacing, "mm", geometry.affine, header, channel_names)


def _find_series(path: Path) -> list[DicomHeader]:
    """Return the headers of a file, or of a folder's images. Reports, structure sets and the like are skipped."""
    series: dict[str, list[DicomHeader]] = defaultdict(list)
    other_objects = []
    for file in _dicom_files(path):
        header = read_header(file)
        if isinstance(header, NotAScan):
            other_objects.append(header)
        else:
            series[header.series_uid].append(header)
    if not series:
        raise _no_scan_error(path, other_objects)
    if len(series) > 1:
        raise _several_series_error(path, list(series.values()))
    (headers,) = series.values()
    return headers


def _dicom_files(path: Path) -> list[Path]:
    """Return `path` itself, or the DICOM files directly in that folder."""
    files = [path]
    if path.is_dir():
        files = sorted(_candidate_files(path), key=names.natural_order)
    dicom_files = [file for file in files if is_dicom(file)]
    patterns = {_name_pattern(file) for file in dicom_files}
    for other in sorted(set(files) - set(dicom_files)):
        # An interrupted copy leaves an empty file. At either end of a series, no gap would give it away.
        if other == path or names.suffix_of(other) in names.DICOM or _name_pattern(other) in patterns:
            raise damaged(other, "it does not start with a DICOM header")
    return dicom_files


def _candidate_files(folder: Path) -> Iterator[Path]:
    """Yield the files whose names allow them to be DICOM images."""
    for path in folder.iterdir():
        if names.suffix_of(path) not in ("", *names.DICOM):
            continue
        if path.stem.upper() == "DICOMDIR" or names.is_hidden(path) or path.is_dir():
            continue
        yield path


def _name_pattern(path: Path) -> str:
    """Return the file's name with every number replaced by 0."""
    return re.sub("[0-9]+", "0", path.name.casefold())


def _positioned_series_uid(path: Path) -> str | None:
    """Return the UID of the file's series, if the file is a slice with a place in the world."""
    try:
        if not is_dicom(path):
            return None
        header = read_header(path)
    except (OSError, ValueError):  # reading the series will name a damaged file
        return None
    if isinstance(header, DicomHeader) and any(frame.position and frame.is_oriented for frame in header.frames):
        return header.series_uid
    return None


def _check_slices(headers: list[DicomHeader], path: Path) -> None:
    first = headers[0]
    for header in headers:
        if header.is_mosaic:
            raise ValueError(
                f"{header.path} is a Siemens mosaic, which tiles a volume's slices in one picture, but one slice a "
                "picture was expected. Convert the series to NIfTI, for example with dcm2niix."
            )
        has_positions = bool(header.frames) and all(frame.position for frame in header.frames)
        if header.frame_count > 1 and not has_positions:
            raise ValueError(
                f"{header.path} holds {header.frame_count} frames with no position each, as a cine loop does, but a "
                "single picture or the slices of a volume were expected. Export the frames to segment as TIFF or NIfTI."
            )
        if header.shape != first.shape or header.photometric != first.photometric:
            raise ValueError(
                f"{path} mixes pictures of different kinds: {_describe(first)}, but {_describe(header)}. "
                "The slices of a volume must be alike: move localizers and screenshots out of the folder."
            )


def _describe(header: DicomHeader) -> str:
    rows, columns = header.shape
    return f"{header.path.name} is {columns}×{rows} {header.photometric}"


def _no_scan_error(path: Path, other_objects: list[NotAScan]) -> ValueError:
    kinds = ", ".join(sorted({other.kind for other in other_objects})) or "none"
    problem = f"is a DICOM {kinds} object"
    if path.is_dir():
        problem = f"holds no DICOM image (objects found: {kinds})"
    return ValueError(
        f"{path} {problem}, but a scan was expected. Give the folder of the scan's slices. "
        "Convert structure sets and doses to NIfTI or NRRD first, for example with 3D Slicer."
    )


def _several_series_error(folder: Path, series: list[list[DicomHeader]]) -> ValueError:
    descriptions = []
    for headers in series[:_MAX_SERIES_NAMED]:
        first = headers[0]
        # Numbers and descriptions repeat between studies, so a file's name goes with each.
        if len(headers) == 1:
            descriptions.append(f"{first.series_name} (1 file, {first.path.name})")
        else:
            descriptions.append(f"{first.series_name} ({len(headers)} files, such as {first.path.name})")
    if len(series) > _MAX_SERIES_NAMED:
        descriptions.append(f"and {len(series) - _MAX_SERIES_NAMED} more")
    return ValueError(
        f"{folder} holds {len(series)} DICOM series, but one was expected: {'; '.join(descriptions)}. "
        "Put each series in a folder of its own."
    )
